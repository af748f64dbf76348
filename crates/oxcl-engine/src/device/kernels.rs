//! Runs a schedule with our kernels, between the ranks of one host.
//!
//! Each round of each tile is one *meeting*. A kernel packs what the round sends into a half of the outbox, with
//! an envelope for each receiver: that is a *post*. The stream raises the receivers' flags and waits for its own.
//! A second kernel checks the envelopes and runs the steps straight from the peers' outboxes. Then the stream
//! tells the senders that their posts are taken, which lets them use that half again.
//!
//! Where processes share a GPU, a switch between them costs more than most kernels do. To save switches, an
//! all-reduce that fits in both halves is posted whole, and two ranks that start from idle take turns.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::{Arc, Mutex};

use oxcl_core::{CallKind, Cause, Error, ReduceOp, Result, Signature, lock, settings};
use oxcl_cuda::{Call, Compute, Envelope, Input, Launcher, Target, Width, spill_slots};
use oxcl_schedule::{Action, Form, Place, Source, Step};

use super::lockstep::Lockstep;
use super::outbox::{Flags, Mesh};
use super::timeline::Board;
use super::{Queue, RELEASED, Sites, Timeline, Watched, own_fault};
use crate::plan::Outgoing;
use crate::wait::Patience;
use crate::{Context, Work};

/// Values in the outbox start on multiples of this many bytes, and tiles are multiples of as many elements.
const GRAIN: usize = 128;

/// A wait that a stream has been given.
#[derive(Clone, Copy)]
struct Wait {
    peer: usize,
    flag: usize,
    count: u64,
    /// The stream's progress when it comes to this wait, or 0 if it is at the start of a call.
    after: u64,
    meeting: u64,
}

/// What the monitor needs to name a late peer, and to end the waits.
struct Waits {
    flags: Flags,
    ranks: usize,
    board: Board,
    queued: Mutex<VecDeque<Wait>>,
}

impl Waits {
    fn is_over(&self, wait: &Wait) -> bool {
        self.flags.0.get(wait.flag).load(Acquire) >= wait.count
    }
}

impl Watched for Waits {
    fn awaited(&self, _: &Signature) -> Option<Vec<usize>> {
        let (queued, progress) = (lock(&self.queued), self.board.progress());
        let mut open = queued.iter().filter(|wait| !self.is_over(wait)).peekable();
        let meeting = open.peek().filter(|first| first.after <= progress).map(|first| first.meeting);
        Some(open.take_while(|wait| Some(wait.meeting) == meeting).map(|wait| wait.peer).collect())
    }

    /// A peer's stream may lower a flag again, which is why this is repeated.
    fn release(&self) {
        (0..2 * self.ranks).for_each(|flag| self.flags.0.get(flag).store(RELEASED, SeqCst));
    }
}

/// The counts that one rank keeps of one peer.
#[derive(Clone, Copy, Default)]
struct Pair {
    sent: u64,
    received: u64,
    /// How many of its messages the current meeting's steps have read.
    read: u32,
}

pub(super) struct KernelPath {
    context: Arc<Context>,
    mesh: Mesh,
    /// Threads per block, if a setting names them.
    threads: Option<u32>,
    /// Whether each rank is a process, and all are on one GPU.
    is_time_sliced: bool,
    waits: Arc<Waits>,
    pairs: Vec<Pair>,
    /// The half that the next post goes to, and for each half, the posts that it holds.
    half: usize,
    holds: [Vec<(usize, u64)>; 2],
    meetings: u64,
    /// The current meeting's senders, packed values by outbox, and inputs: kept to save allocating them.
    senders: Vec<usize>,
    packed: HashMap<(usize, Place, u32), usize>,
    inputs: Vec<Input>,
}

/// One tile of one call.
struct Tile<'a> {
    work: &'a Work<'a>,
    scratch: u64,
    /// Elements in a full tile, and how many come before this one.
    len: usize,
    start: usize,
    /// Whether its post fills both halves.
    is_double: bool,
    /// The stream's progress on entering the current meeting, as in [`Wait::after`].
    after: u64,
}

