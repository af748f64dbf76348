//! Direct exchange inside each host, then between hosts.
//!
//! There is one block per rank. On each host one rank is a block's *carrier*: the owner on its own host, and
//! elsewhere the local ranks in turn. Only carriers and owners talk between hosts.

use super::Seat;
use crate::Topology;
use crate::plan::{Fold, Load, Part, Pass, Plan, Stage};

/// Brings each rank its own block.
pub(super) fn funnel(seat: Seat) -> Plan {
    let carriers = Carriers::new(seat.topology);
    let (hosts, home) = (seat.topology.hosts(), seat.topology.host_of(seat.rank as usize));
    let (mut inside, mut between) = (Stage::default(), Stage::default());
    for block in 0..seat.ranks {
        let carrier = carriers.on(home, block);
        if carrier != seat.rank {
            inside.passes.push(Pass { to: carrier, block });
            continue;
        }
        if hosts[home].len() > 1 {
            inside.folds.push(Fold::new(block, hosts[home].iter().map(|&rank| seat.part(rank, 1))));
        }
        if block != seat.rank {
            between.passes.push(Pass { to: block, block });
        }
    }
    let sums = (0..hosts.len()).map(|host| seat.part(carriers.on(host, seat.rank), hosts[host].len() as u32));
    between.folds.push(Fold::new(seat.rank, sums));

    let stages = [(seat.topology.most_on_a_host() > 1, inside), (hosts.len() > 1, between)];
    seat.plan(
        seat.ranks,
        load(seat),
        stages.into_iter().filter(|stage| stage.0).map(|stage| stage.1).collect(),
    )
}

/// Brings `root` each other rank's own block, which is finished, through the carriers on its host.
pub(super) fn gather(seat: Seat, root: u32) -> Plan {
    let carriers = Carriers::new(seat.topology);
    let (hosts, home) = (seat.topology.hosts(), seat.topology.host_of(root as usize));
    let (mut between, mut inside) = (Stage::default(), Stage::default());
    for block in 0..seat.ranks {
        let carrier = carriers.on(home, block);
        for (stage, from, to) in [(&mut between, block, carrier), (&mut inside, carrier, root)] {
            if from != to && from == seat.rank {
                stage.passes.push(Pass { to, block });
            } else if from != to && to == seat.rank {
                stage.folds.push(Fold::new(block, [Part::From { peer: from, ranks: seat.ranks }]));
            }
        }
    }
    let funnel = load(seat);
    let load = Load { passed: funnel.received, received: funnel.passed, ..funnel };
    let stages = [(hosts.len() > 1, between), (hosts[home].len() > 1, inside)];
    seat.plan(seat.ranks, load, stages.into_iter().filter(|stage| stage.0).map(|stage| stage.1).collect())
}

/// Scatters the buffer of `root`, then spreads every block.
pub(super) fn broadcast(seat: Seat, root: u32) -> Plan {
    let mut spread = funnel(seat).mirror().sparing(root);
    if seat.topology.hosts().len() > 1 {
        // The carriers on the root's host have had their blocks on the way out.
        let at_home =
            |rank: u32| seat.topology.host_of(rank as usize) == seat.topology.host_of(root as usize);
        let between = &mut spread.stages[0];
        between.passes.retain(|pass| !at_home(pass.to));
        between.folds.retain(|_| !at_home(seat.rank));
    }
    gather(seat, root).mirror().then(spread)
}

fn load(seat: Seat) -> Load {
    let (hosts, ranks) = (seat.topology.hosts(), seat.ranks);
    let abroad = hosts.len() as u32 - 1;
    // Between hosts of one size, a rank sends to the very ranks that send to it.
    let even = hosts.iter().all(|host| host.len() == hosts[0].len());
    let on_host = |size: u32| {
        let carried = ranks.div_ceil(size);
        let passed = (ranks - ranks / size).max(carried - 1);
        Load {
            scratch: if size > 1 && abroad > 0 { carried } else { 0 },
            peers: (size - 1 + carried - 1 + if even { 0 } else { abroad }).min(ranks - 1),
            messages: passed.max(carried * (size - 1)).max(abroad),
            passed,
            received: if size > 1 { carried } else { 1 },
            partials: size > 1 && abroad > 0,
        }
    };
    hosts.iter().map(|host| on_host(host.len() as u32)).fold(Load::default(), Load::max)
}

struct Carriers<'a> {
    topology: &'a Topology,
    /// Each rank's position when the ranks are listed host by host.
    turns: Vec<u32>,
}

impl<'a> Carriers<'a> {
    fn new(topology: &'a Topology) -> Self {
        let mut turns = vec![0; topology.ranks()];
        for (turn, &rank) in (0..).zip(topology.hosts().iter().flatten()) {
            turns[rank as usize] = turn;
        }
        Self { topology, turns }
    }

    fn on(&self, host: usize, block: u32) -> u32 {
        let ranks = &self.topology.hosts()[host];
        match self.topology.host_of(block as usize) == host {
            true => block,
            false => ranks[self.turns[block as usize] as usize % ranks.len()],
        }
    }
}
