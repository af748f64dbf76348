//! The order of precedence: who gets to choose each part of how a call runs.
//!
//! Each source in turn narrows the candidates, and what none of them decides falls to the cost model.
//! A decision rests only on facts that all ranks share, so ranks with the same policy choose alike.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use oxcl_core::settings::{self, Config, Ctran, Spec, warn_once};
use oxcl_core::{Algorithm, Backend, CallKind, MAX_CHANNELS, OpKind, Protocol};
use oxcl_nccl_sys::plugin::Plugin;
use oxcl_schedule::{Fabric, Pattern, Topology, keeps_order, ranking};

use crate::backend::ctran_hint;
use crate::{Candidate, Choice, Explanation, Query, Reasons, Rule, Table, Tuner};

/// Up to this many bytes, a flag in every cache line is quicker than a buffer. The limits are measured, and each
/// must end a [`size_class`].
fn low_latency_bytes(kind: CallKind) -> usize {
    if matches!(kind, CallKind::Reduce | CallKind::Gather | CallKind::Scatter) { 256 } else { 64 }
}

/// Past this many bytes, a setting that asks for `ll` draws a warning. It ends a [`size_class`].
const TOO_LARGE_FOR_LOW_LATENCY: usize = 64 << 10;

/// Past this many bytes, a pair of ranks all-reduces over two sockets, whose locks then contend less. It ends a
/// [`size_class`].
const ONE_SOCKET_BYTES: usize = 512 << 10;

/// The cost model tells sizes apart only by their power of two, so that few choices need remembering.
#[inline]
pub fn size_class(bytes: usize) -> u32 {
    usize::BITS - bytes.saturating_sub(1).leading_zeros()
}

/// Where a communicator's ranks are.
#[derive(Debug, Clone, Copy)]
pub struct Site<'a> {
    /// Which share a host.
    pub topology: &'a Topology,
    /// Whether those share memory.
    pub shared_memory: bool,
    /// Whether they outnumber the cores anywhere.
    pub crowded: bool,
}

impl Site<'_> {
    fn ranking(&self, query: &Query, bytes: usize) -> Vec<(Algorithm, f64)> {
        // Whether ranks share a GPU is not known before the first device call, so assume dear meetings.
        // How many share a core scales all algorithms much alike, so it need not be known.
        let crowding = if self.crowded || query.device { 2 } else { 1 };
        let fabric = Fabric { device: query.device, shared_memory: self.shared_memory, crowding };
        ranking(query.kind, query.pairwise, bytes, query.dtype, self.topology, fabric)
    }

    /// The sockets per peer of a host call that names none, if they are more than one.
    fn channels(&self, query: &Query) -> Option<usize> {
        let is_apart = !self.shared_memory || self.topology.hosts().len() > 1;
        let is_large = query.kind == CallKind::AllReduce && query.bytes > ONE_SOCKET_BYTES;
        (self.topology.ranks() == 2 && is_apart && is_large && !query.device).then_some(2)
    }

    /// Every way to run the call, best first.
    pub fn candidates(&self, query: &Query) -> Vec<Candidate> {
        let mut protocols = [Protocol::Simple, Protocol::LowLatency];
        protocols.rotate_left(usize::from(query.bytes <= low_latency_bytes(query.kind) && !query.pairwise));
        let order_matters = query.op.is_some_and(|op| op.depends_on_order(query.dtype));
        let with_each_protocol = |(algorithm, predicted_us)| {
            let pattern = Pattern { kind: query.kind, algorithm, root: 0, pairwise: query.pairwise };
            let keeps_order = !order_matters || keeps_order(pattern, self.topology);
            protocols.map(|protocol| Candidate { algorithm, protocol, predicted_us, keeps_order })
        };
        let bytes = 1 << size_class(query.bytes).min(usize::BITS - 2);
        self.ranking(query, bytes).into_iter().flat_map(with_each_protocol).collect()
    }
}

/// Everything that the user has said about how a communicator's calls are to run.
#[derive(Clone, Default)]
pub struct Policy {
    /// Hints and variables.
    pub config: Config,
    /// Overrides, oldest first.
    pub overrides: Vec<Rule>,
    /// The tuner file.
    pub table: Arc<Table>,
    /// The tuner.
    pub tuner: Option<Arc<dyn Tuner>>,
    /// The plugin that the tuner is, which each communicator starts for itself.
    pub plugin: Option<Plugin>,
}

/// A decision in the making.
struct Draft<'a> {
    query: &'a Query,
    all: &'a [Candidate],
    left: Vec<Candidate>,
    /// Why the algorithm, the protocol and the channels are what they are, once something has said.
    reasons: [Option<String>; 3],
    channels: Option<usize>,
    /// What has narrowed the algorithms and the protocols without settling them.
    lists: [Option<String>; 2],
    /// `None` if nobody will read it.
    passed_over: Option<Vec<String>>,
}

