//! Windows in device memory, and one-sided calls in a stream's order.

use std::time::Duration;

use oxcl::cuda::{DeviceBuffer, Stream};
use oxcl::window::{Location, Options, Signal, Until, Window};
use oxcl::{Cause, Communicator};
use oxcl_testkit::{Job, Suite};

use crate::{add, has_gpu, native, on_threads};

/// Three chunks and a bit.
const LONGEST: usize = 800_003;

/// What a rank does, given the kind of window.
type Rank = fn(Communicator, &str);

pub fn register(suite: &mut Suite) {
    let scenarios: [(_, Rank); 6] = [
        ("windows::streams_carry_data_and_signals", streams_carry_data_and_signals),
        ("windows::a_hosts_signal_follows_a_streams_put", a_hosts_signal_follows_a_streams_put),
        ("windows::a_wait_holds_only_its_stream", a_wait_holds_only_its_stream),
        ("windows::a_dead_peer_ends_a_streams_wait", a_dead_peer_ends_a_streams_wait),
        ("windows::a_streams_wait_runs_out", a_streams_wait_runs_out),
        ("windows::dropping_ends_a_streams_wait", dropping_ends_a_streams_wait),
    ];
    for (name, rank) in scenarios {
        suite.scenario(name, |kind| rank(Communicator::from_env().unwrap(), kind));
    }
    let [carry, follow, hold, dead, late, dropping] = scenarios.map(|(name, _)| name);
    for kind in ["allocated", "given", "host", "tcp"] {
        add(suite, format!("{carry}::{kind}"), has_gpu, move || drop(job(carry, 3, kind).run()));
    }
    for kind in ["allocated", "host", "tcp"] {
        add(suite, format!("{follow}::{kind}"), has_gpu, move || drop(job(follow, 2, kind).run()));
    }
    for kind in ["allocated", "given"] {
        add(suite, format!("{hold}::{kind}"), has_gpu, move || drop(job(hold, 2, kind).run()));
        add(suite, format!("{dead}::{kind}"), has_gpu, move || {
            job(dead, 2, kind).spawn().expect(0, "went on")
        });
        add(suite, format!("{dropping}::{kind}"), has_gpu, move || drop(job(dropping, 2, kind).run()));
    }
    add(suite, late, has_gpu, move || drop(job(late, 2, "allocated").run()));
    suite.scenario("windows::threads", |_| on_threads(2, threads_are_ranks));
    add(suite, "windows::threads_are_ranks", has_gpu, || drop(job("windows::threads", 1, "allocated").run()));
}

fn job(scenario: &str, ranks: usize, kind: &str) -> Job {
    let job = native(scenario, ranks).argument(kind).deadline(Duration::from_secs(90));
    let job = job.env("OXCL_WINDOW_LOCATION", if kind == "host" { "cpu" } else { "gpu" });
    if kind == "tcp" { job.env("OXCL_TRANSPORT", "tcp") } else { job }
}

/// Runs `$body` with a zeroed window of `$len` words, of the kind named.
macro_rules! with_window {
    ($comm:expr, $kind:expr, $stream:expr, $len:expr, |$window:ident| $body:expr) => {
        if $kind == "given" {
            let memory = DeviceBuffer::<u32>::zeroed(&$stream, $len).unwrap();
            let $window = $comm.create_window(memory, &Options::default()).unwrap();
            $body
        } else {
            let $window =
                $comm.allocate_window(4 * $len, &Options::default().device($stream.device())).unwrap();
            $body
        }
    };
}

fn values(rank: usize, round: usize, len: usize) -> Vec<u32> {
    (0..len).map(|at| (at * 64 + round * 4 + rank) as u32).collect()
}

