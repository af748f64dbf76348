//! Measures what oxcl adds to an all-reduce over calling the same NCCL directly.
//!
//! `cargo bench -p oxcl --bench nccl_overhead [-- RANKS...]` exits non-zero if that is more than 2 µs and more than
//! 2%. The two take turns in one process, on the same stream and buffers. What is added is the median of the
//! differences between neighbouring turns. `raw` buffers are bare addresses, as from C or Python, which oxcl has to
//! ask the driver about.

#![allow(unsafe_code)]

use std::process::ExitCode;
use std::ptr::null_mut;
use std::time::Instant;

use oxcl::cuda::{DeviceBuffer, Stream, view};
use oxcl::{Backend, Call, Communicator, ReduceOp};
use oxcl_cuda::Device;
use oxcl_nccl_sys::{Comm, DataType, Nccl, RedOp, Status};
use oxcl_testkit::{Job, Suite};

/// Sizes, and whether the buffers are raw.
const CASES: [(usize, bool); 4] = [(8, false), (64 << 10, false), (4 << 20, false), (8, true)];
/// Calls that are queued before one wait. They fit in the stream's queue.
const BURST: usize = 20;
/// Each size gets about this long, in seconds, for each of the two ways of timing.
const TIME: f64 = 1.5;
const MISSED: &str = "MISSED";

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Microseconds per call until `calls` of them are queued, and until they are done.
fn turn(stream: &Stream, calls: usize, mut call: impl FnMut()) -> [f64; 2] {
    let start = Instant::now();
    (0..calls).for_each(|_| call());
    let queued = start.elapsed();
    stream.synchronize().unwrap();
    [queued, start.elapsed()].map(|time| time.as_secs_f64() * 1e6 / calls as f64)
}

fn rank(_: &str) {
    let comm = Communicator::from_env().unwrap();
    let stream = Stream::for_rank(&comm).unwrap();
    // As in any program that uses the CUDA runtime.
    let _current = Device::open(stream.device()).unwrap().enter().unwrap();
    comm.prepare(stream.device()).unwrap();
    // One communicator serves both, since two would differ in their threads and sockets.
    let (mut all_reduce, mut raw): (_, Comm) = (None, null_mut());
    let borrow = |nccl: &Nccl, comm| {
        (all_reduce, raw) = (Some(nccl.ncclAllReduce), comm);
        Status::SUCCESS
    };
    assert_eq!(oxcl::internal::with_nccl(&comm, "a look", borrow).unwrap(), Some(Status::SUCCESS));
    let all_reduce = all_reduce.unwrap();

    for (bytes, is_raw) in CASES {
        let [input, mut output] =
            [1.0f32, 0.0].map(|value| DeviceBuffer::from_slice(&stream, &vec![value; bytes / 4]).unwrap());
        let (from, into, count) = (input.as_ptr().cast_const().cast(), output.as_ptr().cast(), input.len());
        let direct = || {
            // SAFETY: the buffers, the stream and the communicator outlive the wait that follows.
            let status =
                unsafe { all_reduce(from, into, count, DataType::FLOAT32, RedOp::SUM, raw, stream.as_raw()) };
            assert_eq!(status, Status::SUCCESS);
        };
        // SAFETY: as above.
        let [raw_input, mut raw_output] =
            [&input, &output].map(|buffer| unsafe { view(buffer.as_ptr(), count, stream.as_raw()) });
        let mut ours = || match is_raw {
            true => comm.all_reduce_into(&raw_input, &mut raw_output, ReduceOp::Sum).unwrap(),
            false => comm.all_reduce_into(&input, &mut output, ReduceOp::Sum).unwrap(),
        };
        for (calls, way) in [(1, "one at a time"), (BURST, "back to back")] {
            let mut pair = |ours_first: bool| {
                let first = ours_first.then(|| turn(&stream, calls, &mut ours));
                let theirs = turn(&stream, calls, direct);
                [theirs, first.unwrap_or_else(|| turn(&stream, calls, &mut ours))]
            };
            let warm = median((0..5).map(|_| pair(false)[0][1]));
            let mut pairs = [(TIME * 1e6 / (2.0 * warm * calls as f64)).clamp(20.0, 20_000.0) as u64];
            comm.run(Call::broadcast(&mut pairs, 0).backend(Backend::Native)).unwrap();
            let all: Vec<_> = (0..pairs[0]).map(|at| pair(at % 2 == 0)).collect();
            for (until, name) in ["queued", "done"].into_iter().enumerate() {
                let direct = median(all.iter().map(|[theirs, _]| theirs[until]));
                let added = median(all.iter().map(|[theirs, ours]| ours[until] - theirs[until]));
                let verdict = if added > (0.02 * direct).max(2.0) { MISSED } else { "ok" };
                let (ranks, buffers) = (comm.world_size(), if is_raw { "raw" } else { "owned" });
                println!(
                    "{ranks:5} {bytes:8}  {buffers:7}  {way:13}  {name:6} {direct:9.2} {added:+8.2} {:6}  {verdict}",
                    all.len()
                );
            }
        }
        assert_eq!(comm.recent_calls().last().unwrap().call.backend, Backend::Nccl);
        assert!(output.to_vec().unwrap().iter().all(|&sum| sum == comm.world_size() as f32));
    }
    comm.close().unwrap();
}

fn main() -> ExitCode {
    Suite::default().scenario("rank", rank);
    match oxcl::availability(Backend::Nccl) {
        Ok(nccl) => println!("{nccl}; {}", Device::describe(0).unwrap()),
        Err(error) => {
            eprintln!("{error}");
            return ExitCode::FAILURE;
        }
    }
    let named: Vec<usize> = std::env::args().filter_map(|word| word.parse().ok()).collect();
    println!("ranks    bytes  buffers  calls          until  direct us added us  pairs");
    let mut outcome = ExitCode::SUCCESS;
    for ranks in if named.is_empty() { vec![1, 2] } else { named } {
        let mut job = Job::new("rank", ranks).env("OXCL_BACKEND", "nccl");
        if ranks > Device::count().unwrap() {
            // NCCL lets ranks share a GPU only if it takes them to be on different hosts.
            job = job.env_by_rank("NCCL_HOSTID", |rank| format!("host{rank}"));
            job = job.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_DISABLE", 1);
        }
        let table = job.run().swap_remove(0);
        print!("{table}");
        if table.contains(MISSED) {
            outcome = ExitCode::FAILURE;
        }
    }
    outcome
}
