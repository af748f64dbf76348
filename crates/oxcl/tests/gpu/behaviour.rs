//! Stream order, refusals, memory, and what a device call leaves as it was.

pub mod graphs;

use std::sync::Barrier;
use std::time::Duration;

use oxcl::cuda::{self, DeviceBuffer, Stream};
use oxcl::{Algorithm, Backend, Call, Communicator, Error, ReduceOp, f16};
use oxcl_cuda::Device;
use oxcl_testkit::Suite;

use crate::{GPU, add, has_gpu, has_real_gpu, native, nccl, on_threads};

const PAT_AVERAGE: &str = "NCCL_REDUCESCATTER_PAT_AVG_ENABLE";

/// Each call doubles what the last one left, though they alternate between two streams and nothing waits.
fn calls_on_two_streams_keep_their_order(comm: &Communicator) {
    let streams = [(); 2].map(|()| Stream::for_rank(comm).unwrap());
    let data = DeviceBuffer::from_slice(&streams[0], &vec![1u64; 1 << 19]).unwrap();
    comm.all_reduce(&mut DeviceBuffer::<u8>::zeroed(&streams[0], 1).unwrap(), ReduceOp::Sum).unwrap();
    std::thread::sleep(Duration::from_millis(50 * comm.rank() as u64));
    for call in 0..30 {
        // Long and short calls take different paths.
        let len = if call % 3 == 0 { data.len() } else { 8 };
        // SAFETY: the buffer and the streams outlive the barrier.
        let mut view = unsafe { cuda::view(data.as_ptr(), len, streams[call % 2].as_raw()) };
        comm.all_reduce(&mut view, ReduceOp::Sum).unwrap();
    }
    // The last call is not on the buffer's own stream, so only the barrier waits for it.
    comm.barrier().unwrap();
    let data = data.to_vec().unwrap();
    assert_eq!((data[7], data[8], data[data.len() - 1]), (1 << 30, 1 << 10, 1 << 10));
}

fn bad_buffers_are_refused(comm: &Communicator) {
    let refusal = |outcome: oxcl::Result<()>| match outcome {
        Err(Error::InvalidArgument { message }) => message,
        other => panic!("{other:?}"),
    };
    let [stream, other] = [(); 2].map(|()| Stream::for_rank(comm).unwrap());
    let (mut data, mut host) = (DeviceBuffer::from_slice(&stream, &[1i32; 4]).unwrap(), [1i32; 4]);
    let mut elsewhere = DeviceBuffer::<i32>::zeroed(&other, 4).unwrap();
    // SAFETY: the calls are refused before they touch anything.
    let [mut mistaken, mut askew] = [host.as_mut_ptr(), data.as_ptr().wrapping_byte_add(1)]
        .map(|at| unsafe { cuda::view(at, 2, stream.as_raw()) });
    assert!(refusal(comm.all_reduce(&mut mistaken, ReduceOp::Sum)).contains("not in any GPU's memory"));
    assert!(refusal(comm.all_reduce(&mut askew, ReduceOp::Sum)).contains("not aligned for i32"));
    assert!(refusal(comm.all_reduce_into(&data, &mut host, ReduceOp::Sum)).contains("one CUDA stream"));
    assert!(refusal(comm.all_reduce_into(&data, &mut elsewhere, ReduceOp::Sum)).contains("one CUDA stream"));
    assert!(refusal(data.copy_from_slice(&[0; 3])).contains("3 elements"));
    assert!(refusal(Stream::new(999).map(drop)).contains("no GPU 999"));
    assert!(DeviceBuffer::<u8>::zeroed(&stream, 1 << 50).is_err());

    graphs::capture(&stream, || {
        assert!(refusal(comm.all_reduce(&mut data, ReduceOp::Sum)).contains("CUDA graph"))
    });
    comm.all_reduce(&mut data, ReduceOp::Sum).unwrap();
    assert_eq!(data.to_vec().unwrap(), [2; 4]);
}

