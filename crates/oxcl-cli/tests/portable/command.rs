//! The real `oxcl` binary, and what it refuses where the system lacks it.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use oxcl::Communicator;
use oxcl_testkit::Suite;

use crate::sum;

pub fn register(suite: &mut Suite) {
    suite.scenario("launched", launched);
    suite.test("run_starts_ranks_that_meet", || {
        assert_eq!(ends(&mut launch("succeed"), 0).matches("summed").count(), 2);
    });
    suite.test("run_names_a_failed_rank_and_ends_the_others", || {
        says(&mut launch("fail"), 7, &["rank 1 failed first: it exited with code 7", "ending rank 0"]);
    });
    suite.test("ranks_die_with_the_launcher", || {
        let mut launcher = launch("hang").stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(launcher.stdout.take().unwrap()).lines().map_while(Result::ok);
        assert_eq!(lines.by_ref().take(2).collect::<Vec<_>>(), ["summed"; 2]);
        launcher.kill().and_then(|()| launcher.wait()).unwrap();
        // The pipe ends once no rank holds it.
        assert_eq!(lines.next(), None);
    });
    suite.test("bench_leaves_dumps_that_analyze_reads", || {
        let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("portable-dumps");
        _ = std::fs::remove_dir_all(&folder);
        let mut bench = oxcl("bench all-reduce -n 2 --sizes 4K --batches 1 --calls 3 --json");
        says(bench.env("OXCL_TRACE_DIR", &folder), 0, &[r#""wrong":0"#, r#""backend":"native""#]);
        says(oxcl("analyze").arg(&folder), 0, &["The job is healthy."]);
    });
    let not_linux = || if cfg!(target_os = "linux") { Err("Linux lacks none of it".into()) } else { Ok(()) };
    suite.test_if("doctor_reports_what_needs_linux", not_linux, || {
        let backends = ["native: available: TCP (shared memory needs Linux)", "drives it on Linux only"];
        let rest = ["127.0.0.1", "drives GPUs on Linux only", "net: none (plugins need Linux)"];
        says(&mut oxcl("doctor"), 0, &[&backends[..], &rest].concat());
    });
    suite.test_if("what_needs_linux_is_refused", not_linux, || {
        let bench = |flags| oxcl(&format!("bench all-reduce --sizes 8 {flags}"));
        says(&mut bench("-n 2 --transport shm"), 1, &["OXCL_TRANSPORT=shm needs Linux"]);
        says(&mut bench("-n 2 --transport plugin"), 1, &["plugins on Linux only"]);
        says(&mut bench("--backend gloo"), 1, &["on Linux only"]);
        says(&mut bench("--device cuda"), 1, &["GPUs on Linux only"]);
        says(&mut oxcl("run --nccl -- program"), 2, &["--nccl needs Linux"]);
    });
}

fn oxcl(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_oxcl"));
    command.args(words.split_whitespace()).stdin(Stdio::null());
    command
}

/// `oxcl run`, with two ranks that are [`launched`].
fn launch(ending: &str) -> Command {
    let mut command = oxcl("run -n 2 --grace 0.2 --");
    command.arg(std::env::current_exe().unwrap()).envs(Suite::variables("launched", ending));
    command
}

fn launched(ending: &str) {
    let comm = Communicator::from_env().unwrap();
    sum(&comm, 100).unwrap();
    println!("summed");
    match (ending, comm.rank()) {
        ("succeed", _) => comm.close().unwrap(),
        ("fail", 1) => std::process::exit(7),
        _ => {
            std::thread::sleep(std::time::Duration::from_secs(100));
            println!("outlived the launcher");
        }
    }
}

/// What the command printed, on both streams.
#[track_caller]
fn ends(command: &mut Command, code: i32) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(code), "{command:?}\n{text}");
    text
}

#[track_caller]
fn says(command: &mut Command, code: i32, phrases: &[&str]) {
    let text = ends(command, code);
    phrases.iter().for_each(|phrase| assert!(text.contains(phrase), "{phrase:?} is not in\n{text}"));
}
