//! oxcl's C library: the ABI of NCCL 2.28, and some extensions. It only translates, to `oxcl::internal`.
//!
//! `include/nccl.h` is generated from the functions in `exports/`, with their doc comments.

#![cfg(target_os = "linux")]
// The whole crate is the edge to C. Every function asks of its pointers what the header says.
#![allow(unsafe_code, non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments)]

mod arguments;
mod config;
mod exports;
mod group;
mod handles;
mod outcome;
mod rank;
mod registered;
