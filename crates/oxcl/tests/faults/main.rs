//! Failures between ranks, and what long-lived programs do to the library, with ranks as real processes.

mod absence;
mod chaos;
mod leaving;
mod longevity;
mod mismatches;
mod os;
mod shrink;

use std::time::Duration;

use oxcl::{Cause, Communicator, ReduceOp, Result};
use oxcl_testkit::{Job, Running, Suite};

/// For the call or the silence that is meant to run out. Only an idle rank is ever this slow.
const SHORT: Duration = Duration::from_secs(2);

/// A test that runs once on shared memory and once on TCP.
struct Test {
    name: &'static str,
    ranks: usize,
    rank: fn(Communicator),
    /// The ranks that do not end well, or do not end.
    victims: &'static [usize],
    peer_timeout: Option<Duration>,
    /// What the test does while the ranks run.
    meanwhile: fn(&mut Running),
    afterwards: fn(&mut Running),
}

macro_rules! test {
    ($ranks:literal => $function:ident $(, $field:ident: $value:expr)* $(,)?) => {
        crate::Test { $($field: $value,)* ..crate::Test::new(stringify!($function), $ranks, $function) }
    };
}
use test;

impl Test {
    fn new(name: &'static str, ranks: usize, rank: fn(Communicator)) -> Self {
        Self { name, ranks, rank, victims: &[], peer_timeout: None, meanwhile: |_| {}, afterwards: |_| {} }
    }

    fn add_to(self, suite: &mut Suite) {
        let Self { name, ranks, rank, victims, peer_timeout, meanwhile, afterwards } = self;
        suite.scenario(name, |_| rank(Communicator::from_env().unwrap()));
        for transport in ["shm", "tcp"] {
            suite.test(format!("{name}::{transport}"), move || {
                let mut running = job(name, ranks, transport, peer_timeout).spawn();
                meanwhile(&mut running);
                survivors_agree(&mut running, ranks, victims);
                afterwards(&mut running);
            });
        }
    }
}

/// A job whose timeouts lie past its deadline, so that a failure which only they would find fails the test.
fn job(scenario: &str, ranks: usize, transport: &str, peer_timeout: Option<Duration>) -> Job {
    let job = Job::new(scenario, ranks).env("OXCL_TRANSPORT", transport).deadline(Duration::from_secs(90));
    job.env("OXCL_PEER_TIMEOUT", peer_timeout.map_or(120.0, |timeout| timeout.as_secs_f64()))
}

/// Prints what [`survivors_agree`] compares.
fn state(what: impl std::fmt::Display) {
    println!("agreed: {what}");
}

/// Waits for all but the victims, which must succeed and have stated the same.
fn survivors_agree(running: &mut Running, ranks: usize, victims: &[usize]) {
    let survivors = || (0..ranks).filter(|rank| !victims.contains(rank));
    running.until("the survivors to end", |running| {
        let ends: Vec<_> = survivors().map(|rank| running.status(rank)).collect();
        assert!(ends.iter().flatten().all(|status| status.success()), "a rank failed\n{}", running.report());
        ends.iter().all(Option::is_some)
    });
    let stated = |output: String| -> Vec<_> {
        output.lines().filter(|line| line.starts_with("agreed: ")).map(str::to_owned).collect()
    };
    let statements: Vec<_> = survivors().map(|rank| stated(running.output(rank))).collect();
    assert!(statements.iter().all(|each| *each == statements[0]), "the ranks differ\n{}", running.report());
}

/// The cause of a failure between ranks, which every survivor must give in the same words.
#[track_caller]
fn verdict<T: std::fmt::Debug>(outcome: Result<T>) -> Cause {
    let error = outcome.expect_err("the failure went unnoticed");
    let cause = error.cause().unwrap_or_else(|| panic!("not a failure between ranks: {error}"));
    state(cause);
    cause.clone()
}

/// An all-reduce of `len` elements, which must be right if it succeeds.
fn sum(comm: &Communicator, len: usize) -> Result<()> {
    let (mut data, ranks) = (vec![comm.rank() as f32 + 1.0; len], comm.world_size());
    comm.all_reduce(&mut data[..], ReduceOp::Sum)?;
    assert!(data.iter().all(|&sum| sum == (ranks * (ranks + 1) / 2) as f32), "a wrong sum was a success");
    Ok(())
}

fn until_it_fails(mut call: impl FnMut() -> Result<()>) -> Result<()> {
    loop {
        call()?;
    }
}

/// Makes no call, and waits to hear of a failure.
fn idle(comm: &Communicator) -> Result<()> {
    until_it_fails(|| comm.check().map(|()| sleep(5)))
}

fn sleep(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

fn main() {
    let mut suite = Suite::default();
    let tests =
        [mismatches::tests(), absence::tests(), leaving::tests(), shrink::tests(), longevity::tests()];
    tests.into_iter().flatten().for_each(|test| test.add_to(&mut suite));
    absence::register(&mut suite);
    chaos::register(&mut suite);
    shrink::register(&mut suite);
    suite.run()
}
