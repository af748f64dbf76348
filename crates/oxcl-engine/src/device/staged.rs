//! Runs a schedule by the host executor, on copies of the device buffers in pinned memory.
//!
//! A call is cut into *chunks*, each holding a slice of every block. The stream copies a chunk out and says so;
//! the proxy thread runs the schedule on it and says so; the stream copies the result in. With two slots, the
//! copies of one chunk overlap with the exchange of the other. The proxy never calls the driver.

mod unpack;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use oxcl_core::{Cause, Error, ReduceOp, Result, Scalar, Signature};
use oxcl_schedule::{Action, Layout, Place, Schedule, Source, Span};

use self::unpack::{Diverted, Move, Mover, Unpacker};
use super::lockstep::Lockstep;
use super::timeline::Board;
use super::words::Words;
use super::{Queue, Timeline, Watched, doze, twin};
use crate::host::HostExecutor;
use crate::wait::Patience;
use crate::{Context, Plan, Work};

/// Bytes of input, and of output, in one chunk.
const SLOT: usize = 1 << 20;
/// The words that count the chunks copied out and the chunks exchanged. The slots follow them.
const COPIED_OUT: usize = 0;
const EXCHANGED: usize = 16;
/// Two more words hold the factors of the chunks in the slots, where those come from the device.
const FACTORS: usize = 32;
/// The unpack kernel sets this one if a net plugin describes a page out of bounds.
const REFUSED: usize = 48;
const HEAD: usize = 4096;
/// How long the proxy stays awake for the next chunk.
const LINGER: Duration = Duration::from_micros(500);
const CACHED_PLANS: usize = 16;

/// The offset of a chunk's input (side 0) or output (side 1) in the pinned memory.
fn slot(chunk: u64, side: usize) -> usize {
    HEAD + (2 * (chunk % 2) as usize + side) * SLOT
}

/// One chunk, as the proxy gets it.
struct Chunk {
    number: u64,
    signature: Signature,
    /// `None` in the chunk that ends a call whose results the GPU gathers. It only checks how that went.
    plan: Option<Arc<Plan>>,
    moves: Vec<Move>,
    op: ReduceOp,
    factor_is_copied: bool,
    timeout: Duration,
    /// Where each block's slice lies in the input slot, and in the output slot.
    spans: [Vec<Span>; 2],
}

/// Bytes to copy between the device and a slot.
struct Copy {
    device: u64,
    offset: usize,
    bytes: usize,
}

/// Whether the proxy is inside the host executor, which keeps the deadline then, and knows whom it waits for.
struct Exchanging(AtomicBool);

impl Watched for Exchanging {
    fn awaited(&self, _: &Signature) -> Option<Vec<usize>> {
        (!self.0.load(Relaxed)).then(Vec::new)
    }
}

/// What runs the chunks of device calls, once they are in host memory.
pub trait Exchanger: Send {
    /// Runs one chunk to its end, and keeps its deadline.
    ///
    /// # Safety
    /// The buffers of `work` are host memory, valid for their layouts, which nothing else uses.
    unsafe fn run(&mut self, work: &Work<'_>) -> Result<(), Cause>;

    /// Whether it does just what the schedule says, so that parts of that may be done another way.
    fn follows_schedules(&self) -> bool {
        false
    }
}

/// The host executor, on links of its own.
pub(super) struct Native {
    context: Arc<Context>,
    twin: Arc<Context>,
    executor: HostExecutor,
}

impl Native {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let twin = twin(context, "device data");
        Ok(Self { context: context.clone(), executor: HostExecutor::new(twin.clone())?, twin })
    }
}

impl Exchanger for Native {
    fn follows_schedules(&self) -> bool {
        true
    }

    unsafe fn run(&mut self, work: &Work<'_>) -> Result<(), Cause> {
        // SAFETY: the caller's promise.
        unsafe { self.executor.run(work) }?;
        self.context.bytes_sent.fetch_add(self.twin.bytes_sent.swap(0, Relaxed), Relaxed);
        Ok(())
    }
}

struct Proxy {
    context: Arc<Context>,
    exchanger: Box<dyn Exchanger>,
    mover: Option<Mover>,
    memory: Words,
    board: Board,
    exchanging: Arc<Exchanging>,
}

