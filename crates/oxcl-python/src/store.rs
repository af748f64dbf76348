//! A Python object with the methods of `torch.distributed.Store`, as the library's store.

use std::time::{Duration, Instant};

use oxcl::store::Store;
use oxcl::{Error, Result};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::gil::{self, Kept};

pub struct PythonStore(pub Kept);

fn failure(message: String, timed_out: bool) -> Error {
    Error::Store { message, timed_out }
}

impl PythonStore {
    fn with<T>(&self, request: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
        gil::let_go();
        let answer = gil::attach(|py| request(self.0.bind(py)).map_err(|error| error.to_string()));
        answer
            .unwrap_or_else(|| Err("the interpreter is shutting down".to_owned()))
            .map_err(|message| failure(message, false))
    }
}

impl Store for PythonStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.with(|store| store.call_method1("set", (key, PyBytes::new(store.py(), value))).map(drop))
    }

    // Polls, since PyTorch's own wait ignores signals, logs each timeout, and locks other threads out.
    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        let since = Instant::now();
        while !self.check(&[key])? {
            let waited = since.elapsed();
            if gil::interrupted() {
                return Err(failure("interrupted".to_owned(), false));
            }
            let late = || failure(format!("waited {timeout:.1?} for the key {key}"), true);
            let left = timeout.checked_sub(waited).ok_or_else(late)?;
            std::thread::sleep((waited / 8).clamp(Duration::from_micros(200), gil::NAP).min(left));
        }
        self.with(|store| store.call_method1("get", (key,))?.extract())
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.with(|store| store.call_method1("add", (key, delta))?.extract())
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.with(|store| {
            let [expected, desired] = [expected, desired].map(|value| PyBytes::new(store.py(), value));
            store.call_method1("compare_set", (key, expected, desired))?.extract()
        })
    }

    fn check(&self, keys: &[&str]) -> Result<bool> {
        self.with(|store| store.call_method1("check", (keys,))?.extract())
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.with(|store| store.call_method1("delete_key", (key,))?.extract())
    }
}
