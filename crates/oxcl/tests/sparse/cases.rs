//! Seeded sparse calls in any kind of memory, checked bit for bit against the reference.

#![allow(unsafe_code)]

use std::collections::BTreeSet;

use fastrand::Rng;
use oxcl::{Algorithm, Communicator, DataType, OpKind, RawBuffer, ReduceOp, Rows, SparseCall};
use oxcl_testkit::{Host, Job, Placed, Space, reference};

pub const TYPES: [DataType; 10] = {
    use DataType::{BF16, F16, F32, F64, I8, I32, I64, U8, U32, U64};
    [I8, U8, I32, U32, I64, U64, F16, BF16, F32, F64]
};

/// Elements on either side of a buffer, which no call may change.
const GUARD: usize = 5;
const STALE: u8 = 0xa5;

/// Elements between guards, which also keep them from being aligned to more than their own size.
struct Guarded {
    placed: Box<dyn Placed>,
    dtype: DataType,
    count: usize,
}

impl Guarded {
    fn new(space: &dyn Space, dtype: DataType, bytes: &[u8]) -> Self {
        let guard = vec![STALE; GUARD * dtype.size()];
        Self {
            placed: space.place(&[&guard, bytes, &guard].concat()),
            dtype,
            count: bytes.len() / dtype.size(),
        }
    }

    fn stale(space: &dyn Space, dtype: DataType, count: usize) -> Self {
        Self::new(space, dtype, &vec![STALE; count * dtype.size()])
    }

    fn places(space: &dyn Space, places: &[i64]) -> Self {
        Self::new(space, DataType::I64, bytemuck::cast_slice(places))
    }

    fn raw(&self) -> RawBuffer {
        // SAFETY: the range lies between the guards, and the tests read and drop it only after their calls.
        unsafe { self.placed.buffer(GUARD, self.count, self.dtype) }
    }

    fn read(&self) -> Vec<u8> {
        let (all, guard) = (self.placed.read(), GUARD * self.dtype.size());
        let (before, after) = (&all[..guard], &all[all.len() - guard..]);
        assert!(before.iter().chain(after).all(|&byte| byte == STALE), "a write outside the buffer");
        all[guard..all.len() - guard].to_vec()
    }
}

/// What all ranks share of one call. Each can work out the others' blocks from it.
#[derive(Debug, Clone, Copy)]
struct Case {
    dtype: DataType,
    /// Elements of the dense output.
    count: usize,
    length: usize,
    /// The most blocks that a rank has.
    most: usize,
    /// Blocks start at multiples of this.
    stride: usize,
    /// Blocks lie within this many elements at the end of the output. The fewer, the more they overlap.
    window: usize,
    algorithm: Option<Algorithm>,
    started: bool,
    places_on_host: bool,
    seed: u64,
}

/// One rank's blocks.
struct Held {
    offsets: Vec<usize>,
    values: Vec<u64>,
}

impl Case {
    fn random(dtype: DataType, random: &mut Rng) -> Self {
        let length = random.choice([0, 1, 1, 3, 16, 37, 128, 1500]).unwrap();
        let count = length + if random.u8(..4) == 0 { random.usize(..40) } else { random.usize(..24_000) };
        let room = count / length.max(1);
        let orderly = [Algorithm::OneShot, Algorithm::TwoShot, Algorithm::Tree, Algorithm::TwoLevel];
        Self {
            dtype,
            count,
            length,
            most: random.choice([0, 3, room / 100, room / 20, room / 5, room]).unwrap().min(room),
            stride: if random.bool() { 1 } else { length.max(1) },
            window: random.choice([count, count, count / 3, 3 * length]).unwrap().clamp(length, count),
            algorithm: random.choice(orderly).filter(|_| random.u8(..4) == 0),
            started: random.bool(),
            places_on_host: random.u8(..4) == 0,
            seed: random.u64(..),
        }
    }

