//! Sends and receives of device memory.

mod queued;

use std::time::Duration;

use oxcl::cuda::{DeviceBuffer, Stream};
use oxcl::{Call, Cause, Communicator, ReduceOp};
use oxcl_testkit::Suite;

use crate::{add, has_gpu, has_real_gpu, native};

/// Around the limit of a send that does not wait, and the ends of the first windows of pinned memory.
const LENGTHS: [usize; 9] = [0, 1, 1000, 8192, 8193, 512 << 10, (512 << 10) + 5, 1 << 20, (3 << 20) + 77];

fn pattern(len: usize, rank: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251 + rank) as u8).collect()
}

fn sends_follow_their_stream(comm: &Communicator) {
    let (stream, peer) = (Stream::for_rank(comm).unwrap(), 1 - comm.rank());
    for len in [0, 5, 1 << 20] {
        let values: Vec<_> = (0..len as i32).collect();
        let mut data = DeviceBuffer::from_slice(&stream, &values).unwrap();
        let received = comm.start(Call::recv_any(DeviceBuffer::<i32>::zeroed(&stream, len).unwrap(), 3));
        comm.all_reduce(&mut data, ReduceOp::Sum).unwrap();
        comm.send(&data, peer, 3).unwrap();
        let (received, status) = received.wait();
        let doubled: Vec<_> = values.iter().map(|value| 2 * value).collect();
        assert_eq!((status.unwrap().source, received.to_vec().unwrap() == doubled), (Some(peer), true));
        // A device buffer can meet a host buffer.
        if comm.rank() == 0 {
            comm.send(&values, 1, 4).unwrap();
        } else {
            comm.recv(&mut data, 0, 4).unwrap();
            assert!(data.to_vec().unwrap() == values);
        }
    }
}

/// Every rank sends to every rank, itself too, from the device and from the host, to the device and to the host.
fn every_pair_of_memories(comm: &Communicator) {
    let (stream, rank, ranks) = (Stream::for_rank(comm).unwrap(), comm.rank(), comm.world_size());
    for len in LENGTHS {
        let host = pattern(len, rank);
        let device = DeviceBuffer::from_slice(&stream, &host).unwrap();
        let zeros = || DeviceBuffer::<u8>::zeroed(&stream, len).unwrap();
        let mut received: Vec<_> = (0..ranks).map(|_| (zeros(), zeros(), vec![0u8; len])).collect();
        let mut group = comm.group();
        for (peer, (first, second, third)) in received.iter_mut().enumerate() {
            group.add(Call::send(&device, peer, 0));
            group.add(Call::recv(first, peer, 0));
            group.add(Call::recv(second, peer, 1));
            group.add(Call::send(&host, peer, 1));
            group.add(Call::send(&device, peer, 2));
            group.add(Call::recv(third, peer, 2));
        }
        group.run().unwrap();
        for (peer, (first, second, third)) in received.into_iter().enumerate() {
            let all = [first.to_vec().unwrap(), second.to_vec().unwrap(), third];
            assert_eq!(all.map(|got| got == pattern(len, peer)), [true; 3], "{len} bytes from rank {peer}");
        }
    }
}

/// The ranks add the same calls in different orders.
fn a_group_with_a_collective(comm: &Communicator) {
    let (stream, rank, ranks) = (Stream::for_rank(comm).unwrap(), comm.rank(), comm.world_size());
    let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    for len in [100, 3 << 20] {
        let [sent, mut received, mut sums] = [pattern(len, rank), vec![0; len], vec![1; len]]
            .map(|values| DeviceBuffer::from_slice(&stream, &values).unwrap());
        let (mut group, mut sum) = (comm.group(), Some(Call::all_reduce(&mut sums, ReduceOp::Sum)));
        sum.take_if(|_| rank == 0).into_iter().for_each(|sum| group.add(sum));
        group.add(Call::recv(&mut received, previous, 0));
        group.add(Call::send(&sent, next, 0));
        sum.into_iter().for_each(|sum| group.add(sum));
        assert_eq!(group.run().unwrap()[usize::from(rank == 0)].source, Some(previous));
        assert!(received.to_vec().unwrap() == pattern(len, previous));
        assert!(sums.to_vec().unwrap() == vec![ranks as u8; len]);
    }
}

