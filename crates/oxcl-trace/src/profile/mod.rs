//! Events for a profiler.

mod net;

pub use self::net::{net_callback, net_parent};
