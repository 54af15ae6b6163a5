//! Where memory is. Each device is counted and limited on its own.

use std::fmt;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Default)]
#[repr(transparent)]
pub(crate) struct Device(pub(super) u8);

impl Device {
    pub(crate) const CPU: Self = Self(0);
    /// Torch numbers devices with a signed byte.
    pub(crate) const COUNT: usize = 1 + 128;

    pub(crate) fn cuda(index: usize) -> Option<Self> {
        (index < Self::COUNT - 1).then(|| Self(index as u8 + 1))
    }

    /// `None` for the CPU.
    #[inline]
    pub(crate) fn cuda_index(self) -> Option<usize> {
        usize::from(self.0).checked_sub(1)
    }
}

/// As torch writes it.
impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cuda_index() {
            None => write!(formatter, "cpu"),
            Some(index) => write!(formatter, "cuda:{index}"),
        }
    }
}
