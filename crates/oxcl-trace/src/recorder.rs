//! All that is noted of every call: its record, its statistics, and whether it was slow.
//!
//! One thread at a time writes. A call takes no lock, no atomic instruction and no allocation, except that the
//! first of each kind allocates its histogram.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use oxcl_core::{Signature, lock, mix};

use crate::statistics::Tallies;
use crate::{Calendar, CallRing, Entry, SlowReporter, Ticks, dump, size_of_call};

const LIKE_BITS: u32 = 8;
/// The places that one signature may have.
const WAYS: usize = 4;
/// Calls before their usual time counts as known. It is a mean over about as many.
const WARM_UP: u64 = 16;

/// The usual time, once one more call has been `seen`.
#[inline]
fn next_usual(seen: u64, usual: u64, took: u64) -> u64 {
    // One outlier must not hide the next, so it counts for little.
    let capped = took.min(4 * usual + WARM_UP);
    if seen < WARM_UP / 2 { took } else { (usual * (WARM_UP - 1) + capped) / WARM_UP }
}

/// What calls with one signature have in common.
#[derive(Default)]
struct Like {
    /// The signature, less its number.
    key: [AtomicU64; 2],
    bytes: AtomicU64,
    /// Its place among the tallies.
    place: AtomicU64,
    /// Zero while nothing is here.
    seen: AtomicU64,
    usual_ticks: AtomicU64,
}

impl Like {
    #[inline]
    fn is_for(&self, words: [u64; 3]) -> bool {
        self.key[0].load(Relaxed) == words[1]
            && self.key[1].load(Relaxed) == words[2]
            && self.seen.load(Relaxed) > 0
    }
}

#[inline]
fn home(words: [u64; 3]) -> usize {
    (mix(words[2], words[1]) >> (64 - LIKE_BITS)) as usize
}

/// A ring of calls, with the statistics of all that have passed through it.
pub struct Recorder {
    ring: CallRing,
    likes: Box<[Like; 1 << LIKE_BITS]>,
    /// By signature, how many device calls have been timed, and their usual nanoseconds.
    device_likes: Mutex<HashMap<[u64; 2], (u64, u64)>>,
    tallies: Tallies,
    ranks: usize,
    slow: Arc<SlowReporter>,
}

impl Deref for Recorder {
    type Target = CallRing;

    #[inline]
    fn deref(&self) -> &CallRing {
        &self.ring
    }
}

impl Recorder {
    /// For calls among `ranks` ranks.
    pub fn new(ranks: usize, slow: Arc<SlowReporter>) -> Self {
        let likes = Box::new(std::array::from_fn(|_| Like::default()));
        Self {
            ring: CallRing::default(),
            likes,
            device_likes: Mutex::default(),
            tallies: Tallies::new(),
            ranks,
            slow,
        }
    }

    /// Records that the newest call, which was begun with `words` at `started`, has succeeded.
    #[inline(always)]
    pub fn finish(&self, words: [u64; 3], started: Ticks) {
        // Loads come first: measured, they cost more after the clock and the stores.
        let like = Some(&self.likes[home(words)]).filter(|like| like.is_for(words));
        let like = like.unwrap_or_else(|| self.find_or_learn(words));
        let [seen, usual, bytes, place] =
            [&like.seen, &like.usual_ticks, &like.bytes, &like.place].map(|cell| cell.load(Relaxed));
        let (tally, least) = (self.tallies.get(place as usize), self.slow.least_ticks());
        let now = Ticks::now();
        tally.count(bytes | self.ring.end(now));
        like.seen.store(seen + 1, Relaxed);
        // A device collective has only been queued. `note_device_time` has its time.
        if Tallies::is_for_device(place as usize) {
            return;
        }
        let took = now.since(started);
        like.usual_ticks.store(next_usual(seen, usual, took), Relaxed);
        tally.time(took);
        if took >= least {
            self.judge(took, (seen >= WARM_UP).then_some(usual));
        }
    }

    /// Signatures with one home share the places around it, or they would keep each other's usual time unknown.
    #[inline(never)]
    fn find_or_learn(&self, words: [u64; 3]) -> &Like {
        let places: [_; WAYS] = std::array::from_fn(|way| &self.likes[home(words) ^ way]);
        if let Some(like) = places.into_iter().find(|like| like.is_for(words)) {
            return like;
        }
        let like = places.into_iter().min_by_key(|like| like.seen.load(Relaxed)).unwrap_or(places[0]);
        self.learn(like, words);
        like
    }

