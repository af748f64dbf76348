//! `oxcl explain` and `oxcl tune`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::{fails, oxcl, succeeds};

/// An empty folder for one test.
fn folder(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("tune").join(name);
    _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    folder
}

fn within(folder: &Path, words: &str) -> Command {
    let mut command = oxcl(words);
    command.current_dir(folder);
    command
}

fn objects(command: &mut Command) -> Vec<Value> {
    succeeds(command).stdout.iter().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn only_a_distant_pair_takes_two_sockets_and_only_for_a_large_call() {
    let here = folder("sockets");
    let cases = [(2, 2, "1M", Some(2)), (2, 2, "512K", None), (2, 1, "1M", None), (4, 4, "1M", None)];
    for (ranks, hosts, bytes, channels) in cases {
        let words = format!("explain all-reduce -n {ranks} --hosts {hosts} --bytes {bytes} --json");
        assert_eq!(objects(&mut within(&here, &words))[0]["channels"].as_u64(), channels, "{words}");
    }
}

#[test]
fn explain_names_what_chose_and_what_was_passed_over() {
    let here = folder("explain");
    fs::write(
        here.join("nccl_tuner.conf"),
        "allreduce,0,1K,tree,ll,2,-1,-1\nallreduce,0,1M,ring,simple,4,2,8",
    )
    .unwrap();
    let mut command = within(&here, "explain all-reduce -n 8 --hosts 2 --bytes 64K --hint channels=3");
    let lines = succeeds(&mut command).stdout;
    let lines: Vec<_> =
        lines.iter().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(
        lines[1..],
        [
            "backend native the default for host buffers",
            "algorithm ring nccl_tuner.conf:2",
            "protocol simple nccl_tuner.conf:2",
            "channels 3 the global hint channels=3",
            "note this algorithm adds floats in another order than the fixed one",
            "passed over nccl_tuner.conf:1: the call is larger than max_bytes",
        ]
    );
    for (call, backend) in
        [("all-reduce", "native"), ("all-reduce --device cuda", "nccl"), ("barrier", "nccl")]
    {
        let mut command = within(&here, &format!("explain {call} -n 2 --bytes 8 --json"));
        assert_eq!(objects(command.env("OXCL_BACKEND", "nccl"))[0]["backend"], backend, "{call}");
    }
    fails(&mut within(&here, "explain barrier -n 2 --hint chanels=3"), 1, "the nearest is channels");
    fails(&mut within(&here, "explain barrier -n 2 --file absent"), 1, "absent");
}

#[test]
fn a_tuned_file_gives_each_size_its_fastest() {
    let here = folder("measure");
    let times = objects(&mut within(
        &here,
        "tune all-reduce -n 3 --dtype i32 --sizes 8,32K --rounds 3 -o t.conf --json",
    ));
    assert!(times.iter().all(|row| row["algorithm"] != "ring"));
    let words = "bench all-reduce -n 3 --sizes 8,32K --batches 1 --calls 1 --json";
    for ran in objects(within(&here, words).env("NCCL_TUNER_CONFIG_FILE", "t.conf")) {
        let rivals = || times.iter().filter(|row| row["bytes"] == ran["bytes"]);
        let time = |row: &Value| row["time_us"].as_f64().unwrap();
        let chosen =
            rivals().find(|row| ["algorithm", "protocol"].iter().all(|key| row[key] == ran[key])).unwrap();
        assert!(rivals().count() >= 4 && rivals().all(|row| time(chosen) <= time(row) * 1.031), "{times:?}");
    }
    fails(&mut within(&here, "tune -n 2 -o absent/t.conf"), 2, "a folder that exists");
}

#[test]
fn saved_times_become_rules() {
    let here = folder("saved");
    let real =
        succeeds(&mut oxcl("bench gather -n 2 --sizes 8 --batches 1 --calls 1 --algorithm tree --json"))
            .stdout;
    let row = |(bytes, algorithm, time): (u32, &str, u32)| {
        format!(
            r#"{{"op":"all-reduce","ranks":4,"bytes":{bytes},"backend":"native","algorithm":"{algorithm}","time_us":{time},"dtype":"f32"}}"#
        )
    };
    let made_up = [
        (8, "tree", 2),
        (8, "one-shot", 1),
        (1024, "one-shot", 1),
        (4096, "one-shot", 9),
        (4096, "tree", 5),
        (4096, "ring", 4),
    ];
    fs::write(
        here.join("times"),
        [&["a launcher's line".to_owned()][..], &made_up.map(row), &real].concat().join("\n"),
    )
    .unwrap();
    let rows = |flags| {
        succeeds(&mut within(&here, &format!("tune -o t.conf --from times {flags}"))).stdout.split_off(2)
    };
    assert_eq!(
        rows(""),
        [
            "gather,0,64,tree,ll,-1,1,2,-1,-1",
            "allreduce,0,2048,one-shot,auto,-1,-1,4,-1,-1",
            "allreduce,2049,16384,tree,auto,-1,-1,4,-1,-1",
        ]
    );
    assert!(rows("--any-order")[2].contains("ring"));

    let before = fs::read(here.join("t.conf")).unwrap();
    fs::write(here.join("more"), row((8, "tree", 1)).replace("f32", "f16")).unwrap();
    fails(&mut within(&here, "tune -o t.conf --from times more"), 1, "more:1: dtype is \"f16\", but \"f32\"");
    fs::write(here.join("more"), "\n{\"op\":").unwrap();
    fails(&mut within(&here, "tune -o t.conf --from more"), 1, "more:2:");
    assert_eq!(fs::read(here.join("t.conf")).unwrap(), before);
    fails(&mut within(&here, "tune -o ./times --from times"), 2, "would replace the saved times");
}
