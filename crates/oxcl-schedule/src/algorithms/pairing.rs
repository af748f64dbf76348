//! The binomial tree, and recursive halving: both follow the fixed order's own pairs.
//!
//! Neighbouring groups of 1, 2, 4, ... ranks merge inside each host, and then groups of hosts do. A group
//! with no neighbour sits the level out. Which groups merge never varies, so the order is kept; only the
//! member that holds a group's value does, and it is steered by the address of the rank that the block is
//! bound for. A tree steers one block to the root; halving steers each block to its owner.

use std::ops::Range;

use super::Seat;
use crate::Topology;
use crate::plan::{Fold, Load, Part, Pass, Plan, Stage};

/// Brings `root` the whole buffer.
pub(super) fn tree(seat: Seat, root: u32) -> Plan {
    let pairs = Pairs::new(seat);
    let deep = seat.ranks > 2;
    let peers = pairs.levels().count() as u32;
    let load = Load { scratch: deep.into(), peers, messages: 1, passed: 1, received: 1, partials: deep };
    seat.plan(1, load, pairs.reduce(vec![(0, Address::of(seat.topology, root))]))
}

/// Brings each rank its own block.
pub(super) fn halving(seat: Seat) -> Plan {
    let (hosts, deep) = (seat.topology.hosts(), seat.ranks > 2);
    let halves = seat.ranks.is_power_of_two() && hosts.iter().all(|host| host.len() == hosts[0].len());
    let most = if halves { seat.ranks / 2 } else { seat.ranks - 1 };
    let load = Load {
        scratch: if deep { most } else { 0 },
        peers: halving_peers(seat.topology),
        messages: most,
        passed: most,
        received: most,
        partials: deep,
    };
    let blocks = (0..seat.ranks).map(|block| (block, Address::of(seat.topology, block)));
    seat.plan(seat.ranks, load, Pairs::new(seat).reduce(blocks.collect()))
}

/// Brings `root` each other rank's own block, along the tree.
pub(super) fn gather(seat: Seat, root: u32) -> Plan {
    let pairs = Pairs::new(seat);
    let target = Address::of(seat.topology, root);
    let mut holding = true;
    let stages = pairs.levels().map(|level| {
        let mut stage = Stage::default();
        let Some((ours, theirs)) = pairs.groups(level).filter(|_| holding) else { return stage };
        let peer = pairs.holder(level, theirs.clone(), target);
        holding = pairs.keeps(level, target);
        if holding {
            let take = |block| Fold::new(block, [Part::From { peer, ranks: seat.ranks }]);
            stage.folds.extend(pairs.members(level, theirs).map(take));
        } else {
            stage.passes.extend(pairs.members(level, ours).map(|block| Pass { to: peer, block }));
        }
        stage
    });
    let stages: Vec<_> = stages.collect();
    // Every group that moves lies within one that the root takes in.
    let root = Pairs { me: target, ..pairs };
    let taken_in = root.levels().filter_map(|level| Some(root.members(level, root.groups(level)?.1).count()));
    let most = taken_in.max().unwrap_or(1) as u32;
    let peers = stages.len() as u32;
    let load =
        Load { scratch: most - 1, peers, messages: most, passed: most, received: most, partials: false };
    seat.plan(seat.ranks, load, stages)
}

/// How many merges bring `count` things together.
pub(crate) fn depth(count: usize) -> u32 {
    count.next_power_of_two().ilog2()
}

/// A bound on the peers of any rank in recursive halving.
///
/// The last of `count` holds the blocks of all the members that its group lacks, and so meets their partners.
pub(crate) fn halving_peers(topology: &Topology) -> u32 {
    let stands_for = |last: usize, bits: u32| 1 << (bits - (last % (1 << bits)).count_ones());
    let partners = |count: usize| -> usize {
        let last = count - 1;
        (0..depth(count)).map(|bit| if last >> bit & 1 == 1 { stands_for(last, bit) } else { 1 }).sum()
    };
    let (hosts, most) = (topology.hosts(), topology.most_on_a_host());
    let inside = hosts.iter().map(|host| partners(host.len())).max().unwrap_or(0);
    let smaller = hosts.iter().filter(|host| host.len() < most);
    let lanes = smaller.map(|host| stands_for(host.len() - 1, depth(most)).min(most)).max().unwrap_or(1);
    (inside + partners(hosts.len()) * lanes).min(topology.ranks() - 1) as u32
}

