//! The cost model, and the choice of an algorithm by it.
//!
//! A call takes the sum of its rounds, and a round takes as long as its busiest rank or host, or the cores that its ranks share. `formulas`
//! describes each algorithm's rounds in closed form, `simulate` reads them off real schedules, and `prices`
//! turns either into time.

mod formulas;
mod prices;
mod simulate;

use oxcl_core::{Algorithm, CallKind, DataType};

use self::formulas::Formulas;
pub use self::simulate::{Prediction, simulate};
use crate::{Pattern, Topology, keeps_order, supports};

/// What carries a call's data.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fabric {
    /// Whether the buffers are on a GPU, where every round costs a meeting.
    pub device: bool,
    /// Whether ranks on one host share memory. If not, they use TCP.
    pub shared_memory: bool,
    /// How many ranks share each core, or processes each GPU. Above 1, each round costs context switches.
    pub crowding: u32,
}

/// Between algorithms of equal cost, the earlier is chosen.
const PREFERENCE: [Algorithm; 7] = [
    Algorithm::OneShot,
    Algorithm::TwoShot,
    Algorithm::TwoLevel,
    Algorithm::Tree,
    Algorithm::HalvingDoubling,
    Algorithm::Pat,
    Algorithm::Ring,
];

/// From this size on, two ranks on shared memory all-reduce in two shots.
const SPLIT_PAIR_BYTES: usize = 64 << 10;

/// The algorithms that can do a call whose larger buffer has `bytes`, best first, each with its time in
/// microseconds. Every rank gets the same answer: it rests on IEEE arithmetic alone, and on no rank or root.
pub fn ranking(
    kind: CallKind,
    pairwise: bool,
    bytes: usize,
    dtype: DataType,
    topology: &Topology,
    fabric: Fabric,
) -> Vec<(Algorithm, f64)> {
    let formulas = (topology.ranks() > 1).then(|| Formulas::new(kind, bytes, dtype, topology, fabric));
    let mut ranking: Vec<(Algorithm, f64)> = Vec::with_capacity(PREFERENCE.len());
    for algorithm in PREFERENCE {
        if supports(Pattern { kind, algorithm, root: 0, pairwise }, topology) {
            let time = formulas.as_ref().map_or(0.0, |formulas| formulas.time(algorithm));
            // Rounding must not break a tie, and two ranks send no less in a second round.
            let beats = |other: &(Algorithm, f64)| time < other.1 * (1.0 - 1e-9) && topology.ranks() > 2;
            ranking.insert(ranking.iter().position(beats).unwrap_or(ranking.len()), (algorithm, time));
        }
    }
    // They do each add only half, which pays once that outweighs a round.
    let is_near_pair = topology.ranks() == 2 && topology.hosts().len() == 1 && fabric.shared_memory;
    if is_near_pair && !fabric.device && kind == CallKind::AllReduce && bytes >= SPLIT_PAIR_BYTES {
        ranking.swap(0, 1);
    }
    ranking
}

/// The first of the [`ranking`], among those that keep the fixed order if `need_order`.
pub fn choose(
    kind: CallKind,
    pairwise: bool,
    bytes: usize,
    dtype: DataType,
    need_order: bool,
    topology: &Topology,
    fabric: Fabric,
) -> Algorithm {
    let is_usable = |&algorithm: &Algorithm| {
        !need_order || keeps_order(Pattern { kind, algorithm, root: 0, pairwise }, topology)
    };
    let ranking = ranking(kind, pairwise, bytes, dtype, topology, fabric);
    ranking.into_iter().map(|(algorithm, _)| algorithm).find(is_usable).unwrap_or(Algorithm::OneShot)
}

#[cfg(test)]
mod tests;
