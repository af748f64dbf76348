//! Where the outcome of an asynchronous call is left for whoever waits.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::Waker;
use std::time::Duration;

use oxcl_core::{Result, lock};

/// What a finished call has to tell.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rank that a receive got its message from.
    pub source: Option<usize>,
}

#[derive(Default)]
struct State {
    outcome: Option<Result<Status>>,
    waker: Option<Waker>,
    /// Buffers whose handle was dropped while the call could still touch them.
    orphans: Option<Box<dyn Send>>,
    /// Whether a thread has slept on it. Waking costs a system call even if none has.
    awaited: bool,
}

/// The program's code that is due once a call has finished. Dropping this runs it.
pub(crate) struct Aftermath {
    waker: Option<Waker>,
    orphans: Option<Box<dyn Send>>,
}

impl Drop for Aftermath {
    fn drop(&mut self) {
        let run = || (drop(self.orphans.take()), self.waker.take().map(Waker::wake));
        // A panic in the program's code must not take down the thread that others' calls depend on.
        _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run));
    }
}

/// The outcome of one call, once there is one.
#[derive(Default)]
pub struct Completion {
    state: Mutex<State>,
    changed: Condvar,
}

impl Completion {
    /// A call that has not finished.
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    /// Finishes the call. Nothing may touch its buffers afterwards. The first outcome stands.
    ///
    /// This runs the program's waker and destructors, so hold no lock that they could want.
    pub fn finish(&self, outcome: Result<Status>) {
        drop(self.settle(outcome));
    }

    /// Finishes the call, but leaves running the program's code to whoever drops the result.
    pub(crate) fn settle(&self, outcome: Result<Status>) -> Option<Aftermath> {
        let mut state = lock(&self.state);
        state.outcome.get_or_insert(outcome);
        let (waker, orphans, awaited) = (state.waker.take(), state.orphans.take(), state.awaited);
        drop(state);
        if awaited {
            self.changed.notify_all();
        }
        (waker.is_some() || orphans.is_some()).then(|| Aftermath { waker, orphans })
    }

    /// The outcome, or `None` after arranging for `waker` to be woken when there is one.
    pub fn poll(&self, waker: Option<&Waker>) -> Option<Result<Status>> {
        let mut state = lock(&self.state);
        if state.outcome.is_none() && waker.is_some() {
            state.waker = waker.cloned();
        }
        state.outcome.clone()
    }

    /// Whether there is an outcome.
    pub(crate) fn is_finished(&self) -> bool {
        lock(&self.state).outcome.is_some()
    }

    /// Takes the outcome, which leaves this ready for another call.
    pub(crate) fn recycle(&self) -> Option<Result<Status>> {
        std::mem::take(&mut *lock(&self.state)).outcome
    }

    /// The outcome, if there is one within `timeout`.
    pub fn wait(&self, timeout: Duration) -> Option<Result<Status>> {
        let mut state = lock(&self.state);
        if state.outcome.is_some() {
            return state.outcome.clone();
        }
        state.awaited = true;
        let woken = self.changed.wait_timeout_while(state, timeout, |state| state.outcome.is_none());
        woken.unwrap_or_else(PoisonError::into_inner).0.outcome.clone()
    }

    /// Keeps `buffers` alive until the call has finished.
    pub fn adopt(&self, buffers: Box<dyn Send>) {
        let mut state = lock(&self.state);
        if state.outcome.is_none() {
            state.orphans = Some(buffers);
        }
    }
}
