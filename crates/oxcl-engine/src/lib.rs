//! Runs calls: the executors of schedules, sends and receives, and what they share.
//!
//! Nothing here checks arguments or chooses algorithms; the `oxcl` crate has done that. An executor that
//! cannot go on returns its suspicion as a [`Cause`](oxcl_core::Cause), and [`Health`] makes the error.
//!
//! This crate is internal to oxcl and may change in any release. Use the `oxcl` crate.

mod completion;
mod context;
pub mod device;
mod handover;
mod health;
pub mod host;
pub mod p2p;
mod plan;
mod trace;
pub mod wait;
mod watchdog;
pub mod window;
mod work;

pub use completion::{Completion, Status};
pub use context::Context;
pub use health::Health;
pub use plan::Plan;
pub use trace::{Unrecorded, host_name, time_gpu_calls};
pub use watchdog::Watchdog;
pub use work::Work;
