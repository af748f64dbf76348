//! NCCL's device-side API, which is not supported

use std::ffi::c_void;

use oxcl_nccl_sys::{Comm, Status};

use crate::group::submit;
use crate::outcome::misuse;

fn unsupported() -> Status {
    submit(|_| {
        Err(misuse("NCCL's device-side API is not supported by oxcl's stand-in; run this program without it"))
    })
}

/// Gives ncclInvalidUsage.
#[unsafe(no_mangle)]
pub extern "C" fn ncclDevCommCreate(
    _comm: Comm,
    _requirements: *const c_void,
    _devComm: *mut c_void,
) -> Status {
    unsupported()
}

/// Gives ncclInvalidUsage.
#[unsafe(no_mangle)]
pub extern "C" fn ncclDevCommDestroy(_comm: Comm, _devComm: *const c_void) -> Status {
    unsupported()
}
