//! One collective with seeded data, checked bit for bit against the reference.

#![allow(unsafe_code)]

use fastrand::Rng;
use oxcl::CallKind::{AllGather, AllReduce, AllToAll, Broadcast, Gather, Reduce, ReduceScatter, Scatter};
use oxcl::{
    Algorithm, Call, CallKind, Communicator, DataType, OpKind, Parts, Protocol, RawBuffer, ReduceOp, Scalar,
};

use crate::{Space, reference};

/// Long blocks repeat after this many elements, a prime, so that the slow reference need not cover them all.
const PERIOD: usize = 1009;
const GUARD: usize = 16;
const UNTOUCHED: u8 = 0xa5;

/// How a call is handed to the communicator.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Style {
    Blocking,
    Started,
    Persistent,
    Grouped,
}

/// A collective to make and check. Every rank must be given the same.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Case {
    pub kind: CallKind,
    pub dtype: DataType,
    pub op: OpKind,
    /// Elements: of the buffer, or of each part, or the most that an uneven part has.
    pub count: usize,
    pub root: usize,
    pub uneven: bool,
    pub in_place: bool,
    /// Elements by which the buffers miss their alignment.
    pub shift: usize,
    pub algorithm: Option<Algorithm>,
    pub protocol: Option<Protocol>,
    pub channels: Option<usize>,
    pub style: Style,
    /// Whether floats are so simple that any order of addition gives the same bits.
    pub exact: bool,
    pub seed: u64,
}

/// One buffer: where each of its blocks starts and how long it is, and its whole length.
struct Shape {
    spans: Vec<(usize, usize)>,
    len: usize,
}

impl Case {
    /// A blocking call with every choice left to the library.
    pub fn new(kind: CallKind, dtype: DataType, op: OpKind, count: usize) -> Self {
        Self {
            kind,
            dtype,
            op,
            count,
            root: 0,
            uneven: false,
            in_place: kind == Broadcast,
            shift: 0,
            algorithm: None,
            protocol: None,
            channels: None,
            style: Style::Blocking,
            exact: false,
            seed: count as u64,
        }
    }

    fn random(&self, purpose: usize, from: usize, to: usize) -> Rng {
        Rng::with_seed(self.seed ^ (((purpose << 20 | from) << 20 | to) as u64 * 0x10_0001))
    }

    fn element(&self, random: &mut Rng) -> u64 {
        let value = match random.u8(..40) {
            _ if !self.dtype.is_float() => return random.u64(..) | u64::from(self.op == OpKind::Product),
            _ if self.exact => [-2.0, -1.0, 0.5, 1.0][random.usize(..4)],
            _ if !self.kind.reduces() => return random.u64(..),
            0 => return random.u64(..),
            1 => return random.u64(..4),
            2 => [0.0, -0.0, 0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN][random.usize(..7)],
            _ => (random.f64() - 0.5) * 2f64.powi(random.i32(-4..7)),
        };
        reference::encode(self.dtype, value)
    }

    /// One period of block `block` of the input of `rank`.
    fn pattern(&self, rank: usize, block: usize, len: usize) -> Vec<u8> {
        let mut random = self.random(1, rank, block);
        let elements = (0..len.min(PERIOD)).map(|_| self.element(&mut random));
        elements.flat_map(|bits| bits.to_le_bytes().into_iter().take(self.dtype.size())).collect()
    }

    /// How many elements `from` has for `to`.
    fn len(&self, from: usize, to: usize) -> usize {
        let mut random = match self.kind {
            _ if !self.uneven => return self.count,
            AllGather | Gather => self.random(2, from, 0),
            ReduceScatter | Scatter => self.random(2, 0, to),
            _ if self.in_place => self.random(2, from.min(to), from.max(to)),
            _ => self.random(2, from, to),
        };
        if random.u8(..4) == 0 { 0 } else { random.usize(..=self.count) }
    }

