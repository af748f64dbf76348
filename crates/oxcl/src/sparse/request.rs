//! Checks a sparse call's arguments, and takes a checked call through its steps.

use std::ptr::NonNull;

use super::blocks::{self, Blocks, Run};
use super::device::Gpu;
use super::{Rows, agree, host, with_room};
use crate::call::{Options, Request};
use crate::dispatch::Dispatcher;
use crate::turn::Turn;
use crate::{Call, CallKind, Cause, DataType, Error, Memory, OpKind, RawBuffer, ReduceOp, Result, Signature};

/// Where the sum goes.
#[derive(Clone, Copy)]
pub(super) enum Output {
    Dense(RawBuffer),
    Rows(NonNull<Rows>),
}

// SAFETY: the pointer stands for an exclusive borrow of `Rows`, which is `Send`.
unsafe impl Send for Output {}

/// The values, their offsets or indices, and the output.
pub(super) type Arguments = (RawBuffer, RawBuffer, Output);

/// A sparse call that this rank can make.
pub(super) struct SparseRequest {
    values: RawBuffer,
    /// Each block's offset or index.
    starts: Vec<usize>,
    length: usize,
    output: Output,
    options: Options,
    gpu: Option<Gpu>,
}

/// What this rank gives to a sum that the ranks have agreed on.
pub(super) struct Sum {
    pub values: RawBuffer,
    pub blocks: Blocks,
    /// What is summed. It covers every rank's blocks.
    pub union: Vec<Run>,
    options: Options,
}

impl Sum {
    pub fn all_reduce(&self, turn: &mut Turn<'_>, packed: RawBuffer) -> Result<(), Cause> {
        agree::step(turn, Call::all_reduce(packed, ReduceOp::Sum), self.options)
    }
}

fn check_types(values: RawBuffer, places: RawBuffer, length: usize) -> Result<()> {
    if matches!(values.dtype, DataType::F8E4M3 | DataType::F8E5M2) {
        return Err(Error::invalid(format!("a sparse all-reduce does not take {}", values.dtype)));
    }
    if places.dtype != DataType::I64 {
        return Err(Error::invalid(format!("offsets and indices must be i64, not {}", places.dtype)));
    }
    if places.count.checked_mul(length) != Some(values.count) {
        let (blocks, count) = (places.count, values.count);
        return Err(Error::invalid(format!(
            "there are {count} values, which is not {blocks} blocks of {length}"
        )));
    }
    if places.memory != Memory::Host && places.memory != values.memory {
        return Err(Error::invalid(
            "offsets and indices must be in host memory, or on the values' CUDA stream",
        ));
    }
    Ok(())
}

fn check_output(values: RawBuffer, output: RawBuffer) -> Result<()> {
    if values.dtype != output.dtype {
        return Err(Error::invalid(format!(
            "the values are {}, but the output {}",
            values.dtype, output.dtype
        )));
    }
    if values.memory != output.memory {
        return Err(Error::invalid(
            "the values and output must both be in host memory, or on one CUDA stream",
        ));
    }
    if values.count > output.count {
        let (count, room) = (values.count, output.count);
        return Err(Error::invalid(format!(
            "the blocks have {count} elements, more than the output's {room}"
        )));
    }
    let end = |buffer: RawBuffer| buffer.data.addr() + buffer.count * buffer.dtype.size();
    if values.data.addr().max(output.data.addr()) < end(values).min(end(output)) {
        return Err(Error::invalid(
            "the values and output overlap, but a sparse all-reduce cannot be in place",
        ));
    }
    Ok(())
}

/// Where `block` starts, if `place` puts all of it within the output.
#[inline]
fn start(block: usize, place: i64, length: usize, output: Output) -> Result<usize> {
    match (usize::try_from(place), output) {
        (Ok(index), Output::Rows(_)) => Ok(index),
        (Ok(offset), Output::Dense(output)) if offset <= output.count - length => Ok(offset),
        (_, Output::Rows(_)) => Err(Error::invalid(format!("row {block} has a negative index, {place}"))),
        (_, Output::Dense(RawBuffer { count, .. })) => Err(Error::invalid(format!(
            "block {block} ({length} elements at offset {place}) is out of range: the output has {count} elements"
        ))),
    }
}

