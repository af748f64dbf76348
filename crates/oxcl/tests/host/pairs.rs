//! Two ranks, whose calls have ways of their own over shared memory: a short one, and swaps in place.
//!
//! Only a call that repeats an earlier one sends its message early, so each is made twice.

use std::time::Duration;

use oxcl::CallKind::{AllGather, AllReduce, AllToAll, Broadcast, Gather, Reduce, ReduceScatter, Scatter};
use oxcl::{Cause, Communicator, DataType, OpKind, Protocol, ReduceOp};
use oxcl_testkit::{Case, Host, Suite, conformance};

/// Long enough for the peer to fall asleep with no timer to wake it.
const DELAY: Duration = Duration::from_millis(60);

/// Every kind, algorithm, protocol and placing of buffers.
fn forms() -> Vec<Case> {
    let mut forms = Vec::new();
    for kind in [AllReduce, Reduce, Broadcast, AllGather, ReduceScatter, AllToAll, Gather, Scatter] {
        for [uneven, in_place, is_ll] in (0..8).map(|bits| [1, 2, 4].map(|bit| bits & bit > 0)) {
            if uneven && matches!(kind, AllReduce | Reduce | Broadcast) || kind == Broadcast && !in_place {
                continue;
            }
            forms.extend(conformance::algorithms(kind, uneven).iter().map(|&algorithm| Case {
                uneven,
                in_place,
                algorithm: Some(algorithm),
                protocol: Some(if is_ll { Protocol::LowLatency } else { Protocol::Simple }),
                ..Case::new(kind, DataType::F32, OpKind::Sum, 0)
            }));
        }
    }
    forms
}

fn a_pair_makes_every_form_twice(comm: &Communicator) {
    use DataType::{BF16, F16, F32, F64, I32};
    use OpKind::{Avg, Max, PreMulSum, Sum};
    let mut random = fastrand::Rng::with_seed(1);
    for form in forms() {
        let tile = if form.protocol == Some(Protocol::Simple) { 64 << 10 } else { 2 << 10 };
        // Empty, within a line, early, one tile, and blocks that end in different tiles or after many.
        for bytes in [0, 24, 1000, tile - 8, 4 * tile, 7 * tile + 200] {
            let dtype = random.choice([F32, F64, BF16, F16, I32]).unwrap();
            let case = Case {
                dtype,
                op: random.choice([Sum, Sum, Sum, Avg, Max, PreMulSum]).unwrap(),
                count: bytes / dtype.size() + usize::from(bytes > 0),
                root: random.usize(..2),
                shift: random.usize(..16),
                channels: random.choice([1, 1, 3, 8]),
                ..form
            };
            conformance::check(comm, &Host, &[(); 2].map(|()| Case { seed: random.u64(..), ..case }));
        }
    }
}

fn a_pair_writes_large_outputs_past_the_cache(comm: &Communicator) {
    for (kind, count) in [(AllReduce, 1 << 20), (AllGather, 1 << 19), (AllToAll, 1 << 19)] {
        let case = Case { shift: 3, ..Case::new(kind, DataType::F64, OpKind::Sum, count + 11) };
        conformance::check(comm, &Host, &[case, Case { in_place: true, ..case }]);
    }
}

fn a_pair_wakes_the_rank_that_came_first(comm: &Communicator) {
    let peer = 1 - comm.rank();
    for (kind, count) in [(AllReduce, 2), (AllGather, 1000), (Broadcast, 2), (Scatter, 5000)] {
        for seed in 0..2 {
            if comm.rank() == 0 {
                std::thread::sleep(DELAY);
            }
            conformance::check(
                comm,
                &Host,
                &[Case { seed, ..Case::new(kind, DataType::I32, OpKind::Sum, count) }],
            );
            // On another link, so that no later call makes up for a lost wake-up.
            comm.send(&[0u8], peer, 0).and_then(|()| comm.recv(&mut [0u8], peer, 0)).unwrap();
        }
    }
}

/// It runs out of lines with the first length, and of buffers with the second.
fn a_pair_holds_back_a_root_that_runs_ahead(comm: &Communicator) {
    for len in [1, 100] {
        for number in 0..600u32 {
            if comm.rank() == 1 && number == 2 {
                std::thread::sleep(DELAY);
            }
            let mut data = vec![if comm.rank() == 0 { number } else { u32::MAX }; len];
            comm.broadcast(&mut data, 0).unwrap();
            assert_eq!(data, vec![number; len]);
        }
    }
}

fn a_pair_refuses_repeats_of_different_calls(world: &Communicator) {
    let ops = [ReduceOp::Sum, ReduceOp::Max];
    for len in [2, 500] {
        let comm = world.subgroup(&[0, 1]).unwrap();
        ops.iter().for_each(|&op| comm.all_reduce(&mut vec![1f32; len], op).unwrap());
        let mut data = vec![1f32; len];
        let error = comm.all_reduce(&mut data, ops[comm.rank()]).unwrap_err();
        assert!(matches!(error.cause(), Some(Cause::Mismatch { .. })), "{error}");
        comm.all_reduce(&mut data, ReduceOp::Sum).unwrap_err();
        world.barrier().unwrap();
    }
}

pub fn register(suite: &mut Suite) {
    crate::ranks!(suite, ["shm"];
        2 => a_pair_makes_every_form_twice,
        2 => a_pair_writes_large_outputs_past_the_cache,
        2 => a_pair_wakes_the_rank_that_came_first,
        2 => a_pair_holds_back_a_root_that_runs_ahead,
        2 => a_pair_refuses_repeats_of_different_calls,
    );
}
