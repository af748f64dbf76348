//! A clock cheap enough to read on every call. Turning its ticks into times is left to whoever looks.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

/// A moment, as the processor's cycle counter has it, or in nanoseconds where that counter is not steady.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticks(pub(crate) u64);

struct Origin {
    instant: Instant,
    time: SystemTime,
    /// The counter's value then, if it is steady.
    cycles: Option<u64>,
}

static ORIGIN: LazyLock<Origin> = LazyLock::new(|| {
    let (cycles, (instant, time)) = together(counter::read, || (Instant::now(), SystemTime::now()));
    Origin { instant, time, cycles: counter::is_steady().then_some(cycles) }
});

/// The origin's `cycles` in one word, for calls to read. Zero until it is known, and if there is none.
static FIRST_CYCLE: AtomicU64 = AtomicU64::new(0);

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod counter {
    use std::arch::x86_64::{__cpuid, _rdtsc};

    pub fn is_steady() -> bool {
        const POWER_LEAF: u32 = 0x8000_0007;
        __cpuid(0x8000_0000).eax >= POWER_LEAF && __cpuid(POWER_LEAF).edx >> 8 & 1 == 1
    }

    #[inline]
    pub fn read() -> u64 {
        // SAFETY: every x86-64 processor has this instruction, and it touches no memory.
        unsafe { _rdtsc() }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod counter {
    pub fn is_steady() -> bool {
        false
    }

    pub fn read() -> u64 {
        0
    }
}

impl Ticks {
    /// This moment. It is never zero, which records use for "not yet".
    #[inline]
    pub fn now() -> Self {
        match FIRST_CYCLE.load(Relaxed) {
            0 => Self::from_the_origin(),
            first => Self(counter::read().saturating_sub(first) + 1),
        }
    }

    /// For the first reading, and for all where the counter is not steady.
    #[inline(never)]
    fn from_the_origin() -> Self {
        let Origin { instant, cycles, .. } = *ORIGIN;
        let Some(first) = cycles else { return Self(instant.elapsed().as_nanos() as u64 + 1) };
        FIRST_CYCLE.store(first, Relaxed);
        Self(counter::read().saturating_sub(first) + 1)
    }

    /// In nanoseconds since 1970, as dumps have times.
    pub fn unix_ns(self) -> u64 {
        Calendar::now().unix_ns(self)
    }

    /// The ticks from `earlier` to this.
    #[inline]
    pub fn since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

/// Two clocks at one moment. The closest of a few tries counts, since the thread may be interrupted in one.
fn together<T>(ticks: impl Fn() -> u64, other: impl Fn() -> T) -> (u64, T) {
    let tries = [(); 3].map(|()| (ticks(), other(), ticks()));
    let best = tries.into_iter().min_by_key(|(before, _, after)| after.wrapping_sub(*before));
    best.map(|(before, other, after)| (before.midpoint(after), other)).expect("there are three tries")
}

/// Turns ticks into times, at the rate that the counter has run so far.
#[derive(Debug, Clone, Copy)]
pub struct Calendar {
    pub(crate) nanos_per_tick: f64,
}

impl Calendar {
    /// The calendar for all ticks up to now.
    pub fn now() -> Self {
        let (ticks, elapsed) = together(|| Ticks::now().0, || ORIGIN.instant.elapsed());
        Self { nanos_per_tick: elapsed.as_nanos() as f64 / ticks as f64 }
    }

    /// How long a number of ticks is.
    pub fn duration(self, ticks: u64) -> Duration {
        Duration::from_nanos((ticks as f64 * self.nanos_per_tick) as u64)
    }

    pub(crate) fn time(self, at: Ticks) -> SystemTime {
        ORIGIN.time + self.duration(at.0)
    }

    /// In nanoseconds since 1970, as dumps have times.
    pub fn unix_ns(self, at: Ticks) -> u64 {
        self.time(at).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
    }
}
