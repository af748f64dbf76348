//! One call's way through its stages, with one cursor for sends and one for steps.
//!
//! Sends run ahead of steps as far as their data is ready. Neither cursor ever blocks.

use std::time::Duration;

use oxcl_core::{Cause, ReduceOp, Swap, copy_bytes, reduce, stream_bytes};
use oxcl_schedule::Action;
use oxcl_trace::dump::{self, Waiting};
use oxcl_trace::profile::TransferSpan;
use oxcl_trace::{Delay, Ticks};
use oxcl_transport::Link;

use super::duet::{Begun, Duet};
use super::observe::{Extent, Observer, Spot, extents};
use super::program::{Location, Program, Step, Value};
use super::tiling::Stage;
use super::{Arguments, Channels, Workspace};
use crate::Work;

pub(super) struct Pass<'a, O> {
    observer: O,
    program: &'a Program,
    arguments: &'a Arguments<'a>,
    workspace: &'a mut Workspace,
    sending: Stage,
    computing: Stage,
    /// How many steps of `computing` have run.
    steps_done: usize,
    /// The peer whose message the next one lacks.
    missing: Option<usize>,
    pub bytes_sent: u64,
}

impl<'a, O: Observer> Pass<'a, O> {
    /// # Safety
    /// The buffers are as [`HostExecutor::run`](super::HostExecutor::run) requires, for as long as the pass
    /// lives, and `workspace` has been prepared for `program`.
    #[inline]
    pub unsafe fn new(
        program: &'a Program,
        arguments: &'a Arguments<'a>,
        workspace: &'a mut Workspace,
        observer: O,
    ) -> Self {
        let (sending, computing) = Default::default();
        Self {
            observer,
            program,
            arguments,
            workspace,
            sending,
            computing,
            steps_done: 0,
            missing: None,
            bytes_sent: 0,
        }
    }

    /// Skips what the short way has sent. Its copy of the rank's own block does no harm when made again.
    #[inline]
    pub fn resume(&mut self, begun: Begun) {
        if let Some(duet) = self.program.short.as_ref().filter(|_| begun.0) {
            self.bytes_sent = duet.bytes_sent(self.program);
            self.program.tiling.advance(&mut self.sending);
        }
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.program.tiling.is_past_end(&self.computing) && self.program.tiling.is_past_end(&self.sending)
    }

    #[inline]
    fn bases(&mut self, stage: Stage) -> [*mut u8; 3] {
        let scratch = self.workspace.scratch.as_mut_ptr().cast();
        self.program.bases(&stage, [self.arguments.input.cast_mut(), self.arguments.output, scratch])
    }

    /// Where `count` elements of a local value can be read. A scaled input stays valid until the next one is read.
    #[inline]
    fn read(&mut self, bases: &[*mut u8; 3], value: &Value, count: usize) -> *const u8 {
        let address = bases[value.at.base].wrapping_add(value.at.offset);
        if value.unscaled { self.scale(address, count) } else { address }
    }

    #[inline(never)]
    fn scale(&mut self, input: *const u8, count: usize) -> *const u8 {
        let ReduceOp::PreMulSum(factor) = *self.arguments.op else { return input };
        let scratch = self.workspace.scratch.as_mut_ptr().cast();
        // SAFETY: the tile lies within the input, and scratch starts with a slot for it at the wider type.
        unsafe { reduce::scale(self.program.signature.dtype, factor, input, scratch, count) };
        scratch
    }

    /// Sends all that is ready and fits. True if anything went.
    #[inline]
    pub fn send(&mut self, channels: &mut Channels) -> Result<bool, Cause> {
        let Program { code, tiling, .. } = self.program;
        let mut progress = false;
        while !tiling.is_past_end(&self.sending)
            && self.sending.index < self.computing.index + tiling.width(&self.sending)
        {
            let outgoing = code.rounds[self.sending.round].outgoing.clone();
            let (bases, mut all_gone) = (self.bases(self.sending), true);
            for (at, (peer, values)) in code.outgoing[outgoing.clone()].iter().enumerate() {
                let left = &code.values[values.clone()][self.workspace.sent[at]..];
                let sent = self.send_to(*peer, left, &bases, channels)?;
                self.workspace.sent[at] += sent;
                progress |= sent > 0;
                all_gone &= sent == left.len();
            }
            if !all_gone {
                break;
            }
            // Not `fill`, whose call to `memset` would show in a small call.
            self.workspace.sent[..outgoing.len()]
                .iter_mut()
                .filter(|sent| **sent > 0)
                .for_each(|sent| *sent = 0);
            tiling.advance(&mut self.sending);
            progress = true;
        }
        Ok(progress)
    }

