//! A window as Python holds it: shared between threads until one of them frees it.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use oxcl::Result;
use oxcl::window::{self, Options, Signal, Until};
use oxcl_core::lock;
use pyo3::prelude::*;

use crate::call::{seconds, with};
use crate::communicator::Communicator;
use crate::error::{OrRaise, invalid, raise};
use crate::gil;
use crate::region::Region;

/// A slot and the value to store there, or `None` to count.
type Stored = Option<(usize, u64)>;

fn signal(stored: Stored) -> Signal {
    stored.map_or(Signal::Count, |(slot, value)| Signal::Store { slot, value })
}

#[pyclass(frozen, module = "oxcl._native")]
pub struct Window(Mutex<Option<Arc<window::Window>>>);

impl Window {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        brief: bool,
        call: impl FnOnce(&window::Window) -> Result<T> + Send,
    ) -> PyResult<T> {
        let open = lock(&self.0).clone();
        let open = open.ok_or_else(|| raise(py, invalid("the window has been freed")))?;
        gil::enter(py, brief, move || call(&open))?.or_raise(py)
    }
}

// The package vouches for every `stream` below, as it does for the stream of a region.
#[pymethods]
impl Window {
    /// A window over `region`, or else over `bytes` new bytes.
    #[new]
    fn new(
        comm: &Bound<'_, Communicator>,
        region: Option<&Bound<'_, PyAny>>,
        bytes: usize,
        hints: HashMap<String, String>,
        timeout: Option<f64>,
    ) -> PyResult<Self> {
        let py = comm.py();
        let options = Options::default().interrupt(gil::interrupted);
        let options = with(options, timeout.map(seconds).transpose().or_raise(py)?, Options::timeout);
        let options = hints.iter().try_fold(options, |options, (key, value)| options.hint(key, value));
        let (comm, options) = (comm.get().open(py)?, options.or_raise(py)?);
        let given = region.map(Region::new).transpose()?.map(|region| region.buffer(true));
        let made = gil::enter(py, false, move || match given {
            Some(buffer) => comm.create_window(buffer, &options).map(oxcl::internal::erase),
            None => comm.allocate_window(bytes, &options),
        })?;
        Ok(Self(Mutex::new(Some(Arc::new(made.or_raise(py)?)))))
    }

    fn put(
        &self,
        data: &Bound<'_, PyAny>,
        peer: usize,
        offset: usize,
        signals: bool,
        stored: Stored,
    ) -> PyResult<()> {
        let region = Region::new(data)?;
        let (from, offset) = (region.buffer(false), offset.saturating_mul(region.element().lanes));
        self.call(data.py(), region.is_small(), move |window| {
            if signals {
                window.put_signal(&from, peer, offset, signal(stored))
            } else {
                window.put(&from, peer, offset)
            }
        })
    }

    /// Without a peer, it reads this rank's own part.
    fn get(&self, out: &Bound<'_, PyAny>, peer: Option<usize>, offset: usize) -> PyResult<()> {
        let region = Region::new(out)?;
        let (mut into, offset) = (region.buffer(false), offset.saturating_mul(region.element().lanes));
        self.call(out.py(), region.is_small(), move |window| match peer {
            Some(peer) => window.get(&mut into, peer, offset),
            None => window.read(&mut into, offset),
        })
    }

    fn signal(&self, py: Python<'_>, peer: usize, stored: Stored, stream: Option<usize>) -> PyResult<()> {
        self.call(py, stream.is_none(), |window| {
            match stream {
                // SAFETY: see above.
                Some(stream) => unsafe { window.on_raw(stream as _) }.signal(peer, signal(stored)),
                None => window.signal(peer, signal(stored)),
            }
        })
    }

    /// Waits for the peer `which`, or with a comparison, for that slot.
    fn wait(
        &self,
        py: Python<'_>,
        which: usize,
        comparison: Option<(String, u64)>,
        timeout: Option<f64>,
        stream: Option<usize>,
    ) -> PyResult<()> {
        let (slot, timeout) = (which, timeout.map(seconds).transpose().or_raise(py)?);
        let until = match comparison.as_ref().map(|(name, value)| (name.as_str(), *value)) {
            None => Until::Peer(which),
            Some(("==", value)) => Until::Equal { slot, value },
            Some((">=", value)) => Until::AtLeast { slot, value },
            Some(("<=", value)) => Until::AtMost { slot, value },
            Some((other, _)) => return Err(raise(py, invalid(format!("{other:?} is not ==, >= or <=")))),
        };
        self.call(py, stream.is_none(), |window| {
            match (stream, timeout) {
                (Some(_), Some(_)) => {
                    Err(invalid("a wait in a stream has the window's timeout, and no other"))
                }
                // SAFETY: see above.
                (Some(stream), None) => unsafe { window.on_raw(stream as _) }.wait(until),
                (None, Some(timeout)) => window.wait_within(until, timeout),
                (None, None) => window.wait(until),
            }
        })
    }

    fn flush(&self, py: Python<'_>, peer: Option<usize>, stream: Option<usize>) -> PyResult<()> {
        self.call(py, stream.is_none(), |window| {
            // SAFETY: see above.
            match (stream.map(|stream| unsafe { window.on_raw(stream as _) }), peer) {
                (Some(on), Some(peer)) => on.flush(peer),
                (Some(on), None) => on.flush_all(),
                (None, Some(peer)) => window.flush(peer),
                (None, None) => window.flush_all(),
            }
        })
    }

    fn slot(&self, py: Python<'_>, slot: usize) -> PyResult<u64> {
        self.call(py, true, |window| window.slot(slot))
    }

    fn pending_signals(&self, py: Python<'_>, peer: usize) -> PyResult<u64> {
        self.call(py, true, |window| window.pending_signals(peer))
    }

    fn bytes(&self, py: Python<'_>, rank: usize) -> PyResult<usize> {
        self.call(py, true, |window| window.bytes(rank))
    }

    fn location(&self, py: Python<'_>) -> PyResult<&'static str> {
        self.call(py, true, |window| Ok(window.location().name()))
    }

    fn free(&self, py: Python<'_>) -> PyResult<()> {
        let mut open = lock(&self.0);
        let alone = match open.take().map(Arc::try_unwrap) {
            None => return Ok(()),
            Some(Ok(alone)) => alone,
            Some(Err(shared)) => {
                *open = Some(shared);
                drop(open);
                return Err(raise(py, invalid("the window cannot be freed while another call uses it")));
            }
        };
        drop(open);
        gil::enter(py, false, move || alone.free())?.or_raise(py)
    }

    /// Ends it without waiting for any peer.
    fn abandon(&self, py: Python<'_>) -> PyResult<()> {
        let open = lock(&self.0).take();
        gil::enter(py, false, move || drop(open))
    }
}
