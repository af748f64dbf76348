//! Records of the calls that a communicator has made.
//!
//! This crate is internal to oxcl and may change in any release. Use the `oxcl` crate.

mod clock;
mod ring;
pub mod training;

pub use clock::Ticks;
pub use ring::{CallRecord, CallRing, Enqueued};
