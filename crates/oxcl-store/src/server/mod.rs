//! A store's server: one thread, which never blocks on a client.

mod outbox;
mod reactor;
mod session;
mod table;

use std::io::ErrorKind;
use std::thread::JoinHandle;
use std::time::Duration;

use mio::Waker;
use oxcl_core::fork::Maker;
use oxcl_core::{Error, Result};

use self::reactor::Reactor;
use crate::auth::Secret;
use crate::deadline::{Backoff, Deadline};
use crate::net;
use crate::store::failure;

/// The keys that our server treats specially start with this, whatever the client's prefix.
pub(crate) const SERVER_KEYS: &str = "oxcl/server/";
/// A key that starts with this is present for as long as a connection that set it is open.
pub(crate) const PRESENCE: &str = "oxcl/server/present/";
/// The key where the server lists the ranks that clients with a wrong secret claimed to be, 4 bytes each.
pub(crate) const REFUSED_RANKS: &str = "oxcl/server/refused";
/// The key where the server says why it cannot accept clients, for as long as it cannot.
pub(crate) const STARVED: &str = "oxcl/server/starved";
/// A child that is being spawned holds its parent's old listener for a moment.
const BUSY_PORT_GRACE: Duration = Duration::from_millis(300);

fn raw_key(key: &str) -> Vec<u8> {
    format!("/{key}").into_bytes()
}

/// A [`StoreServer`]'s secret and limits.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerOptions {
    secret: Option<Secret>,
    max_bytes: usize,
    max_connections: usize,
    /// Whether the server stops by itself once it has been used and its last client has left.
    pub(crate) until_deserted: bool,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self { secret: None, max_bytes: 1 << 30, max_connections: 1 << 17, until_deserted: false }
    }
}

impl ServerOptions {
    /// Serves only clients that prove they know `secret`. PyTorch's client cannot.
    pub fn secret(self, secret: Option<&str>) -> Self {
        Self { secret: secret.filter(|text| !text.is_empty()).map(Secret::new), ..self }
    }

    /// The limit on all keys, values and queues together, and again on bytes in transit. The default is 1 GiB.
    pub fn max_bytes(self, max_bytes: usize) -> Self {
        Self { max_bytes, ..self }
    }

    /// The limit on open connections. The default is 131,072.
    pub fn max_connections(self, max_connections: usize) -> Self {
        Self { max_connections, ..self }
    }
}

/// A server for [`TcpStore`](crate::TcpStore) and for PyTorch's `TCPStore` client. It stops when dropped.
#[derive(Debug)]
pub struct StoreServer {
    port: u16,
    stop: Waker,
    thread: Option<JoinHandle<()>>,
    maker: Maker,
}

impl StoreServer {
    /// Serves the store that clients know as `host:port`. Port 0 takes a free one.
    ///
    /// If the host is `localhost` or a loopback address, it listens there only. Otherwise it listens on
    /// all interfaces, by IPv4 and IPv6.
    pub fn bind(address: &str, options: ServerOptions) -> Result<Self> {
        let (host, port) = net::split(address)?;
        let (deadline, mut backoff) = (Deadline::after(BUSY_PORT_GRACE), Backoff::new());
        let (listeners, port) = loop {
            match net::listen(&host, port) {
                Ok(listening) => break listening,
                Err(error) if error.kind() != ErrorKind::AddrInUse => {
                    return Err(Error::system(format_args!("serve the store at {address}"), &error));
                }
                Err(_) if backoff.pause(deadline) => {}
                Err(_) => {
                    return Err(failure(format!(
                        "cannot serve at {address}: port {port} is in use, by another job or program"
                    )));
                }
            }
        };
        let cannot_start = |error| Error::system("start the store's server", &error);
        let (reactor, stop) = Reactor::new(listeners, options).map_err(cannot_start)?;
        let thread = std::thread::Builder::new().name("oxcl-store".into()).spawn(|| reactor.run());
        Ok(Self { port, stop, thread: Some(thread.map_err(cannot_start)?), maker: Maker::this_process() })
    }

    /// The port that it listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Lets the server run on until it stops by itself.
    pub(crate) fn detach(mut self) {
        self.thread = None;
    }
}

impl Drop for StoreServer {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if !self.maker.is_this_process() {
            // The thread is the parent's, and so is whatever the waker would wake.
            std::mem::forget(thread);
        } else if self.stop.wake().is_ok() {
            _ = thread.join();
        }
    }
}