/// Every round is queued before any is looked at, so only the stream and the signals keep them apart.
fn streams_carry_data_and_signals(comm: Communicator, kind: &str) {
    const LENGTHS: [usize; 7] = [1, LONGEST, 0, 77, 1 << 18, LONGEST, 3];
    let (rank, ranks, stream) = (comm.rank(), comm.world_size(), Stream::for_rank(&comm).unwrap());
    let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    let buffers = |round: usize| {
        let zeroed = || DeviceBuffer::<u32>::zeroed(&stream, LENGTHS[round]).unwrap();
        (DeviceBuffer::from_slice(&stream, &values(rank, round, LENGTHS[round])).unwrap(), zeroed(), zeroed())
    };
    let mut rounds: Vec<_> = (0..LENGTHS.len()).map(buffers).collect();
    with_window!(comm, kind, stream, LONGEST + 1, |window| {
        assert_eq!(window.location() == Location::Cpu, kind == "host");
        if oxcl::cuda::device_count().unwrap() == 1 {
            assert_eq!(window.peer_ptr(next).unwrap().is_some(), matches!(kind, "allocated" | "host"));
        }
        let queue = window.on(&stream);
        for (round, (ours, arrived, fetched)) in rounds.iter_mut().enumerate() {
            let value = 100 - round as u64;
            let (signal, until) = match round % 3 {
                0 => (Signal::Count, Until::Peer(previous)),
                1 => (Signal::Store { slot: 1, value }, Until::Equal { slot: 1, value }),
                _ => (Signal::Store { slot: 1, value }, Until::AtMost { slot: 1, value }),
            };
            window.put_signal(ours, next, 1, signal).and(queue.wait(until)).unwrap();
            window.read(arrived, 1).and(window.get(fetched, next, 1)).unwrap();
            queue.signal(previous, Signal::Count).and(queue.wait(Until::Peer(next))).unwrap();
        }
        for (round, (_, arrived, fetched)) in rounds.iter().enumerate() {
            assert!(arrived.to_vec().unwrap() == values(previous, round, LENGTHS[round]), "put {round}");
            assert!(fetched.to_vec().unwrap() == values(rank, round, LENGTHS[round]), "get {round}");
        }

        // Host buffers reach the same window, and a flush on the stream needs no signal.
        let mut data = values(rank, 9, LONGEST);
        window.put(&data, next, 0).and(window.flush(next)).unwrap();
        window.put(&rounds[0].0, next, LONGEST).and(queue.flush_all()).unwrap();
        stream.synchronize().and(comm.barrier()).unwrap();
        let mut own = vec![0; LONGEST + 1];
        window.read(&mut own, 0).and(window.get(&mut data, next, 0)).unwrap();
        assert!(own == [values(previous, 9, LONGEST), values(previous, 0, 1)].concat());
        assert!(data == values(rank, 9, LONGEST));
        window.free().map(drop).unwrap()
    });
    comm.close().unwrap();
}

/// The put is held up until well after the host has asked for its signal or flush.
fn a_hosts_signal_follows_a_streams_put(comm: Communicator, kind: &str) {
    let stream = Stream::for_rank(&comm).unwrap();
    with_window!(comm, kind, stream, 2, |window| {
        for round in 1..=3u32 {
            if comm.rank() == 0 {
                let data = DeviceBuffer::from_slice(&stream, &[round]).unwrap();
                comm.barrier()
                    .and(window.on(&stream).wait(Until::Peer(1)))
                    .and(window.put(&data, 1, 0))
                    .unwrap();
                match round {
                    1 => window.signal(1, Signal::Count).unwrap(),
                    2 => window.put_signal(&[0u32], 1, 1, Signal::Count).unwrap(),
                    _ => window.flush_all().and(comm.barrier()).unwrap(),
                }
                continue;
            }
            let mut arrived = [0u32];
            comm.barrier().unwrap();
            std::thread::sleep(Duration::from_millis(200));
            assert_eq!(window.pending_signals(0).unwrap(), 0);
            window.signal(0, Signal::Count).unwrap();
            if round < 3 { window.wait(Until::Peer(0)) } else { comm.barrier() }.unwrap();
            window.read(&mut arrived, 0).unwrap();
            assert_eq!(arrived, [round]);
        }
        window.free().map(drop).unwrap()
    });
}

/// The call returns though its signal has yet to be sent, and the host can go on using the window.
fn a_wait_holds_only_its_stream(comm: Communicator, kind: &str) {
    let (stream, other) = (Stream::for_rank(&comm).unwrap(), 1 - comm.rank());
    let mut copy = DeviceBuffer::<u32>::zeroed(&stream, 1).unwrap();
    let (second, is_real) = (Stream::for_rank(&comm).unwrap(), crate::has_real_gpu().is_ok());
    let source = DeviceBuffer::from_slice(&second, &[7u32]).unwrap();
    with_window!(comm, kind, stream, 1, |window| {
        window.on(&stream).wait(Until::Peer(other)).and(window.read(&mut copy, 0)).unwrap();
        comm.barrier().unwrap();
        // The emulated driver has one queue for all of a program's streams.
        match is_real {
            true => window.put_signal(&source, other, 0, Signal::Count).unwrap(),
            false => window.put_signal(&[7u32], other, 0, Signal::Count).unwrap(),
        }
        window.free().map(drop).unwrap()
    });
    assert_eq!(copy.to_vec().unwrap(), [7]);
}

