//! What it costs to look up how a call runs, once that has been chosen: `cargo bench -p oxcl --bench choosing`.
//!
//! This is the lookup of device, asynchronous and grouped calls. A repeated blocking call on the host skips even
//! that; the last column is the whole of such a call on one rank.

use std::sync::Arc;
use std::time::Instant;

use oxcl::tuning::{Candidate, Choice, Query, Rule, Tuner};
use oxcl::{Algorithm, Call, CallKind, Communicator, ReduceOp, Result};

const TIMES: usize = 20_000;

struct Last;

impl Tuner for Last {
    fn name(&self) -> String {
        "last".to_owned()
    }

    fn choose(&self, _: &Query, candidates: &[Candidate]) -> Choice {
        Choice::new(candidates.last().map(|candidate| candidate.algorithm), None, None)
    }
}

/// The median, in nanoseconds, of one of the `TIMES` steps that `run` takes.
fn nanoseconds(mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut times = [0.0; 15];
    for time in &mut times {
        let start = Instant::now();
        run()?;
        *time = start.elapsed().as_secs_f64() * 1e9 / TIMES as f64;
    }
    Ok(*times.select_nth_unstable_by(7, f64::total_cmp).1)
}

fn report(comm: &Communicator, case: &str) -> Result<()> {
    let mut data = [0f32; 2];
    let lookup = nanoseconds(|| {
        oxcl::internal::choose_repeatedly(comm, Call::all_reduce(&mut data, ReduceOp::Sum), TIMES)
    })?;
    let whole = nanoseconds(|| (0..TIMES).try_for_each(|_| comm.all_reduce(&mut data, ReduceOp::Sum)))?;
    println!("{case:14}{lookup:12.1}{whole:16.1}");
    Ok(())
}

fn main() -> Result<()> {
    let comm = Communicator::builder().rank(0, 1).build()?;
    println!("{:14}{:>12}{:>16}", "", "lookup (ns)", "whole call (ns)");
    report(&comm, "no rules")?;
    for (count, case) in [(10, "10 rules"), (1000, "1,000 rules")] {
        for at in 0..count {
            let rule = Rule::new(CallKind::AllReduce, at * 100..at * 100 + 50);
            comm.set_override(rule.algorithm(Algorithm::Tree))?;
        }
        report(&comm, case)?;
    }
    comm.clear_overrides()?;
    comm.set_tuner(Some(Arc::new(Last)))?;
    report(&comm, "a tuner")
}
