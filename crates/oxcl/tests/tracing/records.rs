//! What a program can read of its own calls, and what is logged.

use std::time::Duration;

use oxcl::trace::{self, CallState, Dump, Status, Waiting};
use oxcl::{Backend, Call, Communicator, ReduceOp, training};
use oxcl_testkit::{Job, Suite};
use tracing::span;

use crate::{Folder, os, until, wait_for_go};

fn counted(_: &str) {
    let comm = Communicator::builder().hint("name", "data").build().unwrap();
    let (mut small, mut all) = ([1.0f32; 4], vec![0u8; 600_000]);
    for step in 0..600 {
        training::set_step(step);
        comm.all_reduce(&mut small, ReduceOp::Max).unwrap();
    }
    comm.all_gather(&vec![1u8; 300_000][..], &mut all[..]).unwrap();
    match comm.rank() {
        0 => comm.send(&all[..], 1, 7).map(drop),
        _ => comm.recv(&mut all[..], 0, 7).map(drop),
    }
    .unwrap();

    let state = comm.trace();
    assert_eq!(
        (&*state.name, state.status, state.begun, state.collectives.len()),
        ("data", Status::Alive, 601, 512)
    );
    let call = &state.collectives[510];
    assert_eq!((call.seq, call.step, call.state), (599, Some(599), CallState::Done));
    assert!(call.enqueued <= call.started.unwrap() && call.started < call.ended);
    let shape = &call.shape;
    assert_eq!((&*shape.kind, shape.op.as_deref(), shape.bytes), ("all-reduce", Some("max"), 16));
    assert_eq!((&*shape.codepath, shape.algorithm.is_some(), shape.channels), ("ctran_cpu", true, 1));
    let totals: Vec<_> = state.statistics.iter().map(|all| (&*all.kind, all.count, all.bytes)).collect();
    let own = ["send", "recv"][comm.rank()];
    assert_eq!(totals, [("all-reduce", 600, 9600), ("all-gather", 1, 600_000), (own, 1, 600_000)]);
    let times = &state.statistics[0];
    assert!(
        0 < times.min_ns
            && [times.min_ns, times.p50_ns, times.p90_ns, times.p99_ns, times.max_ns].is_sorted()
    );
    let [peer] = &state.peers[..] else { panic!("{:?}", state.peers) };
    let mut traffic = [9600 + 300_000; 2];
    traffic[comm.rank()] += 600_000;
    assert_eq!(([peer.sent_bytes, peer.received_bytes], &*peer.transport), (traffic, "shm"));

    let pair = comm.subgroup(&[1, 0]).unwrap();
    let id = pair.id();
    pair.set_name("pair").unwrap();
    pair.close().unwrap();
    let closed = trace::lookup(id).unwrap();
    assert_eq!(
        (&*closed.name, closed.status, closed.job, trace::count()),
        ("pair", Status::Closed, comm.id(), 2)
    );
    assert!(closed.members.iter().eq([1, 0]));
    (0..40).for_each(|_| drop(comm.subgroup(&[comm.rank()])));
    assert_eq!((trace::count(), trace::lookup(id)), (33, None));
    let dump = trace::dump_all();
    assert_eq!(Dump::from_json(dump.to_json().as_bytes()).unwrap(), dump);
    comm.close().unwrap();
}

/// Rank 1 comes late to the second call.
fn by_any_backend(backend: &str) {
    let comm = Communicator::builder().hint("backend", backend).build().unwrap();
    let (rank, mut sum) = (comm.rank(), [1.0f32; 4]);
    comm.all_reduce(&mut sum, ReduceOp::Sum).unwrap();
    // Rank 1 goes on only once rank 0 has been seen to wait.
    std::thread::scope(|scope| {
        if rank == 0 {
            scope.spawn(|| {
                let holds_up = |one: &trace::Transfer| one.seq == 1 && one.waiting == Waiting::Peer;
                until("the wait", || comm.trace().transfers.into_iter().find(holds_up));
                comm.send(&[0u8], 1, 0).unwrap();
            });
        } else {
            comm.recv(&mut [0u8], 0, 0).unwrap();
        }
        comm.all_reduce(&mut sum, ReduceOp::Sum).unwrap();
    });
    let counts = [[1, 2], [3, 4]];
    for scale in [1, 10] {
        let [sent, received] =
            [counts[rank], counts.map(|row| row[rank])].map(|row| row.map(|n| n * scale).to_vec());
        let [input, output] = [&sent, &received].map(|parts| vec![0i32; parts.iter().sum()]);
        comm.run(Call::all_to_all_v(input, sent, output, received)).unwrap();
    }

    let (state, larger) = (comm.trace(), [16, 28][rank]);
    let calls: Vec<_> =
        state.collectives.iter().map(|call| (&*call.shape.backend, call.shape.bytes)).collect();
    assert_eq!(calls, [16, 16, larger, 10 * larger].map(|bytes| (backend, bytes)));
    let totals: Vec<_> = state.statistics.iter().map(|all| (&*all.kind, all.count, all.bytes)).collect();
    assert_eq!(totals[..2], [("all-reduce", 2, 32), ("all-to-all", 2, 11 * larger)]);
    let (late, is_native) = (&state.collectives[1], backend == "native");
    assert_eq!((late.state, late.shape.algorithm.is_some()), (CallState::Done, is_native));
    assert_eq!(late.shape.codepath, if is_native { "ctran_cpu" } else { "baseline" });
    assert!(rank == 1 || late.awaited == Some(1) && late.awaited_ns >= 20_000_000, "{late:?}");
    comm.close().unwrap();
}

