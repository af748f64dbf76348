//! One call's way through its stages, with one cursor for sends and one for steps.
//!
//! Sends run ahead of steps as far as their data is ready. Neither cursor ever blocks.

use oxcl_core::reduce::{self, Reducer};
use oxcl_core::{Cause, ReduceOp};
use oxcl_schedule::{Action, Form, Place, Send, Source, Step};

use super::tiling::{Stage, Tiling};
use super::{Channels, Workspace};
use crate::{Context, Work};

pub(super) struct Pass<'a> {
    work: &'a Work<'a>,
    tiling: &'a Tiling,
    rank: usize,
    reducer: Reducer,
    scratch: *mut u8,
    sent: &'a mut Vec<usize>,
    operands: &'a mut Vec<reduce::Input>,
    sending: Stage,
    computing: Stage,
    /// The next step of `computing`.
    step: usize,
    /// The peer whose message that step lacks.
    missing: Option<usize>,
    pub bytes_sent: u64,
}

impl<'a> Pass<'a> {
    /// # Safety
    /// The buffers of `work` are as [`HostExecutor::run`](super::HostExecutor::run) requires, for as long as the
    /// pass lives, and `workspace` has the scratch space that `tiling` asks for.
    #[inline]
    pub unsafe fn new(
        work: &'a Work<'a>,
        tiling: &'a Tiling,
        context: &Context,
        workspace: &'a mut Workspace,
    ) -> Self {
        workspace.sent.clear();
        Self {
            work,
            tiling,
            rank: context.rank(),
            reducer: Reducer::new(work.signature.dtype, work.op.kind(), context.peers.size()),
            scratch: workspace.scratch.as_mut_ptr().cast(),
            sent: &mut workspace.sent,
            operands: &mut workspace.operands,
            sending: Stage::default(),
            computing: Stage::default(),
            step: 0,
            missing: None,
            bytes_sent: 0,
        }
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.tiling.is_past_end(&self.sending) && self.tiling.is_past_end(&self.computing)
    }

    /// Where this stage's tile of `block` starts.
    #[inline]
    fn address(&self, stage: &Stage, place: Place, block: u32) -> *mut u8 {
        let base = match place {
            Place::Input => self.work.input.cast_mut(),
            Place::Output => self.work.output,
            Place::Scratch(slot) => return self.scratch.wrapping_add(self.tiling.slot_offset(stage, slot)),
        };
        let element = self.work.span(place, block).offset + stage.tile() * self.tiling.tile;
        base.wrapping_add(element * self.work.signature.dtype.size())
    }

    /// The same for reading `count` elements. A scaled input stays valid until the next one is read.
    #[inline]
    fn read(&self, stage: &Stage, place: Place, block: u32, count: usize) -> *const u8 {
        let address = self.address(stage, place, block);
        let (Place::Input, ReduceOp::PreMulSum(factor)) = (place, self.work.op) else { return address };
        // SAFETY: the tile lies within the input, and scratch starts with a slot for it at the wider type.
        unsafe { reduce::scale(self.work.signature.dtype, factor, address, self.scratch, count) };
        self.scratch
    }

    /// Sends all that is ready and fits. True if anything went.
    #[inline]
    pub fn send(&mut self, channels: &mut Channels) -> Result<bool, Cause> {
        let (work, tiling) = (self.work, self.tiling);
        let mut progress = false;
        while !tiling.is_past_end(&self.sending)
            && self.sending.index < self.computing.index + tiling.width(&self.sending)
        {
            let outgoing = &work.plan.rounds[self.sending.round].outgoing;
            let mut all_gone = true;
            for (at, to) in outgoing.iter().enumerate() {
                if at == self.sent.len() {
                    self.sent.push(0);
                }
                let before = self.sent[at];
                while let Some(send) = to.sends.get(self.sent[at])
                    && self.send_one(send, channels)?
                {
                    self.sent[at] += 1;
                }
                if self.sent[at] > before {
                    channels.flush(tiling.channel(&self.sending), to.peer)?;
                    progress = true;
                }
                all_gone &= self.sent[at] == to.sends.len();
            }
            if !all_gone {
                break;
            }
            self.sent.clear();
            tiling.advance(&mut self.sending);
            progress = true;
        }
        Ok(progress)
    }

