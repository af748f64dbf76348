//! Gathers copies and reductions into as few kernel launches as keep their order.
//!
//! The `repr(C)` structs mirror kernels/kernels.cu. A launch first checks that its rank has not failed, and
//! that every value from a peer belongs to this call. If not, it reads no data, fills what it was asked to
//! with NaN, poisons the rank's outboxes and says why in the [`Status`].

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use oxcl_core::{DataType, ReduceOp, Result, Scalar, bf16, f16};

use crate::module::Kernels;
use crate::{Current, Stream};

/// Threads per block of the kernels that run steps: the default, and the most.
pub const THREADS: u32 = 256;
const MAX_STEPS: usize = 16;
const MAX_OPERANDS: usize = 32;
const MAX_NOTES: usize = 40;
/// The form of a narrow operand that is also copied as it is read. The other forms are those of [`Width`].
const KEPT: u32 = 3;
/// The most inputs of a step in the kernel. It is a power of two, so groups of it keep the fixed order.
pub(crate) const MAX_INPUTS: usize = 16;

/// Words in pinned memory through which the host stops kernels, and kernels say why they stopped.
#[repr(C)]
#[derive(Debug)]
pub struct Status {
    /// Not 0 once the rank has failed. Either side sets it, and neither clears it.
    pub failed: AtomicU64,
    /// A kernel that finds trouble makes this negative, which stops a stream that waits for it to be 0.
    pub hold: AtomicU64,
    /// If a kernel found the trouble, its [`Call::number`]; else 0. The fields below are written before it.
    pub call: AtomicU64,
    /// A [`Trouble`].
    pub trouble: AtomicU64,
    /// The peer whose envelope showed it.
    pub peer: AtomicU64,
    /// The [`Envelope::count`] that was expected.
    pub expected_count: AtomicU64,
    /// The signature in that envelope.
    pub signature: [AtomicU64; 3],
}

/// What a kernel can find wrong with a value from a peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trouble {
    /// The peer has failed.
    Poisoned = 1,
    /// The value has another length than expected, or lies outside the outbox.
    Malformed = 2,
    /// The peer is in another call.
    OtherCall = 3,
}

/// What all launches of one call share.
#[derive(Debug, Clone, Copy)]
pub struct Call {
    /// The type of the elements.
    pub dtype: DataType,
    /// The op, if anything is reduced.
    pub op: ReduceOp,
    /// What an average divides by.
    pub ranks: u32,
    /// The first and last word of the signature that envelopes must hold.
    pub signature: [u64; 2],
    /// What to call it in the [`Status`]. Not 0.
    pub number: u64,
    /// The device address of the [`Status`].
    pub status: u64,
    /// [`Call::NOTEPAD`] bytes of device memory, zeroed at first, through which a launch's blocks talk.
    pub notepad: u64,
    /// The device addresses of this rank's outboxes, or 0. An outbox's first word is its poison.
    pub outboxes: [u64; 2],
    /// CUDA blocks per launch. With 0, the amount of work chooses.
    pub blocks: u32,
}

impl Call {
    /// The length of [`Call::notepad`].
    pub const NOTEPAD: usize = 8 * (1 + MAX_OPERANDS);
}

/// How an input is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Width {
    /// As the call's type.
    Narrow,
    /// As the accumulator's type.
    Wide,
    /// As the call's type, and yet to be multiplied by the op's factor.
    Scaled,
}

/// Where a peer says what it has put in its outbox for us.
///
/// An envelope is four words: a signature, then the index of a word in the outbox. From there on, each word
/// is the offset of one message in bytes, times 2^32, plus its length.
#[derive(Debug, Clone, Copy, Default)]
pub struct Envelope {
    /// The index of its first word in the outbox. Not 0.
    pub word: u32,
    /// Which of its messages is wanted.
    pub message: u32,
    /// The length of the outbox in bytes.
    pub reach: u32,
    /// Whose it is.
    pub peer: u32,
    /// The middle word of the signature that it must hold.
    pub count: u64,
}

/// One input of a step.
#[derive(Debug, Clone, Copy)]
pub struct Input {
    /// The device address of the value, or with an envelope, of the outbox.
    pub address: u64,
    /// How it is stored.
    pub width: Width,
    /// Where to look it up, if a peer sent it.
    pub envelope: Option<Envelope>,
}

/// What a step does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Compute {
    /// Stores its one input unchanged.
    Copy,
    /// Reduces its inputs in the fixed order, to the accumulator's type.
    Accumulate,
    /// Reduces likewise, divides if averaging, and rounds to the call's type.
    Finish,
}

/// Where a step writes.
#[derive(Debug, Clone, Copy)]
pub struct Target {
    /// The device address.
    pub address: u64,
    /// How many elements.
    pub len: usize,
    /// Whether floats there turn to NaN if the rank has failed.
    pub is_output: bool,
}

