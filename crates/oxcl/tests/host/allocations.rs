//! A blocking call on host memory allocates nothing once it is warm.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::panic::Location;
use std::time::{Duration, Instant};

use oxcl::window::{Options, Signal, Until, Window};
use oxcl::{Call, Communicator, DataType, Memory, Parts, RawBuffer, ReduceOp, Result, training};
use oxcl_testkit::{Job, Suite};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A call that takes this long is described for dumps and may be logged as slow, which does allocate.
const HELD_UP: Duration = Duration::from_millis(20);
/// Longer than a rank stays awake for a peer.
const LATE: Duration = Duration::from_millis(3);
const WINDOW_BYTES: usize = 300_000;

/// Watches for allocations by this thread, in calls that were not held up.
#[derive(Default)]
struct Meter {
    checked: u32,
    made: u32,
    /// The last call that allocated.
    culprit: Option<&'static Location<'static>>,
}

impl Meter {
    #[track_caller]
    fn call<T>(&mut self, call: impl FnOnce() -> Result<T>) -> T {
        let (before, start) = (ALLOCATIONS.get(), Instant::now());
        let value = call().unwrap();
        self.made += 1;
        if start.elapsed() < HELD_UP {
            self.culprit = (ALLOCATIONS.get() > before).then_some(Location::caller()).or(self.culprit);
            self.checked += 1;
        }
        value
    }
}

/// Repeats `round` until each rank has had `rounds` rounds' worth of calls in a row that allocated nothing.
///
/// How many messages arrive early, or wait for a socket, depends on timing, so a queue may grow in any of the first
/// rounds. It does not grow again and again.
fn settles(comm: &Communicator, what: &str, rounds: u32, mut round: impl FnMut(&mut Meter)) {
    const MOST_SETBACKS: u32 = 8;
    let (mut setbacks, mut clean) = (0, 0);
    for _ in 0..2000 {
        let mut meter = Meter::default();
        round(&mut meter);
        if let Some(call) = meter.culprit {
            (setbacks, clean) = (setbacks + 1, 0);
            assert!(setbacks <= MOST_SETBACKS, "{what}: the call at {call} keeps allocating");
        } else {
            clean += meter.checked;
        }
        let mut is_done = [u8::from(clean >= rounds * meter.made)];
        comm.all_reduce(&mut is_done, ReduceOp::Min).unwrap();
        if is_done == [1] {
            return;
        }
    }
    panic!("{what}: nearly every call was held up");
}

/// Well past one turn of the ring of records, and from the third step on.
fn a_loop_is_warm_at_once(comm: &Communicator) {
    let (mut small, mut large, mut all) = ([1.0f32; 2], [0i64; 512], vec![0u8; 8 * comm.world_size()]);
    let mut meter = Meter::default();
    for step in 0..200 {
        if step == 2 {
            meter = Meter::default();
        }
        meter.call(|| {
            training::set_step(step);
            comm.all_reduce(&mut small, ReduceOp::Max)?;
            comm.all_reduce(&mut large, ReduceOp::Sum)?;
            comm.all_gather(&[1u8; 8], &mut all[..])?;
            comm.barrier()
        });
    }
    assert!(meter.checked > 0 && meter.culprit.is_none());
}

/// All of `buffer`, and the `count` elements at `offset` in it, for a call in place.
///
/// # Safety
/// The results are used only in one blocking call, while nothing else uses `buffer`.
unsafe fn nested(buffer: &mut [f32], offset: usize, count: usize) -> [RawBuffer; 2] {
    assert!(offset + count <= buffer.len());
    let start = buffer.as_mut_ptr();
    // SAFETY: both lie within `buffer`.
    [(0, buffer.len()), (offset, count)].map(|(offset, count)| unsafe {
        RawBuffer::new(start.add(offset).cast(), count, DataType::F32, Memory::Host)
    })
}

