//! Extensions: one-sided calls
//!
//! A displacement counts elements of the call's type. Calls with device memory, and signals and waits on a
//! window in device memory, are in the order of `stream`. Others have finished when they return. Groups hold
//! back only the calls that make and free windows.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use oxcl::internal::{Member, Place, erase};
use oxcl::window::{Location, Options, Signal, Until, Window};
use oxcl::{Communicator, Error, Memory, RawBuffer};
use oxcl_core::lock;
use oxcl_cuda::placement;
use oxcl_nccl_sys::{Comm, CudaStream, DataType, Status};

use crate::arguments::{Buffers, Out, data_type, index};
use crate::group::submit;
use crate::handles::Handles;
use crate::outcome::{Result, guard, invalid};
use crate::rank::{RANKS, Rank};

/// `ncclWin_t`
type Win = *mut c_void;
/// `ncclCmpOp_t`
type CmpOp = c_int;

struct Entry {
    rank: Arc<Rank>,
    window: Mutex<Option<Arc<Window>>>,
}

static WINS: Handles<Entry> = Handles::new("ncclWin_t");

pub fn forget(member: &Arc<Member>) {
    WINS.remove_all(|entry| Arc::ptr_eq(&entry.rank.member, member));
}

impl Entry {
    fn window(&self) -> Result<Arc<Window>> {
        lock(&self.window)
            .clone()
            .ok_or_else(|| invalid("the window is still being made, or that has failed"))
    }
}

unsafe fn make(
    comm: Comm,
    slots: usize,
    win: *mut Win,
    make: impl FnOnce(&Communicator, Options) -> oxcl::Result<Window> + Send + 'static,
) -> Status {
    submit(|group| {
        // SAFETY: the caller vouches for the place.
        let (out, rank) = (unsafe { Out::new(win, "win") }?, RANKS.get(comm)?);
        let member = rank.member.clone();
        member.ready()?;
        let mut options = if slots > 0 { Options::default().slots(slots) } else { Options::default() };
        if let Some(gpu) = member.gpu() {
            options = options.or_location(Location::Gpu).device(gpu);
        }
        let entry = Arc::new(Entry { rank, window: Mutex::new(None) });
        group.hand_out(&WINS, entry.clone(), out);
        Ok(group.batch.task(&member, Place::NOWHERE, move || {
            let window = make(&*entry.rank.member.current()?, options)?;
            *lock(&entry.window) = Some(Arc::new(window));
            Ok(())
        })?)
    })
}

/// Every rank calls this, and opens `size` bytes of its own host or device memory to the others, until
/// ncclWinFree. It also gets `signalSlots` slots of 64 bits, or the default number for 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclWinCreate(
    base: *mut c_void,
    size: usize,
    signalSlots: usize,
    comm: Comm,
    win: *mut Win,
) -> Status {
    let memory =
        if placement::is_on_device(base as u64) { Memory::Device { stream: 0 } } else { Memory::Host };
    // SAFETY: the caller vouches for the memory and the place.
    unsafe {
        let buffer = RawBuffer::new(base.cast(), size, oxcl::DataType::U8, memory);
        make(comm, signalSlots, win, move |comm, options| comm.create_window(buffer, &options).map(erase))
    }
}

/// The same in new memory, which ranks of one host reach directly. It is on the rank's GPU if there is one,
/// unless the hint window_buffer_location is cpu.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclWinAllocate(
    size: usize,
    signalSlots: usize,
    comm: Comm,
    base: *mut *mut c_void,
    win: *mut Win,
) -> Status {
    // SAFETY: the caller vouches for both places.
    unsafe {
        let base = match Out::new(base, "base") {
            Ok(base) => base,
            Err(refusal) => return submit(|_| Err(refusal)),
        };
        make(comm, signalSlots, win, move |comm, options| {
            let window = comm.allocate_window(size, &options)?;
            base.set(window.as_ptr().cast());
            Ok(window)
        })
    }
}

/// Every rank calls this. It waits until no rank uses the window.
#[unsafe(no_mangle)]
pub extern "C" fn ncclWinFree(win: Win) -> Status {
    submit(|group| {
        let (entry, handle) = (WINS.get(win)?, win.addr());
        let member = entry.rank.member.clone();
        member.idle()?;
        Ok(group.batch.task(&member, Place::NOWHERE, move || {
            _ = WINS.remove(std::ptr::without_provenance_mut(handle));
            let window = lock(&entry.window).take();
            let Some(window) = window else { return Ok(()) };
            let window = Arc::into_inner(window)
                .ok_or_else(|| Error::invalid("another thread is using the window"))?;
            window.free()
        })?)
    })
}

/// The size of a rank's part, and its address in this process, or NULL if it is not mapped here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclWinSharedQuery(
    peer: c_int,
    win: Win,
    base: *mut *mut c_void,
    size: *mut usize,
) -> Status {
    guard(|| {
        // SAFETY: the caller vouches for both places.
        let (base, size, peer) =
            unsafe { (Out::new(base, "base")?, Out::new(size, "size")?, index(peer, "peer")?) };
        let window = WINS.get(win)?.window()?;
        base.set(window.peer_ptr(peer)?.map_or(std::ptr::null_mut(), <*mut u8>::cast));
        size.set(window.bytes(peer)?);
        Ok(())
    })
}

