//! Failures between ranks while their calls are queued on the GPU.

use std::time::{Duration, Instant};

use oxcl::cuda::{DeviceBuffer, Stream};
use oxcl::{Backend, Call, Cause, Communicator, Error, ReduceOp};
use oxcl_testkit::{Job, Signal, Suite};

use crate::{add, has_gpu, has_nccl, native, nccl};

const LEN: usize = 4096;
/// Starts a line that is shown, for the manual's figures. Nothing is asserted about it.
const TIMING: &str = "a mismatch was named after";
const SHORT: Duration = Duration::from_secs(2);

/// A rank that has made one good call.
struct Rank {
    comm: Communicator,
    stream: Stream,
    input: DeviceBuffer<f32>,
    output: DeviceBuffer<f32>,
    on_nccl: bool,
}

impl Rank {
    fn new() -> Self {
        let comm = Communicator::from_env().unwrap();
        let stream = Stream::for_rank(&comm).unwrap();
        let [input, mut output] =
            [1.0, 0.0].map(|value| DeviceBuffer::from_slice(&stream, &[value; LEN]).unwrap());
        comm.all_reduce_into(&input, &mut output, ReduceOp::Sum).unwrap();
        assert_eq!(output.to_vec().unwrap(), [comm.world_size() as f32; LEN]);
        let on_nccl = comm.recent_calls()[0].call.backend == Backend::Nccl;
        comm.barrier().unwrap();
        Self { comm, stream, input, output, on_nccl }
    }

    /// Checks what the failed call has left behind, and returns its cause.
    fn aftermath(mut self) -> Cause {
        let output = self.output.to_vec().unwrap();
        let error = self.comm.check().expect_err("the stream is past the call, so the failure must be known");
        println!("{error}");
        assert!(self.on_nccl || output.iter().all(|value| value.is_nan()), "{:?}", &output[..4]);
        assert_eq!(self.input.to_vec().unwrap()[..LEN], [1.0; LEN]);
        let next = self.comm.all_reduce(&mut self.output, ReduceOp::Sum).unwrap_err();
        let closed = self.comm.close().unwrap_err();
        assert_eq!([next.cause(), closed.cause()], [error.cause(); 2]);
        // The GPU is still good for other work.
        assert_eq!(DeviceBuffer::from_slice(&self.stream, &[7u8]).unwrap().to_vec().unwrap(), [7]);
        error.cause().unwrap().clone()
    }
}

/// Stays alive, and makes no call, until the test ends it.
fn stall() -> ! {
    println!("stalled");
    loop {
        std::thread::park();
    }
}

fn mismatch(_: &str) {
    let mut rank = Rank::new();
    if rank.comm.rank() == 1 {
        rank.input = DeviceBuffer::from_slice(&rank.stream, &[1.0; LEN + 16]).unwrap();
        rank.output = DeviceBuffer::zeroed(&rank.stream, LEN + 16).unwrap();
    }
    let called = Instant::now();
    // The other rank may have found out already.
    if rank.comm.all_reduce_into(&rank.input, &mut rank.output, ReduceOp::Sum).is_err() {
        rank.output = DeviceBuffer::from_slice(&rank.stream, &[f32::NAN]).unwrap();
    }
    // NCCL may finish the call first. The error then follows.
    while rank.on_nccl && rank.comm.check().is_ok() {
        std::thread::sleep(Duration::from_millis(10));
    }
    _ = rank.stream.synchronize().and_then(|()| rank.comm.check());
    println!("{TIMING} {} ms, on NCCL: {}", called.elapsed().as_millis(), rank.on_nccl);
    let Cause::Mismatch { sides } = rank.aftermath() else { panic!("not a mismatch") };
    let mut sides: Vec<_> = sides.iter().map(|side| (side.ranks.clone(), side.call.count as usize)).collect();
    sides.sort();
    assert_eq!(sides, [(vec![0], LEN), (vec![1], LEN + 16)]);
}

fn death(_: &str) {
    let mut rank = Rank::new();
    if rank.comm.rank() == 1 {
        stall();
    }
    rank.comm.all_reduce_into(&rank.input, &mut rank.output, ReduceOp::Sum).unwrap();
    println!("queued");
    assert_eq!(rank.aftermath(), Cause::Dead { ranks: vec![1] });
}

