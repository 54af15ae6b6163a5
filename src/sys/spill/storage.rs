//! A libtorch storage as `spill` moves it, and a GPU storage's replica in pinned host memory.

use std::ffi::{c_char, c_void};
use std::ops::Range;
use std::ptr::{self, NonNull};

use crate::spill::{self, Disk, Replica, Urgency};
use crate::sys::Thrown;
use crate::sys::autograd_state::restoring;
use crate::sys::message::checked;

type Boxed = NonNull<c_void>;

shim! {
    fn ta_movable_source(movable: Boxed, source: *mut Source);
    fn ta_movable_has_only(movable: Boxed, users: usize) -> bool;
    fn ta_movable_bytes(movable: Boxed) -> usize;
    fn ta_movable_address(movable: Boxed) -> usize;
    fn ta_movable_note_use(movable: Boxed);
    fn ta_movable_detach(movable: Boxed) -> Boxed;
    fn ta_movable_attach(movable: Boxed, block: Boxed);
    fn ta_movable_drop(movable: Boxed);
    fn ta_block_allocate(source: *const Source, bytes: usize) -> Option<Boxed>;
    fn ta_block_drop(block: Boxed);
    fn ta_host_copy_start(movable: Boxed, offset: usize, bytes: usize, started: *mut *mut c_void) -> *const c_char;
    fn ta_host_copy_return(copy: Boxed, address: usize) -> *const c_char;
    fn ta_host_copy_finish(copy: Boxed) -> *const c_char;
    fn ta_host_copy_drop(copy: Boxed);
}

/// Owns the shim's `Movable`, whose storage is alive for as long as it has a claim.
#[repr(transparent)]
pub(crate) struct Storage(Boxed);
pub(crate) struct Block(Boxed);
/// A part of a GPU's storage, in pinned host memory.
struct Piece(Boxed);
struct OnHost(Vec<Piece>);

// SAFETY: none of the shim's objects is tied to a thread.
unsafe impl Send for Storage {}
// SAFETY: as above.
unsafe impl Send for Piece {}

/// Mirrors `Source` in spill_storage.cpp: an allocator, which is never destroyed, and a device.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Source {
    allocator: usize,
    kind: i8,
    index: i8,
}

assert_layout!(Source, 16, allocator: 0, kind: 8, index: 9);

/// `c10::DeviceType::CPU`.
const CPU: i8 = 0;

impl spill::Storage for Storage {
    type Block = Block;
    type Source = Source;

    fn source(&self) -> Source {
        let mut source = Source::default();
        // SAFETY: the storage is alive.
        unsafe { ta_movable_source(self.0, &mut source) };
        source
    }

    fn allocate(source: Source, bytes: usize) -> Option<Block> {
        // SAFETY: the shim filled the source in.
        restoring(|| unsafe { ta_block_allocate(&source, bytes) }).map(Block)
    }

    fn has_only(&self, users: usize) -> bool {
        // SAFETY: the storage is alive.
        unsafe { ta_movable_has_only(self.0, users) }
    }

    fn bytes(&self) -> usize {
        // SAFETY: the storage is alive.
        unsafe { ta_movable_bytes(self.0) }
    }

    fn note_use(&mut self) {
        // SAFETY: the storage is alive.
        unsafe { ta_movable_note_use(self.0) }
    }

    unsafe fn write(&mut self, disk: &Disk, urgency: Urgency) -> Result<Box<dyn Replica>, String> {
        if self.source().kind == CPU {
            // SAFETY: the caller promises that the storage keeps its memory.
            return unsafe { disk.write(ta_movable_address(self.0), self.bytes(), urgency) };
        }
        let start = |piece: Range<usize>| {
            let mut copy = ptr::null_mut();
            // SAFETY: as above. Unless it fails, the shim gives a new object.
            unsafe {
                checked(ta_host_copy_start(self.0, piece.start, piece.len(), &mut copy))?;
                Ok(Piece(NonNull::new_unchecked(copy)))
            }
        };
        let pieces: Result<_, _> = spill::pinned_pieces(self.bytes()).map(start).collect();
        Ok(Box::new(OnHost(pieces.map_err(describe)?)))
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

impl Replica for OnHost {
    unsafe fn read(&mut self, address: usize, _urgency: Urgency) -> Result<(), String> {
        // SAFETY: promised by the caller.
        let start = |piece: &Piece| unsafe { checked(ta_host_copy_return(piece.0, address)) };
        self.0.iter().try_for_each(start).map_err(describe).inspect_err(|_| self.cancel())
    }

    fn finish(&mut self) -> Result<(), String> {
        // All are waited for, even after one has failed.
        self.0.iter().map(Piece::finish).fold(Ok(()), Result::and).map_err(describe)
    }

    /// A stream cannot take back what is queued on it.
    fn cancel(&mut self) {
        _ = self.finish();
    }
}

impl Piece {
    fn finish(&self) -> Result<(), Thrown> {
        // SAFETY: we own the copy.
        unsafe { checked(ta_host_copy_finish(self.0)) }
    }
}

fn describe(Thrown(text): Thrown) -> String {
    format!(
        "copying between the GPU and pinned host memory failed: {}.",
        text.trim_end_matches('.')
    )
}

impl Drop for Storage {
    fn drop(&mut self) {
        // SAFETY: we own the object, and dropping it does not touch the storage.
        unsafe { ta_movable_drop(self.0) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: we own the block, and this is its last use.
        unsafe { ta_block_drop(self.0) }
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        _ = self.finish();
        // SAFETY: we own the copy, and this is its last use.
        unsafe { ta_host_copy_drop(self.0) }
    }
}
