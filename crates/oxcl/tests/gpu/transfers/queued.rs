//! Sends and receives that take a place in their stream, on both backends.

use std::time::Duration;

use oxcl::cuda::{self, DeviceBuffer, Stream};
use oxcl::{Backend, Call, Cause, Communicator, Error, ReduceOp};
use oxcl_testkit::Suite;

use super::{LENGTHS, pattern};
use crate::{add, has_gpu, has_nccl, native, nccl, on_threads};

/// Longer than every buffer between two ranks.
const LONG: usize = (9 << 20) + 3;
const SHORT: Duration = Duration::from_secs(2);

/// Prepares `comm`, and has NCCL connect every pair, which it does on the host at their first call.
fn prepare(comm: &Communicator) -> Stream {
    let stream = Stream::for_rank(comm).unwrap();
    comm.prepare(stream.device()).unwrap();
    exchange(comm, &stream, 1);
    stream
}

/// Two messages pass between each pair. They arrive on another stream than they leave from.
fn exchange(comm: &Communicator, stream: &Stream, len: usize) {
    let (rank, other) = (comm.rank(), Stream::new(stream.device()).unwrap());
    let sent = [(len, rank), (len / 3, rank + 9)]
        .map(|(len, first)| DeviceBuffer::from_slice(stream, &pattern(len, first)).unwrap());
    let zeros = |_| [len, len / 3].map(|len| DeviceBuffer::<u8>::zeroed(&other, len).unwrap());
    let mut received: Vec<_> = (0..comm.world_size()).map(zeros).collect();
    let mut group = comm.group();
    for (peer, received) in received.iter_mut().enumerate() {
        for (sent, received) in sent.iter().zip(received) {
            group.add(Call::send(sent, peer, 0).queued());
            group.add(Call::recv(received, peer, 0).queued());
        }
    }
    group.queue().unwrap();
    for (peer, [first, second]) in received.into_iter().enumerate() {
        assert!(first.to_vec().unwrap() == pattern(len, peer), "{len} bytes from rank {peer}");
        assert!(second.to_vec().unwrap() == pattern(len / 3, peer + 9), "{len} bytes from rank {peer}");
    }
}

fn every_pair(comm: &Communicator) {
    let stream = prepare(comm);
    LENGTHS.into_iter().for_each(|len| exchange(comm, &stream, len));
    let named = std::env::var("OXCL_BACKEND").unwrap();
    assert_eq!(comm.recent_calls().last().unwrap().call.backend.name(), named);
}

/// Rank 0 has queued a receive, a sum of what comes, and a send of that, before rank 1 makes any call.
fn calls_return_before_the_peer_calls(comm: &Communicator) {
    let (stream, rank) = (prepare(comm), comm.rank());
    let mut data = DeviceBuffer::from_slice(&stream, &vec![rank as u8; 2 << 20]).unwrap();
    comm.all_reduce(&mut DeviceBuffer::<u8>::zeroed(&stream, data.len()).unwrap(), ReduceOp::Sum).unwrap();
    if rank == 0 {
        assert_eq!(comm.run(Call::recv(&mut data, 1, 0).queued()).unwrap().source, Some(1));
        comm.all_reduce(&mut data, ReduceOp::Sum).unwrap();
        let pending = comm.start(Call::send(data, 1, 0).queued());
        assert!(!pending.is_finished());
        comm.send(&[0u8], 1, 1).and(pending.wait().1.map(drop)).unwrap();
    } else {
        comm.recv(&mut [0u8], 0, 1).unwrap();
        comm.run(Call::send(&data, 0, 0).queued())
            .and_then(|_| comm.all_reduce(&mut data, ReduceOp::Sum))
            .unwrap();
        let zeros = DeviceBuffer::<u8>::zeroed(&stream, data.len()).unwrap();
        let (sums, outcome) = comm.start(Call::recv(zeros, 0, 0).queued()).wait();
        assert_eq!(outcome.unwrap().source, Some(0));
        assert!(sums.to_vec().unwrap() == vec![2; data.len()]);
    }
}

/// Rank 1 answers only when it has all of the message, so rank 0's two calls cannot go in step.
fn a_groups_calls_progress_independently(comm: &Communicator) {
    let stream = prepare(comm);
    let mut echo = DeviceBuffer::<u8>::zeroed(&stream, LONG).unwrap();
    if comm.rank() == 0 {
        let sent = DeviceBuffer::from_slice(&stream, &pattern(LONG, 5)).unwrap();
        let mut group = comm.group();
        group.add(Call::recv(&mut echo, 1, 0).queued());
        group.add(Call::send(&sent, 1, 0).queued());
        group.queue().unwrap();
    } else {
        comm.run(Call::recv(&mut echo, 0, 0).queued())
            .and_then(|_| comm.run(Call::send(&echo, 0, 0).queued()))
            .unwrap();
    }
    assert!(echo.to_vec().unwrap() == pattern(LONG, 5));
}

