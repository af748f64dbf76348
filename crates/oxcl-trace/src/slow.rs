//! Picks out slow calls, keeps the last ones, and logs them at a limited rate.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use oxcl_core::settings::{self, Config};
use oxcl_core::{Ranks, Signature, lock};

use crate::dump::{Shape, SlowCall};
use crate::{Entry, Ticks, is_collective};

/// An outlier takes this many times as long as like calls usually do,
const OUTLIER_FACTOR: u32 = 10;
/// and longer than a busy machine may keep a thread waiting.
const OUTLIER_LEAST: Duration = Duration::from_millis(20);
/// The time between two lines of one level.
const QUIET: Duration = Duration::from_secs(10);
const KEPT: usize = 64;
/// No counter that [`Ticks`] reads is slower.
const MOST_NANOS_PER_TICK: u64 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Level {
    Outlier,
    Slow,
    VerySlow,
}

#[derive(Default)]
struct State {
    name: String,
    slow: Duration,
    recent: VecDeque<SlowCall>,
    /// By level: when the last line was logged, and how many have been held back since.
    logged: [(Option<Instant>, u64); 3],
}

/// One communicator's slow calls. It also keeps the communicator's name, which chooses a threshold.
pub struct SlowReporter {
    rank: usize,
    ranks: usize,
    /// By the start of the name. The first fits any.
    thresholds: Vec<(String, Duration)>,
    very_slow: Duration,
    least_ticks: AtomicU64,
    state: Mutex<State>,
}

impl SlowReporter {
    /// For `rank` of `ranks`, in the communicator called `name`.
    pub fn new(config: &Config, name: &str, rank: usize, ranks: usize) -> Self {
        let mut thresholds = vec![(String::new(), config.get(&settings::SLOW_CALL))];
        thresholds.extend(config.get(&settings::SLOW_CALL_BY_NAME));
        let (very_slow, (least_ticks, state)) = (config.get(&settings::VERY_SLOW_CALL), Default::default());
        let reporter = Self { rank, ranks, thresholds, very_slow, least_ticks, state };
        reporter.rename(name);
        reporter
    }

    /// The communicator's name.
    pub fn name(&self) -> String {
        lock(&self.state).name.clone()
    }

    /// Changes it.
    pub fn rename(&self, name: &str) {
        let fitting = self.thresholds.iter().filter(|(prefix, _)| name.starts_with(prefix));
        let slow = fitting.max_by_key(|(prefix, _)| prefix.len()).unwrap_or(&self.thresholds[0]).1;
        let least = slow.min(self.very_slow).min(OUTLIER_LEAST);
        self.least_ticks.store(least.as_nanos() as u64 / MOST_NANOS_PER_TICK, Relaxed);
        let mut state = lock(&self.state);
        (state.name, state.slow) = (name.to_owned(), slow);
    }

    /// No shorter call is worth judging.
    #[inline]
    pub fn least_ticks(&self) -> u64 {
        self.least_ticks.load(Relaxed)
    }

    /// From when on a call that still waits deserves [`SlowReporter::still_waiting`].
    pub fn very_slow(&self) -> Duration {
        self.very_slow
    }

    pub(crate) fn is_below_thresholds(&self, took: Duration) -> bool {
        took < lock(&self.state).slow.min(self.very_slow)
    }

    /// Notes a call that has ended, if it was slow. `usual` is the time of like calls.
    pub fn judge(&self, entry: &Entry, took: Duration, usual: Option<Duration>) {
        let (mut state, call) = (lock(&self.state), &entry.call);
        let stands_out = |usual| took >= OUTLIER_LEAST.max(usual * OUTLIER_FACTOR);
        let (level, word) = match () {
            // A receive may well be posted long before its message is due.
            () if took >= self.very_slow && is_collective(call.kind) => (Level::VerySlow, "very-slow"),
            () if took >= state.slow => (Level::Slow, "slow"),
            () if usual.is_some_and(stands_out) => (Level::Outlier, "outlier"),
            () => return,
        };
        if state.recent.len() == KEPT {
            state.recent.pop_front();
        }
        let mut shape = Shape::of(call, self.ranks);
        shape.bytes |= entry.uneven_bytes;
        state.recent.push_back(SlowCall {
            level: word.to_owned(),
            seq: call.seq,
            call: shape,
            time: Ticks::now().unix_ns(),
            took_ns: took.as_nanos() as u64,
            usual_ns: usual.map(|usual| usual.as_nanos() as u64),
            awaited: entry.awaited.map(|(rank, _)| rank),
            step: entry.enqueued.step(),
        });
        drop(state);
        let usual = usual.map_or(String::new(), |usual| format!(", where like calls take {usual:.1?}"));
        let awaited = entry.awaited.map(|(rank, waited)| format!("; it waited {waited:.1?} for rank {rank}"));
        self.log(level, format_args!("{call} took {took:.1?}{usual}{}", awaited.unwrap_or_default()));
    }

    /// Warns of a call that has not ended.
    pub fn still_waiting(&self, call: &Signature, waited: Duration, ranks: &[usize]) {
        let whom = if ranks.is_empty() { String::new() } else { format!(" for {}", Ranks(ranks)) };
        self.log(Level::VerySlow, format_args!("{call} has been waiting {waited:.1?}{whom}"));
    }

    fn log(&self, level: Level, what: std::fmt::Arguments<'_>) {
        let mut state = lock(&self.state);
        let (last, held_back) = &mut state.logged[level as usize];
        if last.is_some_and(|last| last.elapsed() < QUIET) {
            return *held_back += 1;
        }
        *last = Some(Instant::now());
        let others = match std::mem::take(held_back) {
            0 => String::new(),
            calls => format!("; {calls} more since the last such line"),
        };
        let line = format!("{what} [rank {} of {:?}{others}]", self.rank, state.name);
        drop(state);
        match level {
            Level::VerySlow => oxcl_core::warn!(target: "oxcl::slow", "{line}"),
            _ => oxcl_core::info!(target: "oxcl::slow", "{line}"),
        }
    }

    /// The last slow calls, oldest first.
    pub fn recent(&self) -> Vec<SlowCall> {
        lock(&self.state).recent.iter().cloned().collect()
    }
}
