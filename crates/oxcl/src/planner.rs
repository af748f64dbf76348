//! Turns the tuning policy's decisions into routes, and keeps the schedules and routes that it has made.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use oxcl_core::{lock, settings};
use oxcl_engine::{Context, Plan};
use oxcl_schedule::Pattern;
use oxcl_tune::{Choice, Explanation, Policy, Query, Site, size_class};
use tracing::Level;

use crate::call::Request;
use crate::{Algorithm, Backend, CallKind, Error, Protocol, Result, Signature};

/// Rooted calls have a schedule per root. Past this many, the cache starts again.
const MOST_PLANS: usize = 1024;
/// The same for routes.
const MOST_ROUTES: usize = 4096;

/// How one call is run.
#[derive(Debug, Clone)]
pub(crate) struct Route {
    pub plan: Arc<Plan>,
    /// Whether the user asked for something that only `native` can do.
    pub is_named: bool,
    /// The backend that a hint sends this kind of call to. It is never `nccl` for host buffers.
    /// A call that names its own has none.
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
        signature.backend = self.backend.unwrap_or(signature.backend);
        signature
    }
}

pub(crate) struct Planner {
    context: Arc<Context>,
    policy: Mutex<Arc<Policy>>,
    /// The place in [`Backend::ALL`] of the backend for sends and receives, which take no turn and no lock.
    transfer_backend: AtomicUsize,
    crowded: bool,
    plans: Mutex<HashMap<Pattern, Arc<Plan>>>,
}

fn pattern(call: &Signature, algorithm: Algorithm) -> Pattern {
    Pattern { kind: call.kind, algorithm, root: call.root, pairwise: call.is_pairwise() }
}

impl Planner {
    /// A planner that has the communicator's settings, and no rules yet.
    pub fn new(context: Arc<Context>) -> Self {
        let policy = Arc::new(Policy { config: context.config.clone(), ..Policy::default() });
        let planner = Self {
            policy: Mutex::new(policy.clone()),
            transfer_backend: AtomicUsize::default(),
            crowded: (0..context.peers.size()).any(|rank| context.peers.is_crowded(rank)),
            plans: Mutex::default(),
            context,
        };
        planner.adopt(policy);
        planner
    }

    pub fn policy(&self) -> Arc<Policy> {
        lock(&self.policy).clone()
    }

    /// Whoever has remembered routes must then forget them.
    pub fn adopt(&self, policy: Arc<Policy>) {
        let hinted = policy.hinted_backend(&Query::new(CallKind::Send, 0).device(true));
        self.transfer_backend.store(hinted.map_or(usize::MAX, |(backend, _)| backend as usize), Relaxed);
        *lock(&self.policy) = policy;
    }

    /// The backend that a hint sends this kind of call to, sends and receives included.
    #[inline]
    pub fn backend(&self, call: &Signature) -> Option<Backend> {
        if !matches!(call.kind, CallKind::Send | CallKind::Recv) {
            return self.policy().hinted_backend(&self.query(call, 0)).map(|(backend, _)| backend);
        }
        let hinted = Backend::ALL.get(self.transfer_backend.load(Relaxed)).copied();
        hinted.filter(|&backend| call.device || backend != Backend::Nccl)
    }

    fn query(&self, call: &Signature, bytes: usize) -> Query {
        let topology = &self.context.topology;
        let mut query = Query::new(call.kind, bytes).ranks(topology.ranks(), topology.hosts().len());
        (query.dtype, query.op) = (call.dtype, call.op);
        (query.device, query.pairwise) = (call.device, call.is_pairwise());
        query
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

    fn supports(&self, call: &Signature, algorithm: Algorithm) -> bool {
        oxcl_schedule::supports(pattern(call, algorithm), &self.context.topology)
    }

    pub fn site(&self) -> Site<'_> {
        let shared_memory = self.context.peers.uses_shared_memory();
        Site { topology: &self.context.topology, shared_memory, crowded: self.crowded }
    }

    /// The route of a request that has passed [`Planner::check`].
    #[inline(never)]
    pub fn route(&self, request: &Request<'_>) -> Route {
        let (call, options) = (&request.signature, &request.spec.options);
        let mut query = self.query(call, request.bytes);
        (query.grouped, query.registered) = (options.grouped.max(1) as usize, options.registered);
        let (policy, given) =
            (self.policy(), Choice::new(options.algorithm, options.protocol, options.channels));
        let mut decision = policy.decide(
            &query,
            given,
            &self.site(),
            oxcl_core::log::with_subscriber(|| tracing::event_enabled!(Level::TRACE)),
        );
        if options.backend.is_some() {
            (decision.backend, decision.reasons.backend) =
                (options.backend, "the call's own option".to_owned());
        }
        log(&query, &decision);
        let may_be_native = decision.backend.is_none_or(|backend| backend == Backend::Native);
        if may_be_native && !decision.keeps_order && !policy.config.get(&settings::ANY_ORDER) {
            let algorithm = decision.algorithm;
            settings::warn_once(format!(
                "{algorithm} was asked for, and does not add floats in the fixed order"
            ));
        }
        Route {
            plan: self.plan(pattern(call, decision.algorithm)),
            is_named: decision.needs_native,
            backend: policy
                .hinted_backend(&query)
                .map(|(backend, _)| backend)
                .filter(|_| options.backend.is_none()),
            algorithm: decision.algorithm,
            protocol: decision.protocol,
            channels: decision.channels.unwrap_or(0) as u16,
        }
    }

