//! Tuners: a Rust one, a plugin in C at both versions, and the example plugin.

use std::process::Command;
use std::sync::Arc;

use oxcl::Algorithm::*;
use oxcl::tuning::{Candidate, Choice, Query, Tuner};
use oxcl::{Call, Communicator, Protocol, ReduceOp};
use oxcl_testkit::{Job, Suite};

use crate::{RANKS, add, file, float_sum, folder, gathering, last, one_sum, refusals, sum};

struct BySize;

impl Tuner for BySize {
    fn name(&self) -> String {
        "by-size".to_owned()
    }

    fn choose(&self, query: &Query, candidates: &[Candidate]) -> Choice {
        assert!(query.ranks == RANKS && candidates[0].keeps_order);
        match query.bytes {
            601 => Choice::new(Some(TwoLevel), Some(Protocol::LowLatency), Some(2)),
            602 => Choice::new(Some(Pat), None, None),
            603 => Choice::new(Some(Tree), None, Some(70_000)),
            604 => panic!("a tuner's own fault"),
            _ => Choice::default(),
        }
    }
}

/// A file gives ring to whatever the tuner leaves, or gets wrong.
fn rust_tuner(comm: &Communicator) {
    comm.set_tuner(Some(Arc::new(BySize))).unwrap();
    assert_eq!(
        [600, 601, 602, 603, 604].map(|bytes| sum(comm, bytes).algorithm.unwrap()),
        [Ring, TwoLevel, Ring, Ring, Ring]
    );
    assert_eq!((sum(comm, 601).protocol, last(comm).channels), (Protocol::LowLatency, 2));
    comm.set_tuner(None).unwrap();
    assert_eq!(sum(comm, 601).algorithm, Some(Ring));
}

fn c_tuner(_: &str) {
    oxcl::trace::print_log();
    let comm = Communicator::from_env().unwrap();
    let default = sum(&comm, 596);
    assert_eq!((float_sum(&comm, 600), last(&comm).protocol), (Ring, Protocol::LowLatency));
    assert_eq!((gathering(&comm).algorithm, last(&comm).protocol), (Some(Pat), Protocol::Simple));
    assert_eq!((sum(&comm, 604).algorithm, last(&comm).channels), (default.algorithm, 10));
    let mut group = comm.group();
    (0..2).for_each(|_| group.add(Call::all_reduce(vec![0u8; 604], ReduceOp::Sum).registered()));
    group.run().unwrap();
    assert_eq!(last(&comm).channels, 21);
    assert_eq!((sum(&comm, 608).algorithm, last(&comm).protocol), (default.algorithm, default.protocol));
    // To rule out the tree is not to ask for the ring.
    assert!(![Tree, Ring].contains(&float_sum(&comm, 1 << 20)));
    comm.close().unwrap();
}

fn has_compiler() -> Result<(), String> {
    Command::new("cc").arg("--version").output().map(drop).map_err(|error| format!("no C compiler: {error}"))
}

fn compiled(version: u32) -> String {
    let path = folder(&format!("plugin-v{version}")).join("tuner.so").display().to_string();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tuning/plugin.c");
    let flags = ["-shared", "-fPIC", &format!("-DVERSION={version}"), source, "-o", &path];
    assert!(Command::new("cc").args(flags).status().unwrap().success());
    path
}

pub fn register(suite: &mut Suite) {
    add(suite, "a_rust_tuner_comes_before_the_file", rust_tuner, |job| {
        job.env("OXCL_TUNER_FILE", file("rust-tuner", "allreduce,0,1K,ring,simple,-1,-1,-1"))
    });
    suite.scenario("c_tuner", c_tuner);
    for version in [4, 5] {
        suite.test_if(format!("a_v{version}_plugin_chooses"), has_compiler, move || {
            let plugin = compiled(version);
            let job = |name| Job::new(name, RANKS).hosts(&[0, 0, 1]).env("NCCL_TUNER_PLUGIN", &plugin);
            for said in job("c_tuner").run() {
                let parts = ["init 3 2", "getCollInfo returned ncclInternalError", "destroy 1"];
                assert!(parts.iter().all(|part| said.contains(part)), "{said}");
            }
            let said = job("disagreement").env_by_rank("TEST_TREE", |rank| ["1", "", ""][rank]).run();
            assert!(said.iter().all(|said| said.contains("tree") && said.contains("ring")), "{said:?}");
            let said = job("refused").env("TEST_INIT_FAILS", 1).run();
            assert!(said.iter().all(|said| said.contains("no table for 3 ranks")), "{said:?}");
        });
    }
    suite.test("the_example_plugin_follows_a_file", || {
        let plugin = std::env::current_exe().unwrap().with_file_name("liboxcl_tuner_example.so");
        // Only NCCL's algorithms have cells, so the plugin takes the second row where oxcl alone would take the first.
        let rows = file("example", "allreduce,0,1K,two-shot,ll,-1,-1,-1\nallreduce,0,1K,ring,simple,6,1,3");
        let said =
            one_sum(|job| job.env("OXCL_TUNER_PLUGIN", plugin.display()).env("NCCL_TUNER_CONFIG_FILE", rows));
        assert!(said.contains("ring, simple, 6 channels"), "{said}");
        let said = refusals(|job| job.env("OXCL_TUNER_PLUGIN", "absent"));
        assert!(said.iter().all(|said| said.contains("plugin absent is missing")), "{said:?}");
    });
}
