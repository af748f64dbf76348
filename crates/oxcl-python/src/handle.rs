//! The handle of a started call, and the queue through which Python hears that calls have finished.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use oxcl::{Pending, Result, Rows, Status};
use oxcl_core::fork::Maker;
use oxcl_core::lock;
use pyo3::prelude::*;

use crate::call::seconds;
use crate::error::{OrRaise, invalid, raise};
use crate::gil;
use crate::region::Region;

#[derive(Default)]
struct Tokens {
    ready: Mutex<VecDeque<u64>>,
    added: Condvar,
}

impl Tokens {
    fn put(&self, token: u64) {
        lock(&self.ready).push_back(token);
        self.added.notify_one();
    }
}

/// The tokens of watched calls, in the order in which they finished.
#[pyclass(frozen, module = "oxcl._native")]
#[derive(Default)]
pub struct Finished(Arc<Tokens>);

#[pymethods]
impl Finished {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn put(&self, token: u64) {
        self.0.put(token);
    }

    /// Waits for a token.
    fn get(&self, py: Python<'_>) -> Option<u64> {
        py.detach(|| {
            let woken = self.0.added.wait_while(lock(&self.0.ready), |ready| ready.is_empty());
            woken.unwrap_or_else(PoisonError::into_inner).pop_front()
        })
    }
}

#[derive(Default)]
struct News {
    finished: bool,
    watchers: Vec<(Arc<Tokens>, u64)>,
}

/// What the engine's waker touches. It holds nothing of Python's.
#[derive(Default)]
struct Signal {
    news: Mutex<News>,
    changed: Condvar,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let watchers =
            std::mem::replace(&mut *lock(&self.news), News { finished: true, watchers: Vec::new() });
        self.changed.notify_all();
        watchers.watchers.into_iter().for_each(|(tokens, token)| tokens.put(token));
    }
}

impl Signal {
    /// Whether the call finishes within `timeout`, and before a signal's exception.
    fn wait(&self, timeout: Duration) -> bool {
        let since = Instant::now();
        while !lock(&self.news).finished {
            let Some(left) = timeout.checked_sub(since.elapsed()).filter(|_| !gil::interrupted()) else {
                return false;
            };
            _ = self.changed.wait_timeout_while(lock(&self.news), left.min(gil::NAP), |news| !news.finished);
        }
        true
    }
}

type Outcome = (Option<Rows>, Result<Status>);

enum State {
    /// Waits for the call, and runs it if no other thread has begun to.
    Flying(Box<dyn FnOnce() -> Outcome + Send>),
    Landed(Outcome),
}

/// A call that is under way. Dropping it lets the call finish.
#[pyclass(frozen, module = "oxcl._native")]
pub struct Handle {
    signal: Arc<Signal>,
    state: Mutex<State>,
    maker: Maker,
}

impl Handle {
    /// `rows` takes a sparse call's result from its buffers.
    pub fn new<B: Send>(mut pending: Pending<B>, rows: fn(B) -> Option<Rows>) -> Self {
        let signal = Arc::new(Signal::default());
        let waker = Waker::from(signal.clone());
        let state = match Pin::new(&mut pending).poll(&mut Context::from_waker(&waker)) {
            Poll::Ready((buffers, outcome)) => {
                waker.wake();
                State::Landed((rows(buffers), outcome))
            }
            Poll::Pending => State::Flying(Box::new(move || {
                let (buffers, outcome) = pending.wait();
                (rows(buffers), outcome)
            })),
        };
        Self { signal, state: Mutex::new(state), maker: Maker::this_process() }
    }

    /// Raises the error of a call that was refused, or has already failed.
    pub fn unless_failed(self, py: Python<'_>) -> PyResult<Self> {
        let error = match &*lock(&self.state) {
            State::Landed((_, Err(error))) => Some(error.clone()),
            _ => None,
        };
        error.map_or(Ok(self), |error| Err(raise(py, error)))
    }

    fn land(&self, timeout: Option<Duration>) -> Option<Result<Status>> {
        let mut state = match self.state.try_lock() {
            Ok(state) if timeout.is_none() => state,
            // Another thread is at it, or the wait has a limit.
            other => {
                drop(other);
                self.signal.wait(timeout.unwrap_or(Duration::MAX)).then(|| lock(&self.state))?
            }
        };
        let outcome = match std::mem::replace(&mut *state, State::Landed((None, Ok(Status::default())))) {
            State::Flying(wait) => wait(),
            State::Landed(outcome) => outcome,
        };
        // The engine may not have come to the waker yet.
        lock(&self.signal.news).finished = true;
        let status = outcome.1.clone();
        *state = State::Landed(outcome);
        Some(status)
    }

    fn with_rows<T>(&self, py: Python<'_>, read: impl FnOnce(&Rows) -> PyResult<T>) -> PyResult<T> {
        match &*lock(&self.state) {
            State::Landed((Some(rows), Ok(_))) => read(rows),
            _ => Err(raise(py, invalid("this is no finished sparse call"))),
        }
    }
}

#[pymethods]
impl Handle {
    /// Whether the call has finished, well or badly.
    fn done(&self) -> bool {
        lock(&self.signal.news).finished
    }

    /// Raises the call's error, or returns the rank that a receive heard from.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<usize>> {
        if !self.maker.is_this_process() {
            return Err(raise(py, invalid("this call was started before a fork, and belongs to the parent")));
        }
        let limit = timeout.map(seconds).transpose().or_raise(py)?;
        match gil::enter(py, self.done(), || self.land(limit))? {
            Some(outcome) => outcome.map(|status| status.source).or_raise(py),
            None => Err(pyo3::exceptions::PyTimeoutError::new_err(format!(
                "the call has not finished within {:.1?}, and goes on",
                limit.unwrap_or_default()
            ))),
        }
    }

    /// Puts `token` in `queue` once the call has finished.
    fn watch(&self, queue: &Finished, token: u64) {
        let mut news = lock(&self.signal.news);
        if news.finished { queue.put(token) } else { news.watchers.push((queue.0.clone(), token)) }
    }

    /// How many rows a finished sparse call has.
    fn row_count(&self, py: Python<'_>) -> PyResult<usize> {
        self.with_rows(py, |rows| Ok(rows.indices().len()))
    }

    /// Copies a finished sparse call's rows to two regions.
    fn copy_rows(&self, indices: &Bound<'_, PyAny>, values: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, indices, values) = (values.py(), Region::new(indices)?, Region::new(values)?);
        self.with_rows(py, |rows| {
            indices.fill(rows.indices())?;
            rows.copy_values(&mut values.buffer(false)).or_raise(py)
        })
    }
}