    fn held(&self, rank: usize) -> Held {
        // In some cases the ranks hold the same places.
        let mut random =
            Rng::with_seed(self.seed ^ if self.seed.is_multiple_of(5) { 0 } else { rank as u64 });
        let blocks = random.choice([0, self.most / 2, self.most, self.most]).unwrap();
        let mut offset = || random.usize(self.count - self.window..=self.count - self.length);
        let mut offsets: Vec<_> = (0..blocks).map(|_| offset() / self.stride * self.stride).collect();
        // In half of the cases, no place is given twice.
        let mut seen = BTreeSet::new();
        offsets.retain(|&offset| seen.insert(offset) || self.seed & 64 == 0);
        let blocks = offsets.len();
        let mut random = Rng::with_seed(!self.seed ^ rank as u64);
        let mut value = || match random.u8(..100) {
            _ if !self.dtype.is_float() => random.u64(..),
            0 => random.u64(..) >> (64 - 8 * self.dtype.size()),
            1..6 => reference::encode(self.dtype, -0.0),
            _ => reference::encode(self.dtype, (random.f64() - 0.5) * 2f64.powi(random.i32(-8..8))),
        };
        Held { offsets, values: (0..blocks * self.length).map(|_| value()).collect() }
    }

    fn bytes(&self, elements: impl IntoIterator<Item = u64>) -> Vec<u8> {
        elements.into_iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(self.dtype.size())).collect()
    }

    /// The dense buffer that a rank's blocks stand for: each element is the sum of its values, in order.
    fn expand(&self, held: &Held) -> Vec<u8> {
        let mut terms = vec![Vec::new(); self.count];
        for (at, &bits) in held.values.iter().enumerate() {
            terms[held.offsets[at / self.length] + at % self.length].push(bits);
        }
        let add =
            |a: f64, b: f64| if self.dtype == DataType::F64 { a + b } else { f64::from((a + b) as f32) };
        self.bytes(terms.into_iter().map(|terms| match self.dtype.is_float() {
            true => {
                let sum = terms.into_iter().map(|bits| reference::decode(self.dtype, bits)).reduce(add);
                reference::encode(self.dtype, sum.unwrap_or(0.0))
            }
            false => terms.into_iter().fold(0, u64::wrapping_add),
        }))
    }

    /// A call that was started hands its buffers back.
    fn make<B: Send + 'static>(&self, comm: &Communicator, call: SparseCall<B>) -> oxcl::Result<Option<B>> {
        let call = self.algorithm.into_iter().fold(call, SparseCall::algorithm);
        if !self.started {
            return comm.run_sparse(call).map(|()| None);
        }
        let (buffers, outcome) = comm.start_sparse(call).wait();
        outcome.map(|_| Some(buffers))
    }

    fn assert_same(&self, what: &str, got: &[u8], wanted: &[u8]) {
        assert_eq!(got.len(), wanted.len(), "the length of {what} in {self:?}");
        let [got, wanted] = [got, wanted].map(|bytes| bytes.chunks(self.dtype.size()));
        if let Some((at, (got, wanted))) =
            got.zip(wanted).enumerate().find(|(_, (got, wanted))| got != wanted)
        {
            panic!("{what} has {got:02x?} for {wanted:02x?} at element {at}\nin {self:?}");
        }
    }

    /// Makes the call in both forms, where its blocks are rows, and the dense call too.
    fn check(&self, comm: &Communicator, space: &dyn Space, rows: &mut Rows) {
        let all: Vec<_> = (0..comm.world_size()).map(|rank| self.held(rank)).collect();
        let expanded: Vec<_> = all.iter().map(|held| self.expand(held)).collect();
        let sum = reference::reduce(self.dtype, OpKind::Sum, &expanded, &[], &Job::placement(all.len()));
        let (own, index_space) = (&all[comm.rank()], if self.places_on_host { &Host } else { space });
        let given = self.bytes(own.values.iter().copied());
        let values = Guarded::new(space, self.dtype, &given);

        let offsets: Vec<_> = own.offsets.iter().map(|&offset| offset as i64).collect();
        let (offsets, output) =
            (Guarded::places(index_space, &offsets), Guarded::stale(space, self.dtype, self.count));
        self.make(comm, SparseCall::all_reduce(values.raw(), offsets.raw(), self.length, output.raw()))
            .unwrap();
        self.assert_same("the output", &output.read(), &sum);

        let dense = Guarded::new(space, self.dtype, &expanded[comm.rank()]);
        comm.all_reduce(&mut dense.raw(), ReduceOp::Sum).unwrap();
        self.assert_same("the dense call", &dense.read(), &sum);

        if self.stride == self.length {
            // Far apart, as in a matrix that no memory could hold, yet some are neighbours.
            let index = |offset: usize| (offset / self.length) as i64;
            let index = |offset: &usize| (index(*offset) / 4) << 48 | (index(*offset) % 4);
            let indices = Guarded::places(index_space, &own.offsets.iter().map(index).collect::<Vec<_>>());
            let (values, indices) = (values.raw(), indices.raw());
            if self.started {
                let call = SparseCall::all_reduce_rows(values, indices, self.length, std::mem::take(rows));
                *rows = self.make(comm, call).unwrap().unwrap().2;
            } else {
                comm.run_sparse(SparseCall::all_reduce_rows(values, indices, self.length, &mut *rows))
                    .unwrap();
            }
            let union: BTreeSet<_> = all.iter().flat_map(|held| held.offsets.iter().copied()).collect();
            assert_eq!(rows.indices(), union.iter().map(index).collect::<Vec<_>>(), "in {self:?}");
            let size = self.dtype.size();
            let wanted: Vec<_> =
                union.iter().map(|offset| &sum[offset * size..][..self.length * size]).collect();
            for space in [space, &Host] {
                let got = Guarded::stale(space, self.dtype, union.len() * self.length);
                rows.copy_values(&mut got.raw()).unwrap();
                self.assert_same("the rows", &got.read(), &wanted.concat());
            }
        }
        self.assert_same("the input", &values.read(), &given);
    }
}

