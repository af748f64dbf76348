//! What ranks are told when a plugin, or a peer behind one, lets them down.

use oxcl::{Communicator, ReduceOp};
use oxcl_testkit::{Job, Signal, Suite};

use crate::support::{example, pattern, strict};

/// Prints the first error.
fn work(kind: &str) {
    let outcome = Communicator::from_env().and_then(|comm| {
        comm.barrier()?;
        let mut data = vec![0u8; 3 << 20];
        for round in 0.. {
            match (kind, comm.rank()) {
                ("sends", 0) => comm.recv(&mut data, 1, 0),
                ("sends", _) => comm.send(&data, 0, 0),
                _ => comm.all_reduce(&mut data, ReduceOp::Sum),
            }?;
            if round == 2 {
                println!("under way");
            }
        }
        Ok(())
    });
    println!("{}", outcome.unwrap_err());
}

fn all_say(job: Job, words: &[&str]) {
    for output in job.run() {
        assert!(words.iter().all(|word| output.contains(word)), "{words:?} in {output}");
    }
}

/// The sender leaves as soon as its own end is done.
fn last_words(_: &str) {
    let (comm, len) = (Communicator::from_env().unwrap(), 1 << 20);
    if comm.rank() == 0 {
        return comm.send(&pattern(len, 3), 1, 0).unwrap();
    }
    let mut got = vec![0u8; len];
    comm.recv(&mut got, 0, 0).unwrap();
    assert!(got == pattern(len, 3));
}

pub fn register(suite: &mut Suite) {
    suite.scenario("work", work);
    suite.scenario("last words", last_words);

    let job = || Job::new("work", 2);
    let on_1 =
        |mode: &'static str| strict(job(), "").env_by_rank("STRICT_MODE", move |rank| ["", mode][rank]);
    let cases: [(_, _, &[_]); 10] = [
        (
            "missing",
            job().hosts(&[0, 1]).env("NCCL_NET_PLUGIN", "absent"),
            &["absent is missing", "libnccl-net-absent.so"],
        ),
        ("required", job().env("OXCL_TRANSPORT", "plugin"), &["libnccl-net.so is missing"]),
        (
            "another_network",
            example(job().hosts(&[0, 1])).env("NCCL_NET", "EFA"),
            &["NCCL_NET asks for EFA", "is Example"],
        ),
        (
            "no_such_device",
            example(job().hosts(&[0, 1])).env("OXCL_NET_DEVICES", "0,5"),
            &["names device 5, but it has 1"],
        ),
        (
            "init",
            on_1("fail-init"),
            &["failing: init returned ncclSystemError (init found cable 7 unplugged)"],
        ),
        (
            "too_many_connections",
            on_1("few-connections").argument("sends"),
            &["allows 4 connections (maxComms)"],
        ),
        ("connect", on_1("fail-connect"), &["rank 1", "failing: connect returned ncclSystemError"]),
        ("isend", on_1("fail-isend"), &["rank 1", "failing: isend returned ncclInternalError"]),
        (
            "never_connects",
            on_1("never-connect").env("OXCL_PEER_TIMEOUT", 3),
            &["has not connected to a peer"],
        ),
        (
            "differs",
            strict(job(), "")
                .env_by_rank("NCCL_NET_PLUGIN", |rank| crate::support::library(["strict", "example"][rank])),
            &["the net plugin Strict is not in use on rank 1"],
        ),
    ];
    for (name, job, words) in cases {
        suite.test(format!("errors::{name}"), move || all_say(job, words));
    }
    for kind in ["collectives", "sends"] {
        suite.test(format!("a_death_is_named::{kind}"), move || {
            let mut running = strict(job(), "").argument(kind).spawn();
            running.expect(0, "under way");
            running.signal(1, Signal::KILL);
            let output = running.wait().remove(0).output;
            assert!(output.contains("rank 1") && output.contains("dead"), "{output}");
        });
    }
    suite.test("what_a_rank_sent_before_it_left_arrives", || {
        (0..5).for_each(|_| drop(example(Job::new("last words", 2)).env("OXCL_TRANSPORT", "plugin").run()));
    });
}
