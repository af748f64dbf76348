//! Records and profiler events of calls on device memory.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use oxcl::cuda::{DeviceBuffer, Stream};
use oxcl::trace::profile::{Event, Handle, Kinds, Profiler, State, set_profiler};
use oxcl::trace::{self, CallState};
use oxcl::{Communicator, ReduceOp};
use oxcl_testkit::Suite;

use crate::{add, has_gpu, has_nccl, native, nccl};

/// When each call's kernels started and stopped, and how many transfers there were.
static KERNELS: Mutex<Vec<u64>> = Mutex::new(Vec::new());
static TRANSFERS: Mutex<usize> = Mutex::new(0);

struct Listener;

impl Profiler for Listener {
    fn kinds(&self) -> Kinds {
        Kinds::KERNEL | Kinds::PROXY_OP
    }

    fn start(&self, _: Option<Handle>, event: &Event) -> Option<Handle> {
        match event {
            Event::Kernel { gpu_ns, .. } => KERNELS.lock().unwrap().push(*gpu_ns),
            Event::ProxyOp { .. } => *TRANSFERS.lock().unwrap() += 1,
            _ => {}
        }
        Some(Handle::MIN)
    }

    fn state(&self, _: Handle, state: State) {
        if let State::KernelStop(gpu_ns) = state {
            KERNELS.lock().unwrap().push(gpu_ns);
        }
    }

    fn stop(&self, _: Handle) {}
}

/// Rank 1 holds back until rank 0 has seen two calls unfinished on its GPU.
fn unfinished(codepath: &str) {
    let comm = Communicator::from_env().unwrap();
    let on_host = Communicator::builder().backend(oxcl::Backend::Native).build().unwrap();
    let mut data = DeviceBuffer::<f32>::zeroed(&Stream::for_rank(&comm).unwrap(), 1000).unwrap();
    let mut sum = || comm.all_reduce(&mut data, ReduceOp::Sum).unwrap();
    trace::time_gpu_calls(Some(0));
    sum();
    comm.drain().unwrap();
    trace::time_gpu_calls(Some(1));
    let pause = Duration::from_millis(300);
    if comm.rank() == 0 {
        _ = (sum(), sum());
        std::thread::sleep(pause);
        let states: Vec<_> =
            trace::lookup(comm.id()).unwrap().collectives.iter().map(|call| call.state).collect();
        assert_eq!(states, [CallState::Done, CallState::Running, CallState::Queued]);
    }
    on_host.barrier().unwrap();
    if comm.rank() == 1 {
        _ = (sum(), sum());
    }
    comm.drain().unwrap();
    data.stream().synchronize().unwrap();
    let state = comm.trace();
    println!("{:?}", state.collectives.iter().map(|call| call.gpu_ns).collect::<Vec<_>>());
    assert!(
        state.collectives.iter().all(|call| call.state == CallState::Done && call.shape.codepath == codepath)
    );
    let times: Vec<_> = state.collectives.iter().map(|call| call.gpu_ns.map(Duration::from_nanos)).collect();
    let [None, Some(waited), Some(_)] = times[..] else { panic!("{times:?}") };
    assert!(comm.rank() == 1 || waited >= pause / 2, "{waited:?}");
    let all = &state.statistics[0];
    assert_eq!((all.device, all.count, all.timed, all.bytes), (true, 3, 2, 12_000));
    comm.close().unwrap();
}

fn profiled(path: &str) {
    set_profiler(|_| Some(Box::new(Listener)));
    let (comm, start) = (Communicator::from_env().unwrap(), Instant::now());
    let mut data = DeviceBuffer::<f32>::zeroed(&Stream::for_rank(&comm).unwrap(), 1000).unwrap();
    (0..3).for_each(|_| comm.all_reduce(&mut data, ReduceOp::Sum).unwrap());
    data.stream().synchronize().unwrap();
    comm.close().unwrap();
    let (times, transfers) = (KERNELS.lock().unwrap().clone(), *TRANSFERS.lock().unwrap());
    if path == "host" {
        return assert_eq!((times.len(), transfers), (0, 6));
    }
    assert_eq!((times.len(), transfers), (6, 0));
    // The driver gives times in milliseconds, as floats.
    assert!(times.windows(2).all(|pair| pair[0] <= pair[1] + 10_000), "{times:?}");
    assert!(Duration::from_nanos(times[5] - times[0]) < start.elapsed(), "{times:?}");
}

pub fn register(suite: &mut Suite) {
    suite.scenario("tracing_unfinished", unfinished);
    suite.scenario("tracing_profiled", profiled);
    for path in ["kernels", "host"] {
        let job = move |scenario| native(scenario, 2).env("OXCL_DEVICE_PATH", path);
        add(suite, format!("tracing::calls_show_as_the_gpu_has_them::{path}"), has_gpu, move || {
            job("tracing_unfinished").argument("ctran").run();
        });
        add(suite, format!("tracing::a_profiler_hears_kernels_or_transfers::{path}"), has_gpu, move || {
            job("tracing_profiled").argument(path).run();
        });
    }
    add(suite, "tracing::calls_show_as_the_gpu_has_them::nccl", has_nccl, || {
        nccl("tracing_unfinished", 2).argument("baseline").run();
    });
    add(suite, "tracing::a_profiler_hears_kernels_or_transfers::nccl", has_nccl, || {
        nccl("tracing_profiled", 2).run();
    });
}