/// Lets `transfer` move `count` elements between a buffer of the caller's and the window.
unsafe fn with_buffer(
    (buffer, count, datatype): (*const c_void, usize, DataType),
    (peer, win, stream): (c_int, Win, CudaStream),
    transfer: impl FnOnce(&Window, RawBuffer, usize) -> oxcl::Result<()>,
) -> Status {
    guard(|| {
        let entry = WINS.get(win)?;
        let (window, comm) = (entry.window()?, entry.rank.member.current()?);
        let place = entry.rank.place(&comm, (count > 0).then_some(buffer), stream);
        let (buffers, peer) = (Buffers { dtype: data_type(datatype)?, place }, index(peer, "peer")?);
        place.catch_up()?;
        // SAFETY: the caller vouches for the buffer.
        Ok(transfer(&window, unsafe { buffers.at(buffer, count) }, peer)?)
    })
}

/// Writes to the part of `peer`, whose program takes no part.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclWinPut(
    origin: *const c_void,
    count: usize,
    datatype: DataType,
    peer: c_int,
    targetDisp: usize,
    win: Win,
    stream: CudaStream,
) -> Status {
    let put = |window: &Window, data, peer| window.put(&data, peer, targetDisp);
    // SAFETY: the caller vouches for the buffer and the stream.
    unsafe { with_buffer((origin, count, datatype), (peer, win, stream), put) }
}

/// The same, and then one signal for ncclWinWaitSignal. A signal is never seen before its data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclWinPutSignal(
    origin: *const c_void,
    count: usize,
    datatype: DataType,
    peer: c_int,
    targetDisp: usize,
    win: Win,
    stream: CudaStream,
) -> Status {
    let put = |window: &Window, data, peer| window.put_signal(&data, peer, targetDisp, Signal::Count);
    // SAFETY: the caller vouches for the buffer and the stream.
    unsafe { with_buffer((origin, count, datatype), (peer, win, stream), put) }
}

/// The same, and then stores `value` in a slot of `peer`, for ncclWinWaitValue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclWinPutValue(
    origin: *const c_void,
    count: usize,
    datatype: DataType,
    peer: c_int,
    targetDisp: usize,
    slot: usize,
    value: u64,
    win: Win,
    stream: CudaStream,
) -> Status {
    let signal = Signal::Store { slot, value };
    let put = |window: &Window, data, peer| window.put_signal(&data, peer, targetDisp, signal);
    // SAFETY: the caller vouches for the buffer and the stream.
    unsafe { with_buffer((origin, count, datatype), (peer, win, stream), put) }
}

/// Reads from the part of `peer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclWinGet(
    target: *mut c_void,
    count: usize,
    datatype: DataType,
    peer: c_int,
    targetDisp: usize,
    win: Win,
    stream: CudaStream,
) -> Status {
    let get = |window: &Window, mut data, peer| window.get(&mut data, peer, targetDisp);
    // SAFETY: the caller vouches for the buffer and the stream.
    unsafe { with_buffer((target, count, datatype), (peer, win, stream), get) }
}

/// A call that has no buffer.
enum Order {
    Signal(usize, Signal),
    Wait(Until),
    Flush(usize),
}

/// Gives an order in `stream` if the window is on a GPU, and else on this thread, once the stream has come so far.
unsafe fn give(win: Win, stream: CudaStream, order: impl FnOnce() -> Result<Order>) -> Status {
    macro_rules! obey {
        ($target:expr, $order:expr) => {
            match $order {
                Order::Signal(peer, signal) => $target.signal(peer, signal),
                Order::Wait(until) => $target.wait(until),
                Order::Flush(peer) => $target.flush(peer),
            }
        };
    }
    guard(|| {
        let (entry, order) = (WINS.get(win)?, order()?);
        let window = entry.window()?;
        Ok(if window.location() == Location::Gpu {
            // SAFETY: the caller vouches for the stream.
            obey!(unsafe { window.on_raw(stream) }, order)
        } else {
            Place { memory: Memory::Host, after: entry.rank.member.gpu().map(|gpu| (gpu, stream as usize)) }
                .catch_up()?;
            obey!(window, order)
        }?)
    })
}

/// Sends one signal without data, after the earlier puts to `peer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclWinSignal(peer: c_int, win: Win, stream: CudaStream) -> Status {
    // SAFETY: the caller vouches for the stream.
    unsafe { give(win, stream, || Ok(Order::Signal(index(peer, "peer")?, Signal::Count))) }
}

/// Stores `value` in a slot of `peer`, after the earlier puts to it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclWinSignalValue(
    peer: c_int,
    slot: usize,
    value: u64,
    win: Win,
    stream: CudaStream,
) -> Status {
    // SAFETY: the caller vouches for the stream.
    unsafe { give(win, stream, || Ok(Order::Signal(index(peer, "peer")?, Signal::Store { slot, value }))) }
}

/// Waits for one signal from `peer`, and uses it up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclWinWaitSignal(peer: c_int, win: Win, stream: CudaStream) -> Status {
    // SAFETY: the caller vouches for the stream.
    unsafe { give(win, stream, || Ok(Order::Wait(Until::Peer(index(peer, "peer")?)))) }
}

/// Waits until a slot of this rank compares so with `value`, and leaves the slot as it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclWinWaitValue(
    slot: usize,
    value: u64,
    cmpOp: CmpOp,
    win: Win,
    stream: CudaStream,
) -> Status {
    let until = || match cmpOp {
        0 => Ok(Until::Equal { slot, value }),
        1 => Ok(Until::AtLeast { slot, value }),
        2 => Ok(Until::AtMost { slot, value }),
        other => Err(invalid(format!("{other} is no ncclCmpOp_t"))),
    };
    // SAFETY: the caller vouches for the stream.
    unsafe { give(win, stream, || until().map(Order::Wait)) }
}

/// Waits until the earlier puts to `peer` have arrived there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclWinFlush(peer: c_int, win: Win, stream: CudaStream) -> Status {
    // SAFETY: the caller vouches for the stream.
    unsafe { give(win, stream, || Ok(Order::Flush(index(peer, "peer")?))) }
}