/// Checks `number` random calls, in a rank of a [`Job`].
pub fn match_the_reference(comm: &Communicator, space: &dyn Space, types: &[DataType], number: usize) {
    let (mut random, mut rows) = (Rng::with_seed(comm.world_size() as u64), Rows::default());
    types
        .iter()
        .cycle()
        .take(number)
        .for_each(|&dtype| Case::random(dtype, &mut random).check(comm, space, &mut rows));
}

/// Checks that bad arguments change nothing, and leave the communicator usable.
pub fn refusals_change_nothing(comm: &Communicator, space: &dyn Space) {
    let values = Guarded::new(space, DataType::I32, bytemuck::cast_slice(&[1i32, 2, 3, 4]));
    let (output, short) = (Guarded::stale(space, DataType::I32, 10), Guarded::stale(space, DataType::I32, 3));
    let refused = |values: &Guarded, offsets: &Guarded, length, output: &Guarded, words: &str| {
        let before = output.read();
        let call = || SparseCall::all_reduce(values.raw(), offsets.raw(), length, output.raw());
        for error in [comm.run_sparse(call()).unwrap_err(), comm.start_sparse(call()).wait().1.unwrap_err()] {
            assert!(matches!(error, oxcl::Error::InvalidArgument { .. }), "{error}");
            assert!(error.to_string().contains(words), "{error}");
        }
        assert_eq!(output.read(), before);
    };
    for offset in [9, 10, -1, i64::MAX, i64::MIN] {
        let words = format!("block 1 (2 elements at offset {offset}) is out of range");
        refused(&values, &Guarded::places(space, &[0, offset]), 2, &output, &words);
    }
    let offsets = Guarded::places(space, &[0, 1]);
    refused(&values, &offsets, 3, &output, "not 2 blocks of 3");
    refused(&values, &offsets, usize::MAX, &output, "not 2 blocks of");
    refused(&values, &offsets, 2, &short, "more than the output's 3");
    refused(&values, &offsets, 2, &values, "cannot be in place");
    refused(&values, &values, 1, &output, "must be i64, not i32");
    refused(&values, &offsets, 2, &Guarded::stale(space, DataType::F32, 10), "but the output f32");
    let [small_values, small_output] = [4, 10].map(|count| Guarded::stale(space, DataType::F8E4M3, count));
    refused(&small_values, &offsets, 2, &small_output, "does not take f8e4m3");

    let negative = Guarded::places(space, &[0, -4]);
    let error = comm.sparse_all_reduce_rows(&values.raw(), &negative.raw(), 2).unwrap_err();
    assert!(error.to_string().contains("row 1 has a negative index, -4"), "{error}");

    let extremes = Guarded::places(space, &[i64::MAX, 0]);
    let rows = comm.sparse_all_reduce_rows(&values.raw(), &extremes.raw(), 2).unwrap();
    assert_eq!(rows.indices(), [0, i64::MAX]);
    assert!(rows.values::<f32>().is_err() && rows.copy_values(&mut output.raw()).is_err());
    let mut sums = [0i32; 4];
    rows.copy_values(&mut sums).unwrap();
    assert_eq!(sums, [3, 4, 1, 2].map(|each| each * comm.world_size() as i32));
}
