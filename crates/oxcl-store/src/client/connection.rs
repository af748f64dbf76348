//! One blocking connection to a store: its greeting, and replies read under a deadline.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use oxcl_core::fork::Private;

use super::StoreOptions;
use crate::deadline::Deadline;
use crate::wire::{self, Request};
use crate::{auth, net};

/// How long past a wait's timeout the server may take to confirm that it is cancelled.
const CANCEL_GRACE: Duration = Duration::from_secs(2);
const PING: [u8; 4] = *b"oxcl";

/// A socket whose reads and writes end at a deadline, however often signals interrupt them.
#[derive(Debug)]
struct Timed {
    stream: Private<TcpStream>,
    deadline: Deadline,
}

impl Timed {
    fn patiently(
        &self,
        mut step: impl FnMut(&TcpStream, Duration) -> io::Result<usize>,
    ) -> io::Result<usize> {
        use ErrorKind::{Interrupted, TimedOut, WouldBlock};
        loop {
            match step(&self.stream, self.deadline.left().max(Duration::from_micros(1))) {
                Err(error) if matches!(error.kind(), Interrupted | WouldBlock | TimedOut) => {
                    if self.deadline.has_passed() {
                        return Err(io::Error::new(TimedOut, "no answer in time"));
                    }
                }
                result => return result,
            }
        }
    }
}

impl Read for Timed {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let read = self.patiently(|mut stream, left| {
            stream.set_read_timeout(Some(left))?;
            // On Windows, a read that times out may lose what was just arriving. A peek takes nothing.
            if cfg!(windows) {
                stream.peek(&mut [0])?;
            }
            stream.read(bytes)
        })?;
        if read == 0 { Err(io::Error::new(ErrorKind::UnexpectedEof, "the server hung up")) } else { Ok(read) }
    }
}

impl Write for Timed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.patiently(|mut stream, left| {
            stream.set_write_timeout(Some(left))?;
            stream.write(bytes)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn malformed() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "the answer is not in the store's protocol")
}

/// Whether the two sides' secrets differ, which trying again will not mend.
pub fn is_refusal(error: &io::Error) -> bool {
    error.kind() == ErrorKind::PermissionDenied && error.raw_os_error().is_none()
}

/// After an error from any method, the connection is out of step and must be dropped.
#[derive(Debug)]
pub struct Connection(BufReader<Timed>);

impl Connection {
    pub fn open(address: SocketAddr, options: &StoreOptions, timeout: Duration) -> io::Result<Self> {
        let deadline = Deadline::after(timeout);
        let stream = net::connect(address, timeout.max(Duration::from_millis(1)))?;
        let mut connection = Self(BufReader::new(Timed { stream, deadline }));
        connection.command(Request::Validate)?;
        connection.prove(options)?;
        Ok(connection)
    }

    fn prove(&mut self, options: &StoreOptions) -> io::Result<()> {
        let refusal = |why: &str| Err(io::Error::new(ErrorKind::PermissionDenied, why));
        let mut exchange = |expected: &[u8]| {
            self.send(&[Request::CompareSet { key: auth::KEY, expected, desired: &[] }])?.bytes()
        };
        let nonce = auth::nonce().map_err(io::Error::other)?;
        let challenge = exchange(&nonce)?;
        if challenge == nonce {
            return if options.demand_proof { refusal("it is another job's store") } else { Ok(()) };
        }
        let secret = options.secret.clone().unwrap_or_default();
        let mut proof = secret.tag(&[auth::CLIENT, &nonce, &challenge]).to_vec();
        proof.extend(options.rank.iter().flat_map(|rank| rank.to_le_bytes()));
        if secret.verify(&[auth::SERVER, &nonce, &challenge], &exchange(&proof)?) {
            Ok(())
        } else if options.secret.is_some() {
            refusal("it has a different secret (OXCL_SECRET)")
        } else {
            refusal("it demands a secret (OXCL_SECRET), and none is set here")
        }
    }

    pub fn local_address(&self) -> io::Result<SocketAddr> {
        self.0.get_ref().stream.local_addr()
    }

    pub fn allow(&mut self, timeout: Duration) {
        self.0.get_mut().deadline = Deadline::after(timeout);
    }

    /// An error of the kind `InvalidInput` means that a request is past a limit, and nothing was sent.
    pub fn send(&mut self, requests: &[Request<'_>]) -> io::Result<&mut Self> {
        let mut bytes = Vec::new();
        for request in requests {
            request.encode(&mut bytes).map_err(|why| io::Error::new(ErrorKind::InvalidInput, why))?;
        }
        self.0.get_mut().write_all(&bytes)?;
        Ok(self)
    }

    /// Sends a request that has no reply, and waits until the server has carried it out.
    pub fn command(&mut self, request: Request<'_>) -> io::Result<()> {
        if self.send(&[request, Request::Ping(PING)])?.array()? == PING { Ok(()) } else { Err(malformed()) }
    }

    /// Whether `keys` all came within `timeout`.
    pub fn wait(&mut self, keys: Vec<&[u8]>, timeout: Duration) -> io::Result<bool> {
        self.send(&[Request::Wait(keys)])?;
        let for_replies = self.0.get_ref().deadline.left();
        self.allow(timeout);
        let came = match self.array() {
            Ok([wire::WAIT_OVER]) => true,
            Ok(_) => return Err(malformed()),
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                self.allow(CANCEL_GRACE);
                match self.send(&[Request::CancelWait])?.array()? {
                    [wire::WAIT_CANCELLED] => false,
                    [wire::WAIT_OVER] if self.array()? == [wire::WAIT_CANCELLED] => true,
                    _ => return Err(malformed()),
                }
            }
            Err(error) => return Err(error),
        };
        self.allow(for_replies);
        Ok(came)
    }

    pub fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    pub fn integer(&mut self) -> io::Result<i64> {
        self.array().map(i64::from_le_bytes)
    }

    pub fn count(&mut self) -> io::Result<usize> {
        usize::try_from(self.integer()?).map_err(|_| malformed())
    }

    /// Memory grows as the bytes arrive, so a false length costs nothing. The length has no limit, because
    /// PyTorch's server lets APPEND grow a value without one.
    pub fn bytes(&mut self) -> io::Result<Vec<u8>> {
        let len = self.count()?;
        let mut bytes = Vec::with_capacity(len.min(1 << 20));
        self.0.by_ref().take(len as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}
