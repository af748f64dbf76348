//! Checks a call's arguments. A [`Request`] exists only for a call that this rank can make.

use oxcl_core::MAX_CHANNELS;
use oxcl_engine::device::Admitted;
use oxcl_schedule::{Layout, Span};

use super::{Parts, Spec};
use crate::{Backend, CallKind, Error, Memory, OpKind, RawBuffer, Result, Signature, Status};

/// A checked call.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Request<'a> {
    pub spec: &'a Spec,
    pub input: RawBuffer,
    pub output: RawBuffer,
    /// What all ranks must agree on, before the call is numbered and routed.
    pub signature: Signature,
    /// The size of the call's larger buffer, as every rank sees it; 0 where they see different sizes.
    pub bytes: usize,
    pub extent: Extent,
    /// The stream of a call on device memory, once that has been checked too.
    pub on: Option<Admitted>,
    /// The parts of the input and of the output, where this rank has uneven ones.
    parts: [Option<&'a Parts>; 2],
}

/// What one buffer of a call holds.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Holds {
    /// The whole vector, which the schedule may cut as it likes.
    Whole,
    /// This rank's part.
    OwnPart,
    /// One part for each rank.
    AllParts,
}

const NAMES: [&str; 2] = ["input", "output"];

#[inline]
fn holds(kind: CallKind) -> [Holds; 2] {
    match kind {
        CallKind::AllGather | CallKind::Gather => [Holds::OwnPart, Holds::AllParts],
        CallKind::ReduceScatter | CallKind::Scatter => [Holds::AllParts, Holds::OwnPart],
        CallKind::AllToAll => [Holds::AllParts; 2],
        _ => [Holds::Whole; 2],
    }
}

/// How much of its two buffers a call uses, which decides the addresses that they may have.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Extent {
    bytes: [usize; 2],
    /// How far the output is from the input when the call is in place, if it can be.
    in_place: Option<usize>,
}

impl Extent {
    /// That of a call whose input is its output.
    #[inline]
    pub fn of_one(buffer: &RawBuffer) -> Self {
        Self { bytes: [buffer.count.saturating_mul(buffer.dtype.size()); 2], in_place: Some(0) }
    }

    /// Refuses addresses that cannot be memory, or that overlap without being in place.
    #[inline(always)]
    pub fn check(&self, buffers: &[RawBuffer; 2]) -> Result<()> {
        let starts = [buffers[0].data.addr(), buffers[1].data.addr()];
        let is_memory = |side: usize| {
            let bytes = self.bytes[side];
            bytes == 0 || starts[side] != 0 && bytes as isize > 0 && starts[side].checked_add(bytes).is_some()
        };
        if let Some(side) = (0..2).find(|&side| !is_memory(side)) {
            return Err(not_memory(NAMES[side], &buffers[side]));
        }
        if self.clashes(starts) {
            return Err(Error::invalid("the input and output overlap, but are not in place"));
        }
        Ok(())
    }

    /// Whether buffers at these addresses overlap without being in place.
    #[inline(always)]
    fn clashes(&self, starts: [usize; 2]) -> bool {
        let end = |side: usize| starts[side].wrapping_add(self.bytes[side]);
        self.in_place != Some(starts[1].wrapping_sub(starts[0]))
            && starts[0].max(starts[1]) < end(0).min(end(1))
    }
}

#[cold]
fn not_memory(name: &str, buffer: &RawBuffer) -> Error {
    Error::invalid(format!("the {name}, {} elements at {:p}, is not memory", buffer.count, buffer.data))
}

