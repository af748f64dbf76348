//! Checkpoints.

use std::fs;
use std::path::Path;

use oxcl::Algorithm::*;
use oxcl::tuning::{self, Rule};
use oxcl::{CallKind, Communicator, Protocol, training};
use oxcl_testkit::{Job, Suite};

use crate::{RANKS, file, folder, gathering, sum};

/// Written by `save`, in the first version of the format. Every release must open it: never write it again.
const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tuning/version-1.checkpoint");

fn check_state(comm: Communicator) {
    assert_eq!(training::current().to_string(), r#"job "größe\n2", step 18446744073709551614, phase="eval""#);
    assert_eq!(
        [sum(&comm, 8), sum(&comm, 101), gathering(&comm)].map(|it| it.algorithm.unwrap()),
        [TwoShot, Ring, Pat]
    );
    assert_eq!(sum(&comm, 8).protocol, Protocol::Simple);
    comm.close().unwrap();
}

/// All ranks save to one path at once. The variables give `NCCL_PROTO` and a file.
fn save(path: &str) {
    tuning::set_override(Rule::new(CallKind::AllReduce, ..=100).algorithm(TwoShot)).unwrap();
    oxcl::hints::set("algo_allgather", "ctbrucks").unwrap();
    oxcl::hints::set("secret", "").unwrap();
    training::set_job("größe\n2").unwrap();
    training::set_step(u64::MAX - 1);
    training::set_field("phase", Some("eval")).unwrap();
    let comm = Communicator::from_env().unwrap();
    if comm.rank() == 0 { tuning::save_checkpoint(path) } else { comm.save_checkpoint(path) }.unwrap();
    check_state(comm);
}

fn resume_globally(path: &str) {
    oxcl::hints::set("algorithm", "tree").unwrap();
    tuning::load_checkpoint(path).unwrap();
    check_state(Communicator::from_env().unwrap());
}

fn resume_live(path: &str) {
    let comm = Communicator::from_env().unwrap();
    training::set_field("stale", Some("yes")).unwrap();
    assert_eq!(sum(&comm, 101).algorithm, Some(Tree));
    comm.load_checkpoint(path).unwrap();
    check_state(comm);
}

fn resume(path: &str) {
    Job::new("resume_globally", RANKS).argument(path).run();
    Job::new("resume_live", RANKS).argument(path).env("OXCL_ALGORITHM", "tree").run();
}

fn damage(folder: &str) {
    let (whole, path) = (fs::read(SAMPLE).unwrap(), Path::new(folder).join("damaged"));
    let refusal = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        let error = tuning::load_checkpoint(&path).unwrap_err().to_string();
        assert!(error.contains(path.to_str().unwrap()), "{error}");
        error
    };
    training::set_step(5);
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 0x40;
        assert!(refusal(&whole[..at]).contains("damaged") && refusal(&flipped).contains("damaged"));
    }
    assert!(refusal(b"oxcl-checkpoint 2 0\n").ends_with("has version 2, and this release reads version 1"));
    assert!(
        training::current().step == Some(5)
            && oxcl::hints::list().is_empty()
            && tuning::overrides().is_empty()
    );
    assert!(tuning::save_checkpoint(folder).unwrap_err().to_string().contains("not a regular file"));
}

pub fn register(suite: &mut Suite) {
    suite.scenario("save", save);
    suite.scenario("resume_globally", resume_globally);
    suite.scenario("resume_live", resume_live);
    suite.scenario("damage", damage);
    suite.test("a_resumed_job_chooses_alike", || {
        let (rows, folder) = (file("saved", "allreduce,0,1K,ring,simple,-1,-1,-1"), folder("checkpoint"));
        let path = folder.join("state").display().to_string();
        Job::new("save", RANKS)
            .argument(&path)
            .env("NCCL_PROTO", "Simple")
            .env("OXCL_TUNER_FILE", &rows)
            .run();
        fs::remove_file(rows).unwrap();
        assert!(
            fs::read_dir(folder).unwrap().count() == 1
                && !fs::read_to_string(&path).unwrap().contains("secret")
        );
        resume(&path);
    });
    suite.test("the_first_version_still_opens", || resume(SAMPLE));
    suite.test("a_damaged_checkpoint_is_refused_by_name", || {
        Job::new("damage", 1).argument(folder("damage").display()).run();
    });
}
