//! Sends and receives under Gloo.

use oxcl::{Backend, Call, CallKind, Cause, Communicator};

use crate::{add, sum};

const LONG: usize = 300_000;

fn message(from: usize, tag: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|at| at ^ tag << 20 ^ (from as u32) << 28).collect()
}

/// The backend of each send and receive so far that was `LONG`.
fn carriers(comm: &Communicator) -> Vec<Backend> {
    let calls = comm.recent_calls().into_iter().map(|record| record.call);
    let transfers = calls.filter(|call| matches!(call.kind, CallKind::Send | CallKind::Recv));
    transfers.filter(|call| call.count == LONG as u64).map(|call| call.backend).collect()
}

fn round_a_ring(comm: Communicator) {
    let (next, previous) = ((comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
    let early = comm.start(Call::recv_any(vec![0u32; LONG], 0));
    sum(&comm, 1).unwrap();
    comm.barrier().unwrap();
    let lens = [LONG, LONG, 3, 0, LONG];
    let send = |tag| comm.start(Call::send(message(comm.rank(), tag, lens[tag as usize]), next, tag));
    let sends: Vec<_> = (0..5).map(send).collect();
    // Sends that wait for their receives hold up nothing.
    sum(&comm, LONG).unwrap();
    for tag in (1..5).rev() {
        let mut got = vec![0; lens[tag as usize]];
        comm.recv(&mut got[..], previous, tag).unwrap();
        assert!(got == message(previous, tag, got.len()));
    }
    let (got, status) = early.wait();
    assert!(got == message(previous, 0, LONG) && status.unwrap().source == Some(previous));
    sends.into_iter().for_each(|send| _ = send.wait().1.unwrap());
    assert_eq!(carriers(&comm), [Backend::Gloo; 6]);
    comm.close().unwrap();
}

fn without_gloo_at_both_ends(comm: Communicator) {
    let pass = |receiver_wants| match comm.rank() {
        0 => comm.send(&message(0, 0, LONG)[..], 1, 0).unwrap(),
        _ => {
            let (got, outcome) =
                comm.start(Call::recv(vec![0u32; LONG], 0, 0).backend(receiver_wants)).wait();
            assert!(outcome.is_ok() && got == message(0, 0, LONG));
        }
    };
    // No collective has connected Gloo yet.
    pass(Backend::Gloo);
    sum(&comm, 1).unwrap();
    comm.barrier().unwrap();
    pass(Backend::Native);
    pass(Backend::Gloo);
    assert_eq!(carriers(&comm), [Backend::Native, Backend::Native, Backend::Gloo]);
    comm.close().unwrap();
}

fn a_short_receive_is_named(comm: Communicator) {
    sum(&comm, 1).unwrap();
    comm.barrier().unwrap();
    let error = match comm.rank() {
        0 => comm.send(&vec![1u32; LONG][..], 1, 0),
        _ => comm.recv(&mut vec![0u32; LONG - 1][..], 0, 0),
    };
    let error = error.unwrap_err();
    assert!(matches!(error.cause(), Some(Cause::Mismatch { .. })), "{error}");
}

pub fn register(suite: &mut oxcl_testkit::Suite) {
    add(suite, "transfers::round_a_ring", 3, round_a_ring);
    add(suite, "transfers::without_gloo_at_both_ends", 2, without_gloo_at_both_ends);
    add(suite, "transfers::a_short_receive_is_named", 2, a_short_receive_is_named);
}
