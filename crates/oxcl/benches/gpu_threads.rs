//! Times an in-place f32 sum between two threads on one GPU, beside its floor: one kernel that sums both buffers.
//!
//! `cargo bench -p oxcl --bench gpu_threads [-- BYTES...]` prints an object a line, for `gpu/bench.py`. The two take
//! turns on the same buffers. A turn lasts from a meeting of the threads until both streams have finished, and has
//! one call, or many back to back.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use libloading::Library;
use oxcl::cuda::{DeviceBuffer, Stream};
use oxcl::{Communicator, ReduceOp, UniqueId};
use oxcl_cuda::Device;

type Handle = *mut c_void;
type Launch = unsafe extern "C" fn(
    Handle,
    u32,
    u32,
    u32,
    u32,
    u32,
    u32,
    u32,
    Handle,
    *mut Handle,
    *mut Handle,
) -> c_int;

/// Each thread sums 16 bytes, which is the fastest shape on an H100. Allocations have room for the last ones.
const FLOOR: &std::ffi::CStr = c"
.version 8.0
.target sm_70
.address_size 64
.entry sum(.param .u64 first, .param .u64 second, .param .u64 bytes) {
  .reg .b32 %i<2>; .reg .b64 %a, %b, %at, %end; .reg .f32 %x<4>, %y<4>; .reg .pred %past;
  ld.param.u64 %a, [first]; ld.param.u64 %b, [second]; ld.param.u64 %end, [bytes];
  mov.u32 %i0, %ctaid.x; mov.u32 %i1, %tid.x; mad.lo.u32 %i0, %i0, 256, %i1; mul.wide.u32 %at, %i0, 16;
  setp.ge.u64 %past, %at, %end; @%past ret;
  add.u64 %a, %a, %at; add.u64 %b, %b, %at;
  ld.global.v4.f32 {%x0, %x1, %x2, %x3}, [%a]; ld.global.v4.f32 {%y0, %y1, %y2, %y3}, [%b];
  add.f32 %x0, %x0, %y0; add.f32 %x1, %x1, %y1; add.f32 %x2, %x2, %y2; add.f32 %x3, %x3, %y3;
  st.global.v4.f32 [%a], {%x0, %x1, %x2, %x3}; st.global.v4.f32 [%b], {%x0, %x1, %x2, %x3};
  ret;
}";

/// Loads that kernel into the current context. The result queues it.
fn floor() -> impl Fn(&Stream, [u64; 3]) {
    type Load = unsafe extern "C" fn(*mut Handle, *const c_char) -> c_int;
    type Find = unsafe extern "C" fn(*mut Handle, Handle, *const c_char) -> c_int;
    let (mut module, mut kernel) = (null_mut(), null_mut());
    // SAFETY: the types are those of cuda.h, and oxcl keeps the driver loaded.
    let launch = unsafe {
        let driver = Library::new("libcuda.so.1").unwrap();
        assert_eq!(driver.get::<Load>("cuModuleLoadData").unwrap()(&mut module, FLOOR.as_ptr()), 0);
        assert_eq!(
            driver.get::<Find>("cuModuleGetFunction").unwrap()(&mut kernel, module, c"sum".as_ptr()),
            0
        );
        *driver.get::<Launch>("cuLaunchKernel").unwrap()
    };
    move |stream, mut words| {
        let blocks = words[2].div_ceil(16 * 256) as u32;
        let mut arguments = words.each_mut().map(|word| std::ptr::from_mut(word).cast());
        // SAFETY: the arguments are two buffers and their length, and nothing else uses them during a turn.
        let status = unsafe {
            launch(kernel, blocks, 1, 1, 256, 1, 1, 0, stream.as_raw(), arguments.as_mut_ptr(), null_mut())
        };
        assert_eq!(status, 0);
    }
}

/// Lets the two threads swap a word. They spin, so that both leave at once.
#[derive(Default)]
struct Meeting {
    arrivals: AtomicU64,
    words: [AtomicU64; 2],
}