/// The factor is itself a sum that is still on its way when the call is made.
fn a_factor_on_the_device(comm: &Communicator) {
    let stream = Stream::for_rank(comm).unwrap();
    for len in [3, 1 << 20] {
        let values =
            |value, len| DeviceBuffer::from_slice(&stream, &vec![f16::from_f32(value); len]).unwrap();
        let (mut factor, mut data) = (values(0.75, 1), values(1.0 + comm.rank() as f32, len));
        comm.all_reduce(&mut factor, ReduceOp::Sum).unwrap();
        let call = Call::all_reduce(&mut data, ReduceOp::PreMulSum(f16::ZERO.into()));
        // SAFETY: the factor is on the same stream.
        comm.run(unsafe { call.factor_on_device(factor.as_ptr().cast()) }).unwrap();
        assert!(data.to_vec().unwrap() == vec![f16::from_f32(4.5); len]);
    }
}

fn a_broadcast_into_another_buffer(comm: &Communicator) {
    let stream = Stream::for_rank(comm).unwrap();
    // The repeat of a host call takes a shorter way.
    for len in [3, 3, 1 << 20] {
        let input = vec![7u32; if comm.rank() == 1 { len } else { 0 }];
        let (mut host, mut device) = (vec![0u32; len], DeviceBuffer::<u32>::zeroed(&stream, len).unwrap());
        comm.run(Call::broadcast_into(&input, &mut host, 1)).unwrap();
        comm.run(Call::broadcast_into(DeviceBuffer::from_slice(&stream, &input).unwrap(), &mut device, 1))
            .unwrap();
        assert_eq!([host == vec![7; len], device.to_vec().unwrap() == vec![7; len]], [true; 2], "{len}");
    }
}

/// Each call doubles what the last one left, though they alternate between the backends and between two streams.
fn backends_keep_the_order(_: &str) {
    let comm = Communicator::builder().hint("backend.reduce", "native").device(0).build().unwrap();
    let streams = [(); 3].map(|()| Stream::new(0).unwrap());
    let data = DeviceBuffer::from_slice(&streams[0], &vec![1u64; 1 << 18]).unwrap();
    for call in 0..24 {
        // SAFETY: the buffer and the streams outlive the barrier.
        let mut view = unsafe { cuda::view(data.as_ptr(), data.len(), streams[call % 3].as_raw()) };
        let outcome = match call % 2 {
            0 => comm.run(Call::reduce(&mut view, ReduceOp::Sum, 0)),
            _ => comm.run(Call::broadcast(&mut view, 0)),
        };
        outcome.unwrap();
        assert_eq!(
            comm.recent_calls().last().unwrap().call.backend,
            [Backend::Native, Backend::Nccl][call % 2]
        );
    }
    comm.barrier().unwrap();
    assert!(data.to_vec().unwrap() == vec![1 << 12; data.len()]);
    comm.close().unwrap();
}

fn cuda_starts_late_and_no_context_stays_current(comm: &Communicator) {
    comm.all_reduce(&mut [1.0f32; 4], ReduceOp::Sum).and_then(|()| comm.barrier()).unwrap();
    assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda"));
    let stream = Stream::for_rank(comm).unwrap();
    for len in [1, 1 << 20] {
        let (mut data, before) = (DeviceBuffer::<f32>::zeroed(&stream, len).unwrap(), comm.bytes_sent());
        comm.all_reduce(&mut data, ReduceOp::Sum).and_then(|()| stream.synchronize()).unwrap();
        assert_eq!(comm.bytes_sent() - before, 4 * len as u64);
    }
    assert!(Device::in_use().unwrap().is_none());
}

/// Calls of a communicator and of two made from it take turns on one stream.
fn split_and_subgroup(how: &str) {
    let comm = Communicator::from_env().unwrap();
    let (stream, rank) = (Stream::for_rank(&comm).unwrap(), comm.rank());
    if how == "prepared" {
        comm.prepare(stream.device()).unwrap();
    }
    let half = comm.split(Some(rank as u32 % 2), -(rank as i64)).unwrap().unwrap();
    assert_eq!(half.prepared_device(), comm.prepared_device());
    let three = (rank != 2).then(|| comm.subgroup(&[3, 0, 1]).unwrap());
    for len in [3, 1 << 19] {
        let mut data = DeviceBuffer::from_slice(&stream, &vec![1u32 << rank; len]).unwrap();
        half.all_reduce(&mut data, ReduceOp::Sum).unwrap();
        assert!(data.to_vec().unwrap() == vec![[5, 10][rank % 2]; len]);
        three.iter().for_each(|three| three.broadcast(&mut data, 0).unwrap());
        comm.all_reduce(&mut data, ReduceOp::Sum).unwrap();
        assert!(data.to_vec().unwrap() == vec![35; len]);
    }
    three.into_iter().chain([half, comm]).for_each(|comm| comm.close().unwrap());
}