impl Tile<'_> {
    /// Its elements of a block; `None` if the block ended before it.
    fn count(&self, place: Place, block: u32) -> Option<usize> {
        let len = self.work.span(place, block).len;
        (self.start < len || self.start == 0).then(|| self.len.min(len - self.start))
    }

    fn address(&self, place: Place, block: u32) -> u64 {
        let base = match place {
            Place::Input => self.work.input as u64,
            Place::Output => self.work.output as u64,
            Place::Scratch(slot) => {
                return self.scratch + (slot as usize * self.len * self.work.width(Form::Partial)) as u64;
            }
        };
        base + ((self.work.span(place, block).offset + self.start) * self.work.signature.dtype.size()) as u64
    }

    fn width(&self, form: Form) -> Width {
        if self.work.width(form) > self.work.width(Form::Final) { Width::Wide } else { Width::Narrow }
    }

    fn local(&self, place: Place, block: u32, form: Form) -> Input {
        let scaled = place == Place::Input && matches!(self.work.op, ReduceOp::PreMulSum(_));
        let width = if scaled { Width::Scaled } else { self.width(form) };
        Input { address: self.address(place, block), width, envelope: None }
    }
}

impl KernelPath {
    pub fn new(sites: &Sites, timeline: &Timeline, patience: Patience) -> Result<Self, Cause> {
        let context = timeline.context().clone();
        timeline.device().load_kernels().map_err(own_fault(&context))?;
        let mesh = Mesh::connect(sites, timeline, patience)?;
        let (flags, ranks) = (mesh.neighbours[context.rank()].flags.clone(), context.peers.size());
        let waits =
            Arc::new(Waits { flags, ranks, board: timeline.board().clone(), queued: Mutex::default() });
        timeline.watch(waits.clone());
        Ok(Self {
            threads: context.config.get(&settings::THREADS),
            is_time_sliced: sites.are_processes_on_one_gpu(),
            context,
            mesh,
            waits,
            pairs: vec![Pair::default(); ranks],
            half: 0,
            holds: Default::default(),
            meetings: 0,
            senders: Vec::new(),
            packed: HashMap::new(),
            inputs: Vec::new(),
        })
    }

    /// The longest tile that fits in so many halves, from facts that all ranks share.
    fn tile_len(&self, work: &Work<'_>, halves: usize) -> Result<usize> {
        let (shape, bounds) = (self.mesh.shape, work.plan.schedule.bounds);
        let slots = bounds.scratch as usize + spill_slots((bounds.peers + bounds.scratch) as usize + 2);
        let fit = |bytes: usize, each: usize| bytes.checked_div(each).unwrap_or(1 << 48);
        let values = if self.pairs.len() == 1 { 0 } else { bounds.values as usize };
        let longest = (work.plan.schedule.longest_message / work.widest_sent()).max(GRAIN);
        let sent = fit(halves * shape.half, values * work.widest_sent()).min(longest);
        let len = sent.min(fit(shape.scratch, slots * work.width(Form::Partial))) / GRAIN * GRAIN;
        if len == 0 || bounds.messages as usize > shape.messages() {
            let message = "the algorithm needs more working memory on the GPU; raise OXCL_DEVICE_MEMORY";
            return Err(Error::System { message: message.to_owned() });
        }
        Ok(len)
    }

