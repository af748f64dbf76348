//! Every form that this CPU can run, against the reference, bit for bit.

mod reference;

use std::io::Write;

use self::reference::Code;
use super::table::InstructionSet;
use super::{Input, Reducer, scale};
use crate::{DataType, OpKind, Scalar, Swap, bf16};

const NARROW_FLOATS: [DataType; 4] = [DataType::F16, DataType::BF16, DataType::F8E4M3, DataType::F8E5M2];
const GUARD: u8 = 0xA5;

/// Elements at an odd address, between two guard bytes.
#[derive(Clone)]
struct Buffer {
    dtype: DataType,
    bytes: Vec<u8>,
}

impl Buffer {
    fn new(dtype: DataType, codes: impl IntoIterator<Item = Code>) -> Self {
        let body = codes.into_iter().flat_map(|code| code.to_le_bytes().into_iter().take(dtype.size()));
        Self { dtype, bytes: [GUARD].into_iter().chain(body).chain([GUARD]).collect() }
    }

    /// Mostly values of like size, whose sums round and cancel; now and then any bits, or an edge case.
    fn random(dtype: DataType, count: usize, rng: &mut fastrand::Rng) -> Self {
        const EDGES: [f64; 8] = [0.0, -0.0, f64::INFINITY, -f64::INFINITY, f64::NAN, 1e-40, 5e-324, 6e4];
        Self::new(
            dtype,
            (0..count).map(|index| match (dtype.is_float(), index % 5) {
                (false, _) | (true, 0) => rng.u64(..),
                (true, 1) => reference::encode(dtype, EDGES[rng.usize(..EDGES.len())]),
                (true, _) => reference::encode(dtype, rng.f64() * 6.0 - 3.0),
            }),
        )
    }

    fn codes(&self) -> Vec<Code> {
        let [GUARD, body @ .., GUARD] = &self.bytes[..] else { panic!("a write outside the buffer") };
        let code = |bytes: &[u8]| bytes.iter().rev().fold(0, |code, &byte| code << 8 | Code::from(byte));
        body.chunks(self.dtype.size()).map(code).collect()
    }

    fn data(&mut self) -> *mut u8 {
        self.bytes.as_mut_ptr().wrapping_add(1)
    }
}

#[derive(Debug, Clone, Copy)]
struct Case {
    dtype: DataType,
    op: OpKind,
    ranks: usize,
    finish: bool,
}

impl Case {
    fn finished(dtype: DataType, op: OpKind, ranks: usize) -> Self {
        Self { dtype, op, ranks, finish: true }
    }

    fn out_type(self) -> DataType {
        if self.finish { self.dtype } else { self.dtype.accumulator() }
    }

    fn expected(self, buffers: &[Buffer]) -> Vec<Code> {
        let divisor = if self.finish && self.op == OpKind::Avg { self.ranks } else { 1 };
        let columns: Vec<_> = buffers.iter().map(|buffer| (buffer.dtype, buffer.codes())).collect();
        let element = |index: usize| {
            let values: Vec<_> = columns.iter().map(|(dtype, codes)| (*dtype, codes[index])).collect();
            reference::reduce(self.op, &values, divisor, self.out_type())
        };
        (0..columns[0].1.len()).map(element).collect()
    }

    /// Writes over input `target` if there is one and its width allows, else to a new buffer.
    fn run(self, set: &'static InstructionSet, buffers: &[Buffer], target: usize) -> Vec<Code> {
        let count = buffers[0].codes().len();
        let mut buffers = buffers.to_vec();
        let inputs = buffers.len();
        let in_place = buffers.get(target).is_some_and(|buffer| buffer.dtype == self.out_type());
        let target = if in_place { target } else { inputs };
        buffers.push(Buffer::new(self.out_type(), vec![0; count]));
        let all: Vec<_> =
            buffers.iter_mut().map(|b| Input { data: b.data(), wide: b.dtype != self.dtype }).collect();
        let reducer = Reducer::on(set, self.dtype, self.op, self.ranks);
        // SAFETY: every buffer holds `count` elements of its own width.
        unsafe { reducer.run(&all[..inputs], all[target].data.cast_mut(), count, self.finish) };
        buffers[target].codes()
    }

    fn check(self, set: &'static InstructionSet, buffers: &[Buffer], target: usize) {
        let (got, expected) = (self.run(set, buffers, target), self.expected(buffers));
        if let Some(at) = (0..got.len()).find(|&at| got[at] != expected[at]) {
            let inputs: Vec<_> = buffers.iter().map(|buffer| (buffer.dtype, buffer.codes()[at])).collect();
            panic!("{self:?}, element {at} of {inputs:x?}: got {:x}, expected {:x}", got[at], expected[at]);
        }
    }
}

