//! The backends on host memory, and the real Gloo above all. Without Gloo, its tests are skipped.

mod conformance;
mod faults;
#[allow(dead_code)]
#[path = "../faults/os.rs"]
mod os;
mod setup;
mod transfers;

use std::time::Duration;

use oxcl::{Backend, CallKind, Communicator, ReduceOp, Result};
use oxcl_testkit::{Job, Suite};

fn has_gloo() -> Result<(), String> {
    oxcl::availability(Backend::Gloo).map(drop).map_err(|error| error.to_string())
}

/// Its timeouts lie past its deadline, so that a failure which only they would find fails the test.
fn gloo(scenario: &str, ranks: usize) -> Job {
    let job = Job::new(scenario, ranks).env("OXCL_BACKEND", "gloo").env("OXCL_PEER_TIMEOUT", 120);
    job.deadline(Duration::from_secs(100))
}

/// A test in which `ranks` ranks on Gloo run `rank`, and all succeed.
fn add(suite: &mut Suite, name: &'static str, ranks: usize, rank: fn(Communicator)) {
    suite.scenario(name, |_| rank(Communicator::from_env().unwrap()));
    suite.test_if(name, has_gloo, move || drop(gloo(name, ranks).run()));
}

/// An all-reduce of `len` elements. If it succeeds, it must be right and have been Gloo's.
fn sum(comm: &Communicator, len: usize) -> Result<()> {
    let (mut data, ranks) = (vec![comm.rank() as f32 + 1.0; len], comm.world_size());
    comm.all_reduce(&mut data[..], ReduceOp::Sum)?;
    assert_eq!(data, vec![(ranks * (ranks + 1) / 2) as f32; len]);
    assert_eq!(last_backend(comm), Backend::Gloo);
    Ok(())
}

/// The backend of the last collective.
fn last_backend(comm: &Communicator) -> Backend {
    let calls = comm.recent_calls().into_iter().map(|record| record.call);
    calls.rev().find(|call| !matches!(call.kind, CallKind::Send | CallKind::Recv)).unwrap().backend
}

fn main() {
    let mut suite = Suite::default();
    conformance::register(&mut suite);
    faults::register(&mut suite);
    setup::register(&mut suite);
    transfers::register(&mut suite);
    suite.run()
}