/// Rank 1 joins each sum only after its transfers with rank 0, whose stream waits in that sum by then.
fn transfers_pass_a_waiting_collective(comm: &Communicator) {
    const LEN: usize = 16 << 20;
    let (stream, peer) = (Stream::for_rank(comm).unwrap(), 1 - comm.rank());
    comm.all_reduce(&mut DeviceBuffer::<u8>::zeroed(&stream, 1).unwrap(), ReduceOp::Sum).unwrap();
    // Long and short sums take different paths.
    for len in [8, 4 << 20] {
        let [sent, received, mut sums] = [pattern(LEN, comm.rank()), vec![0; LEN], vec![1; len]]
            .map(|values| DeviceBuffer::from_slice(&stream, &values).unwrap());
        if comm.rank() == 1 {
            comm.recv(&mut [0u8], 0, 1).unwrap();
        }
        let (send, receive) =
            (comm.start(Call::send(sent, peer, 0)), comm.start(Call::recv(received, peer, 0)));
        if comm.rank() == 0 {
            comm.all_reduce(&mut sums, ReduceOp::Sum).and_then(|()| comm.send(&[0u8], 1, 1)).unwrap();
        }
        let ((_sent, first), (received, second)) = (send.wait(), receive.wait());
        first.and(second).unwrap();
        if comm.rank() == 1 {
            comm.all_reduce(&mut sums, ReduceOp::Sum).unwrap();
        }
        assert!(received.to_vec().unwrap() == pattern(LEN, peer) && sums.to_vec().unwrap() == vec![2; len]);
    }
}

fn host_memory_does_not_grow(comm: &Communicator) {
    let stream = Stream::for_rank(comm).unwrap();
    let mut buffers = [4 << 20, 256 << 20].map(|len| DeviceBuffer::<u8>::zeroed(&stream, len).unwrap());
    let peaks_kib = buffers.each_mut().map(|data| {
        if comm.rank() == 0 { comm.send(&*data, 1, 0) } else { comm.recv(data, 0, 0) }.unwrap();
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let peak = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
        peak.parse::<usize>().unwrap()
    });
    assert!(peaks_kib[1] < peaks_kib[0] + (16 << 10), "{peaks_kib:?}");
}

/// Another communicator's call holds up rank 0's stream, until its send has given up.
fn behind_a_stuck_stream(how: &str) {
    const SHORT: Duration = Duration::from_millis(300);
    let comm = Communicator::from_env().unwrap();
    let alone = comm.subgroup(&[comm.rank()]).unwrap();
    let mut data = DeviceBuffer::from_slice(&Stream::for_rank(&comm).unwrap(), &[1u8]).unwrap();
    comm.all_reduce(&mut data, ReduceOp::Sum).unwrap();
    if comm.rank() == 0 {
        comm.all_reduce(&mut data, ReduceOp::Sum).unwrap();
        let (send, expected) = match (how, Call::send(&data, 0, 0)) {
            ("timeout", send) => (send.timeout(SHORT), Cause::Late { ranks: vec![0], waited: SHORT }),
            (_, send) => {
                (send.interrupt(|| true), Cause::Aborted { rank: 0, reason: "interrupted".to_owned() })
            }
        };
        assert_eq!(alone.run(send).unwrap_err().cause(), Some(&expected));
        comm.send(&[0u8], 1, 0).unwrap();
    } else {
        comm.recv(&mut [0u8], 0, 0).and_then(|()| comm.all_reduce(&mut data, ReduceOp::Sum)).unwrap();
    }
    assert_eq!(data.to_vec().unwrap(), [4]);
    comm.close().unwrap();
}

pub fn register(suite: &mut Suite) {
    let scenarios = [
        (
            "sends_follow_their_stream",
            sends_follow_their_stream as fn(&Communicator),
            2,
            has_gpu as fn() -> _,
        ),
        ("every_pair_of_memories", every_pair_of_memories, 3, has_gpu),
        ("a_group_with_a_collective", a_group_with_a_collective, 3, has_gpu),
        ("host_memory_does_not_grow", host_memory_does_not_grow, 2, has_gpu),
        // The emulated GPU has one queue for all streams.
        ("pass_a_waiting_collective", transfers_pass_a_waiting_collective, 2, has_real_gpu),
    ];
    for (name, rank, ranks, needs) in scenarios {
        suite.scenario(name, move |_| {
            let comm = Communicator::from_env().unwrap();
            rank(&comm);
            comm.close().unwrap();
        });
        for transport in ["auto", "tcp"] {
            let job = native(name, ranks).env("OXCL_TRANSPORT", transport).env("OXCL_TIMEOUT", 30);
            add(suite, format!("transfers::{name}::{transport}"), needs, || drop(job.run()));
        }
    }
    queued::register(suite);
    suite.scenario("stuck stream", behind_a_stuck_stream);
    for how in ["timeout", "interrupt"] {
        let job = native("stuck stream", 2).argument(how);
        add(suite, format!("transfers::behind_a_stuck_stream::{how}"), has_gpu, || drop(job.run()));
    }
}
