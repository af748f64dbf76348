//! All-reduces whose ranks are all threads on one GPU, which one kernel makes, and the ways in which they fail.

use std::ptr::NonNull;
use std::sync::Barrier;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use oxcl::cuda::{DeviceBuffer, Stream};
use oxcl::{Call, CallKind, Cause, Communicator, ReduceOp};
use oxcl_cuda::{Device, OwnedStream, Pinned, WordOps};
use oxcl_testkit::Suite;

use crate::{add, has_gpu, native, on_threads};

/// Enough for several CUDA blocks, with a ragged end.
const LEN: usize = 5001;
const SHORT: Duration = Duration::from_secs(2);

/// A rank that has made one good call.
struct Rank {
    comm: Communicator,
    stream: Stream,
    input: DeviceBuffer<f32>,
    output: DeviceBuffer<f32>,
}

impl Rank {
    fn new(comm: Communicator) -> Self {
        let stream = Stream::new(0).unwrap();
        let [input, output] =
            [1.0, 0.0].map(|value| DeviceBuffer::from_slice(&stream, &[value; LEN]).unwrap());
        let mut rank = Self { comm, stream, input, output };
        rank.call(Duration::from_secs(100)).unwrap();
        assert_eq!(rank.output.to_vec().unwrap(), [rank.comm.world_size() as f32; LEN]);
        rank.comm.barrier().unwrap();
        rank
    }

    fn call(&mut self, timeout: Duration) -> oxcl::Result<()> {
        let call = Call::all_reduce_into(&self.input, &mut self.output, ReduceOp::Sum);
        self.comm.run(call.timeout(timeout)).map(drop)
    }

    /// Checks what a call that was queued and has failed leaves behind, and returns its cause.
    fn aftermath(&self) -> Cause {
        let output = self.output.to_vec().unwrap();
        let error = self.comm.check().expect_err("the stream is past the call, so the failure must be known");
        assert!(output.iter().all(|value| value.is_nan()), "{:?} after {error}", &output[..4]);
        assert_eq!(self.input.to_vec().unwrap(), [1.0; LEN]);
        error.cause().unwrap().clone()
    }
}

/// Ranks take turns to wait for their streams, so calls find all of them idle, some of them, and none.
fn busy_and_idle(_: &str) {
    on_threads(3, |comm| {
        let streams = [(); 2].map(|()| Stream::new(0).unwrap());
        let data = DeviceBuffer::from_slice(&streams[0], &vec![1u64; 1 << 17]).unwrap();
        let mut expected = vec![1u64; data.len()];
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..300 {
            let len = [0, 1, 700, LEN, data.len()][random.usize(..5)];
            let (stream, waiters, is_sum) =
                (&streams[random.usize(..9) / 8], random.u8(..12), random.u8(..8) > 0);
            // SAFETY: the buffer and the streams outlive the barrier.
            let mut view = unsafe { oxcl::cuda::view(data.as_ptr(), len, stream.as_raw()) };
            if is_sum {
                comm.all_reduce(&mut view, ReduceOp::Sum).unwrap();
                expected[..len].iter_mut().for_each(|value| *value = value.wrapping_mul(3));
            } else {
                comm.broadcast(&mut view, 1).unwrap();
            }
            if waiters.min(7) >> comm.rank() & 1 == 1 {
                stream.synchronize().unwrap();
            }
        }
        comm.barrier().unwrap();
        assert!(data.to_vec().unwrap() == expected);
        comm.close().unwrap();
    });
}

/// Rank `odd` makes a call of another length or kind.
fn mismatch(odd: usize, kind: CallKind) {
    on_threads(3, |comm| {
        let mut rank = Rank::new(comm);
        let mut other = DeviceBuffer::<f32>::zeroed(&rank.stream, 7).unwrap();
        // The others may find out before this rank makes its call, which is then refused.
        let queued = match kind {
            _ if rank.comm.rank() != odd => rank.call(Duration::from_secs(100)),
            CallKind::AllReduce => rank.comm.all_reduce(&mut other, ReduceOp::Sum),
            _ => rank.comm.broadcast(&mut other, odd),
        };
        let cause = match queued {
            Ok(()) if rank.comm.rank() != odd => rank.aftermath(),
            _ => rank.comm.barrier().unwrap_err().cause().unwrap().clone(),
        };
        let Cause::Mismatch { sides } = cause else { panic!("{cause:?}") };
        let side = sides.iter().find(|side| side.ranks == [odd]).unwrap_or_else(|| panic!("{sides:?}"));
        assert_eq!((side.call.kind, side.call.count), (kind, 7));
    });
}

