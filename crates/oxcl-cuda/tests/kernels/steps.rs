//! The kernels that run steps, against the host's reduction, bit for bit.

use std::sync::Arc;

use oxcl_core::reduce::{self, Reducer};
use oxcl_core::{DataType, F8E4M3, F8E5M2, OpKind, ReduceOp, Scalar, bf16, f16};
use oxcl_cuda::{Call, Compute, Input, Launcher, OwnedStream, Status, Target, Width, spill_slots};

use crate::{Mirror, stream};

impl Mirror {
    fn run(
        &self,
        dtype: DataType,
        op: ReduceOp,
        ranks: usize,
        blocks: u32,
        steps: impl FnOnce(&mut Launcher),
    ) {
        let own = Mirror::new(self.device.stream(), vec![0; size_of::<Status>() + Call::NOTEPAD]);
        let (stream, status) = (**self.device.stream().as_ref(), own.device.address());
        let notepad = status + size_of::<Status>() as u64;
        let ranks = ranks as u32;
        let call = Call {
            dtype,
            op,
            ranks,
            signature: [0; 2],
            number: 1,
            status,
            notepad,
            outboxes: [0; 2],
            blocks,
        };
        let current = stream.device().enter().unwrap();
        // SAFETY: every step stays inside the allocation.
        let mut launcher = unsafe { Launcher::new(&current, stream, &call) }.unwrap();
        steps(&mut launcher);
        launcher.launch().unwrap();
    }
}

/// One element: any bits, an edge case, or a number near 1, where sums round and do not overflow.
fn element(random: &mut fastrand::Rng, dtype: DataType, style: usize) -> Scalar {
    let edges = [0.0, -0.0, f64::INFINITY, -f64::INFINITY, f64::NAN, 1e-41, -1e-310, 6e-8, 448.0, 65504.0];
    let number = if style == 1 { edges[random.usize(..edges.len())] } else { random.f64() * 4.0 - 2.0 };
    let bits = if style == 2 { random.i64(-3..=3) as u64 } else { random.u64(..) };
    match dtype {
        DataType::I8 => (bits as i8).into(),
        DataType::U8 => (bits as u8).into(),
        DataType::I32 => (bits as i32).into(),
        DataType::U32 => (bits as u32).into(),
        DataType::I64 => (bits as i64).into(),
        DataType::U64 => bits.into(),
        DataType::F16 => if style == 0 { f16::from_bits(bits as u16) } else { f16::from_f64(number) }.into(),
        DataType::BF16 => {
            if style == 0 { bf16::from_bits(bits as u16) } else { bf16::from_f64(number) }.into()
        }
        DataType::F32 => if style == 0 { f32::from_bits(bits as u32) } else { number as f32 }.into(),
        DataType::F64 => if style == 0 { f64::from_bits(bits) } else { number }.into(),
        DataType::F8E4M3 if style == 0 => F8E4M3::from_bits(bits as u8).into(),
        DataType::F8E4M3 => F8E4M3::from_f64(number).into(),
        _ => if style == 0 { F8E5M2::from_bits(bits as u8) } else { F8E5M2::from_f64(number) }.into(),
    }
}

fn check_one_step(
    stream: &Arc<OwnedStream>,
    random: &mut fastrand::Rng,
    dtype: DataType,
    op: ReduceOp,
    ranks: usize,
) {
    let len = [1, 37, 1000, 4099][random.usize(..if ranks > 17 { 2 } else { 4 })];
    let (wide, aligned, blocks) = (dtype.accumulator(), random.bool(), [0, 1, 7][random.usize(..3)]);
    let mut bytes = vec![0; 64];
    let mut place = |random: &mut fastrand::Rng, dtype: DataType| {
        let start =
            bytes.len().next_multiple_of(16) + if aligned { 0 } else { dtype.size() * random.usize(..4) };
        bytes.resize(start, 0xAB);
        (0..len).for_each(|at| bytes.extend(element(random, dtype, at % 3).bytes()));
        start
    };
    let raw = if op.kind() == OpKind::PreMulSum { Width::Scaled } else { Width::Narrow };
    let inputs: Vec<_> = (0..ranks)
        .map(|_| {
            if random.u8(..4) == 0 { (place(random, wide), Width::Wide) } else { (place(random, dtype), raw) }
        })
        .collect();
    let (partial, result) = (place(random, wide), place(random, dtype));
    let spill = bytes.len().next_multiple_of(16) + 16;
    bytes.resize(spill + spill_slots(ranks) * (len * wide.size()).next_multiple_of(16), 0xAB);

    let mut mirror = Mirror::new(stream, bytes);
    let base = mirror.device.address();
    mirror.run(dtype, op, ranks, blocks, |launcher| {
        let input =
            |&(at, width): &(usize, Width)| Input { address: base + at as u64, width, envelope: None };
        let inputs: Vec<_> = inputs.iter().map(input).collect();
        let target = |at: usize| Target { address: base + at as u64, len, is_output: true };
        // The second step reads what the first wrote, so the launcher must keep them apart.
        launcher.step(Compute::Accumulate, target(partial), &inputs, base + spill as u64).unwrap();
        launcher.step(Compute::Finish, target(result), &[input(&(partial, Width::Wide))], 0).unwrap();
        launcher.step(Compute::Finish, target(partial), &inputs, base + spill as u64).unwrap();
    });

    let host = mirror.host.as_mut_ptr();
    let mut scaled = vec![vec![0u8; len * wide.size()]; ranks];
    // SAFETY: every operand holds `len` elements of its width, and none overlaps another.
    unsafe {
        let operand = |(&(at, width), scaled): (&(usize, Width), &mut Vec<u8>)| match (width, op) {
            (Width::Scaled, ReduceOp::PreMulSum(factor)) => {
                reduce::scale(dtype, factor, host.add(at), scaled.as_mut_ptr(), len);
                reduce::Input { data: scaled.as_ptr(), wide: true }
            }
            _ => reduce::Input { data: host.add(at), wide: width == Width::Wide },
        };
        let inputs: Vec<_> = inputs.iter().zip(&mut scaled).map(operand).collect();
        let reducer = Reducer::new(dtype, op.kind(), ranks);
        reducer.run(&inputs, host.add(result), len, true);
        reducer.run(&inputs, host.add(partial), len, true);
    }
    // A partial sum's NaN may be any NaN, so what is left of it is not compared.
    let rest = partial + len * dtype.size()..partial + len * wide.size();
    // SAFETY: the range lies inside the allocation.
    unsafe { stream.zero(base + rest.start as u64, rest.len()) }.unwrap();
    mirror.host[rest].fill(0);
    mirror.compare(spill, &format!("{op:?} of {ranks} x {len} {dtype}, result at {result}, {blocks} blocks"));
}

