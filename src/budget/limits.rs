//! The most that an account may hold on each device.

use std::sync::Arc;

use super::device::Device;

#[derive(Clone, Default)]
pub(crate) struct Limits {
    cpu: Option<usize>,
    /// Behind a pointer, because most limits have none and each arena copies its own.
    cuda: Option<Arc<CudaLimits>>,
}

#[derive(Clone, Default)]
struct CudaLimits {
    each: Option<usize>,
    named: Vec<(Device, usize)>,
}

impl From<Option<usize>> for Limits {
    #[inline]
    fn from(cpu: Option<usize>) -> Self {
        Self { cpu, cuda: None }
    }
}

impl Limits {
    /// A device's own limit takes the place of the one for each CUDA device.
    #[inline]
    pub(crate) fn on(&self, device: Device) -> Option<usize> {
        if device == Device::CPU {
            return self.cpu;
        }
        let cuda = self.cuda.as_ref()?;
        cuda.named.iter().rfind(|it| it.0 == device).map(|it| it.1).or(cuda.each)
    }

    /// The tightest of them, whatever its device.
    #[cfg(extension)]
    pub(crate) fn least(&self) -> usize {
        let cuda = self.cuda.iter().flat_map(|it| it.named.iter().map(|it| it.1).chain(it.each));
        cuda.chain(self.cpu).min().unwrap_or(usize::MAX)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.cpu.is_none() && !self.covers_cuda()
    }

    #[inline]
    pub(crate) fn covers_cuda(&self) -> bool {
        self.cuda.is_some()
    }

    pub(crate) fn set(&mut self, device: Device, bytes: usize) {
        match device {
            Device::CPU => self.cpu = Some(bytes),
            _ => Arc::make_mut(self.cuda.get_or_insert_default()).named.push((device, bytes)),
        }
    }

    #[cfg(extension)]
    pub(crate) fn set_each_cuda_device(&mut self, bytes: usize) {
        Arc::make_mut(self.cuda.get_or_insert_default()).each = Some(bytes);
    }
}
