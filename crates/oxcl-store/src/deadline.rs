//! Deadlines, and the pauses between attempts to meet one.

use std::time::{Duration, Instant};

const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Deadline(Instant);

impl Deadline {
    /// Any `timeout` is valid, `Duration::MAX` included.
    pub fn after(timeout: Duration) -> Self {
        Self(Instant::now() + timeout.min(CENTURY))
    }

    pub fn left(self) -> Duration {
        self.0.saturating_duration_since(Instant::now())
    }

    pub fn has_passed(self) -> bool {
        self.left().is_zero()
    }
}

/// Exponential back-off with jitter. It grows gently, because a rank that oversleeps delays the whole job.
pub struct Backoff(Duration);

impl Backoff {
    pub fn new() -> Self {
        Self(Duration::from_millis(1))
    }

    /// Sleeps before the next attempt. False if there is no time for one.
    pub fn pause(&mut self, deadline: Deadline) -> bool {
        std::thread::sleep(self.0.mul_f64(0.5 + fastrand::f64() / 2.0).min(deadline.left()));
        self.0 = self.0.mul_f64(1.2).min(Duration::from_millis(500));
        !deadline.has_passed()
    }
}
