//! Links between two ranks, and how they come to be.
//!
//! A [`Link`] carries framed messages over shared memory, a socket or a net plugin. A process listens once
//! per job ([`Listener`]); after the ranks have swapped [`Card`]s, any [`Peers`] group among them opens links on first
//! use, each in a [`Lane`] of its own. Nothing here knows what a collective is.
//!
//! This crate is internal to oxcl and may change in any release. Use the `oxcl` crate.

mod card;
mod link;
mod links;
mod os;
mod pace;
mod peers;
mod plugin;
mod shm;
mod stream;
mod switchboard;

pub use card::{Card, Listener};
pub use link::{Header, Interest, Link, LinkError, MAX_PAYLOAD, Message};
pub use links::{Links, sleep};
pub use os::{Doorbell, HAS_SHARED_MEMORY, Mapping, Socket, host_name, random};
pub use pace::Arrivals;
pub use peers::{Lane, Peers, Port};
pub use plugin::{Direct, Lease, Progress, Region, Way, describe_net_plugin};
pub use shm::{LOW_LATENCY_PAYLOAD, ShmLink};
pub use switchboard::Connection;

/// Changes whenever ranks of two builds could misread each other.
pub const WIRE_VERSION: u32 = 1;
