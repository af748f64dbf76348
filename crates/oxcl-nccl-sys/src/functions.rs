//! The function table of one loaded NCCL.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use libloading::Library;

use crate::{Comm, Config, CudaStream, DataType, RedOp, Status, UniqueId, Version, find};

/// The first release with pre-multiplied sums.
const OLDEST: Version = Version(21100);

macro_rules! functions {
    (
        $($name:ident($($argument:ty),*) -> $result:ty;)+
        ..
        $($newer:ident($($newer_argument:ty),*) -> $newer_result:ty;)+
    ) => {
        /// A loaded NCCL. It is never unloaded. A function that older releases lack is an `Option`.
        #[allow(non_snake_case, missing_docs)]
        #[derive(Debug)]
        pub struct Nccl {
            /// Where it was found.
            pub path: PathBuf,
            /// Its release.
            pub version: Version,
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)+
            $(pub $newer: Option<unsafe extern "C" fn($($newer_argument),*) -> $newer_result>,)+
        }

        impl Nccl {
            /// # Safety
            /// `library` is an NCCL.
            unsafe fn bind(library: &'static Library, path: &Path, version: Version) -> Result<Self, String> {
                // SAFETY: each type is that of the symbol in nccl.h, and the library is never closed.
                unsafe {
                    Ok(Self {
                        path: path.to_owned(),
                        version,
                        $($name: *library.get(stringify!($name)).map_err(explain)?,)+
                        $($newer: library.get(stringify!($newer)).ok().map(|symbol| *symbol),)+
                    })
                }
            }
        }
    };
}

functions! {
    ncclGetErrorString(Status) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> Status;
    ncclCommInitRank(*mut Comm, c_int, UniqueId, c_int) -> Status;
    ncclCommGetAsyncError(Comm, *mut Status) -> Status;
    ncclCommAbort(Comm) -> Status;
    ncclCommDestroy(Comm) -> Status;
    ncclGroupStart() -> Status;
    ncclGroupEnd() -> Status;
    ncclRedOpCreatePreMulSum(*mut RedOp, *mut c_void, DataType, c_int, Comm) -> Status;
    ncclRedOpDestroy(RedOp, Comm) -> Status;
    ncclAllReduce(*const c_void, *mut c_void, usize, DataType, RedOp, Comm, CudaStream) -> Status;
    ncclReduceScatter(*const c_void, *mut c_void, usize, DataType, RedOp, Comm, CudaStream) -> Status;
    ncclReduce(*const c_void, *mut c_void, usize, DataType, RedOp, c_int, Comm, CudaStream) -> Status;
    ncclBroadcast(*const c_void, *mut c_void, usize, DataType, c_int, Comm, CudaStream) -> Status;
    ncclAllGather(*const c_void, *mut c_void, usize, DataType, Comm, CudaStream) -> Status;
    ncclSend(*const c_void, usize, DataType, c_int, Comm, CudaStream) -> Status;
    ncclRecv(*mut c_void, usize, DataType, c_int, Comm, CudaStream) -> Status;
    ..
    ncclGetLastError(Comm) -> *const c_char;
    ncclCommInitRankConfig(*mut Comm, c_int, UniqueId, c_int, *mut Config) -> Status;
    ncclCommSplit(Comm, c_int, c_int, *mut Comm, *mut Config) -> Status;
    ncclMemAlloc(*mut *mut c_void, usize) -> Status;
    ncclMemFree(*mut c_void) -> Status;
    ncclCommRegister(Comm, *mut c_void, usize, *mut *mut c_void) -> Status;
    ncclCommDeregister(Comm, *mut c_void) -> Status;
    ncclCommWindowRegister(Comm, *mut c_void, usize, *mut *mut c_void, c_int) -> Status;
    ncclCommWindowDeregister(Comm, *mut c_void) -> Status;
    ncclAlltoAll(*const c_void, *mut c_void, usize, DataType, Comm, CudaStream) -> Status;
    ncclGather(*const c_void, *mut c_void, usize, DataType, c_int, Comm, CudaStream) -> Status;
    ncclScatter(*const c_void, *mut c_void, usize, DataType, c_int, Comm, CudaStream) -> Status;
}

