//! What the calls do when all is well, and what they refuse.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use oxcl::Communicator;
use oxcl::trace::dump_all;
use oxcl::window::{Location, Options, Signal, Until};
use oxcl_testkit::{Job, Suite};

use crate::{job, on_every_route, refused, with_window};

pub fn register(suite: &mut Suite) {
    on_every_route(suite, "random_calls_match_a_model", 4, None, random_calls_match_a_model);
    on_every_route(suite, "a_signal_follows_its_data", 3, None, a_signal_follows_its_data);
    on_every_route(suite, "slots_compare_as_asked", 3, None, slots_compare_as_asked);
    on_every_route(suite, "the_target_takes_no_part", 3, None, the_target_takes_no_part);
    on_every_route(suite, "threads_share_a_window", 3, None, threads_share_a_window);
    on_every_route(suite, "large_calls_can_cross", 2, None, large_calls_can_cross);
    on_every_route(suite, "closing_delivers_the_last_puts", 3, None, closing_delivers_the_last_puts);
    on_every_route(suite, "bad_arguments_change_nothing", 2, None, bad_arguments_change_nothing);
    on_every_route(suite, "large_calls_take_no_more_memory", 2, None, large_calls_take_no_more_memory);
    on_every_route(suite, "freed_windows_leave_nothing", 3, None, freed_windows_leave_nothing);

    suite.scenario("owned", |_| free_gives_the_buffer_back(Communicator::from_env().unwrap()));
    for ranks in [1, 3] {
        suite.test(format!("free_gives_the_buffer_back::{ranks}"), move || {
            drop(job("owned", ranks, "served").run())
        });
    }
    suite.scenario("dumps", |_| dumps_show_what_is_unfinished(Communicator::from_env().unwrap()));
    suite.test("dumps_show_what_is_unfinished", || drop(job("dumps", 2, "served").run()));
    suite.scenario("hints", |_| hints_take_effect());
    suite.test("hints_take_effect", || {
        Job::new("hints", 2).env_by_rank("NCCL_CTRAN_WIN_SIGNAL_SIZE", |rank| ["", "5"][rank]).run();
    });
}

/// Each rank has a region to itself in every part, so a vector per part predicts every get.
fn random_calls_match_a_model(comm: Communicator, route: &str) {
    const REGION: usize = 700_000;
    let (rank, ranks) = (comm.rank(), comm.world_size());
    with_window!(comm, route, 2 * REGION * ranks + rank, |window| {
        let is_mapped = |peer| match route {
            "mapped" => true,
            "mixed" => peer == rank || peer / 2 == rank / 2 && peer != 1,
            _ => peer == rank,
        };
        for peer in 0..ranks {
            assert_eq!(window.peer_ptr(peer).unwrap().is_some(), is_mapped(peer));
            assert_eq!(window.bytes(peer).unwrap(), 2 * REGION * ranks + peer);
        }
        let (mut random, mut model) =
            (fastrand::Rng::with_seed(rank as u64), vec![vec![0u16; REGION]; ranks]);
        for _ in 0..100 {
            let (peer, longest) = (random.usize(..ranks), [1, 5, 130, 3000, 3000, REGION][random.usize(..6)]);
            let len = random.usize(..=longest);
            let start = random.usize(..=REGION - len);
            let (mut data, expected) = (vec![oxcl::f16::ZERO; len], &mut model[peer][start..start + len]);
            if random.bool() {
                random.fill(bytemuck::cast_slice_mut(expected));
                window
                    .put(bytemuck::cast_slice::<_, oxcl::f16>(expected), peer, rank * REGION + start)
                    .unwrap();
            } else {
                window.get(&mut data, peer, rank * REGION + start).unwrap();
                assert!(
                    bytemuck::cast_slice::<_, u16>(&data) == expected,
                    "{len} at {start} from rank {peer}"
                );
            }
        }
        // After a flush, the owners see it all by plain reads.
        window.flush_all().unwrap();
        let (mut expected, mut own) = (vec![0u8; 2 * REGION * ranks], vec![0u8; 2 * REGION * ranks]);
        comm.barrier().unwrap();
        window.read(&mut own, 0).unwrap();
        comm.run(oxcl::Call::all_to_all(bytemuck::cast_slice::<_, u8>(&model.concat()), &mut expected))
            .unwrap();
        assert!(own == expected);
        window.free().map(drop).unwrap()
    });
    comm.close().unwrap();
}

