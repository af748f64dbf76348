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

/// The cheapest algorithm for a call whose larger buffer has `bytes`, among those that keep the fixed order
/// if `need_order`. Every rank gets the same answer: it rests on IEEE arithmetic alone, and on no rank or root.
pub fn choose(
    kind: CallKind,
    pairwise: bool,
    bytes: usize,
    dtype: DataType,
    need_order: bool,
    topology: &Topology,
    fabric: Fabric,
) -> Algorithm {
    // Two ranks have nothing to gain from a second round, and pairwise ranks do not agree on `bytes`.
    if topology.ranks() <= 2 || pairwise {
        return Algorithm::OneShot;
    }
    let formulas = Formulas::new(kind, bytes, dtype, topology, fabric);
    let mut best = (Algorithm::OneShot, f64::INFINITY);
    for algorithm in PREFERENCE {
        let pattern = Pattern { kind, algorithm, root: 0, pairwise };
        if supports(pattern, topology) && (!need_order || keeps_order(pattern, topology)) {
            let time = formulas.time(algorithm);
            // Rounding must not break a tie.
            if time < best.1 * (1.0 - 1e-9) {
                best = (algorithm, time);
            }
        }
    }
    best.0
}

#[cfg(test)]
mod tests;
