//! One-sided communication: a rank writes and reads another's memory, and that rank's program takes no part.
//!
//! ```
//! use oxcl::window::{Options, Signal, Until};
//!
//! let comm = oxcl::Communicator::from_env()?;
//! let (rank, ranks) = (comm.rank(), comm.world_size());
//! let window = comm.allocate_window(1024, &Options::default())?;
//! window.put_signal(&[rank as f32; 4], (rank + 1) % ranks, 0, Signal::Count)?;
//!
//! let (left, mut theirs) = ((rank + ranks - 1) % ranks, [0.0f32; 4]);
//! window.wait(Until::Peer(left))?;
//! window.read(&mut theirs, 0)?;
//! assert_eq!(theirs, [left as f32; 4]);
//! window.free()?;
//! # Ok::<(), oxcl::Error>(())
//! ```
//!
//! A window is bytes, and an offset counts elements of the call's buffer. A rank's puts, gets and signals to one
//! peer take effect in the order made, so a signal is never seen before its data. Calls on the same bytes that no
//! signal or flush orders leave some mix of the values.
//!
//! A call with a device buffer takes its place in that buffer's stream, and returns once it is queued.
//! [`Window::on`] does the same for the calls that have no buffer. A signal or flush that is in no stream first waits
//! for the puts that streams have yet to make to its peer.
//!
//! # No references
//!
//! Peers may write a window at any time, so safe code can only copy from it. The window takes its buffer:
//!
//! ```compile_fail,E0382
//! # let comm = oxcl::Communicator::from_env().unwrap();
//! let weights = vec![0.0f32; 8];
//! let window = comm.create_window(weights, &Default::default()).unwrap();
//! println!("{}", weights[0]);
//! ```
//!
//! It cannot borrow one, because forgetting the window would end the borrow and not the writes:
//!
//! ```compile_fail,E0597
//! # let comm = oxcl::Communicator::from_env().unwrap();
//! let mut weights = vec![0.0f32; 8];
//! std::mem::forget(comm.create_window(&mut weights[..], &Default::default()));
//! ```
//!
//! Nor can it share one:
//!
//! ```compile_fail,E0277
//! # let comm = oxcl::Communicator::from_env().unwrap();
//! let weights = std::sync::Arc::new(vec![0.0f32; 8]);
//! let window = comm.create_window(weights.clone(), &Default::default());
//! ```
//!
//! It lends nothing out, and its address is of no use without `unsafe`:
//!
//! ```compile_fail,E0133
//! # let comm = oxcl::Communicator::from_env().unwrap();
//! let window = comm.allocate_window(8, &Default::default()).unwrap();
//! let first: &u8 = &*window.as_ptr();
//! ```
//!
//! Only [`Window::free`] gives the buffer back, once the one thread that writes it for peers has ended. A failure
//! does not, and it takes the window with it:
//!
//! ```compile_fail,E0382
//! # let comm = oxcl::Communicator::from_env().unwrap();
//! let window = comm.create_window(vec![0.0f32; 8], &Default::default()).unwrap();
//! if window.free().is_err() {
//!     window.free().unwrap();
//! }
//! ```

#![allow(unsafe_code)]

mod life;
mod options;

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::Weak;
use std::time::Duration;

pub use oxcl_core::settings::Location;
use oxcl_core::settings::parse::LONGEST_WAIT;
use oxcl_engine::device::Timeline;
use oxcl_engine::wait::Patience;
use oxcl_engine::window::{self as engine, Access};
pub use oxcl_engine::window::{Signal, Until};

pub use self::options::Options;
use crate::backend::device::{device_for, stream_on};
use crate::cuda::Stream;
use crate::dispatch::Dispatcher;
use crate::{Buffer, BufferMut, Error, Memory, RawBuffer, Result};