    #[cold]
    fn learn(&self, like: &Like, words: [u64; 3]) {
        let Some(call) = Signature::from_words(words) else { return };
        like.seen.store(0, Relaxed);
        like.key.iter().zip(&words[1..]).for_each(|(cell, &word)| cell.store(word, Relaxed));
        like.bytes.store(size_of_call(&call, self.ranks), Relaxed);
        like.place.store(Tallies::place(call.kind, call.device) as u64, Relaxed);
    }

    #[cold]
    fn judge(&self, took: u64, usual: Option<u64>) {
        let calendar = Calendar::now();
        if let Some(entry) = self.ring.entry(self.ring.begun() - 1) {
            // Such calls have one signature, whatever their sizes.
            let usual = usual.filter(|_| !entry.call.is_pairwise());
            self.slow.judge(&entry, calendar.duration(took), usual.map(|usual| calendar.duration(usual)));
        }
    }

    /// Adds the GPU's time for a device call. Any thread may.
    pub fn note_device_time(&self, entry: &Entry, took: Duration) {
        let (mut likes, [_, key @ ..], nanos) =
            (lock(&self.device_likes), entry.call.to_words(), took.as_nanos() as u64);
        self.tallies.get(Tallies::place(entry.call.kind, true)).time(nanos);
        if likes.len() > 1 << LIKE_BITS {
            likes.clear();
        }
        let like = likes.entry(key).or_default();
        let (seen, usual) = *like;
        *like = (seen + 1, next_usual(seen, usual, nanos));
        drop(likes);
        // The host has seen for itself whether the call passed a threshold.
        if seen >= WARM_UP && !entry.call.is_pairwise() && self.slow.is_below_thresholds(took) {
            self.slow.judge(entry, took, Some(Duration::from_nanos(usual)));
        }
    }

    /// The statistics of each kind of call that has been made.
    pub fn statistics(&self, calendar: Calendar) -> impl Iterator<Item = dump::Statistics> {
        self.tallies.summaries(calendar)
    }
}

#[cfg(test)]
mod tests {
    use oxcl_core::settings::Config;
    use oxcl_core::{CallKind, DataType};

    use super::*;
    use crate::Enqueued;

    #[test]
    fn calls_with_one_home_each_learn_their_usual_time() {
        let recorder = Recorder::new(2, Arc::new(SlowReporter::new(&Config::default(), "", 0, 2)));
        let words = |count| Signature::new(CallKind::AllReduce, DataType::F32, count).to_words();
        let rivals: Vec<_> = (0..).map(words).filter(|&call| home(call) == 7).take(WAYS).collect();
        for &call in rivals.iter().cycle().take(WAYS * 20) {
            let now = Enqueued::now();
            recorder.begin(call, now, now.at);
            recorder.finish(call, now.at);
        }
        assert!(rivals.iter().all(|&call| recorder.find_or_learn(call).seen.load(Relaxed) == 20));
    }

    #[test]
    fn a_device_call_is_an_outlier_only_among_its_like() {
        let slow = Arc::new(SlowReporter::new(&Config::default(), "", 0, 2));
        let recorder = Recorder::new(2, slow.clone());
        let calls =
            [[(1, 5); 20], [(2, 90); 20]].concat().into_iter().chain([(1, 40), (1, 90), (2, 90), (1, 90)]);
        for (seq, (count, milliseconds)) in (0..).zip(calls) {
            let (mut call, enqueued) =
                (Signature::new(CallKind::AllReduce, DataType::F32, count), Enqueued::now());
            (call.seq, call.device) = (seq, true);
            let entry =
                Entry { call, enqueued, started: enqueued.at, ended: None, awaited: None, uneven_bytes: 0 };
            recorder.note_device_time(&entry, Duration::from_millis(milliseconds));
        }
        let found: Vec<_> = slow.recent().into_iter().map(|call| (call.seq, call.level)).collect();
        assert_eq!(found, [41, 43].map(|seq| (seq, "outlier".to_owned())));
    }
}
