//! Tuning on device memory: what `native`'s kernels follow, and what stays with NCCL.

use oxcl::cuda::{DeviceBuffer, Stream};
use oxcl::tuning::Rule;
use oxcl::{Algorithm, Backend, CallKind, Communicator, ReduceOp, Signature};
use oxcl_testkit::{Job, Suite};

use crate::{add, has_gpu, native};

fn sum(comm: &Communicator, count: usize) -> Signature {
    let own: Vec<_> = (0..count as u32).collect();
    let mut data = DeviceBuffer::from_slice(&Stream::for_rank(comm).unwrap(), &own).unwrap();
    comm.all_reduce(&mut data, ReduceOp::Sum).unwrap();
    let (result, ran) = (data.to_vec().unwrap(), comm.recent_calls().last().unwrap().call);
    // The fake NCCL moves no data.
    let wanted = own.iter().map(|it| it * comm.world_size() as u32);
    assert!(ran.backend == Backend::Nccl || result.into_iter().eq(wanted));
    ran
}

fn small_launches(_: &str) {
    let comm = Communicator::from_env().unwrap();
    for algorithm in [Algorithm::OneShot, Algorithm::Ring, Algorithm::Tree] {
        comm.set_hint("NCCL_ALGO", algorithm.name()).unwrap();
        let ran = sum(&comm, 10_007);
        assert_eq!((ran.algorithm, ran.channels), (Some(algorithm), 3));
    }
    comm.close().unwrap();
}

/// Each rank has a GPU of its own, and `NCCL_ALGO` and `NCCL_PROTO` are set.
fn what_leaves_nccl(_: &str) {
    let comm = Communicator::from_env().unwrap();
    let file = std::env::temp_dir().join(format!("oxcl-rows-{}", std::process::id()));
    std::fs::write(&file, "allreduce,0,-1,ring,simple,2,-1,-1").unwrap();
    comm.load_tuner_file(&file).unwrap();
    std::fs::remove_file(file).unwrap();
    assert_eq!(sum(&comm, 4).backend, Backend::Nccl);
    let hints = [
        ("backend.all-reduce", "native"),
        ("algo_allreduce", "ctran"),
        ("ncclx.comm.useCtran", "1"),
        ("algorithm", "ring"),
    ];
    for (key, value) in hints {
        comm.set_hint(key, value).unwrap();
        assert_eq!(sum(&comm, 4).backend, Backend::Native, "{key}");
        comm.clear_hints().unwrap();
    }
    comm.set_override(Rule::new(CallKind::AllReduce, ..=16).algorithm(Algorithm::Tree)).unwrap();
    assert_eq!([4, 5].map(|count| sum(&comm, count).backend), [Backend::Native, Backend::Nccl]);
    for backend in [Backend::Native, Backend::Nccl, Backend::Native] {
        comm.set_hint("backend.barrier", backend.name()).unwrap();
        comm.barrier().unwrap();
        assert_eq!(comm.recent_calls().last().unwrap().call.backend, backend);
    }
    comm.close().unwrap();
}

fn fake() -> Result<String, String> {
    std::env::var("TEST_FAKE_NCCL").map_err(|_| "only gpu/check.sh --emulate builds the fake NCCL".to_owned())
}

pub fn register(suite: &mut Suite) {
    suite.scenario("small_launches", small_launches);
    add(suite, "tuning::few_threads_blocks_and_bytes_give_the_same_sum", has_gpu, || {
        let job = native("small_launches", 3).env("OXCL_DEVICE_PATH", "kernels");
        job.env("NCCL_NTHREADS", 32).env("NCCL_NCHANNELS", 3).env("NCCL_BUFFSIZE", 4096).run();
    });
    suite.scenario("what_leaves_nccl", what_leaves_nccl);
    add(
        suite,
        "tuning::only_hints_and_overrides_take_calls_from_nccl",
        || fake().map(drop),
        || {
            let job = Job::new("what_leaves_nccl", 2)
                .env("OXCL_NCCL_LIBRARY", fake().unwrap())
                .env("EMULATED_GPUS", 2);
            job.env("NCCL_ALGO", "Ring").env("NCCL_PROTO", "Simple").run();
        },
    );
}
