//! The words that every other oxcl crate speaks: data types, reductions, errors and settings.
//!
//! This crate is internal to oxcl and may change in any release. Use the `oxcl` crate.

mod call;
mod copy;
mod dtype;
mod error;
pub mod fd;
pub mod file;
pub mod fork;
mod fp8;
pub mod log;
mod named;
mod op;
pub mod reduce;
pub mod settings;
mod threads;

pub use call::{Algorithm, Backend, CallKind, MAX_CHANNELS, MAX_RANKS, Protocol, Signature, Transport, mix};
pub use copy::{Swap, copy_bytes, prefetch, prefetch_to_write, stream_bytes};
pub use dtype::{DataType, Element};
pub use error::{Cause, Error, Fault, Ranks, Result, Side};
pub use fp8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
pub use named::UnknownName;
pub use op::{OpKind, ReduceOp, Scalar};
pub use threads::{join, lock, spawn};