impl Meeting {
    fn wait(&self) {
        let both = self.arrivals.fetch_add(1, SeqCst) / 2 * 2 + 2;
        while self.arrivals.load(SeqCst) < both {}
    }

    fn swap(&self, rank: usize, word: u64) -> u64 {
        self.words[rank].store(word, SeqCst);
        self.wait();
        (self.words[1 - rank].load(SeqCst), self.wait()).0
    }
}

fn rank(comm: Communicator, meeting: &Meeting, sizes: &[usize]) {
    let (rank, stream) = (comm.rank(), Stream::new(0).unwrap());
    // As in any program that uses the CUDA runtime.
    let _current = Device::open(0).unwrap().enter().unwrap();
    let floor = floor();
    for &bytes in sizes {
        let len = bytes / 4;
        let values =
            |factor: f32| (0..len.next_multiple_of(4)).map(move |at| (at % 1021 + 1) as f32 * factor);
        let own: Vec<_> = values(1.0 + rank as f32).collect();
        let mut buffer = DeviceBuffer::from_slice(&stream, &own).unwrap();
        let words = [buffer.as_ptr() as u64, meeting.swap(rank, buffer.as_ptr() as u64), bytes as u64];
        // SAFETY: the buffer and the stream outlive every turn.
        let mut data = unsafe { oxcl::cuda::view(buffer.as_ptr(), len, stream.as_raw()) };
        // Slower rank's microseconds per call.
        let mut turn = |is_ours: bool, calls: usize| {
            meeting.wait();
            let start = Instant::now();
            for _ in 0..calls {
                match (is_ours, rank) {
                    (true, _) => comm.all_reduce(&mut data, ReduceOp::Sum).unwrap(),
                    (false, 0) => floor(&stream, words),
                    (false, _) => {}
                }
            }
            if is_ours || rank == 0 {
                stream.synchronize().unwrap();
            }
            let took = start.elapsed().as_nanos() as u64;
            took.max(meeting.swap(rank, took)) as f64 / 1e3 / calls as f64
        };
        for is_ours in [true, false] {
            buffer.copy_from_slice(&own).unwrap();
            turn(is_ours, 1);
            assert!(buffer.to_vec().unwrap().into_iter().zip(values(3.0)).take(len).all(|(a, b)| a == b));
        }
        let (turns, burst) = if bytes <= 1 << 20 { (201, 200) } else { (21, 10) };
        for (calls, turns) in [(1, turns), (burst, 7)] {
            let pairs: Vec<_> =
                (0..turns).map(|_| [true, false].map(|is_ours| turn(is_ours, calls))).collect();
            let [ours, floor] = [0, 1].map(|side| {
                let mut times: Vec<_> = pairs.iter().map(|pair| pair[side]).collect();
                *times.select_nth_unstable_by(turns / 2, f64::total_cmp).1
            });
            if rank == 0 {
                println!(
                    r#"{{"bytes": {bytes}, "calls": {calls}, "time_us": {ours:.2}, "floor_us": {floor:.2}}}"#
                );
            }
        }
        comm.check().unwrap();
    }
    comm.close().unwrap();
}

fn main() -> oxcl::Result<()> {
    oxcl::cuda::device_count()?;
    // The other thread would spin for ever.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(1)
    }));
    let named: Vec<usize> = std::env::args().filter_map(|word| word.parse().ok()).collect();
    let sizes = if named.is_empty() { vec![4 << 10, 128 << 20] } else { named };
    let (id, meeting) = (UniqueId::generate_loopback()?, Meeting::default());
    std::thread::scope(|scope| {
        for builder in (0..2).map(|at| Communicator::builder().rank(at, 2).unique_id(id.clone())) {
            scope.spawn(|| rank(builder.build().unwrap(), &meeting, &sizes));
        }
    });
    Ok(())
}
