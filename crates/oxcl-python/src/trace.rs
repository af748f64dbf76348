//! Traces, as the JSON of a dump.

use std::path::PathBuf;

use oxcl::trace::{self, Call, CommunicatorState, Id};
use pyo3::prelude::*;
use serde_json::{Value, json};

use crate::communicator::Communicator;
use crate::error::OrRaise;
use crate::gil;

/// A file has the calls by columns, to be small. A program wants them one by one.
fn by_rows(state: &CommunicatorState) -> Value {
    let row = |call: &Call| {
        let Call { seq, state, enqueued, started, ended, gpu_ns, step, awaited, awaited_ns, .. } = call;
        json!({
            "shape": *call.shape, "seq": seq, "state": state, "enqueued": enqueued, "started": started,
            "ended": ended, "gpu_ns": gpu_ns, "step": step, "awaited": awaited, "awaited_ns": awaited_ns,
        })
    };
    let mut value = json!(state);
    value["collectives"] = state.collectives.iter().map(row).collect();
    value["point_to_point"] = state.point_to_point.iter().map(row).collect();
    value
}

#[pyfunction]
pub fn dump_all(py: Python<'_>) -> String {
    gil::aside(py, || {
        let mut dump = trace::dump_all();
        let communicators = std::mem::take(&mut dump.communicators).iter().map(by_rows).collect();
        let mut value = json!(dump);
        value["communicators"] = communicators;
        value.to_string()
    })
}

#[pyfunction]
pub fn lookup(py: Python<'_>, id: &str) -> Option<String> {
    gil::aside(py, || {
        trace::lookup(Id::try_from(id.to_owned()).ok()?).map(|state| by_rows(&state).to_string())
    })
}

#[pyfunction]
pub fn trace_of(comm: &Bound<'_, Communicator>) -> PyResult<String> {
    let open = comm.get().open(comm.py())?;
    Ok(gil::aside(comm.py(), move || by_rows(&open.trace()).to_string()))
}

#[pyfunction]
pub fn count_communicators() -> usize {
    trace::count()
}

#[pyfunction]
pub fn write_dump(py: Python<'_>) -> PyResult<PathBuf> {
    gil::aside(py, trace::write).or_raise(py)
}

#[pyfunction]
pub fn time_gpu_calls(every: Option<u32>) {
    trace::time_gpu_calls(every);
}