    /// Sends as many of `values` as fit, and says how many.
    #[inline]
    fn send_to(
        &mut self,
        peer: usize,
        values: &[Value],
        bases: &[*mut u8; 3],
        channels: &mut Channels,
    ) -> Result<usize, Cause> {
        let (program, rank) = (self.program, channels.rank);
        let channel = program.tiling.channel(&self.sending);
        let Some(link) = channels.get(channel, peer)? else { return Ok(0) };
        let (mut sent, mut chunks, before) = (0, 0, self.bytes_sent);
        for value in values {
            if let Some(count) = program.tiling.count(&self.sending, value.len) {
                let payload = match count * value.width {
                    0 => &[],
                    // SAFETY: the tile lies within its block, in a buffer or scratch slot that `new` vouches
                    // for, and no step writes it until this stage's sends have gone.
                    bytes => unsafe { std::slice::from_raw_parts(self.read(bases, value, count), bytes) },
                };
                let header = program.header(self.arguments.seq, value.len);
                self.observer.tell((peer, true), TransferSpan::attempt);
                if !link
                    .try_send(header, payload, program.signature.protocol)
                    .map_err(|error| error.blame(rank, peer))?
                {
                    break;
                }
                self.observer.tell((peer, true), |transfer| transfer.pass(payload.len()));
                self.bytes_sent += payload.len() as u64;
                chunks += 1;
            }
            sent += 1;
        }
        if sent > 0 {
            if !link.flush().map_err(|error| error.blame(rank, peer))? {
                channels.note_backlog(channel, peer);
            }
            channels.traffic.sent(peer, chunks, self.bytes_sent - before);
            self.observer.tell((peer, true), TransferSpan::release);
        }
        Ok(sent)
    }

    /// Runs the steps of one stage, as far as their inputs have arrived. True if any ran.
    #[inline]
    pub fn compute(&mut self, channels: &mut Channels) -> Result<bool, Cause> {
        let Program { code, tiling, .. } = self.program;
        if tiling.is_past_end(&self.computing) || self.computing.index > self.sending.index {
            return Ok(false);
        }
        let (first, steps) = (self.steps_done, &code.steps[code.rounds[self.computing.round].steps.clone()]);
        while let Some(step) = steps.get(self.steps_done) {
            if step.after_sends && self.sending.index == self.computing.index
                || !self.run_step(step, channels)?
            {
                return Ok(self.steps_done > first);
            }
            self.steps_done += 1;
        }
        self.steps_done = 0;
        tiling.advance(&mut self.computing);
        Ok(true)
    }

