//! Counts, sizes and a histogram of times, for each kind of call.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use oxcl_core::CallKind;

use crate::{Calendar, bump, dump};

/// Each doubling of the time has 2^3 buckets, so the middle of one is within 1/16 of all that it holds.
const FINE_BITS: u32 = 3;
const BUCKETS: usize = 64 << FINE_BITS;

#[inline]
fn bucket(time: u64) -> usize {
    let coarse = (time | 1 << FINE_BITS).ilog2() - FINE_BITS;
    ((coarse as usize) << FINE_BITS) + (time >> coarse) as usize
}

fn middle(bucket: usize) -> u64 {
    let coarse = (bucket >> FINE_BITS).saturating_sub(1);
    ((bucket - (coarse << FINE_BITS)) as u64) << coarse | (1 << coarse) >> 1
}

/// One kind of call. One thread at a time counts, and one thread at a time adds times.
#[repr(C)]
pub(crate) struct Tally {
    count: AtomicU64,
    bytes: AtomicU64,
    total: AtomicU64,
    least: AtomicU64,
    most: AtomicU64,
    buckets: [AtomicU64; BUCKETS],
}

impl Tally {
    #[cold]
    fn new() -> Box<Self> {
        let (count, bytes, total, most) = Default::default();
        let buckets = [const { AtomicU64::new(0) }; BUCKETS];
        Box::new(Self { count, bytes, total, least: AtomicU64::new(u64::MAX), most, buckets })
    }

    #[inline]
    pub fn count(&self, bytes: u64) {
        bump(&self.count, 1);
        bump(&self.bytes, bytes);
    }

    /// Adds a time: in ticks for a host call, and in nanoseconds for a device call.
    #[inline]
    pub fn time(&self, took: u64) {
        bump(&self.total, took);
        if took < self.least.load(Relaxed) {
            self.least.store(took, Relaxed);
        }
        if took > self.most.load(Relaxed) {
            self.most.store(took, Relaxed);
        }
        bump(&self.buckets[bucket(took) % BUCKETS], 1);
    }

    fn summary(&self, kind: CallKind, device: bool, nanos_per_unit: f64) -> dump::Statistics {
        let buckets = self.buckets.each_ref().map(|bucket| bucket.load(Relaxed));
        let [count, bytes, total, least, most] =
            [&self.count, &self.bytes, &self.total, &self.least, &self.most].map(|cell| cell.load(Relaxed));
        let (timed, least) = (buckets.iter().sum::<u64>(), least.min(most));
        let nanos = |units: u64| (units as f64 * nanos_per_unit) as u64;
        let percentile = |percent: u64| {
            let mut left = (timed * percent).div_ceil(100);
            let reached = buckets.iter().position(|&calls| {
                left = left.saturating_sub(calls);
                left == 0
            });
            nanos(reached.map_or(most, middle).clamp(least, most))
        };
        dump::Statistics {
            kind: kind.name().to_owned(),
            device,
            count,
            bytes,
            timed,
            total_ns: nanos(total),
            min_ns: nanos(least),
            mean_ns: nanos(total / timed.max(1)),
            max_ns: nanos(most),
            p50_ns: percentile(50),
            p90_ns: percentile(90),
            p99_ns: percentile(99),
        }
    }
}

/// A tally for each kind of call and of memory, from the first such call on.
pub(crate) struct Tallies([OnceLock<Box<Tally>>; 2 * CallKind::ALL.len()]);

impl Tallies {
    pub fn new() -> Self {
        Self([const { OnceLock::new() }; _])
    }

    pub fn place(kind: CallKind, device: bool) -> usize {
        2 * kind as usize + usize::from(device)
    }

    #[inline]
    pub fn is_for_device(place: usize) -> bool {
        place % 2 == 1
    }

    #[inline]
    pub fn get(&self, place: usize) -> &Tally {
        self.0[place].get_or_init(Tally::new)
    }

    pub fn summaries(&self, calendar: Calendar) -> impl Iterator<Item = dump::Statistics> {
        self.0.iter().enumerate().filter_map(move |(place, tally)| {
            let device = Self::is_for_device(place);
            let unit = if device { 1.0 } else { calendar.nanos_per_tick };
            Some(tally.get()?.summary(CallKind::ALL[place / 2], device, unit))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_close_to_those_of_the_sorted_times() {
        let tally = Tally::new();
        let mut times: Vec<_> = (0..10_000).map(|call| oxcl_core::mix(1, call) >> (30 + call % 30)).collect();
        times.iter().for_each(|&time| tally.time(time));
        times.sort_unstable();
        let found = tally.summary(CallKind::Barrier, false, 1.0);
        for (found, exact) in [(found.p50_ns, 4999), (found.p90_ns, 8999), (found.p99_ns, 9899)] {
            assert!(found.abs_diff(times[exact]) <= times[exact] / 16, "{found} for {}", times[exact]);
        }
        let mean = times.iter().sum::<u64>() / 10_000;
        assert_eq!((found.min_ns, found.mean_ns, found.max_ns), (times[0], mean, times[9999]));
        assert!(bucket(u64::MAX) < BUCKETS);
    }
}
