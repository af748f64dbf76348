//! The blocks of a timed sparse all-reduce, and what their sum must be.

#![allow(unsafe_code)]

use oxcl::{Call, Communicator, DataType, RawBuffer, ReduceOp, SparseCall};

use super::buffer::{Buffer, Place};
use super::{Args, Mode, values};
use crate::Result;

const DENSITY: f64 = 0.01;
const BLOCK_LENGTH: usize = 128;
/// Values repeat after this many elements. They are so small that every order of addition gives the same sum.
const PERIOD: usize = 7;

pub fn density(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).ok_or("expected a number from 0 to 1")
}

/// What `rank` gives to element `at` of the output, if it holds it.
fn value(rank: usize, at: usize) -> u64 {
    ((rank + at) % PERIOD) as u64 + 1
}

/// Each rank holds its own random choice of the output's whole blocks, in random order.
pub struct Blocks {
    dtype: DataType,
    count: usize,
    length: usize,
    held: usize,
    own: Vec<usize>,
    offsets: Buffer,
}

impl Blocks {
    /// This rank's blocks for an output of `count` elements, and their values.
    pub fn new(args: &Args, rank: usize, place: &Place, count: usize) -> Result<(Self, Buffer)> {
        let (dtype, length) = (args.dtype, args.block_length.unwrap_or(BLOCK_LENGTH).min(count).max(1));
        let held = ((count / length) as f64 * args.density.unwrap_or(DENSITY)).ceil() as usize;
        let mut input = Buffer::new(place, dtype, held * length)?;
        let offsets = Buffer::new(place, DataType::I64, held)?;
        let mut blocks = Self { dtype, count, length, held, own: Vec::new(), offsets };
        blocks.own = blocks.offsets_of(rank);
        if held > 0 {
            let offsets: Vec<_> = blocks.own.iter().map(|&offset| offset as i64).collect();
            blocks.offsets.fill(bytemuck::cast_slice(&offsets))?;
            let pattern = blocks.encode((0..length + PERIOD).map(|at| value(rank, at)));
            let block = |offset: &usize| &pattern[offset % PERIOD * dtype.size()..][..length * dtype.size()];
            input.fill(&blocks.own.iter().map(block).collect::<Vec<_>>().concat())?;
        }
        Ok((blocks, input))
    }

    fn offsets_of(&self, rank: usize) -> Vec<usize> {
        let mut all: Vec<_> = (0..self.count / self.length).map(|block| block * self.length).collect();
        fastrand::Rng::with_seed(rank as u64).shuffle(&mut all);
        all[..self.held].to_vec()
    }

    fn encode(&self, numbers: impl ExactSizeIterator<Item = u64>) -> Vec<u8> {
        let mut bytes = vec![0; numbers.len() * self.dtype.size()];
        for (element, number) in bytes.chunks_exact_mut(self.dtype.size()).zip(numbers) {
            match self.dtype.is_float() {
                true => values::write_float(self.dtype, number as f64, element),
                false => values::write_integer(number, element),
            }
        }
        bytes
    }

    /// Makes one call, and waits for it.
    pub fn sum(
        &mut self,
        args: &Args,
        comm: &Communicator,
        input: &mut Buffer,
        output: &mut Buffer,
    ) -> Result {
        if args.expand {
            let (size, dense) = (self.dtype.size(), output.host_mut());
            dense.fill(0);
            for (offset, block) in self.own.iter().zip(input.host_mut().chunks_exact(self.length * size)) {
                dense[offset * size..][..block.len()].copy_from_slice(block);
            }
        }
        // SAFETY: the call below has finished when this returns.
        let [input, offsets, output]: [RawBuffer; 3] =
            unsafe { [input.lend(), self.offsets.lend(), output.lend()] };
        if args.expand {
            let call =
                args.algorithm.into_iter().fold(Call::all_reduce(output, ReduceOp::Sum), Call::algorithm);
            return Ok(comm.run(args.backend.into_iter().fold(call, Call::backend)).map(drop)?);
        }
        let call = SparseCall::all_reduce(input, offsets, self.length, output);
        let call = args.backend.into_iter().fold(call, SparseCall::backend);
        let call = args.algorithm.into_iter().fold(call, SparseCall::algorithm);
        Ok(if args.mode == Mode::Async {
            comm.start_sparse(call).wait().1.map(drop)
        } else {
            comm.run_sparse(call)
        }?)
    }

    pub fn count_wrong(&self, output: &[u8], ranks: usize) -> u64 {
        // For each block, and for what is left after the last, one period of the sum.
        let mut sums = vec![[0; PERIOD]; self.count.div_ceil(self.length)];
        for rank in 0..ranks {
            for offset in self.offsets_of(rank) {
                (offset..).zip(&mut sums[offset / self.length]).for_each(|(at, sum)| *sum += value(rank, at));
            }
        }
        let size = self.dtype.size();
        let wrong_in = |(block, sums): (&[u8], [u64; PERIOD])| {
            let period = self.encode(sums.into_iter());
            block
                .chunks_exact(size)
                .zip(period.chunks_exact(size).cycle())
                .filter(|(got, wanted)| got != wanted)
                .count()
        };
        output.chunks(self.length * size).zip(sums).map(wrong_in).sum::<usize>() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrong_elements_are_counted() {
        let offsets = Buffer::new(&Place::Host, DataType::I64, 0).unwrap();
        let blocks = Blocks { dtype: DataType::U8, count: 5, length: 2, held: 2, own: Vec::new(), offsets };
        let wrong =
            [[3, 5, 7, 9, 0], [3, 5, 7, 9, 1], [7, 9, 3, 5, 0]].map(|sum| blocks.count_wrong(&sum, 2));
        assert_eq!(wrong, [0, 1, 4]);
    }
}