impl Draft<'_> {
    fn pass_over(&mut self, source: impl FnOnce() -> String, why: impl Display) {
        if let Some(passed_over) = &mut self.passed_over {
            passed_over.push(format!("{}: {why}", source()));
        }
    }

    /// Follows `choice` as a whole, unless it cannot run or goes against an earlier one.
    fn offer(&mut self, choice: Choice, source: impl Fn() -> String) -> bool {
        let has_algorithm = |it: &Candidate| choice.algorithm.is_none_or(|wanted| wanted == it.algorithm);
        let fits = |it: &Candidate| has_algorithm(it) && choice.protocol.is_none_or(|p| p == it.protocol);
        if !self.left.iter().any(fits) {
            let part = usize::from(self.left.iter().any(has_algorithm));
            let why = match self.reasons[part].as_ref().or(self.lists[part].as_ref()) {
                Some(earlier) if self.all.iter().any(fits) => format!("{earlier} comes first"),
                _ => format!("that algorithm cannot do this {}", self.query.kind),
            };
            self.pass_over(source, why);
            return false;
        }
        self.left.retain(fits);
        self.channels = self.channels.or(choice.channels);
        let given = [choice.algorithm.is_some(), choice.protocol.is_some(), choice.channels.is_some()];
        for (reason, _) in self.reasons.iter_mut().zip(given).filter(|(_, given)| *given) {
            reason.get_or_insert_with(&source);
        }
        true
    }

    fn offer_rule(&mut self, rule: &Rule, source: impl Fn() -> String) -> bool {
        match rule.misfit(self.query) {
            _ if rule.kind != self.query.kind => false,
            Some(why) => {
                self.pass_over(source, why);
                false
            }
            None => self.offer(rule.choice(), source),
        }
    }

    /// Keeps the candidates that a list `allows`, as long as one of them is `wanted`.
    fn narrow(
        &mut self,
        part: usize,
        source: String,
        allows: impl Fn(&Candidate) -> bool,
        wanted: impl Fn(&Candidate) -> bool,
    ) {
        if self.left.iter().any(|it| allows(it) && wanted(it)) {
            self.left.retain(allows);
            self.lists[part] = Some(source);
        } else {
            let earlier = self.reasons[part].as_ref().map(|earlier| format!("{earlier} comes first"));
            self.pass_over(
                || source,
                earlier.as_deref().unwrap_or("it leaves nothing that can do this call"),
            );
        }
    }

    /// Puts the cost model's choice first: the best that keeps the order, if there is one and that matters.
    fn lead_with_default(&mut self, any_order: bool) {
        let best = self.left.iter().position(|it| it.keeps_order || any_order).unwrap_or(0);
        self.left[..=best].rotate_right(1);
    }

    fn ask(&mut self, tuner: &dyn Tuner) {
        let source = || format!("the tuner {}", tuner.name());
        let is_usable = match catch_unwind(AssertUnwindSafe(|| tuner.choose(self.query, &self.left))) {
            Ok(choice) if choice.channels.is_none_or(|channels| (1..=MAX_CHANNELS).contains(&channels)) => {
                self.offer(choice, source)
            }
            _ => false,
        };
        if !is_usable {
            warn_once(format!("{} made a choice for {} that cannot be used", source(), self.query.kind));
        }
    }
}

impl Policy {
    /// How to run the collective `query`, whose own options are `given`. Only a `verbose` answer lists what was
    /// passed over, and predicts the time for the exact size.
    pub fn decide(&self, query: &Query, given: Choice, site: &Site<'_>, verbose: bool) -> Explanation {
        let all = site.candidates(query);
        let mut draft = Draft {
            query,
            all: &all,
            left: all.clone(),
            reasons: Default::default(),
            channels: None,
            lists: Default::default(),
            passed_over: verbose.then(Vec::new),
        };
        let any_order = self.config.get(&settings::ANY_ORDER);
        draft.offer(given, || "the call's own option".to_owned());
        let overridden = self.follow_overrides(&mut draft);
        self.follow_hints(&mut draft, any_order);
        let needs_native = given != Choice::default() || overridden || draft.reasons[0].is_some();
        if let Some(tuner) = &self.tuner {
            draft.lead_with_default(any_order);
            draft.ask(&**tuner);
        }
        self.follow_file(&mut draft);
        draft.lead_with_default(any_order);

        let Candidate { algorithm, protocol, mut predicted_us, keeps_order } = draft.left[0];
        if verbose {
            let exact = site.ranking(query, query.bytes).into_iter().find(|it| it.0 == algorithm);
            predicted_us = exact.map_or(predicted_us, |it| it.1);
        }
        let (backend, backend_reason) = self.backend(query, needs_native);
        // In NCCL, `ll128` suits large calls, so files and variables that were written for it ask for that.
        let crawls = protocol == Protocol::LowLatency && query.bytes > TOO_LARGE_FOR_LOW_LATENCY;
        let on_shared_memory = backend == Some(Backend::Native) && site.shared_memory && !query.device;
        if let Some(source) = draft.reasons[1].as_ref().or(draft.lists[1].as_ref())
            && crawls
            && on_shared_memory
            && given.protocol.is_none()
        {
            warn_once(format!(
                "{source} has large calls run by ll, which ll128 means here too; simple is faster"
            ));
        }
        let mut reason = |part: usize, default: &str| {
            let within = draft.lists.get(part).and_then(Option::as_ref);
            let default =
                || within.map_or_else(|| default.to_owned(), |list| format!("{default}, within {list}"));
            draft.reasons[part].take().unwrap_or_else(default)
        };
        let reasons = Reasons {
            backend: backend_reason,
            algorithm: reason(0, "the cost model"),
            protocol: reason(1, "the call's size"),
            channels: reason(2, "the default"),
        };
        let channels = draft.channels.or(site.channels(query).filter(|_| backend == Some(Backend::Native)));
        let passed_over = draft.passed_over.unwrap_or_default();
        Explanation {
            backend,
            algorithm,
            protocol,
            channels,
            keeps_order,
            predicted_us,
            reasons,
            passed_over,
            needs_native,
        }
    }

