//! Each algorithm's rounds in closed form, for root 0.
//!
//! They are exact where the hosts are alike and all counts are powers of two, and close elsewhere.

use oxcl_core::{Algorithm, CallKind, DataType};

use super::Fabric;
use super::prices::{self, Flow, Load};
use crate::Topology;
use crate::algorithms::{depth, halving_peers, pat_stride};

pub(super) struct Formulas<'a> {
    kind: CallKind,
    topology: &'a Topology,
    fabric: Fabric,
    /// Bytes in the whole buffer, and in one rank's block.
    whole: f64,
    block: f64,
    /// How much wider a partial result is than an input.
    widening: f64,
    ranks: f64,
    hosts: f64,
    /// Ranks on the root's host, on the fullest and on the emptiest.
    at_root: f64,
    most: f64,
    fewest: f64,
    /// The most pairs of ranks that have just one end on some host.
    cut: f64,
}

impl<'a> Formulas<'a> {
    /// The topology has at least two ranks.
    pub fn new(
        kind: CallKind,
        bytes: usize,
        dtype: DataType,
        topology: &'a Topology,
        fabric: Fabric,
    ) -> Self {
        let ranks = topology.ranks() as f64;
        let sizes = topology.hosts().iter().map(|host| host.len() as f64);
        let whole = if kind == CallKind::Barrier { 0.0 } else { bytes as f64 };
        Self {
            kind,
            topology,
            fabric,
            whole,
            block: whole / ranks,
            widening: (dtype.accumulator().size() / dtype.size()) as f64,
            ranks,
            hosts: sizes.len() as f64,
            at_root: topology.hosts()[0].len() as f64,
            most: sizes.clone().fold(0.0, f64::max),
            fewest: sizes.clone().fold(ranks, f64::min),
            cut: sizes.map(|size| size * (ranks - size)).fold(0.0, f64::max),
        }
    }

    /// The time of the call by an algorithm that supports it. A mirror costs what its funnel does, but
    /// for the width of the partial results.
    pub fn time(&self, algorithm: Algorithm) -> f64 {
        use {Algorithm::*, CallKind::*};
        let to_owners = |width| match algorithm {
            Ring => self.ring(width),
            Pat => self.pat(width),
            HalvingDoubling => self.halving(width),
            TwoLevel => self.two_level(width),
            _ => self.mesh(self.block),
        };
        let whole_to_root = |width| match algorithm {
            Ring => self.chain(width),
            Tree => self.tree(width),
            _ => self.star(self.whole),
        };
        let gather = || match algorithm {
            Tree => self.tree_gather(),
            TwoLevel => self.two_level_gather(),
            _ => self.star(self.block),
        };
        let rounds = match (self.kind, algorithm) {
            (Gather | Scatter, _) => gather(),
            (ReduceScatter, _) => to_owners(self.widening),
            (AllGather | AllToAll, _) => to_owners(1.0),
            (Reduce, TwoShot | TwoLevel) => to_owners(self.widening) + gather(),
            (Reduce, _) => whole_to_root(self.widening),
            (Broadcast, TwoShot | TwoLevel) => gather() + to_owners(1.0),
            (Broadcast, _) => whole_to_root(1.0),
            (_, OneShot) => self.mesh(self.whole),
            (_, Tree) => whole_to_root(self.widening) + whole_to_root(1.0),
            _ => to_owners(self.widening) + to_owners(1.0),
        };
        rounds + prices::links(self.peers(algorithm).min(self.ranks - 1.0))
    }

    fn peers(&self, algorithm: Algorithm) -> f64 {
        match algorithm {
            Algorithm::Ring => 2.0,
            Algorithm::Tree => f64::from(depth(self.most as usize) + depth(self.hosts as usize)),
            Algorithm::Pat => f64::from(2 * depth(self.ranks as usize) - 1),
            Algorithm::HalvingDoubling => halving_peers(self.topology).into(),
            Algorithm::TwoLevel => {
                let on = |size: f64| size + (self.ranks / size).ceil().max(self.hosts) - 2.0;
                on(self.most).max(on(self.fewest))
            }
            _ => self.ranks - 1.0,
        }
    }

    /// `busy` is how many ranks' worth of `near` the fullest host carries.
    fn round(&self, near: Flow, busy: f64, far: Flow) -> f64 {
        prices::round(self.fabric, self.most, Load { near, all_near: near.times(busy), far })
    }

    fn inside(&self, flow: Flow, busy: f64) -> f64 {
        self.round(flow, busy, Flow::NONE)
    }

    fn between(&self, flow: Flow) -> f64 {
        self.round(Flow::NONE, 0.0, flow)
    }

    /// The ranks of the busiest host that take part of an exchange. A broadcast's root has it all already.
    fn takers(&self) -> f64 {
        if self.kind == CallKind::Broadcast && self.hosts == 1.0 { self.most - 1.0 } else { self.most }
    }

    fn mesh(&self, bytes: f64) -> f64 {
        let far = Flow { messages: self.ranks - self.fewest, bytes: self.cut * bytes };
        self.round(Flow::of(self.most - 1.0, bytes), self.takers(), far)
    }

    fn star(&self, bytes: f64) -> f64 {
        self.round(Flow::of(self.at_root - 1.0, bytes), 1.0, Flow::of(self.ranks - self.at_root, bytes))
    }

