//! NCCL's C types and functions, and how its library is found.
//!
//! Codes stay integers, so that one from a newer NCCL does no harm.
//! This crate is internal to oxcl and may change in any release. Use the `oxcl` crate.

#![allow(unsafe_code)]

pub mod abi;
mod find;
mod functions;
pub mod net;
pub mod plugin;
pub mod profiler;
pub mod tuner;
mod types;

pub use functions::Nccl;
pub use types::*;
