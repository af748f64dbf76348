//! A call on raw buffers, of one type whatever its kind.

#![allow(unsafe_code)]

use std::time::Duration;

use oxcl_cuda::Device;

use crate::backend::device::stream_on;
use crate::call::Spec;
use crate::tuning::Query;
use crate::{Call, CallKind, Communicator, Error, Memory, RawBuffer, Result};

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
}

impl RawCall {
    /// # Safety
    /// The buffers of `call` are [`RawBuffer`]s in `place`, whose streams exist whenever the call is made.
    pub unsafe fn new<B: Copy>(mut call: Call<B>, place: Place) -> Self {
        Self { buffers: (call.locate)(&mut call.buffers), spec: call.spec, place }
    }

    pub(super) fn into_call(self) -> Call<[RawBuffer; 2]> {
        Call { buffers: self.buffers, locate: |buffers| *buffers, spec: self.spec }
    }

    pub(super) fn is_transfer(&self) -> bool {
        matches!(self.spec.kind, CallKind::Send | CallKind::Recv)
    }

    pub(super) fn check(&self, comm: &Communicator) -> Result<()> {
        comm.dispatcher.check(&self.spec, self.buffers).map(drop)
    }

    /// What the cost model expects. It takes a send or receive for a broadcast between two ranks.
    pub(super) fn estimate(&self, comm: &Communicator) -> Result<Duration> {
        let request = comm.dispatcher.check(&self.spec, self.buffers)?;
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
