//! The collectives that combine values. Gloo picks the order, and our kernels do the arithmetic, which gives
//! it every type and op of ours.

use oxcl_core::reduce::{self, Input, Reducer};
use oxcl_gloo::Kind;
use oxcl_schedule::Span;

use super::session::{Caller, Scratch, TILE};
use crate::{CallKind, Cause, DataType, OpKind, ReduceOp};

/// The type that partial results travel in. They are rounded to it at every rank, which fp8 cannot bear, and
/// which would make an average overflow or a scaled input vanish.
fn travelling_type(dtype: DataType, op: OpKind) -> DataType {
    if dtype.size() == 1 || matches!(op, OpKind::Avg | OpKind::PreMulSum) {
        dtype.accumulator()
    } else {
        dtype
    }
}

/// # Safety
/// The buffers of the call are host memory, valid for their layouts, and the ranks agree on the call.
pub(super) unsafe fn run(caller: &Caller<'_>, scratch: &mut Scratch) -> Result<(), Cause> {
    let (work, call, op) = (caller.work, &caller.work.signature, caller.work.op.kind());
    let (size, travels) = (call.dtype.size(), travelling_type(call.dtype, op));
    if travels != call.dtype || op == OpKind::PreMulSum || call.kind == CallKind::ReduceScatter {
        // SAFETY: the caller's promise.
        return unsafe { through_scratch(caller, scratch, travels) };
    }
    let (count, combiner) = (caller.whole(work.input_layout), Reducer::new(call.dtype, op, 1));
    let (bytes, combiner) = (count * size, Some((&combiner, size)));
    let keeps = call.kind == CallKind::AllReduce || caller.rank == caller.root();
    // SAFETY: the caller's promise. A tile holds whole elements, and lies within the buffers.
    unsafe {
        if call.kind == CallKind::AllReduce {
            caller.call(Kind::AllReduce, (work.input, work.output), bytes, combiner)?;
        } else {
            // Gloo works in the output of every rank, though only the root has one.
            let spare = caller.reserve(scratch, if keeps { 0 } else { bytes.min(TILE) })?;
            for start in (0..bytes).step_by(TILE) {
                let output = if keeps { work.output.add(start) } else { spare };
                caller.call(
                    Kind::Reduce,
                    (work.input.add(start), output),
                    TILE.min(bytes - start),
                    combiner,
                )?;
            }
        }
        // With one rank, no kernel has seen the values yet, and given their NaNs our one pattern.
        if (op == OpKind::Avg || caller.ranks == 1) && keeps && count > 0 {
            let sum = Input { data: work.output, wide: false };
            Reducer::new(call.dtype, op, caller.ranks).run(&[sum], work.output, count, true);
        }
    }
    Ok(())
}

/// Packs the input into scratch space a tile at a time, reduces it there, and takes out what is this rank's.
///
/// A reduce-scatter is an all-reduce of the parts: Debian's Gloo has none whose waits can be ended.
unsafe fn through_scratch(
    caller: &Caller<'_>,
    scratch: &mut Scratch,
    travels: DataType,
) -> Result<(), Cause> {
    let (work, call, op) = (caller.work, &caller.work.signature, caller.work.op.kind());
    let (size, width, wide) = (call.dtype.size(), travels.size(), travels != call.dtype);
    let (parts, own, output): (Vec<_>, _, _) = match call.kind {
        CallKind::ReduceScatter => {
            let output = work.output.wrapping_add(work.output_layout.span(caller.rank as u32).offset * size);
            (
                (0..caller.ranks as u32).map(|part| work.input_layout.span(part)).collect(),
                Some(caller.rank),
                output,
            )
        }
        kind => {
            let keeps = kind == CallKind::AllReduce || caller.rank == caller.root();
            (vec![Span { offset: 0, len: caller.whole(work.input_layout) }], keeps.then_some(0), work.output)
        }
    };
    let kind = if call.kind == CallKind::Reduce { Kind::Reduce } else { Kind::AllReduce };
    let (combiner, converter) = (Reducer::new(travels, op, 1), Reducer::new(call.dtype, op, caller.ranks));
    let (total, tile) = (parts.iter().map(|part| part.len).sum::<usize>(), TILE / width);
    let packed = caller.reserve(scratch, total.min(tile) * width)?;
    for start in (0..total).step_by(tile) {
        let (end, mut part_start, mut kept) = (total.min(start + tile), 0, None);
        for (index, part) in parts.iter().enumerate() {
            let (from, to) = (start.max(part_start), end.min(part_start + part.len));
            let within = from - part_start;
            part_start += part.len;
            let Some(count) = to.checked_sub(from).filter(|&count| count > 0) else { continue };
            // SAFETY: the range lies within the part, and its place within the tile.
            unsafe {
                let (data, place) =
                    (work.input.add((part.offset + within) * size), packed.add((from - start) * width));
                match work.op {
                    ReduceOp::PreMulSum(factor) => reduce::scale(call.dtype, factor, data, place, count),
                    _ if wide => converter.run(&[Input { data, wide: false }], place, count, false),
                    _ => place.copy_from_nonoverlapping(data, count * size),
                }
                kept = kept.or((own == Some(index)).then(|| (place, output.add(within * size), count)));
            }
        }
        // SAFETY: every rank has as many elements in this tile. The output replaces only input that has been packed.
        unsafe {
            caller.call(kind, (packed, packed), (end - start) * width, Some((&combiner, width)))?;
            kept.into_iter()
                .for_each(|(data, out, count)| converter.run(&[Input { data, wide }], out, count, true));
        }
    }
    Ok(())
}
