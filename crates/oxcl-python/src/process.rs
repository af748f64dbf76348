//! What belongs to the process and to no one communicator: the build, ids, the training context and the command.

use std::collections::BTreeMap;
use std::ffi::OsString;

use oxcl::{UniqueId, training};
use pyo3::prelude::*;

use crate::error::OrRaise;

#[pyfunction]
pub fn build_info() -> String {
    oxcl::build_info()
}

#[pyfunction]
pub fn unique_id(py: Python<'_>, loopback: bool) -> PyResult<Vec<u8>> {
    let id = if loopback { UniqueId::generate_loopback() } else { UniqueId::generate() };
    Ok(id.or_raise(py)?.to_bytes().to_vec())
}

#[pyfunction]
pub fn set_job(py: Python<'_>, name: &str) -> PyResult<()> {
    training::set_job(name).or_raise(py)
}

#[pyfunction]
pub fn set_step(step: u64) {
    training::set_step(step);
}

#[pyfunction]
pub fn set_field(py: Python<'_>, key: &str, value: Option<&str>) -> PyResult<()> {
    training::set_field(key, value).or_raise(py)
}

#[pyfunction]
pub fn clear_training() {
    training::clear();
}

/// The job, the step and the fields.
pub type Training = (Option<String>, Option<u64>, BTreeMap<String, String>);

pub fn spell(training: training::Training) -> Training {
    (training.job, training.step, training.fields)
}

#[pyfunction]
pub fn current_training() -> Training {
    spell(training::current())
}

/// Runs the `oxcl` command, and returns its exit code. `own_command` starts another process like this one.
#[pyfunction]
pub fn main(py: Python<'_>, own_command: Vec<OsString>, args: Vec<OsString>) -> u8 {
    py.detach(|| oxcl_cli::main_as(&own_command, &args))
}
