//! Collectives, sends and windows, when all is well.

use oxcl::window::{Options, Signal, Until};
use oxcl::{Call, Communicator};
use oxcl_testkit::{Host, Suite, conformance};

use crate::{job, on_ranks};

/// More than a socket's buffers hold.
const LARGE: usize = 12 << 20;

pub fn register(suite: &mut Suite) {
    suite.scenario("conform", |_| conform(Communicator::from_env().unwrap()));
    suite.test("collectives_match_the_reference_on_one_host", || drop(job("conform", 3).run()));
    suite.test("collectives_match_the_reference_across_hosts", || {
        job("conform", 4).hosts(&[0, 1, 0, 1]).run();
    });
    on_ranks(suite, "large_sends_cross", 2, large_sends_cross);
    on_ranks(suite, "windows_carry_puts_gets_and_signals", 3, windows_carry_puts_gets_and_signals);
}

fn conform(comm: Communicator) {
    let ranks = comm.world_size();
    conformance::check(&comm, &Host, &conformance::every_type_and_op(ranks, &[67]));
    conformance::check(&comm, &Host, &conformance::random(ranks, 40, 100 << 10, ranks as u64));
    comm.close().unwrap();
}

/// Bytes that differ by rank, and show a piece that is out of place.
fn pattern(rank: usize, len: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).map(|at| (at + rank) as u8).collect();
    period.repeat(len.div_ceil(251))[..len].to_vec()
}

fn large_sends_cross(comm: Communicator) {
    let (rank, peer) = (comm.rank(), 1 - comm.rank());
    let sending = comm.start(Call::send(pattern(rank, LARGE), peer, 7));
    let mut received = vec![0u8; LARGE];
    comm.recv(&mut received[..], peer, 7).unwrap();
    sending.wait().1.unwrap();
    assert!(received == pattern(peer, LARGE));
    comm.close().unwrap();
}

fn windows_carry_puts_gets_and_signals(comm: Communicator) {
    const BYTES: usize = 1 << 20;
    let (rank, next, previous) = (comm.rank(), (comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
    let window = comm.allocate_window(BYTES, &Options::default()).unwrap();
    let mut found = vec![1u8; BYTES];
    window.get(&mut found[..], next, 0).unwrap();
    assert!(found == vec![0; BYTES]);
    window.put_signal(&pattern(rank, BYTES)[..], next, 0, Signal::Count).unwrap();
    window.wait(Until::Peer(previous)).unwrap();
    window.read(&mut found[..], 0).unwrap();
    assert!(found == pattern(previous, BYTES));
    window.get(&mut found[..], next, 0).unwrap();
    assert!(found == pattern(rank, BYTES));
    window.free().unwrap();
    comm.close().unwrap();
}
