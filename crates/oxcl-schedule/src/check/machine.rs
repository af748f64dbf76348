//! Runs all ranks' schedules on symbolic values, a round at a time.
//!
//! One order of events stands for all. Each link has one sender and one receiver, and nothing that a rank
//! does can take away another's next move, so if one run ends then every run does, with the same values.

use std::collections::VecDeque;

use oxcl_core::CallKind;

use super::Problem;
use super::sums::{Sum, Sums};
use crate::{Action, Form, Pattern, Place, Schedule, Source, Step, Topology};

/// A symbol for a block's length. Only in an all-to-all does it depend on two ranks.
type Length = (u32, u32);

#[derive(Clone, Copy)]
struct Value {
    sum: Sum,
    form: Form,
    length: Length,
}

#[derive(Clone)]
struct Memory {
    output: Vec<Option<Value>>,
    scratch: Vec<Option<Value>>,
}

pub(super) struct Machine<'a> {
    pattern: Pattern,
    schedules: &'a [Schedule],
    sums: Sums,
    memories: Vec<Memory>,
    /// For each sender and receiver, the round's messages that are yet to be received. The first is in
    /// the link, and the others wait behind it.
    links: Vec<VecDeque<Value>>,
    /// For each rank, its messages that are yet to be received, and those of them that wait.
    unreceived: Vec<usize>,
    waiting: Vec<usize>,
}

impl<'a> Machine<'a> {
    /// The schedules must have passed the checks of shape.
    pub fn new(pattern: Pattern, schedules: &'a [Schedule]) -> Self {
        let (ranks, blocks) = (schedules.len(), schedules[0].blocks as usize);
        Self {
            pattern,
            schedules,
            sums: Sums::new(ranks, blocks),
            memories: vec![Memory { output: vec![None; blocks], scratch: Vec::new() }; ranks],
            links: vec![VecDeque::new(); ranks * ranks],
            unreceived: vec![0; ranks],
            waiting: vec![0; ranks],
        }
    }

    pub fn run(&mut self, round: usize) -> Result<(), (u32, Problem)> {
        let mut busy = Vec::new();
        for schedule in self.schedules {
            let (rank, round) = (schedule.rank, &schedule.rounds[round]);
            for send in &round.sends {
                let value = self
                    .length(rank, send.block, send.from)
                    .and_then(|length| agree(self.read(rank, send.from, send.block)?, send.form, length));
                self.send(rank, send.to, value.map_err(|problem| (rank, problem))?);
            }
            if !round.steps.is_empty() {
                busy.push((rank, round.steps.iter().zip(round.overwrites_sent()).peekable()));
            }
        }
        while let Some(&(first, _)) = busy.first() {
            let mut stuck = true;
            for (rank, steps) in &mut busy {
                while let Some((step, _)) =
                    steps.next_if(|&(_, waits)| !waits || self.waiting[*rank as usize] == 0)
                {
                    self.step(*rank, step).map_err(|problem| (*rank, problem))?;
                    stuck = false;
                }
            }
            if stuck {
                return Err((first, Problem::Deadlock));
            }
            busy.retain_mut(|(_, steps)| steps.peek().is_some());
        }
        match self.unreceived.iter().position(|&messages| messages > 0) {
            Some(rank) => Err((rank as u32, Problem::Unmatched)),
            None => Ok(()),
        }
    }

    /// Checks every output, and says whether all were reduced in the fixed order.
    pub fn judge(&mut self, topology: &Topology) -> Result<bool, (u32, Problem)> {
        let mut in_order = true;
        for block in 0..self.schedules[0].blocks {
            let mut agreed = None;
            for rank in 0..self.schedules.len() as u32 {
                if !self.has_output(rank, block) {
                    continue;
                }
                let Some(Value { sum, .. }) = self.memories[rank as usize].output[block as usize] else {
                    return Err((rank, Problem::Result));
                };
                let origin = match self.pattern.kind {
                    CallKind::Broadcast | CallKind::Scatter => Some((self.pattern.root, block)),
                    CallKind::AllGather | CallKind::Gather => Some((block, block)),
                    CallKind::AllToAll => Some((block, rank)),
                    _ => None,
                };
                match origin {
                    Some((from, block)) if sum == self.sums.input(from, block) => {}
                    None if agreed == Some(sum) => {}
                    None if self.sums.is_complete(sum, block) => {
                        if agreed.replace(sum).is_some() {
                            return Err((rank, Problem::Disagreement));
                        }
                        in_order = in_order && sum == self.fixed_order(topology, block);
                    }
                    _ => return Err((rank, Problem::Result)),
                }
            }
        }
        Ok(in_order)
    }

    fn fixed_order(&mut self, topology: &Topology, block: u32) -> Sum {
        let host_sum = |host: &Vec<u32>| {
            let inputs: Vec<_> = host.iter().map(|&rank| self.sums.input(rank, block)).collect();
            self.sums.add(&inputs)
        };
        let hosts: Vec<_> = topology.hosts().iter().map(host_sum).collect();
        self.sums.add(&hosts)
    }

