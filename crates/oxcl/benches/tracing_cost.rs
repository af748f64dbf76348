//! What always-on tracing adds to a host call.
//!
//! It times all that a call does for tracing, in a loop with nothing else to hide it behind: two readings of the
//! clock, the record and its hash, the statistics, the test for slowness, and the counters of each peer. A whole
//! call among one rank, which has all of that but the peers, is an upper bound from the public API.

use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use oxcl::{CallKind, Communicator, DataType, ReduceOp, Signature};
use oxcl_core::settings::Config;
use oxcl_trace::{Enqueued, Recorder, SlowReporter, Ticks, Traffic};

const CALLS: u64 = if cfg!(debug_assertions) { 2_000 } else { 1_000_000 };
/// Different calls in the loop, as a training step has.
const SHAPES: u64 = 32;

/// The median of several runs, in nanoseconds a call.
fn time(mut call: impl FnMut(u64)) -> f64 {
    let mut runs = [(); 9].map(|()| {
        let start = Instant::now();
        (0..CALLS).for_each(&mut call);
        start.elapsed().as_secs_f64() * 1e9 / CALLS as f64
    });
    runs.sort_by(f64::total_cmp);
    runs[runs.len() / 2]
}

fn tracing(ranks: usize) -> f64 {
    let recorder = Recorder::new(ranks, Arc::new(SlowReporter::new(&Config::default(), "", 0, ranks)));
    let (traffic, fields) =
        (Traffic::new(ranks), Signature::new(CallKind::AllReduce, DataType::F32, 0).to_words()[2]);
    time(|seq| {
        let (now, words) = (Enqueued::now(), black_box([seq, 1 + seq % SHAPES, fields]));
        recorder.begin(words, now, now.at);
        for peer in 1..black_box(ranks) {
            traffic.sent(peer, 1, words[1]);
            traffic.received(peer, 1, words[1]);
        }
        recorder.finish(words, now.at);
    })
}

fn main() -> oxcl::Result<()> {
    println!("{:6.1} ns  two readings of the clock", time(|_| _ = black_box([Ticks::now(), Ticks::now()])));
    for ranks in [2, 4, 8] {
        println!(
            "{:6.1} ns  all tracing, with a message to and from each of {} peers",
            tracing(ranks),
            ranks - 1
        );
    }
    let (comm, mut data) = (Communicator::builder().rank(0, 1).build()?, [1.0f32; 2]);
    let whole = time(|_| comm.all_reduce(&mut data, ReduceOp::Sum).unwrap());
    println!("{whole:6.1} ns  a whole all-reduce of 8 bytes on one rank, traced");
    Ok(())
}
