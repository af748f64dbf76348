//! One port for each process, which answers Thrift calls and HTTP requests about its communicators.
//!
//! It only reads what `oxcl-trace` keeps, on threads of its own, so it answers while a call is stuck.
//!
//! This crate is internal to oxcl and may change in any release. Use the `oxcl` crate.

mod client;
mod http;
mod metrics;
mod server;
mod service;
#[cfg(test)]
mod tests;
mod timed;
mod token;

/// Made by `thrift --gen rs -out src/generated comms_tracing.thrift`.
#[allow(clippy::all, unreachable_pub)]
#[path = "generated/comms_tracing.rs"]
#[rustfmt::skip]
mod idl;

pub use client::{Answer, Unanswered, ask};
pub use server::{Endpoint, Limits, Server, Site};
pub use token::Token;