fn a_signal_follows_its_data(comm: Communicator, route: &str) {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    with_window!(comm, route, 8 * 1_100_000, |window| {
        for round in 1..=60u64 {
            let len = if round == 30 { 1_100_000 } else { [1, 8, 33, 1000, 70_000][round as usize % 5] };
            let (mut data, store) = (vec![round; len], Signal::Store { slot: 7, value: round });
            let (sent, until) = match round % 3 {
                0 => (window.put_signal(&data, next, 0, Signal::Count), Until::Peer(previous)),
                1 => (window.put_signal(&data, next, 0, store), Until::Equal { slot: 7, value: round }),
                _ => (
                    window.put(&data, next, 0).and(window.signal(next, Signal::Count)),
                    Until::Peer(previous),
                ),
            };
            sent.and_then(|()| window.wait(until)).unwrap();
            // The end first, since it is written last.
            window.read(&mut data[len - 1..], len - 1).and(window.read(&mut data[..len - 1], 0)).unwrap();
            assert!(data.iter().all(|&value| value == round), "round {round}");
            window.signal(previous, Signal::Count).and(window.wait(Until::Peer(next))).unwrap();
        }
        window.free().map(drop).unwrap()
    });
}

fn slots_compare_as_asked(comm: Communicator, route: &str) {
    const HIGH: u64 = 1 << 63;
    // A value that must not end the wait, and then one that must.
    let cases = [
        (Until::Equal { slot: 255, value: 5 }, 6, 5),
        (Until::Equal { slot: 255, value: 5 }, 4, 5),
        (Until::AtLeast { slot: 255, value: HIGH + 1 }, 1, u64::MAX),
        (Until::AtLeast { slot: 255, value: 9 }, 8, 9),
        (Until::AtMost { slot: 255, value: 9 }, HIGH + 10, 0),
        (Until::AtMost { slot: 255, value: 9 }, 10, 9),
    ];
    with_window!(comm, route, 0, |window| {
        let store =
            |value| window.signal(0, Signal::Store { slot: 255, value }).and(window.flush(0)).unwrap();
        for (until, wrong, right) in cases {
            (comm.rank() == 2).then(|| store(wrong));
            comm.barrier().unwrap();
            if comm.rank() == 2 {
                std::thread::sleep(Duration::from_millis(15));
                store(right);
            } else if comm.rank() == 0 {
                window.wait(until).and(window.wait(until)).unwrap();
                assert_eq!((window.slot(255).unwrap(), window.slot(254).unwrap()), (right, 0));
            }
            comm.barrier().unwrap();
        }

        (0..comm.rank()).for_each(|_| window.signal(0, Signal::Count).unwrap());
        window.flush(0).and(comm.barrier()).unwrap();
        if comm.rank() == 0 {
            assert_eq!([0, 1, 2].map(|peer| window.pending_signals(peer).unwrap()), [0, 1, 2]);
            window.wait(Until::Peer(2)).unwrap();
            assert_eq!([0, 1, 2].map(|peer| window.pending_signals(peer).unwrap()), [0, 1, 1]);
        }
        window.free().map(drop).unwrap()
    });
}

/// Rank 0 makes no call at all until the last put has arrived, which follows a get and a flush.
fn the_target_takes_no_part(comm: Communicator, route: &str) {
    with_window!(comm, route, 1 << 20, |window| {
        if comm.rank() == 0 {
            // SAFETY: the word is in the part, and only whole words are put there.
            let word = unsafe { AtomicU64::from_ptr(window.as_ptr().cast()) };
            while word.load(Acquire) != 42 {
                std::thread::sleep(Duration::from_millis(1));
            }
        } else if comm.rank() == 2 {
            let mut data = vec![21u64; 100_000];
            window.put(&data, 0, 1).and(window.flush(0)).unwrap();
            data.fill(0);
            window.get(&mut data, 0, 1).and(window.put(&[data[0] + data[99_999]], 0, 0)).unwrap();
        }
        window.free().map(drop).unwrap()
    });
}

fn threads_share_a_window(comm: Communicator, route: &str) {
    const EACH: usize = 200;
    let (rank, ranks) = (comm.rank(), comm.world_size());
    with_window!(comm, route, 8 * 3 * EACH, |window| {
        std::thread::scope(|scope| {
            for thread in 0..3 {
                let (window, next) = (&window, (rank + 1) % ranks);
                let put = move |at| window.put_signal(&[at as u64], next, at, Signal::Count);
                let wait = move |_| window.wait(Until::Peer((rank + ranks - 1) % ranks));
                scope.spawn(move || {
                    (thread * EACH..(thread + 1) * EACH).try_for_each(put).and(window.flush_all()).unwrap()
                });
                scope.spawn(move || (0..EACH).try_for_each(wait).unwrap());
            }
        });
        let mut data = vec![0u64; 3 * EACH];
        window.read(&mut data, 0).unwrap();
        assert!(data.into_iter().eq(0..3 * EACH as u64));
        window.free().map(drop).unwrap()
    });
}