/// Each even collective, with `each` elements for a rank.
fn even_calls(comm: &Communicator, meter: &mut Meter, [input, output]: &mut [Vec<f32>; 2], each: usize) {
    let (rank, ranks, sum) = (comm.rank(), comm.world_size(), ReduceOp::Sum);
    let (root, all, output) = (each % ranks, &input[..each * ranks], &mut output[..each * ranks]);
    meter.call(|| comm.barrier());
    meter.call(|| comm.all_reduce(output, sum));
    meter.call(|| comm.all_reduce_into(all, output, ReduceOp::PreMulSum(0.5f32.into())));
    meter.call(|| comm.reduce(output, ReduceOp::Avg, root));
    meter.call(|| comm.run(Call::reduce_into(all, &mut *output, sum, root)));
    meter.call(|| comm.broadcast(output, root));
    meter.call(|| comm.run(Call::broadcast_into(all, &mut *output, root)));
    meter.call(|| comm.all_gather(&all[..each], output));
    meter.call(|| comm.reduce_scatter(all, &mut output[..each], sum));
    meter.call(|| comm.all_to_all(all, output));
    meter.call(|| comm.gather(&all[..each], output, root));
    meter.call(|| comm.scatter(all, &mut output[..each], root));
    // SAFETY: nothing else uses `output` from here on.
    let [whole, own] = unsafe { nested(output, rank * each, each) };
    meter.call(|| comm.run(Call::all_gather(own, whole)));
    meter.call(|| comm.run(Call::reduce_scatter(whole, own, sum)));
    meter.call(|| comm.run(Call::all_to_all(whole, whole)));
    meter.call(|| comm.run(Call::gather(own, whole, root)));
    meter.call(|| comm.run(Call::scatter(whole, own, root)));
}

fn collectives(comm: &Communicator) {
    let buffers = &mut [(); 2].map(|()| vec![0f32; 40_000 * comm.world_size()]);
    for each in [0, 1, 1001, 40_000] {
        settles(comm, &format!("{each} elements each"), 3, |meter| even_calls(comm, meter, buffers, each));
    }
}

/// More calls than are remembered, and more kinds, types and size classes than there are slots for routes.
fn many_sizes(comm: &Communicator) {
    let (mut floats, mut bytes) = (vec![0f32; 5000], vec![0u8; 5000]);
    settles(comm, "a cycle of sizes", 2, |meter| {
        for count in (0..70).map(|step| 1 + step * step) {
            meter.call(|| comm.all_reduce(&mut floats[..count], ReduceOp::Sum));
            meter.call(|| comm.reduce(&mut bytes[..count], ReduceOp::Max, count % comm.world_size()));
            meter.call(|| comm.broadcast(&mut floats[..count], count % comm.world_size()));
        }
    });
}

/// The counts change from call to call, and each call is given its own.
fn uneven_collectives(comm: &Communicator) {
    let (rank, ranks, sum) = (comm.rank(), comm.world_size(), ReduceOp::Sum);
    let [input, output] = &mut [(); 2].map(|()| vec![0f32; 40_000 * ranks * ranks]);
    settles(comm, "uneven calls", 3, |meter| {
        for scale in [1, 300, 20_000] {
            let counts: Vec<_> = (0..ranks).map(|of| of * scale).collect();
            let paired: Vec<_> = (0..ranks).map(|with| (rank + with) * scale).collect();
            let (own, root, counts) = (counts[rank], ranks - 1, &counts[..]);
            let backwards = || Parts::at((0..ranks).map(|of| ((ranks - of) * ranks * scale, counts[of])));
            meter.call(|| comm.run(Call::all_gather_v(&input[..own], &mut *output, counts)));
            meter.call(|| comm.run(Call::all_gather_v(&input[..own], &mut *output, backwards())));
            meter.call(|| comm.run(Call::reduce_scatter_v(&*input, counts, &mut output[..own], sum)));
            meter.call(|| comm.run(Call::all_to_all_v(&*input, &paired, &mut *output, &paired)));
            meter.call(|| comm.run(Call::gather_v(&input[..own], &mut *output, counts, root)));
            meter.call(|| comm.run(Call::scatter_v(&*input, counts, &mut output[..own], root)));
            // SAFETY: nothing else uses `output` in the rest of this turn.
            let [whole, part] = unsafe { nested(output, counts[..rank].iter().sum(), own) };
            meter.call(|| comm.run(Call::all_gather_v(part, whole, counts)));
            meter.call(|| comm.run(Call::reduce_scatter_v(whole, counts, part, sum)));
            // The input's parts and the output's take turns in one buffer.
            let turns = |first| Parts::at((0..ranks).map(|of| ((2 * of + first) * scale, scale)));
            meter.call(|| comm.run(Call::all_to_all_v(whole, turns(0), whole, turns(1))));
        }
    });
}

fn planned_calls(comm: &Communicator) {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    let mut sum = comm.plan(Call::all_reduce(vec![0f32; 1000], ReduceOp::Sum)).unwrap();
    let mut send = comm.plan(Call::send([0u8; 8], (rank + 1) % ranks, 0)).unwrap();
    let mut receive = comm.plan(Call::recv([0u8; 8], (rank + ranks - 1) % ranks, 0)).unwrap();
    settles(comm, "planned calls", 10, |meter| {
        meter.call(|| sum.run());
        meter.call(|| send.run());
        meter.call(|| receive.run());
    });
}

