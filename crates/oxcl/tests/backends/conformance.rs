//! The one suite on each backend that takes host memory, and how near Gloo's sums are to the truth.

use oxcl::CallKind::{AllReduce, AllToAll, Reduce, ReduceScatter};
use oxcl::{Backend, Call, Communicator, DataType, OpKind, ReduceOp, bf16, f16};
use oxcl_testkit::{Case, Host, Job, Suite, conformance};

use crate::{add, gloo, has_gloo, last_backend};

fn conform(backend: &str) {
    let (comm, backend) = (Communicator::from_env().unwrap(), backend.parse().unwrap());
    let cases = conformance::for_backend(backend, comm.world_size(), 1 << 20);
    let handed_on = conformance::check_on(backend, &comm, &Host, &cases);
    assert!(handed_on.is_empty(), "{handed_on:?}");
    comm.close().unwrap();
}

/// Each takes more than one turn of the 8 MiB that a call works in.
fn long_calls(comm: Communicator) {
    let case = |kind, dtype, op, count| Case { exact: true, root: 1, ..Case::new(kind, dtype, op, count) };
    let all_to_all = case(AllToAll, DataType::U64, OpKind::Sum, 400_001);
    let cases = [
        case(Reduce, DataType::F64, OpKind::Avg, 1_100_001),
        Case { in_place: true, ..case(AllReduce, DataType::BF16, OpKind::Avg, 2_200_001) },
        Case { in_place: true, ..case(ReduceScatter, DataType::I64, OpKind::PreMulSum, 600_001) },
        Case { uneven: true, ..case(ReduceScatter, DataType::F64, OpKind::Sum, 1_000_001) },
        // Whether a rank works in place is its own affair.
        Case { in_place: comm.rank() == 1, ..all_to_all },
        Case { in_place: comm.rank() == 1, count: 5, ..all_to_all },
        Case { in_place: true, uneven: true, count: 900_001, ..all_to_all },
    ];
    assert!(conformance::check_on(Backend::Gloo, &comm, &Host, &cases).is_empty());
}

/// Any order of n - 1 roundings keeps a sum within about n units of the last place of the terms' sizes.
fn rounding(comm: Communicator) {
    fn check<T: oxcl::Element + Into<f64>>(comm: &Communicator, narrow: fn(f64) -> T, unit: f64) {
        let (ranks, len) = (comm.world_size(), 5000);
        let input = |rank: usize| {
            let mut random = fastrand::Rng::with_seed(rank as u64);
            (0..len).map(|_| narrow((random.f64() - 0.5) * 100.0)).collect::<Vec<_>>()
        };
        let (inputs, mut sums): (Vec<_>, _) = ((0..ranks).map(input).collect(), input(comm.rank()));
        comm.all_reduce(&mut sums[..], ReduceOp::Sum).unwrap();
        for (at, &sum) in sums.iter().enumerate() {
            let terms = || inputs.iter().map(|input| input[at].into());
            let error = (sum.into() - terms().sum::<f64>()).abs();
            assert!(error <= ranks as f64 * unit * terms().map(f64::abs).sum::<f64>(), "{error} at {at}");
        }
        let mut first = sums.clone();
        comm.broadcast(&mut first[..], 0).unwrap();
        assert!(sums.iter().zip(first).all(|(&own, first)| own.into() == first.into()), "the ranks differ");
    }
    check(&comm, |value| value as f32, 2f64.powi(-24));
    check(&comm, f16::from_f64, 2f64.powi(-11));
    check(&comm, bf16::from_f64, 2f64.powi(-8));

    let mut large = [f16::from_f32(60_000.0); 7];
    comm.all_reduce(&mut large[..], ReduceOp::Avg).unwrap();
    assert_eq!(large, [f16::from_f32(60_000.0); 7], "the sum does not fit, but the average does");
}

fn backends_take_turns(_: &str) {
    let comm = Communicator::from_env().unwrap();
    let backend = |call: usize| [Backend::Gloo, Backend::Native][call % 2];
    let start =
        |call| comm.start(Call::all_reduce(vec![call as u64; 3000], ReduceOp::Sum).backend(backend(call)));
    for (call, pending) in (0..9).map(start).collect::<Vec<_>>().into_iter().enumerate() {
        let (sums, outcome) = pending.wait();
        assert_eq!((outcome.map(|_| sums).unwrap()), vec![2 * call as u64; 3000]);
    }
    assert_eq!(last_backend(&comm), Backend::Gloo);
    let before = comm.bytes_sent();
    comm.run(Call::broadcast(vec![0u8; 1000], 0).backend(Backend::Gloo)).unwrap();
    assert_eq!(comm.bytes_sent() - before, [1000, 0][comm.rank()]);
}

pub fn register(suite: &mut Suite) {
    suite.scenario("conform", conform);
    suite.test("conformance::native", || {
        Job::new("conform", 3).argument("native").env("OXCL_BACKEND", "native").run();
    });
    let placements: [&[usize]; 4] = [&[0], &[0, 0], &[0, 1, 1], &[0; 5]];
    for hosts in placements {
        let job = gloo("conform", hosts.len()).argument("gloo").hosts(hosts);
        suite.test_if(format!("conformance::gloo::{}_ranks", hosts.len()), has_gloo, || drop(job.run()));
    }
    add(suite, "conformance::gloo::long_calls", 3, long_calls);
    add(suite, "conformance::gloo::rounding", 4, rounding);
    suite.scenario("turns", backends_take_turns);
    suite.test_if("conformance::backends_take_turns", has_gloo, || drop(Job::new("turns", 2).run()));
}
