//! What must work on every system, in one small binary: `native` over TCP, and the command.
//!
//! Linux has fuller suites, so this one runs only when it is named. `.ci/platforms` runs it under Wine.

mod calls;
mod command;
mod faults;

use std::time::Duration;

use oxcl::{Communicator, ReduceOp, Result};
use oxcl_testkit::{Job, Suite};

/// A job whose timeouts lie past its deadline, so that a failure which only they would find fails the test.
fn job(scenario: &str, ranks: usize) -> Job {
    Job::new(scenario, ranks).env("OXCL_PEER_TIMEOUT", 120).deadline(Duration::from_secs(100))
}

/// Adds a test in which every rank must succeed.
fn on_ranks(suite: &mut Suite, name: &'static str, ranks: usize, rank: fn(Communicator)) {
    suite.scenario(name, |_| rank(Communicator::from_env().unwrap()));
    suite.test(name, move || drop(job(name, ranks).run()));
}

/// An all-reduce of `len` elements, which must be right if it succeeds.
fn sum(comm: &Communicator, len: usize) -> Result<()> {
    let (mut data, ranks) = (vec![comm.rank() as u32 + 1; len], comm.world_size());
    comm.all_reduce(&mut data[..], ReduceOp::Sum)?;
    assert!(data == vec![(ranks * (ranks + 1) / 2) as u32; len], "a wrong sum was a success");
    Ok(())
}

fn main() {
    let mut suite = Suite::default();
    calls::register(&mut suite);
    faults::register(&mut suite);
    command::register(&mut suite);
    suite.run()
}
