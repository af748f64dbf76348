//! `oxcl doctor` and `oxcl simulate`.

use crate::{fails, oxcl, succeeds};

#[test]
fn doctor_says_what_is_missing_and_hides_the_secret() {
    let mut command = oxcl("doctor");
    command.envs([
        ("OXCL_NCCL_LIBRARY", "no-such-library"),
        ("NCCL_NET_PLUGIN", "absent"),
        ("OXCL_PROFILER_PLUGIN", "absent"),
        ("OXCL_SECRET", "swordfish"),
        ("OXCL_TIMEUOT", "5"),
    ]);
    let ended = succeeds(&mut command);
    let report = ended.stdout.join("\n");
    for expected in
        [env!("CARGO_PKG_VERSION"), "127.0.0.1", "native: available", "two-shot", "OXCL_SECRET=(hidden)"]
    {
        assert!(report.contains(expected), "{expected} is not in\n{report}");
    }
    assert!(report.lines().any(|line| line.contains("nccl: ") && line.contains("is not available: ")));
    for expected in [
        "net: the net plugin absent is missing",
        "tuner: none",
        "profiler: the profiler plugin absent is missing",
    ] {
        assert!(report.contains(expected), "{expected} is not in\n{report}");
    }
    assert!(!report.contains("swordfish"));
    assert_eq!(ended.stderr, "oxcl: warning: OXCL_TIMEUOT is not a setting; the nearest is OXCL_TIMEOUT");
}

#[test]
fn doctor_reports_before_it_refuses_a_setting() {
    let ended = fails(oxcl("doctor").env("OXCL_TRANSPORT", "udp"), 1, "OXCL_TRANSPORT=\"udp\"");
    assert!(ended.stdout.iter().any(|line| line.starts_with("backends")));
}

#[test]
fn simulate_predicts_the_textbook_traffic() {
    let lines = succeeds(&mut oxcl("simulate all-reduce -n 8 --bytes 8M --hosts 2")).stdout;
    assert!(lines[1].contains("predictions"));
    let cells = |algorithm| {
        let mut rows = lines.iter().map(|line| line.split_whitespace().collect::<Vec<_>>());
        rows.find(|cells| cells[0] == algorithm).unwrap()[2..].join(" ")
    };
    assert_eq!(cells("ring"), format!("14 {0} {0} no", 14 << 20));
    assert_eq!(cells("one-shot"), format!("1 {} {} yes", 56 << 20, 128 << 20));
}
