//! Ranks that close, drop or exit while others go on.

use oxcl::{Cause, Communicator, ReduceOp};

use crate::absence::dead;
use crate::{Test, os, sleep, sum, test, verdict};

pub fn tests() -> Vec<Test> {
    vec![
        test!(8 => ranks_leave_at_different_times),
        test!(16 => the_last_ranks_still_watch_each_other, victims: &[5]),
        test!(4 => ranks_exit_while_others_finish_the_last_call),
        test!(4 => a_rank_that_drops_at_once_has_closed, victims: &[1]),
        test!(3 => a_rank_that_exits_and_is_needed_is_dead, victims: &[1]),
        test!(3 => close_finds_a_call_that_only_one_rank_made, victims: &[1, 2]),
        test!(3 => a_receive_from_any_rank_ends_when_all_have_left),
    ]
}

fn ranks_leave_at_different_times(comm: Communicator) {
    sum(&comm, 1000).unwrap();
    sleep(60 * (comm.rank() as u64 * 3 % 8));
    comm.check().unwrap();
    if comm.rank().is_multiple_of(2) {
        comm.close().unwrap();
    }
}

/// Ranks 0, 5 and 11 are no neighbours, and only rank 11 has anything to do with rank 5.
fn the_last_ranks_still_watch_each_other(comm: Communicator) {
    comm.barrier().unwrap();
    let outcome = match comm.rank() {
        0 => comm.recv(&mut [0u8], 11, 0),
        5 => {
            sleep(1500);
            os::die()
        }
        11 => comm.recv(&mut [0u8], 5, 0),
        _ => return crate::state(dead(5)),
    };
    assert_eq!(verdict(outcome), dead(5));
}

/// Ranks 1 and 2 are gone before rank 3 even begins the call.
fn ranks_exit_while_others_finish_the_last_call(comm: Communicator) {
    comm.barrier().unwrap();
    sleep(if comm.rank() == 3 { 700 } else { 200 });
    let (mut data, gather) = ([0u32; 4], [comm.rank() as u32]);
    comm.run(oxcl::Call::gather(&gather, &mut data, 0).algorithm(oxcl::Algorithm::OneShot)).unwrap();
    match comm.rank() {
        0 => assert_eq!(data, [0, 1, 2, 3]),
        1 => std::process::exit(0),
        2 => os::exit_abruptly(),
        _ => {}
    }
    comm.close().unwrap();
}

fn a_rank_that_drops_at_once_has_closed(comm: Communicator) {
    if comm.rank() == 1 {
        drop(comm);
        os::hang();
    }
    assert_eq!(verdict(comm.barrier()), Cause::Closed { rank: 1 });
}

fn a_rank_that_exits_and_is_needed_is_dead(comm: Communicator) {
    let first = comm.barrier();
    if comm.rank() == 1 {
        std::process::exit(1);
    }
    assert_eq!(verdict(first.and_then(|()| sum(&comm, 1))), dead(1));
}

/// Rank 0 only sends in its extra call, which therefore succeeds.
fn close_finds_a_call_that_only_one_rank_made(comm: Communicator) {
    let first = comm.barrier();
    if comm.rank() > 0 {
        sleep(200);
        _ = comm.close();
        os::hang();
    }
    let extra = first.and_then(|()| comm.reduce(&mut [1u8], ReduceOp::Sum, 1));
    assert!(matches!(verdict(extra.and_then(|()| comm.close())), Cause::Closed { rank: 1 | 2 }));
}

fn a_receive_from_any_rank_ends_when_all_have_left(comm: Communicator) {
    if comm.rank() > 0 {
        comm.send(&[comm.rank() as u8], 0, 0).unwrap();
        return comm.close().unwrap();
    }
    sleep(400);
    let mut got = [[0u8]; 2];
    assert_eq!(got.iter_mut().map(|data| comm.recv_any(data, 0).unwrap()).sum::<usize>(), 3);
    assert!(matches!(comm.recv_any(&mut [0u8], 0).unwrap_err().cause(), Some(Cause::Closed { .. })));
}
