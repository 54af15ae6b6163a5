//! The interpreter's internals: the GIL, objects, type slots, frames and bytecode.
//!
//! A new Python version needs changes here alone. It knows nothing of torch or arenas, and uses no
//! other folder of the extension.

mod at_exit;
mod bytecode;
mod calls;
mod code;
pub mod compiled;
mod context;
mod detached;
mod first_use;
mod frame;
mod gil;
mod layout;
mod methods;
mod numpy;
mod object;
mod retype;
mod slots;
mod stacks;
mod starter;
mod with_blocks;

pub use at_exit::exit_callbacks;
pub use calls::{OnReturn, count_calls, forget_other_threads_calls, is_being_changed, is_in_call};
pub use code::{Code, CodeFolders, Origin, Role, first_line, prepare};
pub use context::ContextVariable;
pub use detached::{Located, locate};
pub use first_use::fill_lazy_cells;
pub(crate) use first_use::{dictionary, interned};
pub use frame::{CallId, Frame, ThisThread, is_under_frame_hook, user_line, user_stack};
pub use gil::{
    CollectorPaused, Gil, after_call, collector_is_enabled, from_hook, if_gil_is_held,
    is_main_interpreter, is_shutting_down, taking_the_gil,
};
pub use methods::{MethodHook, Original, hook_method};
pub use numpy::{ArrayHook, array_data, hook_arrays};
pub use object::{
    address, can_refer, class_name, each_referent, fields, has_finalizer, has_weak_references,
    hide_from_collector, instance_dict, is_a, is_builtin_container, is_of_collected_class,
    is_of_native_class, is_sequence_or_mapping, namespaces_of, nth_item, reference_count, revive,
    shallow_bytes,
};
pub use retype::Contents;
pub use slots::{
    OnAllocation, OnDeath, class_tree, hook_allocation, hook_free, hook_lifecycle, raise_soon,
    run_soon, use_new_of,
};
pub use stacks::{
    clear_finished_frame, finished_frame, operands_of_other_threads, running_calls, running_frames,
    stack_values, suspended_frame,
};
pub use starter::replace_starter;
pub use with_blocks::{Place, WithBlock, WithBlocks, know_callees};
