//! Failures under Gloo, which by itself aborts, hangs, gives wrong data, or names nobody.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use oxcl::ReduceOp::{Max, Sum};
use oxcl::{Backend, Call, Cause, Communicator, Parts, Result, bf16, f16};
use oxcl_testkit::{Running, Signal, Suite};

use crate::{add, gloo, has_gloo, os, sum};

/// So long that a rank spends nearly all its time inside Gloo, in the middle of a message.
const LONG: usize = 48 << 20;

/// A call that differs on the odd rank.
type Mistake = fn(&Communicator, bool) -> Result<()>;

const MISTAKES: [(&str, Mistake); 8] = [
    ("count", |comm, odd| comm.all_reduce(&mut vec![1f32; if odd { 8 } else { 4 }][..], Sum)),
    ("empty", |comm, odd| comm.broadcast(&mut vec![1f32; if odd { 0 } else { 4 }][..], 0)),
    ("type", |comm, odd| match odd {
        true => comm.all_reduce(&mut [bf16::ONE; 6][..], Sum),
        false => comm.all_reduce(&mut [f16::ONE; 6][..], Sum),
    }),
    ("op", |comm, odd| comm.all_reduce(&mut [1f32; 6][..], if odd { Max } else { Sum })),
    ("root", |comm, odd| comm.broadcast(&mut [1f32; 4][..], usize::from(odd))),
    ("kind", |comm, odd| if odd { comm.barrier() } else { comm.all_reduce(&mut [1f32; 4][..], Sum) }),
    ("backend", |comm, odd| {
        comm.run(Call::barrier().backend(if odd { Backend::Native } else { Backend::Gloo })).map(drop)
    }),
    ("pair", |comm, odd| {
        let parts = |first| Parts::at([(0, first), (4, 4), (8, 4)]);
        comm.run(Call::all_to_all_v(
            vec![1f32; 12],
            parts(4),
            vec![0f32; 12],
            parts(if odd { 3 } else { 4 }),
        ))?;
        // A rank in no faulty pair may have finished.
        comm.barrier()
    }),
];

fn cause(outcome: Result<()>) -> Cause {
    let error = outcome.expect_err("the failure went unnoticed");
    error.cause().unwrap_or_else(|| panic!("not a failure between ranks: {error}")).clone()
}

fn mismatches_are_named(world: Communicator) {
    for (index, (name, mistake)) in MISTAKES.into_iter().enumerate() {
        let comm = world.subgroup(&[0, 1, 2]).unwrap();
        // In the first, Gloo has yet to connect.
        (0..index.min(2)).for_each(|_| sum(&comm, 4).unwrap());
        world.barrier().unwrap();
        let Cause::Mismatch { sides } = cause(mistake(&comm, comm.rank() == 2)) else { panic!("{name}") };
        assert!(sides.iter().any(|side| side.ranks == [2]), "{name}: {sides:?}");
        if name == "pair" {
            assert_eq!(sides.iter().map(|side| side.call.count).sum::<u64>(), 3 + 4, "{sides:?}");
        }
        world.barrier().unwrap();
    }
}

fn a_rank_that_has_left_is_named(comm: Communicator) {
    (0..2).for_each(|_| sum(&comm, 4).unwrap());
    if comm.rank() != 1 {
        assert_eq!(cause(sum(&comm, 4)), Cause::Closed { rank: 1 });
    }
}

/// Has the last rank stall in its next call once it has sent its signature, so that the others wait inside Gloo.
/// It gets what to give to that call as its interrupt. They return when it has stalled.
fn stall_the_last(comm: &Communicator) -> Option<fn() -> bool> {
    static SIDE: Mutex<Option<Communicator>> = Mutex::new(None);
    fn meet(side: &Communicator) {
        _ = side.run(Call::barrier().backend(Backend::Native));
    }
    let side = comm.subgroup(&(0..comm.world_size()).collect::<Vec<_>>()).unwrap();
    (0..2).for_each(|_| sum(comm, 4).unwrap());
    if comm.rank() + 1 < comm.world_size() {
        meet(&side);
        return None;
    }
    *SIDE.lock().unwrap() = Some(side);
    Some(|| {
        if let Some(side) = SIDE.lock().unwrap().take() {
            meet(&side);
            std::thread::sleep(Duration::from_secs(3));
        }
        false
    })
}

/// Rank 1 ends with no goodbye once it has done its part, while the root still waits for rank 2.
fn a_rank_that_is_done_may_end(comm: Communicator) {
    let (own, mut all) = ([comm.rank() as u32], [9u32; 3]);
    let interrupt = stall_the_last(&comm).unwrap_or(|| false);
    comm.run(Call::gather(&own[..], &mut all[..], 0).interrupt(interrupt)).unwrap();
    match comm.rank() {
        0 => assert_eq!(all, [0, 1, 2]),
        1 => os::exit_abruptly(),
        _ => {}
    }
}

fn blocks_sigpipe(thread: &str) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{thread}/status")).unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap_or("0");
    u64::from_str_radix(mask.trim(), 16).unwrap() & (1 << (libc::SIGPIPE - 1)) != 0
}

