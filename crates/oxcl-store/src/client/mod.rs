//! The client of a store, ours or PyTorch's.

mod connection;
mod dial;

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use oxcl_core::fork::Maker;
use oxcl_core::{Error, Result};

use self::connection::Connection;
use crate::auth::Secret;
use crate::deadline::Deadline;
use crate::server::SERVER_KEYS;
use crate::store::{failure, in_time};
use crate::wire::Request;
use crate::{Store, net};

const MAX_IDLE_CONNECTIONS: usize = 4;
/// What a reply gets however short the timeout: a server that is merely busy should not look lost.
const LEAST_REPLY_TIME: Duration = Duration::from_secs(2);

/// How a [`TcpStore`] connects.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct StoreOptions {
    timeout: Duration,
    secret: Option<Secret>,
    count_in: bool,
    prefix: String,
    /// Whether a server that does not know the secret is the wrong server.
    pub(crate) demand_proof: bool,
    /// Told to a server that refuses us, so that rank 0 can say why this rank is missing.
    pub(crate) rank: Option<u32>,
    /// Held for as long as the client lives, if the server is in this process.
    pub(crate) server: Option<Arc<dyn std::any::Any + Send + Sync>>,
}

impl Default for StoreOptions {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(300),
            secret: None,
            count_in: false,
            prefix: "/".into(),
            demand_proof: false,
            rank: None,
            server: None,
        }
    }
}

impl StoreOptions {
    /// How long to keep trying to connect, and to wait for a reply. The default is 300 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The secret to prove, if the server asks.
    pub fn secret(self, secret: Option<&str>) -> Self {
        Self { secret: secret.filter(|text| !text.is_empty()).map(Secret::new), ..self }
    }

    /// Counts this client among the workers that a PyTorch server waits for.
    pub fn count_as_worker(self) -> Self {
        Self { count_in: true, ..self }
    }

    /// Keeps this client's keys under `prefix`, as PyTorch's `PrefixStore` does.
    pub fn prefix(self, prefix: &str) -> Self {
        Self { prefix: format!("{}{prefix}/", self.prefix), ..self }
    }
}

#[derive(Debug)]
struct Pool {
    address: SocketAddr,
    idle: Vec<Connection>,
}

/// A client of [`StoreServer`](crate::StoreServer) or of PyTorch's `TCPStore`, with the same keys as
/// PyTorch's client. The basic operations are those of [`Store`].
///
/// Threads may share it: each call under way has its own connection, so a wait holds up nobody else.
/// A call whose connection breaks fails and is not repeated; the next call connects afresh.
#[derive(Debug)]
pub struct TcpStore {
    hosts: Vec<String>,
    port: u16,
    pool: Mutex<Pool>,
    local_ip: Option<IpAddr>,
    maker: Maker,
    options: StoreOptions,
}

impl TcpStore {
    /// Connects to `host:port`, trying all of the host's addresses with back-off until the timeout.
    pub fn connect(address: &str, options: StoreOptions) -> Result<Self> {
        let (host, port) = net::split(address)?;
        Self::connect_any(vec![host], port, options)
    }

    pub(crate) fn connect_any(hosts: Vec<String>, port: u16, options: StoreOptions) -> Result<Self> {
        let (address, connection) = dial::dial(&hosts, port, &options, options.timeout)?;
        let local_ip = connection.local_address().ok().map(|local| local.ip().to_canonical());
        let pool = Mutex::new(Pool { address, idle: vec![connection] });
        Ok(Self { hosts, port, pool, local_ip, maker: Maker::this_process(), options })
    }

    pub(crate) fn local_ip(&self) -> Option<IpAddr> {
        self.local_ip
    }

    /// Waits until all `keys` are present. A queue is present while it is not empty.
    pub fn wait(&self, keys: &[&str], timeout: Duration) -> Result<()> {
        self.after_wait(keys, timeout, |_, _| Ok(()))
    }

    /// Waits for all `keys`, and returns their values.
    pub fn multi_get(&self, keys: &[&str], timeout: Duration) -> Result<Vec<Vec<u8>>> {
        self.after_wait(keys, timeout, |to, raw| {
            to.send(&[Request::MultiGet(raw)])?;
            keys.iter().map(|_| to.bytes()).collect()
        })
    }

    /// Sets several keys in one request.
    pub fn multi_set(&self, pairs: &[(&str, &[u8])]) -> Result<()> {
        let keys: Vec<_> = pairs.iter().map(|(key, _)| self.raw(key)).collect();
        let pairs = keys.iter().zip(pairs).map(|(key, (_, value))| (&key[..], *value)).collect();
        self.call(|to| to.command(Request::MultiSet(pairs)))
    }

    /// Adds `value` to the end of `key`'s value, creating the key if need be.
    pub fn append(&self, key: &str, value: &[u8]) -> Result<()> {
        self.call(|to| to.command(Request::Append(&self.raw(key), value)))
    }

    /// How many keys the server holds, under any prefix. Queues do not count.
    pub fn num_keys(&self) -> Result<usize> {
        self.call(|to| to.send(&[Request::NumKeys])?.count())
    }

    /// The keys under this client's prefix, in no particular order.
    pub fn list_keys(&self) -> Result<Vec<String>> {
        let keys: Vec<_> = self.call(|to| {
            let count = to.send(&[Request::ListKeys])?.count()?;
            (0..count).map(|_| to.bytes()).collect()
        })?;
        let ours = keys.iter().filter_map(|key| key.strip_prefix(self.options.prefix.as_bytes()));
        Ok(ours.map(|key| String::from_utf8_lossy(key).into_owned()).collect())
    }

