//! Hints, overrides, tuner files and checkpoints: of one communicator, or of those still to be made.

use std::path::PathBuf;
use std::sync::Arc;

use oxcl::tuning::{self, Query, Rule};
use oxcl::{Result, hints};
use pyo3::prelude::*;

use crate::call::{named, with};
use crate::communicator::Communicator;
use crate::error::{OrRaise, invalid};
use crate::gil;

#[pyclass(frozen, module = "oxcl._native")]
pub struct Tuning(Option<Py<Communicator>>);

impl Tuning {
    /// A change to a communicator waits for its calls, and Ctrl-C must be able to end that.
    fn call<T: Send + 'static>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(Option<Arc<oxcl::Communicator>>) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let Some(comm) = &self.0 else { return call(None).or_raise(py) };
        let (comm, aborted) = (comm.get().open(py)?, comm.get().open(py)?);
        let give_up = move || {
            aborted.abort("interrupted");
            true
        };
        let outcome = gil::supervise(py, None, move || call(Some(comm)), give_up)?;
        outcome.unwrap_or_else(|| Err(invalid("the change ended without a result"))).or_raise(py)
    }
}

fn json(value: serde_json::Result<String>) -> String {
    value.expect("rules and explanations are plain data")
}

#[pymethods]
impl Tuning {
    #[new]
    fn new(comm: Option<Py<Communicator>>) -> Self {
        Self(comm)
    }

    /// Sets a hint, or with `None`, removes it.
    fn set_hint(&self, py: Python<'_>, key: String, value: Option<String>) -> PyResult<()> {
        self.call(py, move |comm| match (comm, value) {
            (Some(comm), Some(value)) => comm.set_hint(&key, &value),
            (Some(comm), None) => comm.reset_hint(&key),
            (None, Some(value)) => hints::set(&key, &value),
            (None, None) => hints::reset(&key),
        })
    }

    fn get_hint(&self, py: Python<'_>, key: String) -> PyResult<Option<String>> {
        self.call(py, move |comm| comm.map_or_else(|| hints::get(&key), |comm| comm.hint(&key)))
    }

    fn clear_hints(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |comm| {
            let Some(comm) = comm else {
                hints::clear();
                return Ok(());
            };
            comm.clear_hints()
        })
    }

    fn load_file(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.call(py, move |comm| {
            comm.map_or_else(|| tuning::load_file(&path), |comm| comm.load_tuner_file(&path))
        })
    }

    fn set_override(
        &self,
        py: Python<'_>,
        kind: &str,
        bytes: (u64, u64),
        algorithm: Option<&str>,
        protocol: Option<&str>,
        channels: Option<usize>,
    ) -> PyResult<()> {
        let rule = || {
            let rule = with(Rule::new(named("call", kind)?, bytes.0..=bytes.1), channels, Rule::channels);
            let rule =
                with(rule, algorithm.map(|name| named("algorithm", name)).transpose()?, Rule::algorithm);
            Ok(with(rule, protocol.map(|name| named("protocol", name)).transpose()?, Rule::protocol))
        };
        let rule = rule().or_raise(py)?;
        self.call(py, move |comm| {
            comm.map_or_else(|| tuning::set_override(rule), |comm| comm.set_override(rule))
        })
    }

    fn overrides(&self, py: Python<'_>) -> PyResult<String> {
        let rules = self.call(py, |comm| Ok(comm.map_or_else(tuning::overrides, |comm| comm.overrides())))?;
        Ok(json(serde_json::to_string(&rules)))
    }

    /// Removes the overrides for one kind of call, or for all.
    fn reset_overrides(&self, py: Python<'_>, kind: Option<&str>) -> PyResult<()> {
        let kind = kind.map(|name| named("call", name)).transpose().or_raise(py)?;
        self.call(py, move |comm| {
            let Some(comm) = comm else {
                kind.map_or_else(tuning::clear_overrides, tuning::reset_override);
                return Ok(());
            };
            kind.map_or_else(|| comm.clear_overrides(), |kind| comm.reset_override(kind))
        })
    }

    /// The explanation in words, and as JSON.
    fn explain(
        &self,
        py: Python<'_>,
        call: (String, usize, String, String),
        device: bool,
        place: (usize, usize),
    ) -> PyResult<(String, String)> {
        let answer = self.call(py, move |comm| {
            let (kind, bytes, dtype, op) = call;
            let query = Query::new(named("call", &kind)?, bytes).ranks(place.0, place.1).device(device);
            let query = query.dtype(named("type", &dtype)?).op(named("op", &op)?);
            comm.map_or_else(|| tuning::explain(&query), |comm| comm.explain(&query))
        })?;
        Ok((answer.to_string(), json(serde_json::to_string(&answer))))
    }

    fn save_checkpoint(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.call(py, move |comm| {
            comm.map_or_else(|| tuning::save_checkpoint(&path), |comm| comm.save_checkpoint(&path))
        })
    }

    fn load_checkpoint(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.call(py, move |comm| {
            comm.map_or_else(|| tuning::load_checkpoint(&path), |comm| comm.load_checkpoint(&path))
        })
    }
}

#[pyfunction]
pub fn unload_tuner_file() {
    tuning::unload_file();
}

#[pyfunction]
pub fn algorithms() -> Vec<&'static str> {
    oxcl::Algorithm::ALL.iter().map(|algorithm| algorithm.name()).collect()
}
