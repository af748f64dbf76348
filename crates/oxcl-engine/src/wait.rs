//! How a rank waits: it spins briefly, then gives way to other threads, then sleeps.
//!
//! Every wait ends at its timeout, when the communicator fails, or when the program interrupts it.

use std::time::{Duration, Instant};

use oxcl_core::{Cause, Error};

use crate::{Completion, Context, Status};

/// How often a sleeping call asks whether the program wants it interrupted.
pub const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);

/// Tries before the clock is first read. Most waits of a small call end within these.
const FREE_TRIES: u32 = 64;
const SPIN: Duration = Duration::from_micros(20);
const GIVE_WAY: Duration = Duration::from_micros(1000);
/// Where ranks outnumber cores, one yield may let them all run, so yields are counted and not timed.
const CROWDED_YIELDS: u32 = 32;

/// How long a call may wait without any progress, and what else ends the wait.
#[derive(Debug, Clone, Copy)]
pub struct Patience {
    /// The longest wait.
    pub timeout: Duration,
    /// Asked now and then during a long wait. If it says yes, the communicator is aborted.
    pub interrupt: Option<fn() -> bool>,
    /// Whether the waiting thread is the library's own, which must leave the cores to the program.
    pub background: bool,
}

impl Patience {
    /// Fails if the program wants the wait to end.
    pub fn check_interrupt(&self, rank: usize) -> Result<(), Cause> {
        // A panic counts as a yes, because unwinding from here would free buffers that are still in use.
        match self.interrupt.is_some_and(|interrupted| std::panic::catch_unwind(interrupted).unwrap_or(true))
        {
            true => Err(Cause::Aborted { rank, reason: "interrupted".to_owned() }),
            false => Ok(()),
        }
    }

    /// For a wait on another thread: aborts if the program wants that, and says how long to sleep now.
    pub fn look_up(&self, context: &Context) -> Duration {
        self.check_interrupt(context.rank()).unwrap_or_else(|cause| context.health.report(None, cause));
        self.nap(Duration::MAX)
    }

    /// Sleeps until another thread finishes a call, which it does by that call's own deadline.
    pub fn until_finished(&self, context: &Context, done: &Completion) -> Result<Status, Error> {
        let mut nap = self.nap(Duration::MAX);
        loop {
            match done.wait(nap) {
                Some(outcome) => return outcome,
                None => nap = self.look_up(context),
            }
        }
    }

    /// How long to sleep before looking up, if `left` remains.
    pub fn nap(&self, left: Duration) -> Duration {
        if self.interrupt.is_some() { left.min(INTERRUPT_INTERVAL) } else { left }
    }
}

/// Sleeps for a small part of the time already waited, in a wait that nothing can wake, as for a GPU's write.
pub(crate) fn doze(waited: Duration) {
    std::thread::sleep((waited / 16).clamp(Duration::from_micros(10), Duration::from_millis(1)));
}

/// The state of one wait.
pub struct Waiter<'a> {
    context: &'a Context,
    patience: &'a Patience,
    crowded: bool,
    tries: u32,
    since: Option<Instant>,
    waited: Duration,
}

impl<'a> Waiter<'a> {
    /// `crowded` says that spinning would only keep the awaited rank off the core.
    #[inline]
    pub fn new(context: &'a Context, patience: &'a Patience, crowded: bool) -> Self {
        Self { context, patience, crowded, tries: 0, since: None, waited: Duration::ZERO }
    }

    /// Starts afresh, after some progress.
    #[inline]
    pub fn reset(&mut self) {
        (self.tries, self.since) = (0, None);
    }

    /// How long this wait had lasted when the clock was last read, if it has been.
    #[inline]
    pub fn waited(&self) -> Option<Duration> {
        self.since.map(|_| self.waited)
    }

    /// Reads the clock.
    pub fn catch_up(&mut self) -> Duration {
        self.waited = self.since.get_or_insert_with(Instant::now).elapsed();
        self.waited
    }

    /// Goes straight to sleeping, for a wait that another thread of this process has to end.
    pub fn stop_spinning(&mut self) {
        self.tries = u32::MAX;
    }

    /// Lets a little time pass. Returns how long the caller should sleep, if it is time for that.
    ///
    /// `awaited` names the ranks to blame when the timeout has passed.
    #[inline]
    pub fn pause(&mut self, awaited: impl FnOnce() -> Vec<usize>) -> Result<Option<Duration>, Cause> {
        self.tries = self.tries.saturating_add(1);
        if self.tries < FREE_TRIES && !self.crowded {
            std::hint::spin_loop();
            return Ok(None);
        }
        self.pause_longer(awaited)
    }

    #[inline(never)]
    fn pause_longer(&mut self, awaited: impl FnOnce() -> Vec<usize>) -> Result<Option<Duration>, Cause> {
        let waited = self.catch_up();
        if self.stay_awake(waited) {
            return Ok(None);
        }
        self.context.health.check()?;
        self.patience.check_interrupt(self.context.rank())?;
        match self.patience.timeout.checked_sub(waited) {
            Some(left) => Ok(Some(self.patience.nap(left))),
            None => Err(Cause::Late { ranks: awaited(), waited: self.patience.timeout }),
        }
    }

    fn stay_awake(&self, waited: Duration) -> bool {
        if self.tries == u32::MAX {
            return false;
        }
        if !self.crowded && waited < SPIN {
            // The awaited rank may be on this core's other hardware thread.
            (0..4).for_each(|_| std::hint::spin_loop());
            return true;
        }
        // A thread that yields to a busy one loses a whole time slice, whereas one that is woken runs at once.
        let give_way =
            !self.patience.background && (waited < GIVE_WAY && !self.crowded || self.tries < CROWDED_YIELDS);
        if give_way {
            std::thread::yield_now();
        }
        give_way
    }
}
