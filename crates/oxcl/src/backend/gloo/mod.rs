//! The `gloo` backend: Meta's library moves the data, and oxcl keeps the order, the deadlines and the errors.

mod agreement;
mod moves;
mod reductions;
mod session;
mod setup;

use std::path::Path;
use std::sync::Arc;

use oxcl_core::settings::{self, Config};
use oxcl_engine::p2p::Carrier;
use oxcl_engine::{Completion, Context, Work};
use oxcl_gloo::Gloo;

use self::agreement::Agreement;
use self::session::{Caller, Scratch, Session};
use super::Runner;
use crate::builder::Origin;
use crate::{Backend, CallKind, Cause, Error, Memory, Result, Signature};

/// The library, if it can be used as `config` asks, and whether that is over ibverbs.
fn load(config: &Config) -> Result<(&'static Gloo, bool)> {
    let transport = config.get(&settings::GLOO_TRANSPORT);
    let refusal = |problem: &str| Error::Setting {
        name: "GLOO_DEVICE_TRANSPORT (or OXCL_GLOO_TRANSPORT)".to_owned(),
        value: transport.clone(),
        problem: problem.to_owned(),
    };
    let over_ibverbs = match transport.as_str() {
        "tcp" => false,
        "ib" => true,
        "rocm" => {
            return Err(refusal(
                "ROCm is a way to build Gloo, not a transport, and oxcl does not support AMD GPUs; use tcp or ib",
            ));
        }
        _ => return Err(refusal("expected tcp or ib")),
    };
    let shim = config.get(&settings::GLOO_SHIM);
    let gloo = Gloo::load(shim.as_deref().map(Path::new))
        .map_err(|reason| Error::Unavailable { what: "Gloo".to_owned(), reason })?;
    if over_ibverbs {
        gloo.check_ibverbs().map_err(|reason| refusal(&format!("{reason}; use tcp")))?;
    }
    Ok((gloo, over_ibverbs))
}

/// Which Gloo this process would use, or why it has none.
pub(crate) fn availability(config: &Config) -> Result<String> {
    let (Gloo { version: [major, minor, patch], file, .. }, over_ibverbs) = load(config)?;
    let network = if over_ibverbs { "ibverbs" } else { "TCP" };
    Ok(format!("Gloo {major}.{minor}.{patch} over {network}, from {}", file.display()))
}

/// Whether Gloo has this collective.
pub(crate) fn covers(call: &Signature) -> bool {
    use CallKind::{AllGather, AllReduce, AllToAll, Barrier, ReduceScatter};
    call.kind.has_root() || matches!(call.kind, AllReduce | ReduceScatter | AllGather | AllToAll | Barrier)
}

/// One communicator's collectives by Gloo, on host memory. It connects inside the first of them.
pub(crate) struct GlooBackend {
    context: Arc<Context>,
    origin: Origin,
    /// Whether it serves the device's staged copies, which run beside the host's calls on connections of their own.
    is_for_device: bool,
    agreement: Option<Agreement>,
    session: Option<Arc<Session>>,
    scratch: Scratch,
}

impl GlooBackend {
    pub fn new(context: Arc<Context>, origin: Origin) -> Self {
        Self {
            context,
            origin,
            is_for_device: false,
            agreement: None,
            session: None,
            scratch: Scratch::default(),
        }
    }

    pub fn for_device(context: Arc<Context>, origin: Origin) -> Self {
        Self { is_for_device: true, ..Self::new(context, origin) }
    }

    /// # Safety
    /// The buffers of `work` are host memory, valid for their layouts, and nothing else uses them meanwhile.
    unsafe fn collective(&mut self, work: &Work<'_>) -> Result<(), Cause> {
        let Self { context, origin, is_for_device, agreement, session, scratch } = self;
        let name = if *is_for_device { "gloo-device" } else { "gloo" };
        let agreement = match agreement {
            Some(agreement) => agreement,
            none => none.insert(Agreement::new(context, name)?),
        };
        agreement.reach(work)?;
        let session = match session {
            Some(session) => session,
            none => {
                let session = Session::start(context, setup::connect(context, origin, name, work)?)?;
                if !*is_for_device {
                    context.carrier.get_or_init(|| Arc::downgrade(&(session.clone() as Arc<dyn Carrier>)));
                }
                none.insert(session)
            }
        };
        let caller = Caller { session, work, rank: context.rank(), ranks: context.peers.size() };
        // SAFETY: the caller vouches for the buffers, and the ranks that this one hears from make the same call.
        let outcome = unsafe {
            match work.signature.kind.reduces() {
                true => reductions::run(&caller, scratch),
                false => moves::run(&caller, scratch),
            }
        };
        outcome.inspect_err(|cause| session.fail(work.signature, cause.clone()))
    }
}

impl Runner for GlooBackend {
    fn name(&self) -> Backend {
        Backend::Gloo
    }

    unsafe fn run(
        &mut self,
        work: &Work<'_>,
        memory: Memory,
        _: &mut Option<Arc<Completion>>,
    ) -> Result<(), Cause> {
        if memory != Memory::Host {
            return Err(Cause::broken(
                self.context.rank(),
                "a device buffer reached Gloo without being staged",
            ));
        }
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.collective(work) }
    }
}
