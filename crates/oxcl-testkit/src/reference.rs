//! The numerical promises, computed one element at a time. It shares no code with the library.

use oxcl::{DataType, OpKind};

/// A float narrower than `f32`.
struct Narrow {
    exponent_bits: i32,
    fraction_bits: i32,
    largest: u64,
    nan: u64,
    /// What lies past `largest`: infinity, or `largest` again.
    overflow: u64,
}

impl Narrow {
    fn of(dtype: DataType) -> Option<Self> {
        let (exponent_bits, fraction_bits, largest, nan, overflow) = match dtype {
            DataType::F16 => (5, 10, 0x7bff, 0x7e00, 0x7c00),
            DataType::BF16 => (8, 7, 0x7f7f, 0x7fc0, 0x7f80),
            DataType::F8E4M3 => (4, 3, 0x7e, 0x7f, 0x7e),
            DataType::F8E5M2 => (5, 2, 0x7b, 0x7e, 0x7b),
            _ => return None,
        };
        Some(Self { exponent_bits, fraction_bits, largest, nan, overflow })
    }

    fn sign(&self) -> u64 {
        1 << (self.exponent_bits + self.fraction_bits)
    }

    fn least_exponent(&self) -> i32 {
        2 - (1 << (self.exponent_bits - 1))
    }

    fn decode(&self, bits: u64) -> f64 {
        let magnitude = bits % self.sign();
        let binade = (magnitude >> self.fraction_bits).saturating_sub(1);
        let steps = magnitude - (binade << self.fraction_bits);
        let value = match magnitude.checked_sub(self.largest + 1) {
            None => steps as f64 * 2f64.powi(self.least_exponent() + binade as i32 - self.fraction_bits),
            Some(0) if magnitude != self.nan => f64::INFINITY,
            Some(_) => f64::NAN,
        };
        if bits >= self.sign() { -value } else { value }
    }

    fn encode(&self, value: f64) -> u64 {
        if value.is_nan() {
            return self.nan;
        }
        let size = value.abs().min(1e60);
        let exponent = ((size.to_bits() >> 52) as i32 - 1023).max(self.least_exponent());
        let steps = (size / 2f64.powi(exponent - self.fraction_bits)).round_ties_even() as u64;
        let magnitude = (((exponent - self.least_exponent()) as u64) << self.fraction_bits) + steps;
        let magnitude = if magnitude > self.largest { self.overflow } else { magnitude };
        if value.is_sign_negative() { magnitude + self.sign() } else { magnitude }
    }
}

/// The value of a float's bits.
pub fn decode(dtype: DataType, bits: u64) -> f64 {
    match Narrow::of(dtype) {
        Some(narrow) => narrow.decode(bits),
        None if dtype == DataType::F32 => f32::from_bits(bits as u32).into(),
        None => f64::from_bits(bits),
    }
}

/// The bits of the float nearest to `value`; for an integer type, of `value` itself.
pub fn encode(dtype: DataType, value: f64) -> u64 {
    match (Narrow::of(dtype), dtype) {
        (Some(narrow), _) => narrow.encode(value),
        (_, DataType::F32) if value.is_nan() => 0x7fc0_0000,
        (_, DataType::F32) => (value as f32).to_bits().into(),
        (_, DataType::F64) if value.is_nan() => 0x7ff8 << 48,
        (_, DataType::F64) => value.to_bits(),
        _ => value as i64 as u64,
    }
}

/// Splits after the largest power of two below the number of values.
fn in_fixed_order(values: &[f64], combine: &impl Fn(f64, f64) -> f64) -> f64 {
    if let [only] = values {
        return *only;
    }
    let (left, right) = values.split_at(1 << (values.len() - 1).ilog2());
    combine(in_fixed_order(left, combine), in_fixed_order(right, combine))
}

fn reduce_floats(dtype: DataType, op: OpKind, bits: &[u64], factors: &[f64], hosts: &[Vec<usize>]) -> u64 {
    // One operation on two f32s, done in f64 and then rounded, gives what f32 arithmetic gives.
    let round = |value: f64| if dtype == DataType::F64 { value } else { f64::from(value as f32) };
    let combine = |a: f64, b: f64| match op {
        OpKind::Max | OpKind::Min if a.is_nan() || b.is_nan() => f64::NAN,
        OpKind::Max => std::cmp::max_by(a, b, f64::total_cmp),
        OpKind::Min => std::cmp::min_by(a, b, f64::total_cmp),
        OpKind::Product => round(a * b),
        _ => round(a + b),
    };
    let value = |&rank: &usize| {
        round(decode(dtype, bits[rank]) * if op == OpKind::PreMulSum { factors[rank] } else { 1.0 })
    };
    let of_host = |ranks: &Vec<usize>| in_fixed_order(&ranks.iter().map(value).collect::<Vec<_>>(), &combine);
    let total = in_fixed_order(&hosts.iter().map(of_host).collect::<Vec<_>>(), &combine);
    encode(dtype, if op == OpKind::Avg { round(total / bits.len() as f64) } else { total })
}

fn reduce_integers(dtype: DataType, op: OpKind, bits: &[u64], factors: &[f64]) -> u64 {
    let unused = 128 - 8 * dtype.size() as u32;
    let wrap = |value: i128| match dtype {
        DataType::I8 | DataType::I32 | DataType::I64 => value << unused >> unused,
        _ => ((value as u128) << unused >> unused) as i128,
    };
    let factor = |rank: usize| if op == OpKind::PreMulSum { factors[rank] as i128 } else { 1 };
    let values = bits.iter().enumerate().map(|(rank, &bits)| wrap(i128::from(bits) * factor(rank)));
    let total = values.reduce(|a, b| match op {
        OpKind::Product => wrap(a.wrapping_mul(b)),
        OpKind::Max => a.max(b),
        OpKind::Min => a.min(b),
        OpKind::BitAnd => a & b,
        OpKind::BitOr => a | b,
        OpKind::BitXor => a ^ b,
        _ => wrap(a + b),
    });
    (total.unwrap() / if op == OpKind::Avg { bits.len() as i128 } else { 1 }) as u64
}

/// The reduction of `inputs`, one per rank. `placement` has each rank's host, and `factors` its factor in a
/// pre-multiplied sum.
pub fn reduce(
    dtype: DataType,
    op: OpKind,
    inputs: &[Vec<u8>],
    factors: &[f64],
    placement: &[usize],
) -> Vec<u8> {
    let mut hosts: Vec<Vec<usize>> = Vec::new();
    for (rank, host) in placement.iter().enumerate() {
        match hosts.iter_mut().find(|ranks| placement[ranks[0]] == *host) {
            Some(ranks) => ranks.push(rank),
            None => hosts.push(vec![rank]),
        }
    }
    let size = dtype.size();
    let element = |at: usize| {
        let read = |input: &Vec<u8>| {
            input[at..at + size].iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte))
        };
        let bits: Vec<u64> = inputs.iter().map(read).collect();
        let result = match dtype.is_float() {
            true => reduce_floats(dtype, op, &bits, factors, &hosts),
            false => reduce_integers(dtype, op, &bits, factors),
        };
        result.to_le_bytes().into_iter().take(size)
    };
    (0..inputs[0].len()).step_by(size).flat_map(element).collect()
}
