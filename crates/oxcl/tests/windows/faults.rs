//! Waits and transfers whose peer dies, freezes, leaves or is late.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use oxcl::window::{Options, Signal, Until};
use oxcl::{CallKind, Cause, Communicator, Error};
use oxcl_testkit::Suite;

use crate::{job, on_every_route, refused, with_window};

pub fn register(suite: &mut Suite) {
    on_every_route(suite, "a_wait_names_a_dead_peer", 3, Some(1), a_wait_names_a_dead_peer);
    on_every_route(
        suite,
        "a_wait_for_a_slot_names_a_dead_rank",
        3,
        Some(2),
        a_wait_for_a_slot_names_a_dead_rank,
    );
    on_every_route(suite, "a_long_wait_sleeps_and_runs_out", 3, None, a_long_wait_sleeps_and_runs_out);
    on_every_route(suite, "an_abort_ends_every_wait", 3, None, an_abort_ends_every_wait);
    on_every_route(suite, "a_dropped_window_is_named", 3, None, a_dropped_window_is_named);
    on_every_route(
        suite,
        "a_wait_names_a_rank_that_has_closed",
        2,
        Some(1),
        a_wait_names_a_rank_that_has_closed,
    );
    suite.scenario("queued", |_| a_call_behind_another_can_be_interrupted(Communicator::from_env().unwrap()));
    suite.test("a_call_behind_another_can_be_interrupted", || {
        job("queued", 2, "served").env("OXCL_PEER_TIMEOUT", 120).spawn().expect(0, "interrupted it");
    });
    let alone: [(_, fn(Communicator)); 4] = [
        ("a_flush_names_a_dead_target", a_flush_names_a_dead_target),
        ("a_mismatched_creation_is_named", a_mismatched_creation_is_named),
        ("freeing_different_windows_is_named", freeing_different_windows_is_named),
        ("a_forked_child_is_refused", a_forked_child_is_refused),
    ];
    for (name, rank) in alone {
        suite.scenario(name, |_| rank(Communicator::from_env().unwrap()));
        suite.test(name, move || {
            let ended = job(name, 3, "mapped").spawn().wait();
            assert!(ended[..2].iter().all(|rank| rank.status.success()), "{ended:#?}");
        });
    }
    suite.scenario("frozen", |_| a_put_names_a_frozen_target(Communicator::from_env().unwrap()));
    for route in ["served", "tcp", "plugin"] {
        suite.test(format!("a_put_names_a_frozen_target::{route}"), move || {
            job("frozen", 2, route).env("OXCL_PEER_TIMEOUT", 120).spawn().expect(0, "named it");
        });
    }
}

fn raise(signal: i32) {
    // SAFETY: it takes no pointer.
    unsafe { libc::raise(signal) };
}

#[track_caller]
fn cause<T: std::fmt::Debug>(outcome: oxcl::Result<T>) -> Cause {
    let error = outcome.expect_err("the failure went unnoticed");
    error.cause().unwrap_or_else(|| panic!("not a failure between ranks: {error}")).clone()
}

/// Its last signal still counts, and the memory outlives it.
fn a_wait_names_a_dead_peer(comm: Communicator, route: &str) {
    with_window!(comm, route, 8, |window| {
        if comm.rank() == 1 {
            [0, 2].into_iter().for_each(|peer| window.put_signal(&[5u64], peer, 0, Signal::Count).unwrap());
            window.flush_all().and(comm.barrier()).unwrap();
            [0, 2].into_iter().for_each(|peer| window.wait(Until::Peer(peer)).unwrap());
            raise(libc::SIGKILL);
        }
        comm.barrier().and(window.signal(1, Signal::Count)).and(window.wait(Until::Peer(1))).unwrap();
        assert_eq!(cause(window.wait(Until::Peer(1))), Cause::Dead { ranks: vec![1] });
        let mut data = [0u64];
        window.read(&mut data, 0).unwrap();
        assert_eq!(data, [5]);
        if let Some(theirs) = window.peer_ptr(1).unwrap() {
            // SAFETY: the part has 8 bytes, and nobody writes them any more.
            assert_eq!(unsafe { theirs.cast::<u64>().read_volatile() }, 0);
        }
        assert_eq!(cause(window.put(&data, 0, 0)), Cause::Dead { ranks: vec![1] });
        assert_eq!(cause(window.free()), Cause::Dead { ranks: vec![1] });
    });
}

