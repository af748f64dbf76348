//! A rule: which calls it is for, and how they are to run.

use std::fmt;
use std::ops::{Bound, RangeBounds};

use oxcl_core::CallKind::{self, *};
use oxcl_core::{Algorithm, Error, MAX_CHANNELS, Protocol, Result};
use oxcl_schedule::{Pattern, Topology, supports};
use serde::{Deserialize, Serialize};

use crate::{Choice, Query};

/// The calls that can be tuned.
pub const COLLECTIVES: [CallKind; 9] =
    [AllReduce, Broadcast, Reduce, AllGather, ReduceScatter, AllToAll, Gather, Scatter, Barrier];

/// The one of [`COLLECTIVES`] with this name, or what was expected.
pub fn collective(text: &str) -> Result<CallKind, String> {
    let kind = text.parse().ok().filter(|kind| COLLECTIVES.contains(kind));
    kind.ok_or_else(|| format!("expected one of {}", COLLECTIVES.map(CallKind::name).join(", ")))
}

/// How to run the calls of one kind and range of sizes: an override, or a row of a tuner file.
///
/// A condition that is `None` matches any call. It prints as a row of a tuner file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rule {
    /// The kind of call.
    pub kind: CallKind,
    /// The least size of the call's larger buffer.
    pub min_bytes: u64,
    /// The greatest.
    pub max_bytes: u64,
    /// The algorithm to use.
    pub algorithm: Option<Algorithm>,
    /// The protocol to use.
    pub protocol: Option<Protocol>,
    /// The channels to use.
    pub channels: Option<usize>,
    /// Only on this many hosts.
    pub hosts: Option<usize>,
    /// Only on this many ranks.
    pub ranks: Option<usize>,
    /// Only in groups of this many collectives.
    pub grouped: Option<usize>,
    /// Only for calls that are, or are not, persistent or on registered buffers.
    pub registered: Option<bool>,
}

impl Rule {
    /// A rule for these calls that chooses nothing yet.
    pub fn new(kind: CallKind, bytes: impl RangeBounds<u64>) -> Self {
        let first = match bytes.start_bound() {
            Bound::Included(&min) => Some(min),
            Bound::Excluded(below) => below.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let last = match bytes.end_bound() {
            Bound::Included(&max) => Some(max),
            Bound::Excluded(above) => above.checked_sub(1),
            Bound::Unbounded => Some(u64::MAX),
        };
        let (min_bytes, max_bytes) = first.zip(last).unwrap_or((1, 0));
        Self {
            kind,
            min_bytes,
            max_bytes,
            algorithm: None,
            protocol: None,
            channels: None,
            hosts: None,
            ranks: None,
            grouped: None,
            registered: None,
        }
    }

    /// Chooses the algorithm. Ring and PAT add floats in another order than the fixed one.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm: Some(algorithm), ..self }
    }

    /// Chooses the protocol.
    pub fn protocol(self, protocol: Protocol) -> Self {
        Self { protocol: Some(protocol), ..self }
    }

    /// Chooses the sockets per peer or CUDA blocks, from 1 to 1024.
    pub fn channels(self, channels: usize) -> Self {
        Self { channels: Some(channels), ..self }
    }

    /// Refuses an override that could never apply.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        let Self { kind, min_bytes, max_bytes, .. } = *self;
        let can = |algorithm| {
            supports(Pattern { kind, algorithm, root: 0, pairwise: false }, &Topology::from_labels([0]))
        };
        Err(Error::invalid(match (self.algorithm, self.channels) {
            _ if !COLLECTIVES.contains(&kind) => format!("{kind} has no algorithms to choose from"),
            _ if min_bytes > max_bytes => format!("no size is from {min_bytes} to {max_bytes} bytes"),
            (Some(algorithm), _) if !can(algorithm) => format!("the {algorithm} algorithm cannot do {kind}"),
            (_, Some(channels)) if !(1..=MAX_CHANNELS).contains(&channels) => {
                format!("{channels} channels: expected 1 to {MAX_CHANNELS}")
            }
            _ => return Ok(()),
        }))
    }

    pub(crate) fn choice(&self) -> Choice {
        Choice::new(self.algorithm, self.protocol, self.channels)
    }

    /// The first condition that `query` fails, if any, for a rule of its kind.
    #[doc(hidden)]
    pub fn misfit(&self, query: &Query) -> Option<&'static str> {
        let differs = |wanted: Option<usize>, actual| wanted.is_some_and(|wanted| wanted != actual);
        let conditions = [
            (query.pairwise, "an uneven call has no one size"),
            ((query.bytes as u64) < self.min_bytes, "the call is smaller than min_bytes"),
            (query.bytes as u64 > self.max_bytes, "the call is larger than max_bytes"),
            (differs(self.hosts, query.hosts), "nNodes differs"),
            (differs(self.ranks, query.ranks), "nRanks differs"),
            (differs(self.grouped, query.grouped), "numPipeOps differs"),
            (self.registered.is_some_and(|wanted| wanted != query.registered), "regBuff differs"),
        ];
        conditions.into_iter().find_map(|(fails, why)| fails.then_some(why))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{},", self.kind.name().replace('-', ""), self.min_bytes)?;
        match self.max_bytes {
            u64::MAX => f.write_str("-1")?,
            bytes => write!(f, "{bytes}")?,
        }
        let algorithm = self.algorithm.map_or("auto", Algorithm::name);
        write!(f, ",{algorithm},{}", self.protocol.map_or("auto", Protocol::name))?;
        let numbers = [self.channels, self.hosts, self.ranks, self.grouped, self.registered.map(usize::from)];
        numbers.into_iter().try_for_each(|number| write!(f, ",{}", number.map_or(-1, |it| it as i128)))
    }
}