    /// True if an override applies.
    fn follow_overrides(&self, draft: &mut Draft<'_>) -> bool {
        if draft.query.kind == CallKind::ReduceScatter && draft.query.op == Some(OpKind::Avg) {
            let switches = [&settings::PAT_AVERAGE, &settings::PAT_AVERAGE_HINT];
            if let Some(switch) = switches.into_iter().find(|switch| self.config.get(switch)) {
                let pat = Choice::new(Some(Algorithm::Pat), None, None);
                draft.offer(pat, || self.config.describe(&switch.spec));
            }
        }
        self.overrides.iter().rev().any(|rule| draft.offer_rule(rule, || format!("the override {rule}")))
    }

    fn follow_hints(&self, draft: &mut Draft<'_>, any_order: bool) {
        let (config, query) = (&self.config, draft.query);
        let mut offer = |spec: &Spec, choice| draft.offer(choice, || config.describe(spec));
        if let Some(hint) = ctran_hint(query)
            && let Some(Ctran::Yes(algorithm)) = config.get(hint)
        {
            offer(&hint.spec, Choice::new(algorithm, None, None));
        }
        offer(&settings::ALGORITHM.spec, Choice::new(config.get(&settings::ALGORITHM), None, None));
        offer(&settings::PROTOCOL.spec, Choice::new(None, config.get(&settings::PROTOCOL), None));
        offer(&settings::CHANNELS.spec, Choice::new(None, None, config.get(&settings::CHANNELS)));

        if let Some(list) = config.get(&settings::ALGORITHMS).of(query.kind) {
            // Excluding all the others is not asking for another order of addition.
            let wanted = |it: &Candidate| it.keeps_order || any_order || list.names(it.algorithm);
            draft.narrow(
                0,
                config.describe(&settings::ALGORITHMS.spec),
                |it| list.allows(it.algorithm),
                wanted,
            );
        }
        if let Some(list) = config.get(&settings::PROTOCOLS).of(query.kind) {
            draft.narrow(
                1,
                config.describe(&settings::PROTOCOLS.spec),
                |it| list.allows(it.protocol),
                |_| true,
            );
        }
    }

    fn follow_file(&self, draft: &mut Draft<'_>) {
        let (kind, mut winner) = (draft.query.kind, None);
        for row in self.table.rows.iter().filter(|row| row.rule.kind == kind) {
            let source = || format!("{}:{}", self.table.path, row.line);
            match (&row.switch_algorithm, winner) {
                (_, Some(_)) if draft.passed_over.is_none() => return,
                (Some(name), _) => draft.pass_over(source, format_args!("native has no {name}")),
                (None, Some(line)) => match row.rule.misfit(draft.query) {
                    Some(why) => draft.pass_over(source, why),
                    None => draft.pass_over(source, format_args!("line {line} comes first")),
                },
                (None, None) => winner = draft.offer_rule(&row.rule, source).then_some(row.line),
            }
        }
    }

    /// In order, the sizes that a rule treats differently from one byte less. `None` if any size may differ.
    pub fn cuts(&self) -> Option<Vec<u64>> {
        let rules = self.overrides.iter().chain(self.table.rows.iter().map(|row| &row.rule));
        let mut cuts: Vec<_> =
            rules.flat_map(|rule| [rule.min_bytes, rule.max_bytes.saturating_add(1)]).collect();
        // The size classes already change just past each power of two.
        cuts.retain(|&cut| cut != 0 && cut != u64::MAX && !(cut - 1).is_power_of_two());
        cuts.sort_unstable();
        cuts.dedup();
        self.tuner.is_none().then_some(cuts)
    }
}
