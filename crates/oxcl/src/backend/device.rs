//! Routes calls on device memory to `native` or `nccl`, and sets each up inside the first call that needs it.

use std::path::Path;
use std::sync::Arc;

use oxcl_core::settings::{self, Config};
use oxcl_cuda::{Device, Stream};
use oxcl_engine::device::{DeviceExecutor, Gathering, Sites, Timeline};
use oxcl_engine::wait::Patience;
use oxcl_engine::{Completion, Context, Work};
use oxcl_nccl_sys::Nccl;

use super::Runner;
use super::nccl::{self, NcclBackend};
use crate::builder::Origin;
use crate::call::Request;
use crate::{Backend, CallKind, Cause, Error, Memory, Result};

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
}

/// The GPU of the communicator's first device call, and the backends that have been set up on it.
struct Gpu {
    sites: Sites,
    native: Option<DeviceExecutor>,
    nccl: Option<NcclBackend>,
    /// What every rank's NCCL can do, once that has been asked.
    abilities: Option<nccl::Abilities>,
    /// The backend of the call in hand.
    routed: Backend,
    /// Last, because dropping it frees what the others use.
    timeline: Timeline,
}

impl Devices {
    pub fn new(context: Arc<Context>, origin: Origin) -> Self {
        Self { context, origin, gpu: None }
    }

    /// Refuses a device call that this rank cannot make, before it is numbered. Any thread may ask.
    pub fn check(context: &Context, origin: &Origin, request: &Request<'_>) -> Result<()> {
        let is_transfer = matches!(request.spec.kind, CallKind::Send | CallKind::Recv);
        if request.spec.options.backend == Some(Backend::Nccl) {
            if is_transfer {
                return Err(Error::invalid(
                    "the nccl backend takes no sends or receives; use auto or native",
                ));
            }
            load_nccl(&context.config)?;
        }
        let Memory::Device { stream } = request.input.memory else { return Device::count().map(drop) };
        let mut found: Option<&'static Device> = None;
        for (buffer, name) in [(request.input, "input"), (request.output, "output")] {
            let address = buffer.data as u64;
            if buffer.count == 0 || found.is_some() && buffer.data == request.input.data {
                continue;
            }
            let Some(device) = Device::holding(address)? else {
                return Err(Error::invalid(format!(
                    "the {name}, at {address:#x}, is not in any GPU's memory"
                )));
            };
            if let Some(other) = found.replace(device).filter(|other| other.ordinal() != device.ordinal()) {
                return Err(Error::invalid(format!(
                    "the input is on {other:?}, but the output on {device:?}"
                )));
            }
            if !address.is_multiple_of(buffer.dtype.size() as u64) {
                return Err(Error::invalid(format!(
                    "the {name}, at {address:#x}, is not aligned for {}",
                    buffer.dtype
                )));
            }
        }
        if let (Some(found), Some(own), false) = (found, context.device(), is_transfer)
            && found.ordinal() != own.ordinal()
        {
            return Err(Error::invalid(format!(
                "the buffers are on {found:?}, but this communicator's collectives run on {own:?}"
            )));
        }
        let addresses = [request.input.data.cast_const(), request.output.data];
        let device = found.map_or_else(|| device_for(addresses, origin), Ok)?;
        // SAFETY: whoever made the buffer vouches for its stream.
        Timeline::admit(unsafe { stream_on(device, stream) })
    }