impl Proxy {
    fn serve(mut self, chunks: &Receiver<Chunk>) {
        loop {
            let start = Instant::now();
            let chunk = loop {
                match chunks.try_recv() {
                    Err(TryRecvError::Empty) if start.elapsed() < LINGER => std::thread::yield_now(),
                    tried => break tried.or_else(|_| chunks.recv()),
                }
            };
            let Ok(chunk) = chunk else { return };
            if let Err(cause) = self.await_input(chunk.number).and_then(|()| self.exchange(&chunk)) {
                self.context.health.report(Some(chunk.signature), cause);
                self.board.stop();
                self.spoil(&chunk);
            }
            self.memory.get(EXCHANGED).store(chunk.number, Release);
        }
    }

    /// The monitor keeps the deadline here.
    fn await_input(&self, number: u64) -> Result<(), Cause> {
        let (health, start) = (&self.context.health, Instant::now());
        // Even after a failure: until the stream gets here, it may be copying an earlier result out of the slot.
        while self.memory.get(COPIED_OUT).load(Acquire) < number {
            let waited = start.elapsed();
            if waited < LINGER { std::thread::yield_now() } else { doze(waited) }
        }
        health.check()
    }

    fn exchange(&mut self, chunk: &Chunk) -> Result<(), Cause> {
        // The stream copies a chunk out once it has gathered the one before last, or all if it is the check.
        let gathered = chunk.number - u64::from(chunk.plan.is_some());
        self.mover.iter_mut().try_for_each(|mover| mover.settle(gathered))?;
        let Some(plan) = &chunk.plan else { return Ok(()) };
        let factor = || {
            let bytes = self.memory.get(FACTORS + chunk.number as usize % 2).load(Relaxed).to_ne_bytes();
            ReduceOp::PreMulSum(Scalar::from_bytes(chunk.signature.dtype, bytes))
        };
        let work = Work {
            signature: chunk.signature,
            plan,
            op: if chunk.factor_is_copied { factor() } else { chunk.op },
            input: self.memory.as_ptr().wrapping_add(slot(chunk.number, 0)),
            input_layout: Layout::Listed(&chunk.spans[0]),
            output: self.memory.as_ptr().wrapping_add(slot(chunk.number, 1)),
            output_layout: Layout::Listed(&chunk.spans[1]),
            patience: Patience { timeout: chunk.timeout, interrupt: None, background: false },
        };
        self.exchanging.0.store(true, Relaxed);
        // SAFETY: the spans lie within the slots, which the stream leaves alone until the chunk is exchanged.
        unsafe {
            self.exchanger.run(&work)?;
            self.mover.iter_mut().try_for_each(|mover| mover.run(chunk.number, &work, &chunk.moves))?;
        }
        self.board.beat();
        self.exchanging.0.store(false, Relaxed);
        Ok(())
    }

    /// Fills the chunk's output with NaN, or with zeros, so that no earlier result passes for this one.
    fn spoil(&self, chunk: &Chunk) {
        let dtype = chunk.signature.dtype;
        let filler = if dtype.is_float() { oxcl_cuda::not_a_number(dtype) } else { [0; 16] };
        let bytes = chunk.spans[1].iter().map(|span| span.len).sum::<usize>() * dtype.size();
        let output = self.memory.as_ptr().wrapping_add(slot(chunk.number, 1)).cast::<[u8; 16]>();
        // SAFETY: the slot holds whole fillers, and the stream leaves it alone until the chunk is exchanged.
        unsafe { std::slice::from_raw_parts_mut(output, bytes.div_ceil(16)) }.fill(filler);
    }
}

/// The part of every block that one chunk holds.
struct Slice<'a> {
    work: &'a Work<'a>,
    start: usize,
    len: usize,
}

