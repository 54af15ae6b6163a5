//! Works out a new block's line, module and role from the allocating thread's frames. It needs no GIL.

use super::modules;
use super::wrappers::{Call, call_in};
use crate::profile::{Place, Role, Source};
use crate::python::cpython::{self, Origin, ThisThread};
use crate::sys::autograd_state::{AutogradState, is_restoring};

pub(super) fn source(trusted_file: &str, autograd: AutogradState, wants_module: bool) -> Source {
    let call = ThisThread::with(|thread| thread.frames().find_map(call_in)).flatten();
    let role = match (autograd.is_in_backward, autograd.is_grad_enabled, call) {
        _ if is_restoring() => Role::Activation,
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
    let place = place(trusted_file)
        .filter(|(_, origin)| !autograd.is_in_backward || *origin != Origin::Internal);
    Source { place: place.map(|it| it.0), module, role }
}

pub(super) fn place(trusted_file: &str) -> Option<(Place, Origin)> {
    ThisThread::with(|thread| cpython::user_place(thread.frames(), trusted_file))?
}