/// Each call is more than the links and the kernel can hold.
fn large_calls_can_cross(comm: Communicator, route: &str) {
    const BYTES: usize = 16 << 20;
    let (own, other) = (comm.rank() as u8 + 1, 1 - comm.rank());
    with_window!(comm, route, BYTES, |window| {
        let (sent, mut fetched) = (vec![own; BYTES], vec![0u8; BYTES]);
        comm.barrier().and(window.put(&sent, other, 0)).and(window.get(&mut fetched, other, 0)).unwrap();
        assert!(fetched == sent);
        window.free().map(drop).unwrap()
    });
}

/// Nobody flushes or frees. A target that has gone by then is no error.
fn closing_delivers_the_last_puts(comm: Communicator, route: &str) {
    with_window!(comm, route, 1 << 20, |window| {
        let mut data = vec![comm.rank() as u8; 1 << 20];
        if comm.rank() == 2 {
            window.put(&data, 0, 0).and(window.signal(1, Signal::Count)).and(comm.drain()).unwrap();
            assert!(dump_all().one_sided.is_empty());
            window.signal(0, Signal::Count).unwrap();
        }
        comm.barrier().unwrap();
        if comm.rank() == 0 {
            window.read(&mut data, 0).and(window.wait(Until::Peer(2))).unwrap();
            assert!(data == vec![2; 1 << 20]);
            drop(window);
        }
        comm.barrier().and(comm.close()).unwrap();
    });
}

fn bad_arguments_change_nothing(comm: Communicator, route: &str) {
    refused(comm.allocate_window(1 << 50, &Options::default()), "this host has");
    refused(comm.allocate_window(usize::MAX, &Options::default()), "more than any memory holds");
    refused(comm.allocate_window(8, &Options::default().slots(usize::MAX)), "the limit");
    let window = with_window!(comm, route, [16, 40][comm.rank()], |window| {
        let mut data = [7u32; 5];
        refused(
            window.put(&data, 0, 0),
            "5 x u32 at offset 0 do not fit the window, which has 16 bytes on rank 0",
        );
        refused(window.put(&data, 1, 6), "40 bytes on rank 1");
        refused(window.put(&data[..0], 1, 11), "do not fit");
        for offset in [usize::MAX, usize::MAX - 4, 1 << 62] {
            refused(window.put_signal(&data, 1, offset, Signal::Count), "do not fit");
            refused(window.get(&mut data, 1, offset), "do not fit");
            refused(window.read(&mut data, offset), "do not fit");
        }
        refused(
            window.put_signal(&data, 1, 0, Signal::Store { slot: 256, value: 1 }),
            "rank 1 has 256 slots",
        );
        refused(window.wait(Until::AtMost { slot: 256, value: 1 }), "slot 256 is out of range");
        refused(window.slot(256), "slot 256");
        for outcome in [
            window.put(&data, 2, 0),
            window.signal(2, Signal::Count),
            window.wait(Until::Peer(2)),
            window.flush(2),
        ] {
            refused(outcome, "rank 2 is out of range");
        }
        window.put(&data[..0], 1, 10).and(window.flush_all()).and(comm.barrier()).unwrap();
        assert_eq!((data, window.pending_signals(1 - comm.rank()).unwrap()), ([7; 5], 0));
        window.get(&mut data, 1, 5).and(window.get(&mut data[..2], 1, 0)).unwrap();
        assert_eq!(data, [0; 5]);
        comm.allocate_window(8, &Options::default()).and_then(|other| window.free().map(|_| other)).unwrap()
    });
    comm.close().unwrap();
    refused(window.put(&[1u8], 0, 0), "communicator has been closed");
    refused(window.free(), "communicator has been closed");
}