impl Slice<'_> {
    /// Its elements of a block; `None` if the block ended before it.
    fn count(&self, place: Place, block: u32) -> Option<usize> {
        let left = self.work.span(place, block).len.checked_sub(self.start)?;
        // Pairs compare only the lengths of their slices. Ending on a short one shows any difference in all.
        (left > 0 || self.start == 0 || self.work.signature.is_pairwise()).then(|| left.min(self.len))
    }

    /// The schedule without the blocks that have ended, if any have.
    fn pruned(&self) -> Option<Schedule> {
        let whole = &self.work.plan.schedule;
        let goes_on = |place, block| self.count(place, block).is_some();
        let complete = whole.rounds.iter().all(|round| {
            round.sends.iter().all(|send| goes_on(send.from, send.block))
                && round.steps.iter().all(|step| goes_on(step.into, step.block))
        });
        let mut schedule = (!complete).then(|| whole.clone())?;
        for round in &mut schedule.rounds {
            round.sends.retain(|send| goes_on(send.from, send.block));
            round.steps.retain(|step| goes_on(step.into, step.block));
        }
        Some(schedule)
    }

    fn device_address(&self, place: Place, block: u32) -> u64 {
        let base = if place == Place::Output { self.work.output as u64 } else { self.work.input as u64 };
        base + ((self.work.span(place, block).offset + self.start) * self.work.signature.dtype.size()) as u64
    }

    /// Where the slices lie in the two slots, and the copies that fill the first and empty the second.
    fn lay_out(&self, schedule: &Schedule, diverted: &Diverted) -> ([Vec<Span>; 2], [Vec<Copy>; 2]) {
        let blocks = schedule.blocks as usize;
        let mut spans = [(); 2].map(|()| vec![Span { offset: 0, len: 0 }; blocks]);
        let mut copied = [(); 2].map(|()| vec![false; blocks]);
        let mut note = |place, block: u32, copy: bool| {
            let side = usize::from(place == Place::Output);
            spans[side][block as usize].len = self.count(place, block).unwrap_or(0);
            copied[side][block as usize] |= copy;
        };
        diverted.sends.iter().for_each(|send| note(send.from, send.block, send.from == Place::Input));
        for round in &schedule.rounds {
            round.sends.iter().for_each(|send| note(send.from, send.block, send.from == Place::Input));
            for step in &round.steps {
                let reads_input =
                    step.inputs.iter().any(|operand| operand.source == Source::Local(Place::Input));
                if reads_input {
                    note(Place::Input, step.block, true);
                }
                let in_place = || {
                    self.device_address(Place::Input, step.block)
                        == self.device_address(step.into, step.block)
                };
                let changes =
                    step.into == Place::Output && !(step.action == Action::Copy && reads_input && in_place());
                note(step.into, step.block, changes);
            }
        }
        let (size, mut copies) = (self.work.signature.dtype.size(), [Vec::<Copy>::new(), Vec::new()]);
        for (side, place) in [Place::Input, Place::Output].into_iter().enumerate() {
            let mut free = 0;
            for (block, span) in spans[side].iter_mut().enumerate() {
                (span.offset, free) = (free, free + span.len);
                if !copied[side][block] || span.len == 0 {
                    continue;
                }
                let (device, offset, bytes) =
                    (self.device_address(place, block as u32), span.offset * size, span.len * size);
                match copies[side].last_mut() {
                    Some(last)
                        if last.device + last.bytes as u64 == device
                            && last.offset + last.bytes == offset =>
                    {
                        last.bytes += bytes
                    }
                    _ => copies[side].push(Copy { device, offset, bytes }),
                }
            }
        }
        (spans, copies)
    }
}

pub(super) struct StagedPath {
    memory: Words,
    proxy: Sender<Chunk>,
    chunks: u64,
    unpacker: Option<Unpacker>,
    /// The proxy outlives the borrow of a plan, so it gets copies. The latest is last.
    plans: Vec<Arc<Plan>>,
}

impl StagedPath {
    pub fn new(timeline: &Timeline, exchanger: Box<dyn Exchanger>) -> Result<Self> {
        let (memory, _) = Words::create(timeline, slot(1, 1) + SLOT)?;
        let exchanging = Arc::new(Exchanging(AtomicBool::new(false)));
        timeline.watch(exchanging.clone());
        let (context, board) = (timeline.context().clone(), timeline.board().clone());
        context.peers.use_gpu(timeline.device());
        let unpacker = exchanger.follows_schedules().then(|| Unpacker::new(timeline, &memory));
        let (unpacker, mover) = unpacker.transpose()?.flatten().unzip();
        let proxy = Proxy { context, exchanger, mover, memory: memory.clone(), board, exchanging };
        let (sender, chunks) = mpsc::channel();
        oxcl_core::spawn("oxcl-gpu-proxy", move || proxy.serve(&chunks))?;
        Ok(Self { memory, proxy: sender, chunks: 0, unpacker, plans: Vec::new() })
    }

    fn plan(&mut self, schedule: &Schedule) -> Arc<Plan> {
        let plan = match self.plans.iter().rposition(|plan| plan.schedule == *schedule) {
            Some(at) => self.plans.remove(at),
            None => Arc::new(Plan::new(schedule.clone())),
        };
        self.plans.drain(..self.plans.len().saturating_sub(CACHED_PLANS - 1));
        self.plans.push(plan.clone());
        plan
    }