/// NCCL has no tags, so such calls go to `native`, where they can also be null and on the default stream.
fn tags_and_the_default_stream(comm: &Communicator) {
    let (stream, peer) = (prepare(comm), 1 - comm.rank());
    let [sent, received] =
        [comm.rank() as u32, 9].map(|value| DeviceBuffer::from_slice(&stream, &[value]).unwrap());
    // SAFETY: the group is waited for, and the buffers outlive it.
    let [sent_view, received_view, nothing] =
        [(sent.as_ptr(), 1), (received.as_ptr(), 1), (std::ptr::null_mut(), 0)]
            .map(|(data, len)| unsafe { cuda::view(data, len, std::ptr::null_mut()) });
    let mut group = comm.group();
    group.add(Call::send(nothing, peer, 6).queued());
    group.add(Call::send(sent_view, peer, 7).queued());
    group.add(Call::recv(received_view, peer, 7).queued());
    group.add(Call::recv(nothing, peer, 6).queued());
    group.run().unwrap();
    assert_eq!(received.to_vec().unwrap(), [peer as u32]);
}

fn refusals(comm: &Communicator) {
    let (mut data, peer) =
        (DeviceBuffer::<u8>::zeroed(&Stream::for_rank(comm).unwrap(), 4).unwrap(), 1 - comm.rank());
    let refused = |outcome: oxcl::Result<_>, why| match outcome {
        Err(Error::InvalidArgument { message }) => assert!(message.contains(why), "{message}"),
        other => panic!("{other:?}"),
    };
    refused(comm.run(Call::send(&data, peer, 0).queued()), "prepared");
    refused(comm.run(Call::recv_any(&mut data, 0).queued()), "must name its sender");
    refused(comm.run(Call::send(&data, peer, 1).backend(Backend::Nccl)), "no tags");
    if oxcl::availability(Backend::Nccl).is_ok() {
        refused(comm.run(Call::send(&data, peer, 0).backend(Backend::Nccl)), "NCCL is not set up");
    }
    let mut group = comm.group();
    group.add(Call::all_reduce(&mut data, ReduceOp::Sum));
    group.add(Call::send(&[0u8], peer, 0));
    group.add(
        Call::send(DeviceBuffer::<u8>::zeroed(&Stream::for_rank(comm).unwrap(), 1).unwrap(), peer, 0)
            .queued(),
    );
    refused(group.run().map(|statuses| statuses[0]), "prepared");
    assert!(comm.recent_calls().is_empty());
}

/// Rank 0's receive fails in the stream, which goes on all the same.
fn failure(how: &str) {
    let comm = Communicator::from_env().unwrap();
    let mut data = DeviceBuffer::<u8>::zeroed(&prepare(&comm), LONG + comm.rank()).unwrap();
    comm.barrier().unwrap();
    match (comm.rank(), how) {
        (0, _) => {
            let timeout = if how == "late" { SHORT } else { 30 * SHORT };
            // The failure may be known by the second call.
            (0..2).for_each(|_| _ = comm.run(Call::recv(&mut data, 1, 0).queued().timeout(timeout)));
        }
        (_, "mismatch") => _ = comm.run(Call::send(&data, 0, 0).queued()),
        (_, "abort") => comm.abort("enough"),
        _ => {}
    }
    data.stream().synchronize().unwrap();
    while comm.rank() == 1 && comm.check().is_ok() {
        std::thread::sleep(Duration::from_millis(10));
    }
    match (how, comm.check().unwrap_err().cause().unwrap()) {
        ("late", Cause::Late { ranks, waited: SHORT }) => assert_eq!(ranks, &[1]),
        ("mismatch", Cause::Mismatch { .. }) | ("abort", Cause::Aborted { rank: 1, .. }) => {}
        (_, other) => panic!("{other:?}"),
    }
}

pub fn register(suite: &mut Suite) {
    let scenarios = [
        ("every_pair", every_pair as fn(&Communicator), 3),
        ("calls_return_before_the_peer_calls", calls_return_before_the_peer_calls, 2),
        ("a_groups_calls_progress_independently", a_groups_calls_progress_independently, 2),
        ("tags_and_the_default_stream", tags_and_the_default_stream, 2),
        ("refusals", refusals, 2),
    ];
    for (name, rank, ranks) in scenarios {
        let scenario = format!("queued {name}");
        suite.scenario(&scenario, move |_| {
            let comm = Communicator::from_env().unwrap();
            rank(&comm);
            comm.close().unwrap();
        });
        let on_native = native(&scenario, ranks).env("CUDA_DEVICE_MAX_CONNECTIONS", 1);
        let jobs = [("native", on_native, has_gpu as fn() -> _), ("nccl", nccl(&scenario, ranks), has_nccl)];
        for (backend, job, needs) in jobs {
            add(suite, format!("transfers::queued::{name}::{backend}"), needs, || {
                drop(job.env("OXCL_TIMEOUT", 60).run())
            });
        }
    }
    suite.scenario("queued on threads", |_| {
        on_threads(3, |comm| {
            let stream = Stream::new(0).unwrap();
            comm.prepare(0).unwrap();
            [0, 5, 3 << 20].into_iter().for_each(|len| exchange(&comm, &stream, len));
            comm.close().unwrap();
        });
    });
    add(suite, "transfers::queued::threads", has_gpu, || drop(native("queued on threads", 1).run()));
    suite.scenario("queued failure", failure);
    for how in ["late", "mismatch", "abort"] {
        let job = native("queued failure", 2).argument(how);
        add(suite, format!("transfers::queued::{how}::native"), has_gpu, || drop(job.run()));
    }
    for how in ["late", "abort"] {
        let job = nccl("queued failure", 2).argument(how);
        add(suite, format!("transfers::queued::{how}::nccl"), has_nccl, || drop(job.run()));
    }
}
