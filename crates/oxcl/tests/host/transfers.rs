//! Sends and receives.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use oxcl::{Call, Cause, Communicator, ReduceOp};
use oxcl_testkit::{Job, Suite};

fn message(from: usize, number: usize, len: usize) -> Vec<u32> {
    (0..len).map(|at| (from * 1_000_003 + number * 10_007 + at) as u32).collect()
}

const LENGTHS: [usize; 8] = [0, 1, 8, 9, 2048, 2049, 70_000, 1_000_001];

fn messages_with_one_tag_keep_their_order(comm: &Communicator) {
    for (number, len) in LENGTHS.into_iter().cycle().take(24).enumerate() {
        if comm.rank() == 0 {
            comm.send(&message(0, number, len), 1, 4).unwrap();
        } else {
            let mut got = vec![0; len];
            comm.recv(&mut got, 0, 4).unwrap();
            assert!(got == message(0, number, len));
        }
    }
}

fn tags_let_messages_overtake(comm: &Communicator) {
    let tagged = || LENGTHS.into_iter().enumerate();
    if comm.rank() == 0 {
        let sends: Vec<_> =
            tagged().map(|(tag, len)| comm.start(Call::send(message(0, tag, len), 1, tag as u32))).collect();
        sends.into_iter().for_each(|send| assert_eq!(send.wait().1.unwrap().source, None));
    } else {
        for (tag, len) in tagged().rev() {
            let mut got = vec![0; len];
            comm.recv(&mut got, 0, tag as u32).unwrap();
            assert!(got == message(0, tag, len));
        }
    }
}

fn a_receive_from_any_rank_names_its_source(comm: &Communicator) {
    for (tag, len) in [(1, 3), (2, 100_000)] {
        if comm.rank() != 2 {
            comm.send(&message(comm.rank(), 0, len), 2, tag).unwrap();
            continue;
        }
        let mut sources = [(); 3].map(|()| {
            let mut got = vec![0; len];
            let source = comm.recv_any(&mut got, tag).unwrap();
            assert!(got == message(source, 0, len));
            source
        });
        sources.sort_unstable();
        assert_eq!(sources, [0, 1, 3]);
    }
}

fn a_group_exchanges_with_everyone_without_deadlock(comm: &Communicator) {
    for len in LENGTHS {
        let sent: Vec<_> = (0..4).map(|to| message(comm.rank(), to, len)).collect();
        let (mut got, mut sum) = (vec![vec![0; len]; 4], [1u8]);
        let mut group = comm.group();
        sent.iter().enumerate().for_each(|(to, data)| group.add(Call::send(data, to, 0)));
        group.add(Call::all_reduce(&mut sum, ReduceOp::Sum));
        got.iter_mut().enumerate().for_each(|(from, data)| group.add(Call::recv(data, from, 0)));
        assert_eq!(group.run().unwrap()[8].source, Some(3));
        assert!(sum == [4] && (0..4).all(|from| got[from] == message(from, comm.rank(), len)));
    }
}

fn a_send_that_waits_holds_up_nothing(comm: &Communicator) {
    let large = (comm.rank() == 0).then(|| comm.start(Call::send(message(0, 0, 4 << 20), 1, 1)));
    let (peer, mut small) = (1 - comm.rank(), [0u8]);
    comm.send(&[5u8], peer, 2).unwrap();
    comm.recv(&mut small, peer, 2).unwrap();
    assert!(large.as_ref().is_none_or(|send| !send.is_finished()));
    comm.all_reduce(&mut small, ReduceOp::Sum).unwrap();
    assert_eq!(small, [10]);
    // Rank 0 is inside the barrier while its send proceeds.
    if comm.rank() == 1 {
        let mut got = vec![0; 4 << 20];
        comm.recv(&mut got, 0, 1).unwrap();
        assert!(got == message(0, 0, 4 << 20));
    }
    comm.barrier().unwrap();
    assert!(large.is_none_or(|send| send.wait().1.is_ok()));
}

fn threads_send_and_receive_at_once(comm: &Communicator) {
    let peer = 1 - comm.rank();
    std::thread::scope(|scope| {
        for tag in 0..3 {
            let lengths = move || LENGTHS[..7].iter().copied().cycle().skip(tag).take(100).enumerate();
            scope.spawn(move || {
                lengths().for_each(|(number, len)| {
                    comm.send(&message(tag, number, len), peer, tag as u32).unwrap()
                })
            });
            scope.spawn(move || {
                for (number, len) in lengths() {
                    let mut got = vec![0; len];
                    comm.recv(&mut got, peer, tag as u32).unwrap();
                    assert!(got == message(tag, number, len));
                }
            });
        }
    });
}

fn a_sender_that_runs_ahead_is_held_back(comm: &Communicator) {
    for number in 0..40_000u32 {
        let mut value = [number];
        if comm.rank() == 0 { comm.send(&value, 1, 0) } else { comm.recv(&mut value, 0, 0) }.unwrap();
        assert_eq!(value, [number]);
    }
}

/// Opens the link, without which no call takes the short way.
fn greet(comm: &Communicator) -> usize {
    let peer = 1 - comm.rank();
    comm.send(&[0u8], peer, 0).and_then(|()| comm.recv(&mut [0u8], peer, 0)).unwrap();
    peer
}