    /// # Safety
    /// As for [`DeviceExecutor::run`](super::DeviceExecutor::run).
    pub unsafe fn run(&mut self, queue: &mut Queue<'_>, work: &Work<'_>, lockstep: &Lockstep) -> Result<()> {
        let len = SLOT / (work.plan.schedule.blocks as usize * work.signature.dtype.size());
        if len == 0 {
            return Err(Error::System {
                message: "the call has too many parts to stage on the host".to_owned(),
            });
        }
        let (signature, op, timeout) = (work.signature, work.op, work.patience.timeout);
        let (mut previous, mut gathers) = (None, false);
        for index in 0.. {
            let slice = Slice { work, start: index * len, len };
            let pruned = slice.pruned();
            let schedule = pruned.as_ref().unwrap_or(&work.plan.schedule);
            let ended = schedule.rounds.iter().all(|round| round.sends.is_empty() && round.steps.is_empty());
            let mut next = None;
            if !ended {
                let (rest, diverted) =
                    self.unpacker.as_ref().and_then(|it| it.divert(&signature, schedule)).unzip();
                let (schedule, diverted) = (rest.as_ref().unwrap_or(schedule), diverted.unwrap_or_default());
                let planned = self.unpacker.as_mut().map(|unpacker| unpacker.plan(&slice, &diverted));
                let (moves, rows) = planned.transpose()?.unwrap_or_default();
                gathers |= !rows.is_empty();
                let (spans, [out, back]) = slice.lay_out(schedule, &diverted);
                let number = self.chunks + 1;
                // SAFETY: the caller's promise.
                unsafe { self.copy(queue, number, 0, &out) }?;
                if let Some(factor) = queue.factor_at {
                    queue.flush()?;
                    let word = self.memory.get(FACTORS + number as usize % 2).as_ptr() as u64;
                    // SAFETY: the caller vouches for the factor, and the word goes with the slot.
                    unsafe { queue.stream.copy(word, factor, work.signature.dtype.size()) }?;
                }
                queue.ops.write(self.memory.address(COPIED_OUT), number);
                let (plan, factor_is_copied) = (Some(self.plan(schedule)), queue.factor_at.is_some());
                let chunk = Chunk { number, signature, plan, moves, op, factor_is_copied, timeout, spans };
                // The proxy holds the receiver until this sender is dropped.
                _ = self.proxy.send(chunk);
                (self.chunks, next) = (number, Some((number, back, rows)));
            }
            if let Some((number, back, rows)) = std::mem::replace(&mut previous, next) {
                if lockstep.has_siblings() {
                    queue.flush()?;
                    lockstep.meet(work, index - 1);
                }
                queue.ops.wait(self.memory.address(EXCHANGED), number);
                // SAFETY: the caller's promise.
                unsafe {
                    self.copy(queue, number, 1, &back)?;
                    self.unpacker
                        .iter()
                        .try_for_each(|unpacker| unpacker.gather(queue, &signature, &rows))?;
                }
            }
            if ended {
                break;
            }
        }
        if gathers {
            self.check_gathering(queue, work);
        }
        Ok(())
    }

    /// Holds the stream in the call until the proxy has seen whether the kernel refused a page.
    fn check_gathering(&mut self, queue: &mut Queue<'_>, work: &Work<'_>) {
        self.chunks += 1;
        let (number, Work { signature, op, .. }, timeout) = (self.chunks, *work, work.patience.timeout);
        let (plan, moves, spans) = Default::default();
        _ = self.proxy.send(Chunk {
            number,
            signature,
            plan,
            moves,
            op,
            factor_is_copied: false,
            timeout,
            spans,
        });
        queue.ops.write(self.memory.address(COPIED_OUT), number);
        queue.ops.wait(self.memory.address(EXCHANGED), number);
    }

    /// Queues the copies to a chunk's input slot (side 0), or from its output slot (side 1).
    unsafe fn copy(&self, queue: &mut Queue<'_>, chunk: u64, side: usize, copies: &[Copy]) -> Result<()> {
        for copy in copies {
            queue.flush()?;
            let host = self.memory.as_ptr() as u64 + (slot(chunk, side) + copy.offset) as u64;
            // SAFETY: the copy lies within the caller's buffer and the slot, which the proxy is not using.
            unsafe {
                match side {
                    0 => queue.stream.copy(host, copy.device, copy.bytes),
                    _ => queue.stream.upload(copy.device, host, copy.bytes),
                }
            }?;
        }
        Ok(())
    }
}
