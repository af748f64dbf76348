//! Collective algorithms as pure data, with their checker and their cost model.
//!
//! Nothing here touches a socket, a clock or a buffer: the engine's executors run the schedules.
//! This crate is internal to oxcl and may change in any release. Use the `oxcl` crate.

#![forbid(unsafe_code)]

mod algorithms;
mod check;
mod cost;
mod layout;
mod lower;
mod plan;
mod schedule;
#[cfg(test)]
mod tests;
mod topology;

pub use algorithms::{Pattern, build, keeps_order, supports};
pub use check::{Flaw, Problem, Proof, check};
pub use cost::{Fabric, Prediction, choose, ranking, simulate};
pub use layout::{Layout, Span};
pub use schedule::{Action, Bounds, Form, Operand, Place, Round, Schedule, Send, Source, Step};
pub use topology::Topology;
