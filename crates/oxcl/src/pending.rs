//! The handle of an asynchronous call.

#![allow(unsafe_code)]

use std::pin::Pin;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use oxcl_core::fork::Maker;
use oxcl_engine::Completion;

use crate::call::Options;
use crate::dispatch::Dispatcher;
use crate::{Error, Result, Status};

/// Buffers on the heap. Not a `Box`, because moving one asserts that nothing else points into it.
pub(crate) struct Parked<B>(NonNull<B>);

// SAFETY: it owns its `B`, as a box does.
unsafe impl<B: Send> Send for Parked<B> {}
// SAFETY: a shared reference gives no access to the `B` at all.
unsafe impl<B> Sync for Parked<B> {}

impl<B> Parked<B> {
    pub fn new(buffers: B) -> Self {
        Self(NonNull::from(Box::leak(Box::new(buffers))))
    }

    pub fn get(&mut self) -> &mut B {
        // SAFETY: the allocation lives as long as `self`, which is borrowed exclusively.
        unsafe { self.0.as_mut() }
    }

    pub fn into_inner(self) -> B {
        // SAFETY: the pointer came from a box, and `self` is not dropped, so it is freed once.
        *unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<B> Drop for Parked<B> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box that nothing else frees.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// A call under way, apart from its buffers.
pub(crate) struct Flight {
    pub done: Arc<Completion>,
    dispatcher: Weak<Dispatcher>,
    maker: Maker,
    options: Options,
    /// Its number, if it was queued.
    seq: Option<u64>,
}

impl Flight {
    /// `start` begins the call, or refuses it; either way, the flight has the outcome.
    pub fn new(
        dispatcher: &Arc<Dispatcher>,
        options: Options,
        start: impl FnOnce(Arc<Completion>) -> Result<Option<u64>>,
    ) -> Self {
        let done = Completion::new();
        let seq = start(done.clone()).unwrap_or_else(|error| {
            done.finish(Err(error));
            None
        });
        Self { done, dispatcher: Arc::downgrade(dispatcher), maker: Maker::this_process(), options, seq }
    }

    pub fn wait(&self) -> Result<Status> {
        if !self.maker.is_this_process() {
            return Err(Error::invalid("this call was started before a fork, and belongs to the parent"));
        }
        // Without a communicator, the call has been aborted and is about to say so.
        let Some(dispatcher) = self.dispatcher.upgrade() else {
            return self.done.wait(Duration::MAX).expect("a wait without a timeout has an outcome");
        };
        if let Some(outcome) = self.done.poll(None) {
            return outcome;
        }
        self.seq.into_iter().for_each(|seq| dispatcher.help(seq));
        dispatcher.patience(&self.options).until_finished(&dispatcher.context, &self.done)
    }
}

/// A call that is under way, and owns its buffers `B` until it has finished.
///
/// Poll it, wait for it, or await it as a [`Future`]. Dropping the handle lets the call finish and then frees
/// the buffers; leaking the handle leaks them. A call on device memory has finished when the GPU has.
///
/// ```
/// use oxcl::{Call, Communicator, ReduceOp};
///
/// let comm = Communicator::from_env()?;
/// let pending = comm.start(Call::all_reduce(vec![2i64; 8], ReduceOp::Max));
/// // ... compute ...
/// let (maxima, outcome) = pending.wait();
/// outcome?;
/// assert_eq!(maxima, [2; 8]);
/// # Ok::<(), oxcl::Error>(())
/// ```
#[must_use = "only the handle can tell whether the call succeeded"]
pub struct Pending<B: Send + 'static> {
    /// `None` once they have been handed back.
    buffers: Option<Parked<B>>,
    flight: Flight,
}

impl<B: Send + 'static> Pending<B> {
    pub(crate) fn new(buffers: Parked<B>, flight: Flight) -> Self {
        Self { buffers: Some(buffers), flight }
    }

    /// Whether the call has finished, well or badly.
    pub fn is_finished(&self) -> bool {
        self.flight.done.poll(None).is_some()
    }

    /// The call's outcome, if it finishes within `timeout`. Either way the handle stays usable.
    pub fn outcome(&self, timeout: Duration) -> Option<Result<Status>> {
        self.flight.done.wait(timeout)
    }

    /// Waits for the call, and hands its buffers back, after a failure too.
    pub fn wait(mut self) -> (B, Result<Status>) {
        let outcome = self.flight.wait();
        (self.take(), outcome)
    }

    fn take(&mut self) -> B {
        self.buffers.take().expect("a Pending must not be used after it has been awaited").into_inner()
    }
}

impl<B: Send + 'static> Unpin for Pending<B> {}

impl<B: Send + 'static> Future for Pending<B> {
    type Output = (B, Result<Status>);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.flight
            .done
            .poll(Some(context.waker()))
            .map_or(Poll::Pending, |outcome| Poll::Ready((self.take(), outcome)))
    }
}

impl<B: Send + 'static> Drop for Pending<B> {
    fn drop(&mut self) {
        if let Some(buffers) = self.buffers.take().filter(|_| self.flight.maker.is_this_process()) {
            self.flight.done.adopt(Box::new(buffers));
        }
    }
}

impl<B: Send + 'static> std::fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pending").field("finished", &self.is_finished()).finish_non_exhaustive()
    }
}
