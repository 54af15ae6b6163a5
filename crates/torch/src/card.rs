//! What fills a GPU that the process has used.

use torcharena_core::budget::{Cache, Card, Device};

/// Mirrors `Level` in cuda.cpp.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Level {
    pub reserved: usize,
    pub in_use: usize,
}

/// Mirrors `Segments` in card.cpp.
#[derive(Default)]
#[repr(C)]
struct Segments {
    requested: usize,
    allocated: usize,
    active: usize,
    inactive_split: usize,
    reserved: usize,
}

/// Mirrors `Occupancy` in card.cpp.
#[derive(Default)]
#[repr(C)]
struct Occupancy {
    free: usize,
    total: usize,
    process: usize,
}

shim! {
    fn ta_last_cuda_level() -> Level;
    fn ta_cuda_segments(index: i8, segments: &mut Segments) -> bool;
    fn ta_cuda_capacity() -> usize;
    fn ta_cuda_occupancy(index: i8, occupancy: &mut Occupancy) -> bool;
}

/// For the current GPU, inside an allocation.
#[cold]
pub(crate) fn learn_capacity(device: Device) {
    // SAFETY: it has no preconditions.
    device.set_capacity(unsafe { ta_cuda_capacity() });
}

/// As of this thread's last allocation on a GPU. Only torch's default allocator tells.
pub fn last_level() -> Level {
    // SAFETY: it has no preconditions.
    unsafe { ta_last_cuda_level() }
}

/// It takes the lock of torch's allocator, under which observers hear of frees.
pub fn cache(device: Device) -> Option<Cache> {
    let mut segments = Segments::default();
    // SAFETY: it has no preconditions.
    unsafe { ta_cuda_segments(device.cuda_index()? as i8, &mut segments) }.then_some(())?;
    let Segments { requested, allocated, active, inactive_split, reserved } = segments;
    // cudaMallocAsync counts no requests.
    let tensors = if requested > 0 { requested } else { allocated }.min(reserved);
    let taken = (active + inactive_split).clamp(tensors, reserved);
    (reserved > 0).then_some(Cache {
        tensors,
        idle: reserved - taken,
        fragmentation: taken - tensors,
    })
}

pub fn now(device: Device) -> Option<Card> {
    let mut occupancy = Occupancy::default();
    // SAFETY: it has no preconditions.
    unsafe { ta_cuda_occupancy(device.cuda_index()? as i8, &mut occupancy) }.then_some(())?;
    let (Occupancy { free, total, process }, cache) =
        (occupancy, cache(device).unwrap_or_default());
    // Some drivers have no figure, and a pid may be another container's.
    let process = Some(process).filter(|it| (cache.reserved().max(1)..=total).contains(it));
    Some(Card { cache, free, total, process })
}
