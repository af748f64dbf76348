//! Runs the checker on every algorithm, and on schedules broken on purpose.

mod broken;
mod proofs;

use oxcl_core::{Algorithm, CallKind};

use crate::{Pattern, Schedule, Topology, build};

fn pattern(kind: CallKind, algorithm: Algorithm) -> Pattern {
    Pattern { kind, algorithm, root: 0, pairwise: false }
}

fn one_host(ranks: usize) -> Topology {
    Topology::from_labels(vec![0; ranks])
}

fn build_all(pattern: Pattern, topology: &Topology) -> Vec<Schedule> {
    (0..topology.ranks()).map(|rank| build(pattern, topology, rank).unwrap()).collect()
}
