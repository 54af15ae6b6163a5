//! Works out a new block's line, module and role from the allocating thread's frames. It needs no
//! GIL.

use torcharena_core::profile::{Role, Source, Traits};
use torcharena_torch::autograd_state::{AutogradState, is_for_spilling};

use super::modules;
use super::wrappers::{Call, call_in};
use crate::cpython::{self, Located, Origin, ThisThread};

pub(super) fn source(
    trusted_file: &str,
    autograd: AutogradState,
    wants_module: bool,
) -> (Source, Traits) {
    let call = ThisThread::with(|thread| thread.frames().find_map(call_in)).flatten();
    let role = match (autograd.is_in_backward, autograd.is_grad_enabled, call) {
        _ if is_for_spilling() => Role::Activation,
        // Checkpointing is running a part of the forward pass again.
        (true, true, Some(Call::Module(_))) => Role::Activation,
        (true, ..) => Role::Gradient,
        // With gradients on, it is the closure that `step` was given.
        (false, false, Some(Call::OptimizerStep)) => Role::Optimizer,
        _ => Role::Other,
    };
    let module = match call {
        Some(Call::Module(address)) if wants_module => modules::name_of(address),
        _ => None,
    };
    // On autograd's own threads, torch's frames say less than the line that started the pass.
    let located =
        locate(trusted_file).filter(|it| !autograd.is_in_backward || it.origin != Origin::Internal);
    let (is_born_in_backward, is_loaded) =
        (autograd.is_in_backward, matches!(call, Some(Call::Load)));
    (
        Source { module, role, ..located.map(Located::source).unwrap_or_default() },
        Traits { is_born_in_backward, is_loaded, ..Traits::default() },
    )
}

pub(super) fn locate(trusted_file: &str) -> Option<Located> {
    ThisThread::with(|thread| cpython::locate(thread, trusted_file))?
}
