//! Times one-sided calls.
//!
//! For `put`, the ranks take turns round the ring: each waits for a signal, looks at the data, and puts with a
//! signal to the next. `bench/time_window.c` times MPI by the same loop, so a change to either belongs in both.
//! For `get`, all ranks read from the next at once.

#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use oxcl::cuda::DeviceBuffer;
use oxcl::window::{Location, Options, Signal, Until, Window};
use oxcl::{Communicator, Signature};

use super::Args;
use super::buffer::{Buffer, Place};
use super::measure::{Checked, median_seconds, row};
use super::report::Row;
use super::shape::{Op, Shape};
use super::values::{Expected, Source};
use crate::Result;

/// Every rank gets the same row.
pub fn measure(
    args: &Args,
    comm: &Communicator,
    place: &Place,
    size: usize,
    on_batch: &dyn Fn(),
) -> Result<Row> {
    let count = (size / args.dtype.size()).max(size.min(1));
    let (buffer, options) = (Buffer::new(place, args.dtype, count)?, Options::default());
    let shape = Shape::new(args.call, comm.rank(), comm.world_size(), count, false);
    let (bytes, ring) = (buffer.bytes(), Ring { args, comm, place, shape, buffer });
    match (place, args.own_memory) {
        (Place::Host, true) => ring.measure(comm.create_window(vec![0u8; bytes], &options)?, on_batch),
        (Place::Host, false) => {
            ring.measure(comm.allocate_window(bytes, &options.location(Location::Cpu))?, on_batch)
        }
        (Place::Gpu(stream), true) => {
            ring.measure(comm.create_window(DeviceBuffer::<u8>::zeroed(stream, bytes)?, &options)?, on_batch)
        }
        (Place::Gpu(stream), false) => {
            let options = options.location(Location::Gpu).device(stream.device());
            ring.measure(comm.allocate_window(bytes, &options)?, on_batch)
        }
    }
}

struct Ring<'a> {
    args: &'a Args,
    comm: &'a Communicator,
    place: &'a Place,
    shape: Shape,
    /// What this rank puts, or gets into.
    buffer: Buffer,
}

impl Ring<'_> {
    fn measure<B: 'static>(mut self, window: Window<B>, on_batch: &dyn Fn()) -> Result<Row> {
        let (args, comm, bytes) = (self.args, self.comm, self.buffer.bytes());
        let first = self.checked_call(&window, 0)?;
        let time = median_seconds(args, comm, bytes, on_batch, |calls| self.time(&window, calls))?;
        let last = self.checked_call(&window, self.shape.ranks)?;
        window.free()?;
        row(args, comm, [first, last], self.shape.count, 2 * bytes, time)
    }

    /// Times `calls` calls by each rank. A put's time is that of one turn.
    fn time<B>(&mut self, window: &Window<B>, calls: usize) -> Result<Duration> {
        let (shape, mut glance) = (&self.shape, [0u8; 8]);
        let (next, previous) = (shape.next_rank(), Until::Peer(shape.previous_rank()));
        let glance = &mut glance[..self.buffer.bytes().min(8)];
        let mut wait = || match self.place {
            Place::Host => window.wait(previous).and_then(|()| window.read(glance, 0)),
            Place::Gpu(stream) => window.on(stream).wait(previous),
        };
        // SAFETY: each call has finished, or is queued on the buffer's stream, when it returns.
        let mut buffer = unsafe { self.buffer.lend() };
        self.comm.barrier()?;
        let start = Instant::now();
        for _ in 0..calls {
            match (shape.op, shape.rank) {
                (Op::Get, _) => window.get(&mut buffer, next, 0)?,
                (_, 0) => window.put_signal(&buffer, next, 0, Signal::Count).and_then(|()| wait())?,
                _ => wait().and_then(|()| window.put_signal(&buffer, next, 0, Signal::Count))?,
            }
        }
        self.place.settle()?;
        let elapsed = start.elapsed();
        // A call that failed on the GPU has not said so yet.
        self.comm.check()?;
        Ok(if shape.op == Op::Get { elapsed } else { elapsed / shape.ranks as u32 })
    }

    /// One call by each rank, on data that depends on `seed`, so that what earlier calls left counts as wrong.
    fn checked_call<B>(&mut self, window: &Window<B>, seed: usize) -> Result<Checked> {
        let (dtype, op) = (self.args.dtype, self.shape.op);
        let source = Source { dtype, op: None, ranks: self.shape.ranks };
        self.buffer.fill(&source.period(seed + self.shape.rank))?;
        if op == Op::Get {
            // SAFETY: as in `time`.
            window.write(&unsafe { self.buffer.lend() }, 0)?;
            self.place.settle()?;
        }
        let sent_before = self.comm.bytes_sent();
        self.time(window, 1)?;
        // A get's bytes are sent by its target, which does not know when that is over.
        self.comm.barrier()?;
        let bytes_sent = self.comm.bytes_sent() - sent_before;
        if op == Op::Put {
            // SAFETY: as in `time`.
            window.read(&mut unsafe { self.buffer.lend() }, 0)?;
        }
        let from = self.shape.pieces(0)[0].from.unwrap_or_default();
        let wrong = Expected::Exactly(dtype, source.period(seed + from)).count_wrong(self.buffer.read()?, 0);
        Ok(Checked { call: Signature::new(op.kind(), dtype, self.shape.count as u64), bytes_sent, wrong })
    }
}
