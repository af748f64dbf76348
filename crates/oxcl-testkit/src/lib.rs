//! What oxcl's own tests share: ranks as real processes, an independent reference, and the conformance suite.
//!
//! A test binary is also its own rank program. Its `main` builds a [`Suite`] of *scenarios*, which ranks run,
//! and of tests, which start [`Job`]s of those scenarios.

mod case;
pub mod conformance;
mod job;
mod network;
pub mod reference;
mod space;
mod suite;

pub use case::{Case, Style};
pub use job::{Finished, Job, Running};
pub use network::Network;
#[cfg(unix)]
pub use rustix::process::Signal;
pub use space::{Host, Placed, Space};
pub use suite::Suite;