fn pat_average(hint: &str) {
    const LEN: usize = 100_000;
    let asked = !hint.is_empty() || std::env::var(PAT_AVERAGE).unwrap() == "1";
    if !hint.is_empty() {
        oxcl::hints::set("ncclx.comm.algo_reducescatter", hint).unwrap();
    }
    let comm = Communicator::from_env().unwrap();
    let (stream, rank, ranks) = (Stream::for_rank(&comm).unwrap(), comm.rank(), comm.world_size());
    // Dividing any part of these sums early would change the result.
    let value = |rank: usize, at: usize| (at % 23) as i32 - 13 + (rank * rank) as i32;
    let values: Vec<_> = (0..ranks * LEN).map(|at| value(rank, at)).collect();
    let input = DeviceBuffer::from_slice(&stream, &values).unwrap();
    let mut output = DeviceBuffer::<i32>::zeroed(&stream, LEN).unwrap();
    let mut uses_pat = |op, divisor: i32| {
        comm.run(Call::reduce_scatter(&input, &mut output, op)).unwrap();
        let sum = |at| (0..ranks).map(|from| value(from, rank * LEN + at)).sum::<i32>();
        assert!(output.to_vec().unwrap().into_iter().eq((0..LEN).map(|at| sum(at) / divisor)));
        comm.recent_calls().last().unwrap().call.algorithm == Some(Algorithm::Pat)
    };
    assert_eq!([uses_pat(ReduceOp::Avg, ranks as i32), uses_pat(ReduceOp::Sum, 1)], [asked, false]);
    comm.close().unwrap();
}

/// The root's process has ended by the time that the other rank reads its device memory.
fn memory_outlives_its_owner(_: &str) {
    let comm = Communicator::from_env().unwrap();
    let values = vec![comm.rank() as u32 + 7; 1 << 20];
    let mut data = DeviceBuffer::from_slice(&Stream::for_rank(&comm).unwrap(), &values).unwrap();
    let mut root = [std::process::id()];
    comm.broadcast(&mut root, 1).unwrap();
    comm.all_reduce(&mut DeviceBuffer::<u8>::zeroed(&data.stream(), 1).unwrap(), ReduceOp::Sum).unwrap();
    // The test reaps the root as soon as it ends.
    while comm.rank() == 0 && std::fs::exists(format!("/proc/{}", root[0])).unwrap() {
        std::thread::sleep(Duration::from_millis(10));
    }
    comm.broadcast(&mut data, 1).unwrap();
    assert!(data.to_vec().unwrap().iter().all(|&value| value == 8));
    comm.close().unwrap();
}

/// Two ranks as threads, so that both are in the one context, whose own memory is taken by then.
fn working_memory(_: &str) {
    let (device, step) = (Device::open(0).unwrap(), Barrier::new(2));
    device.load_kernels().unwrap();
    on_threads(2, |comm| {
        let stream = Stream::new(0).unwrap();
        let mut buffers = [1 << 20, 300 << 20].map(|len| DeviceBuffer::<u8>::zeroed(&stream, len).unwrap());
        let free = || {
            stream.synchronize().unwrap();
            (step.wait(), device.free_memory().unwrap(), step.wait()).1
        };
        let before = free();
        for data in &mut buffers {
            comm.all_reduce(data, ReduceOp::Sum).unwrap();
            let used = (before - free()) / 2;
            println!("{} MiB per rank after a call of {} MiB", used >> 20, data.len() >> 20);
            assert!(used <= 256 << 20);
        }
        comm.close().unwrap();
        assert!(before.saturating_sub(free()) <= 8 << 20);
    });
}

