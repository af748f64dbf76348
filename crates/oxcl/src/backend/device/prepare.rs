//! Setting a communicator's GPU up before its first call there.

use std::ffi::c_int;

use oxcl_core::settings::{self, Config};
use oxcl_cuda::Device;
use oxcl_engine::Work;
use oxcl_engine::wait::Patience;
use oxcl_nccl_sys::{Comm, Nccl, Status};

use super::{Devices, Gpu};
use crate::backend::nccl::{Handle, NcclBackend};
use crate::call::{Options, Request};
use crate::dispatch::Dispatcher;
use crate::{Backend, Call, CallKind, Cause, Communicator, DataType, Error, Result, Signature};

/// The kinds of call on device memory that a hint can route.
const KINDS: [CallKind; 8] = [
    CallKind::AllReduce,
    CallKind::Broadcast,
    CallKind::Reduce,
    CallKind::AllGather,
    CallKind::ReduceScatter,
    CallKind::AllToAll,
    CallKind::Gather,
    CallKind::Scatter,
];

fn on_device(kind: CallKind) -> Signature {
    let mut call = Signature::new(kind, DataType::U8, 0);
    call.device = true;
    call
}

impl Communicator {
    /// Sets up the backends that calls on the GPU with this number will go to, so that the first of them does
    /// not wait on the host. [Queued](Call::queued) sends and receives need that, and so does a graph capture
    /// that no call comes before.
    ///
    /// Every rank makes this call, which is recorded as a barrier on the GPU. Repeating it does nothing.
    pub fn prepare(&self, gpu: usize) -> Result<()> {
        self.prepare_with(gpu, None)
    }

    /// The GPU that it has been [prepared](Communicator::prepare) for.
    pub fn prepared_device(&self) -> Option<usize> {
        self.dispatcher.prepared.get().copied()
    }

    /// `inherited` is this rank's part of an NCCL communicator that a split has made.
    pub(crate) fn prepare_with(&self, gpu: usize, inherited: Option<Handle>) -> Result<()> {
        let dispatcher = &*self.dispatcher;
        dispatcher.check_usable()?;
        let (device, mut barrier) = (Device::open(gpu)?, Call::barrier());
        let request = Request::new(&barrier.spec, (barrier.locate)(&mut barrier.buffers), 0, 1)?;
        let mut turn = dispatcher.turn(&Options::default());
        if let Some(own) = dispatcher.context.device().filter(|own| own.ordinal() != gpu) {
            return Err(Error::invalid(format!(
                "this communicator's collectives run on {own:?}, not {device:?}"
            )));
        }
        if dispatcher.prepared.get().is_none() {
            turn.record(on_device(CallKind::Barrier), |turn| {
                let (route, mut call) = (dispatcher.planner.route(&request), request.signature);
                call.seq = turn.seq();
                let work = crate::routing::work(&request, call, &route, turn.patience);
                turn.runners.devices.prepare(dispatcher, device, &work, inherited)
            })?;
            dispatcher.prepared.get_or_init(|| gpu);
        }
        Ok(())
    }

    /// Lets `call` use NCCL's own communicator, between two calls. `None` if NCCL has not been set up.
    pub(crate) fn with_nccl(
        &self,
        what: &str,
        call: impl FnOnce(&Nccl, Comm) -> Status,
    ) -> Result<Option<Status>> {
        self.dispatcher.check_usable()?;
        let mut turn = self.dispatcher.turn(&Options::default());
        let (timeout, gpu) = (turn.patience.timeout, &mut turn.runners.devices.gpu);
        let Some(Gpu { nccl: Some(nccl), timeline, .. }) = gpu else { return Ok(None) };
        let status = nccl.lend(timeline, what, timeout, call);
        status.map(Some).map_err(|cause| self.dispatcher.context.health.fail(None, cause))
    }
}

impl Devices {
    fn prepare(
        &mut self,
        dispatcher: &Dispatcher,
        device: &'static Device,
        work: &Work<'_>,
        inherited: Option<Handle>,
    ) -> Result<(), Cause> {
        let gpu = match &mut self.gpu {
            Some(gpu) => gpu,
            gpu => gpu.insert(Gpu::new(&self.context, device, work)?),
        };
        gpu.drain(work.patience)?;
        if let Some(handle) = inherited {
            gpu.nccl = Some(NcclBackend::around(handle, &gpu.timeline)?);
        }
        let choose = |gpu: &mut Gpu, kind| {
            let call = on_device(kind);
            let wanted = dispatcher.planner.backend(&call).or(dispatcher.backend);
            if gpu.considers_nccl(wanted) {
                gpu.ask_abilities(work)?;
            }
            Ok::<_, Cause>(gpu.choose(&call, wanted))
        };
        for kind in KINDS {
            let backend = choose(gpu, kind)?;
            gpu.set_up(backend, &self.origin, work)?;
        }
        gpu.transfers_by = Some(match choose(gpu, CallKind::Send)? {
            Backend::Nccl => gpu.set_up(Backend::Nccl, &self.origin, work).map(|()| Backend::Nccl),
            _ => gpu.open_gate().map(|()| Backend::Native),
        }?);
        Ok(())
    }

    /// Has NCCL split its communicator too, if it is set up and can. All ranks call this together. Each gives
    /// the `members` of its new communicator, if it joins one, and that one's settings.
    pub fn split(
        &mut self,
        members: &[usize],
        config: &Config,
        patience: Patience,
    ) -> Result<Option<Handle>, Cause> {
        let Some(gpu) = self.gpu.as_mut().filter(|gpu| gpu.abilities.is_some_and(|all| all.split())) else {
            return Ok(None);
        };
        // NCCL must have no call under way.
        gpu.drain(patience)?;
        let is_wanted =
            config.get(&settings::BACKEND).map_or(members.len() > 1, |named| named == Backend::Nccl);
        let place = members.iter().position(|&rank| rank == self.context.rank()).filter(|_| is_wanted);
        let color_and_key = place.map(|place| (members[0] as c_int, place as c_int));
        gpu.nccl.as_ref().map_or(Ok(None), |nccl| nccl.split(&gpu.timeline, color_and_key, config, patience))
    }
}