/// Waits for a stream that a failure has to release, and gives the cause.
fn released(comm: &Communicator, stream: &Stream) -> Cause {
    assert_eq!(DeviceBuffer::from_slice(stream, &[3u8]).unwrap().to_vec().unwrap(), [3]);
    comm.check().unwrap_err().cause().unwrap().clone()
}

fn a_dead_peer_ends_a_streams_wait(comm: Communicator, kind: &str) {
    let stream = Stream::for_rank(&comm).unwrap();
    let mut data = DeviceBuffer::<u32>::zeroed(&stream, LONGEST).unwrap();
    with_window!(comm, kind, stream, LONGEST, |window| {
        if comm.rank() == 1 {
            window.put(&[8u32], 0, 0).and(window.flush(0)).and(window.wait(Until::Peer(0))).unwrap();
            // SAFETY: it takes no pointer.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        // The get runs after the death, on the dead rank's memory if that is mapped.
        window.on(&stream).wait(Until::Peer(1)).and(window.get(&mut data, 1, 0)).unwrap();
        window.signal(1, Signal::Count).unwrap();
        assert_eq!(released(&comm, &stream), Cause::Dead { ranks: vec![1] });
        let mut saved = [0u32];
        window.read(&mut saved, 0).unwrap();
        assert_eq!(saved, [8]);
        assert!(window.on(&stream).signal(0, Signal::Count).is_err() && window.free().is_err());
    });
    println!("went on");
}

fn until_failed(comm: &Communicator) -> Cause {
    while comm.check().is_ok() {
        std::thread::sleep(Duration::from_millis(5));
    }
    comm.check().unwrap_err().cause().unwrap().clone()
}

fn a_streams_wait_runs_out(comm: Communicator, _: &str) {
    let (stream, waited) = (Stream::for_rank(&comm).unwrap(), Duration::from_secs(3));
    // Starting CUDA can take longer than the timeout.
    comm.allocate_window(0, &Options::default()).and_then(Window::free).unwrap();
    let window = comm.allocate_window(0, &Options::default().timeout(waited)).unwrap();
    let cause = match comm.rank() {
        0 => window.on(&stream).wait(Until::Peer(1)).map(|()| released(&comm, &stream)).unwrap(),
        _ => until_failed(&comm),
    };
    assert_eq!(cause, Cause::Late { ranks: vec![1], waited });
}

fn dropping_ends_a_streams_wait(comm: Communicator, kind: &str) {
    let stream = Stream::for_rank(&comm).unwrap();
    let cause = with_window!(comm, kind, stream, 1, |window| if comm.rank() == 0 {
        window
            .wait(Until::Peer(1))
            .and(window.on(&stream).wait(Until::AtLeast { slot: 0, value: 1 }))
            .unwrap();
        drop(window);
        released(&comm, &stream)
    } else {
        window.signal(0, Signal::Count).map(|()| until_failed(&comm)).unwrap()
    });
    assert_eq!(cause.to_string(), "rank 0 aborted: window #0 was dropped with calls unfinished");
}

/// Their streams may share a queue, so each queues its wait only once both have queued their puts.
fn threads_are_ranks(comm: Communicator) {
    let (stream, other) = (Stream::new(0).unwrap(), 1 - comm.rank());
    let mut data = DeviceBuffer::from_slice(&stream, &values(comm.rank(), 0, 1000)).unwrap();
    let window = comm.allocate_window(4000, &Options::default().device(0)).unwrap();
    window.put_signal(&data, other, 0, Signal::Count).and(comm.barrier()).unwrap();
    window.on(&stream).wait(Until::Peer(other)).and(window.read(&mut data, 0)).unwrap();
    assert_eq!(data.to_vec().unwrap(), values(other, 0, 1000));
    window.free().unwrap();
}
