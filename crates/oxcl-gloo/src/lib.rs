//! The real Gloo, through a C++ shim that is loaded at run time.
//!
//! Nothing here compares the ranks' calls, and Gloo aborts the process if their sizes differ.
//!
//! This crate is internal to oxcl and may change in any release. Use the `oxcl` crate.

#![allow(unsafe_code)]

mod abi;
mod fingerprint;
mod load;
mod mesh;
mod os;

pub use abi::Kind;
pub use load::Gloo;
pub use mesh::{Collective, Directory, Failure, Mesh, Message, Network, Vigil};
