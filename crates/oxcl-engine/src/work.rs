//! One collective, checked and planned, as both executors take it.

use oxcl_core::{Cause, ReduceOp, Signature};
use oxcl_schedule::{Form, Layout, Place, Span};
use oxcl_transport::Header;

use crate::Plan;
use crate::wait::Patience;

/// One collective on this rank.
///
/// An executor picks a tile length from facts that all ranks share, and runs the plan once per tile. The first
/// tile runs every send and step, empty ones too, so that each pair of ranks compares signatures.
#[derive(Debug, Clone, Copy)]
pub struct Work<'a> {
    /// What every message carries.
    pub signature: Signature,
    /// What to do.
    pub plan: &'a Plan,
    /// How to reduce, if the plan does.
    pub op: ReduceOp,
    /// The caller's input.
    pub input: *const u8,
    /// Where its blocks lie.
    pub input_layout: Layout<'a>,
    /// The caller's output. Each of its blocks is either the same block of the input, or apart from all of it.
    pub output: *mut u8,
    /// Where its blocks lie.
    pub output_layout: Layout<'a>,
    /// How long to wait.
    pub patience: Patience,
}

impl Work<'_> {
    /// Bytes per element of a value of this form, anywhere but in the caller's input.
    #[inline]
    pub fn width(&self, form: Form) -> usize {
        let dtype = self.signature.dtype;
        match (form, self.op) {
            (Form::Partial, _) | (Form::Raw, ReduceOp::PreMulSum(_)) => dtype.accumulator().size(),
            (Form::Raw | Form::Final, _) => dtype.size(),
        }
    }

    /// Bytes per element of the widest value that any rank sends.
    #[inline]
    pub fn widest_sent(&self) -> usize {
        self.width(if self.plan.schedule.bounds.sends_partials { Form::Partial } else { Form::Raw })
    }

    /// How many tiles of `tile` elements this rank runs.
    #[inline]
    pub fn tiles(&self, tile: usize) -> usize {
        let longest = self.input_layout.longest().max(self.output_layout.longest());
        if longest <= tile { 1 } else { longest.div_ceil(tile) }
    }

    /// The whole of `block`, for a send from `place` or a step into it. Scratch has the input's lengths.
    #[inline]
    pub fn span(&self, place: Place, block: u32) -> Span {
        if place == Place::Output { self.output_layout.span(block) } else { self.input_layout.span(block) }
    }

    /// The header of the messages that carry a block of `len` elements in all.
    #[inline]
    pub fn header(&self, len: usize) -> Header {
        let mut signature = self.signature;
        if signature.is_pairwise() {
            signature.count = len as u64;
        }
        signature.to_words()
    }

    /// Why `rank`, which expected `expected`, refuses a message from `peer`.
    #[cold]
    pub fn refusal(rank: usize, expected: Header, peer: usize, got: Header) -> Cause {
        match (Signature::from_words(expected), Signature::from_words(got)) {
            (Some(ours), Some(theirs)) if ours != theirs => Cause::mismatch([(rank, ours), (peer, theirs)]),
            _ => Cause::broken(peer, format!("it sent rank {rank} a message that does not fit the call")),
        }
    }
}
