//! Moves blocks about in device memory. The host works out where they go, and a kernel takes them there.

use std::sync::Arc;
use std::time::{Duration, Instant};

use oxcl_core::settings;
use oxcl_cuda::{Allocation, Device, OwnedStream, Pieces, Stream};
use oxcl_engine::Context;
use oxcl_engine::wait::{INTERRUPT_INTERVAL, Patience};

use super::blocks::{self, Piece};
use super::request::Sum;
use super::with_room;
use crate::backend::device::{device_for, stream_on};
use crate::dispatch::{Dispatcher, Turn};
use crate::{Cause, Error, RawBuffer, Result};

/// How long a wait for the stream yields before it sleeps, and how long it then sleeps at a time.
const GIVE_WAY: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(100);
/// How long after a failure the stream may take to get past its calls, before the error is given anyway.
const DRAIN: Duration = Duration::from_secs(2);

/// The GPU of one call.
pub(super) struct Gpu {
    /// The caller's stream, for the kernels.
    stream: Stream,
    /// For memory and tables, so that neither waits behind the caller's work.
    pub own: Arc<OwnedStream>,
    /// What queued work uses.
    kept: Vec<Box<dyn Send>>,
}

impl Gpu {
    /// The GPU that holds those of `buffers` that are on `stream`.
    ///
    /// # Safety
    /// The stream exists for as long as the result does.
    pub unsafe fn new(dispatcher: &Dispatcher, stream: usize, buffers: [RawBuffer; 3]) -> Result<Self> {
        let device = device_for([buffers[0].data.cast_const(), buffers[1].data], &dispatcher.origin)?;
        for buffer in buffers.iter().filter(|buffer| buffer.count > 0) {
            let holder = Device::holding(buffer.data as u64)?;
            if let Some(other) = holder.filter(|other| other.ordinal() != device.ordinal()) {
                return Err(Error::invalid(format!("one buffer is on {device:?}, but another on {other:?}")));
            }
        }
        // SAFETY: the caller's promise.
        let stream = unsafe { stream_on(device, stream) };
        Ok(Self { stream, own: Arc::new(OwnedStream::new(device)?), kept: Vec::new() })
    }

    /// Waits for the caller's stream. Calls that hold it up have deadlines of their own.
    fn wait(&self, context: &Context, patience: Patience) -> Result<()> {
        let (start, mut next_look, mut failed_at) = (Instant::now(), INTERRUPT_INTERVAL, None);
        while !self.stream.is_idle()? {
            let waited = start.elapsed();
            if waited > next_look {
                next_look = waited + INTERRUPT_INTERVAL;
                patience.look_up(context);
            }
            if context.health.has_failed() && waited > *failed_at.get_or_insert(waited) + DRAIN {
                return context.health.result();
            }
            if waited < GIVE_WAY { std::thread::yield_now() } else { std::thread::sleep(NAP) }
        }
        Ok(())
    }

    /// A copy of `places`, which holds `i64`, as it is once the caller's stream has caught up.
    ///
    /// # Safety
    /// `places` is valid device memory.
    pub unsafe fn read(&self, context: &Context, patience: Patience, places: RawBuffer) -> Result<Vec<i64>> {
        let mut copy = with_room(places.count)?;
        copy.resize(places.count, 0);
        self.wait(context, patience)?;
        // SAFETY: both hold this many bytes.
        unsafe { self.own.copy_now(copy.as_mut_ptr() as u64, places.data as u64, size_of_val(&copy[..])) }?;
        context.health.result().map(|()| copy)
    }

    /// Memory that any stream may use at once.
    pub fn allocate(&self, bytes: usize) -> Result<Arc<Allocation>> {
        let memory = Allocation::new(self.own.clone(), bytes)?;
        self.own.synchronize().map(|()| Arc::new(memory))
    }

    /// Holds `resource` until the caller's stream is done with the call.
    pub fn keep(&mut self, resource: impl Send + 'static) {
        self.kept.push(Box::new(resource));
    }

    /// Writes the sum to `output`, packed or else `spread` to its places, and waits for the stream.
    ///
    /// # Safety
    /// The values and the output are valid memory on this GPU, and apart. The output has room for the result.
    pub unsafe fn sum(
        mut self,
        turn: &mut Turn<'_>,
        sum: &Sum,
        output: RawBuffer,
        spread: bool,
    ) -> Result<(), Cause> {
        let context = &turn.dispatcher.context;
        // SAFETY: the caller's promise, and what else the work uses is kept until the stream is done.
        let queued = unsafe { self.queue(turn, sum, output, spread) };
        // Only a failure that has been reported lets the stream out of its waits.
        queued.unwrap_or_else(|cause| context.health.report(None, cause));
        if let Err(error) = self.wait(context, turn.patience) {
            std::mem::forget(self.kept);
            context.health.report(None, Cause::broken(context.rank(), error));
        }
        context.health.check()
    }

    unsafe fn queue(
        &mut self,
        turn: &mut Turn<'_>,
        sum: &Sum,
        output: RawBuffer,
        spread: bool,
    ) -> Result<(), Cause> {
        let context = &turn.dispatcher.context;
        let own_fault = |error| Cause::broken(context.rank(), error);
        let shape =
            [&settings::SPARSE_BLOCKS, &settings::SPARSE_THREADS].map(|setting| context.config.get(setting));
        let mut pieces = Pieces::new(output.dtype);
        sum.blocks.pieces(&sum.union, |Piece { target, len, sources }| pieces.add(target, len, sources));
        let packing = Arc::new(pieces.upload(&self.own).map_err(own_fault)?);
        self.keep(packing.clone());

        // All memory is had before the ranks meet, because the driver may wait for other streams to get it.
        let (mut packed, mut spreading, count) = (output, None, blocks::covered(&sum.union));
        if spread && count < output.count {
            let (mut pieces, mut source) = (Pieces::new(output.dtype), 0);
            for &[start, end] in &sum.union {
                pieces.add(start, end - start, &[source]);
                source += end - start;
            }
            spreading = Some(Arc::new(pieces.upload(&self.own).map_err(own_fault)?));
            let memory = self.allocate(count * output.dtype.size()).map_err(own_fault)?;
            packed = RawBuffer { data: memory.address() as *mut u8, count, ..output };
            self.keep((memory, spreading.clone()));
        }
        let fill = |scatter: &oxcl_cuda::Scatter, into: RawBuffer, from: RawBuffer| {
            // SAFETY: the pieces were made for these two buffers, which the caller vouches for or `self` keeps.
            unsafe {
                self.stream.zero(into.data as u64, into.count * into.dtype.size())?;
                scatter.launch(self.stream, into.data as u64, from.data as u64, shape)
            }
        };
        fill(&packing, packed, sum.values).map_err(own_fault)?;
        sum.all_reduce(turn, packed)?;
        spreading.map_or(Ok(()), |spreading| fill(&spreading, output, packed)).map_err(own_fault)
    }
}
