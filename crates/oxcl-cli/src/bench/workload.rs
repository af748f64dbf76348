//! Makes the timed calls: blocking, started or persistent.

#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use oxcl::{Call, CallKind, Communicator, Group, Pending, Persistent, RawBuffer, ReduceOp, Result};

use super::buffer::{Buffer, Place};
use super::shape::{Op, Shape};
use super::sparse::Blocks;
use super::{Args, Mode};

/// One call at one size, with its buffers.
pub struct Workload<'a> {
    pub args: &'a Args,
    comm: &'a Communicator,
    place: &'a Place,
    pub shape: Shape,
    pub input: Buffer,
    /// `None` for a call that works in place.
    pub output: Option<Buffer>,
    /// For a sparse call, where the input's blocks go.
    pub blocks: Option<Blocks>,
}

impl<'a> Workload<'a> {
    pub fn new(
        args: &'a Args,
        comm: &'a Communicator,
        place: &'a Place,
        bytes: usize,
    ) -> crate::Result<Self> {
        let count = (bytes / args.dtype.size()).max(bytes.min(1));
        let shape = Shape::new(args.call, comm.rank(), comm.world_size(), count, args.uneven);
        let [input, output] = shape.lengths();
        let in_place = matches!(args.call, Op::AllReduce | Op::Broadcast | Op::Barrier) && !args.out_of_place;
        let output = (!in_place).then(|| Buffer::new(place, args.dtype, output)).transpose()?;
        let (blocks, input) = match args.call {
            Op::SparseAllReduce => {
                Blocks::new(args, comm.rank(), place, count).map(|(blocks, input)| (Some(blocks), input))?
            }
            _ => (None, Buffer::new(place, args.dtype, input)?),
        };
        Ok(Self { args, comm, place, shape, input, output, blocks })
    }

    /// Repeats `period` through the input, unless that holds blocks, which no call changes.
    pub fn refill(&mut self, period: &[u8]) -> crate::Result {
        if self.blocks.is_some() { Ok(()) } else { self.input.fill(period) }
    }

    /// The kind of call that is timed.
    pub fn kind(&self) -> CallKind {
        if self.args.expand { CallKind::AllReduce } else { self.shape.op.kind() }
    }

    /// Times `calls` calls, from a barrier until this rank has finished them. The root takes turns from `first_root`.
    pub fn time(&mut self, calls: usize, first_root: usize) -> crate::Result<Duration> {
        if let (Some(blocks), Some(output)) = (&mut self.blocks, &mut self.output) {
            self.comm.barrier()?;
            let start = Instant::now();
            (0..calls).try_for_each(|_| blocks.sum(self.args, self.comm, &mut self.input, output))?;
            return Ok(start.elapsed());
        }
        // SAFETY: every call below is waited for, after a failure too, before `self` is released.
        let (input, output) =
            unsafe { (self.input.lend(), self.output.as_mut().map(|output| output.lend())) };
        let (comm, shape) = (self.comm, &self.shape);
        let exchanged = shape.exchanged_by(shape.rank).collect();
        let args = self.args;
        let is_routed = args.backend.is_some()
            || args.algorithm.is_some()
            || args.protocol.is_some()
            || args.channels.is_some();
        let maker = Maker {
            args,
            shape,
            exchanged,
            op: args.reduce_op(),
            is_routed,
            input,
            output: output.unwrap_or(input),
        };
        let turns = if shape.op.kind().has_root() { shape.ranks.min(calls) } else { 1 };
        let roots = (0..turns).map(|turn| (first_root + turn) % shape.ranks);

        let mut plans = Vec::new();
        for root in roots.clone().filter(|_| self.args.mode == Mode::Persistent) {
            let mut planned = Planned(comm, Vec::new());
            maker.submit(root, &mut planned)?;
            plans.push(planned);
        }
        comm.barrier()?;
        let start = Instant::now();
        for (turn, root) in roots.enumerate().cycle().take(calls) {
            match self.args.mode {
                Mode::Blocking if shape.op == Op::SendRecv => {
                    let mut group = comm.group();
                    maker.submit(root, &mut group)?;
                    group.run()?;
                }
                Mode::Blocking => maker.submit(root, &mut Blocking(comm))?,
                Mode::Async => {
                    let mut started = Started(comm, Vec::new());
                    maker.submit(root, &mut started)?;
                    all_of(started.1.into_iter().map(Waited::finish))?;
                }
                Mode::Persistent => {
                    let calls = &mut plans[turn].1;
                    let started = all_of(calls.iter_mut().map(|call| call.begin()));
                    started.and(all_of(calls.iter_mut().map(|call| call.finish())))?;
                }
            }
        }
        self.place.settle()?;
        let elapsed = start.elapsed();
        // A call that failed on the GPU has not said so yet.
        comm.check()?;
        Ok(elapsed)
    }
}

/// The first error, but only after every item has been run.
fn all_of(outcomes: impl Iterator<Item = Result<()>>) -> Result<()> {
    let mut first = Ok(());
    for outcome in outcomes {
        first = first.and(outcome);
    }
    first
}

