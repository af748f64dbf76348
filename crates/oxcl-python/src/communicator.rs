//! The communicator as Python holds it: shared between threads until one of them closes it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use oxcl::{Call, Memory, OpKind, Result, Rows, SparseCall, UniqueId};
use oxcl_core::lock;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::call::{AnyCall, Arguments, Options, with};
use crate::element::Element;
use crate::error::{OrRaise, invalid, raise};
use crate::gil::{self, Kept};
use crate::handle::Handle;
use crate::process::{Training, spell};
use crate::region::{Region, Span};
use crate::store::PythonStore;

/// How long a close waits if it may be for a message that nobody will send.
const GRACE: Duration = Duration::from_secs(2);

/// The fields of `oxcl.CallRecord`.
type Record = (u64, &'static str, String, f64, f64, Option<f64>, Training);

#[pyclass(frozen, weakref, module = "oxcl._native")]
pub struct Communicator {
    open: Mutex<Option<Arc<oxcl::Communicator>>>,
    /// Each unfinished receive holds a reference.
    receives: Arc<()>,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    world_size: usize,
    #[pyo3(get)]
    local_rank: usize,
    #[pyo3(get)]
    id: String,
    #[pyo3(get)]
    former_ranks: Option<Vec<usize>>,
}

/// Waits a while for other threads to let go. They can take no new reference by now.
fn alone(mut comm: Arc<oxcl::Communicator>) -> Result<oxcl::Communicator, Arc<oxcl::Communicator>> {
    let since = Instant::now();
    loop {
        match Arc::try_unwrap(comm) {
            Err(held) if since.elapsed() < GRACE => comm = held,
            outcome => return outcome,
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl From<oxcl::Communicator> for Communicator {
    fn from(comm: oxcl::Communicator) -> Self {
        let (rank, world_size, local_rank) = (comm.rank(), comm.world_size(), comm.local_rank());
        Self {
            id: comm.id().to_string(),
            former_ranks: comm.former_ranks().map(Vec::from),
            open: Mutex::new(Some(Arc::new(comm))),
            receives: Arc::default(),
            rank,
            world_size,
            local_rank,
        }
    }
}

impl Communicator {
    #[inline]
    pub fn open(&self, py: Python<'_>) -> PyResult<Arc<oxcl::Communicator>> {
        let open = lock(&self.open).clone();
        open.ok_or_else(|| raise(py, invalid("the communicator has been closed")))
    }

    /// Makes a call that has no interrupt hook. A signal's exception aborts this communicator.
    fn derive(
        &self,
        py: Python<'_>,
        make: impl FnOnce(&oxcl::Communicator) -> Result<Option<oxcl::Communicator>> + Send + 'static,
    ) -> PyResult<Option<Self>> {
        let (comm, parent) = (self.open(py)?, self.open(py)?);
        let give_up = move || {
            parent.abort("interrupted");
            false
        };
        let made = gil::supervise(py, None, move || make(&comm), give_up)?;
        Ok(made.transpose().or_raise(py)?.flatten().map(Self::from))
    }
}

#[pymethods]
impl Communicator {
    #[new]
    #[pyo3(signature = (*, place=None, address=None, unique_id=None, store=None, loopback=false, hints))]
    fn new(
        place: Option<(usize, usize)>,
        address: Option<String>,
        unique_id: Option<&[u8]>,
        store: Option<&Bound<'_, PyAny>>,
        loopback: bool,
        hints: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        use oxcl::Builder;
        let py = hints.py();
        let id = unique_id.map(UniqueId::from_bytes);
        let mut builder = with(oxcl::Communicator::builder(), place, |to, (rank, size)| to.rank(rank, size));
        builder = with(builder, address, Builder::address);
        builder = with(builder, id.transpose().or_raise(py)?, Builder::unique_id);
        builder = with(builder, loopback.then_some(()), |to, ()| to.loopback_only());
        for (key, value) in hints.extract::<HashMap<String, String>>()? {
            builder = builder.hint(&key, &value);
        }
        let built = match store.map(Kept::new) {
            // That store looks for signals itself, and must not be left in use by another thread.
            Some(store) => gil::enter(py, false, || builder.store(Arc::new(PythonStore(store))).build())?,
            None => gil::supervise(py, None, || builder.build(), || false)?
                .unwrap_or_else(|| Err(invalid("start-up ended without a result"))),
        };
        built.map(Self::from).or_raise(py)
    }

    /// Makes a call on this thread. Returns the rank that a receive heard from.
    #[pyo3(signature = (kind, input, output, op, options, rank=None, tag=0, /))]
    #[expect(
        clippy::too_many_arguments,
        reason = "one call from Python is all that a small collective can afford"
    )]
    fn run<'py>(
        &self,
        py: Python<'py>,
        kind: &str,
        input: Option<&Bound<'py, PyAny>>,
        output: Option<&Bound<'py, PyAny>>,
        op: Option<&Bound<'py, PyAny>>,
        options: Option<&Options>,
        rank: Option<i64>,
        tag: i64,
    ) -> PyResult<Option<usize>> {
        let arguments =
            Arguments { kind, input, output, op, rank, tag, options: options.copied().unwrap_or_default() };
        let (comm, (call, brief)) = (self.open(py)?, arguments.call(py, false, &self.receives)?);
        let status = gil::enter(py, brief, move || match call {
            AnyCall::Barrier(call) => comm.run(call),
            AnyCall::One(call) => comm.run(call),
            AnyCall::Two(call) => comm.run(call),
        })?;
        Ok(status.or_raise(py)?.source)
    }

    /// What `run` does for a sum in place in host memory, with fewer arguments to take apart.
    #[pyo3(signature = (address, count, element, options, /))]
    fn sum_on_host(
        &self,
        py: Python<'_>,
        address: usize,
        count: usize,
        element: &Element,
        options: Option<&Options>,
    ) -> PyResult<()> {
        let (comm, span) = (self.open(py)?, Span::new(address, count, element, Memory::Host));
        let sum = Call::all_reduce(span.borrowed(), element.op(OpKind::Sum, 1.0).or_raise(py)?);
        let call = options.copied().unwrap_or_default().apply(sum);
        gil::enter(py, span.is_small(), move || comm.run(call))?.map(drop).or_raise(py)
    }

    /// Starts a call. One that is refused raises here.
    #[pyo3(signature = (kind, input, output, op, options, rank=None, tag=0, /))]
    #[expect(clippy::too_many_arguments, reason = "as for `run`")]
    fn start<'py>(
        &self,
        py: Python<'py>,
        kind: &str,
        input: Option<&Bound<'py, PyAny>>,
        output: Option<&Bound<'py, PyAny>>,
        op: Option<&Bound<'py, PyAny>>,
        options: Option<&Options>,
        rank: Option<i64>,
        tag: i64,
    ) -> PyResult<Handle> {
        let arguments =
            Arguments { kind, input, output, op, rank, tag, options: options.copied().unwrap_or_default() };
        let (comm, (call, brief)) = (self.open(py)?, arguments.call(py, true, &self.receives)?);
        let handle = gil::enter(py, brief, move || match call {
            AnyCall::Barrier(call) => Handle::new(comm.start(call), |_| None),
            AnyCall::One(call) => Handle::new(comm.start(call), |_| None),
            AnyCall::Two(call) => Handle::new(comm.start(call), |_| None),
        })?;
        handle.unless_failed(py)
    }

    /// Starts a sparse sum into `output`, or without one, into rows that the handle holds.
    fn start_sparse<'py>(
        &self,
        values: &Bound<'py, PyAny>,
        places: &Bound<'py, PyAny>,
        length: usize,
        output: Option<&Bound<'py, PyAny>>,
        options: Option<&Options>,
    ) -> PyResult<Handle> {
        fn set<B>(call: SparseCall<B>, options: Options) -> SparseCall<B> {
            let call = with(call.interrupt(gil::interrupted), options.timeout, SparseCall::timeout);
            with(with(call, options.backend, SparseCall::backend), options.algorithm, SparseCall::algorithm)
        }
        let (py, values, output) = (values.py(), Region::new(values)?, output.map(Region::new).transpose()?);
        if values.element().op(OpKind::Sum, 1.0).or_raise(py)?.kind() != OpKind::Sum {
            return Err(raise(py, invalid("a sparse all-reduce cannot sum bools")));
        }
        output.iter().try_for_each(|output| values.check_alike(output))?;
        let (comm, options) = (self.open(py)?, options.copied().unwrap_or_default());
        let (length, output) =
            (length.saturating_mul(values.element().lanes), output.map(|to| to.buffer(true)));
        let (values, places) = (values.buffer(true), Region::new(places)?.buffer(true));
        let handle = gil::enter(py, false, move || match output {
            Some(output) => {
                let call = SparseCall::all_reduce(values, places, length, output);
                Handle::new(comm.start_sparse(set(call, options)), |_| None)
            }
            None => {
                let call = SparseCall::all_reduce_rows(values, places, length, Rows::default());
                Handle::new(comm.start_sparse(set(call, options)), |(_, _, rows)| Some(rows))
            }
        })?;
        handle.unless_failed(py)
    }

    fn split(&self, py: Python<'_>, color: Option<u32>, key: i64) -> PyResult<Option<Self>> {
        self.derive(py, move |comm| comm.split(color, key))
    }

    fn subgroup(&self, py: Python<'_>, ranks: Vec<usize>) -> PyResult<Option<Self>> {
        self.derive(py, move |comm| comm.subgroup(&ranks).map(Some))
    }

    fn shrink(&self, py: Python<'_>, ranks: Option<Vec<usize>>) -> PyResult<Option<Self>> {
        self.derive(py, |comm| ranks.map_or_else(|| comm.shrink(), |ranks| comm.shrink_to(&ranks)).map(Some))
    }

    fn abort(&self, reason: &str) {
        let open = lock(&self.open).clone();
        open.into_iter().for_each(|comm| comm.abort(reason));
    }

    fn set_name(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        self.open(py)?.set_name(name).or_raise(py)
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.open(py)?.check().or_raise(py)
    }

    /// Waits for the calls in flight, leaves, and raises any failure. Calls that outlast the wait are aborted.
    ///
    /// The wait is brief if the process is `exiting`, or if a receive is among them.
    #[pyo3(signature = (exiting=false))]
    fn close(&self, py: Python<'_>, exiting: bool) -> PyResult<()> {
        if gil::is_in_call() {
            self.abort("a signal handler closed its communicator");
        }
        let Some(comm) = lock(&self.open).take().filter(|_| !gil::is_in_call()) else { return Ok(()) };
        let limit = (exiting || Arc::strong_count(&self.receives) > 1).then_some(GRACE);
        let (drained, aborted) = (comm.clone(), comm.clone());
        let give_up = move || {
            aborted.abort("it left with calls unfinished");
            true
        };
        let outcome = gil::supervise(py, limit, move || drained.drain(), give_up);
        let closed =
            gil::enter(py, false, || alone(comm).map_or_else(|held| held.check(), |own| own.close()))?;
        outcome?.unwrap_or(Ok(())).and(closed).or_raise(py)
    }

    fn recent_calls(&self, py: Python<'_>) -> PyResult<Vec<Record>> {
        let time = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let records = self.open(py)?.recent_calls().into_iter().map(|record| {
            let call = record.call;
            let (enqueued, started) = (time(record.enqueued), time(record.started));
            (
                call.seq,
                call.kind.name(),
                format!("{call:#}"),
                enqueued,
                started,
                record.ended.map(time),
                spell(record.training),
            )
        });
        Ok(records.collect())
    }

    fn bytes_sent(&self, py: Python<'_>) -> PyResult<u64> {
        Ok(self.open(py)?.bytes_sent())
    }
}
