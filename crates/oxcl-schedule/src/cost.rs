//! Picks an algorithm for a call.

use oxcl_core::{Algorithm, CallKind, DataType};

use crate::{Pattern, Topology, supports};

/// What carries a call's data.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fabric {
    /// Whether the buffers are on a GPU, where every round costs a meeting.
    pub device: bool,
    /// Whether ranks on one host share memory. If not, they use TCP.
    pub shared_memory: bool,
    /// Whether there are more ranks than cores, or processes share a GPU: each round costs a context switch.
    pub crowded: bool,
}

/// The algorithm for a call whose larger buffer has `bytes`. Every rank gets the same answer.
pub fn choose(
    kind: CallKind,
    pairwise: bool,
    bytes: usize,
    _dtype: DataType,
    _need_order: bool,
    topology: &Topology,
    fabric: Fabric,
) -> Algorithm {
    let two_shot = Pattern { kind, algorithm: Algorithm::TwoShot, root: 0, pairwise };
    let small = if fabric.device { 1 << 20 } else { 1 << 13 };
    if topology.ranks() > 2 && bytes > small && supports(two_shot, topology) {
        Algorithm::TwoShot
    } else {
        Algorithm::OneShot
    }
}
