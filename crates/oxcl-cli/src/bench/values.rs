//! The benchmark's data, and what a reduction of it must give. None of this uses the library's arithmetic.

use oxcl_core::{DataType, F8E4M3, F8E5M2, OpKind, bf16, f16};

/// Buffers repeat after this many elements, so that filling and checking them takes little time and memory.
/// It is prime, so data that is out of place by any likely amount does not match.
pub const PERIOD: usize = 4093;

/// Random values that any rank can make for any other.
#[derive(Clone, Copy)]
pub struct Source {
    pub dtype: DataType,
    pub op: Option<OpKind>,
    pub ranks: usize,
}

impl Source {
    /// One period of the input of `rank`.
    pub fn period(self, rank: usize) -> Vec<u8> {
        let mut rng = fastrand::Rng::with_seed(rank as u64);
        let mut bytes = vec![0; PERIOD * self.dtype.size()];
        for element in bytes.chunks_exact_mut(self.dtype.size()) {
            let unit = 2.0 * rng.f64() - 1.0;
            match (self.dtype.is_float(), self.op) {
                // Near 1 or -1, so that the product of all ranks fits every type.
                (true, Some(OpKind::Product)) => {
                    let magnitude = ((2.0 * rng.f64() - 1.0) * 4.0 / self.ranks as f64).exp2();
                    write_float(self.dtype, magnitude.copysign(unit), element);
                }
                (true, _) => write_float(self.dtype, unit, element),
                // Odd, so that the product does not wrap to zero.
                (false, Some(OpKind::Product)) => write_integer(rng.u64(..) | 1, element),
                (false, _) => write_integer(rng.u64(..), element),
            }
        }
        bytes
    }

    /// One period of the reduction over all ranks. Partial results may be rounded to `partials`.
    pub fn reduced(self, op: OpKind, partials: DataType) -> Expected {
        if self.dtype.is_float() { self.reduced_floats(op, partials) } else { self.reduced_integers(op) }
    }

    fn fold<T: Copy>(self, read: impl Fn(&[u8]) -> T, combine: impl Fn(T, T) -> T) -> Vec<T> {
        let values = |rank| self.period(rank).chunks_exact(self.dtype.size()).map(&read).collect::<Vec<_>>();
        (1..self.ranks).fold(values(0), |totals, rank| {
            totals.into_iter().zip(values(rank)).map(|(total, value)| combine(total, value)).collect()
        })
    }

    fn reduced_integers(self, op: OpKind) -> Expected {
        let size = self.dtype.size();
        let is_signed = matches!(self.dtype, DataType::I8 | DataType::I32 | DataType::I64);
        let spare = 128 - 8 * size;
        let wrap = |value: i128| match is_signed {
            true => value << spare >> spare,
            false => ((value as u128) << spare >> spare) as i128,
        };
        let read =
            |bytes: &[u8]| wrap(bytes.iter().rev().fold(0, |value, &byte| value << 8 | i128::from(byte)));
        let totals = self.fold(read, |a, b| match op {
            OpKind::Product => wrap(a.wrapping_mul(b)),
            OpKind::Max => a.max(b),
            OpKind::Min => a.min(b),
            OpKind::BitAnd => a & b,
            OpKind::BitOr => a | b,
            OpKind::BitXor => a ^ b,
            _ => wrap(a + b),
        });
        let divisor = if op == OpKind::Avg { self.ranks as i128 } else { 1 };
        let bytes = |total: i128| (total / divisor).to_le_bytes().into_iter().take(size);
        Expected::Exactly(self.dtype, totals.into_iter().flat_map(bytes).collect())
    }

    /// The order of a backend's additions is its own, so a result may be anywhere that some order could put it.
    fn reduced_floats(self, op: OpKind, partials: DataType) -> Expected {
        // Each value goes with a bound on the partial results that lead to it.
        let read = |bytes: &[u8]| (read_float(self.dtype, bytes), read_float(self.dtype, bytes).abs());
        let totals = self.fold(read, |(a, a_bound), (b, b_bound)| match op {
            OpKind::Product => (a * b, a_bound * b_bound),
            OpKind::Max => (a.max(b), 0.0),
            OpKind::Min => (a.min(b), 0.0),
            _ => (a + b, a_bound + b_bound),
        });
        let ranks = self.ranks as f64;
        let divisor = if op == OpKind::Avg { ranks } else { 1.0 };
        let range = |(total, bound): (f64, f64)| {
            let (value, bound) = (total / divisor, bound / divisor);
            if !op.depends_on_order(self.dtype) {
                return (value, 0.0);
            }
            // The reference's own rounding counts too, which matters for f64.
            let partial =
                (ranks + 1.0) * (rounding_error(partials, bound) + rounding_error(DataType::F64, bound));
            (value, partial + rounding_error(self.dtype, value.abs() + partial))
        };
        Expected::Near(self.dtype, totals.into_iter().map(range).collect())
    }
}