    #[inline]
    fn send_one(&mut self, send: &Send, channels: &mut Channels) -> Result<bool, Cause> {
        let (stage, peer) = (&self.sending, send.to as usize);
        let len = self.work.span(send.from, send.block).len;
        let Some(count) = self.tiling.count(stage, len) else { return Ok(true) };
        let Some(link) = channels.get(self.tiling.channel(stage), peer)? else { return Ok(false) };
        let payload = match count * self.work.width(send.form) {
            0 => &[],
            // SAFETY: the tile lies within its block, in a buffer or scratch slot that `new` vouches for, and
            // no step writes it until this stage's sends have gone.
            bytes => unsafe {
                std::slice::from_raw_parts(self.read(stage, send.from, send.block, count), bytes)
            },
        };
        let sent = link.try_send(self.work.header(len), payload, self.work.signature.protocol);
        let sent = sent.map_err(|error| error.blame(self.rank, peer))?;
        self.bytes_sent += if sent { payload.len() as u64 } else { 0 };
        Ok(sent)
    }

    /// Runs the steps of one stage, as far as their inputs have arrived. True if any ran.
    #[inline]
    pub fn compute(&mut self, channels: &mut Channels) -> Result<bool, Cause> {
        if self.tiling.is_past_end(&self.computing) || self.computing.index > self.sending.index {
            return Ok(false);
        }
        let (plan, round, first) = (self.work.plan, self.computing.round, self.step);
        while let Some(step) = plan.schedule.rounds[round].steps.get(self.step) {
            let held_back =
                plan.rounds[round].after_sends[self.step] && self.sending.index == self.computing.index;
            if held_back || !self.run_step(step, channels)? {
                return Ok(self.step > first);
            }
            self.step += 1;
        }
        self.step = 0;
        self.tiling.advance(&mut self.computing);
        Ok(true)
    }

    #[inline]
    fn run_step(&mut self, step: &Step, channels: &mut Channels) -> Result<bool, Cause> {
        let (work, stage) = (self.work, self.computing);
        let len = work.span(step.into, step.block).len;
        let Some(count) = self.tiling.count(&stage, len) else { return Ok(true) };
        let channel = self.tiling.channel(&stage);
        self.operands.clear();
        for operand in &step.inputs {
            let width = work.width(operand.form);
            let data = match operand.source {
                Source::Local(_) => std::ptr::null(),
                Source::Peer(peer) => {
                    let peer = peer as usize;
                    self.missing = Some(peer);
                    let Some(link) = channels.get(channel, peer)? else { return Ok(false) };
                    let Some(message) = link.peek().map_err(|error| error.blame(self.rank, peer))? else {
                        return Ok(false);
                    };
                    if message.header != work.header(len) || message.bytes() != count * width {
                        return Err(Work::refusal(self.rank, work.header(len), peer, message.header));
                    }
                    message.as_ptr()
                }
            };
            self.operands.push(reduce::Input { data, wide: width > work.width(Form::Final) });
        }
        self.missing = None;
        if count > 0 {
            self.apply(step, count);
        }
        for operand in &step.inputs {
            if let Source::Peer(peer) = operand.source
                && let Some(link) = channels.get(channel, peer as usize)?
            {
                link.release();
                channels.flush(channel, peer as usize)?;
            }
        }
        Ok(true)
    }

    /// Writes a step's result, once `operands` holds its messages.
    #[inline]
    fn apply(&mut self, step: &Step, count: usize) {
        for (at, operand) in step.inputs.iter().enumerate() {
            if let Source::Local(place) = operand.source {
                self.operands[at].data = self.read(&self.computing, place, step.block, count);
            }
        }
        let into = self.address(&self.computing, step.into, step.block);
        // SAFETY: each operand and the target hold `count` elements of their forms: messages were measured and
        // are not yet released, and places lie within what `new` vouches for. The target is apart from every
        // operand, or is exactly one of the same width.
        unsafe {
            match step.action {
                Action::Copy if std::ptr::eq(self.operands[0].data, into) => {}
                Action::Copy => {
                    self.operands[0].data.copy_to(into, count * self.work.width(step.inputs[0].form))
                }
                action => self.reducer.run(self.operands, into, count, action == Action::Finish),
            }
        }
    }

    /// The ranks that hold this pass up.
    #[cold]
    pub fn awaited(&self, channels: &Channels) -> Vec<usize> {
        let outgoing = self.sent.iter().zip(&self.work.plan.rounds[self.sending.round].outgoing);
        let full = outgoing.filter(|(sent, to)| **sent < to.sends.len()).map(|(_, to)| to.peer);
        let mut ranks: Vec<_> =
            full.chain(self.missing).chain(channels.unflushed.iter().map(|link| link.1)).collect();
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }
}
