//! The shim's interface, as `shim/shim.cpp` defines it.

use std::ffi::{CStr, c_char, c_void};

use libloading::Library;

/// What `oxcl_gloo_interface` must return.
const INTERFACE: u32 = 2;

pub type Status = i32;
pub const DONE: Status = 0;
pub const GAVE_UP: Status = 1;
pub const CONNECTION_LOST: Status = 2;

/// One of Gloo's collectives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
#[allow(missing_docs)]
pub enum Kind {
    Barrier,
    Broadcast,
    AllReduce,
    Reduce,
    AllGather,
    Gather,
    Scatter,
    AllToAll,
}

#[repr(C)]
pub struct Complaint(pub [u8; 512]);

impl Complaint {
    pub fn text(&self) -> String {
        CStr::from_bytes_until_nul(&self.0).unwrap_or_default().to_string_lossy().trim().to_owned()
    }
}

#[repr(C)]
pub struct Meeting {
    pub rank: i32,
    pub ranks: i32,
    pub address: *const c_char,
    pub timeout_ms: u64,
    pub store: *mut c_void,
    pub set: unsafe extern "C" fn(*mut c_void, *const c_char, *const u8, usize) -> bool,
    pub get: unsafe extern "C" fn(*mut c_void, *const c_char, *mut usize) -> *const u8,
}

#[repr(C)]
pub struct Vigil {
    pub goes_on: unsafe extern "C" fn(*mut c_void, bool, *const u32, usize) -> bool,
    pub state: *mut c_void,
    pub bytes_sent: u64,
}

#[repr(C)]
pub struct Call {
    pub kind: Kind,
    pub root: i32,
    pub input: *const u8,
    pub output: *mut u8,
    pub bytes: usize,
    pub width: usize,
    pub combine: unsafe extern "C" fn(*const c_void, *mut u8, *const u8, *const u8, usize),
    pub state: *const c_void,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Functions {
            /// The library is never unloaded after this, since Gloo's threads may outlive their callers.
            pub fn find(library: Library) -> Result<Self, String> {
                let stranger = |_| "it is not oxcl's shim".to_owned();
                // SAFETY: a shim of any release has this function.
                let interface = unsafe { library.get::<unsafe extern "C" fn() -> u32>("oxcl_gloo_interface").map_err(stranger)?() };
                if interface != INTERFACE {
                    return Err("it was built from another release of oxcl".to_owned());
                }
                // SAFETY: a shim of this interface has these functions, with these types.
                let functions = unsafe {
                    Self { $($name: *library.get(concat!("oxcl_gloo_", stringify!($name))).map_err(stranger)?,)* }
                };
                std::mem::forget(library);
                Ok(functions)
            }
        }
    };
}

functions! {
    version() -> u32;
    file() -> *const c_char;
    check_ibverbs(*mut Complaint) -> Status;
    connect(*const Meeting, *mut *mut c_void, *mut Complaint) -> Status;
    run(*mut c_void, *const Call, *mut Vigil, *mut Complaint) -> Status;
    post(*mut c_void, bool, i32, u64, *mut u8, usize, *mut *mut c_void, *mut Complaint) -> Status;
    wait(*mut c_void, bool, *mut Vigil, *mut Complaint) -> Status;
    release(*mut c_void);
    nudge(*mut c_void);
    sever(*mut c_void);
    destroy(*mut c_void);
}