fn every_type_and_op(set: &'static InstructionSet) {
    let mut rng = fastrand::Rng::with_seed(1);
    for &dtype in DataType::ALL {
        let is_bitwise = |op: OpKind| matches!(op, OpKind::BitAnd | OpKind::BitOr | OpKind::BitXor);
        for &op in OpKind::ALL.iter().filter(|&&op| !(dtype.is_float() && is_bitwise(op))) {
            for inputs in (1..=10).chain([16, 17, 33]) {
                let count = match inputs {
                    3 | 9 => 2 * super::Tile::BYTES / dtype.accumulator().size() + 5,
                    _ => rng.usize(..150),
                };
                let wide_odds = rng.usize(..3);
                let buffer = |_| {
                    let wide = rng.usize(..2) < wide_odds;
                    Buffer::random(if wide { dtype.accumulator() } else { dtype }, count, &mut rng)
                };
                let buffers: Vec<_> = (0..inputs).map(buffer).collect();
                for finish in [false, true] {
                    let ranks = [inputs, 3, 128, 300][rng.usize(..4)];
                    Case { dtype, op, ranks, finish }.check(set, &buffers, rng.usize(..2 * inputs));
                }
            }
        }
    }
}

/// Whichever input is the message, in place or not, and with or without a refill.
fn every_swap(set: &'static InstructionSet) {
    let mut rng = fastrand::Rng::with_seed(2);
    for &dtype in DataType::ALL {
        for (op, shape) in [OpKind::Sum, OpKind::Avg, OpKind::Product, OpKind::Min, OpKind::Max]
            .into_iter()
            .flat_map(|op| (0..16).map(move |shape| (op, shape)))
        {
            let count = rng.usize(..if op == OpKind::Sum { 5000 / dtype.size() } else { 150 });
            let mut buffers = [(); 4].map(|()| Buffer::random(dtype, count, &mut rng));
            let (slot, refills, out) = (shape & 1, shape & 2 > 0, if shape & 4 > 0 { 3 } else { !shape & 1 });
            let expected = Case::finished(dtype, op, 2).expected(&buffers[..2]);
            let echoes = refills && shape & 8 > 0;
            let left =
                if echoes { expected.clone() } else { buffers[if refills { 2 } else { slot }].codes() };
            let data = buffers.each_mut().map(Buffer::data);
            let next = refills.then_some(data[if echoes { out } else { 2 }].cast_const());
            let swap = Swap { slot: data[slot], len: count * dtype.size(), next };
            // SAFETY: every buffer holds `count` elements.
            unsafe { Reducer::on(set, dtype, op, 2).swap(swap, data[1 - slot], data[out]) };
            assert_eq!((buffers[out].codes(), buffers[slot].codes()), (expected, left), "{dtype} {op}");
        }
    }
}

/// Every code is widened and kept; every value, tie and neighbour of a tie is rounded.
fn every_conversion(set: &'static InstructionSet) {
    for dtype in NARROW_FLOATS {
        let codes = 0..1 << (8 * dtype.size());
        let all = [Buffer::new(dtype, codes.clone())];
        let keep = Case::finished(dtype, OpKind::Sum, 1);
        keep.check(set, &all, 0);
        let nudged = Buffer::new(dtype, codes.clone().map(|code| code ^ (code % 7) << 6));
        Case::finished(dtype, OpKind::Sum, 2).check(set, &[all[0].clone(), nudged], 0);
        Case { finish: false, ..keep }.check(set, &all, 0);
        for shift in [0, 6, 7, 10] {
            let mut pair =
                [all[0].clone(), Buffer::new(dtype, codes.clone().map(|code| code ^ (code % 7) << shift))];
            let expected = Case::finished(dtype, OpKind::Sum, 2).expected(&pair);
            let [slot, own] = pair.each_mut().map(Buffer::data);
            let swap = Swap { slot, len: codes.clone().count() * dtype.size(), next: None };
            // SAFETY: both buffers hold every code.
            unsafe { Reducer::on(set, dtype, OpKind::Sum, 2).swap(swap, own, own) };
            assert!(pair[1].codes() == expected, "{dtype}");
        }

        let near_tie = |code: Code| {
            let value = |code| reference::decode(dtype, code);
            let (low, high) = (value(code), value(code + 1));
            let step = if high.is_finite() { high - low } else { low - value(code.saturating_sub(1)) };
            let tie = reference::encode(DataType::F32, low + step / 2.0);
            [tie.saturating_sub(1), tie, tie + 1]
        };
        let every_exponent = (0..=u32::MAX).step_by(1 << 20).map(Code::from);
        keep.check(set, &[Buffer::new(DataType::F32, codes.flat_map(near_tie).chain(every_exponent))], 1);
    }
}