/// How many values of the accumulator's type a step of this many inputs sets aside on its way.
pub fn spill_slots(inputs: usize) -> usize {
    let groups = inputs.div_ceil(MAX_INPUTS);
    if groups <= 1 { 0 } else { groups + spill_slots(groups) }
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Step {
    into: u64,
    /// Of the call's type, except in a copy.
    bytes: u64,
    first: u32,
    inputs: u32,
    action: u32,
    fill: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Operand {
    at: u64,
    count: u64,
    envelope: u32,
    message: u32,
    bytes: u32,
    reach: u32,
    peer: u32,
    form: u32,
}

#[repr(C, align(16))]
pub(crate) struct Launch {
    factor: [u8; 16],
    not_a_number: [u8; 16],
    status: u64,
    verdict: u64,
    /// Tells its verdict from those of earlier launches.
    stamp: u64,
    poison: [u64; 2],
    call: u64,
    signature: [u64; 2],
    factor_at: u64,
    /// Where a [`KEPT`] operand is copied to.
    keep_at: u64,
    dtype: u32,
    op: u32,
    ranks: u32,
    step_count: u32,
    operand_count: u32,
    note_count: u32,
    steps: [Step; MAX_STEPS],
    operands: [Operand; MAX_OPERANDS],
    notes: [[u64; 2]; MAX_NOTES],
}

fn repeated(element: &[u8]) -> [u8; 16] {
    std::array::from_fn(|at| element[at % element.len()])
}

/// Sixteen bytes of the one NaN that reductions of this float type give.
pub fn not_a_number(dtype: DataType) -> [u8; 16] {
    let bits: u64 = match dtype {
        DataType::F8E4M3 => 0x7F,
        DataType::F8E5M2 => 0x7E,
        DataType::F16 => 0x7E00,
        DataType::BF16 => 0x7FC0,
        DataType::F32 => 0x7FC0_0000,
        _ => 0x7FF8 << 48,
    };
    repeated(&bits.to_le_bytes()[..dtype.size()])
}

/// The factor in every lane, as the accumulator's type.
fn factor_lanes(factor: Scalar) -> [u8; 16] {
    let wide = match (factor.dtype(), factor.bytes()) {
        (DataType::F16, &[low, high]) => f16::from_le_bytes([low, high]).to_f32(),
        (DataType::BF16, &[low, high]) => bf16::from_le_bytes([low, high]).to_f32(),
        (DataType::F8E4M3, &[bits]) => oxcl_core::F8E4M3::from_bits(bits).to_f32(),
        (DataType::F8E5M2, &[bits]) => f16::from_le_bytes([0, bits]).to_f32(),
        (_, bytes) => return repeated(bytes),
    };
    repeated(&wide.to_le_bytes())
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// Queues one call's steps on a stream.
pub struct Launcher<'a> {
    current: &'a Current,
    kernels: &'static Kernels,
    stream: Stream,
    dtype: DataType,
    blocks: u32,
    threads: u32,
    launch: Launch,
    writes: [Range<u64>; MAX_STEPS],
    reads: [Range<u64>; MAX_OPERANDS],
}

impl<'a> Launcher<'a> {
    /// A launcher with nothing gathered.
    ///
    /// # Safety
    /// Every address in `call`, and in the steps and notes to come, must stay valid for the device at the
    /// length given until the stream has run them.
    pub unsafe fn new(current: &'a Current, stream: Stream, call: &Call) -> Result<Self> {
        let launch = Launch {
            factor: if let ReduceOp::PreMulSum(factor) = call.op { factor_lanes(factor) } else { [0; 16] },
            not_a_number: not_a_number(call.dtype),
            status: call.status,
            verdict: call.notepad,
            stamp: 0,
            poison: call.outboxes,
            call: call.number,
            signature: call.signature,
            factor_at: 0,
            keep_at: 0,
            dtype: call.dtype as u32,
            op: call.op.kind() as u32,
            ranks: call.ranks,
            step_count: 0,
            operand_count: 0,
            note_count: 0,
            steps: [Step::default(); _],
            operands: [Operand::default(); _],
            notes: [[0; 2]; _],
        };
        let (kernels, writes, reads) = (current.device.kernels()?, Default::default(), Default::default());
        Ok(Self {
            current,
            kernels,
            stream,
            dtype: call.dtype,
            blocks: call.blocks,
            threads: THREADS,
            launch,
            writes,
            reads,
        })
    }

    /// Bytes that `len` elements take at this width.
    pub fn bytes(&self, len: usize, width: Width) -> usize {
        len * if width == Width::Wide { self.dtype.accumulator().size() } else { self.dtype.size() }
    }

    /// Adds a write of one word, which is left out if the rank has failed.
    pub fn note(&mut self, address: u64, value: u64) -> Result<()> {
        if self.launch.note_count as usize == MAX_NOTES {
            self.launch()?;
        }
        self.launch.notes[self.launch.note_count as usize] = [address, value];
        self.launch.note_count += 1;
        Ok(())
    }

    /// Adds a step, after those added before. It has at least one input, and may write over one of its width.
    ///
    /// `spill` is room for [`spill_slots`] values of the target's length, each rounded up to 16 bytes.
    pub fn step(&mut self, compute: Compute, target: Target, inputs: &[Input], spill: u64) -> Result<()> {
        if inputs.len() <= MAX_INPUTS {
            return self.add(compute, target, inputs);
        }
        let slot = self.bytes(target.len, Width::Wide).next_multiple_of(16) as u64;
        let mut partials = Vec::new();
        for (index, group) in (0..).zip(inputs.chunks(MAX_INPUTS)) {
            let address = spill + index * slot;
            self.add(Compute::Accumulate, Target { address, is_output: false, ..target }, group)?;
            partials.push(Input { address, width: Width::Wide, envelope: None });
        }
        self.step(compute, target, &partials, spill + partials.len() as u64 * slot)
    }

    fn add(&mut self, compute: Compute, target: Target, inputs: &[Input]) -> Result<()> {
        let (compute, width) = match (compute, inputs[0].width) {
            (Compute::Copy, Width::Scaled) | (Compute::Accumulate, _) => (Compute::Accumulate, Width::Wide),
            (Compute::Copy, width) => (compute, width),
            (Compute::Finish, _) => (compute, Width::Narrow),
        };
        let range = |address, width| address..address + self.bytes(target.len, width) as u64;
        let read =
            |input: &Input| if input.envelope.is_some() { 0..0 } else { range(input.address, input.width) };
        let written = range(target.address, width);
        // A lone copy of one of a reduction's inputs is made on the way, which saves reading that twice.
        let (copy, copied) = (self.launch.steps[0], &self.writes[0]);
        let can_absorb = compute != Compute::Copy
            && (self.launch.step_count, copy.action, copy.fill) == (1, Compute::Copy as u32, 0)
            && !self.reads[0].is_empty()
            && !overlap(copied, &written)
            && !inputs.iter().any(|input| overlap(copied, &read(input)));
        let is_source =
            |input: &Input| can_absorb && input.width == Width::Narrow && read(input) == self.reads[0];
        let kept = inputs.iter().position(is_source);
        let (steps, operands) = (self.launch.step_count as usize, self.launch.operand_count as usize);
        let follows = self.reads[..operands].iter().any(|earlier| overlap(earlier, &written))
            || self.writes[..steps].iter().any(|earlier| {
                overlap(earlier, &written) || inputs.iter().any(|input| overlap(earlier, &read(input)))
            });
        if kept.is_some() {
            (self.launch.keep_at, self.launch.step_count, self.launch.operand_count) = (copy.into, 0, 0);
        } else if follows || steps == MAX_STEPS || operands + inputs.len() > MAX_OPERANDS {
            self.launch()?;
        }

        let (index, first) = (self.launch.step_count as usize, self.launch.operand_count as usize);
        for (at, input) in (first..).zip(inputs) {
            let bytes = self.bytes(target.len, input.width);
            let Envelope { word: envelope, message, reach, peer, count } = input.envelope.unwrap_or_default();
            let form = if kept == Some(at) { KEPT } else { input.width as u32 };
            self.launch.operands[at] = Operand {
                at: input.address,
                count,
                envelope,
                message,
                bytes: bytes as u32,
                reach,
                peer,
                form,
            };
            self.reads[at] = if envelope == 0 { input.address..input.address + bytes as u64 } else { 0..0 };
        }
        self.launch.steps[index] = Step {
            into: target.address,
            bytes: self.bytes(target.len, if compute == Compute::Copy { width } else { Width::Narrow })
                as u64,
            first: first as u32,
            inputs: inputs.len() as u32,
            action: compute as u32,
            fill: u32::from(target.is_output && self.dtype.is_float()),
        };
        self.writes[index] = written;
        self.launch.step_count += 1;
        self.launch.operand_count += inputs.len() as u32;
        // `writes` no longer has the copy, so no step may join it.
        if kept.is_some() { self.launch() } else { Ok(()) }
    }

    /// Sets the threads per block, of which at most 256 are used.
    pub fn set_threads(&mut self, threads: u32) {
        self.threads = threads.clamp(1, THREADS);
    }

    /// Has the kernels read a pre-multiplied sum's factor, one element of the call's type, when they run.
    ///
    /// # Safety
    /// As for the addresses in [`Launcher::new`], and it is aligned.
    pub unsafe fn set_factor_at(&mut self, address: u64) {
        self.launch.factor_at = address;
    }

    /// Whether nothing is gathered.
    pub fn is_empty(&self) -> bool {
        self.launch.step_count + self.launch.note_count == 0
    }

    /// Queues what is gathered, if anything.
    pub fn launch(&mut self) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let steps = &self.launch.steps[..self.launch.step_count as usize];
        let copies_only = steps.iter().all(|step| step.action == Compute::Copy as u32);
        let kernel = if copies_only { self.kernels.copy } else { self.kernels.reduce(self.dtype) };
        let shape = kernel.shape(self.blocks, self.threads, steps.iter().map(|step| step.bytes));
        static STAMPS: AtomicU64 = AtomicU64::new(1);
        self.launch.stamp = STAMPS.fetch_add(1, Relaxed);
        // SAFETY: it is the kernel's argument, and the caller of `new` vouches for its addresses.
        let result = unsafe { self.stream.launch(self.current, kernel.handle, shape, &self.launch) };
        (self.launch.step_count, self.launch.operand_count, self.launch.note_count) = (0, 0, 0);
        result
    }
}
