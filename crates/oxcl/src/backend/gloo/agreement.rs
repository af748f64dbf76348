//! Compares the ranks' calls before any of them enters Gloo, where a difference would abort the process.
//!
//! The comparison is a native call with no data, on the caller's thread, whose messages carry the signature.

use std::sync::Arc;

use oxcl_engine::device::twin;
use oxcl_engine::host::HostExecutor;
use oxcl_engine::{Context, Plan, Work};
use oxcl_schedule::{Fabric, Layout, Pattern};

use crate::{CallKind, Cause, DataType, Protocol, ReduceOp, Signature};

pub(super) struct Agreement {
    rank: usize,
    executor: HostExecutor,
    barrier: Plan,
}

impl Agreement {
    pub fn new(context: &Arc<Context>, name: &str) -> Result<Self, Cause> {
        let (rank, topology, kind) = (context.rank(), &context.topology, CallKind::Barrier);
        let fabric = Fabric { device: false, shared_memory: topology.hosts().len() == 1, crowding: 1 };
        let algorithm = oxcl_schedule::choose(kind, false, 0, DataType::U8, false, topology, fabric);
        let schedule =
            oxcl_schedule::build(Pattern { kind, algorithm, root: 0, pairwise: false }, topology, rank);
        let executor = HostExecutor::new(twin(context, &format!("{name} signatures")));
        Ok(Self {
            rank,
            executor: executor.map_err(|error| Cause::broken(rank, error))?,
            barrier: Plan::new(schedule.expect("the cost model chooses among algorithms that can")),
        })
    }

    /// Returns once every rank that will send to this one is known to be in the same call.
    pub fn reach(&mut self, work: &Work<'_>) -> Result<(), Cause> {
        let mut signature = work.signature;
        (signature.algorithm, signature.protocol, signature.channels) = (None, Protocol::Simple, 0);
        if signature.is_pairwise() {
            return self.compare_counts(work, signature);
        }
        let (nothing, empty) = (std::ptr::dangling_mut(), Layout::split(0, self.barrier.schedule.blocks));
        let barrier = Work {
            signature,
            plan: &self.barrier,
            op: ReduceOp::Sum,
            input: nothing,
            input_layout: empty,
            output: nothing,
            output_layout: empty,
            ..*work
        };
        // SAFETY: the layouts are empty.
        unsafe { self.executor.run(&barrier) }
    }

    /// Runs the call's own plan, with each block's length in place of the block.
    fn compare_counts(&mut self, work: &Work<'_>, signature: Signature) -> Result<(), Cause> {
        let blocks = work.plan.schedule.blocks;
        let lengths = |layout: Layout<'_>| (0..blocks).map(|block| layout.span(block).len as u64).collect();
        let (sent, expected): (Vec<u64>, Vec<u64>) =
            (lengths(work.input_layout), lengths(work.output_layout));
        let (mut heard, each) = (expected.clone(), size_of::<u64>() / signature.dtype.size());
        let layout = Layout::Cut { count: each * blocks as usize, each };
        let (input, output) = (sent.as_ptr().cast(), heard.as_mut_ptr().cast());
        let counts = Work { signature, input, input_layout: layout, output, output_layout: layout, ..*work };
        // SAFETY: each vector has one word for each block.
        unsafe { self.executor.run(&counts) }?;
        let Some(block) = (0..heard.len()).find(|&block| heard[block] != expected[block]) else {
            return Ok(());
        };
        let peer = if signature.kind == CallKind::Scatter { signature.root as usize } else { block };
        let [mut ours, mut theirs] = [signature; 2];
        (ours.count, theirs.count) = (expected[block], heard[block]);
        Err(Cause::mismatch([(self.rank, ours), (peer, theirs)]))
    }
}
