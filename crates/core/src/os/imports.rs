//! Redirects a loaded library's calls of a function, by rewriting its table of imports.
//!
//! A library calls even its own exported functions through that table, unless it was linked not to.
//! No code is changed, and other libraries have their own tables, so they still reach the original.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{io, slice};

use libc::{Elf64_Phdr, Elf64_Rela, Elf64_Sym, dl_phdr_info};
use rustix::mm::{MprotectFlags, mprotect};

use super::memory::PAGE;

// From the ELF specification, and its supplement for x86-64.
const DT_NULL: usize = 0;
const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;
const DT_RELACOUNT: usize = 0x6fff_fff9;
const R_X86_64_GLOB_DAT: u32 = 6;
const R_X86_64_JUMP_SLOT: u32 = 7;

/// The entries through which one library calls functions. The library must stay loaded.
#[derive(Clone, Copy)]
pub struct Imports {
    base: usize,
    segments: &'static [Elf64_Phdr],
}

impl Imports {
    /// Those of the loaded library with this file name.
    pub fn of(name: &str) -> Option<Self> {
        let name = Some(name.as_bytes());
        Self::find(&|path, _| path.to_bytes().rsplit(|&byte| byte == b'/').next() == name)
    }

    /// Each entry, with the symbol of its function. One function may have two entries.
    pub fn slots(&self) -> impl Iterator<Item = (&'static CStr, Slot)> {
        self.slots_where(|_| true)
    }

    /// A function's entry. `address` is the function's if the library defines it, and otherwise
    /// zero. It spares reading all the names, which would make megabytes resident.
    pub fn slot(&self, name: &CStr, address: usize) -> Option<Slot> {
        let value = address.saturating_sub(self.base) as u64;
        let mut slots = self.slots_where(|symbol| address == 0 || symbol.st_value == value);
        slots.find(|slot| slot.0 == name).map(|slot| slot.1)
    }

    /// Those of every loaded library.
    pub(super) fn all() -> Vec<Self> {
        let all = RefCell::new(Vec::new());
        Self::find(&|_, library| {
            all.borrow_mut().push(*library);
            false
        });
        all.into_inner()
    }

    pub(super) fn unnamed_slots(&self) -> impl Iterator<Item = Slot> {
        self.relocations().map(|it| Slot { address: self.base + it.r_offset as usize })
    }

    fn slots_where(
        &self,
        is_wanted: impl Fn(&Elf64_Sym) -> bool,
    ) -> impl Iterator<Item = (&'static CStr, Slot)> {
        let (symbols, names) = (self.address(DT_SYMTAB), self.address(DT_STRTAB));
        self.relocations().filter_map(move |relocation| {
            // SAFETY: a relocation of these kinds has a symbol, and that has a name.
            let name = unsafe {
                let symbol =
                    &*(symbols? as *const Elf64_Sym).add((relocation.r_info >> 32) as usize);
                let symbol = Some(symbol).filter(|it| is_wanted(it))?;
                CStr::from_ptr((names? as *const c_char).add(symbol.st_name as usize))
            };
            Some((name, Slot { address: self.base + relocation.r_offset as usize }))
        })
    }

