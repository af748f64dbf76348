//! Handles, futures, persistent calls, and the order in which calls match.

use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use oxcl::{Call, CallKind, Communicator, ReduceOp};
use oxcl_testkit::{Job, Suite};

struct Unpark(std::thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn block_on<F: Future>(future: F) -> F::Output {
    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
    let mut future = std::pin::pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => std::thread::park(),
        }
    }
}

fn a_blocking_call_follows_started_ones(comm: &Communicator) {
    let start = |step: u64| comm.start(Call::all_reduce(vec![step; 50_000], ReduceOp::Sum));
    let started: Vec<_> = (0..20).map(start).collect();
    comm.barrier().unwrap();
    let kinds: Vec<_> =
        comm.recent_calls().iter().map(|record| (record.call.seq, record.call.kind)).collect();
    assert_eq!((kinds[19], kinds[20]), ((19, CallKind::AllReduce), (20, CallKind::Barrier)));
    for (step, pending) in started.into_iter().enumerate().rev() {
        let (sums, outcome) = pending.wait();
        outcome.unwrap();
        assert_eq!(sums, vec![3 * step as u64; 50_000]);
    }
}

fn a_started_call_finishes_while_nobody_waits(comm: &Communicator) {
    // Rank 0 starts only when told, so that the others can see their handles unfinished.
    if comm.rank() == 0 {
        (1..3).for_each(|peer| comm.recv(&mut [0u8; 0], peer, 0).unwrap());
    }
    let pending = comm.start(Call::broadcast([comm.rank() as u8 + 7; 100], 0));
    if comm.rank() != 0 {
        assert!(!pending.is_finished() && pending.outcome(Duration::from_millis(20)).is_none());
        comm.send(&[0u8; 0], 0, 0).unwrap();
    }
    while !pending.is_finished() {
        std::thread::sleep(Duration::from_millis(1));
    }
    assert_eq!(pending.wait().0, [7; 100]);
}

fn handles_can_be_awaited(comm: &Communicator) {
    let (sums, outcome) = block_on(async {
        comm.start(Call::barrier()).await.1.unwrap();
        comm.start(Call::all_reduce(vec![1.5f32; 300_000], ReduceOp::Sum)).await
    });
    outcome.unwrap();
    assert_eq!(sums, vec![4.5; 300_000]);
}

fn buffers_outlive_a_leaked_or_dropped_handle(comm: &Communicator) {
    let input = Arc::new(vec![1u32; 1 << 20]);
    let start = || comm.start(Call::all_reduce_into(input.clone(), vec![0u32; 1 << 20], ReduceOp::Sum));
    std::mem::forget(start());
    drop(start());
    // If either output had been freed early, this would probably take its place.
    let fresh = vec![9u32; 1 << 20];
    assert_eq!(start().wait().0.1, vec![3; 1 << 20]);
    assert!(fresh.iter().all(|&value| value == 9));
    let begun = Instant::now();
    while Arc::strong_count(&input) != 2 {
        assert!(begun.elapsed() < Duration::from_secs(60), "the dropped handle's buffers were never freed");
        std::thread::yield_now();
    }
}

fn a_persistent_call_runs_on_new_data(comm: &Communicator) {
    let mut gather = comm.plan(Call::all_gather(vec![0u32; 2], vec![0u32; 6])).unwrap();
    for step in 0..50 {
        gather.buffers().unwrap().0 = vec![step, comm.rank() as u32];
        gather.start().unwrap();
        assert_eq!(gather.buffers().unwrap().1, [step, 0, step, 1, step, 2]);
    }
    *gather.buffers().unwrap() = (vec![0; 1], vec![0; 3]);
    assert!(gather.start().unwrap_err().to_string().contains("planned as all-gather #0 (2 x u32)"));
}

fn threads_share_a_communicator(comm: &Communicator) {
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..100 {
                    // Which thread meets which differs from rank to rank, so all make the same call.
                    let mut value = [1];
                    comm.all_reduce(&mut value, ReduceOp::Sum).unwrap();
                    assert_eq!(
                        (value, comm.start(Call::all_reduce([1], ReduceOp::Sum)).wait().0),
                        ([3], [3])
                    );
                }
            });
        }
    });
}