impl<'a> Request<'a> {
    #[inline]
    pub fn new(
        spec: &'a Spec,
        [mut input, mut output]: [RawBuffer; 2],
        rank: usize,
        ranks: usize,
    ) -> Result<Self> {
        let kind = spec.kind;
        if let Some(other) = spec.rank.filter(|&other| other >= ranks) {
            let role = if kind.has_root() { "root" } else { "peer" };
            return Err(Error::invalid(format!("{role} {other} is out of range: there are {ranks} ranks")));
        }
        if let Some(channels) =
            spec.options.channels.filter(|channels| !(1..=MAX_CHANNELS).contains(channels))
        {
            return Err(Error::invalid(format!("{channels} channels: expected 1 to {MAX_CHANNELS}")));
        }
        let off_root = kind.has_root() && spec.rank != Some(rank);
        let absent = [
            off_root && kind == CallKind::Scatter,
            off_root && matches!(kind, CallKind::Gather | CallKind::Reduce),
        ];
        if off_root && kind == CallKind::Broadcast {
            input = output;
        } else if absent[0] {
            input = RawBuffer::absent(output.dtype, output.memory);
        } else if absent[1] {
            output = RawBuffer::absent(input.dtype, input.memory);
        }
        if input.dtype != output.dtype {
            return Err(Error::invalid(format!(
                "the input holds {}, but the output {}",
                input.dtype, output.dtype
            )));
        }
        if input.memory != output.memory {
            return Err(Error::invalid(
                "the input and output must both be in host memory, or on one CUDA stream",
            ));
        }
        spec.op.check(input.dtype)?;
        let mut signature = Signature::new(kind, input.dtype, 0);
        signature.op = kind.reduces().then_some(spec.op.kind());
        signature.root = spec.rank.unwrap_or(0) as u32;
        signature.device = input.memory != Memory::Host;
        if spec.options.factor_at.is_some() && !(signature.device && signature.op == Some(OpKind::PreMulSum))
        {
            return Err(Error::invalid(
                "only a pre-multiplied sum of device memory takes a factor on the device",
            ));
        }
        signature.uneven = spec.parts.is_some();
        let parts = [0, 1].map(|side| spec.parts.as_ref()?[side].as_ref().filter(|_| !absent[side]));
        let mut request =
            Self { spec, input, output, signature, bytes: 0, extent: Extent::default(), on: None, parts };

        let elements = match signature.uneven {
            false => request.check_even(absent, ranks)?,
            true => request.check_uneven(absent, rank, ranks)?,
        };
        request.bytes = elements.saturating_mul(input.dtype.size());
        let bytes = [input.count, output.count].map(|count| count.saturating_mul(input.dtype.size()));
        request.extent = Extent { bytes, in_place: request.in_place(rank) };
        if signature.uneven
            && request.extent.clashes([input.data.addr(), output.data.addr()])
            && request.parts_are_apart(rank)
        {
            request.extent.in_place = Some(output.data.addr().wrapping_sub(input.data.addr()));
        }
        request.extent.check(&[input, output])?;
        Ok(request)
    }

    #[inline]
    pub fn is_transfer(&self) -> bool {
        matches!(self.spec.kind, CallKind::Send | CallKind::Recv)
    }

    /// Whether it takes a place in a stream, and returns once it is queued there.
    #[inline]
    pub fn is_in_stream(&self) -> bool {
        let options = &self.spec.options;
        self.signature.device
            && (!self.is_transfer() || options.queued || options.backend == Some(Backend::Nccl))
    }

    /// What it has to tell on success, unless it is a receive from any rank.
    #[inline]
    pub fn status(&self) -> Status {
        let mut status = Status::default();
        status.source = self.spec.rank.filter(|_| self.spec.kind == CallKind::Recv);
        status
    }

    /// Whether its stream is capturing a CUDA graph.
    #[inline]
    pub fn is_captured(&self) -> bool {
        self.on.is_some_and(|on| on.is_captured())
    }

    /// Sets the signature's count, and returns the elements of the larger buffer.
    #[inline]
    fn check_even(&mut self, absent: [bool; 2], ranks: usize) -> Result<usize> {
        let (kind, counts) = (self.spec.kind, [self.input.count, self.output.count]);
        let parts = holds(kind).map(|holds| if holds == Holds::AllParts { ranks } else { 1 });
        let each = match kind {
            CallKind::AllToAll if counts[0] % ranks != 0 => {
                return Err(Error::invalid(format!(
                    "{} elements do not divide among {ranks} ranks",
                    counts[0]
                )));
            }
            CallKind::AllToAll => counts[0] / ranks,
            CallKind::ReduceScatter | CallKind::Scatter => counts[1],
            _ => counts[0],
        };
        for side in 0..2 {
            let needed = each.saturating_mul(parts[side]);
            if !absent[side] && counts[side] != needed {
                let (name, other) = (NAMES[side], NAMES[1 - side]);
                return Err(Error::invalid(format!(
                    "the {name} has {} elements, but {kind} over {ranks} ranks needs {needed} with an {other} of {}",
                    counts[side],
                    counts[1 - side]
                )));
            }
        }
        self.signature.count = each as u64;
        Ok(each.saturating_mul(parts[0].max(parts[1])))
    }

