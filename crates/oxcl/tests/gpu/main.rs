//! The public API on device memory, with ranks as real processes and as threads.
//!
//! Without a GPU, every test is skipped. `gpu/check.sh --emulate` runs most of them on the CPU.

#![allow(unsafe_code)]

mod behaviour;
mod conformance;
mod faults;
mod gloo;
mod plugins;
mod routing;
#[path = "../sparse/device.rs"]
mod sparse;
mod threads;
mod tracing;
mod transfers;
mod tuning;
mod windows;

use std::sync::RwLock;

use oxcl::cuda::{DeviceBuffer, Stream};
use oxcl::{Backend, Builder, Communicator, Memory, UniqueId};
use oxcl_cuda::Device;
use oxcl_testkit::{Job, Placed, Space, Suite};

/// Tests share the GPU, except those that measure it.
static GPU: RwLock<()> = RwLock::new(());

fn has_gpu() -> Result<(), String> {
    oxcl::cuda::device_count().map(drop).map_err(|error| error.to_string())
}

fn has_real_gpu() -> Result<(), String> {
    let name = Device::describe(0).map_err(|error| error.to_string())?;
    if name.contains("emulated") { Err("the GPU is emulated".to_owned()) } else { Ok(()) }
}

fn has_nccl() -> Result<(), String> {
    has_real_gpu()?;
    oxcl::availability(Backend::Nccl).map(drop).map_err(|error| error.to_string())
}

fn add(
    suite: &mut Suite,
    name: impl Into<String>,
    needs: fn() -> Result<(), String>,
    test: impl FnOnce() + Send + 'static,
) {
    suite.test_if(name, needs, || {
        let _shared = GPU.read();
        test();
    });
}

/// A job on the `native` backend, however many GPUs there are.
fn native(scenario: &str, ranks: usize) -> Job {
    Job::new(scenario, ranks).env("OXCL_BACKEND", "native")
}

/// A job on NCCL, which lets ranks share a GPU only if it takes them to be on different hosts.
fn nccl(scenario: &str, ranks: usize) -> Job {
    let job = Job::new(scenario, ranks).env("OXCL_BACKEND", "nccl").env("NCCL_SOCKET_IFNAME", "lo");
    job.env("NCCL_IB_DISABLE", 1).env_by_rank("NCCL_HOSTID", |rank| format!("host{rank}"))
}

/// Runs `rank` on `ranks` threads, which are the ranks of one communicator.
fn on_threads(ranks: usize, rank: impl Fn(Communicator) + Sync) {
    let id = UniqueId::generate_loopback().unwrap();
    join_and_run((0..ranks).map(|at| Communicator::builder().rank(at, ranks).unique_id(id.clone())), rank);
}

fn join_and_run(builders: impl Iterator<Item = Builder>, rank: impl Fn(Communicator) + Sync) {
    std::thread::scope(|scope| {
        for builder in builders {
            scope.spawn(|| rank(builder.build().unwrap()));
        }
    });
}

/// Device memory, used on its own stream or on the default one.
struct OnDevice {
    stream: Stream,
    default_stream: bool,
    /// Keeps the driver from giving its pool back after every case.
    _anchor: DeviceBuffer<u8>,
}

impl OnDevice {
    fn new(stream: Stream, default_stream: bool) -> Self {
        Self { _anchor: DeviceBuffer::zeroed(&stream, 1).unwrap(), stream, default_stream }
    }
}

struct DeviceBytes(DeviceBuffer<u8>, usize);

impl Space for OnDevice {
    fn place(&self, bytes: &[u8]) -> Box<dyn Placed> {
        let stream = if self.default_stream { 0 } else { self.stream.as_raw() as usize };
        Box::new(DeviceBytes(DeviceBuffer::from_slice(&self.stream, bytes).unwrap(), stream))
    }
}

impl Placed for DeviceBytes {
    fn address(&self) -> *mut u8 {
        self.0.as_ptr()
    }

    fn memory(&self) -> Memory {
        Memory::Device { stream: self.1 }
    }

    fn read(&self) -> Vec<u8> {
        let device = Device::open(self.0.stream().device()).unwrap();
        // SAFETY: it is the default stream, or the buffer's own.
        unsafe { oxcl_cuda::Stream::from_raw(device, self.1 as *mut _) }.synchronize().unwrap();
        self.0.to_vec().unwrap()
    }
}

fn main() {
    let mut suite = Suite::default();
    behaviour::register(&mut suite);
    conformance::register(&mut suite);
    faults::register(&mut suite);
    routing::register(&mut suite);
    sparse::register(&mut suite);
    threads::register(&mut suite);
    transfers::register(&mut suite);
    gloo::register(&mut suite);
    plugins::register(&mut suite);
    tracing::register(&mut suite);
    tuning::register(&mut suite);
    windows::register(&mut suite);
    suite.run()
}
