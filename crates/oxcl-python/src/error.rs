//! The library's errors as the exceptions of `oxcl.errors`.

use oxcl::{Cause, Error};
use pyo3::prelude::*;

pub fn invalid(message: impl Into<String>) -> Error {
    Error::invalid(message)
}

fn cause_name(cause: &Cause) -> &'static str {
    match cause {
        Cause::Dead { .. } => "dead",
        Cause::Silent { .. } => "silent",
        Cause::Late { .. } => "late",
        Cause::Mismatch { .. } => "mismatch",
        Cause::Closed { .. } => "closed",
        Cause::Aborted { .. } => "aborted",
        _ => "broken",
    }
}

#[cold]
pub fn raise(py: Python<'_>, error: Error) -> PyErr {
    let text = error.to_string();
    let exception = py.import("oxcl.errors").and_then(|errors| match &error {
        Error::InvalidArgument { .. } | Error::Setting { .. } => {
            errors.call_method1("InvalidArgumentError", (text,))
        }
        Error::Unavailable { .. } => errors.call_method1("UnavailableError", (text,)),
        Error::Startup { ranks, .. } => errors.call_method1("StartupError", (text, ranks)),
        Error::Fault(fault) => {
            let (cause, call) = (&fault.cause, fault.call.map(|call| call.to_string()));
            errors.call_method1("FaultError", (text, cause_name(cause), cause.ranks(), call, &fault.context))
        }
        _ => errors.call_method1("Error", (text,)),
    });
    exception.map_or_else(|failure| failure, PyErr::from_value)
}

/// `?` for the library's results.
pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for oxcl::Result<T> {
    #[inline]
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| raise(py, error))
    }
}
