//! One-sided calls.

mod registry;

pub use self::registry::{Registry, Report};
