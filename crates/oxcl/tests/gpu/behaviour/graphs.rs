//! Calls that a CUDA graph captures.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::time::Duration;

use oxcl::cuda::{DeviceBuffer, Stream};
use oxcl::{Backend, Call, Cause, Communicator, Error, ReduceOp};
use oxcl_cuda::Device;
use oxcl_testkit::Suite;

use crate::{add, has_nccl, nccl};

type Handle = *mut c_void;

/// Calls a function of the driver, which must succeed.
macro_rules! driver {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        let driver = libloading::Library::new("libcuda.so.1").unwrap();
        let function = driver.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name)).unwrap();
        assert_eq!(function($($argument),*), 0, stringify!($name));
    }};
}

/// The graph of what `body` queues, captured in the mode in which any thread's careless call spoils it.
pub fn capture(stream: &Stream, body: impl FnOnce()) -> Handle {
    let (_current, mut graph) = (Device::open(stream.device()).unwrap().enter().unwrap(), null_mut());
    // SAFETY: these are the driver's signatures, and the stream exists.
    unsafe {
        driver!(cuStreamBeginCapture_v2(stream.as_raw() => Handle, 0 => c_int));
        body();
        driver!(cuStreamEndCapture(stream.as_raw() => Handle, &mut graph => *mut Handle));
    }
    graph
}

/// Runs `graph` so many times, waits for that, and destroys it.
fn replay(graph: Handle, stream: &Stream, times: usize) {
    let (_current, mut ready) = (Device::open(stream.device()).unwrap().enter().unwrap(), null_mut());
    // SAFETY: as above, and the buffers that the graph uses outlive the wait.
    unsafe {
        driver!(cuGraphInstantiateWithFlags(&mut ready => *mut Handle, graph => Handle, 0 => u64));
        (0..times).for_each(|_| driver!(cuGraphLaunch(ready => Handle, stream.as_raw() => Handle)));
        stream.synchronize().unwrap();
        driver!(cuGraphExecDestroy(ready => Handle));
        driver!(cuGraphDestroy(graph => Handle));
    }
}

fn prepared() -> (Communicator, Stream, DeviceBuffer<u32>) {
    let comm = Communicator::from_env().unwrap();
    let stream = Stream::for_rank(&comm).unwrap();
    comm.prepare(stream.device()).unwrap();
    let data = DeviceBuffer::from_slice(&stream, &[1; 1000]).unwrap();
    (comm, stream, data)
}

fn replays(_: &str) {
    let (comm, stream, mut data) = prepared();
    let (mut theirs, peer) = (DeviceBuffer::<u32>::zeroed(&stream, data.len()).unwrap(), 1 - comm.rank());
    let mut busy = DeviceBuffer::<u8>::zeroed(&Stream::for_rank(&comm).unwrap(), 64 << 20).unwrap();
    // Our threads look after this call while the capture goes on.
    let earlier =
        comm.all_reduce(&mut busy, ReduceOp::Sum).map(|()| comm.start(Call::broadcast(busy, 0))).unwrap();
    let graph = capture(&stream, || {
        std::thread::sleep(Duration::from_millis(20));
        comm.all_reduce(&mut data, ReduceOp::Sum).unwrap();
        let native = comm.run(Call::all_reduce(&mut data, ReduceOp::Sum).backend(Backend::Native));
        assert!(matches!(native, Err(Error::InvalidArgument { .. })), "{native:?}");
        let mut group = comm.group();
        group.add(Call::send(&data, peer, 0).queued());
        group.add(Call::recv(&mut theirs, peer, 0).queued());
        group.run().unwrap();
    });
    earlier.wait().1.unwrap();
    assert_eq!(data.to_vec().unwrap(), [1; 1000]);
    replay(graph, &stream, 10);
    comm.all_reduce(&mut data, ReduceOp::Sum).unwrap();
    assert_eq!([theirs.to_vec().unwrap(), data.to_vec().unwrap()], [[1 << 10; 1000], [1 << 11; 1000]]);
    comm.close().unwrap();
}

/// Rank 1 ends without a word, while rank 0 replays.
fn a_death_ends_a_replay(_: &str) {
    let (comm, stream, mut data) = prepared();
    let graph = capture(&stream, || comm.all_reduce(&mut data, ReduceOp::Sum).unwrap());
    comm.barrier().unwrap();
    comm.run(Call::barrier().backend(Backend::Native)).unwrap();
    if comm.rank() == 1 {
        // SAFETY: it takes no pointers.
        unsafe { libc::_exit(0) };
    }
    replay(graph, &stream, 2);
    while comm.check().is_ok() {
        std::thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(comm.check().unwrap_err().cause(), Some(&Cause::Dead { ranks: vec![1] }));
}

pub fn register(suite: &mut Suite) {
    for (name, rank) in [("replays", replays as fn(&str)), ("a_death_ends_a_replay", a_death_ends_a_replay)] {
        suite.scenario(name, rank);
        add(suite, format!("graphs::{name}::nccl"), has_nccl, move || drop(nccl(name, 2).run()));
    }
}
