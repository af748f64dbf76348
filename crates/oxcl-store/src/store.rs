//! What start-up needs from a key-value store.

use std::time::Duration;

use oxcl_core::{Error, Result};

/// A key-value store that all ranks can reach.
///
/// Each operation must be atomic, and a caller's operations must take effect in the order it made them.
pub trait Store: Send + Sync {
    /// Sets `key` to `value`. Start-up writes values of up to 1 MiB.
    fn set(&self, key: &str, value: &[u8]) -> Result<()>;

    /// Waits for `key` and returns its value. After `timeout`, the error is [`Error::Store`] with
    /// `timed_out` set.
    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>>;

    /// Adds `delta` to the counter at `key`, which starts from 0, and returns the sum.
    fn add(&self, key: &str, delta: i64) -> Result<i64>;

    /// Sets `key` to `desired` if it holds `expected`, or is absent and `expected` is empty. Returns the
    /// value held afterwards, or `expected` if the key is still absent.
    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>>;

    /// Whether all `keys` are present.
    fn check(&self, keys: &[&str]) -> Result<bool>;

    /// Removes `key`, and says whether it did. The default removes nothing, so each group leaves a few
    /// keys per rank behind.
    fn delete(&self, _key: &str) -> Result<bool> {
        Ok(false)
    }

    /// Waits for a new server to replace one that went away. False if this store cannot do that.
    #[doc(hidden)]
    fn reconnect(&self, _timeout: Duration) -> Result<bool> {
        Ok(false)
    }

    /// Whether the server ends with this process.
    #[doc(hidden)]
    fn is_served_here(&self) -> bool {
        false
    }
}

/// An error other than a wait that ran out.
pub(crate) fn failure(message: impl Into<String>) -> Error {
    Error::Store { message: message.into(), timed_out: false }
}

/// Turns a wait that ran out into `None`.
pub(crate) fn in_time<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Store { timed_out: true, .. }) => Ok(None),
        other => other.map(Some),
    }
}
