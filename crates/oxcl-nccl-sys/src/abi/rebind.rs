//! Makes NCCL's calls to its own functions reach them, and not the stand-in's.
//!
//! NCCL calls some of its exports through its linkage table, which the loader fills from the first library
//! that has the name. `RTLD_DEEPBIND` is no cure: it does nothing to a library that is loaded already, and
//! PyTorch loads its NCCL even under the stand-in.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, slice};

use libc::{Elf64_Phdr, Elf64_Sym};

const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;
const STT_FUNC: u8 = 2;

/// `Elf64_Rela`. One that names a function stores that function's address, plus the addend.
#[repr(C)]
struct Relocation {
    offset: usize,
    info: usize,
    addend: usize,
}

struct Loaded {
    base: usize,
    segments: Vec<Elf64_Phdr>,
}

impl Loaded {
    fn holding(address: usize) -> Option<Self> {
        unsafe extern "C" fn list(info: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
            // SAFETY: the loader describes one library, and `all` is the vector below.
            unsafe {
                let segments = slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into()).to_vec();
                (*all.cast::<Vec<Loaded>>()).push(Loaded { base: (*info).dlpi_addr as usize, segments });
            }
            0
        }
        let mut all = Vec::<Self>::new();
        // SAFETY: `list` takes the vector that it is given here.
        unsafe { libc::dl_iterate_phdr(Some(list), (&raw mut all).cast()) };
        all.into_iter().find(|library| library.ranges(libc::PT_LOAD).any(|range| range.contains(&address)))
    }

    fn ranges(&self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        self.segments.iter().filter(move |segment| segment.p_type == kind).map(|segment| {
            let start = self.base + segment.p_vaddr as usize;
            start..start + segment.p_memsz as usize
        })
    }

    /// An entry of the dynamic section.
    fn entry(&self, tag: usize) -> Option<usize> {
        let section = self.ranges(libc::PT_DYNAMIC).next()?;
        // SAFETY: the section is mapped, and holds pairs of words.
        let entries =
            unsafe { slice::from_raw_parts(section.start as *const [usize; 2], section.len() / 16) };
        entries.iter().take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag).map(|entry| entry[1])
    }

    /// The table that an entry points to. Some loaders have added the base to the entry, and some have not.
    fn table<T>(&self, tag: usize) -> Option<*const T> {
        self.entry(tag).map(|value| if value < self.base { self.base + value } else { value } as *const T)
    }

    /// Every place that should hold the address of one of the library's own `nccl` functions, and that address.
    fn own_references(&self) -> Option<Vec<(usize, usize)>> {
        let (symbols, names) = (self.table::<Elf64_Sym>(DT_SYMTAB)?, self.table::<c_char>(DT_STRTAB)?);
        let mut found = Vec::new();
        for (table, size) in [(DT_JMPREL, DT_PLTRELSZ), (DT_RELA, DT_RELASZ)] {
            let Some((table, size)) = self.table::<Relocation>(table).zip(self.entry(size)) else { continue };
            // SAFETY: these are the tables by which the loader linked the library.
            unsafe {
                for relocation in slice::from_raw_parts(table, size / size_of::<Relocation>()) {
                    let symbol = &*symbols.add(relocation.info >> 32);
                    let is_own_function = symbol.st_shndx != 0 && symbol.st_info & 0xf == STT_FUNC;
                    let name = || CStr::from_ptr(names.add(symbol.st_name as usize)).to_bytes();
                    if is_own_function && name().starts_with(b"nccl") {
                        let target = (self.base + symbol.st_value as usize).wrapping_add(relocation.addend);
                        found.push((self.base + relocation.offset, target));
                    }
                }
            }
        }
        Some(found)
    }

    /// # Safety
    /// `place` and `target` are a pair from [`Loaded::own_references`].
    unsafe fn store(&self, place: usize, target: usize) -> io::Result<()> {
        // SAFETY: it takes no pointers.
        let size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let page = |address: usize| address - address % size;
        // The loader protects whole pages only.
        let is_protected = self
            .ranges(libc::PT_GNU_RELRO)
            .any(|range| (page(range.start)..page(range.end)).contains(&place));
        let protect = |access| {
            // SAFETY: the page holds data, and stays readable.
            let refused = is_protected && unsafe { libc::mprotect(page(place) as *mut _, size, access) } != 0;
            if refused { Err(io::Error::last_os_error()) } else { Ok(()) }
        };
        protect(libc::PROT_READ | libc::PROT_WRITE)?;
        // SAFETY: the loader itself writes this word, while other threads may read it.
        unsafe { AtomicUsize::from_ptr(place as *mut usize) }.store(target, Ordering::Release);
        protect(libc::PROT_READ)
    }
}

/// Binds the library that holds `function` to its own `nccl` functions. That library must stay loaded.
pub fn bind_to_itself(function: *const c_void) -> Result<(), String> {
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock();
    let refusal = |why: &dyn std::fmt::Display| format!("cannot bind NCCL to its own functions: {why}");
    let library = Loaded::holding(function as usize).ok_or_else(|| refusal(&"it is not loaded"))?;
    let references = library.own_references().ok_or_else(|| refusal(&"it has no table of symbols"))?;
    // SAFETY: each pair is from `own_references`.
    let store = |(place, target)| unsafe { library.store(place, target) };
    references.into_iter().try_for_each(store).map_err(|error| refusal(&error))
}
