//! Drives the real `oxcl` binary.

mod analyze;
mod bench;
mod reports;
#[cfg(unix)]
mod run;
mod tune;

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

const DEADLINE: Duration = Duration::from_secs(60);

/// The command with these words, untouched by any job that the tests themselves run in.
fn oxcl(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_oxcl"));
    command.args(words.split_whitespace());
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if ["OXCL_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_"].iter().any(|ours| name.starts_with(ours))
        {
            command.env_remove(name);
        }
    }
    command
}

struct Job {
    launcher: Child,
    stdout: Receiver<String>,
    stderr: Receiver<String>,
}

#[derive(Debug)]
struct Ended {
    code: Option<i32>,
    stdout: Vec<String>,
    stderr: String,
}

impl Job {
    fn start(command: &mut Command) -> Self {
        fn lines(pipe: impl Read + Send + 'static) -> Receiver<String> {
            let (sender, receiver) = mpsc::channel();
            thread::spawn(move || {
                BufReader::new(pipe).lines().try_for_each(|line| sender.send(line.unwrap()))
            });
            receiver
        }
        let mut launcher =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (stdout, stderr) =
            (lines(launcher.stdout.take().unwrap()), lines(launcher.stderr.take().unwrap()));
        Self { launcher, stdout, stderr }
    }

    /// Every process of the job holds the pipes, so this returns only once none is left.
    fn finish(mut self) -> Ended {
        let drain = |lines: &Receiver<String>| -> Vec<String> {
            let next = || match lines.recv_timeout(DEADLINE) {
                Err(RecvTimeoutError::Timeout) => panic!("a process of the job is still running"),
                line => line.ok(),
            };
            std::iter::from_fn(next).collect()
        };
        let (stdout, stderr) = (drain(&self.stdout), drain(&self.stderr).join("\n"));
        Ended { code: self.launcher.wait().unwrap().code(), stdout, stderr }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.launcher.kill();
        let _ = self.launcher.wait();
    }
}

#[track_caller]
fn succeeds(command: &mut Command) -> Ended {
    let ended = Job::start(command).finish();
    assert_eq!(ended.code, Some(0), "{command:?}: {ended:#?}");
    ended
}

#[track_caller]
fn fails(command: &mut Command, code: i32, message: &str) -> Ended {
    let ended = Job::start(command).finish();
    assert!(ended.code == Some(code) && ended.stderr.contains(message), "{command:?}: {ended:#?}");
    ended
}

#[test]
fn bad_flags_are_refused_by_name() {
    for (words, message) in [
        ("", "Usage"),
        ("launch", "launch"),
        ("run -n 2", "<PROGRAM>"),
        ("run -- true", "--ranks"),
        ("run -n 0 -- true", "from 1 to 4096"),
        ("run -n abc -- true", "'abc'"),
        ("run -n 2 --grace soon -- true", "seconds"),
        ("run -n 2 --grace 1 --keep-going -- true", "cannot be used with"),
        ("bench all-reduce --pin", "--ranks"),
        ("bench sort -n 2", "all-reduce"),
        ("bench all-reduce -n 2 --sizes 8,1.5M", "'1.5M'"),
        ("bench all-reduce -n 2 --dtype f128", "bf16"),
        ("bench all-reduce -n 2 --transport udp", "shm, tcp"),
        ("bench all-reduce -n 2 --channels 0", "from 1 to 1024"),
        ("bench all-reduce -n 2 --op xor", "needs an integer type"),
        ("bench all-reduce -n 2 --uneven", "all-reduce takes no --uneven"),
        ("bench broadcast -n 2 --op max", "broadcast takes no --op"),
        ("bench all-reduce --density 0.5", "all-reduce takes no --density"),
        ("bench sparse-all-reduce --density 2", "expected a number from 0 to 1"),
        ("bench sparse-all-reduce --op max", "takes no --op but sum"),
        ("bench send-recv -n 2 --algorithm ring", "send-recv takes no --algorithm"),
        ("simulate send -n 2 --bytes 8", "expected one of all-reduce"),
        ("simulate all-reduce -n 2", "needs --bytes"),
        ("simulate all-reduce -n 2 --bytes 2T", "at most 1T"),
        ("simulate all-reduce -n 2 --bytes 8 --hosts 3", "3 hosts"),
    ] {
        assert!(fails(&mut oxcl(words), 2, message).stdout.is_empty());
    }
}