/// Rank 1 is frozen. The others name it, shrink, and go on with the same GPU.
fn silence(_: &str) {
    let Rank { comm, input, mut output, .. } = Rank::new();
    if comm.rank() == 1 {
        stall();
    }
    comm.all_reduce_into(&input, &mut output, ReduceOp::Sum).unwrap();
    println!("queued");
    output.to_vec().unwrap();
    let error = comm.check().unwrap_err();
    assert!(matches!(error.cause(), Some(Cause::Silent { ranks, .. }) if ranks == &[1]), "{error}");
    let survivors = comm.shrink().unwrap();
    survivors.all_reduce_into(&input, &mut output, ReduceOp::Sum).unwrap();
    assert_eq!(output.to_vec().unwrap(), [2.0; LEN]);
    survivors.close().unwrap();
}

/// The handle of the stuck call gets the error, and the rank that is late is named.
fn lateness(_: &str) {
    let Rank { comm, stream, input, output, on_nccl } = Rank::new();
    if comm.rank() == 1 {
        stall();
    }
    let pending = comm.start(Call::all_reduce_into(input, output, ReduceOp::Sum).timeout(SHORT));
    let ((input, output), outcome) = pending.wait();
    let Err(Error::Fault(fault)) = outcome else { panic!("{outcome:?}") };
    assert_eq!(fault.call.map(|call| call.seq), Some(2));
    let cause = Rank { comm, stream, input, output, on_nccl }.aftermath();
    assert_eq!(cause, Cause::Late { ranks: vec![1], waited: SHORT });
}

/// So many calls queue up behind a stuck one that the driver makes the thread wait.
fn flood(_: &str) {
    let Rank { comm, stream, input, mut output, on_nccl } = Rank::new();
    if comm.rank() == 1 {
        stall();
    }
    for _ in 0..20_000 {
        _ = comm.run(Call::all_reduce_into(&input, &mut output, ReduceOp::Sum).timeout(SHORT));
    }
    assert_eq!(Rank { comm, stream, input, output, on_nccl }.aftermath().ranks(), [1]);
}

fn abort(_: &str) {
    let mut rank = Rank::new();
    if rank.comm.rank() == 1 {
        stall();
    }
    rank.comm.all_reduce_into(&rank.input, &mut rank.output, ReduceOp::Sum).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(100));
            rank.comm.abort("enough");
        });
        rank.stream.synchronize().unwrap();
    });
    assert_eq!(rank.aftermath(), Cause::Aborted { rank: 0, reason: "enough".to_owned() });
}

/// Rank 0 leaves with a call queued. That frees its stream, and rank 1 hears why.
fn dropped(_: &str) {
    let mut rank = Rank::new();
    if rank.comm.rank() == 1 {
        rank.comm.run(Call::send(&[0u8], 0, 0).backend(Backend::Native)).unwrap();
        while rank.comm.check().is_ok() {
            std::thread::sleep(Duration::from_millis(10));
        }
        return assert_is_the_drop(rank.comm.close().unwrap_err().cause().unwrap());
    }
    rank.comm.run(Call::recv(&mut [0u8], 1, 0).backend(Backend::Native)).unwrap();
    rank.comm.all_reduce_into(&rank.input, &mut rank.output, ReduceOp::Sum).unwrap();
    drop((rank.comm, rank.input));
    assert!(rank.output.to_vec().unwrap().iter().all(|value| rank.on_nccl || value.is_nan()));
}

fn assert_is_the_drop(cause: &Cause) {
    assert!(matches!(cause, Cause::Aborted { rank: 0, reason } if reason.contains("dropped")), "{cause:?}");
}

/// Both ranks have queued the call, and rank 0 ends before its stream has got there.
fn deserted(how: &str) {
    let mut rank = Rank::new();
    let other = rank.comm.subgroup(&[0, 1]).unwrap();
    let mut byte = DeviceBuffer::<u8>::zeroed(&rank.stream, 1).unwrap();
    other.all_reduce(&mut byte, ReduceOp::Sum).and_then(|()| other.barrier()).unwrap();
    if rank.comm.rank() == 1 {
        rank.comm.all_reduce_into(&rank.input, &mut rank.output, ReduceOp::Sum).unwrap();
        other.send(&[0u8], 0, 0).unwrap();
        let cause = rank.aftermath();
        return if how == "exits" {
            assert_eq!(cause, Cause::Dead { ranks: vec![0] })
        } else {
            assert_is_the_drop(&cause)
        };
    }
    // Rank 1 never joins this call, so it holds up the stream.
    other.all_reduce(&mut byte, ReduceOp::Sum).unwrap();
    rank.comm.all_reduce_into(&rank.input, &mut rank.output, ReduceOp::Sum).unwrap();
    other.recv(&mut [0u8], 1, 0).unwrap();
    if how == "exits" {
        std::process::exit(0);
    }
    drop(rank.comm);
}

