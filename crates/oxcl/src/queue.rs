//! Lets a communicator's collectives run one at a time, in the order made.
//!
//! A blocking call takes a number and runs on its own thread when the number comes up. An asynchronous one
//! leaves a job, for the progress thread or for whoever waits for it first.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use oxcl_core::lock;

struct Waiting<J> {
    jobs: VecDeque<(u64, J)>,
    stopping: bool,
}

pub(crate) struct Queue<J> {
    next: AtomicU64,
    serving: AtomicU64,
    /// Threads that wait for a number to come up.
    sleepers: AtomicUsize,
    waiting: Mutex<Waiting<J>>,
    advanced: Condvar,
    submitted: Condvar,
}

/// The right to run collective `seq`. Dropping it lets the next one run.
pub(crate) struct Ticket<'a, J> {
    queue: &'a Queue<J>,
    seq: u64,
}

impl<J> Queue<J> {
    pub fn new() -> Self {
        Self {
            next: AtomicU64::new(0),
            serving: AtomicU64::new(0),
            sleepers: AtomicUsize::new(0),
            waiting: Mutex::new(Waiting { jobs: VecDeque::new(), stopping: false }),
            advanced: Condvar::new(),
            submitted: Condvar::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.next.load(SeqCst) == self.serving.load(SeqCst)
    }

    /// Takes the next number and waits for it. The calls ahead all end by their own deadlines.
    ///
    /// `look_up` is called with the number before each sleep, and says how long that may be.
    #[inline]
    pub fn enter(&self, look_up: impl FnMut(u64) -> Duration) -> Ticket<'_, J> {
        self.wait_for(self.next.fetch_add(1, Relaxed), look_up)
    }

    /// Waits until the calls made so far have ended, without taking a number.
    pub fn drain(&self, look_up: impl FnMut(u64) -> Duration) {
        self.sleep_until(self.next.load(SeqCst), look_up);
    }

    #[inline]
    fn wait_for(&self, seq: u64, look_up: impl FnMut(u64) -> Duration) -> Ticket<'_, J> {
        if self.serving.load(SeqCst) != seq {
            self.sleep_until(seq, look_up);
        }
        Ticket { queue: self, seq }
    }

    #[cold]
    fn sleep_until(&self, seq: u64, mut look_up: impl FnMut(u64) -> Duration) {
        // Pairs with `Ticket::drop`: either it sees a sleeper, or we see the new number.
        self.sleepers.fetch_add(1, SeqCst);
        while self.serving.load(SeqCst) < seq {
            let nap = look_up(seq);
            _ = self
                .advanced
                .wait_timeout_while(lock(&self.waiting), nap, |_| self.serving.load(SeqCst) < seq);
        }
        self.sleepers.fetch_sub(1, Relaxed);
    }

    /// Leaves `job` under the next number, which is returned.
    pub fn submit(&self, job: J) -> u64 {
        let mut waiting = lock(&self.waiting);
        let seq = self.next.fetch_add(1, Relaxed);
        waiting.jobs.push_back((seq, job));
        drop(waiting);
        self.submitted.notify_one();
        seq
    }

    /// The oldest job, if its number has come up and is at most `last`.
    pub fn take_ready(&self, last: u64) -> Option<(Ticket<'_, J>, J)> {
        let ready = |(seq, _): &mut (u64, J)| *seq <= last && *seq == self.serving.load(SeqCst);
        let (seq, job) = lock(&self.waiting).jobs.pop_front_if(ready)?;
        Some((Ticket { queue: self, seq }, job))
    }

    /// Waits for a job whose number has come up. `None` once the queue is stopped and empty.
    pub fn take(&self) -> Option<(Ticket<'_, J>, J)> {
        loop {
            let woken =
                self.submitted.wait_while(lock(&self.waiting), |all| all.jobs.is_empty() && !all.stopping);
            let seq = woken.unwrap_or_else(PoisonError::into_inner).jobs.front()?.0;
            self.sleep_until(seq, |_| Duration::MAX);
            if let Some(ready) = self.take_ready(seq) {
                return Some(ready);
            }
        }
    }

    pub fn stop(&self) {
        lock(&self.waiting).stopping = true;
        self.submitted.notify_all();
    }
}

impl<J> Drop for Ticket<'_, J> {
    #[inline]
    fn drop(&mut self) {
        self.queue.serving.store(self.seq + 1, SeqCst);
        if self.queue.sleepers.load(SeqCst) > 0 {
            drop(lock(&self.queue.waiting));
            self.queue.advanced.notify_all();
        }
    }
}
