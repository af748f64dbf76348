//! The ring under loom, and across the wrap of its counters.

use std::sync::atomic::AtomicU64;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::AtomicU64 as Model;

use super::*;

fn half<W: Default, const N: usize>() -> Half<W, N> {
    let alone = || Alone(W::default());
    Half {
        lines: std::array::from_fn(|_| Default::default()),
        consumed: alone(),
        returned: alone(),
        asleep: alone(),
    }
}

/// The half that a side writes, its peer's, and their buffers.
type View<'a> = (&'a Half<Model, 2>, &'a Half<Model, 2>, &'a [UnsafeCell<u64>]);

/// Runs both sides of a link under every interleaving with up to two preemptions.
fn model(run: fn(usize, View<'_>)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(move || {
        let shared = Arc::new(([half(), half()], [(); BUFFERS].map(|()| UnsafeCell::new(0))));
        let other = shared.clone();
        let peer = loom::thread::spawn(move || run(1, (&other.0[1], &other.0[0], &other.1)));
        run(0, (&shared.0[0], &shared.0[1], &shared.1));
        peer.join().unwrap();
    });
}

fn until<T>(mut ready: impl FnMut() -> Option<T>) -> T {
    loop {
        match ready() {
            Some(value) => return value,
            None => loom::thread::yield_now(),
        }
    }
}

#[test]
fn inline_messages_are_never_torn_or_overwritten() {
    model(|index, (own, peer, _)| {
        let mut side = Side::new(index);
        for round in 1..3 {
            let payload = [round as u8; 40];
            if index == 0 {
                until(|| side.has_room(peer, lines_for(40), false).then_some(()));
                side.send_inline(own, [round; 3], &payload);
            } else {
                let mut inline = [[0; 8]; 5];
                let message = until(|| side.peek(peer, &mut inline).unwrap());
                assert_eq!((message.header, inline.as_flattened()), ([round; 3], &payload[..]));
                side.release(own, peer, message.place);
            }
        }
    });
}

/// Loom's cells panic on any access that is not ordered after the last one.
fn pass_buffers(
    mut side: Side,
    (own, peer, buffers): View<'_>,
    (sends, receives, rounds): (bool, bool, u64),
) {
    for round in 0..rounds {
        if sends {
            until(|| side.has_room(peer, 1, true).then_some(()));
            side.send_buffer(own, [round; 3], 8, |buffer| buffers[buffer].with_mut(|_| ()));
        }
        if receives {
            let message = until(|| side.peek(peer, &mut []).unwrap());
            assert_eq!(message.header, [round; 3]);
            buffers[message.place.buffer().unwrap()].with(|_| ());
            side.release(own, peer, message.place);
        }
    }
}

#[test]
fn exchanged_buffers_have_one_owner_at_a_time() {
    model(|index, view| pass_buffers(Side::new(index), view, (true, true, 2)));
}

#[test]
fn an_answer_hands_over_what_was_written_in_place() {
    model(|index, view @ (own, peer, buffers)| {
        let mut side = Side::new(index);
        if index == 0 {
            return pass_buffers(side, view, (true, true, 2));
        }
        for round in 0..2 {
            let message = until(|| side.peek(peer, &mut []).unwrap());
            until(|| side.has_room(peer, 1, true).then_some(()));
            buffers[message.place.buffer().unwrap()].with_mut(|_| ());
            side.answer(own, peer, message.place, [round; 3]);
        }
    });
}

#[test]
fn returned_buffers_have_one_owner_at_a_time() {
    model(|index, view| {
        // The sender starts with one buffer, and the receiver gives back what it reads.
        let mut side = Side::new(index);
        side.free = if index == 0 { [0].into() } else { [0; KEPT].into() };
        pass_buffers(side, view, (index == 0, index == 1, 2));
    });
}

#[test]
fn a_sleeper_is_always_woken() {
    loom::model(|| {
        let halves = Arc::new([half::<Model, 2>(), half()]);
        let shared = halves.clone();
        let sender = loom::thread::spawn(move || {
            let mut side = Side::new(0);
            side.send_inline(&shared[0], [0; 3], &[]);
            side.must_wake(&shared[1])
        });
        Side::announce_sleep(&halves[1], Interest { read: true, write: false });
        let saw_it = Side::new(1).peek(&halves[0], &mut []).unwrap().is_some();
        assert!(sender.join().unwrap() || saw_it);
    });
}

#[test]
fn random_traffic_survives_the_wrap_and_never_starves_a_side() {
    for start in [(1 << 31) - 50, u32::MAX - 50] {
        let halves = [half::<AtomicU64, 8>(), half()];
        let mut sides =
            [0, 1].map(|index| Side { written: start, acknowledged: start, read: start, ..Side::new(index) });
        for half in &halves {
            half.consumed.0.store(start.into(), Relaxed);
            half.lines.iter().for_each(|line| line[0].store(start.into(), Relaxed));
        }
        let (mut sent, mut received) = ([0u64; 2], [0u64; 2]);
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..20_000 {
            let me = random.usize(..2);
            let (side, own, peer) = (&mut sides[me], &halves[me], &halves[1 - me]);
            let len = random.usize(..200);
            if random.bool() {
                let buffer = random.u8(..4) > 0;
                if !side.has_room(peer, if buffer { 1 } else { lines_for(len) }, buffer) {
                    assert!(sent[me] > received[1 - me], "an empty link refused a message");
                    continue;
                }
                match buffer {
                    true => side.send_buffer(own, [sent[me]; 3], len, |_| ()),
                    false => side.send_inline(own, [sent[me]; 3], &vec![1; len]),
                }
                sent[me] += 1;
            } else if let Some(message) = side.peek(peer, &mut [[0; 8]; 25]).unwrap() {
                assert_eq!(message.header, [received[me]; 3]);
                side.release(own, peer, message.place);
                received[me] += 1;
            } else {
                assert_eq!(received[me], sent[1 - me]);
            }
        }
        assert!(received.iter().all(|&count| count > 1000));
    }
}

#[test]
fn garbage_from_the_peer_stays_in_bounds() {
    let mut random = fastrand::Rng::with_seed(3);
    let (own, peer) = (half::<AtomicU64, 8>(), half::<AtomicU64, 8>());
    let mut side = Side::new(0);
    for _ in 0..50_000 {
        let place = [INLINE, random.u64(..10)][random.usize(..2)];
        let stamp = place << 56 | random.u64(..300) << 32 | u64::from(side.read.wrapping_add(1));
        peer.line(side.read)[0].store(stamp, Relaxed);
        for word in [&peer.line(side.read)[4], &peer.consumed.0, &peer.returned.0] {
            word.store(random.u64(..u64::from(side.written) + 300), Relaxed);
        }
        if let Ok(Some(message)) = side.peek(&peer, &mut [[0; 8]; 16]) {
            assert!(message.place.buffer().map_or(message.len <= 128, |buffer| buffer < BUFFERS));
            side.release(&own, &peer, message.place);
        }
        if side.has_room(&peer, 1, true) {
            side.send_buffer(&own, [0; 3], 1, |buffer| assert!(buffer < BUFFERS));
        }
        assert!(side.free.len() <= 2 * BUFFERS);
    }
}
