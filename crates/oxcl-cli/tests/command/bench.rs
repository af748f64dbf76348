//! `oxcl bench`, which also puts real ranks under the launcher.

use serde_json::{Value, json};

use crate::{Ended, Job, fails, oxcl, succeeds};

const QUICKLY: &str = "--batches 2 --calls 4 --json";

fn parse(ended: Ended) -> Vec<Value> {
    assert_eq!((ended.code, &ended.stderr[..]), (Some(0), ""));
    ended.stdout.iter().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Runs a benchmark, and insists that no element was wrong.
fn rows(flags: &str) -> Vec<Value> {
    let rows = parse(succeeds(&mut oxcl(&format!("bench {flags} {QUICKLY}"))));
    assert!(!rows.is_empty() && rows.iter().all(|row| row["wrong"] == 0), "{flags}: {rows:?}");
    rows
}

#[test]
fn json_has_the_documented_fields() {
    let [small, large] = &rows("all-reduce -n 4 --sizes 8,1M --algorithm two-shot --protocol simple")[..]
    else {
        panic!("not one row for each size")
    };
    let expected = json!({
        "op": "all-reduce", "ranks": 4, "bytes": 1 << 20, "count": 1 << 18, "dtype": "f32", "reduction": "sum",
        "device": "cpu", "mode": "blocking", "backend": "native", "algorithm": "two-shot", "protocol": "simple",
        "bytes_sent": 3 << 19, "buffer_bytes": 1 << 20,
    });
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&large[key], value, "{key}"));
    assert_eq!(small["bytes"], 8);

    let number = |key: &str| large[key].as_f64().unwrap();
    assert!((number("algbw_gbs") * number("time_us") * 1e3 / number("bytes") - 1.0).abs() < 1e-9);
    assert!((number("busbw_gbs") / number("algbw_gbs") - 1.5).abs() < 1e-9);
    assert!(!cfg!(target_os = "linux") || number("peak_resident_bytes") > number("buffer_bytes"));
}

#[test]
fn every_call_passes_its_check_in_every_mode() {
    let whole = ["all-reduce", "all-reduce --out-of-place", "broadcast", "reduce", "barrier", "send-recv"];
    let in_parts = ["all-gather", "reduce-scatter", "all-to-all", "gather", "scatter"];
    let uneven = in_parts.map(|op| format!("{op} --uneven"));
    for op in whole.into_iter().chain(in_parts).chain(uneven.iter().map(String::as_str)) {
        for how in ["--mode blocking", "--mode async --transport tcp", "--mode persistent"] {
            let rows = rows(&format!("{op} -n 3 --sizes 0,1,100K {how}"));
            assert_eq!(rows[0]["op"], op.split(' ').next().unwrap());
            assert_eq!(rows.len(), if op == "barrier" { 1 } else { 3 });
        }
    }
}

#[test]
fn a_sparse_call_passes_its_check_and_sends_less() {
    let sent = |flags: &str| {
        let rows = rows(&format!("sparse-all-reduce -n 4 --sizes 0,1,1001,4M {flags}"));
        assert_eq!((&rows[3]["op"], &rows[3]["bytes"]), (&json!("sparse-all-reduce"), &json!(4 << 20)));
        rows[3]["bytes_sent"].as_u64().unwrap()
    };
    let dense = sent("--density 0.01 --expand --algorithm two-shot");
    assert_eq!(dense, 6 << 20);
    assert!(sent("--density 0.01 --algorithm two-shot") <= dense / 20);
    assert!(sent("--density 0 --mode async") < 1000);
    assert!(sent("--density 1 --dtype bf16 --block-length 1000 --transport tcp") >= dense);
}

#[test]
fn puts_and_gets_pass_their_check() {
    for op in ["put", "get"] {
        for how in ["-n 1", "-n 2", "-n 3 --own-memory --dtype u8", "-n 2 --transport tcp"] {
            let rows = rows(&format!("{op} --sizes 0,8,1M {how}"));
            assert_eq!((rows.len(), &rows[2]["op"], &rows[2]["bytes"]), (3, &json!(op), &json!(1 << 20)));
            // Nobody sends for a get from a part that is mapped.
            let is_sent = how != "-n 1" && (op, how) != ("get", "-n 2");
            assert_eq!(rows[2]["bytes_sent"], if is_sent { 1 << 20 } else { 0 }, "{op} {how}");
        }
    }
    fails(&mut oxcl("bench put --mode async"), 2, "put takes no --mode");
}

#[test]
fn every_type_and_reduction_passes_its_check() {
    for dtype in oxcl::DataType::ALL {
        let bitwise = if dtype.is_float() { &[][..] } else { &["and", "or", "xor"] };
        for op in ["sum", "prod", "max", "min", "avg"].iter().chain(bitwise) {
            let rows = rows(&format!("all-reduce -n 3 --sizes 40K --dtype {dtype} --op {op}"));
            assert_eq!((&rows[0]["dtype"], &rows[0]["reduction"]), (&json!(dtype.name()), &json!(op)));
        }
    }
}

#[test]
fn the_table_has_a_row_for_each_size() {
    let lines = succeeds(&mut oxcl("bench all-gather --sizes 6,1K --dtype bf16")).stdout;
    assert_eq!(lines[0], "# all-gather of bf16; ranks: 1, device: cpu, mode: blocking");
    let starts: Vec<Vec<_>> =
        lines[1..].iter().map(|line| line.split_whitespace().take(3).collect()).collect();
    assert_eq!(starts, [["size", "(B)", "count"], ["6", "3", "native"], ["1024", "512", "native"]]);
}

#[test]
fn two_jobs_at_once_do_not_mix() {
    let jobs = [2, 3].map(|ranks| {
        let mut command = oxcl(&format!("run -n {ranks} --"));
        command
            .arg(env!("CARGO_BIN_EXE_oxcl"))
            .args(format!("bench all-reduce --sizes 64K {QUICKLY}").split(' '));
        (ranks, Job::start(command.env("OXCL_SECRET", format!("job of {ranks}"))))
    });
    for (ranks, job) in jobs {
        let rows = parse(job.finish());
        assert_eq!((rows.len(), &rows[0]["ranks"], &rows[0]["wrong"]), (1, &json!(ranks), &json!(0)));
    }
}

#[test]
fn what_cannot_run_is_an_error_that_names_the_cause() {
    fails(oxcl("bench barrier").envs([("RANK", "abc"), ("WORLD_SIZE", "2")]), 1, "RANK=\"abc\"");
    fails(&mut oxcl("bench all-to-all -n 2 --algorithm ring"), 1, "ring");
    fails(&mut oxcl("bench all-reduce --sizes 9000000T"), 1, "allocate");
    fails(oxcl("bench all-reduce -n 2 --device cuda").env("CUDA_VISIBLE_DEVICES", "-1"), 1, "CUDA");
    let mut no_nccl = oxcl("bench all-reduce -n 2 --backend nccl");
    fails(no_nccl.env("OXCL_NCCL_LIBRARY", "no-such-library"), 1, "not available");
}
