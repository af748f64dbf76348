//! `oxcl analyze`, on jobs of `oxcl bench`.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::{Job, fails, oxcl, succeeds};

fn folder(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

#[test]
fn a_finished_job_is_shown_in_every_form() {
    let folder = folder("analyze-forms");
    let inside = |words| {
        let mut command = oxcl(words);
        command.current_dir(&folder).env("OXCL_TRACE_DIR", "dumps");
        command
    };
    succeeds(&mut inside("bench all-reduce -n 3 --sizes 4K --batches 1 --calls 3"));
    assert_eq!(succeeds(&mut inside("analyze")).stdout[0], "The job is healthy.");

    let words = "analyze dumps --json --html page.html --perfetto timeline.json --flight-recorder flight";
    let verdict: Value = serde_json::from_str(&succeeds(&mut inside(words)).stdout.concat()).unwrap();
    assert_eq!((&verdict["verdict"], &verdict["world_size"]), (&"healthy".into(), &3.into()));
    let read = |name| std::fs::read(folder.join(name)).unwrap();
    let timeline: Value = serde_json::from_slice(&read("timeline.json")).unwrap();
    for pid in 1..=3 {
        let is_timed_sum = |event: &&Value| {
            event["pid"] == pid && event["name"] == "all-reduce" && event["args"]["bytes"] == 4096
        };
        assert!(timeline["traceEvents"].as_array().unwrap().iter().filter(is_timed_sum).count() >= 3);
    }
    assert!(
        read("page.html").starts_with(b"<!doctype html>") && read("flight/rank_2").starts_with(b"\x80\x02")
    );
    fails(&mut inside("analyze --html nowhere/page.html"), 1, "cannot write nowhere/page.html");
    fails(&mut inside("analyze --job xyz"), 1, "no job has that id");
}

#[test]
fn nothing_to_judge_is_an_error_that_says_what_to_do() {
    let folder = folder("analyze-nothing");
    fails(&mut oxcl("analyze"), 2, "OXCL_TRACE_DIR");
    fails(&mut oxcl("analyze . --stuck-after soon"), 2, "seconds");
    fails(oxcl("analyze missing").current_dir(&folder), 1, "cannot read missing");
    fails(oxcl("analyze .").current_dir(&folder), 1, "no dumps were found");
    std::fs::write(folder.join("oxcl-0.json"), r#"{"version":99}"#).unwrap();
    fails(oxcl("analyze .").current_dir(&folder), 1, "version 99");
    assert_eq!(folder.read_dir().unwrap().count(), 1);
}

#[test]
#[cfg(target_os = "linux")]
fn a_rank_that_waits_in_start_up_is_asked_with_the_secret() {
    // Every address in 127.0.0.0/8 is this host's, and no other test uses this one.
    let address = format!("127.253.{}.{}:21700", (std::process::id() >> 8) as u8, std::process::id() as u8);
    let with_secret = |words: &str| {
        let mut command = oxcl(words);
        command.env("OXCL_SERVE", &address).env("OXCL_SECRET", "sesame");
        command
    };
    fails(&mut with_secret("analyze"), 1, "Is the job running, with OXCL_SERVE set?");
    let script = "[ $RANK = 0 ] || exec \"$0\" bench barrier";
    let _job = Job::start(with_secret("run -n 2 -- sh -c").args([script, env!("CARGO_BIN_EXE_oxcl")]));
    let deadline = std::time::Instant::now() + crate::DEADLINE;
    loop {
        let ended = Job::start(&mut with_secret("analyze --stuck-after 0.2")).finish();
        if ended.stdout.first().is_some_and(|verdict| verdict == "Rank 0 never joined.") {
            break;
        }
        assert!(std::time::Instant::now() < deadline, "{ended:#?}");
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    fails(oxcl("analyze").arg(&address), 1, "OXCL_SECRET");
    fails(with_secret("bench barrier -n 2").env("OXCL_TIMEOUT", "20"), 1, ":21701, as OXCL_SERVE asks");
}