    fn plan(&self, pattern: Pattern) -> Arc<Plan> {
        let (context, mut plans) = (&self.context, lock(&self.plans));
        if plans.len() >= MOST_PLANS {
            plans.clear();
        }
        let make = || {
            let schedule = oxcl_schedule::build(pattern, &context.topology, context.rank());
            let mut schedule = schedule.expect("only algorithms that support a call are chosen");
            if let Some(bytes) = context.config.get(&settings::BUFFER_SIZE) {
                schedule.longest_message = bytes;
            }
            Arc::new(Plan::new(schedule))
        };
        plans.entry(pattern).or_insert_with(make).clone()
    }
}

fn log(Query { kind, bytes, .. }: &Query, decision: &Explanation) {
    let parts = || decision.parts().map(|(part, value, why)| format!("{part} {value} ({why})")).join(", ");
    oxcl_core::info!("{kind} of {bytes} bytes: {}", parts());
    for what in &decision.passed_over {
        oxcl_core::trace!("{kind} of {bytes} bytes: passed over {what}");
    }
}

/// The routes of recent calls, so that a call like an earlier one takes no lock and no choice.
pub(crate) struct RecentRoutes {
    slots: [Option<([u64; 3], Route)>; 64],
    /// All that have been chosen, since calls that share a slot would otherwise choose anew each time.
    known: HashMap<[u64; 3], Route>,
    /// See [`Policy::cuts`].
    cuts: Option<Vec<u64>>,
    /// Recent sizes and their bands, so that a lookup takes no longer with many rules. Size 0 is in band 0.
    bands: [(usize, u64); 64],
}

impl RecentRoutes {
    pub fn new() -> Self {
        Self::under(&Policy::default())
    }

    pub fn under(policy: &Policy) -> Self {
        Self {
            slots: std::array::from_fn(|_| None),
            known: HashMap::new(),
            cuts: policy.cuts(),
            bands: [(0, 0); 64],
        }
    }

    /// A number that sizes share only if they get the same choice.
    #[cold]
    fn band(cuts: Option<&[u64]>, bytes: usize) -> u64 {
        // Neither term falls as the size grows, so sizes with one sum share their class and their rules.
        cuts.map_or(bytes as u64, |cuts| {
            u64::from(size_class(bytes)) + cuts.partition_point(|&cut| cut <= bytes as u64) as u64
        })
    }

    #[inline]
    pub fn get(&mut self, planner: &Planner, request: &Request<'_>) -> &Route {
        let (options, bytes) = (&request.spec.options, request.bytes);
        let (size, band) = &mut self.bands[(oxcl_core::mix(0, bytes as u64) >> 58) as usize];
        if *size != bytes {
            (*size, *band) = (bytes, Self::band(self.cuts.as_deref(), bytes));
        }
        let choices = u64::from(options.registered)
            | u64::from(options.backend.is_some()) << 1
            | options.algorithm.map_or(0, |algorithm| algorithm as u64 + 1) << 2
            | options.protocol.map_or(0, |protocol| protocol as u64 + 1) << 8
            | (options.channels.unwrap_or(0) as u64) << 16
            | u64::from(options.grouped) << 32;
        let key = [request.signature.to_words()[2], choices, *band];
        let slot = &mut self.slots[(key.into_iter().fold(0, oxcl_core::mix) >> 58) as usize];
        // Word by word, which keeps the key in registers.
        slot.take_if(|(known, _)| (known[0] ^ key[0]) | (known[1] ^ key[1]) | (known[2] ^ key[2]) != 0);
        &slot.get_or_insert_with(|| (key, Self::recall(&mut self.known, key, planner, request))).1
    }

    #[inline(never)]
    fn recall(
        known: &mut HashMap<[u64; 3], Route>,
        key: [u64; 3],
        planner: &Planner,
        request: &Request<'_>,
    ) -> Route {
        if known.len() >= MOST_ROUTES {
            known.clear();
        }
        known.entry(key).or_insert_with(|| planner.route(request)).clone()
    }
}
