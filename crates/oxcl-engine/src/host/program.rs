//! A plan with one call's sizes filled in, so that running it again costs no arithmetic.

use std::ops::Range;

use oxcl_core::reduce::Reducer;
use oxcl_core::{CallKind, OpKind, Signature};
use oxcl_schedule::{Action, Form, Place, Source};
use oxcl_transport::{Header, Peers};

use super::duet::Duet;
use super::tiling::{Stage, Tiling};
use crate::Work;

/// From this many bytes on, a call's buffers push each other out of the last-level cache.
const LARGE_CALL: usize = 8 << 20;

/// Where a block starts: bytes into one of a stage's three [`bases`](Program::bases).
#[derive(Clone, Copy, Default)]
pub(super) struct Location {
    pub base: usize,
    pub offset: usize,
}

/// A block on its way to or from a peer, or a local operand.
#[derive(Clone, Copy, Default)]
pub(super) struct Value {
    /// Where it is, unless it is received.
    pub at: Location,
    pub peer: Option<usize>,
    /// The elements of the whole block.
    pub len: usize,
    /// Bytes per element.
    pub width: usize,
    /// Whether it is the input of a pre-multiplied sum, and has yet to be scaled.
    pub unscaled: bool,
}

pub(super) struct Step {
    pub action: Action,
    /// Its part of `values`.
    pub inputs: Range<usize>,
    pub into: Location,
    pub len: usize,
    pub after_sends: bool,
    /// Whether it writes to an output too large to stay in the cache.
    pub streams: bool,
}

pub(super) struct Round {
    /// Its part of `outgoing`.
    pub outgoing: Range<usize>,
    /// Its part of `steps`.
    pub steps: Range<usize>,
    pub duet: Option<Duet>,
}

/// The lists of a program. They are reused, so that making a program allocates nothing once they have grown.
#[derive(Default)]
pub(super) struct Code {
    pub rounds: Vec<Round>,
    /// A peer, and the part of `values` that goes to it in one round.
    pub outgoing: Vec<(usize, Range<usize>)>,
    pub steps: Vec<Step>,
    pub values: Vec<Value>,
}

/// Everything about a call but its number, its buffers' addresses and its factor.
pub struct Program {
    pub(super) code: Code,
    /// The whole program, if it is one tile of one duet.
    pub(super) short: Option<Duet>,
    pub(super) tiling: Tiling,
    pub(super) reducer: Reducer,
    pub(super) signature: Signature,
    header: Header,
    pairwise: bool,
    /// Bytes per element of the caller's buffers.
    pub(super) size: usize,
    pub(super) scratch_bytes: usize,
}

impl Program {
    /// The program of `work`, in the memory of an `old` one.
    pub fn new(work: &Work<'_>, peers: &Peers, old: Option<Self>) -> Self {
        let (tiling, size) = (Tiling::new(work, peers), work.signature.dtype.size());
        let locate = |place, block| match place {
            Place::Input => Location { base: 0, offset: work.span(place, block).offset * size },
            Place::Output => Location { base: 1, offset: work.span(place, block).offset * size },
            Place::Scratch(slot) => {
                let [first, own] = [0, slot].map(|slot| tiling.slot_offset(&Stage::default(), slot));
                Location { base: 2, offset: own - first }
            }
        };
        let value = |source, block, form: Form, len| {
            let value = Value { len, width: work.width(form), ..Value::default() };
            match source {
                Source::Peer(peer) => Value { peer: Some(peer as usize), ..value },
                Source::Local(place) => {
                    let unscaled = place == Place::Input && work.op.kind() == OpKind::PreMulSum;
                    Value { at: locate(place, block), unscaled, ..value }
                }
            }
        };
        // A broadcast has only one buffer.
        let large = if work.signature.kind == CallKind::Broadcast { 2 * LARGE_CALL } else { LARGE_CALL };
        let is_large =
            work.output_layout.longest().saturating_mul(work.plan.schedule.blocks as usize * size) >= large;
        let mut code = old.map_or_else(Code::default, |old| old.code);
        let Code { rounds, outgoing, steps, values } = &mut code;
        _ = (rounds.clear(), outgoing.clear(), steps.clear(), values.clear());
        for (round, planned) in work.plan.schedule.rounds.iter().zip(&work.plan.rounds) {
            let starts = (outgoing.len(), steps.len());
            for to in &planned.outgoing {
                let first = values.len();
                for send in &to.sends {
                    let len = work.span(send.from, send.block).len;
                    values.push(value(Source::Local(send.from), send.block, send.form, len));
                }
                outgoing.push((to.peer, first..values.len()));
            }
            for (step, &after_sends) in round.steps.iter().zip(&planned.after_sends) {
                let (first, len) = (values.len(), work.span(step.into, step.block).len);
                values
                    .extend(step.inputs.iter().map(|input| value(input.source, step.block, input.form, len)));
                let into = locate(step.into, step.block);
                let streams = is_large && step.into == Place::Output;
                steps.push(Step {
                    action: step.action,
                    inputs: first..values.len(),
                    into,
                    len,
                    after_sends,
                    streams,
                });
            }
            rounds.push(Round {
                outgoing: starts.0..outgoing.len(),
                steps: starts.1..steps.len(),
                duet: None,
            });
        }
        if peers.size() == 2 && peers.uses_shared_memory() {
            for round in 0..code.rounds.len() {
                code.rounds[round].duet = Duet::of(&mut code, round, size, 1 - peers.rank());
            }
        }
        let is_short = code.rounds.len() == 1 && tiling.tiles == 1 && !peers.is_crowded(peers.rank());
        Self {
            short: if is_short { code.rounds[0].duet } else { None },
            code,
            reducer: Reducer::new(work.signature.dtype, work.op.kind(), peers.size()),
            signature: work.signature,
            header: work.signature.to_words(),
            pairwise: work.signature.is_pairwise(),
            size,
            scratch_bytes: tiling.scratch_bytes(),
            tiling,
        }
    }

    /// The signature of call `seq`.
    pub fn signature(&self, seq: u64) -> Signature {
        let mut signature = self.signature;
        signature.seq = seq;
        signature
    }

    /// The signature of call `seq`, in its wire form.
    #[inline]
    pub fn words(&self, seq: u64) -> Header {
        [seq, self.header[1], self.header[2]]
    }

    /// The header of call `seq`'s messages for a block of `len` elements.
    #[inline]
    pub(super) fn header(&self, seq: u64, len: usize) -> Header {
        [seq, if self.pairwise { len as u64 } else { self.header[1] }, self.header[2]]
    }

    /// Where a stage's tile of the input and of the output starts, and where its scratch space does.
    #[inline]
    pub(super) fn bases(&self, stage: &Stage, [input, output, scratch]: [*mut u8; 3]) -> [*mut u8; 3] {
        let passed = stage.tile() * self.tiling.tile * self.size;
        [
            input.wrapping_add(passed),
            output.wrapping_add(passed),
            scratch.wrapping_add(self.tiling.slot_offset(stage, 0)),
        ]
    }
}
