//! Plugins of earlier versions of the interface.

use std::process::Command;

use oxcl_testkit::{Job, Suite};

use crate::support::{example, library};

fn has_compiler() -> Result<(), String> {
    Command::new("cc").arg("--version").output().map(drop).map_err(|error| format!("no C compiler: {error}"))
}

/// What the ranks of `job` print, with all their traffic on a plugin of this version.
fn on_version(version: u32, job: Job) -> Vec<String> {
    let path = std::env::temp_dir().join(format!("oxcl-net-v{version}-{}.so", std::process::id()));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/plugins/older.c");
    let flags = ["-shared", "-fPIC", "-O1", &format!("-DVERSION={version}"), source, "-ldl", "-o"];
    assert!(Command::new("cc").args(flags).arg(&path).status().unwrap().success());
    let job = example(job).env("OXCL_TRANSPORT", "plugin").env("TEST_INNER", library("example"));
    let said = job.env("NCCL_NET_PLUGIN", path.display()).run();
    std::fs::remove_file(path).unwrap();
    said
}

pub fn register(suite: &mut Suite) {
    for (version, ranks) in [(6, 3), (7, 2), (8, 2), (9, 2)] {
        suite.test_if(format!("every_call::version_{version}"), has_compiler, move || {
            on_version(version, Job::new("every call", ranks));
        });
    }
    suite.test_if("errors::too_old", has_compiler, || {
        let words =
            "is too old: it exports ncclNetPlugin_v5, and oxcl needs one from ncclNetPlugin_v6 to v10";
        on_version(5, Job::new("work", 2)).iter().for_each(|said| assert!(said.contains(words), "{said}"));
    });
}
