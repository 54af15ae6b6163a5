//! The interpreter's internals: the GIL, objects, type slots, frames and bytecode.
//!
//! A new Python version needs changes here alone. It knows nothing of torch or arenas, and uses no
//! other folder of the extension.

mod at_exit;
mod bytecode;
mod calls;
mod code;
mod context;
mod detached;
mod frame;
mod gil;
mod line_table;
mod methods;
mod object;
mod retype;
mod slots;
mod stacks;
mod with_blocks;

pub(crate) use at_exit::exit_callbacks;
pub(crate) use calls::{
    OnReturn, count_calls, forget_other_threads_calls, is_being_changed, is_in_call,
};
pub(crate) use code::{Code, CodeFolders, Origin, Role, first_line, prepare};
pub(crate) use context::ContextVariable;
pub(crate) use detached::user_place;
pub(crate) use frame::{CallId, Frame, ThisThread, is_under_frame_hook, user_line, user_stack};
pub(crate) use gil::{
    AnyThreadWithGil, CollectorPaused, Gil, collector_is_enabled, from_hook, if_gil_is_held,
    is_shutting_down,
};
pub(crate) use methods::{AroundMethod, Original, hook_method};
pub(crate) use object::{
    address, can_refer, class_name, each_referent, fields, has_finalizer_or_weak_references,
    instance_dict, is_a, is_builtin_container, is_of_collected_class, is_sequence_or_mapping,
    namespaces_of, reference_count, revive,
};
pub(crate) use retype::Contents;
pub(crate) use slots::{
    OnAllocation, OnDeath, Task, class_tree, hook_allocation, hook_free, hook_lifecycle, run_soon,
    use_new_of,
};
pub(crate) use stacks::{
    finished_frame, is_inside, running_calls, running_frames, stack_values, suspended_frame,
};
pub(crate) use with_blocks::{Place, WithBlock, WithBlocks};
