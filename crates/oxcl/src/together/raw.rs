//! A call on raw buffers, of one type whatever its kind.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::time::Duration;

use oxcl_cuda::Device;

use crate::backend::device::stream_on;
use crate::call::Spec;
use crate::tuning::Query;
use crate::{Call, CallKind, Communicator, DataType, Error, Memory, RawBuffer, ReduceOp, Result, Scalar};

/// `cudaStreamPerThread`
const STREAM_OF_THE_THREAD: usize = 2;

/// Where some work's buffers are, and the stream that the program gave with them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Place {
    /// Where the buffers are.
    pub memory: Memory,
    /// For host buffers, a GPU and its stream, which may still be writing them.
    pub after: Option<(usize, usize)>,
}

impl Place {
    /// For work that has no buffers.
    pub const NOWHERE: Self = Self { memory: Memory::Host, after: None };

    /// Whether the stream would be another one on another thread.
    pub(super) fn is_tied_to_thread(&self) -> bool {
        self.memory == Memory::Device { stream: STREAM_OF_THE_THREAD }
            || self.after.is_some_and(|(_, stream)| stream == STREAM_OF_THE_THREAD)
    }

    /// Waits until the stream has done with the host buffers.
    pub fn catch_up(&self) -> Result<()> {
        let Some((gpu, stream)) = self.after else { return Ok(()) };
        let device = Device::open(gpu)?;
        // SAFETY: whoever made the buffers vouches for their stream.
        let stream = unsafe { stream_on(device, stream) };
        if stream.is_capturing(&device.enter()?)? {
            return Err(Error::invalid("a call on host memory cannot be captured in a CUDA graph"));
        }
        stream.synchronize()
    }
}

/// A call that can be kept, and made again.
#[derive(Debug, Clone)]
pub struct RawCall {
    buffers: [RawBuffer; 2],
    spec: Spec,
    pub(super) place: Place,
    late_factor: Option<(usize, ReadFactor)>,
}

/// Reads a factor of a given type from host memory.
type ReadFactor = unsafe fn(*const c_void, DataType) -> Scalar;

impl RawCall {
    /// # Safety
    /// The buffers of `call` are [`RawBuffer`]s in `place`, whose streams exist whenever the call is made.
    pub unsafe fn new<B: Copy>(mut call: Call<B>, place: Place) -> Self {
        Self { buffers: (call.locate)(&mut call.buffers), spec: call.spec, place, late_factor: None }
    }

    /// Has a pre-multiplied sum `read` its factor at `address` each time that it is made.
    ///
    /// # Safety
    /// `read` may be called on `address` whenever the call is made.
    pub unsafe fn factor_on_host(self, address: usize, read: ReadFactor) -> Self {
        Self { late_factor: Some((address, read)), ..self }
    }

    /// Marks a collective as [registered](Call::registered) if its buffers are. One that only the root has is
    /// left out, because all ranks must come to the same answer.
    #[inline]
    pub fn registered_if(mut self, is_registered: impl Fn(Range<usize>) -> bool) -> Self {
        let buffers = match self.spec.kind {
            CallKind::Send | CallKind::Recv => return self,
            CallKind::Reduce | CallKind::Gather => &self.buffers[..1],
            CallKind::Broadcast | CallKind::Scatter => &self.buffers[1..],
            _ => &self.buffers[..],
        };
        self.spec.options.registered = buffers.iter().all(|buffer| {
            let (start, bytes) = (buffer.data.addr(), buffer.count.saturating_mul(buffer.dtype.size()));
            bytes > 0 && is_registered(start..start.saturating_add(bytes))
        });
        self
    }

    pub(super) fn into_call(mut self) -> Call<[RawBuffer; 2]> {
        if let Some((address, read)) = self.late_factor {
            // SAFETY: the promise made to `factor_on_host`.
            self.spec.op = ReduceOp::PreMulSum(unsafe { read(address as *const _, self.buffers[0].dtype) });
        }
        Call { buffers: self.buffers, locate: |buffers| *buffers, spec: self.spec }
    }

    pub(super) fn is_transfer(&self) -> bool {
        matches!(self.spec.kind, CallKind::Send | CallKind::Recv)
    }

    /// Whether it can be captured depends on its backend, so that is told only when its group runs.
    pub(super) fn check(&self, comm: &Communicator) -> Result<()> {
        comm.dispatcher.admit(&self.spec, self.buffers).map(drop)
    }

    /// What the cost model expects. It takes a send or receive for a broadcast between two ranks.
    pub(super) fn estimate(&self, comm: &Communicator) -> Result<Duration> {
        let request = comm.dispatcher.admit(&self.spec, self.buffers)?;
        let call = request.signature;
        let query = match self.is_transfer() {
            true => {
                let hosts = comm.dispatcher.context.topology.hosts();
                let host_of = |rank: usize| hosts.iter().position(|host| host.contains(&(rank as u32)));
                let is_far = host_of(comm.rank()) != self.spec.rank.and_then(host_of);
                Query::new(CallKind::Broadcast, request.bytes).ranks(2, 1 + usize::from(is_far))
            }
            false => Query::new(call.kind, request.bytes),
        };
        let predicted = comm.explain(&query.dtype(call.dtype).device(call.device))?.predicted_us;
        Ok(Duration::try_from_secs_f64(predicted / 1e6).unwrap_or(Duration::MAX))
    }
}
