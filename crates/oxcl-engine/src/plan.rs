//! A schedule, with what executors would otherwise work out on every call.

use std::collections::HashMap;

use oxcl_schedule::{Round, Schedule, Send, Source};

/// A round's sends to one peer, in order.
#[derive(Debug)]
pub(crate) struct Outgoing {
    pub peer: usize,
    pub sends: Vec<Send>,
}

#[derive(Debug)]
pub(crate) struct RoundPlan {
    pub outgoing: Vec<Outgoing>,
    /// For each step, whether it has to wait for the round's sends.
    pub after_sends: Vec<bool>,
}

/// A schedule, ready to run.
#[derive(Debug)]
pub struct Plan {
    /// The schedule.
    pub schedule: Schedule,
    /// The ranks that it sends to or receives from, in order.
    pub peers: Vec<usize>,
    pub(crate) rounds: Vec<RoundPlan>,
}

impl RoundPlan {
    fn new(round: &Round) -> Self {
        let mut outgoing: Vec<Outgoing> = Vec::new();
        let mut places = HashMap::new();
        for send in &round.sends {
            let place = *places.entry(send.to).or_insert_with(|| {
                outgoing.push(Outgoing { peer: send.to as usize, sends: Vec::new() });
                outgoing.len() - 1
            });
            outgoing[place].sends.push(*send);
        }
        Self { outgoing, after_sends: round.overwrites_sent().collect() }
    }
}

impl Plan {
    /// Prepares `schedule`.
    pub fn new(schedule: Schedule) -> Self {
        let rounds: Vec<_> = schedule.rounds.iter().map(RoundPlan::new).collect();
        let operands = schedule.rounds.iter().flat_map(|round| &round.steps).flat_map(|step| &step.inputs);
        let sources = operands.filter_map(|operand| match operand.source {
            Source::Peer(peer) => Some(peer as usize),
            Source::Local(_) => None,
        });
        let targets = rounds.iter().flat_map(|round| &round.outgoing).map(|outgoing| outgoing.peer);
        let mut peers: Vec<_> = sources.chain(targets).collect();
        peers.sort_unstable();
        peers.dedup();
        Self { schedule, peers, rounds }
    }
}
