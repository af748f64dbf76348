//! The library, and errors

use std::ffi::{c_char, c_int};

use oxcl_nccl_sys::{Comm, Status};

use crate::arguments::Out;
use crate::outcome::{guard, last_error};

/// oxcl's release. NVIDIA's library lacks this symbol, so `dlsym` can tell the two apart.
#[unsafe(no_mangle)]
pub extern "C" fn oxclStandIn() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The release of NCCL whose interface this is: NCCL_VERSION_CODE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclGetVersion(version: *mut c_int) -> Status {
    // SAFETY: the caller vouches for the place.
    guard(|| unsafe { Out::new(version, "version") }.map(|out| out.set(22809)))
}

/// What a result means in general.
#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(result: Status) -> *const c_char {
    let meaning = match result {
        Status::SUCCESS => c"no error",
        Status::UNHANDLED_CUDA_ERROR => c"unhandled CUDA error (ncclGetLastError has the cause)",
        Status::SYSTEM_ERROR => c"system error (ncclGetLastError has the cause)",
        Status::INTERNAL_ERROR => c"internal error (ncclGetLastError has the cause)",
        Status::INVALID_ARGUMENT => c"invalid argument (ncclGetLastError has the cause)",
        Status::INVALID_USAGE => c"invalid usage (ncclGetLastError has the cause)",
        Status::REMOTE_ERROR => c"another rank has failed (ncclGetLastError names it)",
        Status::IN_PROGRESS => c"operation in progress",
        _ => c"unknown result code",
    };
    meaning.as_ptr()
}

/// The last error of this thread, or else of any thread, in words. `comm` is not used.
/// The pointer stays valid, but the text there may be replaced after many other errors.
#[unsafe(no_mangle)]
pub extern "C" fn ncclGetLastError(_comm: Comm) -> *const c_char {
    last_error()
}

/// Deprecated by NCCL. It does nothing here: the level of the log is read once.
#[unsafe(no_mangle)]
pub extern "C" fn ncclResetDebugInit() {}
