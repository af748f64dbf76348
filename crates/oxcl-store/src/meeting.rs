//! An open store, and the servers that this process hosts for its communicators.

use std::fmt;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use oxcl_core::Result;
use oxcl_core::fork::Maker;

use crate::store::failure;
use crate::{ServerOptions, Store, StoreServer, TcpStore, net};

/// Where the ranks of a job meet.
#[derive(Clone)]
pub struct Meeting {
    /// The store. Holding it keeps alive a server that this process hosts.
    pub store: Arc<dyn Store>,
    /// Whether the job is on loopback only.
    pub loopback: bool,
    /// This rank's address on the route to the store. It is a loopback address only if the job is on loopback.
    pub local_ip: Option<IpAddr>,
}

impl Meeting {
    pub(crate) fn new(store: TcpStore, loopback: bool) -> Self {
        let local_ip = store.local_ip().filter(|ip| loopback || !ip.is_loopback());
        Self { store: Arc::new(store), loopback, local_ip }
    }
}

impl fmt::Debug for Meeting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Meeting");
        fields.field("loopback", &self.loopback).field("local_ip", &self.local_ip).finish_non_exhaustive()
    }
}

struct Hosted {
    /// The loopback addresses that it listens on, or none for all interfaces.
    place: Option<Vec<IpAddr>>,
    options: ServerOptions,
    server: Arc<StoreServer>,
    maker: Maker,
}

/// Servers start and stop under this lock, so a port is free by the time its server is seen to be gone.
fn hosted() -> MutexGuard<'static, Vec<Hosted>> {
    static HOSTED: Mutex<Vec<Hosted>> = Mutex::new(Vec::new());
    HOSTED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A share in a server of this process. The server stops with the last one.
pub(crate) struct Lease {
    server: Option<Arc<StoreServer>>,
    pub port: u16,
    maker: Maker,
}

impl Lease {
    pub fn take(host: &str, port: u16, options: ServerOptions) -> Result<Self> {
        let (place, maker, mut hosted) = (net::loopback(host), Maker::this_process(), hosted());
        hosted.retain(|entry| entry.maker.is_this_process());
        let server = match hosted.iter().find(|entry| entry.server.port() == port && entry.place == place) {
            Some(entry) if entry.options == options => entry.server.clone(),
            Some(_) => return Err(failure(format!("this process serves port {port} with another secret"))),
            None => {
                let server = Arc::new(StoreServer::bind(&net::show(host, port), options.clone())?);
                hosted.push(Hosted { place, options, server: server.clone(), maker });
                server
            }
        };
        Ok(Self { port: server.port(), server: Some(server), maker })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // In a forked child, the lock may be held by a thread that is not there.
        if self.maker.is_this_process() {
            let mut hosted = hosted();
            self.server = None;
            hosted.retain(|entry| Arc::strong_count(&entry.server) > 1);
        }
    }
}
