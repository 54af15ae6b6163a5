//! Why an allocation was refused.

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
}

/// Tells accounts apart for as long as they live.
#[derive(Debug, Clone, Copy, PartialEq)]
#[repr(transparent)]
pub(crate) struct AccountId(pub(super) usize);

impl Refusal {
    /// Libraries that retry with a smaller batch look for " out of memory." in the text.
    pub(crate) fn describe(self, payer: &str) -> String {
        match self {
            Self::OverLimit(over) => format!(
                "{payer} is out of memory. Tried to allocate {} ({} bytes) with {} in use, \
                 and its limit is {}.",
                Bytes(over.requested),
                over.requested,
                Bytes(over.live),
                Bytes(over.limit),
            ),
            Self::Exhausted { requested } => format!(
                "The process is out of memory. DefaultCPUAllocator: can't allocate memory: \
                 you tried to allocate {requested} bytes ({}).",
                Bytes(requested),
            ),
        }
    }
}
