//! Making and freeing a window, each of which is one numbered collective.

use std::marker::PhantomData;
use std::sync::Arc;

use oxcl_cuda::Device;
use oxcl_engine::device::Timeline;
use oxcl_engine::window::{self as engine, Prepared};

use super::{Location, Options, Window};
use crate::backend::device::{device_for, stream_on};
use crate::call::Request;
use crate::pending::Parked;
use crate::turn::Turn;
use crate::{BufferMut, Call, CallKind, Cause, Communicator, DataType, Error, Memory, Result, Signature};

/// Every rank's `own`, as one step of a call of this `kind`.
fn share<const N: usize>(turn: &mut Turn<'_>, kind: CallKind, own: [u64; N]) -> Result<Vec<[u64; N]>, Cause> {
    let (rank, ranks) = (turn.dispatcher.context.rank(), turn.dispatcher.context.peers.size());
    let mut all = vec![[0; N]; ranks];
    let mut call = Call::all_gather(&own, all.as_flattened_mut());
    let request = Request::new(&call.spec, (call.locate)(&mut call.buffers), rank, ranks);
    // SAFETY: `call` borrows both buffers until after this.
    unsafe { turn.step(kind, &request.map_err(|error| Cause::broken(rank, error))?) }?;
    Ok(all)
}

impl Communicator {
    /// Makes a window in which this rank's part is `bytes` zeros. Every rank makes this call or
    /// [`Communicator::create_window`], and their sizes may differ.
    ///
    /// Inside a host, ranks map each other's allocated parts, so this is the faster kind.
    pub fn allocate_window(&self, bytes: usize, options: &Options) -> Result<Window> {
        self.check()?;
        let device = match (options.chosen_location(&self.config().inherit()), options.device) {
            (Location::Gpu, Some(ordinal)) => Some(Device::open(ordinal)?),
            (Location::Gpu, None) => Some(device_for([std::ptr::null(); 2], &self.dispatcher.origin)?),
            _ => None,
        };
        // SAFETY: no memory is given.
        unsafe { self.make_window(engine::Memory::Allocated(device), bytes, options) }
    }

    /// Makes a window in which this rank's part is `buffer`, in host or device memory. A thread of the library
    /// serves it to the other ranks. Every rank makes this call or [`Communicator::allocate_window`].
    ///
    /// The window owns the buffer until [`Window::free`] gives it back, and an error here drops it. For device
    /// memory, this call waits for the buffer's stream.
    /// With a [`RawBuffer`](crate::RawBuffer), the memory stays the caller's.
    pub fn create_window<B: BufferMut + Send + 'static>(
        &self,
        buffer: B,
        options: &Options,
    ) -> Result<Window<B>> {
        self.check()?;
        let mut owner = Parked::new(buffer);
        // SAFETY: the buffer is parked, and nothing borrows it until the window has ended.
        let raw = unsafe { owner.get().raw_mut() };
        let bytes = raw.count.saturating_mul(raw.dtype.size());
        if raw.data.is_null() && bytes > 0 {
            return Err(Error::invalid("the window's buffer is null"));
        }
        let stream = match raw.memory {
            Memory::Host => None,
            Memory::Device { stream } => {
                let device = device_for([raw.data.cast_const(); 2], &self.dispatcher.origin)?;
                // SAFETY: the buffer vouches for its stream during this call.
                let stream = unsafe { stream_on(device, stream) };
                Timeline::admit(stream).map(|()| Some(stream))?
            }
        };
        let memory = engine::Memory::Given { data: raw.data, stream, owner: Box::new(owner) };
        // SAFETY: the owner has those bytes to itself.
        unsafe { self.make_window(memory, bytes, options) }
    }

    /// # Safety
    /// As for [`Prepared::new`].
    unsafe fn make_window<B>(
        &self,
        memory: engine::Memory,
        bytes: usize,
        options: &Options,
    ) -> Result<Window<B>> {
        let (dispatcher, kind) = (&self.dispatcher, CallKind::CreateWindow);
        let slots = options.chosen_slots(&self.config().inherit())?;
        // SAFETY: the caller's promise.
        let prepared = unsafe { Prepared::new(&dispatcher.context, memory, bytes, slots) }?;
        let inner =
            dispatcher.turn(&options.call).record(Signature::new(kind, DataType::U64, 0), |turn| {
                prepared.connect(&dispatcher.context, turn.seq(), turn.patience, |own| share(turn, kind, own))
            })?;
        Ok(Window {
            inner,
            dispatcher: Arc::downgrade(dispatcher),
            options: options.call,
            patience: dispatcher.patience(&options.call),
            buffer: PhantomData,
        })
    }
}

impl<B> Window<B> {
    pub(crate) fn erase(self) -> Window {
        let Self { inner, dispatcher, options, patience, .. } = self;
        Window { inner, dispatcher, options, patience, buffer: PhantomData }
    }
}

impl<B: 'static> Window<B> {
    /// Waits until all calls on the window have finished on every rank, ends it, and gives back its buffer.
    /// Every rank makes this call.
    ///
    /// After an error the window is gone too, and its buffer is dropped. [`Window::read`] can save it first.
    pub fn free(self) -> Result<B> {
        self.inner.check_usable()?;
        let closed = || Error::invalid("the window's communicator has been closed");
        let (dispatcher, kind) = (self.dispatcher.upgrade().ok_or_else(closed)?, CallKind::FreeWindow);
        let (rank, number) = (dispatcher.context.rank(), self.inner.number());
        dispatcher.turn(&self.options).record(Signature::new(kind, DataType::U64, number), |turn| {
            self.inner.drain(self.patience)?;
            self.inner.flush(None, &self.patience)?;
            let numbers = share(turn, kind, [number])?;
            let Some(odd) = numbers.iter().position(|&[theirs]| theirs != number) else { return Ok(()) };
            let side = |rank: usize| {
                let mut call = Signature::new(kind, DataType::U64, numbers[rank][0]);
                call.seq = turn.seq();
                (rank, call)
            };
            Err(Cause::mismatch([side(rank), side(odd)]))
        })?;
        // An allocated window has no owner, and an erased one drops its own. The `B` of both is `()`.
        let owner = self.inner.into_owner().filter(|owner| owner.is::<Parked<B>>());
        let owner = owner.unwrap_or_else(|| Box::new(Parked::new(())));
        Ok(owner.downcast::<Parked<B>>().expect("no stream is busy, so the owner is there").into_inner())
    }
}