/// Builds the calls of one step.
struct Maker<'a> {
    args: &'a Args,
    shape: &'a Shape,
    exchanged: Vec<usize>,
    op: ReduceOp,
    /// Whether any flag says how the call is to be run.
    is_routed: bool,
    input: RawBuffer,
    output: RawBuffer,
}

impl Maker<'_> {
    #[inline]
    fn submit(&self, root: usize, to: &mut impl Sink) -> Result<()> {
        let Self { args, shape, input, output, op, .. } = *self;
        let parts = &shape.parts;
        // Each arm hands over its own call, as a program would. Merging them first costs copies.
        macro_rules! make {
            ($call:expr) => {
                if self.is_routed { self.hand_routed($call, to) } else { to.take($call) }
            };
        }
        match (shape.op, args.uneven) {
            (Op::Barrier, _) => make!(Call::barrier()),
            (Op::Broadcast, _) => make!(Call::broadcast(input, root)),
            (Op::SendRecv, _) if args.is_queued() => {
                make!(Call::recv(output, shape.previous_rank(), 0).queued())?;
                make!(Call::send(input, shape.next_rank(), 0).queued())
            }
            (Op::SendRecv, _) => {
                make!(Call::recv(output, shape.previous_rank(), 0))?;
                make!(Call::send(input, shape.next_rank(), 0))
            }
            (Op::SparseAllReduce, _) => unreachable!("its blocks make that call"),
            (Op::Put | Op::Get, _) => unreachable!("a window makes those calls"),
            (Op::AllReduce, _) => make!(Call::all_reduce_into(input, output, op)),
            (Op::Reduce, _) => make!(Call::reduce_into(input, output, op, root)),
            (Op::AllGather, false) => make!(Call::all_gather(input, output)),
            (Op::AllGather, true) => make!(Call::all_gather_v(input, output, parts)),
            (Op::ReduceScatter, false) => make!(Call::reduce_scatter(input, output, op)),
            (Op::ReduceScatter, true) => make!(Call::reduce_scatter_v(input, parts, output, op)),
            (Op::AllToAll, false) => make!(Call::all_to_all(input, output)),
            (Op::AllToAll, true) => {
                make!(Call::all_to_all_v(input, &self.exchanged, output, &self.exchanged))
            }
            (Op::Gather, false) => make!(Call::gather(input, output, root)),
            (Op::Gather, true) => make!(Call::gather_v(input, output, parts, root)),
            (Op::Scatter, false) => make!(Call::scatter(input, output, root)),
            (Op::Scatter, true) => make!(Call::scatter_v(input, parts, output, root)),
        }
    }

    /// The flags apply to each timed call, so that the benchmark's own barriers and sums are left alone.
    #[inline(never)]
    fn hand_routed<B: Send + 'static>(&self, call: Call<B>, to: &mut impl Sink) -> Result<()> {
        let call = self.args.backend.into_iter().fold(call, Call::backend);
        let call = self.args.algorithm.into_iter().fold(call, Call::algorithm);
        let call = self.args.protocol.into_iter().fold(call, Call::protocol);
        to.take(self.args.channels.into_iter().fold(call, Call::channels))
    }
}

/// What is done with a call, whatever buffers it has.
trait Sink {
    fn take<B: Send + 'static>(&mut self, call: Call<B>) -> Result<()>;
}

struct Blocking<'a>(&'a Communicator);
struct Started<'a>(&'a Communicator, Vec<Box<dyn Waited>>);
struct Planned<'a>(&'a Communicator, Vec<Box<dyn Repeated + 'a>>);

impl Sink for Blocking<'_> {
    #[inline(always)]
    fn take<B: Send + 'static>(&mut self, call: Call<B>) -> Result<()> {
        self.0.run(call).map(drop)
    }
}

impl Sink for Group<'_> {
    fn take<B: Send + 'static>(&mut self, call: Call<B>) -> Result<()> {
        self.add(call);
        Ok(())
    }
}

impl Sink for Started<'_> {
    fn take<B: Send + 'static>(&mut self, call: Call<B>) -> Result<()> {
        self.1.push(Box::new(self.0.start(call)));
        Ok(())
    }
}

impl Sink for Planned<'_> {
    fn take<B: Send + 'static>(&mut self, call: Call<B>) -> Result<()> {
        self.1.push(Box::new(self.0.plan(call)?));
        Ok(())
    }
}

trait Waited {
    fn finish(self: Box<Self>) -> Result<()>;
}

impl<B: Send + 'static> Waited for Pending<B> {
    fn finish(self: Box<Self>) -> Result<()> {
        self.wait().1.map(drop)
    }
}

trait Repeated {
    fn begin(&mut self) -> Result<()>;
    fn finish(&mut self) -> Result<()>;
}

impl<B: Send + 'static> Repeated for Persistent<'_, B> {
    fn begin(&mut self) -> Result<()> {
        self.start()
    }

    fn finish(&mut self) -> Result<()> {
        self.wait().map(drop)
    }
}
