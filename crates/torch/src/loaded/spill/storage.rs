//! A GPU's storage as `spill` moves it, and the host memory that it is copied to.

use std::ffi::{c_char, c_void};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::OnceLock;

use torcharena_core::budget::Payer;
use torcharena_core::spill;

use crate::Thrown;
use crate::allocator::Router;
use crate::loaded::autograd_state::for_spilling;
use crate::message::checked;

type Boxed = NonNull<c_void>;

shim! {
    fn ta_movable_source(movable: Boxed) -> Source;
    fn ta_movable_has_only(movable: Boxed, users: usize) -> bool;
    fn ta_movable_bytes(movable: Boxed) -> usize;
    fn ta_movable_address(movable: Boxed) -> usize;
    fn ta_movable_note_idle(movable: Boxed);
    fn ta_movable_note_use(movable: Boxed);
    fn ta_movable_detach(movable: Boxed) -> Boxed;
    fn ta_movable_attach(movable: Boxed, block: Boxed);
    fn ta_movable_drop(movable: Boxed);
    fn ta_block_allocate(source: *const Source, bytes: usize) -> Option<Boxed>;
    fn ta_block_drop(block: Boxed);
    fn ta_movable_wait(movable: Boxed) -> *const c_char;
    fn ta_buffer_pin(source: *const Source, bytes: usize) -> Option<Boxed>;
    fn ta_buffer_borrow(source: *const Source, memory: usize, bytes: usize) -> Boxed;
    fn ta_buffer_address(buffer: Boxed) -> usize;
    fn ta_buffer_start(buffer: Boxed, address: usize, is_to_host: bool) -> *const c_char;
    fn ta_buffer_finish(buffer: Boxed) -> *const c_char;
    fn ta_buffer_drop(buffer: Boxed);
    fn ta_empty_pinned_cache();
}

// The shim's `Movable`. Its storage is alive for as long as it has a claim, and a drop leaves it
// be.
handle!(pub struct Storage, deleted by ta_movable_drop);
handle!(pub struct Block, deleted by drop_block);
handle!(pub struct Buffer, deleted by ta_buffer_drop);

/// # Safety
/// It must be the block's last use.
unsafe fn drop_block(block: Boxed) {
    // SAFETY: passed on from the caller.
    for_spilling(|| unsafe { ta_block_drop(block) });
}

type WithPayer = fn(&mut dyn FnMut(Payer<'_>));

static WITH_PAYER: OnceLock<WithPayer> = OnceLock::new();

/// The router's payers pay for pinned memory.
pub(super) fn install<R: Router>() {
    WITH_PAYER.get_or_init(|| |work| R::with_payer(work));
}

// SAFETY: none of the shim's objects is tied to a thread.
unsafe impl Send for Storage {}
// SAFETY: as above.
unsafe impl Send for Buffer {}

/// Mirrors `Source` in spill_storage.cpp: an allocator, which is never destroyed, and a device.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Source {
    allocator: usize,
    kind: i8,
    index: i8,
}

impl spill::Storage for Storage {
    type Block = Block;
    type Buffer = Buffer;
    type Source = Source;

    fn source(&self) -> Source {
        // SAFETY: the storage is alive.
        unsafe { ta_movable_source(self.0) }
    }

    fn allocate(source: Source, bytes: usize) -> Option<Block> {
        // SAFETY: the shim filled the source in.
        for_spilling(|| unsafe { ta_block_allocate(&source, bytes) }).map(Block)
    }

    fn with_payer<R>(_source: Source, work: impl FnOnce(Payer<'_>) -> R) -> R {
        let (mut work, mut result) = (Some(work), None);
        let with_payer = WITH_PAYER.get().expect("nothing is saved before it is installed");
        for_spilling(|| with_payer(&mut |payer| result = work.take().map(|work| work(payer))));
        result.expect("a router does its work")
    }

    fn pin(source: Source, bytes: usize) -> Option<Buffer> {
        // SAFETY: the shim filled the source in.
        unsafe { ta_buffer_pin(&source, bytes) }.map(Buffer)
    }

    fn empty_pinned_cache() {
        // SAFETY: it has no preconditions.
        unsafe { ta_empty_pinned_cache() }
    }

    unsafe fn borrow(source: Source, memory: Range<usize>) -> Buffer {
        // SAFETY: passed on from the caller.
        Buffer(unsafe { ta_buffer_borrow(&source, memory.start, memory.len()) })
    }

    fn has_only(&self, users: usize) -> bool {
        // SAFETY: the storage is alive.
        unsafe { ta_movable_has_only(self.0, users) }
    }

    fn bytes(&self) -> usize {
        // SAFETY: the storage is alive.
        unsafe { ta_movable_bytes(self.0) }
    }

    fn note_idle(&mut self) {
        // SAFETY: the storage is alive, and is a GPU's.
        unsafe { ta_movable_note_idle(self.0) }
    }

    fn note_use(&mut self) {
        // SAFETY: the storage is alive.
        unsafe { ta_movable_note_use(self.0) }
    }

    fn wait_until_unused(&mut self) -> Result<usize, String> {
        // SAFETY: the storage is alive, and is a GPU's.
        unsafe { checked(ta_movable_wait(self.0)).map(|()| ta_movable_address(self.0)) }
            .map_err(describe)
    }

    unsafe fn detach(&mut self) -> Block {
        // SAFETY: promised by the caller.
        Block(unsafe { ta_movable_detach(self.0) })
    }

    fn attach(&mut self, block: Block) -> usize {
        // SAFETY: the storage is alive, and the shim leaves the block empty.
        unsafe {
            ta_movable_attach(self.0, block.0);
            ta_movable_address(self.0)
        }
    }
}

impl spill::Buffer for Buffer {
    fn address(&self) -> usize {
        // SAFETY: we own the buffer.
        unsafe { ta_buffer_address(self.0) }
    }

    unsafe fn start_filling(&mut self, address: usize) -> Result<(), String> {
        // SAFETY: passed on from the caller.
        unsafe { checked(ta_buffer_start(self.0, address, true)) }.map_err(describe)
    }

    unsafe fn start_returning(&mut self, address: usize) -> Result<(), String> {
        // SAFETY: passed on from the caller.
        unsafe { checked(ta_buffer_start(self.0, address, false)) }.map_err(describe)
    }

    fn finish(&mut self) -> Result<(), String> {
        // SAFETY: we own the buffer.
        unsafe { checked(ta_buffer_finish(self.0)) }.map_err(describe)
    }
}

fn describe(Thrown(text): Thrown) -> String {
    let cause = text.trim_end_matches('.');
    format!("copying between the GPU and host memory failed: {cause}.")
}
