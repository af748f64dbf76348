//! The conformance suite, over rank counts, transports and placements.

use oxcl::{Communicator, UniqueId};
use oxcl_testkit::{Host, Job, Suite, conformance};

fn conform(comm: Communicator, seed: u64) {
    let ranks = comm.world_size();
    conformance::check(&comm, &Host, &conformance::every_type_and_op(ranks, &[0, 3, 1000, 150_001]));
    conformance::check(&comm, &Host, &conformance::random(ranks, 300, 3 << 20, seed));
    conformance::check(&comm, &Host, &conformance::large_moves(ranks));
    comm.close().unwrap();
}

pub fn register(suite: &mut Suite) {
    suite.scenario("conform", |seed| conform(Communicator::from_env().unwrap(), seed.parse().unwrap()));
    for ranks in [1, 2, 3, 5, 8] {
        for (seed, transport) in [(ranks, "shm"), (ranks + 100, "tcp")] {
            suite.test(format!("conformance::{ranks}_ranks::{transport}"), move || {
                Job::new("conform", ranks).argument(seed).env("OXCL_TRANSPORT", transport).run();
            });
        }
    }
    let placements: [&[usize]; 3] = [&[0, 0, 1, 1], &[0, 1, 2], &[2, 0, 1, 0, 2, 0, 0]];
    for (seed, hosts) in (200..).zip(placements) {
        suite.test(
            format!("conformance::hosts_{}", hosts.iter().map(usize::to_string).collect::<String>()),
            move || {
                Job::new("conform", hosts.len()).argument(seed).hosts(hosts).run();
            },
        );
    }
    suite.test("conformance::threads", || {
        let id = UniqueId::generate_loopback().unwrap();
        let join = |rank| Communicator::builder().rank(rank, 3).unique_id(id.clone()).start().unwrap();
        std::thread::scope(|scope| {
            for connecting in [0, 1, 2].map(join) {
                scope.spawn(|| conform(connecting.wait().unwrap(), 300));
            }
        });
    });
}
