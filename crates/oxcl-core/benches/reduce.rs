//! Times the reduction kernels against a copy of the same bytes: `cargo bench -p oxcl-core`.

#![allow(unsafe_code)]

use std::hint::{black_box, spin_loop};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use oxcl_core::reduce::{Input, Reducer, instruction_set};
use oxcl_core::{DataType, OpKind};

const BYTES: usize = 64 << 10;
const ROUNDS: usize = 1001;

/// One call to time, on `BYTES` of each input; no op means a copy.
type Case = (DataType, Option<OpKind>, usize);

const CASES: &[Case] = &[
    (DataType::U8, None, 2),
    (DataType::F32, Some(OpKind::Sum), 2),
    (DataType::BF16, Some(OpKind::Sum), 2),
    (DataType::F16, Some(OpKind::Sum), 2),
    (DataType::F64, Some(OpKind::Sum), 2),
    (DataType::F8E4M3, Some(OpKind::Sum), 2),
    (DataType::I32, Some(OpKind::Sum), 2),
    (DataType::U8, Some(OpKind::Max), 2),
    (DataType::I64, Some(OpKind::Min), 2),
    (DataType::F32, Some(OpKind::Max), 2),
    (DataType::F32, Some(OpKind::Avg), 2),
    (DataType::BF16, Some(OpKind::Avg), 2),
    (DataType::I32, Some(OpKind::Avg), 2),
    (DataType::F32, Some(OpKind::Sum), 4),
    (DataType::F32, Some(OpKind::Sum), 8),
    (DataType::BF16, Some(OpKind::Sum), 8),
    (DataType::I32, Some(OpKind::Sum), 8),
    (DataType::F32, Some(OpKind::Sum), 16),
];

/// Median seconds of each case, timed in alternation. `refill` writes the second input before each call.
fn time_cases(inputs: &[Input], refill: impl Fn()) -> Vec<f64> {
    let out = inputs[0].data.cast_mut();
    let mut times = vec![Vec::new(); CASES.len()];
    for _ in 0..ROUNDS {
        for (&(dtype, op, operands), times) in CASES.iter().zip(&mut times) {
            fill(out as usize);
            refill();
            let start = Instant::now();
            // SAFETY: every buffer holds `BYTES`, and `refill` has returned.
            unsafe {
                match op {
                    Some(op) => {
                        let reducer = Reducer::new(dtype, op, operands);
                        reducer.run(&inputs[..operands], out, BYTES / dtype.size(), true);
                    }
                    None => out.copy_from_nonoverlapping(inputs[1].data, BYTES),
                }
            }
            times.push(start.elapsed().as_secs_f64());
        }
    }
    times.iter_mut().map(|times| *times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1).collect()
}

/// The byte makes an ordinary number in every type.
fn fill(buffer: usize) {
    // SAFETY: the buffers hold `BYTES`, and the threads take turns.
    unsafe { (buffer as *mut u8).write_bytes(0x3C, BYTES) }
}

fn time_with_another_core(inputs: &[Input]) -> Vec<f64> {
    let (turn, second) = (AtomicUsize::new(0), inputs[1].data as usize);
    let wait_for = |parity| {
        while turn.load(Ordering::Acquire) % 2 != parity {
            spin_loop();
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..ROUNDS * CASES.len() {
                wait_for(1);
                fill(second);
                turn.fetch_add(1, Ordering::Release);
            }
        });
        time_cases(inputs, || {
            turn.fetch_add(1, Ordering::Release);
            wait_for(0);
        })
    })
}

fn main() {
    let mut memory = vec![0x3Cu8; 16 * BYTES + 64];
    let first = memory.as_mut_ptr().wrapping_add(memory.as_ptr().align_offset(64));
    let inputs: Vec<_> =
        (0..16).map(|i| Input { data: first.wrapping_add(i * BYTES), wide: false }).collect();

    let local = time_cases(&inputs, || fill(inputs[1].data as usize));
    let remote = time_with_another_core(&inputs);
    println!("{}, {} KiB per input; microseconds, and the ratio to f32 sum", instruction_set(), BYTES >> 10);
    println!("{:20}{:>18}{:>28}", "", "all in this core", "one input from another");
    for (index, (dtype, op, operands)) in CASES.iter().enumerate() {
        let name = op.map_or("copy".into(), |op| format!("{dtype} {op} of {operands}"));
        let cell = |times: &[f64]| format!("{:.2} {:6.2}x", times[index] * 1e6, times[index] / times[1]);
        println!("{name:20}{:>18}{:>28}", cell(&local), cell(&remote));
    }

    for dtype in [DataType::F32, DataType::BF16, DataType::F16, DataType::I64] {
        const CALLS: u32 = 1_000_000;
        let start = Instant::now();
        for _ in 0..CALLS {
            let reducer = Reducer::new(black_box(dtype), black_box(OpKind::Sum), 2);
            // SAFETY: the buffers hold far more than two elements.
            unsafe { reducer.run(black_box(&inputs[1..3]), first, black_box(2), true) };
        }
        println!("two {dtype} elements: {:?}", start.elapsed() / CALLS);
    }
}