/// Gloo's writes raise SIGPIPE only if a peer ends at just the wrong moment, so a wait inside Gloo raises it here.
#[allow(unsafe_code)]
fn sigpipe_is_held_back(comm: Communicator) {
    // SAFETY: it installs no handler. This is how a C program starts.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    // SAFETY: it takes no pointer.
    let raise = || blocks_sigpipe("thread-self") && unsafe { libc::raise(libc::SIGPIPE) } == 0;
    let interrupt = stall_the_last(&comm).unwrap_or(raise);
    // Gloo's thread has the name of the one that started it.
    let threads = os::numbers_in("/proc/self/task").into_iter().map(|task| format!("self/task/{task}"));
    let name = |thread: &str| std::fs::read_to_string(format!("/proc/{thread}/comm")).unwrap_or_default();
    assert!(
        threads.filter(|thread| name(thread) == "oxcl-gloo-init\n").any(|thread| blocks_sigpipe(&thread))
    );
    let outcome = comm.run(Call::barrier().interrupt(interrupt)).and_then(|_| comm.barrier());
    assert!(matches!(cause(outcome), Cause::Aborted { rank: 0, .. }));
    assert!(!blocks_sigpipe("thread-self"));
}

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Rank 0 sends long messages until something fails, by `broadcast` or by `send`. Prints the cause.
fn stream(argument: &str) {
    let comm = Communicator::from_env().unwrap();
    sum(&comm, 1).unwrap();
    comm.barrier().unwrap();
    let (mut data, last) = (vec![1u8; LONG], comm.world_size() - 1);
    let mut step = || match (argument, comm.rank()) {
        ("send", 0) => comm.send(&data[..], last, 0),
        ("send", _) => comm.recv(&mut data[..], 0, 0),
        ("timeout", 1) => {
            comm.run(Call::broadcast(&mut data[..], 0).timeout(Duration::from_secs(3))).map(drop)
        }
        _ => comm.run(Call::broadcast(&mut data[..], 0).interrupt(|| INTERRUPTED.load(Relaxed))).map(drop),
    };
    step().unwrap();
    println!("streaming");
    let failure = std::thread::scope(|scope| {
        if matches!(argument, "abort" | "interrupt") && comm.rank() == 1 {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_secs(1));
                if argument == "abort" { comm.abort("enough") } else { INTERRUPTED.store(true, Relaxed) }
            });
        }
        cause(std::iter::repeat_with(&mut step).find(Result::is_err).unwrap())
    });
    assert_eq!(cause(comm.barrier()), failure);
    println!("{failure:?}");
}

/// Signals rank 0 in mid-stream. All others must then print `expected`, and end well.
fn strike(mut running: Running, ranks: usize, signal: Signal, expected: &str) {
    (0..ranks).for_each(|rank| running.expect(rank, "streaming"));
    std::thread::sleep(Duration::from_millis(20));
    running.signal(0, signal);
    for rank in 1..ranks {
        running.expect(rank, expected);
        running.until("a survivor to end", |running| running.status(rank).is_some());
        assert!(running.status(rank).unwrap().success(), "{}", running.report());
    }
}

/// The store goes with rank 0, so the survivors have none to meet in.
fn survivors_go_on(_: &str) {
    let comm = Communicator::from_env().unwrap();
    sum(&comm, 9).unwrap();
    println!("connected");
    if comm.rank() == 0 {
        os::hang();
    }
    assert_eq!(cause(comm.barrier()), Cause::Dead { ranks: vec![0] });
    let survivors = comm.shrink().unwrap();
    sum(&survivors, 9).unwrap();
    survivors.close().unwrap();
    println!("went on");
}

pub fn register(suite: &mut Suite) {
    add(suite, "faults::mismatches_are_named", 3, mismatches_are_named);
    add(suite, "faults::a_rank_that_has_left_is_named", 3, a_rank_that_has_left_is_named);
    add(suite, "faults::a_rank_that_is_done_may_end", 3, a_rank_that_is_done_may_end);
    add(suite, "faults::sigpipe_is_held_back", 2, sigpipe_is_held_back);
    suite.scenario("stream", stream);
    let (dead, silent) = ("Dead { ranks: [0] }", "Silent { ranks: [0]");
    let strikes = [
        ("a_dead_rank_is_named", "broadcast", 4, Signal::KILL, 120, dead),
        ("a_dead_sender_is_named", "send", 2, Signal::KILL, 120, dead),
        ("a_frozen_rank_is_named", "broadcast", 3, Signal::STOP, 3, silent),
        ("a_frozen_sender_is_named", "send", 2, Signal::STOP, 3, silent),
        ("a_wait_ends_at_its_timeout", "timeout", 2, Signal::STOP, 120, silent),
        ("a_wait_ends_on_abort", "abort", 2, Signal::STOP, 120, "reason: \"enough\""),
        ("a_wait_ends_on_an_interrupt", "interrupt", 2, Signal::STOP, 120, "reason: \"interrupted\""),
    ];
    for (name, argument, ranks, signal, silence, expected) in strikes {
        let job = gloo("stream", ranks).argument(argument).env("OXCL_PEER_TIMEOUT", silence);
        suite.test_if(format!("faults::{name}"), has_gloo, move || {
            strike(job.spawn(), ranks, signal, expected)
        });
    }
    suite.scenario("survive", survivors_go_on);
    suite.test_if("faults::survivors_go_on_without_the_store", has_gloo, || {
        let mut running = gloo("survive", 3).spawn();
        (0..3).for_each(|rank| running.expect(rank, "connected"));
        running.stop_store();
        running.signal(0, Signal::KILL);
        (1..3).for_each(|rank| running.expect(rank, "went on"));
    });
}