/// One period of a correct output.
pub enum Expected {
    Exactly(DataType, Vec<u8>),
    /// Each value, and how far from it a result may be.
    Near(DataType, Vec<(f64, f64)>),
}

impl Expected {
    /// How many elements of `output` are wrong, if it starts at element `start` of the repeated period.
    pub fn count_wrong(&self, output: &[u8], start: usize) -> u64 {
        let (Self::Exactly(dtype, _) | Self::Near(dtype, _)) = *self;
        let size = dtype.size();
        let is_wrong = |(bytes, index): &(&[u8], usize)| match self {
            Self::Exactly(_, period) => **bytes != period[index * size..][..size],
            Self::Near(_, period) => {
                let distance = (read_float(dtype, bytes) - period[*index].0).abs();
                distance.is_nan() || distance > period[*index].1
            }
        };
        let count = |period: &[u8]| {
            let indices = (start % PERIOD..PERIOD).chain(0..);
            period.chunks_exact(size).zip(indices).filter(is_wrong).count() as u64
        };
        // Comparing bytes is far quicker than judging values, and most periods equal the first.
        let first = &output[..output.len().min(PERIOD * size)];
        let in_first = count(first);
        output
            .chunks(PERIOD * size)
            .map(|period| if period == first { in_first } else { count(period) })
            .sum()
    }
}

/// Repeats `period` through `buffer`.
pub fn fill(buffer: &mut [u8], period: &[u8]) {
    buffer.chunks_mut(period.len()).for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
}

/// The most that rounding to nearest can change a value of this magnitude.
fn rounding_error(dtype: DataType, magnitude: f64) -> f64 {
    let (digits, smallest_normal_exponent) = match dtype {
        DataType::F8E4M3 => (4, -6),
        DataType::F8E5M2 => (3, -14),
        DataType::F16 => (11, -14),
        DataType::BF16 => (8, -126),
        DataType::F32 => (24, -126),
        _ => (53, -1022),
    };
    magnitude.max(2f64.powi(smallest_normal_exponent)) * 2f64.powi(-digits)
}

pub fn write_integer(value: u64, element: &mut [u8]) {
    element.copy_from_slice(&value.to_le_bytes()[..element.len()]);
}

pub fn write_float(dtype: DataType, value: f64, element: &mut [u8]) {
    let bits = match dtype {
        DataType::F8E4M3 => F8E4M3::from_f64(value).to_bits().into(),
        DataType::F8E5M2 => F8E5M2::from_f64(value).to_bits().into(),
        DataType::F16 => f16::from_f64(value).to_bits().into(),
        DataType::BF16 => bf16::from_f64(value).to_bits().into(),
        DataType::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    };
    write_integer(bits, element);
}

fn read_float(dtype: DataType, element: &[u8]) -> f64 {
    use bytemuck::pod_read_unaligned as read;
    match dtype {
        DataType::F8E4M3 => read::<F8E4M3>(element).to_f64(),
        DataType::F8E5M2 => read::<F8E5M2>(element).to_f64(),
        DataType::F16 => read::<f16>(element).to_f64(),
        DataType::BF16 => read::<bf16>(element).to_f64(),
        DataType::F32 => read::<f32>(element).into(),
        _ => read(element),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrong_elements_are_counted() {
        let source = Source { dtype: DataType::F32, op: Some(OpKind::Sum), ranks: 3 };
        let floats = |bytes: Vec<u8>| bytes.chunks(4).map(bytemuck::pod_read_unaligned).collect();
        let inputs: [Vec<f32>; 3] = [0, 1, 2].map(|rank| floats(source.period(rank)));
        let sum = |index: usize| inputs.iter().rev().map(|input| input[index % PERIOD]).sum();
        let mut sums: Vec<f32> = (0..3 * PERIOD).map(sum).collect();
        let expected = source.reduced(OpKind::Sum, DataType::F32);
        let wrong = |values: &[f32], start| expected.count_wrong(bytemuck::cast_slice(values), start);

        assert_eq!((wrong(&sums, 0), wrong(&sums[5000..], 5000), wrong(&[], 7)), (0, 0, 0));
        assert_eq!(wrong(&sums[1..101], 0), 100);
        assert_eq!(wrong(&inputs[0][..100], 0), 100);
        sums[3] += 1e-5;
        sums[3 * PERIOD - 1] = f32::NAN;
        assert_eq!(wrong(&sums, 0), 2);

        let source = Source { dtype: DataType::I64, op: None, ranks: 2 };
        let mut copy = source.period(1).repeat(2);
        copy[8 * PERIOD + 7] ^= 1;
        assert_eq!(Expected::Exactly(DataType::I64, source.period(1)).count_wrong(&copy, 0), 1);
    }
}
