//! Whether a communicator has failed, and why.
//!
//! An executor's cause is only a suspicion: it ends this rank's waits at once, and the watchdog turns it into
//! the verdict that all ranks give. The first verdict stands for ever.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use oxcl_core::{Cause, Error, Fault, Signature, lock};
use oxcl_trace::dump::{Failure, Reason, Shape};
use oxcl_trace::{Ticks, files};
use oxcl_transport::Doorbell;

/// The wait for a verdict, which the watchdog ends much sooner. It is counted in naps, so that a rank which
/// is frozen meanwhile still hears the verdict when it wakes.
const NAPS: u32 = 50;
const NAP: Duration = Duration::from_millis(100);

#[derive(Default)]
struct State {
    /// The first call that failed.
    call: Option<Signature>,
    since: Option<Ticks>,
    /// Whether an error has waited for the dump.
    dumped: bool,
    suspicion: Option<Cause>,
    verdict: Option<Cause>,
    /// Wakes the watchdog, for as long as a verdict can be expected of it.
    watchdog: Option<Arc<Doorbell>>,
    loss: Option<(Cause, Instant)>,
    listeners: Vec<Box<dyn FnOnce() + Send>>,
}

/// Whether a communicator has failed, and why.
pub struct Health {
    rank: usize,
    failed: AtomicBool,
    has_loss: AtomicBool,
    state: Mutex<State>,
    settled: Condvar,
}

impl Health {
    pub(crate) fn new(rank: usize) -> Self {
        let (failed, has_loss, state, settled) = Default::default();
        Self { rank, failed, has_loss, state, settled }
    }

    /// Whether every wait must end.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failed.load(Acquire)
    }

    /// Runs `listener` when the communicator fails, on whichever thread finds out; at once if it has.
    ///
    /// It must not block, and must not hold the [`Context`](crate::Context), which would then never be freed.
    pub fn on_failure(&self, listener: impl FnOnce() + Send + 'static) {
        let mut state = lock(&self.state);
        if !self.has_failed() {
            return state.listeners.push(Box::new(listener));
        }
        drop(state);
        listener();
    }

    /// Fails the communicator on a suspicion, unless it has failed already. Never blocks.
    #[cold]
    pub fn report(&self, call: Option<Signature>, cause: Cause) {
        let mut state = lock(&self.state);
        if !self.has_failed() {
            (state.call, state.suspicion) = (call, Some(cause));
            state.watchdog.iter().for_each(|watchdog| watchdog.ring());
            self.end_waits(state);
        }
    }

    fn end_waits(&self, mut state: MutexGuard<'_, State>) {
        state.since.get_or_insert_with(Ticks::now);
        self.failed.store(true, Release);
        let listeners = std::mem::take(&mut state.listeners);
        drop(state);
        listeners.into_iter().for_each(|listener| listener());
    }

    /// The cause so far, for an executor that stops because the communicator has failed. Never blocks.
    #[inline]
    pub fn check(&self) -> Result<(), Cause> {
        if self.has_failed() { self.cause_so_far().map_or(Ok(()), Err) } else { Ok(()) }
    }

    #[cold]
    fn cause_so_far(&self) -> Option<Cause> {
        let state = lock(&self.state);
        state.verdict.as_ref().or(state.suspicion.as_ref()).cloned()
    }

    /// Reports `cause`, waits briefly for the verdict, and gives the error for `call`.
    #[cold]
    pub fn fail(&self, call: Option<Signature>, cause: Cause) -> Error {
        self.report(call, cause.clone());
        let mut state = lock(&self.state);
        state.call = state.call.or(call);
        for _ in 0..NAPS {
            let awaited = |state: &mut State| state.verdict.is_none() && state.watchdog.is_some();
            let woken = self.settled.wait_timeout_while(state, NAP, awaited);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        let suspicion = state.suspicion.clone().unwrap_or(cause);
        let cause = state.verdict.get_or_insert(suspicion).clone();
        let mut fault = Fault::new(self.rank, state.call, cause);
        let is_first = !std::mem::replace(&mut state.dumped, true);
        drop(state);
        // The program may well end on this error, and without running its exit handlers.
        if is_first {
            files::write(Reason::Failure);
        }
        fault.context = Some(oxcl_trace::training::current().to_string()).filter(|text| !text.is_empty());
        Error::Fault(Arc::new(fault))
    }

    /// The communicator's error, if it has failed.
    #[inline]
    pub fn result(&self) -> Result<(), Error> {
        self.check().map_err(|cause| self.fail(None, cause))
    }

    /// What has been known for `age`, but is no failure until somebody depends on it: that ranks have died,
    /// or that all others have left.
    pub fn loss(&self, age: Duration) -> Option<Cause> {
        let state = self.has_loss.load(Acquire).then(|| lock(&self.state))?;
        state.loss.as_ref().filter(|(_, since)| since.elapsed() >= age).map(|(cause, _)| cause.clone())
    }

    /// Makes do with this rank's own suspicion from now on, so that nothing waits for other ranks.
    pub fn stop_waiting(&self) {
        lock(&self.state).watchdog = None;
        self.settled.notify_all();
    }

    pub(crate) fn expect_verdicts(&self, watchdog: Arc<Doorbell>) {
        lock(&self.state).watchdog = Some(watchdog);
    }

    pub(crate) fn suspicion(&self) -> Option<(Option<Signature>, Cause)> {
        let state = self.has_failed().then(|| lock(&self.state))?;
        Some((state.call, state.suspicion.clone()?))
    }

    /// The failure so far, for the dump of a communicator of `ranks` ranks.
    pub(crate) fn failure(&self, ranks: usize) -> Option<Failure> {
        let state = self.has_failed().then(|| lock(&self.state))?;
        let cause = state.verdict.as_ref().or(state.suspicion.as_ref())?;
        let mut failure = Failure::new(cause, ranks, state.since?.unix_ns(), state.verdict.is_some());
        (failure.call, failure.seq) = state.call.map(|call| (Shape::of(&call, ranks), call.seq)).unzip();
        Some(failure)
    }

    pub(crate) fn note_loss(&self, cause: Cause) {
        lock(&self.state).loss.get_or_insert_with(|| (cause, Instant::now()));
        self.has_loss.store(true, Release);
    }

    /// Fails the communicator with the ranks' verdict.
    pub(crate) fn settle(&self, verdict: Cause) {
        let mut state = lock(&self.state);
        state.verdict.get_or_insert(verdict);
        self.settled.notify_all();
        self.end_waits(state);
        files::write_soon(Reason::Failure);
    }
}
