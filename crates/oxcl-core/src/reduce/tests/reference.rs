//! The rules, written the slow and obvious way, sharing no code with the kernels.

use crate::{DataType, OpKind};

/// An element's bytes, as a little-endian number.
pub type Code = u64;

struct Narrow {
    width: u32,
    mantissa: u32,
    bias: i32,
    largest: Code,
    has_infinity: bool,
    nan: Code,
}

impl Narrow {
    fn of(dtype: DataType) -> Option<Self> {
        let (width, mantissa, bias, largest, has_infinity, nan) = match dtype {
            DataType::F16 => (16, 10, 15, 0x7BFF, true, 0x7E00),
            DataType::BF16 => (16, 7, 127, 0x7F7F, true, 0x7FC0),
            DataType::F8E4M3 => (8, 3, 7, 0x7E, false, 0x7F),
            DataType::F8E5M2 => (8, 2, 15, 0x7B, true, 0x7E),
            _ => return None,
        };
        Some(Self { width, mantissa, bias, largest, has_infinity, nan })
    }

    /// The value of a positive code, if the type went on for ever.
    fn unbounded(&self, code: Code) -> f64 {
        let (exponent, fraction) = ((code >> self.mantissa) as i32, code % (1 << self.mantissa));
        let steps = if exponent == 0 { fraction } else { fraction + (1 << self.mantissa) };
        let power = exponent.max(1) - self.bias - self.mantissa as i32;
        steps as f64 * f64::from_bits(((1023 + power) as u64) << 52)
    }

    fn decode(&self, code: Code) -> f64 {
        let sign = 1 << (self.width - 1);
        let magnitude = match code % sign {
            finite if finite <= self.largest => self.unbounded(finite),
            next if next == self.largest + 1 && self.has_infinity => f64::INFINITY,
            _ => f64::NAN,
        };
        if code >= sign { -magnitude } else { magnitude }
    }

    fn encode(&self, value: f64) -> Code {
        if value.is_nan() {
            return self.nan;
        }
        let top = if self.width == 8 { self.largest } else { self.largest + 1 };
        let (mut below, mut above) = (0, top);
        while above - below > 1 {
            let middle = (below + above) / 2;
            *(if self.unbounded(middle) <= value.abs() { &mut below } else { &mut above }) = middle;
        }
        let midpoint = (self.unbounded(below) + self.unbounded(above)) / 2.0;
        let up = value.abs() > midpoint || (value.abs() == midpoint && above % 2 == 0);
        (if up { above } else { below }) | Code::from(value.is_sign_negative()) << (self.width - 1)
    }
}

pub fn decode(dtype: DataType, code: Code) -> f64 {
    match Narrow::of(dtype) {
        Some(narrow) => narrow.decode(code),
        None if dtype == DataType::F32 => f32::from_bits(code as u32).into(),
        None => f64::from_bits(code),
    }
}

pub fn encode(dtype: DataType, value: f64) -> Code {
    match (Narrow::of(dtype), dtype, value.is_nan()) {
        (Some(narrow), ..) => narrow.encode(value),
        (None, DataType::F32, true) => 0x7FC0_0000,
        (None, DataType::F32, false) => (value as f32).to_bits().into(),
        (None, _, true) => 0x7FF8_0000_0000_0000,
        (None, _, false) => value.to_bits(),
    }
}

fn tree<T: Copy>(values: &[T], combine: &impl Fn(T, T) -> T) -> T {
    if let [only] = values {
        return *only;
    }
    let mut split = 1;
    while split * 2 < values.len() {
        split *= 2;
    }
    combine(tree(&values[..split], combine), tree(&values[split..], combine))
}

/// One element of a reduction. Each value comes with its type; `out` is the type of the result.
pub fn reduce(op: OpKind, values: &[(DataType, Code)], divisor: usize, out: DataType) -> Code {
    if out.is_float() { floats(op, values, divisor, out) } else { integers(op, values, divisor, out) }
}

fn floats(op: OpKind, values: &[(DataType, Code)], divisor: usize, out: DataType) -> Code {
    // An f64 has over twice the digits of an f32, so rounding an f64 result again gives the f32 result.
    let round = |value: f64| if out == DataType::F64 { value } else { f64::from(value as f32) };
    let values: Vec<f64> = values.iter().map(|&(dtype, code)| decode(dtype, code)).collect();
    let total = tree(&values, &|a, b| match op {
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        OpKind::Product => round(a * b),
        OpKind::Max => std::cmp::max_by(a, b, f64::total_cmp),
        OpKind::Min => std::cmp::min_by(a, b, f64::total_cmp),
        _ => round(a + b),
    });
    encode(out, round(total / round(divisor as f64)))
}

fn integers(op: OpKind, values: &[(DataType, Code)], divisor: usize, out: DataType) -> Code {
    let modulus = 1i128 << (8 * out.size());
    let lowest = if out.name().starts_with('i') { -modulus / 2 } else { 0 };
    let wrap = |value: i128| value.wrapping_sub(lowest).rem_euclid(modulus) + lowest;
    let values: Vec<i128> = values.iter().map(|&(_, code)| wrap(code.into())).collect();
    let total = tree(&values, &|a, b| match op {
        OpKind::Product => wrap(a.wrapping_mul(b)),
        OpKind::Max => a.max(b),
        OpKind::Min => a.min(b),
        OpKind::BitAnd => a & b,
        OpKind::BitOr => a | b,
        OpKind::BitXor => a ^ b,
        _ => wrap(a + b),
    });
    (total / divisor as i128).rem_euclid(modulus) as Code
}