fn status(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.split(field).nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

fn large_calls_take_no_more_memory(comm: Communicator, route: &str) {
    const BYTES: usize = 48 << 20;
    with_window!(comm, route, BYTES * comm.rank(), |window| {
        let mut data = vec![1u8; BYTES];
        if window.peer_ptr(1).unwrap().is_some() {
            window.put(&data, 1, 0).unwrap();
        }
        comm.barrier().unwrap();
        let before = status("VmHWM:");
        if comm.rank() == 0 {
            data.fill(2);
            window.put(&data, 1, 0).unwrap();
            data.fill(3);
            window.get(&mut data, 1, 0).unwrap();
            assert!(data.chunks(4096).all(|page| page == [2; 4096]));
        }
        comm.barrier().unwrap();
        let grown = status("VmHWM:").saturating_sub(before);
        assert!(grown < 8 << 10, "{grown} KiB");
        window.free().map(drop).unwrap()
    });
}

fn freed_windows_leave_nothing(comm: Communicator, route: &str) {
    let mappings = || std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:oxcl").count();
    let held = || [std::fs::read_dir("/proc/self/fd").unwrap().count(), status("Threads:"), mappings()];
    let mut first = None;
    for _ in 0..15 {
        with_window!(comm, route, 64, |window| {
            (0..comm.world_size()).try_for_each(|peer| window.put(&[1u8], peer, 0)).unwrap();
            window.free().map(drop).unwrap()
        });
        first.get_or_insert_with(held);
    }
    // Other links may open late, and those of the last window close in the background.
    let start = Instant::now();
    while held().iter().zip(first.unwrap()).any(|(&now, first)| now >= first + 10) {
        assert!(start.elapsed() < Duration::from_secs(30), "{first:?}, {:?}", held());
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn free_gives_the_buffer_back(comm: Communicator) {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    let window = comm.create_window(vec![-1.0f32; ranks + 1], &Options::default()).unwrap();
    (0..ranks).try_for_each(|peer| window.put(&[rank as f32], peer, rank)).unwrap();
    assert_eq!(window.free().unwrap(), (0..ranks).map(|rank| rank as f32).chain([-1.0]).collect::<Vec<_>>());

    // An array moves with its owner.
    let window = comm.create_window([0u8; 2], &Options::default()).unwrap();
    window.put(&[9u8], (rank + 1) % ranks, 1).unwrap();
    assert_eq!(window.free().unwrap(), [0, 9]);
}

fn dumps_show_what_is_unfinished(comm: Communicator) {
    let (window, other) = (comm.create_window(vec![0u8; 100], &Options::default()).unwrap(), 1 - comm.rank());
    let unfinished = || -> Vec<_> {
        dump_all().one_sided.into_iter().map(|call| (call.kind, call.peer, call.bytes)).collect()
    };
    let [buffer] = &dump_all().buffers[..] else { panic!("not one buffer") };
    assert_eq!((&*buffer.owner, buffer.address, buffer.bytes), ("window #0", window.as_ptr() as u64, 100));

    window.put(&[1u32; 3], other, 0).and(window.write(&[1u8], 99)).unwrap();
    assert_eq!(unfinished(), [("put".to_owned(), Some(other), 12)]);
    window.flush(other).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| window.wait(Until::Peer(other)).unwrap());
        while unfinished() != [("wait-signal".to_owned(), Some(other), 0)] {
            std::thread::sleep(Duration::from_millis(2));
        }
        comm.barrier().and(window.signal(other, Signal::Count)).unwrap();
    });
    window.free().unwrap();
    assert!(unfinished().is_empty() && dump_all().buffers.is_empty());

    let statistics = comm.trace().statistics;
    let counted = |kind| statistics.iter().find(|one| one.kind == kind).map(|one| (one.count, one.bytes));
    assert_eq!(
        ["put", "get", "signal", "wait-signal"].map(counted),
        [Some((2, 13)), None, Some((1, 0)), Some((1, 0))]
    );
    assert!(comm.recent_calls().iter().any(|record| record.call.kind == oxcl::CallKind::WaitSignal));
}

fn hints_take_effect() {
    let comm = Communicator::from_env().unwrap();
    let slots = |options: Options| {
        let window = comm.allocate_window(0, &options).unwrap();
        let slots = [0, 1].map(|rank| window.slots(rank).unwrap());
        if comm.rank() == 0 {
            window.signal(1, Signal::Store { slot: slots[1] - 1, value: 3 }).unwrap();
            refused(window.signal(1, Signal::Store { slot: slots[1], value: 3 }), "out of range");
        } else {
            window.wait(Until::Equal { slot: slots[1] - 1, value: 3 }).unwrap();
        }
        assert_eq!(window.location(), Location::Cpu);
        window.free().map(|()| slots).unwrap()
    };
    assert_eq!(slots(Options::default()), [256, 5]);
    oxcl::hints::set("window_signal_bufsize", "9").unwrap();
    oxcl::hints::set("window_buffer_location", "cpu").unwrap();
    assert_eq!(slots(Options::default().or_location(Location::Gpu)), [9, 5]);
    assert_eq!(slots(Options::default().hint("window_signal_bufsize", "100000").unwrap()), [100_000; 2]);
    refused(Options::default().hint("window_buffer_location", "disk"), "expected one of cpu, gpu");
    refused(Options::default().hint("timeout", "1"), "a window takes only");
    if oxcl::cuda::device_count().is_err() {
        refused(
            comm.allocate_window(8, &Options::default().hint("window_buffer_location", "gpu").unwrap()),
            "CUDA",
        );
    }
}
