//! Chooses each call's algorithm and protocol, and keeps the schedules that it has built.
//!
//! A choice rests only on facts that all ranks share, so they choose alike.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Once};

use oxcl_core::{lock, settings};
use oxcl_engine::{Context, Plan};
use oxcl_schedule::{Fabric, Pattern};

use crate::call::Request;
use crate::{Algorithm, Backend, CallKind, Error, OpKind, Protocol, Result, Signature};

/// Up to this many bytes, a flag in every cache line is quicker than a buffer.
const LOW_LATENCY_BYTES: usize = 256;
/// Rooted calls have a schedule per root. Past this many, the cache starts again.
const MOST_PLANS: usize = 1024;

/// How one call is run.
#[derive(Debug, Clone)]
pub(crate) struct Route {
    pub plan: Arc<Plan>,
    /// Whether the user named any of the choices.
    pub is_named: bool,
    /// The backend that a hint sends this kind of call to. It is never `nccl` for host buffers.
    pub backend: Option<Backend>,
    algorithm: Algorithm,
    protocol: Protocol,
    channels: u16,
}

impl Route {
    /// The signature of `request` when it is run in this way.
    #[inline]
    pub fn sign(&self, request: &Request<'_>) -> Signature {
        let mut signature = request.signature;
        (signature.algorithm, signature.protocol, signature.channels) =
            (Some(self.algorithm), self.protocol, self.channels);
        signature
    }
}

pub(crate) struct Planner {
    context: Arc<Context>,
    algorithm: Option<Algorithm>,
    protocol: Option<Protocol>,
    channels: Option<usize>,
    any_order: bool,
    pat_average: bool,
    crowded: bool,
    plans: Mutex<HashMap<Pattern, Arc<Plan>>>,
}

fn pattern(call: &Signature, algorithm: Algorithm) -> Pattern {
    Pattern { kind: call.kind, algorithm, root: call.root, pairwise: call.is_pairwise() }
}

/// Sizes are told apart only by their power of two, so that few choices need remembering.
#[inline]
fn size_class(bytes: usize) -> u32 {
    usize::BITS - bytes.saturating_sub(1).leading_zeros()
}

impl Planner {
    pub fn new(context: Arc<Context>) -> Self {
        let (config, peers) = (&context.config, &context.peers);
        Self {
            algorithm: config.get(&settings::ALGORITHM),
            protocol: config.get(&settings::PROTOCOL),
            channels: config.get(&settings::CHANNELS),
            any_order: config.get(&settings::ANY_ORDER),
            pat_average: config.get(&settings::PAT_AVERAGE) || config.get(&settings::PAT_AVERAGE_HINT),
            crowded: (0..peers.size()).any(|rank| peers.is_crowded(rank)),
            plans: Mutex::default(),
            context,
        }
    }

    /// Refuses an algorithm that the call names and that cannot do it.
    #[inline]
    pub fn check(&self, request: &Request<'_>) -> Result<()> {
        match request.spec.options.algorithm {
            Some(algorithm) if !self.supports(&request.signature, algorithm) => {
                let uneven = if request.signature.uneven { "an uneven " } else { "" };
                Err(Error::invalid(format!(
                    "the {algorithm} algorithm cannot do {uneven}{}",
                    request.spec.kind
                )))
            }
            _ => Ok(()),
        }
    }

    /// The backend that a hint sends this kind of call to, sends and receives included.
    pub fn backend(&self, call: &Signature) -> Option<Backend> {
        let setting = match call.kind {
            CallKind::AllReduce => &settings::ALL_REDUCE_BACKEND,
            CallKind::Broadcast => &settings::BROADCAST_BACKEND,
            CallKind::Reduce => &settings::REDUCE_BACKEND,
            CallKind::AllGather => &settings::ALL_GATHER_BACKEND,
            CallKind::ReduceScatter => &settings::REDUCE_SCATTER_BACKEND,
            CallKind::AllToAll => &settings::ALL_TO_ALL_BACKEND,
            CallKind::Gather => &settings::GATHER_BACKEND,
            CallKind::Scatter => &settings::SCATTER_BACKEND,
            CallKind::Barrier => &settings::BARRIER_BACKEND,
            _ => &settings::SEND_RECV_BACKEND,
        };
        self.context.config.get(setting).filter(|&backend| call.device || backend != Backend::Nccl)
    }