    /// Adds `value` to the back of the queue `key`.
    pub fn queue_push(&self, key: &str, value: &[u8]) -> Result<()> {
        self.call(|to| to.command(Request::QueuePush(&self.raw(key), value)))
    }

    /// Takes the front of the queue `key`, waiting up to `timeout` for there to be one.
    pub fn queue_pop(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        let deadline = Deadline::after(timeout);
        loop {
            let front = self.after_wait(&[key], deadline.left(), |to, raw| {
                let len = to.send(&[Request::QueuePop(raw[0])])?.count()?;
                (len > 0).then(|| to.bytes()).transpose()
            });
            // Another client may get there between the wait and the pop.
            match in_time(front)?.flatten() {
                Some(value) => return Ok(value),
                None if deadline.has_passed() => return Err(ran_out(&[key], timeout)),
                None => {}
            }
        }
    }

    /// The length of the queue `key`.
    pub fn queue_len(&self, key: &str) -> Result<usize> {
        self.call(|to| to.send(&[Request::QueueLen(&self.raw(key))])?.count())
    }

    /// Checks that the server answers.
    pub fn ping(&self) -> Result<()> {
        self.call(|to| to.send(&[Request::Ping([0; 4])])?.array::<4>().map(drop))
    }

    fn raw(&self, key: &str) -> Vec<u8> {
        // The server knows nothing of our prefix when it sets its own keys.
        let prefix = if key.starts_with(SERVER_KEYS) { "/" } else { &self.options.prefix };
        [prefix, key].concat().into_bytes()
    }

    fn pool(&self) -> Result<MutexGuard<'_, Pool>> {
        if !self.maker.is_this_process() {
            return Err(failure("a client cannot be used after a fork: connect again in the child"));
        }
        Ok(self.pool.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn after_wait<T>(
        &self,
        keys: &[&str],
        timeout: Duration,
        then: impl FnOnce(&mut Connection, Vec<&[u8]>) -> io::Result<T>,
    ) -> Result<T> {
        let raw: Vec<_> = keys.iter().map(|key| self.raw(key)).collect();
        let raw: Vec<_> = raw.iter().map(Vec::as_slice).collect();
        self.call(|to| to.wait(raw.clone(), timeout)?.then(|| then(to, raw)).transpose())?
            .ok_or_else(|| ran_out(keys, timeout))
    }

    fn call<T>(&self, exchange: impl FnOnce(&mut Connection) -> io::Result<T>) -> Result<T> {
        let timeout = self.options.timeout.max(LEAST_REPLY_TIME);
        let (address, idle) = self.pool().map(|mut pool| (pool.address, pool.idle.pop()))?;
        let lost = |error: io::Error| {
            if net::is_out_of_descriptors(&error) {
                return Error::system("connect to the store", &error);
            }
            _ = self.pool().map(|mut pool| pool.idle.clear());
            let why = match error.kind() {
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                    "; it has ended, or it refused the request (past a limit, or a sum with a non-number)"
                }
                _ => "",
            };
            failure(format!("lost the server at {address}: {error}{why}"))
        };
        let mut connection =
            idle.map_or_else(|| Connection::open(address, &self.options, timeout), Ok).map_err(lost)?;
        connection.allow(timeout);
        let result = match exchange(&mut connection) {
            Ok(value) => Ok(value),
            Err(error) if error.kind() == ErrorKind::InvalidInput && error.raw_os_error().is_none() => {
                Err(failure(error.to_string()))
            }
            Err(error) => return Err(lost(error)),
        };
        let mut pool = self.pool()?;
        if pool.idle.len() < MAX_IDLE_CONNECTIONS {
            pool.idle.push(connection);
        }
        result
    }
}

fn ran_out(keys: &[&str], timeout: Duration) -> Error {
    let shown = &keys[..keys.len().min(8)];
    let more = if shown.len() < keys.len() { " and more" } else { "" };
    Error::Store { message: format!("waited {timeout:.1?} for the keys {shown:?}{more}"), timed_out: true }
}

impl Store for TcpStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.call(|to| to.command(Request::Set(&self.raw(key), value)))
    }

    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        self.after_wait(&[key], timeout, |to, raw| to.send(&[Request::Get(raw[0])])?.bytes())
    }

    fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.call(|to| to.send(&[Request::Add(&self.raw(key), delta)])?.integer())
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.call(|to| to.send(&[Request::CompareSet { key: &self.raw(key), expected, desired }])?.bytes())
    }

    fn check(&self, keys: &[&str]) -> Result<bool> {
        let raw: Vec<_> = keys.iter().map(|key| self.raw(key)).collect();
        let request = Request::Check(raw.iter().map(Vec::as_slice).collect());
        self.call(|to| Ok(to.send(&[request])?.array()? == [0]))
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.call(|to| Ok(to.send(&[Request::Delete(&self.raw(key))])?.integer()? == 1))
    }

    fn reconnect(&self, timeout: Duration) -> Result<bool> {
        let (address, connection) = dial::dial(&self.hosts, self.port, &self.options, timeout)?;
        *self.pool()? = Pool { address, idle: vec![connection] };
        Ok(true)
    }

    fn is_served_here(&self) -> bool {
        self.options.server.is_some()
    }
}