    /// Uneven parts lie in reverse order, with gaps.
    fn shape(&self, lens: impl Iterator<Item = usize>, has_parts: bool) -> Shape {
        let mut spans: Vec<_> = lens.map(|len| (0, len)).collect();
        let (scattered, mut len) = (self.uneven && has_parts, 0);
        for at in 0..spans.len() {
            let at = if scattered { spans.len() - 1 - at } else { at };
            spans[at].0 = len;
            len += spans[at].1 + usize::from(scattered);
        }
        Shape { spans, len }
    }

    fn factor(&self, rank: usize) -> f64 {
        if self.dtype.is_float() { [0.5, -3.0, 1.25][rank % 3] } else { rank as f64 + 2.0 }
    }

    fn reduce_op(&self, rank: usize) -> ReduceOp {
        let factor = self.factor(rank);
        self.op.with_factor(match self.dtype {
            DataType::I8 => Scalar::from(factor as i8),
            DataType::U8 => (factor as u8).into(),
            DataType::I32 => (factor as i32).into(),
            DataType::U32 => (factor as u32).into(),
            DataType::I64 => (factor as i64).into(),
            DataType::U64 => (factor as u64).into(),
            DataType::F64 => factor.into(),
            DataType::BF16 => oxcl::bf16::from_f64(factor).into(),
            _ => (factor as f32).into(),
        })
    }

    /// One period of block `block` of the output of `rank`.
    fn expected(&self, rank: usize, block: usize, len: usize, placement: &[usize]) -> Vec<u8> {
        let part = if matches!(self.kind, ReduceScatter | Scatter | AllToAll) { rank } else { 0 };
        if !self.kind.reduces() {
            return self.pattern(
                if matches!(self.kind, Broadcast | Scatter) { self.root } else { block },
                part,
                len,
            );
        }
        let inputs: Vec<_> = (0..placement.len()).map(|from| self.pattern(from, part, len)).collect();
        let factors: Vec<_> = (0..placement.len()).map(|from| self.factor(from)).collect();
        reference::reduce(self.dtype, self.op, &inputs, &factors, placement)
    }

    /// Writes the blocks of a buffer that starts at element `start` of `image`.
    fn paint(
        &self,
        image: &mut [u8],
        start: usize,
        shape: &Shape,
        pattern: impl Fn(usize, usize) -> Vec<u8>,
    ) {
        let size = self.dtype.size();
        for (block, &(offset, len)) in shape.spans.iter().enumerate() {
            let pattern = pattern(block, len);
            for chunk in image[(start + offset) * size..][..len * size].chunks_mut(PERIOD * size) {
                chunk.copy_from_slice(&pattern[..chunk.len()]);
            }
        }
    }

    /// Makes the call, and panics unless the output is right and every other byte around it is unchanged.
    pub fn check(&self, comm: &Communicator, space: &dyn Space, placement: &[usize]) {
        self.try_check(comm, space, placement).unwrap_or_else(|error| panic!("{error}\nin {self:?}"));
    }

