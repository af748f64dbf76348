//! Which backend `auto` chooses, and NCCL's errors, with emulated GPUs and the fake NCCL of `gpu/`.

mod registration;
mod spelling;

use std::time::Duration;

use oxcl::cuda::{DeviceBuffer, Stream};
use oxcl::{Algorithm, Backend, Call, Cause, Communicator, Error, ReduceOp};
use oxcl_testkit::{Job, Suite};

use crate::add;
use crate::behaviour::graphs::capture;

const SHORT: Duration = Duration::from_secs(3);

fn fake() -> Result<String, String> {
    std::env::var("TEST_FAKE_NCCL").map_err(|_| "only gpu/check.sh --emulate builds the fake NCCL".to_owned())
}

fn until_failed(comm: &Communicator) {
    while comm.check().is_ok() {
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Rank 1 captures a call for which NCCL waits on the host, and rank 0 never comes. Prints the error.
fn lone_capture(_: &str) {
    let comm = Communicator::from_env().unwrap();
    let stream = Stream::for_rank(&comm).unwrap();
    comm.prepare(stream.device()).unwrap();
    let mut data = DeviceBuffer::from_slice(&stream, &[1i32; 4]).unwrap();
    if comm.rank() == 0 {
        return until_failed(&comm);
    }
    capture(&stream, || {
        let error = comm.run(Call::all_reduce(&mut data, ReduceOp::Sum).timeout(SHORT)).unwrap_err();
        assert!(matches!(error.cause(), Some(Cause::Late { ranks, .. }) if ranks == &[0]), "{error}");
        println!("{error}");
    });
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

/// Prints the backend of a sum with no algorithm named, and then with one.
fn named_algorithm(_: &str) {
    let comm = Communicator::from_env().unwrap();
    let stream = Stream::for_rank(&comm).unwrap();
    let [mut unused, mut data] = [(); 2].map(|()| DeviceBuffer::from_slice(&stream, &[1i32; 4]).unwrap());
    comm.all_reduce(&mut unused, ReduceOp::Sum).unwrap();
    comm.run(Call::all_reduce(&mut data, ReduceOp::Sum).algorithm(Algorithm::Ring)).unwrap();
    assert_eq!(data.to_vec().unwrap(), [2; 4]);
    let calls = comm.recent_calls();
    assert_eq!(calls[1].call.algorithm, Some(Algorithm::Ring));
    println!("{} {}", calls[0].call.backend, calls[1].call.backend);
    comm.close().unwrap();
}

/// Prints the error of a call for which the ranks name different backends, before or after both are set up.
fn different_backends(when: &str) {
    let comm = Communicator::from_env().unwrap();
    let mut data = DeviceBuffer::from_slice(&Stream::for_rank(&comm).unwrap(), &[1i32; 4]).unwrap();
    let backends = [Backend::Native, Backend::Nccl];
    let mut sum = |backend| comm.run(Call::all_reduce(&mut data, ReduceOp::Sum).backend(backend));
    if when == "later" {
        backends.into_iter().for_each(|backend| _ = sum(backend).unwrap());
    }
    _ = sum(backends[comm.rank()]);
    // NCCL may finish the call first.
    until_failed(&comm);
    let error = comm.close().unwrap_err();
    assert!(matches!(error.cause(), Some(Cause::Mismatch { .. })), "{error}");
    println!("{error}");
}

/// Prints the refusal of a collective on a second GPU, after which the communicator still works.
fn second_gpu(_: &str) {
    let comm = Communicator::from_env().unwrap();
    let [mut own, mut other] =
        [comm.rank(), 2].map(|gpu| DeviceBuffer::from_slice(&Stream::new(gpu).unwrap(), &[1u8]).unwrap());
    comm.all_reduce(&mut own, ReduceOp::BitOr).unwrap();
    let outcome = comm.all_reduce(&mut other, ReduceOp::Sum);
    let Err(Error::InvalidArgument { message }) = outcome else { panic!("{outcome:?}") };
    println!("{message}");
    comm.run(Call::all_reduce(&mut own, ReduceOp::Sum).backend(Backend::Native)).unwrap();
    comm.send(&own, comm.rank(), 0).and_then(|()| comm.recv(&mut other, comm.rank(), 0)).unwrap();
    assert_eq!(other.to_vec().unwrap(), [2]);
    comm.close().unwrap();
}

fn job(gpus: usize) -> Job {
    job_of("two calls", gpus).argument(60)
}

fn job_of(scenario: &str, gpus: usize) -> Job {
    let job = Job::new(scenario, 2).env("EMULATED_GPUS", gpus);
    job.env("OXCL_NCCL_LIBRARY", fake().unwrap_or_default())
}

pub fn register(suite: &mut Suite) {
    suite.scenario("two calls", two_calls);
    suite.scenario("named algorithm", named_algorithm);
    suite.scenario("different backends", different_backends);
    suite.scenario("second gpu", second_gpu);
    suite.scenario("lone capture", lone_capture);
    let on_rank_1 = |mode| job(2).env_by_rank("FAKE_NCCL", |rank| if rank == 1 { mode } else { "" });
    let everywhere = |mode| job(2).env("FAKE_NCCL", mode);
    let cases = [
        ("a_gpu_each_goes_to_nccl", job(2), "nccl native"),
        ("a_named_algorithm_does_not", job_of("named algorithm", 2), "nccl native"),
        ("nor_one_in_a_variable", job(2).env("OXCL_ALGORITHM", "ring"), "native native"),
        ("backends_differ_at_first", job_of("different backends", 2), "nccl"),
        ("backends_differ_later", job_of("different backends", 2).argument("later"), "nccl"),
        (
            "a_second_gpu_is_refused",
            job_of("second gpu", 3),
            "on GPU 2, but this communicator's collectives run on GPU 1",
        ),
        ("a_shared_gpu_does_not", job(1), "native native"),
        ("nor_does_a_job_where_one_rank_lacks_it", on_rank_1("too old"), "native native"),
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
        ("calls_that_do_not_block", everywhere("does not block"), "nccl native"),
        (
            "one_of_them_fails",
            on_rank_1("fails later"),
            "rank 1 cannot go on: NCCL failed in all-reduce: ncclInternalError",
        ),
        ("set_up_hangs", everywhere("set-up hangs").argument(3), "waited 3.0s"),
        ("a_call_hangs", everywhere("call hangs").argument(3), "waited 3.0s"),
        ("a_capture_hangs", job_of("lone capture", 2).env("FAKE_NCCL", "call hangs"), "waited 3.0s"),
        ("the_stream_hangs", everywhere("stream hangs").argument(3), "waited 3.0s"),
    ];
    cases.into_iter().for_each(|(name, job, expected)| expect(suite, name, job, expected));
    registration::register(suite);
    spelling::register(suite);
}

/// Adds a test that rank 1 of `job` prints `expected`.
fn expect(suite: &mut Suite, name: &str, job: Job, expected: &'static str) {
    let test = move || {
        let output = job.run().swap_remove(1);
        assert!(output.contains(expected), "{output}");
    };
    add(suite, format!("routing::{name}"), || fake().map(drop), test);
}