/// Such a call begins on the short way, and may have to leave it at any of its sends and receives.
fn a_group_of_small_messages_keeps_their_order(comm: &Communicator) {
    let (peer, mut random) = (greet(comm), fastrand::Rng::with_seed(1));
    let mut counts = [0; 2];
    for calls in [1, 2, 3, 5, 8, 300].into_iter().cycle().take(30) {
        let most = random.choice([8, 2048]).unwrap();
        let shapes: Vec<_> = (0..calls).map(|_| (random.u32(..2), random.usize(..=most))).collect();
        let sent: Vec<_> =
            shapes.iter().zip(0..).map(|(shape, at)| message(comm.rank(), at, shape.1)).collect();
        let mut got: Vec<_> = shapes.iter().map(|&(_, len)| vec![0; len]).collect();
        let mut receives: Vec<_> = got.iter_mut().zip(&shapes).collect();
        if random.bool() {
            receives.sort_by_key(|(_, (tag, _))| *tag);
        }
        let mut group = comm.group();
        for ((into, (wanted, _)), (data, (tag, _))) in receives.into_iter().zip(sent.iter().zip(&shapes)) {
            group.add(Call::recv(into, peer, *wanted));
            group.add(Call::send(data, peer, *tag));
        }
        let sources = group.run().unwrap().into_iter().map(|status| status.source);
        assert!(sources.eq([Some(peer), None].repeat(calls)));
        assert!(got.iter().zip(0..).all(|(got, at)| *got == message(peer, at, got.len())));
        counts = [counts[0] + calls, counts[1] + 4 * got.iter().map(Vec::len).sum::<usize>()];
    }
    let traffic = &comm.trace().peers[0];
    let expected = counts.map(|count| count as u64 + 1);
    assert_eq!([traffic.sent_chunks, traffic.sent_bytes], expected);
    assert_eq!([traffic.received_chunks, traffic.received_bytes], expected);
    assert_eq!(comm.bytes_sent(), expected[1]);
}

fn a_blocking_transfer_follows_started_ones(comm: &Communicator) {
    let peer = greet(comm);
    for number in (0..100u32).step_by(2) {
        let first = comm.start(Call::send([number], peer, 0));
        comm.send(&[number + 1], peer, 0).unwrap();
        let (earlier, mut later) = (comm.start(Call::recv([0u32], peer, 0)), [0u32]);
        comm.recv(&mut later, peer, 0).unwrap();
        assert_eq!((earlier.wait().0, later), ([number], [number + 1]));
        first.wait().1.unwrap();
    }
}

fn a_small_message_of_another_type_is_refused(world: &Communicator) {
    let comm = world.subgroup(&[0, 1]).unwrap();
    let (peer, mut into) = (greet(&comm), [0f32]);
    comm.barrier().unwrap();
    if comm.rank() == 0 {
        comm.send(&[7u32], peer, 0).unwrap();
    } else {
        let error = comm.recv(&mut into, peer, 0).unwrap_err();
        assert!(matches!(error.cause(), Some(Cause::Mismatch { .. })) && into == [0.0], "{error}");
        comm.send(&into, peer, 0).unwrap_err();
    }
    world.barrier().unwrap();
}

fn one_request_to_interrupt_ends_a_receive(world: &Communicator) {
    static WANTED: AtomicBool = AtomicBool::new(true);
    let comm = world.subgroup(&[0, 1]).unwrap();
    let peer = greet(&comm);
    world.barrier().unwrap();
    if comm.rank() == 0 {
        let call = Call::recv([0u8], peer, 0).interrupt(|| WANTED.swap(false, Relaxed));
        let error = comm.run(call).unwrap_err().to_string();
        assert!(error.contains("recv") && error.contains("aborted: interrupted"), "{error}");
    }
    world.barrier().unwrap();
}

pub fn register(suite: &mut Suite) {
    crate::ranks!(suite;
        2 => messages_with_one_tag_keep_their_order,
        2 => tags_let_messages_overtake,
        4 => a_receive_from_any_rank_names_its_source,
        4 => a_group_exchanges_with_everyone_without_deadlock,
        2 => a_send_that_waits_holds_up_nothing,
        2 => threads_send_and_receive_at_once,
        2 => a_sender_that_runs_ahead_is_held_back,
        2 => a_group_of_small_messages_keeps_their_order,
        2 => a_blocking_transfer_follows_started_ones,
        2 => a_small_message_of_another_type_is_refused,
        2 => one_request_to_interrupt_ends_a_receive,
    );
    suite.scenario("flood", |_| {
        let comm = Communicator::from_env().unwrap();
        let error = match comm.rank() {
            0 => (0..10_000_000).find_map(|_| comm.send(&[0u8], 1, 1).err()).unwrap(),
            _ => comm.recv(&mut [0u8], 0, 2).unwrap_err(),
        };
        assert_eq!(error.cause().unwrap().ranks(), [1]);
        println!("{error}");
    });
    suite.test("unmatched_messages_have_a_limit", || {
        assert!(Job::new("flood", 2).run()[1].contains("16384 messages, the limit"));
    });
    suite.scenario("uneven_pair", |_| {
        let comm = Communicator::from_env().unwrap();
        let received = [[2, 3], [4, 2]][comm.rank()];
        let sent = [[2, 5], [3, 2]][comm.rank()];
        let outcome = comm.run(Call::all_to_all_v([1u8; 7], sent, [0u8; 7], received));
        if comm.rank() == 1 {
            let error = outcome.unwrap_err();
            assert!(matches!(error.cause(), Some(Cause::Mismatch { .. })), "{error}");
            println!("{error}");
        } else {
            outcome.and_then(|_| comm.barrier()).unwrap_err();
        }
    });
    suite.test("uneven_counts_are_checked_per_pair", || {
        let error = &Job::new("uneven_pair", 2).run()[1];
        assert!(error.contains("5 x u8 in this pair") && error.contains("4 x u8 in this pair"), "{error}");
    });
}
