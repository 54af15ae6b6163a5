//! Why an allocation was refused.

use super::device::Device;
use super::size::Bytes;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Refusal {
    OverLimit(OverLimit),
    /// The operating system has no more memory to give.
    Exhausted {
        requested: usize,
    },
}

/// A request that would exceed a limit.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct OverLimit {
    pub(crate) requested: usize,
    pub(crate) limit: usize,
    pub(crate) live: usize,
    /// The account whose limit it is.
    pub(crate) account: AccountId,
    pub(crate) device: Device,
}

/// Tells accounts apart for as long as they live.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub(crate) struct AccountId(pub(super) usize);

impl Refusal {
    /// The account whose limit it is.
    #[cfg(extension)]
    pub(crate) fn account(self) -> Option<AccountId> {
        match self {
            Self::OverLimit(over) => Some(over.account),
            Self::Exhausted { .. } => None,
        }
    }

    /// Libraries that retry with a smaller batch go by the text. Accelerate looks for
    /// " out of memory.", and Lightning for "CUDA" or for the stock CPU allocator's words.
    pub(crate) fn describe(self, payer: &str) -> String {
        match self {
            Self::OverLimit(over) => {
                let (place, ending) = match over.device.cuda_index() {
                    Some(_) => (format!(" of CUDA memory on {}", over.device), ""),
                    None => (String::new(), " (DefaultCPUAllocator: can't allocate memory.)"),
                };
                format!(
                    "{payer} is out of memory. Tried to allocate {} ({} bytes){place} with {} in \
                     use, and its limit is {}.{ending}",
                    Bytes(over.requested),
                    over.requested,
                    Bytes(over.live),
                    Bytes(over.limit),
                )
            }
            Self::Exhausted { requested } => format!(
                "The process is out of memory. DefaultCPUAllocator: can't allocate memory: \
                 you tried to allocate {requested} bytes ({}).",
                Bytes(requested),
            ),
        }
    }
}