    /// As `check_even`, for a call with parts.
    fn check_uneven(&mut self, absent: [bool; 2], rank: usize, ranks: usize) -> Result<usize> {
        let mut own = [self.input.count, self.output.count];
        if absent.contains(&true) {
            return Ok(0);
        }
        for (side, parts) in self.parts.into_iter().enumerate() {
            let Some(parts) = parts else { continue };
            parts.check(NAMES[side], ranks, own[side])?;
            if side == 1 {
                parts.check_apart()?;
            }
            own[side] = parts.0[rank].len;
        }
        if own[0] != own[1] {
            let [input, output] = own;
            return Err(Error::invalid(format!(
                "this rank's part has {input} elements as input, but {output} as output"
            )));
        }
        match self.parts {
            [Some(parts), None] | [None, Some(parts)] if !self.signature.is_pairwise() => {
                self.signature.count = parts.hash();
                Ok(parts.0.iter().fold(0, |sum, span| span.len.saturating_add(sum)))
            }
            _ => Ok(0),
        }
    }

    /// The distance from the input to the output at which the blocks that both hold are the same memory.
    fn in_place(&self, rank: usize) -> Option<usize> {
        if holds(self.spec.kind)[0] == Holds::Whole {
            return Some(0);
        }
        // Parts of an input may overlap, so `parts_are_apart` has to show that no other meets the one that is written.
        if self.signature.uneven && self.spec.kind == CallKind::ReduceScatter {
            return None;
        }
        let layouts = self.layouts(0);
        let [input, output] =
            layouts.map(|layout| layout.span(rank as u32).offset.wrapping_mul(self.input.dtype.size()));
        (self.spec.kind != CallKind::AllToAll || layouts[0] == layouts[1])
            .then_some(input.wrapping_sub(output))
    }

    /// Whether no part of an uneven call's input meets one of its output, save this rank's own in place.
    fn parts_are_apart(&self, rank: usize) -> bool {
        // The addresses have not been checked yet, so the sums must not overflow.
        let size = self.input.dtype.size() as u128;
        let buffers = [self.input, self.output];
        let bytes = |side: usize, span: &Span| {
            let start = buffers[side].data.addr() as u128 + span.offset as u128 * size;
            start..start + span.len as u128 * size
        };
        let whole = buffers.map(|buffer| Span { offset: 0, len: buffer.count });
        let own = [0, 1].map(|side| self.parts[side].map_or(&whole[side], |parts| &parts.0[rank]));
        let sorted =
            self.parts[1].map_or_else(|| Parts::at([(0, self.output.count)]).sorted(), Parts::sorted);
        let (inputs, outputs) = (self.parts[0].map_or(&whole[..1], |parts| &parts.0), &sorted.0);
        inputs.iter().filter(|span| span.len > 0).all(|span| {
            let input = bytes(0, span);
            let next = outputs.get(outputs.partition_point(|output| bytes(1, output).end <= input.start));
            next.is_none_or(|output| bytes(1, output).start >= input.end)
                || std::ptr::eq(span, own[0]) && input == bytes(1, own[1])
        })
    }

    /// How the input and output are cut, for a schedule of `blocks` blocks.
    #[inline]
    pub fn layouts(&self, blocks: u32) -> [Layout<'a>; 2] {
        let (holds, each) = (holds(self.spec.kind), self.signature.count as usize);
        if holds[0] == Holds::Whole {
            return [Layout::split(each, blocks); 2];
        }
        let counts = [self.input.count, self.output.count];
        [0, 1].map(|side| match (holds[side], self.parts[side], self.parts[1 - side]) {
            (_, Some(parts), _) => Layout::Listed(&parts.0),
            (_, None, Some(parts)) => Layout::OwnOfListed(&parts.0),
            (Holds::AllParts, ..) if !self.signature.uneven => Layout::Cut { count: usize::MAX, each },
            _ => Layout::Own(counts[side]),
        })
    }
}
