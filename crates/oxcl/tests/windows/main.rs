//! Windows in host memory, with ranks as real processes.

#![allow(unsafe_code)]

mod calls;
mod faults;
mod forged;

use std::time::Duration;

use oxcl::window::{Options, Window};
use oxcl::{Communicator, DataType, Memory, RawBuffer};
use oxcl_testkit::{Job, Suite};

/// The ways in which ranks reach each other's parts.
const ROUTES: [&str; 5] = ["mapped", "served", "tcp", "plugin", "mixed"];

/// A job whose timeouts lie past its deadline, so that a failure which only they would find fails the test.
fn job(scenario: &str, ranks: usize, route: &str) -> Job {
    let job = Job::new(scenario, ranks).argument(route).deadline(Duration::from_secs(90));
    match route {
        "tcp" => job.env("OXCL_TRANSPORT", "tcp"),
        "plugin" => {
            let plugin = std::env::current_exe().unwrap().with_file_name("liboxcl_net_example.so");
            job.env("OXCL_TRANSPORT", "plugin").env("NCCL_NET_PLUGIN", plugin.display())
        }
        "mixed" => job.hosts(&(0..ranks).map(|rank| rank / 2).collect::<Vec<_>>()),
        _ => job,
    }
}

/// Adds a test for each route, in which all ranks but `victim` must succeed.
fn on_every_route(
    suite: &mut Suite,
    name: &'static str,
    ranks: usize,
    victim: Option<usize>,
    rank: fn(Communicator, &str),
) {
    suite.scenario(name, |route| rank(Communicator::from_env().unwrap(), route));
    for route in ROUTES {
        suite.test(format!("{name}::{route}"), move || {
            let mut running = job(name, ranks, route).spawn();
            running.until("the ranks to end", |running| {
                let ends: Vec<_> = (0..ranks)
                    .filter(|&rank| Some(rank) != victim)
                    .map(|rank| running.status(rank))
                    .collect();
                assert!(
                    ends.iter().flatten().all(|end| end.success()),
                    "a rank failed\n{}",
                    running.report()
                );
                ends.iter().all(Option::is_some)
            });
        });
    }
}

/// A zeroed window of either kind.
enum Either {
    Allocated(Window),
    Given(Window<RawBuffer>),
}

/// Runs `$body` with `$window` as a window of `$bytes` bytes that suits the route.
macro_rules! with_window {
    ($comm:expr, $route:expr, $bytes:expr, |$window:ident| $body:expr) => {
        match crate::window(&$comm, $route, $bytes) {
            crate::Either::Allocated($window) => $body,
            crate::Either::Given($window) => $body,
        }
    };
}
use with_window;

fn window(comm: &Communicator, route: &str, bytes: usize) -> Either {
    if route != "served" && (route, comm.rank()) != ("mixed", 1) {
        return Either::Allocated(comm.allocate_window(bytes, &Options::default()).unwrap());
    }
    // SAFETY: the memory is never freed, and only the window has it.
    let memory =
        unsafe { RawBuffer::new(vec![0u8; bytes].leak().as_mut_ptr(), bytes, DataType::U8, Memory::Host) };
    Either::Given(comm.create_window(memory, &Options::default()).unwrap())
}

#[track_caller]
fn refused<T: std::fmt::Debug>(outcome: oxcl::Result<T>, words: &str) {
    let error = outcome.expect_err(words);
    assert!(error.cause().is_none() && error.to_string().contains(words), "{error}");
}

fn main() {
    let mut suite = Suite::default();
    calls::register(&mut suite);
    faults::register(&mut suite);
    forged::register(&mut suite);
    suite.run()
}