    /// A round in which every rank sends `messages` to the rank `hop` further round the circle.
    fn shift(&self, hop: f64, messages: f64, bytes: f64) -> f64 {
        let near = if hop < self.most { Flow::of(messages, bytes) } else { Flow::NONE };
        let leaving = hop.min(self.most).min(self.ranks - self.most).min(self.ranks - hop);
        let far =
            if self.hosts > 1.0 { Flow { messages, bytes: leaving * messages * bytes } } else { Flow::NONE };
        self.round(near, if self.hosts > 1.0 { self.most - hop } else { self.most }, far)
    }

    fn ring(&self, width: f64) -> f64 {
        self.shift(1.0, 1.0, self.block) + (self.ranks - 2.0) * self.shift(1.0, 1.0, self.block * width)
    }

    fn chain(&self, width: f64) -> f64 {
        let crossings = if self.hosts == 1.0 || self.at_root == 1.0 { self.hosts - 1.0 } else { self.hosts };
        let (raw, wide) = (Flow::of(1.0, self.whole), Flow::of(1.0, self.whole * width));
        let all_wide =
            crossings * self.between(wide) + (self.ranks - 1.0 - crossings) * self.inside(wide, 1.0);
        // The first hop carries an input.
        let hosts = self.topology.hosts();
        let first_stays = hosts.len() == 1 || hosts[0].len() > 2 || hosts[0].len() == 1 && hosts[1].len() > 1;
        let first = |flow| if first_stays { self.inside(flow, 1.0) } else { self.between(flow) };
        all_wide - first(wide) + first(raw)
    }

    fn pat(&self, width: f64) -> f64 {
        let stride = f64::from(pat_stride(self.ranks as u32));
        let by_hop = powers_below(self.ranks).map(|hop| {
            let messages = ((self.ranks - 1.0 + hop) / (2.0 * hop)).floor();
            let rounds = (stride / (2.0 * hop)).max(1.0);
            rounds * self.shift(hop, messages / rounds, self.block * if hop > 1.0 { width } else { 1.0 })
        });
        by_hop.sum()
    }

    /// The rounds of merges inside hosts and then between them. `flow` takes whether the groups are of
    /// hosts, their size, and how much wider than an input the values are. `busy` takes the size too.
    fn merges(&self, width: f64, busy: impl Fn(f64) -> f64, flow: impl Fn(bool, f64, f64) -> Flow) -> f64 {
        let width = |first: bool| if first { 1.0 } else { width };
        let inside = powers_below(self.most)
            .map(|group| self.inside(flow(false, group, width(group == 1.0)), busy(group)));
        let between = powers_below(self.hosts)
            .map(|group| self.between(flow(true, group, width(group == 1.0 && self.most == 1.0))));
        inside.chain(between).sum()
    }

    /// How many groups of `group` ranks on the fullest host merge into another.
    fn pairs(&self, group: f64) -> f64 {
        ((self.most - group) / (2.0 * group)).ceil()
    }

    fn tree(&self, width: f64) -> f64 {
        self.merges(width, |group| self.pairs(group), |_, _, width| Flow::of(1.0, self.whole * width))
    }

    fn tree_gather(&self) -> f64 {
        self.merges(
            1.0,
            |group| self.pairs(group),
            |hosts, group, _| {
                let (count, each) = if hosts { (self.hosts, self.most) } else { (self.most, 1.0) };
                Flow::of(group.min(count - group) * each, self.block)
            },
        )
    }

    fn halving(&self, width: f64) -> f64 {
        self.merges(
            width,
            |_| self.most,
            |hosts, group, width| {
                let count = if hosts { self.hosts } else { self.most };
                let each = if hosts { self.most } else { self.ranks / self.most };
                let blocks = (each * halving_share(count as usize, group as usize)).min(self.ranks - 1.0);
                let sharing = if hosts { self.fewest } else { 1.0 };
                Flow { messages: blocks / sharing, bytes: blocks * self.block * width }
            },
        )
    }

    fn two_level(&self, width: f64) -> f64 {
        let mut time = 0.0;
        if self.most > 1.0 {
            time += self
                .inside(Flow::of(self.ranks - (self.ranks / self.most).floor(), self.block), self.takers());
        }
        if self.hosts > 1.0 {
            let messages = ((self.ranks / self.fewest).ceil() - 1.0).max(self.hosts - 1.0);
            let blocks = (self.ranks - self.fewest).max(self.most * (self.hosts - 1.0));
            let width = if self.most > 1.0 { width } else { 1.0 };
            time += self.between(Flow { messages, bytes: blocks * self.block * width });
        }
        time
    }

    fn two_level_gather(&self) -> f64 {
        let (carried, mut time) = ((self.ranks / self.at_root).ceil(), 0.0);
        if self.hosts > 1.0 {
            time += self
                .between(Flow { messages: carried - 1.0, bytes: (self.ranks - self.at_root) * self.block });
        }
        if self.at_root > 1.0 {
            time += self.inside(Flow::of(self.ranks - carried, self.block), 1.0);
        }
        time
    }
}

fn powers_below(count: f64) -> impl Iterator<Item = f64> {
    (0..depth(count as usize)).map(|bit| f64::from(1u32 << bit))
}

/// How many of `count` members' blocks the busiest moves when groups of `group` merge. That may be the last
/// member, which holds the blocks of those that its group lacks.
fn halving_share(count: usize, group: usize) -> f64 {
    let usual = count.div_ceil(2 * group) as f64;
    let last = count - 1;
    if last & group == 0 {
        return usual;
    }
    let bound_left = count / (2 * group) * group + (count % (2 * group)).min(group);
    usual.max(bound_left as f64 / f64::from(1u32 << (last % group).count_ones()))
}
