//! The loop for one size: a checked call, the timed batches, and another checked call.
//!
//! `bench/time_mpi.c` times MPI by the same loop, so a change to either belongs in both.

use std::time::Duration;

use oxcl::{Backend, Communicator, ReduceOp, Signature};

use super::Args;
use super::buffer::Place;
use super::report::Row;
use super::values::{Expected, Source};
use super::workload::Workload;
use crate::{Result, os};

/// Every rank gets the same row. `on_batch` is called between batches, outside the timed part.
pub fn measure(
    args: &Args,
    comm: &Communicator,
    place: &Place,
    size: usize,
    on_batch: &dyn Fn(),
) -> Result<Row> {
    let ranks = comm.world_size();
    let source = Source { dtype: args.dtype, op: args.reduction(), ranks };
    let period = source.period(comm.rank());
    let mut work = Workload::new(args, comm, place, size)?;

    let first = checked_call(&mut work, comm, source, 0)?;
    let time = median_seconds(args, comm, size, on_batch, |calls| {
        work.refill(&period)?;
        work.time(calls, 0)
    })?;
    let last = checked_call(&mut work, comm, source, ranks - 1)?;
    let buffer_bytes = work.input.bytes() + work.output.as_ref().map_or(0, |output| output.bytes());
    row(args, comm, [first, last], work.shape.count, buffer_bytes, time)
}

/// The median over the batches of the slowest rank's time for one call. `batch` times so many calls.
pub fn median_seconds(
    args: &Args,
    comm: &Communicator,
    size: usize,
    on_batch: &dyn Fn(),
    mut batch: impl FnMut(usize) -> Result<Duration>,
) -> Result<f64> {
    let calls = args.calls.unwrap_or(match size {
        ..=0x1_0000 => 200,
        0x1_0001..=0x10_0000 => 20,
        _ => 2,
    });
    let mut seconds = Vec::new();
    for _ in 0..args.batches {
        let mut each = [batch(calls)?.as_secs_f64() / calls as f64];
        comm.all_reduce(&mut each, ReduceOp::Max)?;
        seconds.extend(each);
        on_batch();
    }
    Ok(*seconds.select_nth_unstable_by(args.batches / 2, f64::total_cmp).1)
}

/// Joins what each rank found, for calls of `count` elements that took `time` seconds.
pub fn row(
    args: &Args,
    comm: &Communicator,
    [first, last]: [Checked; 2],
    count: usize,
    buffer_bytes: usize,
    time: f64,
) -> Result<Row> {
    let ranks = comm.world_size();
    let mut most = [first.bytes_sent, buffer_bytes as u64, os::peak_resident_bytes().unwrap_or(0)];
    comm.all_reduce(&mut most, ReduceOp::Max)?;
    let own_wrong = first.wrong.max(last.wrong);
    let mut wrong = [own_wrong];
    comm.all_reduce(&mut wrong, ReduceOp::Sum)?;

    let bytes = count * args.dtype.size();
    let algbw_gbs = if bytes == 0 { 0.0 } else { bytes as f64 / time / 1e9 };
    Ok(Row {
        op: args.call,
        ranks,
        hosts: comm.hosts(),
        bytes,
        count,
        dtype: args.dtype,
        reduction: args.reduction(),
        device: args.device,
        mode: args.mode,
        backend: last.call.backend,
        algorithm: last.call.algorithm,
        protocol: last.call.algorithm.map(|_| last.call.protocol),
        channels: Some(last.call.channels).filter(|&channels| channels > 0),
        time_us: time * 1e6,
        algbw_gbs,
        busbw_gbs: algbw_gbs * args.call.bus_factor(ranks),
        bytes_sent: (last.call.backend == Backend::Native).then_some(most[0]),
        // A library that gives wrong results cannot be trusted to add them up.
        wrong: wrong[0].max(own_wrong),
        buffer_bytes: most[1],
        peak_resident_bytes: (most[2] > 0).then_some(most[2]),
    })
}

pub struct Checked {
    /// How the library ran the call.
    pub call: Signature,
    pub bytes_sent: u64,
    pub wrong: u64,
}

fn checked_call(work: &mut Workload, comm: &Communicator, source: Source, root: usize) -> Result<Checked> {
    work.refill(&source.period(comm.rank()))?;
    if let Some(output) = &mut work.output {
        output.fill(&[u8::MAX; 4096])?;
    }
    let sent_before = comm.bytes_sent();
    work.time(1, root)?;
    let bytes_sent = comm.bytes_sent() - sent_before;
    let mut recent = comm.recent_calls().into_iter().map(|record| record.call);
    let call = recent.rfind(|call| call.kind == work.kind()).expect("every call is recorded");

    let partials = if call.backend == Backend::Native { source.dtype.accumulator() } else { source.dtype };
    let output = work.output.as_mut().unwrap_or(&mut work.input).read()?;
    let mut wrong = work.blocks.as_ref().map_or(0, |blocks| blocks.count_wrong(output, source.ranks));
    for piece in work.shape.pieces(root) {
        let expected = match (piece.from, source.op) {
            (Some(rank), _) => Expected::Exactly(source.dtype, source.period(rank)),
            (None, Some(op)) => source.reduced(op, partials),
            (None, None) => continue,
        };
        let size = source.dtype.size();
        wrong +=
            expected.count_wrong(&output[piece.output.start * size..piece.output.end * size], piece.start);
    }
    Ok(Checked { call, bytes_sent, wrong })
}