fn no_rank_leaves_a_barrier_before_the_last_enters(comm: &Communicator) {
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_micros() as i64;
    for late in 0..comm.world_size() {
        std::thread::sleep(Duration::from_millis(if comm.rank() == late { 30 } else { 0 }));
        let entered = now();
        comm.barrier().unwrap();
        let mut times = [entered, -now()];
        comm.all_reduce(&mut times, ReduceOp::Max).unwrap();
        assert!(times[0] <= -times[1]);
    }
}

/// Makes blocking calls from whichever thread of the library wakes it.
struct Caller(Arc<Communicator>, std::sync::mpsc::Sender<[u8; 1]>);

impl Wake for Caller {
    fn wake(self: Arc<Self>) {
        let (comm, mut value) = (&self.0, [1]);
        comm.all_reduce(&mut value, ReduceOp::Sum).unwrap();
        comm.send(&value, 1 - comm.rank(), 9).unwrap();
        comm.recv(&mut value, 1 - comm.rank(), 9).unwrap();
        self.1.send(value).unwrap();
    }
}

fn wakers_make_calls(world: &Communicator) {
    let comm = Arc::new(world.subgroup(&[0, 1]).unwrap());
    let (sender, values) = std::sync::mpsc::channel();
    let caller = Arc::new(Caller(comm.clone(), sender));
    if comm.rank() == 1 {
        // Rank 0's calls cannot finish before its waker is in place.
        world.barrier().unwrap();
        (0..2).for_each(|_| comm.barrier().unwrap());
        caller.clone().wake();
        world.barrier().unwrap();
        comm.send(&[0u8], 0, 0).unwrap();
        return caller.wake();
    }
    let waker = Waker::from(caller);
    let wake_after = |pending: &mut (dyn Future<Output = _> + Unpin)| {
        assert!(std::pin::Pin::new(pending).poll(&mut Context::from_waker(&waker)).is_pending());
        world.barrier().unwrap();
        assert_eq!(values.recv_timeout(Duration::from_secs(60)), Ok([2]));
    };
    let (first, _behind) = (comm.start(Call::barrier()), comm.start(Call::barrier()));
    wake_after(&mut Box::pin(async { first.await.1 }));
    let receive = comm.start(Call::recv([0u8], 1, 0));
    wake_after(&mut Box::pin(async { receive.await.1 }));
}

fn a_drop_after_a_finished_send_aborts_nobody(world: &Communicator) {
    for _ in 0..30 {
        let comm = world.subgroup(&[0, 1]).unwrap();
        if comm.rank() == 0 {
            comm.start(Call::send([1u8], 1, 0)).wait().1.unwrap();
        } else {
            comm.recv(&mut [0u8], 0, 0).unwrap();
            comm.close().unwrap();
        }
    }
}

fn an_interrupt_that_panics_aborts(world: &Communicator) {
    let comm = world.subgroup(&[world.rank()]).unwrap();
    let error = comm.run(Call::recv([0u8], 0, 0).interrupt(|| panic!("on purpose"))).unwrap_err();
    assert!(error.to_string().contains("aborted: interrupted"), "{error}");
}

pub fn register(suite: &mut Suite) {
    crate::ranks!(suite;
        3 => a_blocking_call_follows_started_ones,
        3 => a_started_call_finishes_while_nobody_waits,
        3 => handles_can_be_awaited,
        3 => buffers_outlive_a_leaked_or_dropped_handle,
        3 => a_persistent_call_runs_on_new_data,
        3 => threads_share_a_communicator,
        2 => wakers_make_calls,
        2 => a_drop_after_a_finished_send_aborts_nobody,
        1 => an_interrupt_that_panics_aborts,
        5 => no_rank_leaves_a_barrier_before_the_last_enters,
    );
    suite.scenario("wrap", |first| {
        let first: u64 = first.parse().unwrap();
        let comm = oxcl::internal::first_seq(Communicator::builder(), first).build().unwrap();
        for step in 0..1000 {
            assert_eq!(comm.start(Call::all_reduce([step], ReduceOp::Sum)).wait().0, [3 * step]);
        }
        assert_eq!(comm.recent_calls().last().unwrap().call.seq, first + 999);
        comm.close().unwrap();
    });
    suite.test("call_numbers_pass_2_to_the_31_and_32", || {
        for first in [(1u64 << 31) - 100, (1 << 32) - 100] {
            Job::new("wrap", 3).argument(first).run();
        }
    });
}
