//! The memory that a program has registered with one communicator, which tuner rules can ask about.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use oxcl_core::lock;

#[derive(Default)]
pub struct Registered {
    /// How many registrations each start and end has. They may overlap.
    ranges: Mutex<BTreeMap<(usize, usize), usize>>,
    /// No range is longer. This bounds a search, and spares the lock where nothing was ever registered.
    longest: AtomicUsize,
}

impl Registered {
    pub fn add(&self, range: &Range<usize>) {
        *lock(&self.ranges).entry((range.start, range.end)).or_default() += 1;
        self.longest.fetch_max(range.len(), Relaxed);
    }

    pub fn remove(&self, range: &Range<usize>) {
        let (mut ranges, key) = (lock(&self.ranges), (range.start, range.end));
        if let Some(count @ 2..) = ranges.remove(&key) {
            ranges.insert(key, count - 1);
        }
    }

    /// Whether one registration holds all of `range`, which is not empty.
    #[inline]
    pub fn holds(&self, range: Range<usize>) -> bool {
        let longest = self.longest.load(Relaxed);
        let candidates = (range.end.saturating_sub(longest), 0)..=(range.start, usize::MAX);
        range.len() <= longest
            && lock(&self.ranges).range(candidates).rev().any(|(&(_, end), _)| end >= range.end)
    }
}