/// This rank's handle on memory of which every rank has a part. `B` is the buffer that it was made over.
///
/// Any thread may make calls. Dropping it waits for no peer: a rank that still needs this part gets an error, and
/// calls that streams have not finished abort the communicator.
///
/// ```
/// use oxcl::window::{Options, Signal, Until};
///
/// // Every rank writes its number into its own element of rank 0's vector.
/// let comm = oxcl::Communicator::from_env()?;
/// let window = comm.create_window(vec![u64::MAX; comm.world_size()], &Options::default())?;
/// window.put_signal(&[comm.rank() as u64], 0, comm.rank(), Signal::Count)?;
/// if comm.rank() == 0 {
///     (0..comm.world_size()).try_for_each(|peer| window.wait(Until::Peer(peer)))?;
/// }
/// let numbers = window.free()?;
/// assert!(comm.rank() != 0 || numbers.into_iter().eq(0..comm.world_size() as u64));
/// # Ok::<(), oxcl::Error>(())
/// ```
pub struct Window<B = ()> {
    inner: engine::Window,
    dispatcher: Weak<Dispatcher>,
    options: crate::call::Options,
    patience: Patience,
    buffer: PhantomData<fn() -> B>,
}

impl<B> Window<B> {
    /// Copies `from` into the part of `peer`, at `offset`.
    ///
    /// When this returns, `from` is free, but the data may still be on its way: see [`Window::flush`].
    #[inline]
    pub fn put(&self, from: &(impl Buffer + ?Sized), peer: usize, offset: usize) -> Result<()> {
        // SAFETY: `from` is borrowed until this returns, and a device buffer is used in its stream's order.
        unsafe { self.put_raw(from.raw(), peer, offset, None) }
    }

    /// A [`Window::put`], and then a [`Window::signal`].
    #[inline]
    pub fn put_signal(
        &self,
        from: &(impl Buffer + ?Sized),
        peer: usize,
        offset: usize,
        signal: Signal,
    ) -> Result<()> {
        // SAFETY: as in `put`.
        unsafe { self.put_raw(from.raw(), peer, offset, Some(signal)) }
    }

    /// Fills `into` from the part of `peer`, at `offset`.
    #[inline]
    pub fn get(&self, into: &mut (impl BufferMut + ?Sized), peer: usize, offset: usize) -> Result<()> {
        self.inner.check_usable()?;
        // SAFETY: as in `put`, and the range is checked.
        unsafe {
            let into = into.raw_mut();
            let access = self.check_access(into, peer, offset)?;
            match into.memory {
                Memory::Host => self.inner.get(&access, &self.patience),
                Memory::Device { stream } => {
                    self.inner.queue_get(self.stream(stream, into.data)?, &access, &self.patience)
                }
            }
        }
    }

    /// Copies `from` into this rank's own part.
    pub fn write(&self, from: &(impl Buffer + ?Sized), offset: usize) -> Result<()> {
        self.put(from, self.rank(), offset)
    }

    /// Fills `into` from this rank's own part. With a host buffer, this works even after a failure.
    #[inline]
    pub fn read(&self, into: &mut (impl BufferMut + ?Sized), offset: usize) -> Result<()> {
        // SAFETY: as in `get`.
        unsafe {
            let mut into = into.raw_mut();
            if into.memory != Memory::Host {
                return self.get(&mut into, self.rank(), offset);
            }
            self.inner.check_process()?;
            self.inner.read(&self.check_access(into, self.rank(), offset)?, &self.patience)
        }
    }

    /// Signals `peer`. It sees the signal after the data of this rank's earlier puts to it, so this call waits for
    /// any that are queued on a stream. [`OnStream::signal`] does not.
    #[inline]
    pub fn signal(&self, peer: usize, signal: Signal) -> Result<()> {
        self.inner.check_usable()?;
        self.check_signal(peer, signal)?;
        self.inner.signal(peer, signal, &self.patience)
    }

    /// Waits for a signal. At the window's timeout, the communicator fails.
    #[inline]
    pub fn wait(&self, until: Until) -> Result<()> {
        self.check_wait(until)?;
        self.inner.wait(until, &self.patience)
    }

    /// As [`Window::wait`], with a timeout of its own.
    pub fn wait_within(&self, until: Until, timeout: Duration) -> Result<()> {
        self.check_wait(until)?;
        self.inner.wait(until, &Patience { timeout: timeout.min(LONGEST_WAIT), ..self.patience })
    }

    /// Waits until this rank's puts and signals to `peer` have arrived, puts that are queued on a stream included.
    pub fn flush(&self, peer: usize) -> Result<()> {
        self.shape(peer)?;
        self.flush_some(Some(peer))
    }

