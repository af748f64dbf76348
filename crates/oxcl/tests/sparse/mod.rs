//! The sparse all-reduce on host memory.

mod cases;

use std::time::Duration;

use fastrand::Rng;
use oxcl::{Call, CallKind, Cause, Communicator, ReduceOp, Rows, SparseCall};
use oxcl_testkit::{Host, Job, Suite};

pub fn register(suite: &mut Suite) {
    suite.scenario("sparse", |_| {
        cases::match_the_reference(&Communicator::from_env().unwrap(), &Host, &cases::TYPES, 80)
    });
    let placements: [(&[usize], &str); 5] = [
        (&[0], "auto"),
        (&[0, 0], "shm"),
        (&[0, 0, 0], "tcp"),
        (&[0, 0, 0, 0], "shm"),
        (&[0, 1, 0, 2, 0], "auto"),
    ];
    for (hosts, transport) in placements {
        suite.test(format!("sparse::matches_the_reference::{}_ranks", hosts.len()), move || {
            Job::new("sparse", hosts.len()).hosts(hosts).env("OXCL_TRANSPORT", transport).run();
        });
    }
    let scenarios: [(&str, usize, Scenario); 7] = [
        ("sparse::refusals_change_nothing", 2, |comm| cases::refusals_change_nothing(comm, &Host)),
        ("sparse::sends_only_what_is_held", 4, sends_only_what_is_held),
        ("sparse::keeps_its_place_among_calls", 3, keeps_its_place_among_calls),
        ("sparse::names_the_rank_with_another_length", 3, names_the_rank_with_another_length),
        ("sparse::tells_the_forms_apart", 2, tells_the_forms_apart),
        ("sparse::times_out", 2, times_out),
        ("sparse::is_interrupted", 2, is_interrupted),
    ];
    for (name, ranks, rank) in scenarios {
        suite.scenario(name, |_| rank(&Communicator::from_env().unwrap()));
        suite.test(name, move || drop(Job::new(name, ranks).run()));
    }
}

type Scenario = fn(&Communicator);

fn sends_only_what_is_held(comm: &Communicator) {
    const BLOCKS: usize = 1 << 17;
    let mut output = vec![0f32; BLOCKS * 128];
    comm.all_reduce(&mut output, ReduceOp::Sum).unwrap();
    let dense = comm.bytes_sent();
    let mut offsets: Vec<_> = (0..BLOCKS as i64).map(|block| block * 128).collect();
    Rng::with_seed(comm.rank() as u64).shuffle(&mut offsets);
    for (percent, most) in [(0, 0.0001), (1, 0.05), (40, 1.02), (100, 1.0001)] {
        let (offsets, before) = (&offsets[..BLOCKS * percent / 100], comm.bytes_sent());
        comm.sparse_all_reduce(&vec![1f32; offsets.len() * 128], offsets, 128, &mut output).unwrap();
        let share = (comm.bytes_sent() - before) as f64 / dense as f64;
        assert!(share <= most, "{percent}% of the blocks took {share} of the dense call's bytes");
        let total: usize = output.iter().map(|&sum| sum as usize).sum();
        assert_eq!(total, offsets.len() * 128 * comm.world_size());
    }
}

fn keeps_its_place_among_calls(comm: &Communicator) {
    let rank = comm.rank() as i64;
    let blocks = comm.start_sparse(SparseCall::all_reduce([rank + 1], [rank], 1, vec![9i64; 5000]));
    let dense = comm.start(Call::all_reduce([rank], ReduceOp::Sum));
    drop(comm.start_sparse(SparseCall::all_reduce_rows(vec![rank], vec![rank], 1, Rows::default())));
    let rows = comm.sparse_all_reduce_rows(&[rank, 1], &[70 - rank / 2], 2).unwrap();
    assert_eq!((rows.indices(), rows.values::<i64>().unwrap()), (&[69, 70][..], &[2, 1, 1, 2][..]));
    assert_eq!(dense.wait().0, [3]);
    assert_eq!(blocks.wait().0.2[..4], [1, 2, 3, 0]);
    let sparse = CallKind::SparseAllReduce;
    let kinds: Vec<_> = comm.recent_calls().iter().map(|record| record.call.kind).collect();
    assert_eq!(kinds, [sparse, CallKind::AllReduce, sparse, sparse]);
}

fn names_the_rank_with_another_length(comm: &Communicator) {
    let mut output = vec![0f32; 9000 + usize::from(comm.rank() == 1)];
    let error = comm.sparse_all_reduce(&[1f32], &[0i64], 1, &mut output).unwrap_err();
    assert_eq!(error.cause().unwrap().ranks(), [1], "{error}");
    assert!(error.to_string().contains("rank 1 called sparse-all-reduce"), "{error}");
    assert!(error.to_string().contains("9001 x f32"), "{error}");
}

fn tells_the_forms_apart(comm: &Communicator) {
    let values = vec![1f32; 9000];
    let error = match comm.rank() {
        0 => comm.sparse_all_reduce(&values, &[0i64], 9000, &mut vec![0f32; 9000]).unwrap_err(),
        _ => comm.sparse_all_reduce_rows(&values, &[0i64], 9000).unwrap_err(),
    };
    assert!(error.to_string().contains("one rank asked for rows"), "{error}");
}

/// Rank 0 makes a call that rank 1 never joins, and gives the cause of its failure.
fn alone<B>(comm: &Communicator, call: SparseCall<B>) -> Option<Cause> {
    comm.barrier().unwrap();
    if comm.rank() == 1 {
        return comm.recv(&mut [0u8], 0, 0).map(|()| None).unwrap_or(None);
    }
    Some(comm.run_sparse(call).unwrap_err().cause().unwrap().clone())
}

fn times_out(comm: &Communicator) {
    let call = SparseCall::all_reduce([1f32], [0i64], 1, vec![0f32; 9000]).timeout(Duration::from_millis(50));
    if let Some(cause) = alone(comm, call) {
        assert!(
            matches!(&cause, Cause::Late { ranks, waited } if ranks == &[1] && waited.as_secs() < 60),
            "{cause}"
        );
    }
}

fn is_interrupted(comm: &Communicator) {
    let call = SparseCall::all_reduce_rows([1f32], [0i64], 1, Rows::default()).interrupt(|| true);
    if let Some(cause) = alone(comm, call) {
        assert!(matches!(cause, Cause::Aborted { rank: 0, .. }), "{cause}");
    }
}
