//! The conformance suite on device memory, by every path, against the reference that the host is held to.

use oxcl::cuda::Stream;
use oxcl::{Backend, CallKind, Communicator, DataType, OpKind};
use oxcl_testkit::{Case, Job, Suite, conformance};

use crate::{OnDevice, add, has_gpu, has_nccl, has_real_gpu, join_and_run, native, nccl, on_threads};

/// How many cases to run, and how.
#[derive(Clone, Copy, PartialEq)]
enum Extent {
    Full,
    Short,
    /// Short, and on the default stream, which all threads share.
    DefaultStream,
    /// All-reduces that fill one half of a small outbox, both, and more, in turn.
    Doubles,
}

fn extent(argument: &str) -> Extent {
    match argument {
        "short" => Extent::Short,
        "default stream" => Extent::DefaultStream,
        "doubles" => Extent::Doubles,
        _ => Extent::Full,
    }
}

fn conform(comm: Communicator, stream: Stream, extent: Extent) {
    let (ranks, space) = (comm.world_size(), OnDevice::new(stream, extent == Extent::DefaultStream));
    if extent == Extent::Doubles {
        let lengths = [13_000, 13_057, 9, 26_112, 26_112, 26_113, 20_001, 13_056, 20_001];
        let sum = |len| Case::new(CallKind::AllReduce, DataType::F32, OpKind::Sum, len);
        conformance::check(&comm, &space, &lengths.map(sum));
        return comm.close().unwrap();
    }
    if extent == Extent::Full {
        conformance::check(&comm, &space, &conformance::every_type_and_op(ranks, &[0, 3, 20_001]));
    }
    // Most of the longest are past the size at which processes that share a GPU change paths.
    let number = if extent == Extent::Full { 200 } else { 60 };
    conformance::check(&comm, &space, &conformance::random(ranks, number, 3 << 20, ranks as u64));
    comm.close().unwrap();
}

fn conform_on_nccl(_: &str) {
    let comm = Communicator::from_env().unwrap();
    let (ranks, space) = (comm.world_size(), OnDevice::new(Stream::for_rank(&comm).unwrap(), false));
    let cases =
        [conformance::every_type_and_op(ranks, &[0, 1000]), conformance::random(ranks, 150, 1 << 20, 7)];
    // NCCL has an order of its own, and its own NaNs.
    let cases: Vec<_> = cases.concat().into_iter().map(|case| Case { exact: true, ..case }).collect();
    conformance::check(&comm, &space, &cases);
    let last_backend = |case| {
        conformance::check(&comm, &space, &[Case { exact: true, ..case }]);
        comm.recent_calls().last().unwrap().call.backend
    };
    assert_eq!(last_backend(Case::new(CallKind::AllReduce, DataType::F32, OpKind::Sum, 9)), Backend::Nccl);
    assert_eq!(last_backend(Case::new(CallKind::Barrier, DataType::U8, OpKind::Sum, 0)), Backend::Nccl);
    assert_eq!(
        last_backend(Case::new(CallKind::AllReduce, DataType::I32, OpKind::BitXor, 9)),
        Backend::Native
    );
    comm.close().unwrap();
}

fn has_sanitizer() -> Result<(), String> {
    has_real_gpu()?;
    let found = std::process::Command::new("compute-sanitizer").arg("--version").output();
    found.map(drop).map_err(|error| format!("cannot run compute-sanitizer: {error}"))
}

pub fn register(suite: &mut Suite) {
    suite.scenario("conform", |argument| {
        let comm = Communicator::from_env().unwrap();
        let stream = Stream::for_rank(&comm).unwrap();
        conform(comm, stream, extent(argument));
    });
    suite.scenario("conform on threads", |argument| {
        let (ranks, rest) = argument.split_once(' ').unwrap_or((argument, ""));
        on_threads(ranks.parse().unwrap(), |comm| conform(comm, Stream::new(0).unwrap(), extent(rest)));
    });
    suite.scenario("conform on two threads each", |_| {
        let number = |name| std::env::var(name).unwrap().parse::<usize>().unwrap();
        let builder =
            |thread| Communicator::builder().rank(2 * number("RANK") + thread, 2 * number("WORLD_SIZE"));
        join_and_run((0..2).map(builder), |comm| conform(comm, Stream::new(0).unwrap(), Extent::Short));
    });
    suite.scenario("conform on nccl", conform_on_nccl);

    let processes = |ranks, path: &str| native("conform", ranks).env("OXCL_DEVICE_PATH", path);
    let threads = |argument: &str| native("conform on threads", 1).argument(argument);
    let mut jobs: Vec<(String, Job)> = Vec::new();
    for ranks in [1, 2, 3, 5, 8] {
        jobs.push((format!("{ranks}_processes::auto"), processes(ranks, "auto")));
        jobs.push((format!("{ranks}_processes::kernels"), processes(ranks, "kernels")));
        jobs.extend((ranks > 1).then(|| (format!("{ranks}_threads"), threads(&ranks.to_string()))));
    }
    let others = [
        ("pinned", processes(3, "pinned")),
        ("host", processes(3, "host").argument("short")),
        (
            "many_tiles",
            threads("3 short").env("OXCL_DEVICE_MEMORY", "256K").env("OXCL_DEVICE_PATH", "kernels"),
        ),
        (
            "posts_in_both_halves",
            processes(2, "kernels").env("OXCL_DEVICE_MEMORY", "128K").argument("doubles"),
        ),
        ("more_inputs_than_a_kernel_takes", threads("18 short").env("OXCL_DEVICE_MEMORY", "16M")),
        ("as_many_threads_as_a_kernel_takes", threads("16 short").env("OXCL_DEVICE_MEMORY", "16M")),
        ("threads_on_the_default_stream", threads("3 default stream")),
        ("threads_through_the_host", threads("3 default stream").env("OXCL_DEVICE_PATH", "host")),
        ("threads_and_processes", native("conform on two threads each", 2)),
        // Where the driver is emulated, only two of these three GPUs have peer access.
        ("a_gpu_each", processes(3, "auto").argument("short").env("EMULATED_GPUS", 3)),
        ("tcp", processes(2, "auto").argument("short").env("OXCL_TRANSPORT", "tcp")),
        ("hosts_0011", processes(4, "auto").hosts(&[0, 0, 1, 1])),
        ("hosts_10120", processes(5, "auto").argument("short").hosts(&[1, 0, 1, 2, 0])),
    ];
    for (name, job) in jobs.into_iter().chain(others.map(|(name, job)| (name.to_owned(), job))) {
        add(suite, format!("conformance::{name}"), has_gpu, || drop(job.run()));
    }
    add(suite, "conformance::nccl", has_nccl, || drop(nccl("conform on nccl", 2).run()));
    for tool in ["memcheck", "racecheck"] {
        let words = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no", "--tool", tool];
        for (name, job) in
            [("processes", processes(2, "kernels").argument("short")), ("threads", threads("2 short"))]
        {
            let job = job.wrapper(|_| words.map(String::from).into());
            add(suite, format!("conformance::sanitizer::{tool}::{name}"), has_sanitizer, || {
                assert!(job.run().iter().all(|output| output.contains("SUMMARY: 0 ")));
            });
        }
    }
}
