//! The key-value store (PyTorch's TCPStore protocol), and how ranks find each other through it.
//!
//! This crate is internal to oxcl and may change in any release. Use the `oxcl` crate.

mod auth;
mod client;
mod deadline;
mod interfaces;
mod join;
mod launch;
mod meeting;
mod net;
mod server;
mod store;
mod unique_id;
mod wire;

pub use client::{StoreOptions, TcpStore};
pub use interfaces::own_addresses;
pub use join::{JoinRequest, Roster, join};
pub use launch::Launch;
pub use meeting::Meeting;
pub use server::{ServerOptions, StoreServer};
pub use store::Store;
pub use unique_id::UniqueId;

#[cfg(test)]
mod fuzz;