/// Calls pass from the queue to the ring while another thread looks.
fn looked_at(_: &str) {
    let comm = Communicator::from_env().unwrap();
    std::thread::scope(|scope| {
        let caller = scope.spawn(|| {
            for first in (0..4000).step_by(8) {
                let start = |count| comm.start(Call::broadcast(vec![0u8; count], 0));
                let pending: Vec<_> = (first..first + 8).map(start).collect();
                pending.into_iter().for_each(|call| _ = call.wait().1.unwrap());
            }
        });
        while !caller.is_finished() {
            let counts: Vec<_> = comm.trace().collectives.iter().map(|call| call.shape.count).collect();
            assert!(counts.is_sorted_by(|one, next| one < next), "a call shows twice: {counts:?}");
        }
    });
}

/// The oldest communicator closes last, and one that failed closes first.
fn many(_: &str) {
    let world = Communicator::from_env().unwrap();
    let failed = world.subgroup(&[0]).unwrap();
    let ids = [world.id(), failed.id()];
    failed.abort("for the test");
    drop(failed);
    (0..40).for_each(|_| drop(world.subgroup(&[0])));
    world.close().unwrap();
    assert_eq!(ids.map(|id| trace::lookup(id).map(|last| last.failure.is_some())), [Some(false), Some(true)]);
    assert_eq!(trace::count(), 32);
}

fn forks(_: &str) {
    let comm = Communicator::from_env().unwrap();
    let _window = comm.allocate_window(8, &Default::default()).unwrap();
    assert_eq!(trace::dump_all().buffers.len(), 1);
    assert!(os::succeeds(os::fork(|| {
        let (all, own) = (trace::dump_all(), comm.trace());
        assert_eq!((all.communicators.len(), all.buffers.len(), own.id, own.begun), (0, 0, comm.id(), 0));
    })));
}

/// Rank 1 stays away, while rank 0 has a call running, two queued and a receive posted.
fn held_up(folder: &str) {
    let comm = Communicator::from_env().unwrap();
    comm.barrier().unwrap();
    let watch = || {
        let state = until("the calls to show", || {
            let state = trace::lookup(comm.id()).unwrap();
            let waiting =
                state.transfers.iter().filter(|one| !matches!(one.waiting, Waiting::Nothing | Waiting::Link));
            let is_there = state.collectives.len() == 4 && waiting.filter(|one| !one.send).count() == 2;
            is_there.then_some(state)
        });
        let calls: Vec<_> =
            state.collectives.iter().map(|call| (call.seq, &*call.shape.kind, call.state)).collect();
        let queued = CallState::Queued;
        assert_eq!(
            calls[1..],
            [(1, "all-reduce", CallState::Running), (2, "broadcast", queued), (3, "barrier", queued)]
        );
        let receive = &state.point_to_point[0];
        assert_eq!((receive.state, receive.shape.root), (CallState::Running, Some(1)));
        let incoming = state.transfers.iter().filter(|one| !one.send);
        let incoming: Vec<_> =
            incoming.map(|one| (&*one.kind, one.peer, one.bytes, one.bytes_done, one.waiting)).collect();
        assert_eq!(
            incoming,
            [("all-reduce", Some(1), 1 << 20, 0, Waiting::Peer), ("recv", Some(1), 3, 0, Waiting::Peer)]
        );
        let outgoing = state.transfers.iter().find(|one| one.send).unwrap();
        assert!(0 < outgoing.chunks_done && outgoing.chunks_done < outgoing.chunks, "{outgoing:?}");
        println!("seen");
    };
    std::thread::scope(|scope| {
        let transfer = if comm.rank() == 0 {
            scope.spawn(watch);
            comm.start(Call::recv(vec![0u8; 3], 1, 0))
        } else {
            wait_for_go(folder);
            comm.start(Call::send(vec![0u8; 3], 0, 0))
        };
        let sum = comm.start(Call::all_reduce(vec![0.0f32; 1 << 18], ReduceOp::Sum));
        let copy = comm.start(Call::broadcast(vec![0u8; 5], 0));
        comm.barrier().unwrap();
        _ = (sum.wait().1.unwrap(), copy.wait().1.unwrap(), transfer.wait().1.unwrap());
    });
    let state = comm.trace();
    assert_eq!((state.transfers.len(), state.collectives.len(), state.point_to_point.len()), (0, 4, 1));
    if comm.rank() == 0 {
        let call = &state.collectives[1];
        assert!(call.awaited == Some(1) && call.awaited_ns > 20_000_000, "{call:?}");
        assert!(state.peers[0].late_ns > 20_000_000, "{:?}", state.peers);
    }
    comm.close().unwrap();
}