    /// As [`Window::flush`], for every rank.
    pub fn flush_all(&self) -> Result<()> {
        self.flush_some(None)
    }

    fn flush_some(&self, peer: Option<usize>) -> Result<()> {
        self.inner.check_usable()?;
        self.inner.flush(peer, &self.patience).map_err(|cause| self.inner.context().health.fail(None, cause))
    }

    /// The value in one of this rank's slots just now. The data in front of that signal can be read.
    pub fn slot(&self, slot: usize) -> Result<u64> {
        self.inner.check_usable()?;
        self.check_slot(self.rank(), slot).map(|()| self.inner.slot(slot))
    }

    /// How many waits for `peer` would return at once.
    pub fn pending_signals(&self, peer: usize) -> Result<u64> {
        self.inner.check_usable()?;
        self.shape(peer).map(|_| self.inner.pending(peer))
    }

    /// Signals, waits and flushes in the order of `stream`.
    pub fn on<'a>(&'a self, stream: &'a Stream) -> OnStream<'a, B> {
        OnStream { window: self, stream: stream.as_raw() as usize, device: Some(stream.0.device()) }
    }

    /// As [`Window::on`], for another library's stream.
    ///
    /// # Safety
    /// `stream` is null, for the default stream, or a `CUstream` or `cudaStream_t` that outlives the result.
    pub unsafe fn on_raw(&self, stream: *mut c_void) -> OnStream<'_, B> {
        OnStream { window: self, stream: stream as usize, device: None }
    }

    /// The length of the part of `rank`.
    pub fn bytes(&self, rank: usize) -> Result<usize> {
        self.shape(rank).map(|(bytes, _)| bytes)
    }

    /// How many slots `rank` has.
    pub fn slots(&self, rank: usize) -> Result<usize> {
        self.shape(rank).map(|(_, slots)| slots)
    }

    /// Where this rank's part lies.
    pub fn location(&self) -> Location {
        if self.inner.device().is_some() { Location::Gpu } else { Location::Cpu }
    }

    /// The first byte of this rank's part, for kernels and foreign code. It is valid while the window lives.
    pub fn as_ptr(&self) -> *mut u8 {
        self.inner.address(self.rank()).unwrap_or(0) as *mut u8
    }

    /// The same for the part of `peer`, if that is mapped here. It stays valid if the peer dies.
    pub fn peer_ptr(&self, peer: usize) -> Result<Option<*mut u8>> {
        self.shape(peer).map(|_| self.inner.address(peer).map(|address| address as *mut u8))
    }

    #[inline]
    fn rank(&self) -> usize {
        self.inner.context().rank()
    }

    #[inline(always)]
    unsafe fn put_raw(
        &self,
        from: RawBuffer,
        peer: usize,
        offset: usize,
        signal: Option<Signal>,
    ) -> Result<()> {
        self.inner.check_usable()?;
        let access = self.check_access(from, peer, offset)?;
        signal.map_or(Ok(()), |signal| self.check_signal(peer, signal))?;
        // SAFETY: the caller vouches for the buffer and its stream, and the range is checked.
        unsafe {
            match from.memory {
                Memory::Host => self.inner.put(&access, signal, &self.patience),
                Memory::Device { stream } => {
                    self.inner.queue_put(self.stream(stream, from.data)?, &access, signal, &self.patience)
                }
            }
        }
    }

    #[inline]
    fn shape(&self, rank: usize) -> Result<(usize, usize)> {
        self.inner.shape(rank).ok_or_else(|| {
            let ranks = self.inner.context().peers.size();
            Error::invalid(format!("rank {rank} is out of range: there are {ranks} ranks"))
        })
    }

    #[inline(always)]
    fn check_access(&self, buffer: RawBuffer, peer: usize, offset: usize) -> Result<Access> {
        let (RawBuffer { data, count, dtype, .. }, (room, _)) = (buffer, self.shape(peer)?);
        if offset
            .checked_add(count)
            .and_then(|end| end.checked_mul(dtype.size()))
            .is_none_or(|end| end > room)
        {
            return Err(Error::invalid(format!(
                "{count} x {dtype} at offset {offset} do not fit the window, which has {room} bytes on rank {peer}"
            )));
        }
        if data.is_null() && count > 0 {
            return Err(Error::invalid("the buffer is null"));
        }
        Ok(Access { peer, offset: offset * dtype.size(), data, bytes: count * dtype.size(), dtype })
    }

    #[inline]
    fn check_slot(&self, rank: usize, slot: usize) -> Result<()> {
        match self.shape(rank)? {
            (_, slots) if slot < slots => Ok(()),
            (_, slots) => {
                Err(Error::invalid(format!("slot {slot} is out of range: rank {rank} has {slots} slots")))
            }
        }
    }

    #[inline]
    fn check_signal(&self, peer: usize, signal: Signal) -> Result<()> {
        match signal {
            Signal::Store { slot, .. } => self.check_slot(peer, slot),
            _ => self.shape(peer).map(drop),
        }
    }

    #[inline]
    fn check_wait(&self, until: Until) -> Result<()> {
        self.inner.check_usable()?;
        until.peer().map_or(Ok(()), |peer| self.shape(peer).map(drop))?;
        until.slot().map_or(Ok(()), |slot| self.check_slot(self.rank(), slot))
    }

    /// The stream of a call whose buffer is at `data`, or has none.
    ///
    /// # Safety
    /// The stream exists while the result is used.
    unsafe fn stream(&self, stream: usize, data: *const u8) -> Result<oxcl_cuda::Stream> {
        let closed = || Error::invalid("the window's communicator has been closed");
        let own = self.inner.device().map_or(std::ptr::null(), |_| self.as_ptr().cast_const());
        let device = device_for([data, own], &self.dispatcher.upgrade().ok_or_else(closed)?.origin)?;
        // SAFETY: the caller's promise.
        self.admit(unsafe { stream_on(device, stream) })
    }

    fn admit(&self, stream: oxcl_cuda::Stream) -> Result<oxcl_cuda::Stream> {
        match self.inner.device() {
            Some(own) if own.ordinal() != stream.device().ordinal() => Err(Error::invalid(format!(
                "the call is on {:?}, but the window on {own:?}",
                stream.device()
            ))),
            _ => Timeline::admit(stream).map(|()| stream),
        }
    }
}

