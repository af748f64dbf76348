//! Every kind of call gives the right bytes over a plugin.

use std::time::Duration;

use oxcl::window::Options;
use oxcl::{Call, Communicator};
use oxcl_testkit::{Host, Job, Suite, conformance};

use crate::support::{count, example, pattern, strict, unpacking};

fn every_call(_: &str) {
    let comm = Communicator::from_env().unwrap();
    let (rank, ranks) = (comm.rank(), comm.world_size());
    conformance::check(&comm, &Host, &conformance::random(ranks, 60, 2 << 20, ranks as u64));

    // Around the limits of a send that does not wait, of one that is registered, and of a slice.
    for len in [0, 1, 8192, 8193, (256 << 10) - 1, 256 << 10, 1 << 20, (9 << 20) + 3] {
        let (sent, mut got) = (pattern(len, rank), vec![vec![0u8; len]; ranks]);
        let mut group = comm.group();
        for (peer, got) in got.iter_mut().enumerate() {
            group.add(Call::send(&sent, peer, 0));
            group.add(Call::recv(got, peer, 0));
        }
        group.run().unwrap();
        assert!((0..ranks).all(|peer| got[peer] == pattern(len, peer)), "{len} bytes");
    }

    let (len, next) = ((1 << 20) + 5, (rank + 1) % ranks);
    let (window, mut got) = (comm.allocate_window(len, &Options::default()).unwrap(), vec![0u8; len]);
    window.put(&pattern(len, next), next, 0).unwrap();
    window.flush(next).unwrap();
    comm.barrier().unwrap();
    let other = (rank + 2) % ranks;
    window.get(&mut got, other, 0).unwrap();
    assert!(got == pattern(len, other));
    window.free().unwrap();
    comm.close().unwrap();
}

/// Rank 1 makes no call until rank 0 has finished all of its own, which it learns from a file.
fn the_peer_s_program_takes_no_part(folder: &str) {
    let (comm, flag) = (Communicator::from_env().unwrap(), std::path::Path::new(folder).join("sent"));
    if comm.rank() == 0 {
        (0..500).for_each(|number| comm.send(&pattern(1000, number), 1, 0).unwrap());
        comm.broadcast(&mut pattern(20_000, 0), 0).unwrap();
        std::fs::write(flag, "").unwrap();
    } else {
        while !flag.exists() {
            std::thread::sleep(Duration::from_millis(5));
        }
        let (mut small, mut large) = (vec![0u8; 1000], vec![0u8; 20_000]);
        for number in 0..500 {
            comm.recv(&mut small, 0, 0).unwrap();
            assert!(small == pattern(1000, number));
        }
        comm.broadcast(&mut large, 0).unwrap();
        assert!(large == pattern(20_000, 0));
    }
    comm.close().unwrap();
}

/// Asking every 100 µs would make 20,000 tests.
fn a_long_wait_sleeps(_: &str) {
    let comm = Communicator::from_env().unwrap();
    comm.barrier().unwrap();
    let pause = |millis| std::thread::sleep(Duration::from_millis(millis));
    if comm.rank() == 0 {
        std::thread::scope(|scope| {
            scope.spawn(|| comm.barrier().unwrap());
            pause(500);
            let before = count("tests");
            pause(1000);
            let tests = count("tests") - before;
            assert!(tests < 1000, "{tests} tests in a second");
        });
    } else {
        pause(2000);
        comm.barrier().unwrap();
    }
    comm.close().unwrap();
}

pub fn register(suite: &mut Suite) {
    suite.scenario("every call", every_call);
    suite.scenario("no part", the_peer_s_program_takes_no_part);
    suite.scenario("long wait", a_long_wait_sleeps);

    let job = |ranks| Job::new("every call", ranks);
    let jobs = [
        ("everywhere", example(job(3)).env("OXCL_TRANSPORT", "plugin")),
        ("between_hosts", example(job(4)).hosts(&[0, 1, 0, 1])),
        ("strict", strict(job(3), "")),
        ("host_memory_on_a_plugin_that_unpacks", unpacking(strict(job(2), ""))),
    ];
    for (name, job) in jobs {
        suite.test(format!("every_call::{name}"), || drop(job.run()));
    }
    suite.test("the_peer_s_program_takes_no_part", || {
        let folder = std::env::temp_dir().join(format!("oxcl-net-{}", std::process::id()));
        std::fs::create_dir_all(&folder).unwrap();
        strict(Job::new("no part", 2), "").argument(folder.display()).run();
        std::fs::remove_dir_all(folder).unwrap();
    });
    suite.test("a_long_wait_sleeps", || drop(strict(Job::new("long wait", 2), "").run()));
}
