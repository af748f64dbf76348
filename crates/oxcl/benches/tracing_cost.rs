//! What always-on tracing adds to a host call.
//!
//! It times all that a call does for tracing, in a loop with nothing else to hide it behind: two readings of the
//! clock, the record and its hash, the statistics, the tests for slowness and for a profiler, and the counters of
//! each peer. A whole call among one rank, which has all of that but the peers, is an upper bound from the public API.

use std::hint::black_box;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use oxcl::{CallKind, Communicator, DataType, ReduceOp, Signature};
use oxcl_core::settings::Config;
use oxcl_core::{lock, mix};
use oxcl_trace::profile::Session;
use oxcl_trace::{Enqueued, Recorder, SlowReporter, Ticks, Traffic};

/// Several turns of the ring, and still so brief that few runs are interrupted.
const CALLS: u64 = 4096;
const RUNS: usize = if cfg!(debug_assertions) { 3 } else { 1001 };

/// The median of the runs, in nanoseconds a call.
fn time(mut call: impl FnMut(u64)) -> f64 {
    let mut runs = [(); RUNS].map(|()| {
        let start = Instant::now();
        (0..CALLS).for_each(&mut call);
        start.elapsed().as_secs_f64() * 1e9 / CALLS as f64
    });
    runs.sort_by(f64::total_cmp);
    runs[runs.len() / 2]
}

fn recorder(ranks: usize) -> Arc<Recorder> {
    black_box(Arc::new(Recorder::new(ranks, Arc::new(SlowReporter::new(&Config::default(), "", 0, ranks)))))
}

/// Collectives of `sizes` different sizes in turn, a power of two. They are scattered, as a model's are.
fn collectives(ranks: usize, sizes: u64) -> f64 {
    let (recorder, traffic, profiler) =
        (recorder(ranks), Traffic::new(ranks), OnceLock::<Arc<Session>>::new());
    let fields = Signature::new(CallKind::AllReduce, DataType::F32, 0).to_words()[2];
    let counts: Vec<_> = (1..=sizes).map(|size| mix(mix(0, size), 0) >> 44).collect();
    time(|seq| {
        let (now, words) = (Enqueued::now(), black_box([seq, counts[(seq & (sizes - 1)) as usize], fields]));
        recorder.begin(words, now, now.at);
        // Once for the call, and once for its transfers.
        assert!((0..2).all(|_| black_box(&profiler).get().is_none()));
        for peer in 1..black_box(ranks) {
            traffic.sent(peer, 1, words[1]);
            traffic.received(peer, 1, words[1]);
        }
        recorder.finish(words, now.at);
    })
}

/// Any thread may end a send, so it takes a lock.
fn sends() -> f64 {
    let (recorder, traffic, recording) = (recorder(2), Traffic::new(2), Mutex::new(()));
    time(|seq| {
        let (now, mut call) = (Enqueued::now(), black_box(Signature::new(CallKind::Send, DataType::F32, 2)));
        call.seq = seq;
        traffic.sent(1, 1, 8);
        let (_alone, words) = (lock(black_box(&recording)), call.to_words());
        recorder.begin(words, now, now.at);
        recorder.finish(words, now.at);
    })
}

fn main() -> oxcl::Result<()> {
    println!("{:6.1} ns  two readings of the clock", time(|_| _ = black_box([Ticks::now(), Ticks::now()])));
    for (ranks, sizes) in [(2, 1), (2, 32), (2, 128), (2, 4096), (4, 32), (8, 32)] {
        let took = collectives(ranks, sizes);
        println!(
            "{took:6.1} ns  all tracing of a collective among {ranks} ranks, with {sizes} sizes in turn"
        );
    }
    println!("{:6.1} ns  all tracing of a send", sends());
    let (comm, mut data) = (Communicator::builder().rank(0, 1).build()?, [1.0f32; 2]);
    let whole = time(|_| comm.all_reduce(&mut data, ReduceOp::Sum).unwrap());
    println!("{whole:6.1} ns  a whole all-reduce of 8 bytes on one rank, traced");
    Ok(())
}