fn a_wait_for_a_slot_names_a_dead_rank(comm: Communicator, route: &str) {
    with_window!(comm, route, 0, |window| {
        if comm.rank() == 2 {
            [0, 1].into_iter().for_each(|peer| window.wait(Until::Peer(peer)).unwrap());
            raise(libc::SIGKILL);
        }
        window.signal(2, Signal::Count).unwrap();
        assert_eq!(cause(window.wait(Until::AtLeast { slot: 0, value: 1 })), Cause::Dead { ranks: vec![2] });
    });
}

fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn idle(comm: &Communicator) -> Cause {
    while comm.check().is_ok() {
        std::thread::sleep(Duration::from_millis(5));
    }
    cause(comm.check())
}

fn a_long_wait_sleeps_and_runs_out(comm: Communicator, route: &str) {
    let waited = Duration::from_millis(700);
    let late = Cause::Late { ranks: vec![2], waited };
    with_window!(comm, route, 0, |window| {
        if comm.rank() != 0 {
            return assert_eq!(idle(&comm), late);
        }
        let before = cpu_time();
        let Err(Error::Fault(fault)) = window.wait_within(Until::Peer(2), waited) else { panic!("no fault") };
        assert!(cpu_time() - before < waited / 5);
        assert_eq!((&fault.cause, fault.call.unwrap().kind), (&late, CallKind::WaitSignal));
    });
}

fn an_abort_ends_every_wait(comm: Communicator, route: &str) {
    with_window!(comm, route, 0, |window| std::thread::scope(|scope| {
        if comm.rank() == 0 {
            scope.spawn(|| {
                [1, 2].into_iter().for_each(|peer| window.wait(Until::Peer(peer)).unwrap());
                comm.abort("enough");
            });
        } else {
            window.signal(0, Signal::Count).unwrap();
        }
        let outcome = window.wait(Until::Equal { slot: 3, value: 1 });
        assert_eq!(cause(outcome), Cause::Aborted { rank: 0, reason: "enough".to_owned() });
    }));
}

fn a_dropped_window_is_named(comm: Communicator, route: &str) {
    let cause = with_window!(comm, route, 8, |window| match comm.rank() {
        0 => {
            window.wait(Until::Peer(2)).unwrap();
            cause(window.wait(Until::Peer(2)))
        }
        1 => idle(&comm),
        _ => {
            window.signal(0, Signal::Count).and(window.flush(0)).unwrap();
            drop(window);
            idle(&comm)
        }
    });
    assert_eq!(cause.to_string(), "rank 2 cannot go on: it has left window #0, which rank 0 still needs");
}

/// That rank lives on, and still has the window.
fn a_wait_names_a_rank_that_has_closed(comm: Communicator, route: &str) {
    with_window!(comm, route, 0, |window| {
        if comm.rank() == 1 {
            window.signal(0, Signal::Count).and(comm.close()).unwrap();
            return std::thread::sleep(Duration::MAX);
        }
        window.wait(Until::Peer(1)).unwrap();
        let cause = cause(window.wait(Until::Peer(1)));
        assert!(cause.ranks() == [1] && !matches!(cause, Cause::Dead { .. }), "{cause}");
    });
}