    /// # Safety
    /// As for [`DeviceExecutor::run`](super::DeviceExecutor::run).
    pub unsafe fn run(&mut self, queue: &mut Queue<'_>, work: &Work<'_>, lockstep: &Lockstep) -> Result<()> {
        let [seq, _, fields] = work.signature.to_words();
        let call = Call {
            dtype: work.signature.dtype,
            op: work.op,
            ranks: self.pairs.len() as u32,
            signature: [seq, fields],
            number: queue.number,
            status: self.waits.board.status_address(),
            notepad: self.mesh.notepad,
            outboxes: self.mesh.outboxes,
            blocks: work.signature.channels.into(),
        };
        // SAFETY: steps stay within the caller's layouts, or within memory that the timeline keeps, for which
        // `tile_len` is short enough.
        let mut launcher = unsafe { Launcher::new(queue.current, queue.stream, &call) }?;
        if let Some(address) = queue.factor_at {
            // SAFETY: the caller vouches for the factor.
            unsafe { launcher.set_factor_at(address) };
        }
        self.threads.into_iter().for_each(|threads| launcher.set_threads(threads));
        let (single, double) = (self.tile_len(work, 1)?, self.tile_len(work, 2)?);
        let is_one_round_sum = work.signature.kind == CallKind::AllReduce && work.plan.rounds.len() == 1;
        let is_double =
            self.is_time_sliced && is_one_round_sum && work.tiles(single) > 1 && work.tiles(double) == 1;
        let len = if is_double { double } else { single };
        let mut tile = Tile { work, scratch: self.mesh.scratch, len, start: 0, is_double, after: 0 };
        // If two processes have kernels to run at once, the GPU switches between a kernel and the write that
        // announces it, and has to come back for that. So from idle, the second waits for the first one's post, and
        // then packs and reduces in one kernel. That costs switches behind an unfinished call, or with more ranks.
        let goes_second = self.is_time_sliced
            && is_one_round_sum
            && (self.context.rank(), self.pairs.len()) == (1, 2)
            && self.waits.board.done() + 1 == queue.number;
        let rounds = work.plan.schedule.rounds.iter().zip(&work.plan.rounds);
        let mut meeting = 0;
        for index in 0..work.tiles(tile.len) {
            tile.start = index * tile.len;
            for (round, plan) in rounds.clone() {
                self.meetings += 1;
                let is_second = goes_second && meeting == 0;
                if is_second {
                    self.wait(queue, &tile, 0, Flags::posted(0), self.pairs[0].received + 1);
                }
                let mut posted = self.post(queue, &mut launcher, &tile, &plan.outgoing)?;
                if !is_second {
                    launcher.launch()?;
                    self.announce(queue, posted.take());
                }
                if meeting > 0 {
                    queue.ops.write(self.waits.board.progress_address(), self.meetings);
                    tile.after = self.meetings;
                }
                if lockstep.has_siblings() {
                    queue.flush()?;
                    lockstep.meet(work, meeting);
                }
                self.collect(queue, &mut launcher, &tile, &round.steps)?;
                self.announce(queue, posted);
                meeting += 1;
            }
        }
        queue.ops.wait(self.waits.board.hold_address(), 0);
        Ok(())
    }

    fn wait(&self, queue: &mut Queue<'_>, tile: &Tile<'_>, peer: usize, flag: usize, count: u64) {
        let wait = Wait { peer, flag, count, after: tile.after, meeting: self.meetings };
        if !self.waits.is_over(&wait) {
            queue.ops.wait(self.waits.flags.0.address(flag), count);
            let mut queued = lock(&self.waits.queued);
            while queued.pop_front_if(|old| self.waits.is_over(old)).is_some() {}
            queued.push_back(wait);
        }
    }

    /// Gives `launcher` the packing of the round's sends, if it has any, and says into which half.
    fn post(
        &mut self,
        queue: &mut Queue<'_>,
        launcher: &mut Launcher<'_>,
        tile: &Tile<'_>,
        outgoing: &[Outgoing],
    ) -> Result<Option<usize>> {
        let sends = |to: &'_ Outgoing| -> bool {
            to.sends.iter().any(|send| tile.count(send.from, send.block).is_some())
        };
        if !outgoing.iter().any(sends) {
            return Ok(None);
        }
        let halves = if tile.is_double { 0..2 } else { self.half..self.half + 1 };
        let (shape, half) = (self.mesh.shape, halves.start);
        for &(peer, post) in self.holds[halves.clone()].iter().flatten() {
            self.wait(queue, tile, peer, Flags::taken(peer), post);
        }
        queue.flush()?;
        self.holds[halves.clone()].iter_mut().for_each(Vec::clear);
        self.packed.clear();

