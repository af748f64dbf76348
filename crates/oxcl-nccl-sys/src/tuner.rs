//! The tables of tuner plugins, versions 4 and 5.

use std::ffi::{c_char, c_int, c_void};

use crate::Status;
use crate::plugin::Logger;

/// The collectives, by `ncclFunc_t`.
pub const FUNCTIONS: [&str; 5] = ["broadcast", "reduce", "allgather", "reducescatter", "allreduce"];
/// The rows of a cost table.
pub const ALGORITHMS: [&str; 7] =
    ["tree", "ring", "collnet_direct", "collnet_chain", "nvls", "nvls_tree", "pat"];
/// Its columns.
pub const PROTOCOLS: [&str; 3] = ["ll", "ll128", "simple"];
/// A cell that cannot be chosen.
pub const IGNORE: f32 = -1.0;
/// The doubles in `ncclTunerConstants_v5_t`: two tables of latencies, and five of bandwidths.
pub const CONSTANTS: usize = 7 * 3 + 3 * 7 * 3 + 5 * 4 * 3;

/// Expected times. C declares a pointer to rows, but NCCL passes the cells themselves.
pub type Costs = [[f32; PROTOCOLS.len()]; ALGORITHMS.len()];

/// `ncclNvlDomainInfo_v5_t`
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct NvlDomains {
    /// How many NVLink domains there are.
    pub count: c_int,
    /// The ranks in the emptiest.
    pub fewest: c_int,
    /// The ranks in the fullest.
    pub most: c_int,
}

/// `getCollInfo`
pub type GetCollInfo = unsafe extern "C" fn(
    context: *mut c_void,
    function: c_int,
    bytes: usize,
    pipelined: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    registered: c_int,
    channels: *mut c_int,
) -> Status;

/// `destroy`, which v5 calls `finalize`.
pub type Destroy = unsafe extern "C" fn(context: *mut c_void) -> Status;

/// `init` of v4.
pub type InitV4 =
    unsafe extern "C" fn(ranks: usize, nodes: usize, log: Logger, context: *mut *mut c_void) -> Status;

/// `init` of v5.
pub type InitV5 = unsafe extern "C" fn(
    context: *mut *mut c_void,
    communicator: u64,
    ranks: usize,
    nodes: usize,
    log: Logger,
    domains: *mut NvlDomains,
    constants: *mut [f64; CONSTANTS],
) -> Status;

/// `ncclTuner_v4_t`
#[repr(C)]
#[allow(missing_docs)]
pub struct TunerV4 {
    pub name: *const c_char,
    pub init: Option<InitV4>,
    pub get_coll_info: Option<GetCollInfo>,
    pub destroy: Option<Destroy>,
}

/// `ncclTuner_v5_t`
#[repr(C)]
#[allow(missing_docs)]
pub struct TunerV5 {
    pub name: *const c_char,
    pub init: Option<InitV5>,
    pub get_coll_info: Option<GetCollInfo>,
    pub finalize: Option<Destroy>,
}

// SAFETY: a table and its name are constant.
unsafe impl Sync for TunerV4 {}
// SAFETY: as above.
unsafe impl Sync for TunerV5 {}
