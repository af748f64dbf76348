//! Which algorithm can do which call, and how each call is composed from an algorithm's funnel.

mod direct;

use oxcl_core::{Algorithm, CallKind};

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
    let fits = match algorithm {
        Algorithm::OneShot => matches!(
            kind,
            AllReduce
                | Barrier
                | Reduce
                | Broadcast
                | AllGather
                | ReduceScatter
                | AllToAll
                | Gather
                | Scatter
        ),
        _ if pairwise => false,
        Algorithm::TwoShot => matches!(kind, AllReduce | Barrier | Reduce | Broadcast),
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
pub fn build(pattern: Pattern, topology: &Topology, rank: usize) -> Option<Schedule> {
    if !supports(pattern, topology) || rank >= topology.ranks() {
        return None;
    }
    let seat = Seat { topology, rank: rank as u32, ranks: topology.ranks() as u32 };
    let mut plan = if seat.ranks == 1 { alone(seat) } else { compose(pattern, seat) };
    // No message brings a rank what it has itself.
    if (seat.ranks == 1 || !pattern.reduces() && pattern.kind != CallKind::Broadcast)
        && pattern.wants(seat.rank, seat.rank)
        && (pattern.kind != CallKind::Scatter || seat.rank == pattern.root)
    {
        plan.stages[0].folds.insert(0, Fold::new(seat.rank, [Part::Own]));
    }
    Some(lower(pattern, plan))
}

fn alone(seat: Seat) -> Plan {
    seat.plan(1, Load::default(), vec![Stage::default()])
}

fn compose(Pattern { kind, algorithm, root, .. }: Pattern, seat: Seat) -> Plan {
    use CallKind::*;
    let there_and_back = |funnel: Plan| {
        let back = funnel.mirror();
        funnel.then(back)
    };
    match (kind, algorithm) {
        (AllToAll, _) => direct::all_to_all(seat),
        (Gather, _) => direct::gather(seat, root),
        (Scatter, _) => direct::gather(seat, root).mirror(),
        (ReduceScatter, _) => direct::funnel(seat),
        (AllGather, _) => direct::funnel(seat).mirror(),
        (Reduce, Algorithm::OneShot) => direct::star(seat, root),
        (Broadcast, Algorithm::OneShot) => direct::star(seat, root).mirror(),
        (Reduce, _) => {
            let mut plan = direct::funnel(seat).then(direct::gather(seat, root));
            // Off the root, the finished block has no place in the output.
            plan.load.scratch += 1;
            plan
        }
        (Broadcast, _) => {
            direct::gather(seat, root).mirror().then(direct::funnel(seat).mirror().sparing(root))
        }
        (_, Algorithm::OneShot) => direct::mesh(seat),
        _ => there_and_back(direct::funnel(seat)),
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
