//! Proves a set of schedules right, by running them on symbols in place of numbers.
//!
//! The checker shares no logic with the algorithms: it knows only what each call must do, and the rules of
//! the schedule format. Its time and memory grow with the square of the rank count.

mod machine;
mod sums;

use std::fmt;

use oxcl_core::CallKind;

use self::machine::Machine;
use crate::{Bounds, Form, Pattern, Place, Schedule, Source, Topology};

/// What [`check`] learnt about schedules that are right.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Proof {
    /// Whether every result was reduced in the fixed order.
    pub keeps_order: bool,
    /// The least bounds that would have held.
    pub used: Bounds,
}

/// What is wrong with a set of schedules, and where it showed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Flaw {
    /// The rank.
    pub rank: u32,
    /// The round, unless the flaw is in the schedule or its results as a whole.
    pub round: Option<usize>,
    /// What is wrong.
    pub problem: Problem,
}

/// The ways in which schedules can be wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Problem {
    /// The ranks do not have one schedule each, or differ in their rounds, blocks or bounds.
    Shape,
    /// A rank exceeds the bounds.
    Bounds,
    /// A peer does not exist, is the rank itself, or is named twice in one step.
    Peer,
    /// A place does not exist on this rank, or may not be written.
    Place,
    /// A place is read before anything is there.
    Unset,
    /// A value is not of the form stated, or does not suit the action or the place.
    Form,
    /// Two ends differ on a block's length, or the rank cannot know it.
    Length,
    /// A message is not received in its round, or a step waits for one that is not sent.
    Unmatched,
    /// With links that hold one message, ranks wait for each other.
    Deadlock,
    /// A block of the input is read after the same block of the output has changed.
    InPlace,
    /// A block of the output lacks a contribution, has one twice, or has the wrong one.
    Result,
    /// Two ranks reduce a block in different orders, so their bits could differ.
    Disagreement,
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}", self.rank)?;
        if let Some(round) = self.round {
            write!(f, ", round {round}")?;
        }
        f.write_str(match self.problem {
            Problem::Shape => ": the schedule is missing, or differs from rank 0's in shape",
            Problem::Bounds => ": the bounds are exceeded",
            Problem::Peer => ": a peer is unknown, repeated, or this rank itself",
            Problem::Place => ": a place does not exist or may not be written",
            Problem::Unset => ": a place is read before it is written",
            Problem::Form => ": a value has the wrong form",
            Problem::Length => ": a block's length is wrong or unknown here",
            Problem::Unmatched => ": sends and receives do not match",
            Problem::Deadlock => ": deadlock",
            Problem::InPlace => ": in place, an input is read after it is overwritten",
            Problem::Result => ": an output lacks a contribution, or has one that it should not",
            Problem::Disagreement => ": an output is reduced in another order than on other ranks",
        })
    }
}

impl std::error::Error for Flaw {}

/// Proves that `schedules`, one for each rank in order, do the call of `pattern` and keep the format's rules.
pub fn check(pattern: Pattern, topology: &Topology, schedules: &[Schedule]) -> Result<Proof, Flaw> {
    let used = check_shapes(pattern, topology.ranks(), schedules)?;
    let mut machine = Machine::new(pattern, schedules);
    for round in 0..schedules[0].rounds.len() {
        machine.run(round).map_err(|(rank, problem)| Flaw { rank, round: Some(round), problem })?;
    }
    let in_order = machine.judge(topology).map_err(|(rank, problem)| Flaw { rank, round: None, problem })?;
    // A barrier has no elements to put in order.
    Ok(Proof { keeps_order: in_order || pattern.kind == CallKind::Barrier, used })
}

/// Checks what can be seen without running anything, and returns the least bounds.
fn check_shapes(pattern: Pattern, ranks: usize, schedules: &[Schedule]) -> Result<Bounds, Flaw> {
    let flaw = |rank: usize, problem| Flaw { rank: rank as u32, round: None, problem };
    let Some(first) = schedules.first().filter(|_| schedules.len() == ranks) else {
        return Err(flaw(schedules.len().min(ranks), Problem::Shape));
    };
    let any_blocks = matches!(
        pattern.kind,
        CallKind::AllReduce | CallKind::Barrier | CallKind::Reduce | CallKind::Broadcast
    );
    let blocks_fit = if any_blocks { first.blocks > 0 } else { first.blocks as usize == ranks };
    let mut used = Bounds { scratch: 0, peers: 0, messages: 0, values: 0, sends_partials: false };
    for (rank, schedule) in schedules.iter().enumerate() {
        let shape = |schedule: &Schedule| (schedule.blocks, schedule.bounds, schedule.rounds.len());
        if !blocks_fit || schedule.rank as usize != rank || shape(schedule) != shape(first) {
            return Err(flaw(rank, Problem::Shape));
        }
        measure(schedule, ranks, &mut used).map_err(|problem| flaw(rank, problem))?;
        let Bounds { scratch, peers, messages, values, sends_partials } = first.bounds;
        if used.scratch > scratch
            || used.peers > peers
            || used.messages > messages
            || used.values > values
            || used.sends_partials && !sends_partials
        {
            return Err(flaw(rank, Problem::Bounds));
        }
    }
    Ok(used)
}

/// Raises `used` to cover `schedule`, and checks the peers that it names.
fn measure(schedule: &Schedule, ranks: usize, used: &mut Bounds) -> Result<(), Problem> {
    // Each send and step gets a number, and each peer remembers the last that named it.
    let (mut named_by, mut number) = (vec![0; ranks], 0);
    let mut name = |peer: u32, number: usize| match named_by.get_mut(peer as usize) {
        Some(last) if peer != schedule.rank && *last != number => {
            *last = number;
            Ok(())
        }
        _ => Err(Problem::Peer),
    };
    for round in &schedule.rounds {
        let mut values = Vec::with_capacity(round.sends.len());
        for send in &round.sends {
            number += 1;
            name(send.to, number)?;
            values.push((send.block, send.from));
            used.sends_partials |= send.form == Form::Partial;
        }
        values.sort_unstable_by_key(|&(block, place)| match place {
            Place::Input => (block, 0, 0),
            Place::Output => (block, 1, 0),
            Place::Scratch(slot) => (block, 2, slot),
        });
        values.dedup();
        let mut received = 0;
        for step in &round.steps {
            number += 1;
            for input in &step.inputs {
                if let Source::Peer(peer) = input.source {
                    name(peer, number)?;
                    received += 1;
                }
            }
            if let Place::Scratch(slot) = step.into {
                used.scratch = used.scratch.max(slot.saturating_add(1));
            }
        }
        used.values = used.values.max(values.len() as u32);
        used.messages = used.messages.max(received).max(round.sends.len() as u32);
    }
    used.peers = used.peers.max(named_by.iter().filter(|&&number| number > 0).count() as u32);
    Ok(())
}
