//! Takes connections, within limits, and tells from the first byte which protocol each speaks.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use oxcl_core::fork::Private;
use oxcl_core::{Error, Result, lock};
use oxcl_trace::dump::Dump;

use crate::timed::Timed;
use crate::{Token, http, service};

/// What one port grants its clients.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The longest request.
    pub request_bytes: usize,
    /// For a request to arrive, and again for its answer to be taken.
    pub time: Duration,
    /// Between two requests on one connection.
    pub idle: Duration,
    /// One more takes the place of the connection that has gone longest without an answer.
    pub connections: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            request_bytes: 8 << 10,
            time: Duration::from_secs(10),
            idle: Duration::from_secs(300),
            connections: 16,
        }
    }
}

/// Where a rank of the job serves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Endpoint {
    /// The rank.
    pub rank: usize,
    /// Its host, unless that is the one which tells of it.
    pub host: Option<IpAddr>,
    /// Its port.
    pub port: u16,
}

/// What a port serves, and to whom.
pub struct Site {
    /// The process's rank.
    pub rank: usize,
    /// The size of its job.
    pub world_size: usize,
    /// Rank 0's port.
    pub first_port: u16,
    /// What clients must show.
    pub token: Option<Token>,
    /// The state of the process now.
    pub dump: fn() -> Dump,
    /// The ranks that can be reached, once all have joined.
    pub endpoints: OnceLock<Vec<Endpoint>>,
}

impl Site {
    /// The port of `rank`, if there is one that high.
    pub fn port_of(&self, rank: usize) -> Option<u16> {
        self.first_port.checked_add(rank.try_into().ok()?)
    }

    pub(crate) fn admits(&self, shown: Option<&str>) -> bool {
        self.token.as_ref().is_none_or(|token| token.is(shown.unwrap_or_default()))
    }

    /// Until the ranks have joined, their hosts are unknown, and this one is the best guess.
    pub(crate) fn known_endpoints(&self) -> Vec<Endpoint> {
        let here = |rank| Some(Endpoint { rank, host: None, port: self.port_of(rank)? });
        self.endpoints.get().cloned().unwrap_or_else(|| (0..self.world_size).map_while(here).collect())
    }
}

struct Connection {
    socket: Private<TcpStream>,
    answered: Mutex<Instant>,
}

/// A port that is being served. Dropping it ends that.
pub struct Server {
    address: SocketAddr,
    stopping: Arc<AtomicBool>,
}

impl Server {
    /// Serves `site` at `address`.
    pub fn start(address: SocketAddr, site: Arc<Site>, limits: Limits) -> Result<Self> {
        let refused = |error| Error::system(format!("serve on {address}, as OXCL_SERVE asks"), &error);
        let listener = Private::new(TcpListener::bind(address).map_err(refused)?);
        let server = Self { address: listener.local_addr().map_err(refused)?, stopping: Arc::default() };
        let stopping = server.stopping.clone();
        oxcl_core::spawn("oxcl-serve", move || admit(&listener, &site, limits, &stopping))?;
        Ok(server)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stopping.store(true, Relaxed);
        _ = TcpStream::connect_timeout(&self.address, Duration::from_secs(1));
    }
}

fn admit(listener: &TcpListener, site: &Arc<Site>, limits: Limits, stopping: &AtomicBool) {
    // Each thread owns its connection, so that the socket closes as the thread ends.
    let mut open: Vec<(std::sync::Weak<Connection>, JoinHandle<()>)> = Vec::new();
    let hang_up = |(connection, thread): (std::sync::Weak<Connection>, _)| {
        _ = connection.upgrade().map(|connection| connection.socket.shutdown(Shutdown::Both));
        oxcl_core::join(thread);
    };
    let on_loopback = listener.local_addr().is_ok_and(|address| address.ip().to_canonical().is_loopback());
    for socket in listener.incoming().take_while(|_| !stopping.load(Relaxed)) {
        let Ok(socket) = socket.map(Private::new) else {
            // Most likely the process is out of descriptors, and the caller stays in the queue.
            std::thread::sleep(Duration::from_millis(100));
            continue;
        };
        open.retain(|(_, thread)| !thread.is_finished());
        if open.len() >= limits.connections {
            let answered = |&at: &usize| open[at].0.upgrade().map(|connection| *lock(&connection.answered));
            (0..open.len()).min_by_key(answered).into_iter().for_each(|at| hang_up(open.swap_remove(at)));
        }
        let (connection, site) =
            (Arc::new(Connection { socket, answered: Instant::now().into() }), site.clone());
        let weak = Arc::downgrade(&connection);
        let thread = oxcl_core::spawn("oxcl-answer", move || {
            if let Err(error) = converse(&connection, &site, limits, on_loopback) {
                oxcl_core::debug!("dropped a client of OXCL_SERVE: {error}");
            }
        });
        open.extend(thread.ok().map(|thread| (weak, thread)));
    }
    open.into_iter().for_each(hang_up);
}

fn converse(connection: &Connection, site: &Site, limits: Limits, on_loopback: bool) -> io::Result<()> {
    let socket = &*connection.socket;
    socket.set_nodelay(true)?;
    let mut input = BufReader::new(Timed::new(socket, limits.time));
    loop {
        let first = match input.fill_buf() {
            Ok([]) => return Ok(()),
            Ok([first, ..]) => *first,
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) => return Err(error),
        };
        *input.get_mut() = Timed::new(socket, limits.time);
        let mut request = input.by_ref().take(limits.request_bytes as u64);
        let (answer, go_on) = match first {
            b'A'..=b'Z' => (http::answer(&mut request, site, socket.local_addr()?.ip(), on_loopback)?, false),
            _ => service::answer(&mut request, first == 0, site)?,
        };
        Timed::new(socket, limits.time).write_all(&answer)?;
        if !go_on {
            // Closing with a request half read would reset the connection, and could lose the answer.
            socket.shutdown(Shutdown::Write)?;
            return io::copy(&mut input.take(8 * limits.request_bytes as u64), &mut io::sink()).map(drop);
        }
        *lock(&connection.answered) = Instant::now();
        *input.get_mut() = Timed::new(socket, limits.idle);
    }
}
