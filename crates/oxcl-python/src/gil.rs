//! When a call lets go of the interpreter's lock, and how signals reach it while it waits.
//!
//! Beside a busy Python thread, getting the lock back costs milliseconds. So a short call keeps it until the
//! engine is about to sleep, which the engine announces by calling [`interrupted`].

#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use oxcl_core::lock;
use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::raise;

/// How often a wait of this crate's own looks for signals.
pub const NAP: Duration = Duration::from_millis(50);

/// Threads in the engine without the lock. One may want it back while it holds a lock of the engine.
static OUTSIDE: AtomicUsize = AtomicUsize::new(0);
static DROPPED: Mutex<Vec<Py<PyAny>>> = Mutex::new(Vec::new());
static ANY_DROPPED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IN_CALL: Cell<bool> = const { Cell::new(false) };
    /// This thread's state, once its call has let go of the lock.
    static SAVED: Cell<*mut ffi::PyThreadState> = const { Cell::new(null_mut()) };
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// A reference that any thread may drop. The next call from Python releases it.
pub struct Kept(Option<Py<PyAny>>);

impl Kept {
    pub fn new(object: &Bound<'_, PyAny>) -> Self {
        Self(Some(object.clone().unbind()))
    }

    pub fn bind<'py>(&self, py: Python<'py>) -> &Bound<'py, PyAny> {
        self.0.as_ref().expect("only the drop takes it").bind(py)
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        lock(&DROPPED).extend(self.0.take());
        ANY_DROPPED.store(true, Relaxed);
    }
}

/// Releases the references that were dropped since the last time.
#[inline]
pub fn release_dropped(_: Python<'_>) {
    if ANY_DROPPED.load(Relaxed) && ANY_DROPPED.swap(false, Relaxed) {
        // Their destructors may drop more, so the list is unlocked first.
        let dropped = std::mem::take(&mut *lock(&DROPPED));
        drop(dropped);
    }
}

/// Whether this is a signal handler that runs inside a call.
pub fn is_in_call() -> bool {
    IN_CALL.get()
}

/// Takes the lock back, during unwinding too.
struct InCall;

impl Drop for InCall {
    #[inline]
    fn drop(&mut self) {
        let saved = SAVED.replace(null_mut());
        if !saved.is_null() {
            // SAFETY: `let_go` saved this state on this thread, which has been without the lock since.
            unsafe { ffi::PyEval_RestoreThread(saved) };
            OUTSIDE.fetch_sub(1, Relaxed);
        }
        IN_CALL.set(false);
    }
}

/// Runs `work` in the engine, keeping the lock at first if it is likely to be `brief`.
///
/// PyO3 is not told when the lock goes, so `work` may hold Python objects only as [`Kept`], and use them only
/// through [`attach`]. An exception from a signal handler wins over its result.
#[inline]
pub fn enter<T: Send>(py: Python<'_>, brief: bool, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    if IN_CALL.replace(true) {
        return Err(PyRuntimeError::new_err(
            "a signal handler cannot communicate while the call that it interrupted is waiting",
        ));
    }
    let in_call = InCall;
    if !brief || OUTSIDE.load(Relaxed) > 0 {
        let_go();
    }
    let value = work();
    drop(in_call);
    release_dropped(py);
    RAISED.take().map_or(Ok(value), Err)
}

/// Runs `work`, which waits for no peer, without the lock. Unlike [`enter`], a signal handler may do this.
pub fn aside<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> T {
    OUTSIDE.fetch_add(1, Relaxed);
    let value = py.detach(work);
    OUTSIDE.fetch_sub(1, Relaxed);
    value
}

/// Lets go of the lock for the rest of this thread's call, and says whether it was still held.
pub fn let_go() -> bool {
    let held = IN_CALL.get() && SAVED.get().is_null();
    if held {
        OUTSIDE.fetch_add(1, Relaxed);
        // SAFETY: inside `enter`, this thread holds the lock until a state is saved.
        SAVED.set(unsafe { ffi::PyEval_SaveThread() });
    }
    held
}

/// Runs `work` with the lock, on any thread. `None` once the interpreter is shutting down.
pub fn attach<T>(work: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    if !IN_CALL.get() {
        return Python::try_attach(work);
    }
    // SAFETY: this is a Python thread, and the two calls pair. PyO3 would take the lock for granted here.
    unsafe {
        let state = ffi::PyGILState_Ensure();
        let value = work(Python::assume_attached());
        ffi::PyGILState_Release(state);
        Some(value)
    }
}

/// The engine's interrupt hook: runs signal handlers, and says whether one has raised an exception.
pub fn interrupted() -> bool {
    if !IN_CALL.get() || let_go() {
        return false;
    }
    if RAISED.with_borrow(Option::is_none) {
        RAISED.set(attach(|py| py.check_signals().err()).flatten());
    }
    RAISED.with_borrow(Option::is_some)
}

/// Runs `work`, which takes no interrupt hook, on a thread of its own while this one looks for signals.
///
/// After a signal's exception or `limit`, `give_up` is called and says whether the work will now end soon.
pub fn supervise<T: Send + 'static>(
    py: Python<'_>,
    limit: Option<Duration>,
    work: impl FnOnce() -> T + Send + 'static,
    give_up: impl FnOnce() -> bool + Send,
) -> PyResult<Option<T>> {
    let (sender, receiver) = mpsc::channel();
    let outcome = enter(py, false, move || {
        let thread = oxcl_core::spawn("oxcl-python", move || _ = sender.send(work()))?;
        let since = std::time::Instant::now();
        let value = loop {
            match receiver.recv_timeout(NAP) {
                Err(RecvTimeoutError::Timeout) => {}
                ended => break ended.ok(),
            }
            if interrupted() || limit.is_some_and(|limit| since.elapsed() > limit) {
                if !give_up() {
                    return Ok(None);
                }
                break receiver.recv().ok();
            }
        };
        oxcl_core::join(thread);
        Ok(value)
    })?;
    outcome.map_err(|error| raise(py, error))
}
