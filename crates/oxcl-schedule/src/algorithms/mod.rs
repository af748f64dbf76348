//! Which algorithm can do which call, and how each call is composed from an algorithm's funnel.

mod direct;
mod pairing;
mod ring;
mod two_level;

use oxcl_core::{Algorithm, CallKind};

pub(crate) use self::pairing::{depth, halving_peers};
pub(crate) use self::ring::pat_stride;
use crate::lower::lower;
use crate::plan::{Fold, Load, Part, Plan, Stage};
use crate::{Schedule, Topology};

/// Everything about a call that its schedule depends on, besides where the ranks are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Pattern {
    /// What the call does. A barrier is an all-reduce of no elements.
    pub kind: CallKind,
    /// How its data moves.
    pub algorithm: Algorithm,
    /// Its root, if it has one.
    pub root: u32,
    /// Whether only the two ranks of a pair know a block's length, as in the uneven all-to-all, gather and
    /// scatter. No third rank can then pass a block on.
    pub pairwise: bool,
}

impl Pattern {
    pub(crate) fn reduces(self) -> bool {
        self.kind.reduces() || self.kind == CallKind::Barrier
    }

    /// Whether the call writes `block` to the output of `rank`.
    pub(crate) fn wants(self, rank: u32, block: u32) -> bool {
        match self.kind {
            CallKind::Reduce | CallKind::Gather => rank == self.root,
            CallKind::ReduceScatter | CallKind::Scatter => rank == block,
            CallKind::Broadcast => rank != self.root,
            _ => true,
        }
    }
}

/// Whether [`build`] has a schedule for this pattern.
pub fn supports(pattern: Pattern, topology: &Topology) -> bool {
    use CallKind::*;
    let Pattern { kind, algorithm, root, pairwise } = pattern;
    let all_reduces = matches!(kind, AllReduce | Barrier);
    let whole = all_reduces || matches!(kind, Reduce | Broadcast);
    let by_owner = matches!(kind, AllGather | ReduceScatter);
    let fits = match algorithm {
        Algorithm::OneShot => whole || by_owner || matches!(kind, AllToAll | Gather | Scatter),
        _ if pairwise => false,
        Algorithm::TwoShot => whole,
        Algorithm::Tree => whole || matches!(kind, Gather | Scatter),
        Algorithm::Ring | Algorithm::TwoLevel => whole || by_owner,
        Algorithm::HalvingDoubling => all_reduces || by_owner,
        Algorithm::Pat => by_owner,
        _ => false,
    };
    fits && topology.ranks() > if kind.has_root() { root as usize } else { 0 }
}

/// Whether the pattern reduces in the fixed order, whichever rank is its root. A call that reduces no
/// elements does.
pub fn keeps_order(pattern: Pattern, topology: &Topology) -> bool {
    !matches!(pattern.algorithm, Algorithm::Ring | Algorithm::Pat)
        || !pattern.kind.reduces()
        || topology.ranks() <= 2
}

/// The schedule of `rank`; `None` if the algorithm cannot do this call, or the rank or root does not exist.
///
/// A block in scratch has its length in the input. So a tree scatter needs the input's layout on every rank,
/// though only the root has that buffer.
pub fn build(pattern: Pattern, topology: &Topology, rank: usize) -> Option<Schedule> {
    if !supports(pattern, topology) || rank >= topology.ranks() {
        return None;
    }
    let seat = Seat { topology, rank: rank as u32, ranks: topology.ranks() as u32 };
    let mut plan = match seat.ranks {
        1 => seat.plan(1, Load::default(), vec![Stage::default()]),
        _ => compose(pattern, seat),
    };
    // No message brings a rank what it has itself.
    let copies_own_block = match pattern.kind {
        CallKind::AllGather | CallKind::AllToAll => true,
        CallKind::Gather | CallKind::Scatter => seat.rank == pattern.root,
        _ => pattern.reduces() && seat.ranks == 1,
    };
    if copies_own_block {
        plan.stages[0].folds.insert(0, Fold::new(seat.rank, [Part::Own]));
    }
    Some(lower(pattern, plan))
}

fn compose(Pattern { kind, algorithm, root, .. }: Pattern, seat: Seat) -> Plan {
    use {Algorithm::*, CallKind::*};
    let to_owners = || match algorithm {
        Ring => ring::ring(seat),
        Pat => ring::pat(seat),
        HalvingDoubling => pairing::halving(seat),
        TwoLevel => two_level::funnel(seat),
        _ => direct::funnel(seat),
    };
    let whole_to = |root| match algorithm {
        Ring => ring::chain(seat, root),
        Tree => pairing::tree(seat, root),
        _ => direct::star(seat, root),
    };
    let gather = || match algorithm {
        Tree => pairing::gather(seat, root),
        TwoLevel => two_level::gather(seat, root),
        _ => direct::gather(seat, root),
    };
    let there_and_back = |funnel: Plan| {
        let back = funnel.mirror();
        funnel.then(back)
    };
    match (kind, algorithm) {
        (AllToAll, _) => direct::all_to_all(seat),
        (Gather, _) => gather(),
        (Scatter, _) => gather().mirror(),
        (ReduceScatter, _) => to_owners(),
        (AllGather, _) => to_owners().mirror(),
        (Reduce, TwoShot | TwoLevel) => {
            let mut plan = to_owners().then(gather());
            // Off the root, the finished block has no place in the output.
            plan.load.scratch += 1;
            plan
        }
        (Reduce, _) => whole_to(root),
        (Broadcast, TwoShot) => gather().mirror().then(to_owners().mirror().sparing(root)),
        (Broadcast, TwoLevel) => two_level::broadcast(seat, root),
        (Broadcast, _) => whole_to(root).mirror(),
        (_, OneShot) => direct::mesh(seat),
        (_, Tree) => there_and_back(whole_to(0)),
        _ => there_and_back(to_owners()),
    }
}

/// The rank that a plan is made for.
#[derive(Clone, Copy)]
struct Seat<'a> {
    topology: &'a Topology,
    rank: u32,
    ranks: u32,
}

impl Seat<'_> {
    /// The other ranks, from the next one round.
    fn others(self) -> impl DoubleEndedIterator<Item = u32> {
        (1..self.ranks).map(move |distance| (self.rank + distance) % self.ranks)
    }

    /// The value that `holder` has, of `ranks` contributions.
    fn part(self, holder: u32, ranks: u32) -> Part {
        if holder == self.rank { Part::Own } else { Part::From { peer: holder, ranks } }
    }

    fn plan(self, blocks: u32, load: Load, stages: Vec<Stage>) -> Plan {
        Plan { rank: self.rank, ranks: self.ranks, blocks, load, stages }
    }
}