    fn supports(&self, call: &Signature, algorithm: Algorithm) -> bool {
        oxcl_schedule::supports(pattern(call, algorithm), &self.context.topology)
    }

    fn named(&self, request: &Request<'_>) -> Option<Algorithm> {
        let call = &request.signature;
        let averages = call.kind == CallKind::ReduceScatter && call.op == Some(OpKind::Avg);
        (request.spec.options.algorithm)
            .or((self.pat_average && averages).then_some(Algorithm::Pat))
            .or(self.algorithm.filter(|&algorithm| self.supports(call, algorithm)))
    }

    fn choose(&self, request: &Request<'_>) -> Algorithm {
        let (call, topology) = (&request.signature, &self.context.topology);
        let order_matters = call.op.is_some_and(|op| op.depends_on_order(call.dtype));
        let Some(algorithm) = self.named(request) else {
            // Whether ranks share a GPU is not known before the first device call, so assume dear meetings.
            let crowded = self.crowded || call.device;
            let fabric = Fabric {
                device: call.device,
                shared_memory: self.context.peers.uses_shared_memory(),
                // How many share a core scales all algorithms much alike, so it need not be known.
                crowding: if crowded { 2 } else { 1 },
            };
            let bytes = 1 << size_class(request.bytes).min(usize::BITS - 2);
            let need_order = order_matters && !self.any_order;
            return oxcl_schedule::choose(
                call.kind,
                call.is_pairwise(),
                bytes,
                call.dtype,
                need_order,
                topology,
                fabric,
            );
        };
        if order_matters && !oxcl_schedule::keeps_order(pattern(call, algorithm), topology) {
            static ONCE: Once = Once::new();
            ONCE.call_once(|| {
                tracing::warn!("{algorithm} was asked for, and does not add floats in the fixed order")
            });
        }
        algorithm
    }

    /// The route of a request that has passed [`Planner::check`].
    pub fn route(&self, request: &Request<'_>) -> Route {
        let (algorithm, options) = (self.choose(request), &request.spec.options);
        let small = request.bytes <= LOW_LATENCY_BYTES && !request.signature.is_pairwise();
        let protocol = options.protocol.or(self.protocol);
        let protocol = protocol.unwrap_or(if small { Protocol::LowLatency } else { Protocol::Simple });
        let mut plans = lock(&self.plans);
        if plans.len() >= MOST_PLANS {
            plans.clear();
        }
        let plan = plans.entry(pattern(&request.signature, algorithm)).or_insert_with_key(|&pattern| {
            let schedule = oxcl_schedule::build(pattern, &self.context.topology, self.context.rank());
            Arc::new(Plan::new(schedule.expect("only algorithms that support a call are chosen")))
        });
        Route {
            plan: plan.clone(),
            is_named: self.named(request).is_some()
                || options.protocol.is_some()
                || options.channels.is_some(),
            backend: self.backend(&request.signature),
            algorithm,
            protocol,
            channels: options.channels.or(self.channels).unwrap_or(0) as u16,
        }
    }
}

/// The routes of recent calls, so that a call like an earlier one takes no lock and no choice.
pub(crate) struct RecentRoutes([Option<([u64; 2], Route)>; 64]);

impl RecentRoutes {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| None))
    }

    #[inline]
    pub fn get(&mut self, planner: &Planner, request: &Request<'_>) -> &Route {
        let options = &request.spec.options;
        let choices = u64::from(size_class(request.bytes))
            | options.algorithm.map_or(0, |algorithm| algorithm as u64 + 1) << 8
            | options.protocol.map_or(0, |protocol| protocol as u64 + 1) << 16
            | (options.channels.unwrap_or(0) as u64) << 24;
        let key = [request.signature.to_words()[2], choices];
        let slot = &mut self.0[(key.into_iter().fold(0, oxcl_core::mix) >> 58) as usize];
        slot.take_if(|(known, _)| *known != key);
        &slot.get_or_insert_with(|| (key, planner.route(request))).1
    }
}
