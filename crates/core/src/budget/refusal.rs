//! Why an allocation was refused.

use super::device::Device;
use super::size::Bytes;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Refusal {
    OverLimit(OverLimit),
    /// The operating system has no more memory to give.
    Exhausted {
        requested: usize,
    },
}

/// Why an allocation fails for good.
#[derive(Debug, PartialEq)]
pub enum Failure {
    Refused(Refusal),
    /// An observer could not make room, for this reason.
    NoRoom(String),
    /// Likewise, but the cause was no lack of space, so a smaller request would fail too.
    Broken(String),
}

/// A request that would exceed a limit.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct OverLimit {
    pub requested: usize,
    pub limit: usize,
    pub live: usize,
    /// The account whose limit it is.
    pub account: AccountId,
    pub device: Device,
}

/// Tells accounts apart for as long as they live.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct AccountId(pub(super) usize);

impl AccountId {
    /// Whether it is all zeros, as none of an account is.
    pub fn is_blank(self) -> bool {
        self.0 == 0
    }
}

impl Refusal {
    /// The account whose limit it is.
    pub fn account(self) -> Option<AccountId> {
        match self {
            Self::OverLimit(over) => Some(over.account),
            Self::Exhausted { .. } => None,
        }
    }

    /// Libraries that retry with a smaller batch go by the text. Accelerate looks for
    /// " out of memory.", and Lightning for "CUDA" or for the stock CPU allocator's words.
    pub fn describe(self, payer: &str) -> String {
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
