//! A clock cheap enough to read on every call. Turning its ticks into times is left to whoever looks.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

/// A moment, as the processor's cycle counter has it, or in nanoseconds where that counter is not steady.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ticks(pub(crate) u64);

struct Origin {
    instant: Instant,
    time: SystemTime,
    /// The counter's value then, if it is steady.
    cycles: Option<u64>,
}

static ORIGIN: LazyLock<Origin> = LazyLock::new(|| {
    let steady = counter::is_steady();
    Origin { instant: Instant::now(), cycles: steady.then(counter::read), time: SystemTime::now() }
});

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
        let origin = &*ORIGIN;
        let ticks = match origin.cycles {
            Some(cycles) => counter::read().saturating_sub(cycles),
            None => origin.instant.elapsed().as_nanos() as u64,
        };
        Self(ticks + 1)
    }

    /// In nanoseconds since 1970, as dumps have times.
    pub fn unix_ns(self) -> u64 {
        Self::calendar()(self.0).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
    }

    /// A function from ticks to times, at the rate that the counter has run so far.
    pub(crate) fn calendar() -> impl Fn(u64) -> SystemTime {
        let seconds_per_tick = ORIGIN.instant.elapsed().as_secs_f64() / Self::now().0 as f64;
        move |ticks| ORIGIN.time + Duration::from_secs_f64(ticks as f64 * seconds_per_tick)
    }
}
