//! Gloo on device memory, and the one conformance suite on all three backends.

use std::time::Duration;

use oxcl::cuda::{DeviceBuffer, Stream};
use oxcl::{Backend, Call, Cause, Communicator, ReduceOp};
use oxcl_testkit::{Job, Suite, conformance};

use crate::{OnDevice, add, has_gpu, has_nccl, native, nccl};

fn has_gloo() -> Result<(), String> {
    has_gpu()?;
    oxcl::availability(Backend::Gloo).map(drop).map_err(|error| error.to_string())
}

fn gloo(scenario: &str, ranks: usize) -> Job {
    Job::new(scenario, ranks).env("OXCL_BACKEND", "gloo")
}

fn conform(backend: &str) {
    let (comm, backend) = (Communicator::from_env().unwrap(), backend.parse().unwrap());
    let space = OnDevice::new(Stream::for_rank(&comm).unwrap(), false);
    // The longest pass through pinned memory in several chunks.
    let cases = conformance::for_backend(backend, comm.world_size(), 3 << 20);
    let handed_on = conformance::check_on(backend, &comm, &space, &cases);
    // NCCL lacks bitwise ops, and more.
    let allowed = if backend == Backend::Nccl { cases.len() / 2 } else { 0 };
    assert!(handed_on.len() <= allowed, "{handed_on:?}");
    comm.close().unwrap();
}

/// Each call doubles what the last one left, whichever backend runs it, and none waits for the other rank.
fn stream_order(_: &str) {
    let comm = Communicator::from_env().unwrap();
    let side = comm.subgroup(&[0, 1]).unwrap();
    let mut data = DeviceBuffer::from_slice(&Stream::for_rank(&comm).unwrap(), &vec![1u64; 200_000]).unwrap();
    let mut double = |backend| comm.run(Call::all_reduce(&mut data, ReduceOp::Sum).backend(backend)).unwrap();
    let backends = [Backend::Gloo, Backend::Native];
    backends.into_iter().for_each(|backend| _ = double(backend));
    comm.barrier().unwrap();
    // Rank 1 begins only once rank 0 has queued all.
    (comm.rank() == 1).then(|| side.barrier().unwrap());
    backends.repeat(4).into_iter().for_each(|backend| _ = double(backend));
    (comm.rank() == 0).then(|| side.barrier().unwrap());
    let mut host = [1u8];
    comm.all_reduce(&mut host[..], ReduceOp::Sum).unwrap();
    assert_eq!((host, data.to_vec().unwrap()), ([2], vec![1 << 10; 200_000]));
    comm.close().unwrap();
}

fn fault(kind: &str) {
    let comm = Communicator::from_env().unwrap();
    let stream = Stream::for_rank(&comm).unwrap();
    let sum = |len| {
        let mut data = DeviceBuffer::from_slice(&stream, &vec![1f32; len]).unwrap();
        let outcome = comm.all_reduce(&mut data, ReduceOp::Sum).and_then(|()| comm.drain());
        (outcome, data.to_vec().unwrap())
    };
    assert_eq!(sum(4).1, [3.0; 4]);
    println!("connected");
    if kind == "death" && comm.rank() == 2 {
        std::thread::sleep(Duration::from_secs(600));
    }
    let (outcome, data) = sum(if comm.rank() == 2 { 8 } else { 4 });
    match outcome.unwrap_err().cause() {
        Some(Cause::Mismatch { sides }) if kind == "mismatch" => assert_eq!(sides[1].ranks, [2]),
        other => assert_eq!(other, Some(&Cause::Dead { ranks: vec![2] })),
    }
    // A call that is refused at once changes nothing.
    assert!(data.iter().all(|value| value.is_nan() || *value == 1.0), "{data:?}");
    println!("named");
}

pub fn register(suite: &mut Suite) {
    suite.scenario("one suite", conform);
    add(suite, "one_suite::native", has_gpu, || drop(native("one suite", 3).argument("native").run()));
    add(suite, "one_suite::nccl", has_nccl, || drop(nccl("one suite", 2).argument("nccl").run()));
    for ranks in [1, 2, 5] {
        let job = gloo("one suite", ranks).argument("gloo");
        add(suite, format!("one_suite::gloo::{ranks}_ranks"), has_gloo, || drop(job.run()));
    }
    suite.scenario("gloo order", stream_order);
    add(suite, "gloo::calls_are_queued_in_stream_order", has_gloo, || drop(gloo("gloo order", 2).run()));
    suite.scenario("gloo fault", fault);
    add(suite, "gloo::a_mismatch_is_named", has_gloo, || {
        drop(gloo("gloo fault", 3).argument("mismatch").run())
    });
    add(suite, "gloo::a_dead_rank_is_named", has_gloo, || {
        let mut running = gloo("gloo fault", 3).argument("death").spawn();
        (0..3).for_each(|rank| running.expect(rank, "connected"));
        running.signal(2, oxcl_testkit::Signal::KILL);
        (0..2).for_each(|rank| running.expect(rank, "named"));
    });
}
