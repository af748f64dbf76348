//! Routes calls on device memory to a backend, and sets each up inside the first collective that needs it.

mod admit;
mod prepare;
mod transfers;

use std::path::Path;
use std::sync::Arc;

use oxcl_core::settings::{self, Config};
use oxcl_cuda::{Device, Stream};
use oxcl_engine::device::{Admitted, DeviceExecutor, Exchanger, Gate, Gathering, Sites, Ticket, Timeline};
use oxcl_engine::wait::Patience;
use oxcl_engine::{Completion, Context, Work};
use oxcl_nccl_sys::Nccl;

pub(crate) use self::admit::admit;
use super::Runner;
use super::gloo::{self, GlooBackend};
use super::nccl::{Abilities, NcclBackend, Op};
use crate::builder::Origin;
use crate::call::Request;
use crate::{Backend, Cause, Error, Memory, Result, Signature, Status};

pub(super) fn load_nccl(config: &Config) -> Result<&'static Nccl> {
    let path = config.get(&settings::NCCL_LIBRARY);
    Nccl::load(path.as_deref().map(Path::new)).map_err(nccl_unavailable)
}

fn nccl_unavailable(reason: impl ToString) -> Error {
    Error::Unavailable { what: "NCCL".to_owned(), reason: reason.to_string() }
}

pub(super) fn nccl_availability(config: &Config) -> Result<String> {
    let nccl = load_nccl(config)?;
    Device::count().map_err(nccl_unavailable)?;
    Ok(format!("NCCL {}, from {}", nccl.version, nccl.path.display()))
}

/// The GPU of a call with these buffers. If they do not tell, the one that the thread uses, or the rank's.
pub(crate) fn device_for(addresses: [*const u8; 2], origin: &Origin) -> Result<&'static Device> {
    for address in addresses.into_iter().filter(|address| !address.is_null()) {
        if let Some(device) = Device::holding(address as u64)? {
            return Ok(device);
        }
    }
    Device::in_use()?.map_or_else(|| Device::open(origin.local_rank % Device::count()?), Ok)
}

/// # Safety
/// As for [`Stream::from_raw`].
pub(crate) unsafe fn stream_on(device: &'static Device, stream: usize) -> Stream {
    // SAFETY: the caller's promise.
    unsafe { Stream::from_raw(device, stream as *mut _) }
}

/// The device side of one communicator. It touches no GPU until the first call on device memory.
pub(crate) struct Devices {
    context: Arc<Context>,
    origin: Origin,
    gpu: Option<Gpu>,
    /// Whether calls for NCCL are held back, to go to it as one group.
    is_holding: bool,
}

/// The GPU of the communicator's first device call, and the backends that have been set up on it.
struct Gpu {
    sites: Sites,
    native: Option<DeviceExecutor>,
    gloo: Option<DeviceExecutor>,
    nccl: Option<NcclBackend>,
    gate: Option<Gate>,
    /// Whether `auto` would have NCCL run what it can.
    favours_nccl: bool,
    /// What every rank's NCCL can do, once that has been asked.
    abilities: Option<Abilities>,
    /// Once it is prepared, the backend of its queued sends and receives.
    transfers_by: Option<Backend>,
    in_hand: InHand,
    /// Last, because dropping it frees what the others use.
    timeline: Timeline,
}

/// What [`Devices::route`] has settled for the next [`Runner::run`].
#[derive(Clone, Copy)]
struct InHand {
    backend: Backend,
    /// `None` for a barrier.
    on: Option<Admitted>,
    factor_at: Option<u64>,
    is_held: bool,
}

impl Devices {
    pub fn new(context: Arc<Context>, origin: Origin) -> Self {
        Self { context, origin, gpu: None, is_holding: false }
    }

