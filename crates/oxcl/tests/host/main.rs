//! The public API on host memory, with ranks as real processes.

mod allocations;
mod asynchronous;
mod collectives;
mod numbers;
mod open_mpi;
mod pairs;
mod refusals;
#[path = "../sparse/mod.rs"]
mod sparse;
mod subgroups;
mod training;
mod transfers;

use oxcl::Communicator;
use oxcl_testkit::{Job, Suite};

/// Adds a test for each of `transports`, in which `ranks` ranks run `rank`.
fn on_transports(
    suite: &mut Suite,
    transports: &[&'static str],
    name: &'static str,
    ranks: usize,
    rank: fn(&Communicator),
) {
    suite.scenario(name, |_| {
        let comm = Communicator::from_env().unwrap();
        rank(&comm);
        comm.close().unwrap();
    });
    for &transport in transports {
        suite.test(format!("{name}::{transport}"), move || {
            Job::new(name, ranks).env("OXCL_TRANSPORT", transport).run();
        });
    }
}

/// Registers functions under their own names, each with its number of ranks. They run on both transports, unless
/// some are given.
macro_rules! ranks {
    ($suite:expr; $($rest:tt)+) => { crate::ranks!($suite, ["shm", "tcp"]; $($rest)+) };
    ($suite:expr, $transports:expr; $($ranks:literal => $function:ident),+ $(,)?) => {
        $(crate::on_transports($suite, &$transports, stringify!($function), $ranks, $function);)+
    };
}
use ranks;

fn main() {
    let mut suite = Suite::default();
    allocations::register(&mut suite);
    asynchronous::register(&mut suite);
    collectives::register(&mut suite);
    numbers::register(&mut suite);
    open_mpi::register(&mut suite);
    pairs::register(&mut suite);
    refusals::register(&mut suite);
    sparse::register(&mut suite);
    subgroups::register(&mut suite);
    training::register(&mut suite);
    transfers::register(&mut suite);
    suite.run()
}
