//! Direct exchange: every value goes straight to the rank that needs it, in one stage.

use super::Seat;
use crate::plan::{Fold, Load, Part, Parts, Pass, Plan, Stage};

/// Brings each rank its own block from all the others.
pub(super) fn funnel(seat: Seat) -> Plan {
    let passes = seat.others().map(|to| Pass { to, block: to }).collect();
    let stage = Stage { passes, folds: vec![fold_all(seat, seat.rank)] };
    seat.plan(seat.ranks, Load { passed: seat.ranks - 1, ..reducing_load(seat) }, vec![stage])
}

/// Brings `root` the whole buffer from all the others.
pub(super) fn star(seat: Seat, root: u32) -> Plan {
    let mut stage = Stage::default();
    if seat.rank == root {
        stage.folds.push(fold_all(seat, 0));
    } else {
        stage.passes.push(Pass { to: root, block: 0 });
    }
    seat.plan(1, reducing_load(seat), vec![stage])
}

/// Brings every rank the whole buffer from all the others.
pub(super) fn mesh(seat: Seat) -> Plan {
    let passes = seat.others().map(|to| Pass { to, block: 0 }).collect();
    seat.plan(1, reducing_load(seat), vec![Stage { passes, folds: vec![fold_all(seat, 0)] }])
}

/// Brings `root` each other rank's own block, which is finished.
pub(super) fn gather(seat: Seat, root: u32) -> Plan {
    let mut stage = Stage::default();
    if seat.rank == root {
        stage.folds.extend(seat.others().map(|peer| take_own_block(seat, peer)));
    } else {
        stage.passes.push(Pass { to: root, block: seat.rank });
    }
    seat.plan(seat.ranks, Load { received: seat.ranks - 1, ..load(seat) }, vec![stage])
}

/// Swaps a block with every other rank.
pub(super) fn all_to_all(seat: Seat) -> Plan {
    let passes = seat.others().map(|to| Pass { to, block: to }).collect();
    let folds = seat.others().rev().map(|peer| take_own_block(seat, peer)).collect();
    let load = Load { passed: seat.ranks - 1, received: seat.ranks - 1, ..load(seat) };
    seat.plan(seat.ranks, load, vec![Stage { passes, folds }])
}

fn take_own_block(seat: Seat, peer: u32) -> Fold {
    Fold::new(peer, [Part::From { peer, ranks: seat.ranks }])
}

/// Reduces every rank's input in the fixed order: each host's ranks, then the hosts.
fn fold_all(seat: Seat, block: u32) -> Fold {
    let parts = |host: &Vec<u32>| host.iter().map(|&rank| seat.part(rank, 1)).collect();
    let parts = match seat.topology.hosts() {
        [host] => Parts::Flat(parts(host)),
        hosts => Parts::Grouped(hosts.iter().map(parts).collect()),
    };
    Fold { block, parts }
}

fn load(seat: Seat) -> Load {
    Load { peers: seat.ranks - 1, messages: seat.ranks - 1, passed: 1, received: 1, ..Load::default() }
}

fn reducing_load(seat: Seat) -> Load {
    let scratch = match seat.topology.hosts() {
        [_] => 0,
        hosts => hosts.iter().filter(|host| host.len() > 1).count() as u32,
    };
    Load { scratch, ..load(seat) }
}
