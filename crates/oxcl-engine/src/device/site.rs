//! How the ranks learn which GPU, and which process, each of them is in.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use oxcl_core::{CallKind, Cause, DataType, ReduceOp, Signature};
use oxcl_cuda::Device;
use oxcl_schedule::{Fabric, Layout, Pattern};

use super::{lockstep, own_fault, twin};
use crate::host::HostExecutor;
use crate::wait::Patience;
use crate::{Context, Plan, Work};

/// The ranks, come together inside one collective to set something up.
pub struct Gathering {
    context: Arc<Context>,
    twin: Arc<Context>,
    executor: HostExecutor,
    seq: u64,
    patience: Patience,
}

impl Gathering {
    /// Starts one for a `purpose` that the communicator has had no gathering for. It takes no communication.
    pub fn new(context: &Arc<Context>, purpose: &str, work: &Work<'_>) -> Result<Self, Cause> {
        let twin = twin(context, purpose);
        let executor = HostExecutor::new(twin.clone()).map_err(own_fault(context))?;
        Ok(Self {
            context: context.clone(),
            twin,
            executor,
            seq: work.signature.seq,
            patience: work.patience,
        })
    }

    /// Every rank's `N` bytes, in rank order.
    pub fn share<const N: usize>(&mut self, own: [u8; N]) -> Result<Vec<[u8; N]>, Cause> {
        let (topology, kind) = (&self.twin.topology, CallKind::AllGather);
        let mut all = vec![[0; N]; topology.ranks()];
        let fabric = Fabric { device: false, shared_memory: false, crowding: 1 };
        let algorithm =
            oxcl_schedule::choose(kind, false, N * all.len(), DataType::U8, false, topology, fabric);
        let pattern = Pattern { kind, algorithm, root: 0, pairwise: false };
        let schedule = oxcl_schedule::build(pattern, topology, self.twin.rank());
        let mut signature = Signature::new(kind, DataType::U8, N as u64);
        signature.seq = self.seq;
        let work = Work {
            signature,
            plan: &Plan::new(schedule.expect("the cost model chooses among algorithms that can")),
            op: ReduceOp::Sum,
            input: own.as_ptr(),
            input_layout: Layout::Own(N),
            output: all.as_mut_ptr().cast(),
            output_layout: Layout::Cut { count: N * all.len(), each: N },
            patience: self.patience,
        };
        // SAFETY: `own` and `all` are as their layouts say, and nothing else has them.
        unsafe { self.executor.run(&work) }?;
        Ok(all)
    }

    /// Tells every rank that this one uses `device`, and hears the same of them.
    pub fn sites(&mut self, device: &Device) -> Result<Sites, Cause> {
        static RANDOM: OnceLock<u64> = OnceLock::new();
        let random = RANDOM.get_or_init(|| RandomState::new().hash_one(()));
        let process = u128::from(*random) << 32 | u128::from(std::process::id());
        let own = [device.uuid(), process.to_le_bytes()];
        let position = lockstep::enrol(&self.context);
        let all = self.share::<32>(std::array::from_fn(|at| own[at / 16][at % 16]))?;
        let site = |bytes: &[u8; 32]| Site { gpu: bytes.as_chunks().0[0], process: bytes.as_chunks().0[1] };
        Ok(Sites { all: all.iter().map(site).collect(), position })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Site {
    pub gpu: [u8; 16],
    process: [u8; 16],
}

/// Where every rank's device buffers are. All ranks draw the same conclusions from it.
#[derive(Debug)]
pub struct Sites {
    pub(super) all: Vec<Site>,
    /// This rank's own, for [`lockstep`].
    pub(super) position: Arc<AtomicU64>,
}

impl Sites {
    /// Whether no two ranks use one GPU.
    pub fn every_rank_has_its_own_gpu(&self) -> bool {
        self.all.iter().map(|site| site.gpu).collect::<HashSet<_>>().len() == self.all.len()
    }

    /// Whether another rank is in the same process as `rank`, and on the same GPU.
    pub fn has_siblings(&self, rank: usize) -> bool {
        self.all.iter().filter(|&&site| site == self.all[rank]).count() > 1
    }

    /// Whether all ranks are in one process, and on one GPU.
    pub(super) fn are_threads_on_one_gpu(&self) -> bool {
        self.all.iter().all(|site| *site == self.all[0])
    }

    /// Whether all ranks are on one GPU, each in a process of its own.
    pub(super) fn are_processes_on_one_gpu(&self) -> bool {
        let processes: HashSet<_> = self.all.iter().map(|site| site.process).collect();
        processes.len() == self.all.len() && self.all.iter().all(|site| site.gpu == self.all[0].gpu)
    }

    /// Whether some GPU has to switch between the contexts of two ranks.
    pub fn processes_share_a_gpu(&self) -> bool {
        let mut users = HashMap::new();
        self.all.iter().any(|site| *users.entry(site.gpu).or_insert(site.process) != site.process)
    }
}