    fn step(&mut self, rank: u32, step: &Step) -> Result<(), Problem> {
        let length = self.length(rank, step.block, step.into)?;
        if step.into == Place::Input || step.into == Place::Output && !self.has_output(rank, step.block) {
            return Err(Problem::Place);
        }
        let reduces = self.pattern.reduces();
        let form = match (step.action, &*step.inputs) {
            (Action::Copy, [input]) => input.form,
            (Action::Copy, _) | (_, []) => return Err(Problem::Form),
            // A finished value is rounded and divided already.
            (_, inputs) if !reduces || inputs.iter().any(|input| input.form == Form::Final) => {
                return Err(Problem::Form);
            }
            (Action::Accumulate, _) => Form::Partial,
            (Action::Finish, _) => Form::Final,
        };
        let mut terms = Vec::with_capacity(step.inputs.len());
        for input in &step.inputs {
            let value = match input.source {
                Source::Local(place) if place == step.into && input.form != form => Err(Problem::Form),
                Source::Local(place) => self.read(rank, place, step.block),
                Source::Peer(peer) => self.receive(peer, rank),
            };
            terms.push(agree(value?, input.form, length)?.sum);
        }
        let value = Some(Value { sum: self.sums.add(&terms), form, length });
        let Memory { output, scratch } = &mut self.memories[rank as usize];
        if let Place::Scratch(slot) = step.into {
            scratch.resize(scratch.len().max(slot as usize + 1), None);
            scratch[slot as usize] = value;
        } else if reduces && form != Form::Final {
            return Err(Problem::Form);
        } else {
            output[step.block as usize] = value;
        }
        Ok(())
    }

    /// Reads as a call out of place would, and fails where a call in place would read something else.
    fn read(&self, rank: u32, place: Place, block: u32) -> Result<Value, Problem> {
        let Memory { output, scratch } = &self.memories[rank as usize];
        match place {
            Place::Input if self.has_input(rank, block) => {
                let sum = self.sums.input(rank, block);
                if output[block as usize].is_some_and(|now| (now.sum, now.form) != (sum, Form::Raw)) {
                    return Err(Problem::InPlace);
                }
                Ok(Value { sum, form: Form::Raw, length: self.length(rank, block, place)? })
            }
            Place::Output if self.has_output(rank, block) => output[block as usize].ok_or(Problem::Unset),
            Place::Input | Place::Output => Err(Problem::Place),
            Place::Scratch(slot) => scratch.get(slot as usize).copied().flatten().ok_or(Problem::Unset),
        }
    }

    fn has_input(&self, rank: u32, block: u32) -> bool {
        match self.pattern.kind {
            CallKind::AllGather | CallKind::Gather => block == rank,
            CallKind::Broadcast | CallKind::Scatter => rank == self.pattern.root,
            _ => true,
        }
    }

    fn has_output(&self, rank: u32, block: u32) -> bool {
        match self.pattern.kind {
            CallKind::ReduceScatter | CallKind::Scatter => block == rank,
            CallKind::Reduce | CallKind::Gather => rank == self.pattern.root,
            CallKind::Broadcast => rank != self.pattern.root,
            _ => true,
        }
    }

    /// The length that `rank` takes `block` to have when it sends it from `place`, or writes it there.
    fn length(&self, rank: u32, block: u32, place: Place) -> Result<Length, Problem> {
        let Pattern { kind, root, pairwise, .. } = self.pattern;
        match kind {
            _ if block >= self.schedules[0].blocks => Err(Problem::Place),
            CallKind::AllToAll if place == Place::Output => Ok((block, rank)),
            CallKind::AllToAll => Ok((rank, block)),
            _ if pairwise && kind.has_root() && rank != root && rank != block => Err(Problem::Length),
            _ => Ok((block, block)),
        }
    }

    fn send(&mut self, from: u32, to: u32, value: Value) {
        let link = &mut self.links[from as usize * self.schedules.len() + to as usize];
        self.waiting[from as usize] += usize::from(!link.is_empty());
        self.unreceived[from as usize] += 1;
        link.push_back(value);
    }

    fn receive(&mut self, from: u32, to: u32) -> Result<Value, Problem> {
        let link = &mut self.links[from as usize * self.schedules.len() + to as usize];
        let value = link.pop_front().ok_or(Problem::Unmatched)?;
        self.waiting[from as usize] -= usize::from(!link.is_empty());
        self.unreceived[from as usize] -= 1;
        Ok(value)
    }
}

fn agree(value: Value, form: Form, length: Length) -> Result<Value, Problem> {
    if value.form != form {
        Err(Problem::Form)
    } else if value.length != length {
        Err(Problem::Length)
    } else {
        Ok(value)
    }
}
