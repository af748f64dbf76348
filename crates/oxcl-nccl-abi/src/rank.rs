//! What an `ncclComm_t` stands for.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use oxcl::internal::{Member, Place};
use oxcl::{Communicator, DataType, Memory, ReduceOp, Scalar};
use oxcl_core::lock;
use oxcl_cuda::{Device, placement};
use oxcl_nccl_sys::{CudaStream, RedOp};

use crate::handles::Handles;
use crate::outcome::{Result, invalid};
use crate::registered::Registered;

pub static RANKS: Handles<Rank> = Handles::new("communicator");

/// The GPU that NCCL would take for this thread: its current one, or else the first.
pub fn current_gpu() -> Result<Option<usize>> {
    match Device::count() {
        Ok(_) => Ok(Some(Device::in_use()?.map_or(0, Device::ordinal))),
        Err(_) => Ok(None),
    }
}

/// The factor of a pre-multiplied sum.
#[derive(Clone, Copy)]
pub enum Factor {
    Known(Scalar),
    /// An address that is read when the collective runs.
    At(usize, DataType),
}

pub struct Rank {
    pub member: Arc<Member>,
    pub registered: Registered,
    factors: Mutex<BTreeMap<c_int, Factor>>,
}

impl Rank {
    pub fn new(member: Arc<Member>) -> Arc<Self> {
        Arc::new(Self { member, registered: Registered::default(), factors: Mutex::default() })
    }

    /// Where a call's buffers are, going by one of them. Ranks must agree even if a call has none.
    #[inline]
    pub fn place(&self, comm: &Communicator, buffer: Option<*const c_void>, stream: CudaStream) -> Place {
        let (gpu, stream) = (self.member.gpu(), stream as usize);
        let is_on_device = |buffer: *const c_void| gpu.is_some() && placement::is_on_device(buffer as u64);
        match buffer.map_or_else(|| comm.prepared_device().is_some(), is_on_device) {
            true => Place { memory: Memory::Device { stream }, after: None },
            false => Place { memory: Memory::Host, after: gpu.map(|gpu| (gpu, stream)) },
        }
    }

    /// A handle for `factor` that no other communicator has.
    pub fn add_op(&self, factor: Factor) -> RedOp {
        const FIRST: u32 = RedOp::AVG.0 as u32 + 1;
        static MADE: AtomicU32 = AtomicU32::new(0);
        let mut factors = lock(&self.factors);
        loop {
            let handle =
                (FIRST + MADE.fetch_add(1, Ordering::Relaxed) % (c_int::MAX as u32 - FIRST)) as c_int;
            if let std::collections::btree_map::Entry::Vacant(entry) = factors.entry(handle) {
                entry.insert(factor);
                return RedOp(handle);
            }
        }
    }

    pub fn remove_op(&self, op: RedOp) -> Result {
        lock(&self.factors).remove(&op.0).map(drop).ok_or_else(|| unknown_op(op))
    }

    /// The op, and the address of its factor if that is to be read later. Until then, the op has a factor of 0.
    #[inline]
    pub fn op(&self, op: RedOp, dtype: DataType) -> Result<(ReduceOp, Option<usize>)> {
        const BUILT_IN: [ReduceOp; 5] =
            [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Max, ReduceOp::Min, ReduceOp::Avg];
        if let Some(&op) = BUILT_IN.get(op.0 as usize) {
            return Ok((op, None));
        }
        let (factor, address) = match *lock(&self.factors).get(&op.0).ok_or_else(|| unknown_op(op))? {
            Factor::Known(factor) => (factor, None),
            Factor::At(address, dtype) => (Scalar::from_bytes(dtype, [0; 8]), Some(address)),
        };
        if factor.dtype() != dtype {
            return Err(invalid(format!(
                "the op was made for {}, but the call is on {dtype}",
                factor.dtype()
            )));
        }
        Ok((ReduceOp::PreMulSum(factor), address))
    }
}

fn unknown_op(op: RedOp) -> crate::outcome::Failure {
    invalid(format!("{} is no op that ncclRedOpCreatePreMulSum has made for this communicator", op.0))
}