    #[inline]
    fn run_step(&mut self, step: &Step, channels: &mut Channels) -> Result<bool, Cause> {
        let (program, rank) = (self.program, channels.rank);
        let Some(count) = program.tiling.count(&self.computing, step.len) else { return Ok(true) };
        let (inputs, channel) =
            (&program.code.values[step.inputs.clone()], program.tiling.channel(&self.computing));
        for (input, operand) in inputs.iter().zip(&mut self.workspace.operands) {
            operand.wide = input.width > program.size;
            let Some(peer) = input.peer else { continue };
            self.missing = Some(peer);
            let Some(link) = channels.get(channel, peer)? else { return Ok(false) };
            self.observer.tell((peer, false), TransferSpan::attempt);
            let Some(message) = link.peek().map_err(|error| error.blame(rank, peer))? else {
                return Ok(false);
            };
            let (ours, theirs) = (program.header(self.arguments.seq, step.len), &message.header);
            if ours[0] != theirs[0]
                || ours[1] != theirs[1]
                || ours[2] != theirs[2]
                || message.bytes() != count * input.width
            {
                return Err(Work::refusal(rank, ours, peer, *theirs));
            }
            operand.data = message.as_ptr();
            self.observer.tell((peer, false), |transfer| transfer.pass(message.bytes()));
        }
        self.missing = None;
        let duet = program.code.rounds[self.computing.round].duet.as_ref();
        let duet = duet.filter(|duet| duet.received.is_some() && self.steps_done == 0);
        if duet.is_some_and(|duet| self.swap(duet, step, count, channels)) {
            return Ok(true);
        }
        if count > 0 {
            self.apply(step, inputs, count);
        }
        for (peer, width) in inputs.iter().filter_map(|input| Some((input.peer?, input.width))) {
            channels.traffic.received(peer, 1, (count * width) as u64);
            self.observer.tell((peer, false), TransferSpan::release);
            let Some(link) = channels.get(channel, peer)? else { continue };
            link.release();
            // Sends were flushed as they went, so any backlog is already noted.
            link.flush().map_err(|error| error.blame(rank, peer))?;
        }
        Ok(true)
    }

    /// Runs a duet's step on the message that has just been checked, if that lies in a buffer. The next send goes
    /// into the same buffer and the own block is copied, all in one pass, where they are as long.
    #[inline(never)]
    fn swap(&mut self, duet: &Duet, step: &Step, count: usize, channels: &mut Channels) -> bool {
        let (Program { code, tiling, reducer, size, .. }, peer) = (self.program, duet.peer);
        let Some((link, traffic)) = channels.shared(peer) else { return false };
        let Some(slot) = link.slot() else { return false };
        let (len, here, ahead) = (count * size, self.bases(self.computing), self.bases(self.sending));
        let find = |bases: [*mut u8; 3], at: Location| bases[at.base].wrapping_add(at.offset);
        let is_as_long = |stage, len| tiling.count(stage, len) == Some(count);
        // This step is all that the next send may still need, if it is due once this stage is over.
        let is_due = |stage: &Stage| {
            (1..=tiling.width(stage)).contains(&stage.index.wrapping_sub(self.computing.index))
        };
        let next =
            (!tiling.is_past_end(&self.sending) && is_due(&self.sending)).then_some(self.sending.round);
        let sent = next.and_then(|round| code.rounds[round].duet.as_ref()?.sent).filter(|sent| {
            let forwards = duet.operand.is_none() && find(ahead, sent.at) == find(here, step.into);
            !forwards && is_as_long(&self.sending, sent.len) && link.can_answer()
        });
        let kept = duet.kept.filter(|(_, to)| duet.operand.is_none() && is_as_long(&self.computing, to.len));
        let swap = Swap { slot, len, next: sent.map(|sent| find(ahead, sent.at).cast_const()) };
        // SAFETY: each tile has `len` bytes within a buffer that `new` vouches for, and the one to send is the
        // reduction's result or apart from those written. The slot is this side's until it is released.
        unsafe {
            match duet.operand {
                Some(own) => reducer.swap(swap, find(here, own), find(here, step.into)),
                None => {
                    let beside = kept.map(|(from, to)| (find(here, from).cast_const(), find(here, to.at)));
                    swap.copy(find(here, step.into), beside.filter(|(from, to)| *from != *to), step.streams);
                }
            }
        }
        self.steps_done += usize::from(kept.is_some());
        traffic.received(peer, 1, len as u64);
        self.observer.tell((peer, false), TransferSpan::release);
        if let Some(sent) = sent {
            link.answer(self.program.header(self.arguments.seq, sent.len));
            traffic.sent(peer, 1, len as u64);
            self.bytes_sent += len as u64;
            self.observer.tell((peer, true), |transfer| {
                transfer.attempt();
                transfer.pass(len);
                transfer.release();
            });
            tiling.advance(&mut self.sending);
        } else {
            link.release();
        }
        // Shared memory has no backlog, and tells of a lost peer at the next wait.
        _ = link.flush();
        true
    }

