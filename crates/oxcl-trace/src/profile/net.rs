//! The events that a net plugin defines.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

/// What to pass to a net plugin's `isend` and `irecv` as `phandle`. It may be kept for any time.
pub fn net_parent() -> *mut c_void {
    std::ptr::null_mut()
}

/// NCCL's `ncclProfilerCallback_t`, for a net plugin's `init`.
///
/// # Safety
/// `handle` is null or valid, and `data` is what the profiler expects for `id`.
pub unsafe extern "C" fn net_callback(
    _handle: *mut *mut c_void,
    _action: c_int,
    _parent: *mut c_void,
    _id: i64,
    _data: *mut c_void,
) -> oxcl_nccl_sys::Status {
    oxcl_nccl_sys::Status::SUCCESS
}
