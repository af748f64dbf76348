//! Queues the sends and receives that have a place in a stream, alone or with a group's collectives.

use crate::call::Request;
use crate::turn::Turn;
use crate::{Backend, Result};

impl Turn<'_> {
    /// Gives sends and receives that [are in a stream](Request::is_in_stream) one place there.
    ///
    /// # Safety
    /// As for [`Turn::run`].
    unsafe fn queue_transfers(&mut self, requests: &[&Request<'_>]) -> Result<()> {
        let (dispatcher, devices) = (self.dispatcher, &mut self.runners.devices);
        let health = &dispatcher.context.health;
        let mut transfers = Vec::with_capacity(requests.len());
        for request in requests {
            if let (Some(transfer), Some(on)) = (dispatcher.as_transfer(request), request.on) {
                transfers.push((
                    devices.transfer_backend(request, dispatcher.planner.backend(&request.signature))?,
                    transfer,
                    on,
                ));
            }
        }
        let is_native = transfers.iter().any(|(backend, ..)| *backend != Backend::Nccl);
        let by = is_native.then(|| dispatcher.transfers()).transpose()?;
        health.result()?;
        // SAFETY: the caller vouches for the buffers.
        unsafe { devices.queue_transfers(&transfers, by) }.map_err(|cause| health.fail(None, cause))
    }

    /// Queues one such send or receive.
    ///
    /// # Safety
    /// As for [`Turn::run`].
    pub(super) unsafe fn queue_transfer(&mut self, request: &Request<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue_transfers(&[request]) }?;
        let devices = &mut self.runners.devices;
        let mut outcome = devices.flush();
        if !request.is_captured() {
            outcome = outcome.and_then(|()| devices.notify(&mut self.done, request.status()));
        }
        outcome.map_err(|cause| self.dispatcher.context.health.fail(None, cause))?;
        // Nothing is left to wait for, and the program has no handle yet, so this runs none of its code.
        self.done.take().into_iter().for_each(|done| done.finish(Ok(request.status())));
        Ok(())
    }

    /// Runs a group's collectives in order, after its queued sends and receives. Those that follow each other to
    /// NCCL go there as one of its groups.
    ///
    /// # Safety
    /// As for [`Turn::run`].
    pub unsafe fn run_together(&mut self, requests: &[&Request<'_>]) -> Result<()> {
        let (transfers, collectives): (Vec<_>, Vec<_>) =
            requests.iter().partition(|request| request.is_transfer());
        self.runners.devices.hold(true);
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            self.queue_transfers(&transfers).and_then(|()| {
                collectives.into_iter().try_for_each(|request| {
                    self.patience = self.dispatcher.patience(&request.spec.options);
                    self.run(request, None)
                })
            })
        };
        self.runners.devices.hold(false);
        let flushed = self.runners.devices.flush();
        outcome.and_then(|()| flushed.map_err(|cause| self.dispatcher.context.health.fail(None, cause)))
    }
}