/// Passes `data` once round the ranks.
fn relay(comm: &Communicator, meter: &mut Meter, data: &mut [u8], from_any: bool) {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    for sends in [rank == 0, rank != 0] {
        match (sends, from_any) {
            (true, _) => meter.call(|| comm.send(data, next, 0)),
            (false, true) => assert_eq!(meter.call(|| comm.recv_any(data, 0)), previous),
            (false, false) => meter.call(|| comm.recv(data, previous, 0)),
        }
    }
}

fn sends_and_receives(comm: &Communicator) {
    let (rank, ranks, mut data) = (comm.rank(), comm.world_size(), vec![0u8; 1 << 20]);
    for (bytes, from_any) in [0, 8, 8192, 8193, 1 << 20].into_iter().flat_map(|n| [(n, false), (n, true)]) {
        let what = format!("{bytes} bytes, from any rank: {from_any}");
        settles(comm, &what, 5, |meter| relay(comm, meter, &mut data[..bytes], from_any));
    }
    // The receives come in the opposite order, so all messages but the last have to be kept.
    let tagged = || (0..).zip([8, 3000, 0, 100]);
    for (to, from) in [((rank + 1) % ranks, (rank + ranks - 1) % ranks), (rank, rank)] {
        settles(comm, &format!("early messages from rank {from}"), 5, |meter| {
            tagged().for_each(|(tag, bytes)| meter.call(|| comm.send(&data[..bytes], to, tag)));
            for (tag, bytes) in tagged().collect::<Vec<_>>().into_iter().rev() {
                meter.call(|| comm.recv(&mut data[..bytes], from, tag));
            }
        });
    }
}

fn calls_that_sleep(comm: &Communicator) {
    let (mut data, last) = (vec![0u8; 100_000], comm.world_size() - 1);
    let dawdle = || (comm.rank() == last).then(|| std::thread::sleep(LATE));
    settles(comm, "a late rank", 5, |meter| {
        for bytes in [8, data.len()] {
            dawdle();
            meter.call(|| comm.all_reduce(&mut data[..bytes], ReduceOp::Max));
            dawdle();
            relay(comm, meter, &mut data[..bytes], false);
        }
    });
}

fn window_calls<B: Send + 'static>(comm: &Communicator, what: &str, window: Window<B>) {
    let (rank, ranks, mut data) = (comm.rank(), comm.world_size(), vec![0u8; WINDOW_BYTES]);
    let (next, previous, mut value) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks, 0);
    settles(comm, what, 3, |meter| {
        for bytes in [8, WINDOW_BYTES] {
            meter.call(|| window.put(&data[..bytes], next, 0));
            meter.call(|| window.flush(next));
            meter.call(|| window.get(&mut data[..bytes], next, 0));
            meter.call(|| window.put_signal(&data[..bytes], next, 0, Signal::Count));
            meter.call(|| window.wait(Until::Peer(previous)));
            meter.call(|| window.read(&mut data[..bytes], 0));
        }
        value += 1;
        if rank == 0 {
            std::thread::sleep(LATE);
        }
        meter.call(|| window.signal(next, Signal::Store { slot: 0, value }));
        meter.call(|| window.wait(Until::AtLeast { slot: 0, value }));
        meter.call(|| window.flush_all());
    });
    window.free().unwrap();
}

fn one_sided_calls(comm: &Communicator) {
    let options = &Options::default();
    window_calls(comm, "an allocated window", comm.allocate_window(WINDOW_BYTES, options).unwrap());
    window_calls(
        comm,
        "a window over a vector",
        comm.create_window(vec![0u8; WINDOW_BYTES], options).unwrap(),
    );
}

pub fn register(suite: &mut Suite) {
    type Calls = fn(&Communicator);
    let cases: [(&str, Calls); _] = [
        ("a_loop", a_loop_is_warm_at_once),
        ("collectives", collectives),
        ("many_sizes", many_sizes),
        ("uneven_collectives", uneven_collectives),
        ("planned_calls", planned_calls),
        ("sends_and_receives", sends_and_receives),
        ("calls_that_sleep", calls_that_sleep),
        ("one_sided_calls", one_sided_calls),
    ];
    for (case, calls) in cases {
        let name = format!("no_allocation_once_warm::{case}");
        suite.scenario(&name, |_| {
            let comm = Communicator::from_env().unwrap();
            calls(&comm);
            comm.close().unwrap();
        });
        for (ranks, transport) in [(1, "shm"), (2, "shm"), (3, "shm"), (2, "tcp"), (3, "tcp")] {
            if ranks == 1 && case != "a_loop" {
                continue;
            }
            let job = Job::new(&name, ranks).env("OXCL_TRANSPORT", transport);
            suite.test(format!("{name}::{ranks}_on_{transport}"), || _ = job.run());
        }
    }
}
