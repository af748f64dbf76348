//! Questions to Linux's dynamic loader.

use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The file that holds this code: the command, or the Python extension.
pub fn own_file() -> Result<PathBuf, String> {
    let holder = |address: usize| {
        // SAFETY: zeros are a valid `Dl_info`, and the loader only looks the address up.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(address as *const _, &mut info) != 0 && !info.dli_fname.is_null()).then_some(info)
        }
    };
    // SAFETY: it takes no pointers.
    let program = holder(unsafe { libc::getauxval(libc::AT_PHDR) } as usize).map(|info| info.dli_fbase);
    // The loader knows the program only by the name that it was started with.
    let Some(library) = holder(own_file as *const () as usize).filter(|own| Some(own.dli_fbase) != program)
    else {
        return std::env::current_exe().map_err(|error| format!("this program's path is unknown: {error}"));
    };
    // SAFETY: the name lasts as long as the library.
    Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(library.dli_fname) }.to_bytes()).into())
}

/// Whether the library at `path` has `symbol`, or why it cannot be loaded. It stays loaded.
pub fn library_has(path: &Path, symbol: &CStr) -> Result<bool, String> {
    let path = CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
    // SAFETY: the user vouches for the library, whose initialisers run. After a failure, there is an error text.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        if library.is_null() {
            return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into_owned());
        }
        Ok(!libc::dlsym(library, symbol.as_ptr()).is_null())
    }
}
