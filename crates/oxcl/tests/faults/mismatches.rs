//! Ranks that are in different calls.

use oxcl::ReduceOp::{Avg, Max, Sum};
use oxcl::{Algorithm, Call, Cause, Communicator, Element, Result, bf16, f16};

use crate::{Test, idle, sum, test, until_it_fails, verdict};

pub fn tests() -> Vec<Test> {
    vec![
        test!(3 => one_of_three_differs),
        test!(4 => one_of_four_differs),
        test!(3 => without_a_majority_every_side_is_named),
        test!(9 => a_mismatch_reaches_ranks_that_are_no_neighbours),
        test!(4 => an_extra_call_is_named_by_its_number),
        test!(3 => the_first_call_that_differs_is_named),
        test!(3 => skipping_one_of_several_identical_calls_shows_at_the_end),
        test!(3 => counts_of_one_pair_differ),
        test!(3 => a_receive_does_not_fit_its_send),
    ]
}

fn reduce<T: Element + Default>(comm: &Communicator, len: usize) -> Result<()> {
    comm.all_reduce(&mut vec![T::default(); len][..], Sum)
}

fn broadcast(comm: &Communicator, len: usize, root: usize) -> Result<()> {
    comm.broadcast(&mut vec![0f32; len][..], root)
}

fn by(comm: &Communicator, algorithm: Algorithm) -> Result<()> {
    comm.run(Call::all_reduce(&mut [0i32; 12], Sum).algorithm(algorithm)).map(drop)
}

type Move = fn(&Communicator) -> Result<()>;

/// What most ranks call, what rank 2 calls, and what the error must say of each.
const ROWS: [(Move, Move, [&str; 2]); 17] = [
    (|c| sum(c, 4), |c| broadcast(c, 4, 0), ["all-reduce", "broadcast"]),
    (|c| sum(c, 4), |c| c.barrier(), ["all-reduce", "barrier"]),
    (
        |c| sum(c, c.world_size()),
        |c| c.reduce_scatter(&vec![0f32; c.world_size()], &mut [0f32], Sum),
        ["all-reduce", "reduce-scatter"],
    ),
    (|c| sum(c, 4), |c| sum(c, 8), ["(4 x", "(8 x"]),
    (|c| sum(c, 1000), |c| sum(c, 999), ["1000 x", "999 x"]),
    (|c| sum(c, 1000), |c| sum(c, 1002), ["1000 x", "1002 x"]),
    (|c| sum(c, 256), |c| reduce::<u8>(c, 64 << 20), ["256 x", "67108864 x"]),
    (|c| broadcast(c, 8, 2), |c| broadcast(c, 4, 2), ["(8 x", "(4 x"]),
    (|c| broadcast(c, 4, 2), |c| broadcast(c, 8, 2), ["(4 x", "(8 x"]),
    (|c| sum(c, 6), |c| reduce::<i32>(c, 6), ["f32", "i32"]),
    (|c| sum(c, 6), |c| reduce::<bf16>(c, 6), ["f32", "bf16"]),
    (|c| reduce::<f16>(c, 6), |c| reduce::<bf16>(c, 6), ["x f16", "x bf16"]),
    (|c| sum(c, 6), |c| c.all_reduce(&mut [0f32; 6], Max), ["sum", "max"]),
    (|c| sum(c, 6), |c| c.all_reduce(&mut [0f32; 6], Avg), ["sum", "avg"]),
    (|c| broadcast(c, 4, 0), |c| broadcast(c, 4, 1), ["root 0", "root 1"]),
    (|c| c.reduce(&mut [0f32], Sum, 0), |c| c.reduce(&mut [0f32], Sum, 2), ["root 0", "root 2"]),
    (|c| by(c, Algorithm::Ring), |c| by(c, Algorithm::Tree), ["ring", "tree"]),
];

/// A communicator to spoil, which all ranks start to use together.
fn fresh(world: &Communicator) -> Communicator {
    let comm = world.subgroup(&Vec::from_iter(0..world.world_size())).unwrap();
    world.barrier().unwrap();
    comm
}

