//! The events of one transfer to or from one peer, chunk by chunk.

use std::sync::atomic::Ordering::Relaxed;

use super::net::NetParent;
use super::{Event, Kinds, Span, State};

/// Plugins keep fixed room for a call: NCCL has up to 32 channels, with up to 32 transfers on each.
const CHANNELS: u32 = 32;
const PER_CHANNEL: u32 = 32;

/// One chunk.
struct Step {
    /// First, so that the events inside the chunk end before it does.
    net: Option<NetParent>,
    span: Option<Span>,
    passed: bool,
}

/// One transfer.
pub struct TransferSpan {
    step: Option<Step>,
    op: Option<Span>,
    send: bool,
    begun: u64,
    steps: u64,
}

impl Span {
    /// Starts a transfer of this call, in `steps` chunks of up to `chunk_bytes`.
    pub fn transfer(&self, peer: usize, send: bool, steps: u64, chunk_bytes: usize) -> TransferSpan {
        let channel = Some(self.0.children.fetch_add(1, Relaxed) / PER_CHANNEL).filter(|&at| at < CHANNELS);
        let event = channel.map(|at| Event::ProxyOp { channel: at as u8, peer, steps, chunk_bytes, send });
        TransferSpan { step: None, op: event.and_then(|event| self.child(event)), send, begun: 0, steps }
    }
}

impl TransferSpan {
    /// The link is about to be asked to take, or for, the next chunk.
    pub fn attempt(&mut self) {
        if self.send && self.step.as_ref().is_some_and(|step| step.passed) {
            self.release();
        }
        let Some(op) = &self.op else { return };
        let step = self.step.get_or_insert_with(|| {
            if self.begun == 0 {
                op.state(State::InProgress);
            }
            let span = op.child(Event::ProxyStep { step: self.begun });
            self.begun += 1;
            let states: &[_] =
                if self.send { &[State::SendGpuWait, State::SendPeerWait] } else { &[State::RecvWait] };
            span.iter().for_each(|span| states.iter().for_each(|&state| span.state(state)));
            let net = span.clone().filter(|span| span.wants(Kinds::NET));
            Step { net: net.map(|span| NetParent::new(span, self.send)), span, passed: false }
        });
        NetParent::enter(step.net.as_ref());
    }

    /// The link has taken, or has, a chunk of `bytes`.
    pub fn pass(&mut self, bytes: usize) {
        let Some(step) = self.step.as_mut().filter(|step| !step.passed) else { return };
        step.passed = true;
        let states: &[_] = match self.send {
            true => &[State::SendWait(bytes)],
            false => &[State::RecvFlushWait(bytes), State::RecvGpuWait],
        };
        step.span.iter().for_each(|span| states.iter().for_each(|&state| span.state(state)));
    }

    /// The chunk that has passed is done with. False if none has.
    pub fn release_chunk(&mut self) -> bool {
        self.step.take_if(|step| step.passed).is_some()
    }

    /// The same, and the last of the chunks that were announced ends the transfer.
    pub fn release(&mut self) {
        if self.release_chunk() && self.begun >= self.steps {
            self.op = None;
        }
    }
}
