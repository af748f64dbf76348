//! Sends and receives that take their place in a stream, by NCCL or by the engine's gate.

use std::sync::Arc;

use oxcl_engine::Completion;
use oxcl_engine::device::{Admitted, Gate};
use oxcl_engine::p2p::{PointToPoint, Transfer};

use super::{Devices, Gpu};
use crate::backend::nccl::{Op, stand_in_for};
use crate::call::Request;
use crate::{Backend, Cause, Error, Result};

impl Devices {
    /// The backend of a queued send or receive, or why it cannot be made. Both ends come to the same one,
    /// whichever collectives either has made by then. `hinted` is the backend that a hint names.
    pub fn transfer_backend(&self, request: &Request<'_>, hinted: Option<Backend>) -> Result<Backend> {
        let (spec, gpu) = (request.spec, self.gpu.as_ref());
        let backend = match (spec.options.backend, gpu.and_then(|gpu| gpu.transfers_by)) {
            (Some(Backend::Nccl), _) if gpu.is_some_and(|gpu| gpu.nccl.is_some()) => Backend::Nccl,
            (Some(Backend::Nccl), _) => {
                return Err(Error::invalid(
                    "NCCL is not set up, and a send or receive cannot do that: first make a collective by nccl",
                ));
            }
            (_, None) => {
                return Err(Error::invalid(
                    "a queued send or receive needs a communicator that has been prepared for its GPU",
                ));
            }
            // NCCL has no tags.
            (None, Some(backend)) if spec.tag == 0 && hinted.is_none_or(|hinted| hinted == backend) => {
                backend
            }
            _ => Backend::Native,
        };
        if backend != Backend::Nccl && request.is_captured() {
            return Err(Admitted::capture_refusal());
        }
        Ok(backend)
    }

    /// Queues `transfers`, which progress together. Those for NCCL are held back until the next flush.
    ///
    /// # Safety
    /// Their buffers are as [`RawBuffer::new`](crate::RawBuffer::new) requires, and each backend is from
    /// [`Devices::transfer_backend`]. `by` is there if any is not NCCL.
    pub unsafe fn queue_transfers(
        &mut self,
        transfers: &[(Backend, Transfer, Admitted)],
        by: Option<&Arc<PointToPoint>>,
    ) -> Result<(), Cause> {
        let Some(gpu) = &mut self.gpu else { return Ok(()) };
        let mut native = Vec::new();
        for &(backend, transfer, on) in transfers {
            match &mut gpu.nccl {
                Some(nccl) if backend == Backend::Nccl => {
                    let call = nccl.number(&transfer);
                    self.context.record_queued_transfer(call, transfer.data);
                    // SAFETY: the caller's promise.
                    unsafe { nccl.add(Op::transfer(call, transfer.data), on, transfer.patience.timeout) };
                }
                _ => native.push((transfer, on)),
            }
        }
        match by.filter(|_| !native.is_empty()) {
            // SAFETY: the caller's promise.
            Some(by) if gpu.sites.has_siblings(self.context.rank()) => unsafe { gpu.run_now(&native, by) },
            // SAFETY: as above.
            Some(by) => unsafe { gpu.queue(&native, by) },
            None => Ok(()),
        }
    }
}

impl Gpu {
    pub(super) fn open_gate(&mut self) -> Result<(), Cause> {
        let rank = self.timeline.context().rank();
        if self.gate.is_none() {
            self.gate = Some(Gate::new(&self.timeline).map_err(|error| Cause::broken(rank, error))?);
        }
        Ok(())
    }

    unsafe fn queue(&mut self, all: &[(Transfer, Admitted)], by: &Arc<PointToPoint>) -> Result<(), Cause> {
        self.open_gate()?;
        let (gate, timeline) = (self.gate.as_mut().expect("it has just been opened"), &mut self.timeline);
        let (rank, mut streams) = (timeline.context().rank(), Vec::new());
        all.iter().for_each(|(_, on)| on.join(&mut streams));
        let mut call = stand_in_for(all.iter().map(|(transfer, _)| transfer.signature(0)));
        call.device = true;
        let transfers = all.iter().map(|&(transfer, _)| transfer).collect();
        // SAFETY: the caller vouches for the buffers, whose streams all wait for this one.
        let run = || unsafe { gate.run(timeline, streams[0], call, by, transfers) };
        streams[0].standing_for(&streams[1..], run).map_err(|error| Cause::broken(rank, error))?
    }

    /// Ranks that share a process and a GPU may share a stream or its hardware queue, where a wait could hold up
    /// the very copy that would end it. So this thread waits instead.
    unsafe fn run_now(&self, all: &[(Transfer, Admitted)], by: &PointToPoint) -> Result<(), Cause> {
        let (context, mut begun) = (self.timeline.context(), Vec::new());
        for &(transfer, on) in all {
            let done = Completion::new();
            // SAFETY: the caller vouches for the buffer, and this waits for `done`. An error fails the communicator.
            if unsafe { by.start_after(on.stream, transfer, done.clone()) }.is_err() {
                break;
            }
            begun.push((transfer.patience, done));
        }
        let succeeded =
            begun.iter().filter(|(patience, done)| patience.until_finished(context, done).is_ok());
        if succeeded.count() == all.len() { Ok(()) } else { context.health.check() }
    }
}