impl<B> std::fmt::Debug for Window<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("Window");
        fields
            .field("number", &self.inner.number())
            .field("location", &self.location())
            .finish_non_exhaustive()
    }
}

/// A window's calls that have no buffer, in one stream's order. Each returns once it is queued.
///
/// A failure that comes later ends the stream's waits, and shows in the next call and in
/// [`Communicator::check`](crate::Communicator::check).
#[derive(Debug)]
pub struct OnStream<'a, B> {
    window: &'a Window<B>,
    stream: usize,
    device: Option<&'static oxcl_cuda::Device>,
}

impl<B> OnStream<'_, B> {
    fn stream(&self) -> Result<oxcl_cuda::Stream> {
        self.window.inner.check_usable()?;
        // SAFETY: the stream outlives `self`.
        unsafe {
            match self.device {
                Some(device) => self.window.admit(stream_on(device, self.stream)),
                None => self.window.stream(self.stream, std::ptr::null()),
            }
        }
    }

    /// Signals `peer` once the stream has come this far.
    pub fn signal(&self, peer: usize, signal: Signal) -> Result<()> {
        self.window.check_signal(peer, signal)?;
        self.window.inner.queue_signal(self.stream()?, peer, signal, &self.window.patience)
    }

    /// Holds the stream until a signal has come.
    pub fn wait(&self, until: Until) -> Result<()> {
        self.window.check_wait(until)?;
        self.window.inner.queue_wait(self.stream()?, until, &self.window.patience)
    }

    /// Holds the stream until its puts and signals to `peer` have arrived.
    pub fn flush(&self, peer: usize) -> Result<()> {
        self.window.shape(peer)?;
        self.window.inner.queue_flush(self.stream()?, Some(peer), &self.window.patience)
    }

    /// As [`OnStream::flush`], for every rank.
    pub fn flush_all(&self) -> Result<()> {
        self.window.inner.queue_flush(self.stream()?, None, &self.window.patience)
    }
}