    /// Writes a step's result, once the workspace's operands hold its messages.
    #[inline]
    fn apply(&mut self, step: &Step, inputs: &[Value], count: usize) {
        let bases = self.bases(self.computing);
        for (at, input) in inputs.iter().enumerate().filter(|(_, input)| input.peer.is_none()) {
            self.workspace.operands[at].data = self.read(&bases, input, count);
        }
        let (operands, into) =
            (&self.workspace.operands[..inputs.len()], bases[step.into.base].wrapping_add(step.into.offset));
        // SAFETY: each operand and the target hold `count` elements of their forms: messages were measured and
        // are not yet released, and places lie within what `new` vouches for. The target is apart from every
        // operand, or is exactly one of the same width.
        unsafe {
            match step.action {
                Action::Copy if std::ptr::eq(operands[0].data, into) => {}
                Action::Copy if step.streams => stream_bytes(operands[0].data, into, count * inputs[0].width),
                Action::Copy => copy_bytes(operands[0].data, into, count * inputs[0].width),
                action => self.program.reducer.run(operands, into, count, action == Action::Finish),
            }
        }
    }

    /// The ranks whose links have no room for what is due to them.
    fn full<'b>(&'b self, channels: &'b Channels) -> impl Iterator<Item = usize> + 'b {
        let Program { code, tiling, .. } = self.program;
        let held_up = !tiling.is_past_end(&self.sending)
            && self.sending.index < self.computing.index + tiling.width(&self.sending);
        let outgoing = if held_up { code.rounds[self.sending.round].outgoing.clone() } else { 0..0 };
        let outgoing = code.outgoing[outgoing].iter().zip(&self.workspace.sent);
        let full = outgoing.filter(|((_, values), sent)| **sent < values.len()).map(|((peer, _), _)| *peer);
        full.chain(channels.unflushed.iter().map(|link| link.1))
    }

    /// The ranks that hold this pass up.
    #[cold]
    pub fn awaited(&self, channels: &Channels) -> Vec<usize> {
        let mut ranks: Vec<_> = self.full(channels).chain(self.missing).collect();
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }

    /// The one rank that a wait is put down to, and why.
    #[inline(never)]
    pub fn delay(&self, channels: &Channels) -> Option<(usize, Delay)> {
        match self.missing {
            Some(peer) => Some((peer, if self.computing.index == 0 { Delay::Late } else { Delay::Stalled })),
            None => self.full(channels).next().map(|peer| (peer, Delay::Blocked)),
        }
    }

    /// How far each of its transfers has come, after it has `waited`.
    #[cold]
    pub fn transfers(&self, channels: &Channels, waited: Duration) -> Vec<dump::Transfer> {
        let all = extents(self.program, |stage, spot| match spot {
            Spot::Send(at, nth) => (stage.index, nth) < (self.sending.index, self.workspace.sent[at]),
            Spot::Step(nth) => (stage.index, nth) < (self.computing.index, self.steps_done),
        });
        let full: Vec<_> = self.full(channels).collect();
        let since = Ticks::now().unix_ns().saturating_sub(waited.as_nanos() as u64);
        let describe = |((peer, send), extent): (_, Extent)| {
            let mut transfer = dump::Transfer::default();
            (transfer.kind, transfer.seq) = (self.program.signature.kind.to_string(), self.arguments.seq);
            (transfer.peer, transfer.send, transfer.since) = (Some(peer), send, since);
            [transfer.chunks, transfer.chunks_done] = extent.chunks;
            [transfer.bytes, transfer.bytes_done] = extent.bytes;
            let holds_up = if send { full.contains(&peer) } else { self.missing == Some(peer) };
            transfer.waiting = match send {
                _ if !holds_up => Waiting::Nothing,
                _ if !channels.knows(peer) => Waiting::Link,
                true => Waiting::Room,
                false if transfer.chunks_done == 0 => Waiting::Peer,
                false => Waiting::Data,
            };
            transfer
        };
        all.into_iter().map(describe).collect()
    }
}