/// Rank `odd` never makes the call: it stays away, aborts, or ends.
fn absence(odd: usize, how: &str) {
    let over = Barrier::new(3);
    on_threads(3, |comm| {
        let mut rank = Rank::new(comm);
        over.wait();
        if rank.comm.rank() == odd {
            std::thread::sleep(SHORT / 2);
            match how {
                "aborts" => rank.comm.abort("enough"),
                "ends" => drop(rank.comm),
                _ => {}
            }
            over.wait();
            return assert_eq!(rank.output.to_vec().unwrap(), [3.0; LEN]);
        }
        rank.call(if how == "is late" { SHORT } else { Duration::from_secs(100) }).unwrap();
        let cause = rank.aftermath();
        let is_named = match how {
            "aborts" => matches!(cause, Cause::Aborted { .. }),
            "ends" => matches!(cause, Cause::Closed { .. } | Cause::Dead { .. }),
            _ => matches!(cause, Cause::Late { .. }),
        };
        assert!(is_named && cause.ranks() == [odd], "{cause:?}");
        over.wait();
    });
}

/// Both ranks queue the call, but the stream of rank `odd` is held up until the other has failed and left it.
/// Whatever that stream then runs must leave the other's buffer alone.
fn held_up(odd: usize, how: &str) {
    let (device, step) = (Device::open(0).unwrap(), Barrier::new(2));
    // Only a stream of another priority has a queue of its own on the emulated driver.
    let held = OwnedStream::urgent(device).unwrap();
    let page = Box::new(Page([const { AtomicU64::new(0) }; _]));
    let memory = NonNull::slice_from_raw_parts(NonNull::from(&*page).cast(), size_of::<Page>());
    // SAFETY: it is whole pages of atomics, which outlive the pin.
    let pinned = unsafe { Pinned::new(device, memory, ()) }.unwrap();
    on_threads(2, |comm| {
        let mut rank = Rank::new(comm);
        let timeout = if how == "aborts" { Duration::from_secs(100) } else { SHORT };
        if rank.comm.rank() == odd {
            let mut ops = WordOps::default();
            ops.wait(pinned.address(), 1);
            // SAFETY: the page stays pinned.
            unsafe { ops.queue(&device.enter().unwrap(), *held) }.unwrap();
            // SAFETY: the buffer outlives the wait for the stream.
            let mut view = unsafe { oxcl::cuda::view(rank.output.as_ptr(), LEN, held.raw()) };
            rank.comm.run(Call::all_reduce(&mut view, ReduceOp::Sum).timeout(50 * SHORT)).unwrap();
            step.wait();
            step.wait();
            page.0[0].store(1, SeqCst);
            held.synchronize().unwrap();
            rank.aftermath();
            step.wait();
            return;
        }
        rank.call(timeout).unwrap();
        step.wait();
        if how == "aborts" {
            rank.comm.abort("enough");
        }
        match rank.aftermath() {
            Cause::Aborted { rank, .. } if how == "aborts" => assert_eq!(rank, 1 - odd),
            cause => assert_eq!(cause, Cause::Late { ranks: vec![odd], waited: SHORT }),
        }
        rank.output.copy_from_slice(&[7.0; LEN]).unwrap();
        step.wait();
        step.wait();
        assert_eq!(rank.output.to_vec().unwrap(), [7.0; LEN]);
    });
}

#[repr(align(65536))]
struct Page([AtomicU64; 8192]);

pub fn register(suite: &mut Suite) {
    suite.scenario("busy and idle", busy_and_idle);
    for queues in [1, 8] {
        let job = native("busy and idle", 1).env("CUDA_DEVICE_MAX_CONNECTIONS", queues);
        add(suite, format!("threads::busy_and_idle::{queues}_queues"), has_gpu, || drop(job.run()));
    }
    suite.scenario("a thread fails", |argument| {
        let (odd, how) = argument.split_once(' ').unwrap();
        match (odd.parse().unwrap(), how) {
            (odd, "has another count") => mismatch(odd, CallKind::AllReduce),
            (odd, "has another kind") => mismatch(odd, CallKind::Broadcast),
            (odd, "is held up") => held_up(odd, "waits"),
            (odd, "is held up until an abort") => held_up(odd, "aborts"),
            (odd, how) => absence(odd, how),
        }
    });
    let ways = ["has another count", "has another kind", "is late", "aborts", "ends"];
    for how in ways.into_iter().chain(["is held up", "is held up until an abort"]) {
        // Rank 0 queues the kernel, and the others wait for it.
        for odd in [0, 1] {
            let job = native("a thread fails", 1).argument(format!("{odd} {how}"));
            let name = format!("threads::rank_{odd}_{}", how.replace(' ', "_"));
            add(suite, name, has_gpu, || drop(job.deadline(Duration::from_secs(100)).run()));
        }
    }
}