/// As in Python, where only the main thread hears of Ctrl-C, and another may be stuck on the link.
fn a_call_behind_another_can_be_interrupted(comm: Communicator) {
    static STUCK: AtomicBool = AtomicBool::new(false);
    let options = Options::default().interrupt(|| match std::thread::current().name() {
        Some("main") => STUCK.load(SeqCst),
        _ => {
            STUCK.store(true, SeqCst);
            false
        }
    });
    let window = comm.create_window(vec![std::process::id()], &options).unwrap();
    if comm.rank() == 1 {
        window.wait(Until::Peer(0)).unwrap();
        return raise(libc::SIGSTOP);
    }
    let mut pid = [0u32];
    window.get(&mut pid, 1, 0).and(window.signal(1, Signal::Count)).unwrap();
    let is_stopped = |task: std::io::Result<std::fs::DirEntry>| {
        std::fs::read_to_string(task.unwrap().path().join("stat")).is_ok_and(|stat| stat.contains(") T "))
    };
    while !std::fs::read_dir(format!("/proc/{}/task", pid[0])).unwrap().all(is_stopped) {
        std::thread::sleep(Duration::from_millis(2));
    }
    std::thread::scope(|scope| {
        scope.spawn(|| window.get(&mut pid, 1, 0).unwrap_err());
        while !STUCK.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(2));
        }
        let interrupted = Cause::Aborted { rank: 0, reason: "interrupted".to_owned() };
        assert_eq!(cause(window.signal(1, Signal::Count)), interrupted);
    });
    println!("interrupted it");
}

fn a_flush_names_a_dead_target(comm: Communicator) {
    let window = comm.create_window(vec![0u8; 8], &Options::default()).unwrap();
    if comm.rank() == 2 {
        [0, 1].into_iter().for_each(|peer| window.wait(Until::Peer(peer)).unwrap());
        raise(libc::SIGKILL);
    }
    let mut outcome = window.signal(2, Signal::Count);
    while outcome.is_ok() {
        outcome = window.put(&[1u8], 2, 0).and_then(|()| window.flush(2));
    }
    assert_eq!(cause(outcome), Cause::Dead { ranks: vec![2] });
}

fn a_put_names_a_frozen_target(comm: Communicator) {
    let window =
        comm.create_window(vec![0u8; 1 << 20], &Options::default().timeout(Duration::from_secs(3))).unwrap();
    if comm.rank() == 1 {
        window.wait_within(Until::Peer(0), Duration::MAX).unwrap();
        return raise(libc::SIGSTOP);
    }
    let (data, mut outcome) = (vec![1u8; 1 << 20], window.signal(1, Signal::Count));
    while outcome.is_ok() {
        outcome = window.put(&data, 1, 0);
    }
    assert!(matches!(cause(outcome), Cause::Silent { ranks, .. } if ranks == [1]));
    drop((window, comm));
    println!("named it");
}

fn a_mismatched_creation_is_named(comm: Communicator) {
    let made = || comm.allocate_window(8, &Options::default()).map(drop);
    let cause = cause(if comm.rank() == 1 { comm.barrier() } else { made() });
    assert_eq!(cause.ranks(), [1]);
    assert!(cause.to_string().contains("create-window #0"), "{cause}");
}

fn freeing_different_windows_is_named(comm: Communicator) {
    let [first, second] = [8, 8].map(|bytes| comm.allocate_window(bytes, &Options::default()).unwrap());
    let cause = cause(if comm.rank() == 1 { second.free() } else { first.free() });
    assert_eq!(cause.ranks(), [1]);
    assert!(cause.to_string().contains("rank 1 called free-window #2 (window #1)"), "{cause}");
}

fn a_forked_child_is_refused(comm: Communicator) {
    let window = comm.allocate_window(8, &Options::default()).unwrap();
    // SAFETY: the C library keeps its allocator usable in the child, which never returns; `status` is writable.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            refused(window.put(&[1u8], 0, 0), "fork");
            drop(window);
            libc::_exit(0);
        }
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
    window.free().unwrap();
}