/// A rank's host, and its position there.
#[derive(Clone, Copy)]
struct Address {
    host: usize,
    lane: usize,
}

impl Address {
    fn of(topology: &Topology, rank: u32) -> Self {
        Self { host: topology.host_of(rank as usize), lane: topology.position_on_host(rank as usize) }
    }

    fn at(self, level: Level) -> usize {
        if level.hosts { self.host } else { self.lane }
    }
}

/// The merge of groups of `1 << bit` hosts, or of as many ranks of one host.
#[derive(Clone, Copy)]
struct Level {
    hosts: bool,
    bit: u32,
}

struct Pairs<'a> {
    seat: Seat<'a>,
    hosts: &'a [Vec<u32>],
    me: Address,
}

impl<'a> Pairs<'a> {
    fn new(seat: Seat<'a>) -> Self {
        Self { seat, hosts: seat.topology.hosts(), me: Address::of(seat.topology, seat.rank) }
    }

    fn levels(&self) -> impl Iterator<Item = Level> + use<> {
        let levels = |hosts, count| (0..depth(count)).map(move |bit| Level { hosts, bit });
        levels(false, self.seat.topology.most_on_a_host()).chain(levels(true, self.hosts.len()))
    }

    fn reduce(&self, mut held: Vec<(u32, Address)>) -> Vec<Stage> {
        let stage = |level| {
            let mut stage = Stage::default();
            let Some((ours, theirs)) = self.groups(level) else { return stage };
            let ranks = self.members(level, theirs.clone()).count() as u32;
            held.retain(|&(block, target)| {
                let peer = self.holder(level, theirs.clone(), target);
                let keeps = self.keeps(level, target);
                let other = Part::From { peer, ranks };
                match (keeps, ours.start < theirs.start) {
                    (true, true) => stage.folds.push(Fold::new(block, [Part::Own, other])),
                    (true, false) => stage.folds.push(Fold::new(block, [other, Part::Own])),
                    (false, _) => stage.passes.push(Pass { to: peer, block }),
                }
                keeps
            });
            stage
        };
        self.levels().map(stage).collect()
    }

    /// This rank's group and the one that it merges with, if there is one.
    fn groups(&self, level: Level) -> Option<(Range<usize>, Range<usize>)> {
        let count = if level.hosts { self.hosts.len() } else { self.hosts[self.me.host].len() };
        let group = |index: usize| index << level.bit..((index + 1) << level.bit).min(count);
        let index = self.me.at(level) >> level.bit;
        Some((group(index), group(index ^ 1))).filter(|(_, theirs)| !theirs.is_empty())
    }

    /// Whether the merged value of a block bound for `target` stays on this side.
    fn keeps(&self, level: Level, target: Address) -> bool {
        (self.me.at(level) ^ target.at(level)) >> level.bit & 1 == 0
    }

    /// The member of `group` that holds its value of a block bound for `target`.
    fn holder(&self, level: Level, group: Range<usize>, target: Address) -> u32 {
        if level.hosts {
            let host = &self.hosts[steer(group, target.host)];
            host[steer(0..host.len(), target.lane)]
        } else {
            self.hosts[self.me.host][steer(group, target.lane)]
        }
    }

    fn members(&self, level: Level, group: Range<usize>) -> impl Iterator<Item = u32> {
        let (hosts, local) = match level.hosts {
            true => (&self.hosts[group], &[][..]),
            false => (&[][..], &self.hosts[self.me.host][group]),
        };
        hosts.iter().flatten().chain(local).copied()
    }
}

/// Goes down through the halves of `group` by the bits of `target`, keeping left where there is no right.
fn steer(group: Range<usize>, target: usize) -> usize {
    (0..depth(group.len())).rev().fold(group.start, |at, bit| {
        let right = at + (target & 1 << bit);
        if right < group.end { right } else { at }
    })
}