fn check_form(name: &str) {
    match InstructionSet::ALL.iter().find(|set| set.name == name && (set.is_present)()) {
        Some(set) => {
            every_type_and_op(set);
            every_conversion(set);
            every_swap(set);
        }
        // Written directly, since the harness hides what `eprintln!` prints.
        None => writeln!(std::io::stderr(), "SKIPPED the {name} kernels: this CPU cannot run them").unwrap(),
    }
}

#[test]
fn portable_matches_the_reference() {
    check_form("portable");
}

#[test]
fn avx2_matches_the_reference() {
    check_form("avx2");
}

#[test]
fn avx512_matches_the_reference() {
    check_form("avx512");
}

#[test]
fn neon_matches_the_reference() {
    check_form("neon");
}

/// Each rank's buffer repeats one value, often enough for both the registers and the tail.
fn reduce_values(dtype: DataType, op: OpKind, values: &[f64]) -> f64 {
    let buffers: Vec<_> =
        values.iter().map(|&v| Buffer::new(dtype, [reference::encode(dtype, v); 67])).collect();
    let codes = Case::finished(dtype, op, values.len()).run(InstructionSet::best(), &buffers, 0);
    assert_eq!(codes, [codes[0]; 67]);
    reference::decode(dtype, codes[0])
}

#[test]
fn known_answers() {
    for large in 0..8 {
        let values: Vec<_> = (0..8).map(|rank| if rank == large { 256.0 } else { 1.0 }).collect();
        assert_eq!(reduce_values(DataType::BF16, OpKind::Sum, &values), 264.0);
    }
    for value in [60000.0, 0.5f64.powi(24)] {
        assert_eq!(reduce_values(DataType::F16, OpKind::Avg, &[value; 8]), value);
    }
    // From left to right this sum is 1.
    assert_eq!(reduce_values(DataType::F32, OpKind::Sum, &[1e8, 1.0, -1e8, 1.0]), 0.0);
    assert_eq!(reduce_values(DataType::F8E4M3, OpKind::Sum, &[448.0, 448.0]), 448.0);
    assert_eq!(reduce_values(DataType::F8E5M2, OpKind::Product, &[-57344.0; 9]), -57344.0);
    assert!(reduce_values(DataType::F32, OpKind::Min, &[0.0, -0.0, 0.0]).is_sign_negative());
    assert!(reduce_values(DataType::F64, OpKind::Max, &[-0.0, 0.0, -0.0]).is_sign_positive());
    assert!(reduce_values(DataType::F16, OpKind::Max, &[2.0, f64::NAN, 5.0, 7.0]).is_nan());
}

#[test]
fn scale_multiplies_in_the_accumulator() {
    let mut rng = fastrand::Rng::with_seed(2);
    let factors: [(DataType, Scalar); 6] = [
        (DataType::I8, (-3i8).into()),
        (DataType::U64, u64::MAX.into()),
        (DataType::F64, 0.1f64.into()),
        (DataType::BF16, bf16::from_f32(0.3).into()),
        (DataType::F16, 0.3f32.into()),
        (DataType::F8E4M3, 1e30f32.into()),
    ];
    for (dtype, factor) in factors {
        let count = 2500;
        let mut input = Buffer::random(dtype, count, &mut rng);
        let mut out = Buffer::new(dtype.accumulator(), vec![0; count]);
        // SAFETY: both buffers hold `count` elements.
        unsafe { scale(dtype, factor, input.data(), out.data(), count) };
        let bytes = [&[GUARD], &factor.bytes().repeat(count)[..], &[GUARD]].concat();
        let product = Case { dtype, op: OpKind::Product, ranks: 1, finish: false };
        assert_eq!(out.codes(), product.expected(&[input, Buffer { dtype: factor.dtype(), bytes }]));
    }
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn the_callers_float_mode_is_ignored_and_kept() {
    use super::float_mode::register;

    // Subnormals flushed, and rounding toward zero.
    let mode = if cfg!(target_arch = "x86_64") { 0xFFC0 } else { 0x01C0_0000 };
    let mut rng = fastrand::Rng::with_seed(3);
    for dtype in [DataType::F32, DataType::F64, DataType::BF16, DataType::F8E4M3] {
        let buffers = [(); 3].map(|()| Buffer::random(dtype, 3001, &mut rng));
        let case = Case::finished(dtype, OpKind::Avg, 3);
        register::write(mode);
        let got = case.run(InstructionSet::best(), &buffers, 0);
        let after = register::read();
        register::write(register::STANDARD);
        assert_eq!(after, mode);
        assert_eq!(got, case.expected(&buffers));
    }
}
