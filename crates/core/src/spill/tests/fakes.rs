//! A GPU, its storages and their host buffers, made of ordinary memory.

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ops::Range;
use std::slice;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use crate::budget::{Account, Charge, Device, Payer, Reservation};
use crate::spill::fork::{self, lock};
use crate::spill::{Buffer, Storage};

pub(super) fn gpu() -> Device {
    Device::cuda(0).unwrap()
}

thread_local! {
    /// Whether the program is waiting for memory, or for a saved tensor that is out.
    static IS_WAITING: Cell<bool> = const { Cell::new(false) };
}

fn waiting<R>(work: impl FnOnce() -> R) -> R {
    let before = IS_WAITING.replace(true);
    let result = work();
    IS_WAITING.set(before);
    result
}

/// What the storages of one arena share.
pub(super) struct World {
    pub(super) account: Account,
    /// The size of its GPU.
    pub(super) card: AtomicUsize,
    pub(super) times_full: AtomicUsize,
    pub(super) is_bus_broken: AtomicBool,
    /// Storages that were written while the program waited, and ahead of that.
    pub(super) writes: [AtomicUsize; 2],
    /// Those that were read back, and those of them that were still out when they were needed.
    pub(super) reads: AtomicUsize,
    pub(super) misses: AtomicUsize,
}

impl World {
    pub(super) fn payer(&self) -> Payer<'_> {
        Payer { account: Some(&self.account), ..Payer::default() }
    }

    pub(super) fn charge(&self, device: Device, bytes: usize) -> Option<Charge> {
        let payer = self.payer();
        let reservation = payer.pay(|| Reservation::new(payer, device, bytes)).ok()?;
        while device == gpu() && self.account.live_on(device) > self.card.load(SeqCst) {
            self.times_full.fetch_add(1, SeqCst);
            payer.observers().find(|it| it.make_room_on_card(device, bytes) == Ok(true))?;
        }
        Some(reservation.commit(payer))
    }
}

pub(super) struct Memory {
    address: usize,
    layout: Layout,
    _charge: Charge,
}

impl Memory {
    pub(super) fn new(world: &World, bytes: usize) -> Option<Self> {
        let _charge = waiting(|| world.charge(gpu(), bytes))?;
        let layout = Layout::from_size_align(bytes, 64).ok()?;
        // SAFETY: no test asks for zero bytes.
        Some(Self { address: unsafe { alloc::alloc_zeroed(layout) } as usize, layout, _charge })
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: it is ours, and this long.
        unsafe { slice::from_raw_parts_mut(self.address as *mut u8, self.layout.size()) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.bytes().fill(0xff);
        // SAFETY: it was allocated with this layout.
        unsafe { alloc::dealloc(self.address as *mut u8, self.layout) }
    }
}

pub(super) struct Data {
    pub(super) world: &'static World,
    pub(super) size: usize,
    pub(super) memory: Mutex<Option<Memory>>,
}

/// A user of a storage.
#[derive(Clone)]
pub(super) struct Tensor(pub(super) Arc<Data>);

impl Tensor {
    pub(super) fn new(world: &'static World, size: usize, seed: u8) -> Option<Self> {
        let memory = Mutex::new(Some(Memory::new(world, size)?));
        Some(Self(Arc::new(Data { world, size, memory }))).inspect(|tensor| tensor.fill(seed))
    }

    /// No two nearby pages are alike, and the last byte differs from the others.
    fn values(&self, seed: u8) -> Vec<u8> {
        let mut values = vec![seed; self.0.size];
        values.iter_mut().step_by(4096).zip(0..).for_each(|(it, page): (_, u32)| *it = page as u8);
        values[self.0.size - 1] = !seed;
        values
    }

    pub(super) fn fill(&self, seed: u8) {
        lock(&self.0.memory).as_mut().unwrap().bytes().copy_from_slice(&self.values(seed));
    }

    pub(super) fn holds(&self, seed: u8) -> bool {
        lock(&self.0.memory).as_mut().is_some_and(|memory| *memory.bytes() == self.values(seed))
    }
}

pub(super) struct Fake(pub(super) std::sync::Weak<Data>);

impl Fake {
    fn data(&self) -> Arc<Data> {
        self.0.upgrade().expect("a storage is touched only while it has a claim")
    }
}

impl Storage for Fake {
    type Block = Memory;
    type Buffer = OnHost;
    type Source = &'static World;

    fn source(&self) -> &'static World {
        self.data().world
    }

    fn allocate(world: &'static World, bytes: usize) -> Option<Memory> {
        Memory::new(world, bytes)
    }

    fn with_payer<R>(world: &'static World, work: impl FnOnce(Payer<'_>) -> R) -> R {
        work(world.payer())
    }

    fn pin(world: &'static World, bytes: usize) -> Option<OnHost> {
        assert!(!fork::is_busy());
        let mut owned = vec![0; bytes];
        let start = owned.as_mut_ptr() as usize;
        Some(OnHost { memory: start..start + bytes, owned, copy: None, world })
    }

    fn empty_pinned_cache() {}

    unsafe fn borrow(world: &'static World, memory: Range<usize>) -> OnHost {
        OnHost { memory, owned: Vec::new(), copy: None, world }
    }

    fn has_only(&self, users: usize) -> bool {
        self.0.strong_count() == users
    }

    fn bytes(&self) -> usize {
        self.data().size
    }

    fn note_use(&mut self) {}

    fn wait_until_unused(&mut self) -> Result<usize, String> {
        let data = self.data();
        data.world.writes[usize::from(!IS_WAITING.get())].fetch_add(1, SeqCst);
        Ok(lock(&data.memory).as_ref().unwrap().address)
    }

    unsafe fn detach(&mut self) -> Memory {
        lock(&self.data().memory).take().unwrap()
    }

    fn attach(&mut self, block: Memory) -> usize {
        let address = block.address;
        self.data().world.reads.fetch_add(1, SeqCst);
        assert!(lock(&self.data().memory).replace(block).is_none());
        address
    }
}

/// A copy happens as late as it may.
pub(super) struct OnHost {
    memory: Range<usize>,
    owned: Vec<u8>,
    /// To where, and from where.
    copy: Option<(usize, usize)>,
    world: &'static World,
}

impl Buffer for OnHost {
    fn address(&self) -> usize {
        self.memory.start
    }

    unsafe fn start_filling(&mut self, address: usize) -> Result<(), String> {
        if self.world.is_bus_broken.load(SeqCst) {
            return Err("the bus is broken.".into());
        }
        self.copy = Some((self.memory.start, address));
        Ok(())
    }

    unsafe fn start_returning(&mut self, address: usize) -> Result<(), String> {
        self.copy = Some((address, self.memory.start));
        Ok(())
    }

    fn finish(&mut self) -> Result<(), String> {
        if let Some((to, from)) = self.copy.take() {
            // SAFETY: promised by whoever started it.
            unsafe { (to as *mut u8).copy_from(from as *const u8, self.memory.len()) };
        }
        Ok(())
    }
}

impl Drop for OnHost {
    fn drop(&mut self) {
        assert!(self.copy.is_none() && (self.owned.is_empty() || !fork::is_busy()));
    }
}
