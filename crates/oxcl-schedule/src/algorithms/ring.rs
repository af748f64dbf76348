//! Algorithms that pass blocks round a circle of the ranks: the ring, the chain and PAT.
//!
//! The circle takes the hosts in turn, so that neighbours share a host wherever they can. A block's sum
//! starts at a different rank for each owner, so none of these keeps the fixed order.

use super::Seat;
use crate::plan::{Fold, Load, Part, Pass, Plan, Stage};

/// The most blocks that PAT sends in one round. More would save rounds and cost scratch.
const PAT_BATCH: u32 = 16;

/// Brings each rank its own block, which starts at the next rank and goes all the way round.
pub(super) fn ring(seat: Seat) -> Plan {
    let circle = Circle::new(seat);
    let stage = |hops| Stage {
        passes: vec![Pass { to: circle.ahead(1), block: circle.behind(hops) }],
        folds: vec![circle.fold(circle.behind(hops + 1), 1, hops)],
    };
    seat.plan(seat.ranks, neighbours(seat, 2), (1..seat.ranks).map(stage).collect())
}

/// Brings `root` the whole buffer, which starts at the next rank and goes all the way round.
pub(super) fn chain(seat: Seat, root: u32) -> Plan {
    let circle = Circle::new(seat);
    let before = (1..=seat.ranks).take_while(|&hops| circle.behind(hops) != root).count();
    let mut stages = vec![Stage::default(); seat.ranks as usize - 1];
    if before > 0 {
        stages[before - 1].folds.push(circle.fold(0, 1, before as u32));
    }
    if seat.rank != root {
        stages[before].passes.push(Pass { to: circle.ahead(1), block: 0 });
    }
    seat.plan(1, neighbours(seat, 1), stages)
}

/// Brings each rank its own block, along a binomial tree turned to end there.
///
/// The block of the rank `distance` ahead moves on by the lowest set bit of that distance, once the values
/// from the distances just beyond it have been folded in.
pub(super) fn pat(seat: Seat) -> Plan {
    let circle = Circle::new(seat);
    let (ranks, stride) = (seat.ranks, pat_stride(seat.ranks));
    let lowest_bit = |distance: u32| 1 << distance.trailing_zeros();
    let linear = (1..stride).rev().map(|first| (first, stride));
    let hops = std::iter::successors(Some(stride), |hop| Some(hop * 2)).take_while(|&hop| hop < ranks);

    // Every rank's plan has the same shape, so its own load is everyone's.
    let mut load = Load { peers: (2 * super::depth(ranks as usize)).min(ranks - 1), ..Load::default() };
    let mut begun = vec![false; ranks as usize];
    let mut live = 0;
    let stages = linear.chain(hops.map(|hop| (hop, hop * 2))).map(|(first, step)| {
        let (hop, mut stage, mut leaving) = (lowest_bit(first), Stage::default(), 0);
        for distance in (first..ranks).step_by(step as usize) {
            stage.passes.push(Pass { to: circle.ahead(hop), block: circle.ahead(distance) });
            stage.folds.push(circle.fold(circle.ahead(distance - hop), hop, hop.min(ranks - distance)));
            leaving += u32::from(begun[distance as usize]);
            live += u32::from(!std::mem::replace(&mut begun[(distance - hop) as usize], true));
        }
        load.scratch = load.scratch.max(live);
        load.messages = load.messages.max(stage.passes.len() as u32);
        load.partials |= leaving > 0;
        live -= leaving;
        stage
    });
    let stages = stages.collect();
    seat.plan(ranks, Load { passed: load.messages, received: load.messages, ..load }, stages)
}

/// How far apart the blocks lie that PAT sends together while it cannot yet send a whole level at once.
pub(crate) fn pat_stride(ranks: u32) -> u32 {
    (ranks.next_power_of_two() / PAT_BATCH).max(2)
}

fn neighbours(seat: Seat, scratch: u32) -> Load {
    let (scratch, peers) = (scratch.min(seat.ranks - 2), 2.min(seat.ranks - 1));
    Load { scratch, peers, messages: 1, passed: 1, received: 1, partials: seat.ranks > 2 }
}

/// All ranks, host by host, starting from this one.
struct Circle(Vec<u32>);

impl Circle {
    fn new(seat: Seat) -> Self {
        let mut ranks = seat.topology.hosts().concat();
        let before = ranks.iter().take_while(|&&rank| rank != seat.rank).count();
        ranks.rotate_left(before);
        Self(ranks)
    }

    fn ahead(&self, hops: u32) -> u32 {
        self.0[hops as usize % self.0.len()]
    }

    fn behind(&self, hops: u32) -> u32 {
        self.ahead(self.0.len() as u32 - hops)
    }

    /// Adds to `block` the value, of `ranks` contributions, from the rank `hops` behind.
    fn fold(&self, block: u32, hops: u32, ranks: u32) -> Fold {
        Fold::new(block, [Part::From { peer: self.behind(hops), ranks }, Part::Own])
    }
}
