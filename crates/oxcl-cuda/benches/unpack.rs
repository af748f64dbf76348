//! Times one launch that unpacks 16 full slices of scattered pages, beside a device-to-device copy of as much.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use oxcl_core::Result;
use oxcl_cuda::{Allocation, Device, Event, OwnedStream, Slice, unpack};

const SLICES: usize = 16;
const PAGES: usize = 1024;
const PAGE: usize = 4096;
const BYTES: usize = SLICES * PAGES * PAGE;
const ROUNDS: usize = 51;

/// A `netUnpackMeta` whose rows draw on all pages of the bounce buffer, each `skew` bytes past its boundary.
fn queue(skew: usize) -> Vec<u64> {
    let mut sources: Vec<usize> = (0..SLICES * PAGES).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut sources);
    let mut words = vec![0; SLICES * 2048 * 2];
    for (at, source) in sources.into_iter().enumerate() {
        let (row, page) = (at / PAGES, at % PAGES);
        let descriptor = [(source * PAGE + skew) | PAGE << 32, page * PAGE].map(|word| word as u64);
        words[(row * 2048 + page) * 2..][..2].copy_from_slice(&descriptor);
    }
    words.extend([PAGES as u64; SLICES]);
    words
}

fn main() -> Result<()> {
    let owner = Arc::new(OwnedStream::new(Device::open(0)?)?);
    let (stream, allocate) = (**owner, |bytes| Allocation::new(owner.clone(), bytes));
    let (bounce, into, refused) = (allocate(BYTES + PAGE)?, allocate(BYTES)?, allocate(8)?);
    // SAFETY: both buffers have that many bytes, and are freed in the stream's order.
    let copy = || unsafe { stream.copy(into.address(), bounce.address(), BYTES) };
    let time = |work: &dyn Fn() -> Result<()>| -> Result<Duration> {
        // This keeps the GPU busy while the host queues the rest, so that no time of the host's is counted.
        (0..4).try_for_each(|_| copy())?;
        let start = Event::timed(stream)?;
        work()?;
        let end = Event::timed(stream)?;
        stream.synchronize()?;
        end.since(&start)
    };

    println!("alignment  unpack_us  copy_us  of the copy's speed");
    for alignment in [16, 8, 4, 2, 1] {
        let words = queue(alignment % 16);
        let queue = allocate(size_of_val(&words[..]))?;
        // SAFETY: both hold that many bytes.
        unsafe { stream.copy_now(queue.address(), words.as_ptr() as u64, size_of_val(&words[..])) }?;
        let slices: [Slice; SLICES] = std::array::from_fn(|row| Slice {
            queue: queue.address(),
            head: row as u64,
            bounce: bounce.address(),
            bounce_bytes: (BYTES + PAGE) as u64,
            into: into.address() + (row * PAGES * PAGE) as u64,
            into_bytes: (PAGES * PAGE) as u64,
        });
        // SAFETY: all of it is freed in the stream's order.
        let gather = || unsafe { unpack(stream, &slices, refused.address()) };
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            times[0].push(time(&gather)?);
            times[1].push(time(&copy)?);
        }
        let [ours, copy] = times.map(|mut times| times.select_nth_unstable(ROUNDS / 2).1.as_secs_f64() * 1e6);
        println!("{alignment:9}  {ours:9.1}  {copy:7.1}  {:.0}%", 100.0 * copy / ours);
    }
    Ok(())
}
