//! Groups

use std::ffi::c_uint;

use oxcl::internal::Progress;
use oxcl_nccl_sys::Status;

use crate::config::Head;
use crate::group::{self, Group};
use crate::outcome::{guard, invalid};

/// `ncclSimInfo_t`
#[repr(C)]
pub struct SimInfo {
    head: Head,
    estimated_time: f32,
}

const SIM_INFO_MAGIC: c_uint = 0x7468_5283;

/// Holds this thread's calls back until the matching ncclGroupEnd. Groups nest.
#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupStart() -> Status {
    group::start();
    Status::SUCCESS
}

/// Starts the calls of the outermost group together. They may be on several communicators, and on several
/// ranks of one. If any was refused, none is made, and this gives the same error.
#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupEnd() -> Status {
    guard(|| group::end()?.map_or(Ok(Progress::Done), Group::run))
}

/// Ends a group without making its calls, and gives the microseconds that oxcl's cost model expects of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclGroupSimulateEnd(simInfo: *mut SimInfo) -> Status {
    guard(|| {
        let Some(group) = group::end()? else { return Ok(()) };
        let time = group.discard(|batch| Ok(batch.estimate()?))?;
        // SAFETY: the caller vouches for the structure.
        let info = unsafe { simInfo.as_mut() };
        let info =
            info.filter(|info| info.head.magic == SIM_INFO_MAGIC && info.head.size >= size_of::<SimInfo>());
        let info =
            info.ok_or_else(|| invalid("simInfo was not initialized with NCCL_SIM_INFO_INITIALIZER"))?;
        info.estimated_time = time.as_secs_f32() * 1e6;
        Ok(())
    })
}