    /// The runner for `work`, after any set-up that it needs. `wanted` is the backend that the user named.
    #[inline]
    pub fn route(
        &mut self,
        request: &Request<'_>,
        work: &Work<'_>,
        wanted: Option<Backend>,
    ) -> Result<&mut dyn Runner, Cause> {
        let (context, origin) = (&self.context, &self.origin);
        let own_fault = |error| Cause::broken(context.rank(), error);
        let on = match (request.on, request.input.memory) {
            // A step of another call has not been through `admit`.
            (None, Memory::Device { .. }) => Some(admit(context, origin, request).map_err(own_fault)?),
            (on, _) => on,
        };
        let gpu = match &mut self.gpu {
            Some(gpu) => gpu,
            gpu => {
                let device =
                    on.map_or_else(|| device_for([std::ptr::null(); 2], origin), |on| Ok(on.stream.device()));
                gpu.insert(Gpu::new(context, device.map_err(own_fault)?, work)?)
            }
        };
        // `admit` cannot know the GPU while another thread makes the first call.
        let own = gpu.timeline.device();
        if let Some(other) = on.map(|on| on.stream.device()).filter(|other| other.ordinal() != own.ordinal())
        {
            let message =
                format!("it passed a buffer on {other:?}, but its first device call was on {own:?}");
            return Err(Cause::broken(context.rank(), message));
        }
        if gpu.considers_nccl(wanted) {
            gpu.ask_abilities(work)?;
        }
        let backend = gpu.choose(&work.signature, wanted);
        gpu.set_up(backend, origin, work)?;
        gpu.in_hand =
            InHand { backend, on, factor_at: request.spec.options.factor_at, is_held: self.is_holding };
        Ok(gpu)
    }

    /// Whether `call` would go to an NCCL that is set up, which is what a CUDA graph can capture.
    pub fn can_capture(&self, call: &Signature, wanted: Option<Backend>) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| gpu.nccl.is_some() && gpu.choose(call, wanted) == Backend::Nccl)
    }

    /// Says whether to hold calls for NCCL back from now on, until the next [`Devices::flush`].
    pub fn hold(&mut self, is_holding: bool) {
        self.is_holding = is_holding;
    }

    /// Queues the calls that were held back.
    #[inline]
    pub fn flush(&mut self) -> Result<(), Cause> {
        self.gpu.as_mut().map_or(Ok(()), Gpu::flush)
    }

    /// The latest call that was queued.
    pub fn last(&self) -> Option<Ticket> {
        self.gpu.as_ref()?.timeline.last()
    }

    /// Whether the device has calls to finish.
    pub fn is_busy(&self) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| gpu.timeline.is_busy())
    }

    /// Takes `done`, and finishes it when the device has run all that has been queued.
    pub fn notify(&self, done: &mut Option<Arc<Completion>>, status: Status) -> Result<(), Cause> {
        self.gpu.as_ref().map_or(Ok(()), |gpu| gpu.notify(done, status))
    }

    /// Waits for all device work that has been queued.
    #[inline]
    pub fn drain(&mut self, patience: Patience) -> Result<(), Cause> {
        self.gpu.as_mut().map_or(Ok(()), |gpu| gpu.drain(patience))
    }
}

impl Gpu {
    /// Tells the other ranks, inside the collective `work`, that this one uses `device`.
    fn new(context: &Arc<Context>, device: &'static Device, work: &Work<'_>) -> Result<Self, Cause> {
        let timeline =
            Timeline::new(context.clone(), device).map_err(|error| Cause::broken(context.rank(), error))?;
        let sites = Gathering::new(context, "device sites", work)?.sites(device)?;
        Ok(Self {
            favours_nccl: context.peers.size() > 1 && sites.every_rank_has_its_own_gpu(),
            sites,
            native: None,
            gloo: None,
            nccl: None,
            gate: None,
            abilities: None,
            transfers_by: None,
            in_hand: InHand { backend: Backend::Native, on: None, factor_at: None, is_held: false },
            timeline,
        })
    }

    /// Every rank comes to the same answer, so they also ask each other's abilities at the same call.
    #[inline]
    fn considers_nccl(&self, wanted: Option<Backend>) -> bool {
        wanted.map_or(self.favours_nccl, |backend| backend == Backend::Nccl)
    }

    #[inline]
    fn ask_abilities(&mut self, work: &Work<'_>) -> Result<(), Cause> {
        if self.abilities.is_none() {
            self.abilities = Some(Abilities::of_all_ranks(&self.timeline, work)?);
        }
        Ok(())
    }

