//! Measures how soon failures are named and survived, and what a rank costs while it waits.
//!
//! `cargo bench -p oxcl --bench failures [-- shm|tcp]` exits non-zero if a median misses its target.

#[allow(dead_code)]
#[path = "../tests/faults/os.rs"]
mod os;

use std::process::ExitCode;
use std::time::{Duration, Instant, SystemTime};

use oxcl::{Cause, Communicator, ReduceOp, Result};
use oxcl_testkit::{Job, Suite};

const RANKS: usize = 8;
const VICTIM: usize = 2;
const RUNS: usize = 7;
const IDLE: Duration = Duration::from_secs(3);

/// Prints the time, which is the same clock in every process.
fn stamp(event: &str) {
    println!("{event} {}", SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64() * 1e3);
}

fn sum(comm: &Communicator, len: usize) -> Result<()> {
    comm.all_reduce(&mut vec![1f32; len][..], ReduceOp::Sum)
}

fn warm() -> Communicator {
    let comm = Communicator::from_env().unwrap();
    (0..100).for_each(|_| sum(&comm, 1 << 14).unwrap());
    comm
}

fn death(_: &str) {
    let comm = warm();
    if comm.rank() == VICTIM {
        os::after(Duration::from_millis(50), || {
            stamp("fault");
            os::die()
        });
    }
    let error = std::iter::repeat_with(|| sum(&comm, 1 << 14)).find_map(Result::err).unwrap();
    stamp("named");
    assert_eq!(error.cause(), Some(&Cause::Dead { ranks: vec![VICTIM] }));
    sum(&comm.shrink().unwrap(), 1 << 14).unwrap();
    stamp("resumed");
}

fn mismatch(kind: &str) {
    let comm = warm();
    let odd = usize::from(comm.rank() == VICTIM);
    if odd == 1 {
        stamp("fault");
    }
    let mut outcome = match kind {
        "counts" => sum(&comm, 1000 + odd),
        // The odd rank only sends, and nobody reads what it sends.
        _ => comm
            .run(oxcl::Call::broadcast(&mut [0u8], odd * VICTIM).algorithm(oxcl::Algorithm::OneShot))
            .map(drop),
    };
    while outcome.is_ok() {
        std::thread::sleep(Duration::from_millis(1));
        outcome = comm.check();
    }
    stamp("named");
    assert_eq!(outcome.unwrap_err().cause().unwrap().ranks(), [VICTIM]);
}

fn idle(_: &str) {
    let comm = warm();
    let (start, before) = (Instant::now(), os::cpu_time());
    if comm.rank() == VICTIM {
        std::thread::sleep(IDLE);
    }
    sum(&comm, 1).unwrap();
    println!("busy {}", 100.0 * (os::cpu_time() - before).as_secs_f64() / start.elapsed().as_secs_f64());
}

/// The highest value that any rank gave for `event`, less the moment of the fault if there was one.
fn measure(job: Job, event: &str) -> f64 {
    let ranks = job.spawn().wait();
    let survived = |rank: usize| rank == VICTIM || ranks[rank].status.success();
    assert!((0..RANKS).all(survived), "{ranks:#?}");
    let highest = |event: &str| {
        let lines = ranks.iter().flat_map(|rank| rank.output.lines());
        lines.filter_map(|line| line.strip_prefix(event)?.trim().parse().ok()).reduce(f64::max)
    };
    highest(event).unwrap() - highest("fault").unwrap_or(0.0)
}

fn main() -> ExitCode {
    let mut suite = Suite::default();
    suite.scenario("death", death);
    suite.scenario("mismatch", mismatch);
    suite.scenario("idle", idle);
    let rows = [
        ("death named by all (ms)", "death", "", "named", RUNS, 100.0),
        ("death to first call after shrink (ms)", "death", "", "resumed", RUNS, 500.0),
        ("different counts named by all (ms)", "mismatch", "counts", "named", RUNS, 1000.0),
        ("different roots named by all (ms)", "mismatch", "roots", "named", RUNS, 1000.0),
        ("busiest waiting rank (% of a core)", "idle", "", "busy", 1, 2.0),
    ];
    let wanted: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let mut all_met = true;
    println!("{:<44}{:>9}{:>9}{:>9}", format!("{RANKS} ranks"), "median", "worst", "target");
    for transport in ["shm", "tcp"].into_iter().filter(|name| wanted.iter().all(|word| word == name)) {
        for (what, scenario, argument, event, runs, target) in rows {
            let job = Job::new(scenario, RANKS).argument(argument).env("OXCL_TRANSPORT", transport);
            let mut values: Vec<_> = (0..runs).map(|_| measure(job.clone(), event)).collect();
            values.sort_by(f64::total_cmp);
            let (median, worst) = (values[runs / 2], values[runs - 1]);
            println!("{transport} {what:<40}{median:>9.2}{worst:>9.2}{target:>9}");
            all_met &= median < target;
        }
    }
    if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
