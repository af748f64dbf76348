//! Turns a plan into a schedule: decides each value's form and place, and hands out scratch slots.

use oxcl_core::CallKind;

use crate::plan::{Fold, Part, Parts, Plan, Stage, stagger};
use crate::{Action, Bounds, Form, Operand, Pattern, Place, Round, Schedule, Send, Source, Step};

/// A value, and how many ranks' contributions it holds.
#[derive(Clone, Copy)]
struct Value {
    source: Source,
    ranks: u32,
}

struct Lowering {
    pattern: Pattern,
    rank: u32,
    ranks: u32,
    /// The latest value of each block: its place, and how many contributions it holds.
    held: Vec<(Place, u32)>,
    free: Vec<u32>,
    slots: u32,
}

pub(crate) fn lower(pattern: Pattern, plan: Plan) -> Schedule {
    let Plan { rank, ranks, blocks, load, stages } = plan;
    let held = vec![(Place::Input, 1); blocks as usize];
    let mut lowering = Lowering { pattern, rank, ranks, held, free: Vec::new(), slots: 0 };
    // These two keep all that they receive, so it goes straight to the output.
    let keeps_all = matches!(pattern.kind, CallKind::Broadcast | CallKind::AllGather);
    let bounds = Bounds {
        scratch: if keeps_all { 0 } else { load.scratch },
        peers: load.peers.max(1),
        messages: load.messages.max(1),
        values: load.passed.max(1),
        sends_partials: load.partials && pattern.reduces(),
    };
    let rounds = stages.into_iter().map(|stage| lowering.round(stage)).collect();
    Schedule { rank, blocks, bounds, rounds, longest_message: 1 << (usize::BITS - 1) }
}

impl Lowering {
    fn round(&mut self, mut stage: Stage) -> Round {
        stagger(&mut stage.passes, |peer| (peer + self.ranks - self.rank) % self.ranks);
        let sends = stage.passes.iter().map(|pass| {
            let (from, ranks) = self.held[pass.block as usize];
            Send { to: pass.to, block: pass.block, from, form: self.form(ranks) }
        });
        let mut round = Round { sends: sends.collect(), steps: Vec::with_capacity(stage.folds.len()) };
        for fold in stage.folds {
            self.fold(fold, &mut round.steps);
        }
        // A value in scratch leaves once. Its slot is not reused in the same round, since a step that waits
        // for the round's sends could deadlock with a peer's.
        for send in &round.sends {
            self.release(Source::Local(send.from));
        }
        round
    }

    fn fold(&mut self, Fold { block, parts }: Fold, steps: &mut Vec<Step>) {
        let (place, ranks) = self.held[block as usize];
        let value = |part| match part {
            Part::Own => Value { source: Source::Local(place), ranks },
            Part::From { peer, ranks } => Value { source: Source::Peer(peer), ranks },
        };
        let values: Vec<_> = match parts {
            Parts::Flat(parts) => parts.into_iter().map(value).collect(),
            Parts::Grouped(groups) => groups
                .into_iter()
                .map(|group| match *group {
                    [lone] => value(lone),
                    _ => {
                        let values: Vec<_> = group.into_iter().map(value).collect();
                        let (place, ranks) = self.step(block, &values, steps);
                        Value { source: Source::Local(place), ranks }
                    }
                })
                .collect(),
        };
        self.held[block as usize] = self.step(block, &values, steps);
    }

    fn step(&mut self, block: u32, values: &[Value], steps: &mut Vec<Step>) -> (Place, u32) {
        let ranks = values.iter().map(|value| value.ranks).sum();
        let inputs: Vec<_> = values
            .iter()
            .map(|value| Operand { source: value.source, form: self.form(value.ranks) })
            .collect();
        let action = if !self.pattern.reduces() || inputs[0].form == Form::Final {
            Action::Copy
        } else if ranks == self.ranks {
            Action::Finish
        } else {
            Action::Accumulate
        };
        // Only a partial result can overwrite its own input: the other forms differ from it in width.
        if action == Action::Accumulate {
            values.iter().for_each(|value| self.release(value.source));
        }
        let into = match action {
            Action::Copy | Action::Finish if self.pattern.wants(self.rank, block) => Place::Output,
            _ => self.take_slot(),
        };
        if action != Action::Accumulate {
            values.iter().for_each(|value| self.release(value.source));
        }
        steps.push(Step { block, action, inputs, into });
        (into, ranks)
    }

    fn form(&self, ranks: u32) -> Form {
        if ranks == 1 || !self.pattern.reduces() {
            Form::Raw
        } else if ranks == self.ranks {
            Form::Final
        } else {
            Form::Partial
        }
    }

    fn take_slot(&mut self) -> Place {
        Place::Scratch(self.free.pop().unwrap_or_else(|| {
            self.slots += 1;
            self.slots - 1
        }))
    }

    fn release(&mut self, source: Source) {
        if let Source::Local(Place::Scratch(slot)) = source {
            self.free.push(slot);
        }
    }
}