/// The loader's own words, which name the file.
pub(crate) fn explain(error: libloading::Error) -> String {
    std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
}

impl Nccl {
    /// The NCCL at `path`, or else the first that is found: in this process, on the system's library path,
    /// or in a wheel of the Python environment. It is never oxcl's own stand-in. The error says why there is none.
    /// This does not start CUDA.
    pub fn load(path: Option<&Path>) -> Result<&'static Self, String> {
        static LOADED: Mutex<BTreeMap<Option<PathBuf>, &'static Nccl>> = Mutex::new(BTreeMap::new());
        if !cfg!(target_os = "linux") {
            return Err("it exists for Linux only".to_owned());
        }
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let key = path.map(Path::to_owned);
        if let Some(nccl) = loaded.get(&key) {
            return Ok(nccl);
        }
        let nccl = path.map_or_else(Self::search, Self::open)?;
        Ok(loaded.entry(key).or_insert(Box::leak(Box::new(nccl))))
    }

    fn search() -> Result<Self, String> {
        let mut found = Self::open(Path::new(find::NAME));
        for path in if found.is_ok() { Vec::new() } else { find::by_path() } {
            found =
                found.or_else(|earlier| Self::open(&path).map_err(|problem| format!("{earlier}; {problem}")));
        }
        found.map_err(|problems| {
            format!(
                "{problems}; install it (pip install nvidia-nccl-cu13, or -cu12), or set OXCL_NCCL_LIBRARY"
            )
        })
    }

    fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: the user vouches for the libraries on their paths, whose initialisers run here.
        let library = unsafe { Library::new(path) }.map_err(explain)?;
        // SAFETY: the symbol is not used.
        if unsafe { library.get::<*const c_void>(crate::abi::MARKER) }.is_ok() {
            return Err(format!("{} is oxcl's own stand-in", path.display()));
        }
        let (library, mut version) = (Box::leak(Box::new(library)), Version(0));
        // SAFETY: a library with this symbol is an NCCL, and `version` is a valid place for the answer.
        unsafe {
            let ask = library.get::<unsafe extern "C" fn(*mut Version) -> Status>("ncclGetVersion");
            let ask = *ask.map_err(explain)?;
            // Otherwise its calls to its own exports would land in a stand-in that was loaded before it.
            crate::abi::bind_to_itself(ask as *const c_void)?;
            if ask(&mut version) != Status::SUCCESS || version < OLDEST {
                return Err(format!(
                    "{} is NCCL {version}, and oxcl needs {OLDEST} or later",
                    path.display()
                ));
            }
            Self::bind(library, path, version)
        }
    }

    /// `status` in words, with NCCL's latest warning if it has one.
    pub fn describe(&self, status: Status) -> String {
        let text = |text: *const c_char| {
            // SAFETY: NCCL returns null, or a C string that it never frees.
            (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().trim().to_owned())
        };
        // SAFETY: the first takes any code, and the second takes null.
        let (meaning, warning) = unsafe {
            ((self.ncclGetErrorString)(status), self.ncclGetLastError.map(|last| last(std::ptr::null_mut())))
        };
        let name = status.name().map_or_else(|| format!("code {}", status.0), str::to_owned);
        let parts = [Some(name), text(meaning), warning.and_then(text)].into_iter().flatten();
        parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_path_is_explained() {
        let problem = |path| Nccl::load(Some(Path::new(path))).unwrap_err();
        assert!(problem("/nowhere/libnccl.so.2").contains("/nowhere/libnccl.so.2: cannot open"));
        assert!(problem("libc.so.6").contains("ncclGetVersion"));
    }

    #[test]
    fn versions_read_as_released() {
        assert_eq!([22809, 2708].map(|code| Version(code).to_string()), ["2.28.9", "2.7.8"]);
    }
}