fn past_four_gibibytes(_: &str) {
    const LEN: usize = (4 << 30) + 1001;
    on_threads(2, |comm| {
        let (stream, device) = (Stream::new(0).unwrap(), Device::open(0).unwrap());
        let mut data = DeviceBuffer::<u8>::zeroed(&stream, LEN).unwrap();
        // SAFETY: it is the buffer's stream.
        let raw = unsafe { oxcl_cuda::Stream::from_raw(device, stream.as_raw()) };
        let places = [0, 1 << 31, (1 << 32) - 1, 1 << 32, LEN - 1].map(|at| data.as_ptr() as u64 + at as u64);
        for (value, place) in (1u8..).zip(places) {
            // SAFETY: one byte, in the buffer and on the stack.
            unsafe { raw.copy_now(place, &raw const value as u64, 1) }.unwrap();
        }
        comm.all_reduce(&mut data, ReduceOp::Sum).unwrap();
        for (value, place) in (1u8..).zip(places) {
            let mut sum = 0u8;
            // SAFETY: as above.
            unsafe { raw.copy_now(&raw mut sum as u64, place, 1) }.unwrap();
            assert_eq!(sum, 2 * value);
        }
        comm.close().unwrap();
    });
}

fn has_room() -> Result<(), String> {
    has_real_gpu()?;
    let free = Device::open(0).and_then(Device::free_memory).map_err(|error| error.to_string())?;
    if free > 12 << 30 { Ok(()) } else { Err("the GPU has less than 12 GiB free".to_owned()) }
}

pub fn register(suite: &mut Suite) {
    let pairs = [
        ("calls_on_two_streams_keep_their_order", calls_on_two_streams_keep_their_order as fn(&Communicator)),
        ("a_factor_on_the_device", a_factor_on_the_device),
        ("a_broadcast_into_another_buffer", a_broadcast_into_another_buffer),
        ("bad_buffers_are_refused", bad_buffers_are_refused),
        ("cuda_starts_late_and_no_context_stays_current", cuda_starts_late_and_no_context_stays_current),
    ];
    for (name, rank) in pairs {
        suite.scenario(name, |_| {
            let comm = Communicator::from_env().unwrap();
            rank(&comm);
            comm.close().unwrap();
        });
        add(suite, name, has_gpu, move || drop(native(name, 2).run()));
    }
    for &(name, _) in &pairs[..3] {
        add(suite, format!("{name}::nccl"), crate::has_nccl, move || drop(nccl(name, 2).run()));
    }
    graphs::register(suite);
    suite.scenario("both backends", backends_keep_the_order);
    add(suite, "backends_keep_the_order::nccl", crate::has_nccl, || drop(nccl("both backends", 2).run()));
    suite.scenario("split", split_and_subgroup);
    add(suite, "split_and_subgroup", has_gpu, || drop(native("split", 4).run()));
    add(suite, "split_and_subgroup::nccl", crate::has_nccl, || drop(nccl("split", 4).run()));
    let prepared = |job: oxcl_testkit::Job| move || drop(job.argument("prepared").run());
    add(suite, "split_and_subgroup::prepared", has_gpu, prepared(native("split", 4)));
    add(suite, "split_and_subgroup::prepared::nccl", crate::has_nccl, prepared(nccl("split", 4)));
    suite.scenario("pat average", pat_average);
    for (name, variable, hint) in [("off", 0, ""), ("by_variable", 1, ""), ("by_hint", 0, "avg:patavg")] {
        let job =
            native("pat average", 3).env(PAT_AVERAGE, variable).argument(hint).env("OXCL_ALGORITHM", "ring");
        add(suite, format!("pat_average::{name}"), has_gpu, || drop(job.run()));
    }
    suite.scenario("owner leaves", memory_outlives_its_owner);
    add(suite, "memory_outlives_its_owner", has_gpu, || drop(native("owner leaves", 2).run()));
    suite.scenario("past four gibibytes", past_four_gibibytes);
    add(suite, "past_four_gibibytes", has_room, || drop(native("past four gibibytes", 1).run()));
    suite.scenario("working memory", working_memory);
    suite.test_if("working_memory", has_gpu, || {
        let _alone = GPU.write();
        print!("{}", native("working memory", 1).run().concat());
    });
}
