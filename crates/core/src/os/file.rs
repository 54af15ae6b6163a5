//! Unlinked files, and moving pages between them and memory.
//!
//! Transfers go straight to the kernel, so the pager's wrappers of the C library never see them.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{ptr, slice};

use rustix::fs::{Advice, OFlags, fadvise, fcntl_setfl, fstatfs, statfs};
use rustix::io::{pread, pwrite, retry_on_intr};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use super::memory::{self, PAGE};

const RAMFS_MAGIC: libc::c_long = 0x8584_58f6;
const IN_RAM: [libc::c_long; 3] = [libc::TMPFS_MAGIC, libc::HUGETLBFS_MAGIC, RAMFS_MAGIC];

/// Says whether the file system lets transfers bypass the page cache.
pub fn bypass_cache(file: &File) -> bool {
    fcntl_setfl(file, OFlags::DIRECT).is_ok()
}

/// Drops the cached pages that no process has mapped.
pub fn drop_cache(file: &File, offset: u64, len: usize) {
    _ = fadvise(file, offset, NonZeroU64::new(len as u64), Advice::DontNeed);
}

/// `file` is new and empty, and may be written to.
pub fn is_in_ram(file: &File) -> io::Result<bool> {
    match fstatfs(file)?.f_type {
        // An overlay does not say what is behind it, and a container cannot see that folder.
        libc::OVERLAYFS_SUPER_MAGIC => keeps_its_pages(file),
        kind => Ok(IN_RAM.contains(&kind)),
    }
}

/// Whether it is an ordinary file, in a file system that does not say that it is in RAM.
pub fn is_on_disk(path: &str) -> bool {
    Path::new(path).is_file() && statfs(path).is_ok_and(|it| !IN_RAM.contains(&it.f_type))
}

/// Whether a page stays in memory once it has been written out and dropped.
pub(crate) fn keeps_its_pages(file: &File) -> io::Result<bool> {
    file.write_all_at(&[1; PAGE], 0)?;
    file.sync_data()?;
    drop_cache(file, 0, 0);
    // SAFETY: the mapping is new, nothing reads it, and it ends here.
    unsafe {
        let page =
            mmap(ptr::null_mut(), PAGE, ProtFlags::READ, MapFlags::SHARED, file, 0)? as usize;
        let is_resident = memory::resident_bytes(page..page + PAGE) > 0;
        memory::release(page..page + PAGE);
        Ok(is_resident)
    }
}

/// Maps a file that holds one `T`, for processes to share. An error says `what` it should have been.
pub fn map_shared<T>(file: &File, what: &str) -> io::Result<*mut T> {
    if file.metadata()?.len() != size_of::<T>() as u64 {
        return Err(io::Error::other(format!("it is not {what}")));
    }
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new.
    Ok(unsafe { mmap(ptr::null_mut(), size_of::<T>(), access, MapFlags::SHARED, file, 0) }?.cast())
}

/// # Safety
/// The pages must be readable, and not change meanwhile.
pub unsafe fn write(file: &File, offset: u64, pages: Range<usize>) -> io::Result<()> {
    // SAFETY: promised by the caller.
    let memory = unsafe { slice::from_raw_parts(pages.start as *const u8, pages.len()) };
    in_full(memory.len(), |done| pwrite(file, &memory[done..], offset + done as u64))
}

/// # Safety
/// The pages must be writable, and the caller's alone.
pub unsafe fn read(file: &File, offset: u64, pages: Range<usize>) -> io::Result<()> {
    // SAFETY: promised by the caller.
    let memory = unsafe { slice::from_raw_parts_mut(pages.start as *mut u8, pages.len()) };
    in_full(pages.len(), |done| pread(file, &mut memory[done..], offset + done as u64))
}

fn in_full(len: usize, mut step: impl FnMut(usize) -> rustix::io::Result<usize>) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        match retry_on_intr(|| step(done))? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            bytes => done += bytes,
        }
    }
    Ok(())
}