impl SparseRequest {
    /// Refuses a call that this rank cannot make. Nothing has changed by then.
    ///
    /// # Safety
    /// The buffers are as [`RawBuffer::new`] requires, and nothing else uses the rows, while the request exists.
    pub unsafe fn new(
        dispatcher: &Dispatcher,
        (values, places, output): Arguments,
        length: usize,
        options: Options,
    ) -> Result<Self> {
        let mut sum = Call::all_reduce(values, ReduceOp::Sum).spec;
        sum.options = options;
        dispatcher.check(&sum, [values; 2])?;
        check_types(values, places, length)?;
        let check = |buffer: RawBuffer| match buffer.memory {
            Memory::Host => Request::new(&sum, [buffer; 2], 0, 1).map(drop),
            Memory::Device { .. } => dispatcher.check(&sum, [buffer; 2]).map(drop),
        };
        check(places)?;
        let mut largest = values;
        if let Output::Dense(output) = output {
            check(output)?;
            check_output(values, output)?;
            largest = output;
        }
        let gpu = match values.memory {
            Memory::Host => None,
            Memory::Device { stream } => {
                // SAFETY: the caller vouches for the stream.
                Some(unsafe { Gpu::new(dispatcher, stream, [largest, values, places]) }?)
            }
        };
        let on_device = gpu.as_ref().filter(|_| places.memory != Memory::Host);
        // SAFETY: the caller vouches for `places`.
        let copy = on_device
            .map(|gpu| unsafe { gpu.read(&dispatcher.context, dispatcher.patience(&options), places) });
        let copy = copy.transpose()?;
        let first = copy.as_ref().map_or(places.data.cast_const().cast(), Vec::as_ptr);
        let mut starts = with_room(places.count)?;
        for block in 0..places.count {
            // SAFETY: `places` or its copy holds this many `i64`.
            let place = unsafe { first.add(block).read_unaligned() };
            starts.push(start(block, place, length, output)?);
        }
        Ok(Self { values, starts, length, output, options, gpu })
    }

    pub fn is_on_device(&self) -> bool {
        self.gpu.is_some()
    }

    /// Its signature, but for the number.
    pub fn call(&self) -> Signature {
        let count = if let Output::Dense(output) = self.output { output.count } else { self.length };
        let mut call = Signature::new(CallKind::SparseAllReduce, self.values.dtype, count as u64);
        (call.op, call.device, call.algorithm) =
            (Some(OpKind::Sum), self.is_on_device(), self.options.algorithm);
        call
    }

    /// Makes the call as the collective of `turn`.
    pub fn run(self, turn: &mut Turn<'_>) -> Result<()> {
        let call = self.call();
        turn.record(call, |turn| match self.output {
            Output::Dense(output) => self.sum_into(turn, call, output),
            // SAFETY: the caller of `new` vouches that nothing else uses the rows.
            Output::Rows(mut rows) => self.sum_rows(turn, call, unsafe { rows.as_mut() }),
        })
    }

    fn sum_into(self, turn: &mut Turn<'_>, call: Signature, output: RawBuffer) -> Result<(), Cause> {
        let blocks = Blocks::new(self.starts, self.length, 1);
        let union = agree::elements(turn, call, || blocks.runs())?;
        let sum = Sum { values: self.values, blocks, union, options: self.options };
        // SAFETY: `new` checked both buffers and every offset, and the union lies within the output.
        unsafe {
            if let Some(gpu) = self.gpu {
                return gpu.sum(turn, &sum, output, true);
            }
            // The start of the output serves as the packed buffer, so the values need no memory of their own.
            let packed = RawBuffer { count: blocks::covered(&sum.union), ..output };
            if packed.count == output.count {
                host::expand(&sum, output)
            } else {
                host::pack(&sum, packed)
            }
            sum.all_reduce(turn, packed).map(|()| host::spread(&sum.union, output))
        }
    }

    fn sum_rows(mut self, turn: &mut Turn<'_>, call: Signature, rows: &mut Rows) -> Result<(), Cause> {
        let blocks = Blocks::new(self.starts, 1, self.length);
        let union = agree::rows(turn, call, &blocks.runs())?;
        let sum = Sum { values: self.values, blocks, union, options: self.options };
        let room = rows.prepare(&sum, self.length, self.gpu.as_mut());
        let packed = room.map_err(|error| Cause::broken(turn.dispatcher.context.rank(), error))?;
        // SAFETY: `new` checked the values, and `packed` was just made for the union.
        unsafe {
            if let Some(gpu) = self.gpu {
                gpu.sum(turn, &sum, packed, false)?;
            } else {
                host::pack(&sum, packed);
                sum.all_reduce(turn, packed)?;
            }
        }
        rows.finish(&sum.union, packed);
        Ok(())
    }
}
