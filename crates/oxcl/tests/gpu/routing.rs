//! Which backend `auto` chooses, and NCCL's errors, with emulated GPUs and the fake NCCL of `gpu/`.

use std::time::Duration;

use oxcl::cuda::{DeviceBuffer, Stream};
use oxcl::{Call, Communicator, ReduceOp};
use oxcl_testkit::{Job, Suite};

use crate::add;

fn fake() -> Result<String, String> {
    std::env::var("TEST_FAKE_NCCL").map_err(|_| "only gpu/check.sh --emulate builds the fake NCCL".to_owned())
}

/// Prints the backend of a sum and of a call that NCCL lacks, or the error of the first that fails.
fn two_calls(timeout: &str) {
    let comm = Communicator::from_env().unwrap();
    let mut data = DeviceBuffer::from_slice(&Stream::for_rank(&comm).unwrap(), &[1i32; 4]).unwrap();
    let timeout = Duration::from_secs(timeout.parse().unwrap());
    comm.barrier().unwrap();
    for op in [ReduceOp::Sum, ReduceOp::BitOr] {
        let queued = comm.run(Call::all_reduce(&mut data, op).timeout(timeout));
        match queued.and_then(|_| data.stream().synchronize()).and_then(|()| comm.check()) {
            Ok(()) => print!("{} ", comm.recent_calls().last().unwrap().call.backend),
            Err(error) => return println!("{error}"),
        }
    }
    println!();
    comm.close().unwrap();
}

fn job(gpus: usize) -> Job {
    let job = Job::new("two calls", 2).argument(60).env("EMULATED_GPUS", gpus);
    job.env("OXCL_NCCL_LIBRARY", fake().unwrap_or_default())
}

pub fn register(suite: &mut Suite) {
    suite.scenario("two calls", two_calls);
    let on_rank_1 = |mode| job(2).env_by_rank("FAKE_NCCL", |rank| if rank == 1 { mode } else { "" });
    let everywhere = |mode| job(2).env("FAKE_NCCL", mode);
    let cases = [
        ("a_gpu_each_goes_to_nccl", job(2), "nccl native"),
        ("a_shared_gpu_does_not", job(1), "native native"),
        ("nor_does_a_job_where_one_rank_lacks_it", on_rank_1("old"), "native native"),
        (
            "set_up_fails",
            on_rank_1("set-up fails"),
            "rank 1 cannot go on: NCCL failed in set-up: ncclInvalidUsage",
        ),
        ("a_call_fails", on_rank_1("call fails"), "rank 1 cannot go on: NCCL failed in all-reduce: code 99"),
        (
            "it_fails_in_the_background",
            on_rank_1("fails in the background"),
            "ncclRemoteError: a fake error: its details",
        ),
        ("set_up_hangs", everywhere("set-up hangs").argument(3), "waited 3.0s"),
        ("a_call_hangs", everywhere("call hangs").argument(3), "waited 3.0s"),
        ("the_stream_hangs", everywhere("stream hangs").argument(3), "waited 3.0s"),
    ];
    for (name, job, expected) in cases {
        add(
            suite,
            format!("routing::{name}"),
            || fake().map(drop),
            move || {
                let output = job.run().swap_remove(1);
                assert!(output.contains(expected), "{output}");
            },
        );
    }
}