    /// Those that put a symbol's address in a slot.
    fn relocations(&self) -> impl Iterator<Item = &'static Elf64_Rela> {
        // A library that was built without a PLT has its calls among its other relocations, after
        // the many that have no symbol.
        let nameless = self.entry(DT_RELACOUNT).unwrap_or(0);
        let tables = [(DT_JMPREL, DT_PLTRELSZ, 0), (DT_RELA, DT_RELASZ, nameless)];
        let tables = tables.into_iter().filter_map(|(start, size, skipped)| {
            let count = self.entry(size)? / size_of::<Elf64_Rela>();
            // SAFETY: the dynamic section gives the table's place and size.
            unsafe { slice::from_raw_parts(self.address(start)? as *const Elf64_Rela, count) }
                .get(skipped..)
        });
        tables
            .flatten()
            .filter(|it| [R_X86_64_GLOB_DAT, R_X86_64_JUMP_SLOT].contains(&(it.r_info as u32)))
    }

    fn find(is_wanted: &dyn Fn(&CStr, &Self) -> bool) -> Option<Self> {
        type Search<'a> = (&'a dyn Fn(&CStr, &Imports) -> bool, Option<Imports>);

        unsafe extern "C" fn visit(info: *mut dl_phdr_info, _: usize, data: *mut c_void) -> c_int {
            // SAFETY: the loader describes one library, and passes our pointer on.
            unsafe {
                let (info, (is_wanted, found)) = (&*info, &mut *data.cast::<Search<'_>>());
                let segments = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
                let library = Imports { base: info.dlpi_addr as usize, segments };
                *found = is_wanted(CStr::from_ptr(info.dlpi_name), &library).then_some(library);
                found.is_some().into()
            }
        }

        let mut search: Search<'_> = (is_wanted, None);
        // SAFETY: `visit` is given what it expects.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.1
    }

    fn segment(&self, kind: u32) -> Option<Range<usize>> {
        let segment = self.segments.iter().find(|it| it.p_type == kind)?;
        let start = self.base + segment.p_vaddr as usize;
        Some(start..start + segment.p_memsz as usize)
    }

    /// The access to a page of this library's that cannot be written to.
    fn sealed_access(&self, address: usize) -> Option<MprotectFlags> {
        // The loader makes the whole pages of one segment read-only, once it has filled them in.
        let pages = self.segment(libc::PT_GNU_RELRO).map(|it| it.start / PAGE..it.end / PAGE);
        if pages.is_some_and(|pages| pages.contains(&(address / PAGE))) {
            return Some(MprotectFlags::READ);
        }
        let offset = address.checked_sub(self.base)? as u64;
        let mut loaded = self.segments.iter().filter(|it| it.p_type == libc::PT_LOAD);
        match loaded.find(|it| (it.p_vaddr..it.p_vaddr + it.p_memsz).contains(&offset))?.p_flags {
            flags if flags & libc::PF_W != 0 => None,
            flags if flags & libc::PF_X != 0 => Some(MprotectFlags::READ | MprotectFlags::EXEC),
            _ => Some(MprotectFlags::READ),
        }
    }

    /// glibc has added the base to such entries. Other loaders have not.
    fn address(&self, tag: usize) -> Option<usize> {
        self.entry(tag).map(|it| if it < self.base { self.base + it } else { it })
    }

    fn entry(&self, tag: usize) -> Option<usize> {
        let entries = self.segment(libc::PT_DYNAMIC)?.step_by(size_of::<[usize; 2]>());
        // SAFETY: the segment is mapped, and holds pairs of a tag and a value.
        let entries = entries.map(|entry| unsafe { (entry as *const [usize; 2]).read() });
        entries.take_while(|entry| entry[0] != DT_NULL).find(|it| it[0] == tag).map(|it| it[1])
    }
}

/// A word that holds the address of a function: an import, an entry of a vtable, or a symbol's
/// value.
pub struct Slot {
    pub address: usize,
}

impl Slot {
    /// # Safety
    /// The address must be such a word's.
    pub(super) unsafe fn target(&self) -> usize {
        // SAFETY: promised by the caller. The loader may be filling the slot in.
        unsafe { (self.address as *const usize).read_volatile() }
    }

    /// Other threads may be calling through the slot meanwhile.
    ///
    /// # Safety
    /// The address must be such a word's, and no other thread may be redirecting a slot. `function`
    /// must do for every caller what the original did, and never be unloaded.
    pub unsafe fn redirect(&self, function: usize) -> io::Result<()> {
        let library = Imports::find(&|_, library| library.sealed_access(self.address).is_some());
        let sealed = library.and_then(|library| library.sealed_access(self.address));
        let page = (self.address / PAGE * PAGE) as *mut c_void;
        // SAFETY: the page keeps the access that it had.
        let allow = |more| sealed.map_or(Ok(()), |it| unsafe { mprotect(page, PAGE, it | more) });
        allow(MprotectFlags::WRITE)?;
        // SAFETY: the slot is an aligned word, which other threads only load.
        unsafe { AtomicUsize::from_ptr(self.address as *mut usize) }.store(function, SeqCst);
        Ok(allow(MprotectFlags::empty())?)
    }
}
