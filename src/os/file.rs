//! Moves bytes between raw memory and a file, through the page cache or past it.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::{io, mem, slice};

use super::memory::PAGE;

/// Past the cache, addresses, offsets and lengths must all be whole pages. What is not so aligned
/// goes through a buffer of at most this size.
const BUFFER: usize = 1 << 20;

pub(crate) fn bypass_cache(file: &File) -> io::Result<()> {
    // SAFETY: the file is open.
    checked(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFL, libc::O_DIRECT) })
}

pub(crate) fn is_in_ram(file: &File) -> io::Result<bool> {
    const RAMFS_MAGIC: libc::c_long = 0x8584_58f6;
    // SAFETY: zeros are a valid `statfs`, and the file is open.
    let kind = unsafe {
        let mut facts: libc::statfs = mem::zeroed();
        checked(libc::fstatfs(file.as_raw_fd(), &mut facts))?;
        facts.f_type
    };
    Ok([libc::TMPFS_MAGIC, libc::HUGETLBFS_MAGIC, RAMFS_MAGIC].contains(&kind))
}

/// What this thread has read so far that the page cache did not have.
pub(crate) fn bytes_from_devices() -> usize {
    // SAFETY: zeros are a valid `rusage`, which the call only writes to.
    unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_inblock as usize * 512
    }
}

/// Fails if the kernel has lost cached writes since the last call. It waits for nothing, because
/// it asks about a range that the file does not reach.
pub(crate) fn check_write_back(file: &File) -> io::Result<()> {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE;
    // SAFETY: the file is open.
    match checked(unsafe { libc::sync_file_range(file.as_raw_fd(), 1 << 62, 1, flags) }) {
        // A sandbox may not offer the call.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)) => Ok(()),
        outcome => outcome,
    }
}

/// A direct write fills its last page with zeros.
///
/// # Safety
/// The memory must be valid, and not change meanwhile.
pub(crate) unsafe fn write(
    file: &File,
    offset: u64,
    address: usize,
    bytes: usize,
    is_direct: bool,
) -> io::Result<()> {
    // SAFETY: promised by the caller.
    let memory = unsafe { slice::from_raw_parts(address as *const u8, bytes) };
    let (straight, rest) = memory.split_at(straight_bytes(address, bytes, is_direct));
    let (mut buffer, mut at) = (Buffer::for_at_most(rest.len()), offset + straight.len() as u64);
    file.write_all_at(straight, offset)?;
    for piece in rest.chunks(BUFFER) {
        let pages = buffer.pages_for(piece.len());
        pages[..piece.len()].copy_from_slice(piece);
        pages[piece.len()..].fill(0);
        file.write_all_at(pages, at)?;
        at += piece.len() as u64;
    }
    Ok(())
}

/// # Safety
/// The memory must be valid, and nothing else may use it meanwhile.
pub(crate) unsafe fn read(
    file: &File,
    offset: u64,
    address: usize,
    bytes: usize,
    is_direct: bool,
) -> io::Result<()> {
    // SAFETY: promised by the caller.
    let memory = unsafe { slice::from_raw_parts_mut(address as *mut u8, bytes) };
    let (straight, rest) = memory.split_at_mut(straight_bytes(address, bytes, is_direct));
    let (mut buffer, mut at) = (Buffer::for_at_most(rest.len()), offset + straight.len() as u64);
    file.read_exact_at(straight, offset)?;
    for piece in rest.chunks_mut(BUFFER) {
        let pages = buffer.pages_for(piece.len());
        file.read_exact_at(pages, at)?;
        piece.copy_from_slice(&pages[..piece.len()]);
        at += piece.len() as u64;
    }
    Ok(())
}

/// How many of the first bytes need no buffer.
fn straight_bytes(address: usize, bytes: usize, is_direct: bool) -> usize {
    match (is_direct, address.is_multiple_of(PAGE)) {
        (false, _) => bytes,
        (true, true) => bytes - bytes % PAGE,
        (true, false) => 0,
    }
}

struct Buffer(Vec<u8>);

impl Buffer {
    fn for_at_most(bytes: usize) -> Self {
        Self(vec![0; if bytes == 0 { 0 } else { bytes.min(BUFFER).next_multiple_of(PAGE) + PAGE }])
    }

    fn pages_for(&mut self, bytes: usize) -> &mut [u8] {
        let start = self.0.as_ptr().align_offset(PAGE);
        &mut self.0[start..][..bytes.next_multiple_of(PAGE)]
    }
}

fn checked(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