/// Rank 0 leaves as soon as its stream has finished, which is no failure.
fn finished(how: &str) {
    let mut rank = Rank::new();
    let mut first = [std::process::id()];
    rank.comm.broadcast(&mut first, 0).unwrap();
    rank.comm.all_reduce_into(&rank.input, &mut rank.output, ReduceOp::Sum).unwrap();
    rank.stream.synchronize().unwrap();
    match (rank.comm.rank(), how) {
        (0, "exits") => std::process::exit(0),
        (0, _) => return drop(rank.comm),
        _ => {}
    }
    while std::fs::exists(format!("/proc/{}", first[0])).unwrap() {
        std::thread::sleep(Duration::from_millis(10));
    }
    // A death would fail `check` after a second.
    std::thread::sleep(SHORT);
    assert_eq!(rank.output.to_vec().unwrap(), [2.0; LEN]);
    rank.comm.check().and_then(|()| rank.comm.close()).unwrap();
}

/// Runs until all ranks but rank 1 have succeeded. That one gets `signal` once the others wait for it.
fn all_but_rank_1(job: Job, ranks: usize, signal: Option<Signal>) {
    let mut running = job.deadline(Duration::from_secs(100)).spawn();
    let others = || (0..ranks).filter(|&rank| rank != 1);
    if let Some(signal) = signal {
        running.expect(1, "stalled");
        others().for_each(|rank| running.expect(rank, "queued"));
        running.signal(1, signal);
    }
    running.until("the others to end", |running| others().all(|rank| running.status(rank).is_some()));
    assert!(others().all(|rank| running.status(rank).unwrap().success()), "{}", running.report());
}

pub fn register(suite: &mut Suite) {
    let scenarios = [
        ("mismatch", mismatch as fn(&str), 2),
        ("death", death, 3),
        ("silence", silence, 3),
        ("lateness", lateness, 3),
        ("flood", flood, 2),
        ("abort", abort, 2),
        ("dropped", dropped, 2),
    ];
    for (name, scenario, ranks) in scenarios {
        suite.scenario(name, scenario);
        for path in ["kernels", "host", "nccl"] {
            let (job, needs): (_, fn() -> _) = match path {
                "nccl" => (nccl(name, ranks), has_nccl),
                _ => (native(name, ranks).env("OXCL_DEVICE_PATH", path), has_gpu),
            };
            add(suite, format!("faults::{name}::{path}"), needs, move || match name {
                "mismatch" | "dropped" => {
                    let outputs = job.deadline(Duration::from_secs(100)).run().concat();
                    outputs
                        .lines()
                        .filter(|line| line.starts_with(TIMING))
                        .for_each(|line| println!("{line}"));
                }
                "death" => all_but_rank_1(job, ranks, Some(Signal::KILL)),
                "silence" => all_but_rank_1(job.env("OXCL_PEER_TIMEOUT", 5), ranks, Some(Signal::STOP)),
                _ => all_but_rank_1(job, ranks, None),
            });
        }
    }
    for (name, scenario) in [("deserted", deserted as fn(&str)), ("finished", finished)] {
        suite.scenario(name, scenario);
        for (how, path) in ["drops", "exits"].into_iter().flat_map(|how| [(how, "kernels"), (how, "host")]) {
            let job = native(name, 2).argument(how).env("OXCL_DEVICE_PATH", path);
            add(suite, format!("faults::{name}::{how}::{path}"), has_gpu, || drop(job.run()));
        }
    }
    for how in ["drops", "exits"] {
        let job = nccl("finished", 2).argument(how);
        add(suite, format!("faults::finished::{how}::nccl"), has_nccl, || drop(job.run()));
    }
}