fn a_stuck_call_shows_what_it_waits_for() {
    let folder = Folder::new("held-up");
    let mut job = Job::new("held_up", 2)
        .argument(folder.name())
        .env("OXCL_VERY_SLOW_CALL", 0.3)
        .env("OXCL_LOG", "warn")
        .spawn();
    job.expect(0, "seen");
    job.expect(0, "warning: all-reduce #1 (262144 x f32, sum) has been waiting");
    job.expect(0, r#"for rank 1 [rank 0 of "world""#);
    std::fs::write(folder.0.join("go"), "").unwrap();
    job.wait().iter().for_each(|rank| assert!(rank.status.success(), "{}", rank.output));
}

/// Rank 1 is late for five barriers, after many quick ones.
fn late(_: &str) {
    let comm = Communicator::from_env().unwrap();
    for call in 0..105 {
        if comm.rank() == 1 && call >= 100 {
            std::thread::sleep(Duration::from_millis(400));
        }
        comm.barrier().unwrap();
    }
    let slow = comm.trace().slow.into_iter().filter(|call| call.seq >= 100 && call.awaited == Some(1));
    println!("{:?}", slow.map(|call| call.level).collect::<Vec<_>>());
}

fn slow_calls(variables: &[(&str, &str)], level: &str, lines: usize) {
    let job = Job::new("late", 2).env("OXCL_SLOW_CALL", 50);
    let output = variables.iter().fold(job, |job, (name, value)| job.env(name, value)).run().remove(0);
    assert!(output.matches(&format!("{level:?}")).count() >= 3, "{output}");
    // A busy machine may add an outlier, which is logged apart from the slow calls.
    let logged = output.lines().filter(|line| line.contains("): barrier #") && line.contains("took")).count();
    assert!((lines..=2 * lines).contains(&logged), "{output}");
}

fn subscribes_late(_: &str) {
    let comm = Communicator::from_env().unwrap();
    tracing::subscriber::set_global_default(Deaf).unwrap();
    comm.subgroup(&[0]).unwrap();
}

fn the_log_is_printed_until_the_program_has_a_subscriber() {
    let output = Job::new("subscribes_late", 1).env("NCCL_DEBUG", "INFO").run().remove(0);
    assert_eq!(output.matches("has made the communicator").count(), 1, "{output}");
}

/// A subscriber that takes no event.
struct Deaf;

impl tracing::Subscriber for Deaf {
    fn enabled(&self, _: &tracing::Metadata) -> bool {
        false
    }
    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn event(&self, _: &tracing::Event) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

pub fn register(suite: &mut Suite) {
    suite.scenario("subscribes_late", subscribes_late);
    suite.test(
        "the_log_is_printed_until_the_program_has_a_subscriber",
        the_log_is_printed_until_the_program_has_a_subscriber,
    );
    suite.scenario("counted", counted);
    suite.scenario("held_up", held_up);
    suite.scenario("late", late);
    suite.scenario("by_any_backend", by_any_backend);
    suite.scenario("looked_at", looked_at);
    suite.scenario("many", many);
    suite.scenario("forks", forks);
    let by = |backend| move || _ = Job::new("by_any_backend", 2).argument(backend).run();
    let has_gloo = || oxcl::availability(Backend::Gloo).map(drop).map_err(|error| error.to_string());
    suite.test("native_records_waits_and_uneven_sizes", by("native"));
    suite.test_if("gloo_records_waits_and_uneven_sizes", has_gloo, by("gloo"));
    suite.test("no_call_shows_twice_as_its_turn_comes", || _ = Job::new("looked_at", 1).run());
    suite.test("the_monitor_keeps_what_closed_last_or_failed", || _ = Job::new("many", 1).run());
    suite.test("a_forked_child_sees_nothing_of_its_parent", || _ = Job::new("forks", 1).run());
    suite.test("records_statistics_and_traffic_add_up", || _ = Job::new("counted", 2).run());
    suite.test("a_stuck_call_shows_what_it_waits_for", a_stuck_call_shows_what_it_waits_for);
    suite.test("outliers_are_logged_at_a_limited_rate", || {
        slow_calls(&[("NCCL_DEBUG", "INFO")], "outlier", 1)
    });
    suite.test("a_threshold_can_be_set_by_name_and_oxcl_log_wins", || {
        let by_name = ("NCCL_COLLTRACE_SLOW_COLL_THRESHOLD_BY_PG", "ANY:-1,wor:100,other:9000");
        slow_calls(&[by_name, ("NCCL_DEBUG", "INFO"), ("OXCL_LOG", "warn")], "slow", 0);
    });
}
