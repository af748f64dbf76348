//! Hints for every communicator that this process makes from now on.
//!
//! A variable in the environment wins over a global hint, and [`Builder::hint`](crate::Builder::hint) over both.
//!
//! ```
//! oxcl::hints::set("timeout", "30")?;
//! assert_eq!(oxcl::hints::get("timeout")?.as_deref(), Some("30"));
//! oxcl::hints::reset("timeout")?;
//! # Ok::<(), oxcl::Error>(())
//! ```

use oxcl_core::settings::Hints;

use crate::Result;

/// Sets a hint. An unknown key or a bad value is refused.
pub fn set(key: &str, value: &str) -> Result<()> {
    Hints::global().set(key, value)
}

/// A hint's value, if it is set.
pub fn get(key: &str) -> Result<Option<String>> {
    Hints::global().get(key)
}

/// Removes a hint.
pub fn reset(key: &str) -> Result<()> {
    Hints::global().reset(key)
}

/// Removes all hints.
pub fn clear() {
    *Hints::global() = Hints::default();
}
