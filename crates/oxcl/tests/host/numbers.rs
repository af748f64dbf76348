//! The numerical promises, on values worked out by hand.

use oxcl::{Algorithm, Call, CallKind, Communicator, F8E4M3, F8E5M2, ReduceOp, bf16, f16};
use oxcl_testkit::{Job, Suite, conformance};

fn reduced<T: oxcl::Element>(comm: &Communicator, value: T, op: ReduceOp, algorithm: Algorithm) -> T {
    let mut values = [value; 200];
    comm.run(Call::all_reduce(&mut values, op).algorithm(algorithm)).unwrap();
    assert!(values.iter().all(|each| bytemuck::bytes_of(each) == bytemuck::bytes_of(&values[0])));
    values[0]
}

fn narrow_floats_are_rounded_once(comm: &Communicator) {
    for &algorithm in conformance::algorithms(CallKind::AllReduce, false) {
        for big in 0..8 {
            let value = bf16::from_f32(if comm.rank() == big { 256.0 } else { 1.0 });
            assert_eq!(reduced(comm, value, ReduceOp::Sum, algorithm).to_f32(), 264.0);
        }
        for value in [f16::from_f32(60_000.0), f16::from_bits(1)] {
            assert_eq!(reduced(comm, value, ReduceOp::Avg, algorithm), value);
        }
        assert_eq!(reduced(comm, F8E4M3::from_f32(448.0), ReduceOp::Sum, algorithm).to_f32(), 448.0);
    }
}

fn nan_wins_min_and_max_from_any_rank(comm: &Communicator) {
    for &algorithm in conformance::algorithms(CallKind::AllReduce, false) {
        for order in (0..256usize).map(|code| [code % 4, code / 4 % 4, code / 16 % 4, code / 64]) {
            if (0..4).all(|index| order.contains(&index)) {
                let value = [2.0, f32::NAN, 5.0, 7.0][order[comm.rank()]];
                assert!(
                    [ReduceOp::Min, ReduceOp::Max]
                        .iter()
                        .all(|&op| reduced(comm, value, op, algorithm).is_nan())
                );
            }
        }
    }
}

fn every_fp8_pattern_travels_unchanged(comm: &Communicator) {
    fn travel<T: oxcl::Element>(comm: &Communicator) {
        let patterns: Vec<u8> = (0..=255).collect();
        let mut data = if comm.rank() == 1 { patterns.clone() } else { vec![0; 256] };
        comm.broadcast(bytemuck::cast_slice_mut::<u8, T>(&mut data), 1).unwrap();
        let mut all = vec![0u8; 256 * 3];
        comm.all_gather(bytemuck::cast_slice::<u8, T>(&data), bytemuck::cast_slice_mut::<u8, T>(&mut all))
            .unwrap();
        assert_eq!(all, patterns.repeat(3));
    }
    travel::<F8E4M3>(comm);
    travel::<F8E5M2>(comm);
}

fn cancelling_sums_have_the_same_bits_on_every_rank(world: &Communicator) {
    for ranks in 3..=9 {
        let Some(comm) = world.split((world.rank() < ranks).then_some(0), 0).unwrap() else { continue };
        let value = |at: usize| [1e8f32, 1.0, -1e8, 3e-3, -7.7][(at + comm.rank() * (1 + at / 5)) % 5];
        let mut fixed = None;
        for &algorithm in conformance::algorithms(CallKind::AllReduce, false) {
            let mut sums: Vec<_> = (0..500).map(value).collect();
            comm.run(Call::all_reduce(&mut sums, ReduceOp::Sum).algorithm(algorithm)).unwrap();
            let bits: Vec<_> = sums.iter().map(|sum| sum.to_bits()).collect();
            let mut all = vec![0; 500 * ranks];
            comm.all_gather(&bits, &mut all).unwrap();
            assert_eq!(all, bits.repeat(ranks), "{algorithm}");
            assert!(
                algorithm == Algorithm::Ring || *fixed.get_or_insert(bits.clone()) == bits,
                "{algorithm}"
            );
        }
        comm.close().unwrap();
    }
}

