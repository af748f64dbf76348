//! The cases that every way of running collectives must get right, bit for bit.

use fastrand::Rng;
use oxcl::CallKind::{
    AllGather, AllReduce, AllToAll, Barrier, Broadcast, Gather, Reduce, ReduceScatter, Scatter,
};
use oxcl::{Algorithm, Backend, CallKind, Communicator, DataType, OpKind, Protocol};

use crate::{Case, Job, Space, Style};

fn ops(dtype: DataType) -> Vec<OpKind> {
    let bitwise = [OpKind::BitAnd, OpKind::BitOr, OpKind::BitXor];
    OpKind::ALL.iter().copied().filter(|op| !dtype.is_float() || !bitwise.contains(op)).collect()
}

/// The algorithms that the manual promises for a call.
pub fn algorithms(kind: CallKind, uneven: bool) -> &'static [Algorithm] {
    use Algorithm::{HalvingDoubling, OneShot, Pat, Ring, Tree, TwoLevel, TwoShot};
    match kind {
        AllReduce | Barrier => &[OneShot, TwoShot, Ring, Tree, HalvingDoubling, TwoLevel],
        Reduce | Broadcast => &[OneShot, TwoShot, Ring, Tree, TwoLevel],
        ReduceScatter | AllGather => &[OneShot, Ring, HalvingDoubling, Pat, TwoLevel],
        Gather | Scatter if !uneven => &[OneShot, Tree],
        _ => &[OneShot],
    }
}

/// All-reduce for every type and op, and broadcast for every type, at each of `counts`; and a barrier.
pub fn every_type_and_op(ranks: usize, counts: &[usize]) -> Vec<Case> {
    let mut cases = vec![Case::new(Barrier, DataType::U8, OpKind::Sum, 0)];
    for &dtype in DataType::ALL {
        for &count in counts {
            for op in ops(dtype) {
                let in_place = cases.len().is_multiple_of(2);
                cases.push(Case {
                    in_place,
                    seed: cases.len() as u64,
                    ..Case::new(AllReduce, dtype, op, count)
                });
            }
            cases.push(Case { root: cases.len() % ranks, ..Case::new(Broadcast, dtype, OpKind::Sum, count) });
        }
    }
    cases
}

/// Calls that only move data, with buffers large enough to be written past the cache.
pub fn large_moves(ranks: usize) -> Vec<Case> {
    let case = |kind, count| Case { shift: 3, ..Case::new(kind, DataType::U8, OpKind::Sum, count) };
    vec![case(Broadcast, (9 << 20) + 1), case(AllGather, (9 << 20) / ranks + 1)]
}

/// `number` cases in which every choice is random. Some have buffers of up to `most_bytes`.
pub fn random(ranks: usize, number: usize, most_bytes: usize, seed: u64) -> Vec<Case> {
    let mut random = Rng::with_seed(seed);
    let mut case = || {
        let kinds = [
            AllReduce,
            AllReduce,
            Reduce,
            Broadcast,
            AllGather,
            ReduceScatter,
            ReduceScatter,
            AllToAll,
            Gather,
            Scatter,
        ];
        let (kind, dtype) = (random.choice(kinds).unwrap(), *random.choice(DataType::ALL).unwrap());
        let parts = if matches!(kind, AllReduce | Reduce | Broadcast) { None } else { Some(ranks) };
        let count = match random.u8(..10) {
            0..2 => random.usize(..=ranks),
            2..5 => random.usize(..200),
            5..8 => random.usize(..5000),
            _ => random.usize(..most_bytes) / dtype.size() / parts.unwrap_or(1),
        };
        let uneven = parts.is_some() && random.bool();
        let algorithm = random.choice(algorithms(kind, uneven)).copied().filter(|_| random.u8(..5) > 0);
        Case {
            root: random.usize(..ranks),
            uneven,
            in_place: kind == Broadcast || random.bool(),
            shift: random.usize(..16) * random.usize(..2),
            algorithm,
            protocol: random.choice(Protocol::ALL).copied().filter(|_| random.u8(..3) == 0),
            channels: Some([1, 2, 3, 8, 50][random.usize(..5)]).filter(|_| random.u8(..4) == 0),
            style: random
                .choice([Style::Blocking, Style::Started, Style::Persistent, Style::Grouped])
                .unwrap(),
            exact: kind.reduces() && matches!(algorithm, Some(Algorithm::Ring | Algorithm::Pat)),
            seed: random.u64(..),
            ..Case::new(kind, dtype, random.choice(ops(dtype)).unwrap(), count)
        }
    };
    (0..number).map(|_| case()).collect()
}

/// Checks `cases` in a rank of a [`Job`].
pub fn check(comm: &Communicator, space: &dyn Space, cases: &[Case]) {
    let placement = Job::placement(comm.world_size());
    cases.iter().for_each(|case| case.check(comm, space, &placement));
}

/// The suite that every backend is held to, with buffers of up to `most_bytes`. It names no algorithm.
///
/// Only `native` promises an order of addition. Where the order could show, the others get floats whose sums
/// and products are exact, so they too must match the reference bit for bit. NCCL also has NaNs of its own.
pub fn for_backend(backend: Backend, ranks: usize, most_bytes: usize) -> Vec<Case> {
    let cases = [every_type_and_op(ranks, &[0, 3, 1000]), random(ranks, 120, most_bytes, ranks as u64)];
    let adapt = |case: Case| {
        let exact = match backend {
            Backend::Native => false,
            Backend::Gloo => case.kind.reduces() && case.op.depends_on_order(case.dtype),
            _ => true,
        };
        Case { exact, algorithm: None, protocol: None, channels: None, ..case }
    };
    cases.concat().into_iter().map(adapt).collect()
}

/// Checks `cases`, and returns those that `backend` handed on to another.
pub fn check_on(backend: Backend, comm: &Communicator, space: &dyn Space, cases: &[Case]) -> Vec<Case> {
    let went_elsewhere = |case: &Case| {
        check(comm, space, &[*case]);
        comm.recent_calls().last().is_none_or(|record| record.call.backend != backend)
    };
    cases.iter().copied().filter(went_elsewhere).collect()
}
