//! Who pays for an allocation on any device, and how a refusal reaches the shim.

use std::ffi::c_char;

use super::message::lend;
use crate::budget::{AccountId, Device, Failure, Payer, Refusal};

/// Says who pays for the calling thread's allocations.
pub(crate) trait Router {
    /// Where nobody pays, the previous allocator serves.
    fn with_payer<R>(work: impl FnOnce(Payer<'_>) -> R) -> R;

    /// Words a refusal. libtorch may be holding its own locks, so this must not wait for the GIL.
    fn explain(payer: Payer<'_>, refusal: Refusal) -> String;

    /// More to say about an exhausted account. It is asked each time the error's text is read.
    fn elaborate(_account: AccountId, _device: Device) -> Option<String> {
        None
    }
}

/// Mirrors `Refused` in refusal.h, which starts as zeros.
#[repr(C)]
pub(super) struct Refused {
    message: *const c_char,
    /// Stays zero unless it was a limit that refused.
    account: AccountId,
    device: Device,
}

assert_layout!(Refused, 24, message: 0, account: 8, device: 16);

impl Refused {
    #[cold]
    pub(super) fn fill<R: Router>(&mut self, payer: Payer<'_>, failure: Failure) {
        match failure {
            Failure::NoRoom(reason) => self.message = lend(&reason),
            Failure::Refused(refusal) => {
                let mut sentences = vec![R::explain(payer, refusal)];
                if let Refusal::OverLimit(over) = refusal {
                    (self.account, self.device) = (over.account, over.device);
                    sentences.extend(payer.observers().filter_map(|it| it.explain(&over)));
                }
                self.message = lend(&sentences.join(" "));
            }
        }
    }
}
