//! Every call that this crate makes to the operating system.
//!
//! `linux` and `portable` offer the same names. The second serves Windows and macOS, and has TCP alone.

mod cores;
#[cfg(target_os = "linux")]
mod linux;
mod poll;
#[cfg(not(target_os = "linux"))]
mod portable;
mod socket;

use std::time::Duration;

pub(crate) use self::cores::Cores;
#[cfg(target_os = "linux")]
use self::linux as system;
pub use self::poll::Doorbell;
pub(crate) use self::poll::PollSet;
#[cfg(not(target_os = "linux"))]
use self::portable as system;
pub(crate) use self::socket::Address;
pub use self::socket::Socket;
pub use self::system::machine::host_name;
pub(crate) use self::system::machine::{kernel_id, network_id, page_size};
pub use self::system::memory::Mapping;

/// Whether ranks on one host can share memory here, and have the local sockets that hand it over.
pub const HAS_SHARED_MEMORY: bool = cfg!(target_os = "linux");

/// What the kernel has counted of a TCP connection's outgoing data, since the connection was made.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Departed {
    /// The bytes that the peer's kernel has acknowledged.
    pub bytes: u64,
    /// The time with data on its way, less that in which the peer's program had left no room for more.
    pub busy: Duration,
    /// Bytes a second in the last flight of data that was timed, unless that may have been a few packets.
    pub rate: Option<u64>,
}

impl Departed {
    /// The kernel counts time in ticks, which as a rule are no longer than this.
    pub const TICK: Duration = Duration::from_millis(4);

    /// `None` unless the socket is TCP, on Linux 4.10 or later.
    pub fn of(socket: &Socket) -> Option<Self> {
        system::socket::departed(socket.raw())
    }
}

/// Bytes that nobody can guess.
pub fn random<const N: usize>() -> oxcl_core::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| oxcl_core::Error::System { message: format!("cannot get random bytes: {error}") })?;
    Ok(bytes)
}