    /// The runner for `work`, after any set-up that it needs. `wanted` is the backend that the user named.
    pub fn route(&mut self, work: &Work<'_>, wanted: Option<Backend>) -> Result<&mut dyn Runner, Cause> {
        let (context, origin) = (&self.context, &self.origin);
        let own_fault = |error| Cause::broken(context.rank(), error);
        let addresses = [work.input, work.output];
        let gpu = match &mut self.gpu {
            Some(gpu) => gpu,
            gpu => {
                let device = device_for(addresses, origin).map_err(own_fault)?;
                let timeline = Timeline::new(context.clone(), device).map_err(own_fault)?;
                let sites = Gathering::new(context, "device sites", work)?.sites(device)?;
                let routed = Backend::Native;
                gpu.insert(Gpu { sites, native: None, nccl: None, abilities: None, routed, timeline })
            }
        };
        // `check` cannot know the GPU while another thread makes the first call.
        let own = gpu.timeline.device();
        let address = addresses.into_iter().find(|address| !address.is_null());
        let holder =
            address.map_or(Ok(None), |address| Device::holding(address as u64)).map_err(own_fault)?;
        if let Some(other) = holder.filter(|other| other.ordinal() != own.ordinal()) {
            let message =
                format!("it passed a buffer on {other:?}, but its first device call was on {own:?}");
            return Err(Cause::broken(context.rank(), message));
        }

        gpu.routed = if gpu.suits_nccl(work, wanted)? { Backend::Nccl } else { Backend::Native };
        if gpu.routed == Backend::Nccl && gpu.nccl.is_none() {
            gpu.nccl = Some(NcclBackend::new(&gpu.timeline, origin, work)?);
        } else if gpu.routed == Backend::Native && gpu.native.is_none() {
            gpu.native = Some(DeviceExecutor::new(&gpu.sites, &gpu.timeline, work.patience)?);
        }
        Ok(gpu)
    }

    /// Waits for all device work that has been queued.
    #[inline]
    pub fn drain(&mut self, patience: Patience) -> Result<(), Cause> {
        match self.gpu.as_ref().and_then(|gpu| gpu.timeline.last()) {
            Some(last) => last.wait(patience).or_else(|_| self.context.health.check()),
            None => Ok(()),
        }
    }
}

impl Gpu {
    /// Every rank comes to the same answer, so they also ask each other at the same call.
    fn suits_nccl(&mut self, work: &Work<'_>, wanted: Option<Backend>) -> Result<bool, Cause> {
        let context = self.timeline.context();
        let chosen = match wanted {
            Some(backend) => backend == Backend::Nccl,
            None => context.peers.size() > 1 && self.sites.every_rank_has_its_own_gpu(),
        };
        if !chosen {
            return Ok(false);
        }
        let abilities = match self.abilities {
            Some(abilities) => abilities,
            None => *self.abilities.insert(nccl::Abilities::of_all_ranks(&self.timeline, work)?),
        };
        Ok(abilities.cover(&work.signature))
    }
}

impl Runner for Gpu {
    fn name(&self) -> Backend {
        self.routed
    }

    unsafe fn run(
        &mut self,
        work: &Work<'_>,
        memory: Memory,
        done: &mut Option<Arc<Completion>>,
    ) -> Result<(), Cause> {
        let (timeline, routed) = (&mut self.timeline, self.routed);
        let stream = match memory {
            // SAFETY: the caller vouches for the stream.
            Memory::Device { stream } => Some(unsafe { stream_on(timeline.device(), stream) }),
            Memory::Host => None,
        };
        // SAFETY: the caller vouches for the buffers, and `Devices::check` has admitted the stream.
        let ticket = unsafe {
            match (stream, &mut self.native, &mut self.nccl) {
                (Some(stream), Some(native), _) if routed == Backend::Native => {
                    native.run(timeline, stream, work)
                }
                (Some(stream), _, Some(nccl)) => nccl.run(timeline, stream, work),
                (None, _, Some(nccl)) => return nccl.barrier(timeline, work),
                _ => Err(Cause::broken(timeline.context().rank(), "some rank cannot load NCCL")),
            }
        }?;
        if let Some(handle) = done {
            timeline
                .notify(ticket, handle.clone())
                .map_err(|error| Cause::broken(timeline.context().rank(), error))?;
            *done = None;
        }
        Ok(())
    }
}
