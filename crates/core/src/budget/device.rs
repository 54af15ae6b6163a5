//! Devices and their limits. Each device is counted and limited on its own.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Zero until a GPU's first allocation. To ask earlier would start CUDA, which `fork` does not survive.
static CAPACITIES: [AtomicUsize; Device::COUNT] = [const { AtomicUsize::new(0) }; Device::COUNT];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Default)]
#[repr(transparent)]
pub struct Device(pub(super) u8);

impl Device {
    pub const CPU: Self = Self(0);
    /// Torch numbers devices with a signed byte.
    pub const COUNT: usize = 1 + 128;

    pub fn cuda(index: usize) -> Option<Self> {
        (index < Self::COUNT - 1).then(|| Self(index as u8 + 1))
    }

    /// `None` for the CPU.
    #[inline]
    pub fn cuda_index(self) -> Option<usize> {
        usize::from(self.0).checked_sub(1)
    }

    /// All of a GPU's memory, once it has been asked for any.
    #[inline]
    pub fn capacity(self) -> Option<usize> {
        Some(CAPACITIES[usize::from(self.0)].load(Relaxed)).filter(|&bytes| bytes > 0)
    }

    pub fn set_capacity(self, bytes: usize) {
        CAPACITIES[usize::from(self.0)].store(bytes, Relaxed);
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

/// The most that an account may hold on each device.
#[derive(Clone, Default)]
pub struct Limits {
    cpu: Option<usize>,
    /// Behind a pointer, because most limits have none and each arena copies its own.
    cuda: Option<Arc<CudaLimits>>,
}

#[derive(Clone, Default)]
struct CudaLimits {
    each: Option<GpuLimit>,
    named: Vec<(Device, GpuLimit)>,
}

#[derive(Clone, Copy)]
enum GpuLimit {
    Bytes(usize),
    /// Of its capacity.
    Share(f64),
}

impl GpuLimit {
    fn within(self, capacity: Option<usize>) -> Option<usize> {
        match self {
            Self::Bytes(bytes) => Some(bytes),
            Self::Share(share) => Some(((capacity? as f64 * share) as usize).max(1)),
        }
    }
}

impl From<Option<usize>> for Limits {
    #[inline]
    fn from(cpu: Option<usize>) -> Self {
        Self { cpu, cuda: None }
    }
}

impl Limits {
    /// The same limit for each device, on its own.
    pub fn on_each_device(bytes: usize) -> Self {
        let cuda = CudaLimits { each: Some(GpuLimit::Bytes(bytes)), named: Vec::new() };
        Self { cpu: Some(bytes), cuda: Some(Arc::new(cuda)) }
    }

    /// A device's own limit takes the place of the one for each CUDA device.
    #[inline]
    pub fn on(&self, device: Device) -> Option<usize> {
        if device == Device::CPU {
            return self.cpu;
        }
        let cuda = self.cuda.as_ref()?;
        cuda.named
            .iter()
            .rfind(|it| it.0 == device)
            .map(|it| it.1)
            .or(cuda.each)?
            .within(device.capacity())
    }

    /// The tightest of them, whatever its device. A share of a GPU is left out.
    pub fn least(&self) -> usize {
        let cuda = self.cuda.iter().flat_map(|it| it.named.iter().map(|it| it.1).chain(it.each));
        cuda.filter_map(|it| it.within(None)).chain(self.cpu).min().unwrap_or(usize::MAX)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.cpu.is_none() && !self.covers_cuda()
    }

    #[inline]
    pub fn covers_cuda(&self) -> bool {
        self.cuda.is_some()
    }

    pub fn set(&mut self, device: Device, bytes: usize) {
        match device {
            Device::CPU => self.cpu = Some(bytes),
            _ => self.set_on_gpu(Some(device), GpuLimit::Bytes(bytes)),
        }
    }

    pub fn set_each_cuda_device(&mut self, bytes: usize) {
        self.set_on_gpu(None, GpuLimit::Bytes(bytes));
    }

    /// Of one GPU's memory, or with `None` of each one's.
    pub fn set_share(&mut self, gpu: Option<Device>, share: f64) {
        self.set_on_gpu(gpu, GpuLimit::Share(share));
    }

    fn set_on_gpu(&mut self, gpu: Option<Device>, limit: GpuLimit) {
        let cuda = Arc::make_mut(self.cuda.get_or_insert_default());
        match gpu {
            Some(gpu) => cuda.named.push((gpu, limit)),
            None => cuda.each = Some(limit),
        }
    }
}