        let (mut free, mut listed, mut payload) = ([shape.data(half); 2], shape.list(half), 0);
        for to in outgoing.iter().filter(|to| sends(to)) {
            let kind = self.mesh.neighbours[to.peer].reads;
            let (outbox, first_listed, mut header) = (self.mesh.outboxes[kind], listed, [0; 3]);
            for send in &to.sends {
                let Some(len) = tile.count(send.from, send.block) else { continue };
                let bytes = len * tile.work.width(send.form);
                let offset = *self.packed.entry((kind, send.from, send.block)).or_insert(free[kind]);
                if offset == free[kind] && len > 0 {
                    let target = Target { address: outbox + offset as u64, len, is_output: false };
                    launcher.step(
                        Compute::Copy,
                        target,
                        &[tile.local(send.from, send.block, send.form)],
                        0,
                    )?;
                    free[kind] += bytes.next_multiple_of(GRAIN);
                }
                launcher.note(outbox + 8 * listed as u64, (offset as u64) << 32 | bytes as u64)?;
                // A pairwise call has one message per pair, so the signature can carry its length.
                header = tile.work.header(tile.work.span(send.from, send.block).len);
                (listed, payload) = (listed + 1, payload + bytes as u64);
            }
            let pair = &mut self.pairs[to.peer];
            pair.sent += 1;
            for (word, value) in
                (shape.envelope(to.peer, pair.sent)..).zip(header.into_iter().chain([first_listed as u64]))
            {
                launcher.note(outbox + 8 * word as u64, value)?;
            }
            self.holds[halves.clone()].iter_mut().for_each(|holds| holds.push((to.peer, pair.sent)));
        }
        self.half ^= 1;
        self.context.bytes_sent.fetch_add(payload, Relaxed);
        Ok(Some(half))
    }

    /// Gathers the writes that tell the receivers of the post in this half, once that has been launched.
    fn announce(&self, queue: &mut Queue<'_>, half: Option<usize>) {
        for &(peer, post) in half.iter().flat_map(|&half| &self.holds[half]) {
            let flags = &self.mesh.neighbours[peer].flags.0;
            queue.ops.write(flags.address(Flags::posted(self.context.rank())), post);
        }
    }

    /// Waits for the round's posts, runs its steps, and gathers the writes that say so.
    fn collect(
        &mut self,
        queue: &mut Queue<'_>,
        launcher: &mut Launcher<'_>,
        tile: &Tile<'_>,
        steps: &[Step],
    ) -> Result<()> {
        let steps = steps.iter().filter_map(|step| Some((step, tile.count(step.into, step.block)?)));
        self.senders.clear();
        for operand in steps.clone().flat_map(|(step, _)| &step.inputs) {
            if let Source::Peer(peer) = operand.source {
                self.senders.push(peer as usize);
            }
        }
        self.senders.sort_unstable();
        self.senders.dedup();
        for at in 0..self.senders.len() {
            let peer = self.senders[at];
            self.pairs[peer] = Pair { received: self.pairs[peer].received + 1, read: 0, ..self.pairs[peer] };
            self.wait(queue, tile, peer, Flags::posted(peer), self.pairs[peer].received);
        }
        queue.flush()?;
        for (step, len) in steps {
            self.step(launcher, tile, step, len)?;
        }
        launcher.launch()?;
        for &peer in &self.senders {
            let flag = self.mesh.neighbours[peer].flags.0.address(Flags::taken(self.context.rank()));
            queue.ops.write(flag, self.pairs[peer].received);
        }
        Ok(())
    }

    fn step(&mut self, launcher: &mut Launcher<'_>, tile: &Tile<'_>, step: &Step, len: usize) -> Result<()> {
        let (shape, rank) = (self.mesh.shape, self.context.rank());
        let count = tile.work.header(tile.work.span(step.into, step.block).len)[1];
        self.inputs.clear();
        self.inputs.extend(step.inputs.iter().map(|operand| match operand.source {
            Source::Local(place) => tile.local(place, step.block, operand.form),
            Source::Peer(peer) => {
                let pair = &mut self.pairs[peer as usize];
                let (word, message) = (shape.envelope(rank, pair.received) as u32, pair.read);
                pair.read += 1;
                let envelope = Some(Envelope { word, message, reach: shape.bytes() as u32, peer, count });
                Input {
                    address: self.mesh.neighbours[peer as usize].outbox,
                    width: tile.width(operand.form),
                    envelope,
                }
            }
        }));
        let target = Target {
            address: tile.address(step.into, step.block),
            len,
            is_output: step.into == Place::Output,
        };
        let compute = match step.action {
            Action::Copy => Compute::Copy,
            Action::Accumulate => Compute::Accumulate,
            Action::Finish => Compute::Finish,
        };
        let local = self.inputs.iter().all(|input| input.envelope.is_none());
        if local && (len == 0 || compute == Compute::Copy && self.inputs[0].address == target.address) {
            return Ok(());
        }
        let spill = tile.address(Place::Scratch(tile.work.plan.schedule.bounds.scratch), 0);
        launcher.step(compute, target, &self.inputs, spill)
    }
}