    #[inline]
    fn choose(&self, call: &Signature, wanted: Option<Backend>) -> Backend {
        let nccl_has_it = || self.abilities.is_some_and(|abilities| abilities.cover(call, wanted.is_some()));
        match wanted {
            Some(Backend::Gloo) if gloo::covers(call) => Backend::Gloo,
            _ if self.considers_nccl(wanted) && nccl_has_it() => Backend::Nccl,
            _ => Backend::Native,
        }
    }

    #[inline]
    fn set_up(&mut self, backend: Backend, origin: &Origin, work: &Work<'_>) -> Result<(), Cause> {
        let (sites, timeline) = (&self.sites, &self.timeline);
        match backend {
            Backend::Nccl if self.nccl.is_none() => {
                self.nccl = Some(NcclBackend::new(timeline, origin, work)?)
            }
            Backend::Gloo if self.gloo.is_none() => {
                let gloo = GlooBackend::for_device(timeline.context().clone(), origin.clone());
                self.gloo = Some(DeviceExecutor::through(sites, timeline, Box::new(gloo))?);
            }
            Backend::Native if self.native.is_none() => {
                self.native = Some(DeviceExecutor::new(sites, timeline, work.patience)?);
            }
            _ => {}
        }
        Ok(())
    }

    #[inline]
    fn flush(&mut self) -> Result<(), Cause> {
        self.nccl.as_mut().map_or(Ok(()), |nccl| nccl.flush(&mut self.timeline))
    }

    fn drain(&mut self, patience: Patience) -> Result<(), Cause> {
        self.flush()?;
        let outcome = self.timeline.last().map_or(Ok(()), |last| last.wait(patience));
        outcome.or_else(|_| self.timeline.context().health.check())
    }

    #[inline]
    fn notify(&self, done: &mut Option<Arc<Completion>>, status: Status) -> Result<(), Cause> {
        if let Some(handle) = done
            && let Some(last) = self.timeline.last()
        {
            let rank = self.timeline.context().rank();
            self.timeline.notify(last, handle.clone(), status).map_err(|error| Cause::broken(rank, error))?;
            *done = None;
        }
        Ok(())
    }
}

impl Runner for Gpu {
    fn name(&self) -> Backend {
        self.in_hand.backend
    }

    unsafe fn run(
        &mut self,
        work: &Work<'_>,
        _: Memory,
        done: &mut Option<Arc<Completion>>,
    ) -> Result<(), Cause> {
        let InHand { backend, on, factor_at, is_held } = self.in_hand;
        let rank = self.timeline.context().rank();
        let missing = || Cause::broken(rank, "some rank cannot load NCCL");
        let Some(on) = on else {
            self.nccl.as_mut().ok_or_else(missing)?.add_barrier(work);
            return self.drain(work.patience);
        };
        if backend == Backend::Nccl {
            let op = Op::collective(work, factor_at, self.timeline.context().peers.size());
            // SAFETY: the caller vouches for the buffers and the stream.
            unsafe { self.nccl.as_mut().ok_or_else(missing)?.add(op, on, work.patience.timeout) };
            if !is_held {
                self.flush()?;
            }
        } else {
            self.flush()?;
            let executor = if backend == Backend::Gloo { &mut self.gloo } else { &mut self.native };
            let mut work = *work;
            work.signature.backend = backend;
            // SAFETY: the caller vouches for the buffers, and a captured stream has been refused.
            unsafe {
                executor.as_mut().expect("`route` has set it up").run(
                    &mut self.timeline,
                    on,
                    &work,
                    factor_at,
                )
            }?;
        }
        // A captured call is complete once it is in the graph.
        if on.is_captured() { Ok(()) } else { self.notify(done, Status::default()) }
    }
}

impl Exchanger for GlooBackend {
    unsafe fn run(&mut self, work: &Work<'_>) -> Result<(), Cause> {
        // SAFETY: the caller's promise.
        unsafe { Runner::run(self, work, Memory::Host, &mut None) }
    }
}
