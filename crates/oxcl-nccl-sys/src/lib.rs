//! NCCL's C types and functions, and how its library is found.
//!
//! Codes stay integers, so that one from a newer NCCL does no harm.
//! This crate is internal to oxcl and may change in any release. Use the `oxcl` crate.

#![allow(unsafe_code)]

mod find;
mod functions;
mod types;

pub use functions::Nccl;
pub use types::{Comm, Config, CudaStream, DataType, RedOp, Status, UniqueId, Version};
