//! Hints, overrides, tuner files, tuners and checkpoints, each shown by what real calls record.

mod checkpoints;
mod files;
mod hints;
mod tuners;

use std::path::{Path, PathBuf};

use oxcl::{Algorithm, Call, Communicator, ReduceOp, Signature};
use oxcl_testkit::{Job, Suite};

/// The fewest at which ring adds in another order.
const RANKS: usize = 3;

fn last(comm: &Communicator) -> Signature {
    comm.recent_calls().last().unwrap().call
}

/// Sums `bytes` of `u8`, and says how that ran.
fn sum(comm: &Communicator, bytes: usize) -> Signature {
    let mut data = vec![1u8; bytes];
    comm.all_reduce(&mut data[..], ReduceOp::Sum).unwrap();
    assert!(data.iter().all(|&it| usize::from(it) == comm.world_size()));
    last(comm)
}

/// Sums `bytes` of `f32`, and says by which algorithm.
fn float_sum(comm: &Communicator, bytes: usize) -> Algorithm {
    let mut data = vec![1f32; bytes / 4];
    comm.all_reduce(&mut data[..], ReduceOp::Sum).unwrap();
    assert!(data.iter().all(|&it| it == comm.world_size() as f32));
    last(comm).algorithm.unwrap()
}

fn gathering(comm: &Communicator) -> Signature {
    let mut all = vec![0; comm.world_size()];
    comm.run(Call::all_gather(&[comm.rank() as u8], &mut all)).unwrap();
    assert!(all.into_iter().eq(0..comm.world_size() as u8));
    last(comm)
}

/// An empty folder for one test.
fn folder(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("tuning").join(name);
    _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

/// Writes a file for one test, and returns its path.
fn file(test: &str, content: &str) -> String {
    let path = folder(test).join("nccl_tuner.conf");
    std::fs::write(&path, content).unwrap();
    path.display().to_string()
}

/// What every rank of a job that cannot start says.
fn refusals(job: impl FnOnce(Job) -> Job) -> Vec<String> {
    job(Job::new("refused", 2)).run()
}

/// How a job ran a sum of 64 bytes, after any warnings.
fn one_sum(job: impl FnOnce(Job) -> Job) -> String {
    job(Job::new("one_sum", RANKS)).run().swap_remove(0)
}

/// Adds a test in which [`RANKS`] ranks run `rank`, in a job that `prepare` has set up.
fn add(suite: &mut Suite, name: &'static str, rank: fn(&Communicator), prepare: fn(Job) -> Job) {
    suite.scenario(name, |_| {
        let comm = Communicator::from_env().unwrap();
        rank(&comm);
        comm.close().unwrap();
    });
    suite.test(name, move || _ = prepare(Job::new(name, RANKS)).run());
}

fn main() {
    let mut suite = Suite::default();
    suite.scenario("refused", |_| println!("{}", Communicator::from_env().unwrap_err()));
    suite.scenario("one_sum", |_| {
        oxcl::trace::print_log();
        let comm = Communicator::from_env().unwrap();
        println!("{:#}", sum(&comm, 64));
        comm.close().unwrap();
    });
    checkpoints::register(&mut suite);
    files::register(&mut suite);
    hints::register(&mut suite);
    tuners::register(&mut suite);
    suite.run()
}