fn one_of_three_differs(world: Communicator) {
    for (usual, odd, words) in ROWS {
        let comm = fresh(&world);
        // A rank that only sends hears of it when it closes.
        let cause =
            verdict(if comm.rank() == 2 { odd(&comm) } else { usual(&comm) }.and_then(|()| comm.close()));
        let Cause::Mismatch { sides } = &cause else { panic!("{cause}") };
        assert_eq!((cause.ranks(), sides[0].ranks.len()), (vec![2], world.world_size() - 1), "{cause}");
        let text = cause.to_string();
        let (theirs, own) = text.split_once("; rank 2 called").unwrap();
        assert!(
            theirs.starts_with("rank 2 is") && theirs.contains(words[0]) && own.contains(words[1]),
            "{text}"
        );
    }
}

fn one_of_four_differs(world: Communicator) {
    one_of_three_differs(world);
}

/// No message reveals either: first every rank only sends, then every rank only receives.
fn without_a_majority_every_side_is_named(world: Communicator) {
    for shift in [0, 1] {
        let comm = fresh(&world);
        let cause = verdict(broadcast(&comm, 4, (comm.rank() + shift) % 3).and_then(|()| idle(&comm)));
        let Cause::Mismatch { sides } = cause else { panic!("{cause}") };
        let roots: Vec<_> = sides.iter().map(|side| (side.ranks.clone(), side.call.root as usize)).collect();
        assert_eq!(roots, [0, 1, 2].map(|rank| (vec![rank], (rank + shift) % 3)));
    }
}

fn a_mismatch_reaches_ranks_that_are_no_neighbours(world: Communicator) {
    let comm = fresh(&world);
    let root = if comm.rank() == 5 { 5 } else { 0 };
    assert_eq!(verdict(broadcast(&comm, 4, root).and_then(|()| idle(&comm))).ranks(), [5]);
}

fn an_extra_call_is_named_by_its_number(comm: Communicator) {
    let mut calls = 0..;
    let outcome = until_it_fails(|| match (calls.next(), comm.rank()) {
        (Some(500), 2) => comm.barrier(),
        _ => sum(&comm, 16),
    });
    assert_eq!(
        verdict(outcome).to_string(),
        "rank 2 is in a different call: ranks 0, 1, 3 called all-reduce #500 (16 x f32, sum); \
         rank 2 called barrier #500"
    );
}

/// Rank 2 only sends, so it runs far past the call that differed.
fn the_first_call_that_differs_is_named(world: Communicator) {
    let comm = fresh(&world);
    let root = if comm.rank() == 2 { 2 } else { 0 };
    let outcome = (0..20).try_for_each(|call| broadcast(&comm, 1, if call < 7 { 2 } else { root }));
    let Cause::Mismatch { sides } = verdict(outcome.and_then(|()| idle(&comm))) else { panic!() };
    assert_eq!((sides[1].ranks.clone(), sides[1].call.seq), (vec![2], 7));
}

fn skipping_one_of_several_identical_calls_shows_at_the_end(comm: Communicator) {
    if comm.rank() == 2 {
        (0..2).for_each(|_| sum(&comm, 4).unwrap());
        // It hears of the third call only if that begins before it has left.
        let cause =
            comm.close().err().map_or(Cause::Closed { rank: 2 }, |error| error.cause().unwrap().clone());
        return crate::state(cause);
    }
    assert_eq!(verdict((0..3).try_for_each(|_| sum(&comm, 4))), Cause::Closed { rank: 2 });
}

fn counts_of_one_pair_differ(comm: Communicator) {
    let received = [4, 4, if comm.rank() == 1 { 3 } else { 4 }];
    let call = Call::all_to_all_v(&[0u8; 12], &[4, 4, 4][..], vec![0u8; 12], &received[..]);
    let cause = verdict(comm.run(call).and_then(|_| idle(&comm)));
    assert_eq!(cause.ranks(), [1, 2]);
    assert!(["3 x u8", "4 x u8"].iter().all(|count| cause.to_string().contains(count)));
}

fn a_receive_does_not_fit_its_send(comm: Communicator) {
    let outcome = match comm.rank() {
        0 => comm.send(&[0f32; 8], 1, 0),
        1 => comm.recv(&mut [0i32; 9], 0, 0),
        _ => Ok(()),
    };
    let cause = verdict(outcome.and_then(|()| idle(&comm)));
    assert_eq!(cause.ranks(), [0, 1]);
    assert!(["8 x f32", "9 x i32"].iter().all(|count| cause.to_string().contains(count)));
}
