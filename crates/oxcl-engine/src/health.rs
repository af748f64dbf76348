//! Whether a communicator has failed. The first cause stands for ever.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use oxcl_core::{Cause, Error, Fault, Signature, lock};

#[derive(Default)]
struct State {
    first: Option<(Option<Signature>, Cause)>,
    listeners: Vec<Box<dyn FnOnce() + Send>>,
}

/// Whether a communicator has failed, and why.
pub struct Health {
    rank: usize,
    failed: AtomicBool,
    state: Mutex<State>,
}

impl Health {
    pub(crate) fn new(rank: usize) -> Self {
        Self { rank, failed: AtomicBool::new(false), state: Mutex::default() }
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
        if state.first.is_none() {
            return state.listeners.push(Box::new(listener));
        }
        drop(state);
        listener();
    }

    /// Fails the communicator, unless it has failed already. Never blocks.
    #[cold]
    pub fn report(&self, call: Option<Signature>, cause: Cause) {
        let mut state = lock(&self.state);
        state.first.get_or_insert((call, cause));
        self.failed.store(true, Release);
        let listeners = std::mem::take(&mut state.listeners);
        drop(state);
        listeners.into_iter().for_each(|listener| listener());
    }

    /// The cause so far, for an executor that stops because the communicator has failed.
    #[inline]
    pub fn check(&self) -> Result<(), Cause> {
        if self.has_failed() { self.first_cause().map_or(Ok(()), Err) } else { Ok(()) }
    }

    #[cold]
    fn first_cause(&self) -> Option<Cause> {
        lock(&self.state).first.as_ref().map(|(_, cause)| cause.clone())
    }

    /// Reports `cause`, and gives the error for `call`, which names the communicator's first cause.
    #[cold]
    pub fn fail(&self, call: Option<Signature>, cause: Cause) -> Error {
        self.report(call, cause.clone());
        let mut state = lock(&self.state);
        let (first_call, cause) = state.first.get_or_insert((call, cause));
        *first_call = first_call.or(call);
        let mut fault = Fault::new(self.rank, *first_call, cause.clone());
        fault.context = Some(oxcl_trace::training::current().to_string()).filter(|text| !text.is_empty());
        Error::Fault(Arc::new(fault))
    }

    /// The communicator's error, if it has failed.
    #[inline]
    pub fn result(&self) -> Result<(), Error> {
        self.check().map_err(|cause| self.fail(None, cause))
    }
}