#[test]
#[ignore = "needs a GPU; gpu/check.sh runs it"]
fn every_type_and_op_gives_the_hosts_bits() {
    let (stream, mut random) = (stream(), fastrand::Rng::with_seed(1));
    for &dtype in DataType::ALL {
        for kind in OpKind::ALL {
            for ranks in [1, 2, 3, 5, 6, 7, 8, 11, 16, 17, 41, 300] {
                let factor_type = if random.bool() { dtype } else { dtype.accumulator() };
                let op = kind.with_factor(element(&mut random, factor_type, 2));
                if op.check(dtype).is_ok() {
                    check_one_step(&stream, &mut random, dtype, op, ranks);
                }
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU; gpu/check.sh runs it"]
fn every_narrow_float_rounds_as_on_the_host() {
    // Every top half of an f32, each with low halves on and around the ties of all four formats.
    let lows = [0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF];
    let values = (0..=0xFFFFu32).flat_map(|high| lows.map(|low| high << 16 | low));
    let mut bytes: Vec<u8> = [0; 16].into_iter().chain(values).flat_map(u32::to_le_bytes).collect();
    let (len, result) = (bytes.len() / 4 - 16, bytes.len());
    bytes.resize(result + 2 * len, 0);
    for dtype in [DataType::F16, DataType::BF16, DataType::F8E4M3, DataType::F8E5M2] {
        let mut mirror = Mirror::new(&stream(), bytes.clone());
        let base = mirror.device.address();
        mirror.run(dtype, ReduceOp::Sum, 1, 0, |launcher| {
            let target = Target { address: base + result as u64, len, is_output: true };
            let input = Input { address: base + 64, width: Width::Wide, envelope: None };
            launcher.step(Compute::Finish, target, &[input], 0).unwrap();
        });
        let host = mirror.host.as_mut_ptr();
        // SAFETY: both ranges lie in `host`, apart.
        unsafe {
            let input = reduce::Input { data: host.add(64), wide: true };
            Reducer::new(dtype, OpKind::Sum, 1).run(&[input], host.add(result), len, true);
        }
        mirror.compare(bytes.len(), dtype.name());
    }
}

#[test]
#[ignore = "needs a GPU; gpu/check.sh runs it"]
fn copies_keep_their_order_at_any_alignment() {
    let mut random = fastrand::Rng::with_seed(2);
    let bytes = [0; 64].into_iter().chain(std::iter::repeat_with(|| random.u8(..)).take(1 << 20));
    let mut mirror = Mirror::new(&stream(), bytes.collect());
    let mut copies = Vec::new();
    while copies.len() < 300 {
        let (len, grain) = (random.usize(..1 << 17) >> random.u32(..17), 1 << random.u32(..5));
        let [from, into] = [(); 2].map(|()| random.usize(64..(1 << 20) - len) / grain * grain);
        copies.extend((from.abs_diff(into) >= len).then_some((from, into, len)));
    }
    let base = mirror.device.address();
    mirror.run(DataType::U8, ReduceOp::Sum, 1, 3, |launcher| {
        for &(from, into, len) in &copies {
            let input = Input { address: base + from as u64, width: Width::Narrow, envelope: None };
            let target = Target { address: base + into as u64, len, is_output: true };
            launcher.step(Compute::Copy, target, &[input], 0).unwrap();
        }
    });
    copies.iter().for_each(|&(from, into, len)| mirror.host.copy_within(from..from + len, into));
    mirror.compare(mirror.host.len(), "copies");
}
