//! Who pays for an allocation on any device, and how a refusal reaches the shim.

use std::ffi::c_char;

use torcharena_core::budget::{AccountId, Device, Failure, Payer, Refusal};

use crate::message::lend;

/// Says who pays for the calling thread's allocations.
pub trait Router {
    /// Where nobody pays, the previous allocator serves.
    fn with_payer<R>(work: impl FnOnce(Payer<'_>) -> R) -> R;

    /// Words a refusal. libtorch may be holding its own locks, so this must not wait for the GIL.
    fn explain(refusal: Refusal) -> String;

    /// More to say about an exhausted account, or without one about a full GPU. It is asked each time
    /// the error's text is read.
    fn elaborate(_account: Option<AccountId>, _device: Device) -> Option<String> {
        None
    }
}

/// Mirrors `Refused` in refusal.h, which starts as zeros.
#[repr(C)]
pub(super) struct Refused {
    message: *const c_char,
    /// Stays zero unless it was a limit that refused.
    account: AccountId,
    pub(super) device: Device,
    is_failed_copy: bool,
}

impl Refused {
    #[cold]
    pub(super) fn fill<R: Router>(
        &mut self,
        payer: Payer<'_>,
        request: (Device, usize),
        failure: Failure,
    ) {
        payer.observers().for_each(|observer| observer.refused(request.0, request.1));
        match failure {
            Failure::NoRoom(reason) => self.message = lend(&reason),
            Failure::Broken(reason) => (self.message, self.is_failed_copy) = (lend(&reason), true),
            Failure::Refused(refusal) => {
                let mut sentences = vec![R::explain(refusal)];
                if let Refusal::OverLimit(over) = refusal {
                    (self.account, self.device) = (over.account, over.device);
                    sentences.extend(payer.observers().filter_map(|it| it.explain(&over)));
                }
                self.message = lend(&sentences.join(" "));
            }
        }
    }
}
