//! How jobs start, and fail to: under launchers, across hosts, with mistakes, limits and strangers.

mod hosts;
mod launchers;
mod limits;
mod mistakes;
mod strangers;

use std::net::TcpListener;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use oxcl::{Communicator, Error, ReduceOp, Result};
use oxcl_testkit::{Finished, Job, Suite};

/// Half the jobs' timeout, so that a rank which only its timeout would end fails the test.
const BEFORE_TIMEOUT: Duration = Duration::from_secs(60);

/// Adds tests under their functions' names. With `if`, they are skipped unless that check passes.
macro_rules! tests {
    ($suite:expr; $($test:ident),+ $(,)?) => { crate::tests!($suite, if || Ok(()); $($test),+) };
    ($suite:expr, if $possible:expr; $($test:ident),+ $(,)?) => {
        $($suite.test_if(concat!(module_path!(), "::", stringify!($test)), $possible, $test);)+
    };
}
use tests;

/// Uses the link between every two ranks, and all-reduces `count` values. Jobs that mixed would differ in `salt`.
fn check_sums(comm: &Communicator, count: usize, salt: u32) -> Result<()> {
    let (rank, ranks) = (comm.rank() as u32, comm.world_size() as u32);
    let mut heard = vec![0; ranks as usize];
    comm.all_to_all(&vec![salt + rank; ranks as usize][..], &mut heard[..])?;
    assert!(heard.into_iter().eq(salt..salt + ranks));
    let mut values: Vec<_> = (0..count as u32).map(|at| at + salt + rank).collect();
    comm.all_reduce(&mut values[..], ReduceOp::Sum)?;
    assert!(values.iter().zip(salt..).all(|(&sum, own)| sum == ranks * own + ranks * (ranks - 1) / 2));
    println!("rank {rank} of {ranks} is right");
    Ok(())
}

/// In a rank: prints an error with the ranks that it blames.
fn print_error(error: &Error) {
    let blamed = match error {
        Error::Startup { ranks, .. } => ranks.clone(),
        _ => error.cause().map_or_else(Vec::new, oxcl::Cause::ranks),
    };
    println!("blames {blamed:?}: {error}");
}

/// In a rank: exits with 1 if `work` fails.
fn or_exit(work: impl FnOnce() -> Result<()>) {
    if let Err(error) = work() {
        print_error(&error);
        std::process::exit(1);
    }
}

/// In a rank: stays, with all that it holds, until the test ends it.
fn stay() {
    std::thread::sleep(2 * BEFORE_TIMEOUT);
}

/// In a rank: joins, checks sums and leaves. `options` may hold `count=N`, `salt=N` and `stay`.
fn sum(options: &str) {
    let number = |name| options.split(' ').find_map(|option| option.strip_prefix(name)?.parse().ok());
    or_exit(|| {
        let comm = Communicator::from_env()?;
        check_sums(&comm, number("count=").unwrap_or(1000), number("salt=").unwrap_or(0) as u32)?;
        if options.contains("stay") {
            stay();
        }
        comm.close()
    });
}

/// A loopback address that no other test has, and a port that is free there.
fn own_address() -> (String, u16) {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let [.., high, low] = std::process::id().to_be_bytes();
    let host = format!("127.{}.{low}.{}", high | 0x80, NEXT.fetch_add(1, Ordering::Relaxed));
    let port = (9000..10_000).find(|&port| TcpListener::bind((&*host, port)).is_ok()).unwrap();
    (host, port)
}

/// Processes with the given `RANK` and `WORLD_SIZE` and no launcher, so that rank 0 serves the store.
fn by_hand(scenario: &str, (host, port): &(String, u16), claims: &[(usize, usize)]) -> Job {
    let job = Job::new(scenario, claims.len()).deadline(BEFORE_TIMEOUT);
    let job = job.env_by_rank("RANK", |at| claims[at].0).env_by_rank("WORLD_SIZE", |at| claims[at].1);
    job.env("TORCHELASTIC_USE_AGENT_STORE", "").env("MASTER_ADDR", host).env("MASTER_PORT", port)
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

/// The words that run a program after `script`.
fn after(script: &str) -> Vec<String> {
    vec!["sh".into(), "-c".into(), format!("{script} && exec \"$0\" \"$@\"")]
}

/// The addresses that a process listens on by TCP or UDP. `enter` leads to its host.
fn listening(enter: &[String], pid: u32) -> Vec<String> {
    let table = Command::new("env").args(enter).args(["ss", "-Hlntup"]).output().unwrap().stdout;
    let own = str::from_utf8(&table).unwrap().lines().filter(|line| line.contains(&format!("pid={pid},")));
    own.map(|line| words(line).swap_remove(4)).collect()
}

/// Whether a command succeeds, and if not, why the test is skipped.
fn has(command: &[&str]) -> Result<(), String> {
    let works = Command::new(command[0]).args(&command[1..]).output().is_ok_and(|run| run.status.success());
    if works { Ok(()) } else { Err(format!("`{}` fails", command.join(" "))) }
}

/// Each of `ranks` exited with an error that has all of `phrases`.
#[track_caller]
fn assert_refused(ranks: &[Finished], phrases: &[&str]) {
    let refused = |rank: &Finished| {
        rank.status.code() == Some(1) && phrases.iter().all(|phrase| rank.output.contains(phrase))
    };
    assert!(ranks.iter().all(refused), "expected {phrases:?}, got {ranks:#?}");
}

fn main() {
    let mut suite = Suite::default();
    suite.scenario("sum", sum);
    hosts::register(&mut suite);
    launchers::register(&mut suite);
    limits::register(&mut suite);
    mistakes::register(&mut suite);
    strangers::register(&mut suite);
    suite.run()
}