/// Averages by reduce-scatter, and says which algorithm did.
fn average(comm: &Communicator) -> Algorithm {
    fn part<T: oxcl::Element>(comm: &Communicator, value: T) -> T {
        let mut part = [value];
        comm.reduce_scatter(&[value; 6], &mut part, ReduceOp::Avg).unwrap();
        part[0]
    }
    let rank = comm.rank() as u8;
    assert_eq!(part(comm, -i32::from(rank)), -2);
    assert_eq!(part(comm, u8::from(rank > 0) * 50), 41);
    assert_eq!(part(comm, f16::from_f32(60_000.0)).to_f32(), 60_000.0);
    assert_eq!(part(comm, F8E4M3::from_f32(448.0)).to_f32(), 448.0);
    assert_eq!(part(comm, f64::from(rank)), 2.5);
    let algorithm = comm.recent_calls().last().unwrap().call.algorithm.unwrap();
    comm.reduce_scatter(&[1f32; 6], &mut [0f32], ReduceOp::Sum).unwrap();
    assert_ne!(comm.recent_calls().last().unwrap().call.algorithm, Some(Algorithm::Pat));
    algorithm
}

/// One buffer of 2^31 + 17 bytes, and then parts of it that pass 2 GiB together.
fn huge_buffers(_: &str) {
    const LEN: usize = (1 << 31) + 17;
    let comm = Communicator::from_env().unwrap();
    let marks = [0, LEN / 2 - 1, LEN / 2, (1 << 31) - 1, 1 << 31, LEN - 2];
    let mut data = vec![1u8; LEN];
    marks.iter().zip(10..).for_each(|(&at, mark)| data[at] = mark + comm.rank() as u8);
    comm.all_reduce(&mut data, ReduceOp::Sum).unwrap();
    assert_eq!(marks.map(|at| data[at]), [21, 23, 25, 27, 29, 31]);
    assert_eq!((data[1], data[LEN - 1]), (2, 2));
    let mut part = vec![0u8; LEN / 2];
    comm.reduce_scatter(&data[..LEN - 1], &mut part, ReduceOp::Sum).unwrap();
    assert_eq!([part[0], part[1], part[LEN / 2 - 1]], [[42, 4, 46], [50, 4, 62]][comm.rank()]);
}

pub fn register(suite: &mut Suite) {
    crate::ranks!(suite;
        8 => narrow_floats_are_rounded_once,
        4 => nan_wins_min_and_max_from_any_rank,
        3 => every_fp8_pattern_travels_unchanged,
        9 => cancelling_sums_have_the_same_bits_on_every_rank,
    );
    suite.scenario("pat_average", |_| {
        const HINT: &str = "ncclx.comm.algo_reducescatter";
        let by_variable = std::env::var("NCCL_REDUCESCATTER_PAT_AVG_ENABLE").unwrap() == "1";
        let before = Communicator::from_env().unwrap();
        oxcl::hints::set(HINT, "avg:patavg").unwrap();
        let hinted = Communicator::from_env().unwrap();
        let derived = before.split(Some(0), 0).unwrap().unwrap();
        oxcl::hints::set(HINT, "orig").unwrap();
        let after = Communicator::from_env().unwrap();
        let by_pat = [&before, &hinted, &derived, &after].map(|comm| average(comm) == Algorithm::Pat);
        assert_eq!(by_pat, [by_variable, true, true, by_variable]);
    });
    suite.test("pat_average_follows_its_variable_then_its_hint", || {
        for enabled in [0, 1] {
            Job::new("pat_average", 6).env("NCCL_REDUCESCATTER_PAT_AVG_ENABLE", enabled).run();
        }
    });
    suite.scenario("huge_buffers", huge_buffers);
    suite.test("buffers_past_2_gib", || _ = Job::new("huge_buffers", 2).run());
}