    /// The same for a call that may fail.
    pub fn try_check(&self, comm: &Communicator, space: &dyn Space, placement: &[usize]) -> oxcl::Result<()> {
        let (rank, ranks) = (comm.rank(), comm.world_size());
        let parted = [
            matches!(self.kind, ReduceScatter | Scatter | AllToAll),
            matches!(self.kind, AllGather | Gather | AllToAll),
        ];
        let others = |side: usize| if parted[side] { 0..ranks } else { rank..rank + 1 };
        let input = self.shape(others(0).map(|to| self.len(rank, to)), parted[0]);
        let output = self.shape(others(1).map(|from| self.len(from, rank)), parted[1]);
        let first = GUARD + self.shift;
        let starts = match (self.in_place, parted) {
            (false, _) => [first, (first + input.len + GUARD).next_multiple_of(16) + self.shift / 2],
            (true, [false, true]) => [first + output.spans[rank].0, first],
            (true, [true, false]) => [first, first + input.spans[rank].0],
            (true, _) => [first; 2],
        };
        let end = (starts[0] + input.len).max(starts[1] + output.len) + GUARD;
        let mut image = vec![UNTOUCHED; end * self.dtype.size()];
        self.paint(&mut image, starts[0], &input, |block, len| self.pattern(rank, block, len));
        let placed = space.place(&image);
        // SAFETY: both lie within the image, which is read and dropped only after the call.
        let buffers = unsafe {
            [
                placed.buffer(starts[0], input.len, self.dtype),
                placed.buffer(starts[1], output.len, self.dtype),
            ]
        };
        let parts = [&input, &output].map(|shape| Parts::at(shape.spans.iter().copied()));
        self.make(comm, buffers, parts)?;
        if rank == self.root || !matches!(self.kind, Reduce | Gather) {
            self.paint(&mut image, starts[1], &output, |block, len| {
                self.expected(rank, block, len, placement)
            });
        }
        let got = placed.read();
        if got != image {
            let size = self.dtype.size();
            let at = got.iter().zip(&image).position(|(got, wanted)| got != wanted).unwrap() / size;
            let [got, wanted] = [&got, &image].map(|bytes| &bytes[at * size..][..size]);
            let at = at as isize - starts[1] as isize;
            panic!("rank {rank} has {got:02x?} for {wanted:02x?} at element {at} of its output\nin {self:?}");
        }
        Ok(())
    }

    fn make(
        &self,
        comm: &Communicator,
        [input, output]: [RawBuffer; 2],
        [sent, received]: [Parts; 2],
    ) -> oxcl::Result<()> {
        let (op, root) = (self.reduce_op(comm.rank()), self.root);
        let call = match (self.kind, self.uneven) {
            (Broadcast, _) => return self.submit(comm, Call::broadcast(output, root)),
            (AllReduce, _) if self.in_place => return self.submit(comm, Call::all_reduce(output, op)),
            (AllReduce, _) => Call::all_reduce_into(input, output, op),
            (Reduce, _) if self.in_place => return self.submit(comm, Call::reduce(output, op, root)),
            (Reduce, _) => Call::reduce_into(input, output, op, root),
            (AllGather, false) => Call::all_gather(input, output),
            (AllGather, true) => Call::all_gather_v(input, output, received),
            (ReduceScatter, false) => Call::reduce_scatter(input, output, op),
            (ReduceScatter, true) => Call::reduce_scatter_v(input, sent, output, op),
            (AllToAll, false) => Call::all_to_all(input, output),
            (AllToAll, true) => Call::all_to_all_v(input, sent, output, received),
            (Gather, false) => Call::gather(input, output, root),
            (Gather, true) => Call::gather_v(input, output, received, root),
            (Scatter, false) => Call::scatter(input, output, root),
            (Scatter, true) => Call::scatter_v(input, sent, output, root),
            _ => return self.submit(comm, Call::barrier()),
        };
        self.submit(comm, call)
    }

    fn submit<B: Send + 'static>(&self, comm: &Communicator, call: Call<B>) -> oxcl::Result<()> {
        let call = self.algorithm.into_iter().fold(call, Call::algorithm);
        let call = self.protocol.into_iter().fold(call, Call::protocol);
        let call = self.channels.into_iter().fold(call, Call::channels);
        match self.style {
            Style::Blocking => comm.run(call).map(drop),
            Style::Started => comm.start(call).wait().1.map(drop),
            Style::Persistent => {
                let mut planned = comm.plan(call)?;
                // In place, a second run would start from the first one's result.
                if !self.in_place {
                    planned.run()?;
                }
                planned.start().and_then(|()| planned.wait()).map(drop)
            }
            Style::Grouped => {
                let mut group = comm.group();
                group.add(call);
                group.run().map(drop)
            }
        }
    }
}
