//! Makes connections without ever blocking.
//!
//! A handle holds the listener's address, and a random token that the caller must show.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::ops::Range;

use oxcl_nccl_sys::net::Handle;
use socket2::{Domain, Socket, Type};

use crate::attempt;

const TOKEN: Range<usize> = 0..16;
const ADDRESS: Range<usize> = 16..32;
const PORT: Range<usize> = 32..34;
/// Zero as the listener writes it. Between tries, the caller keeps its socket here.
const PROGRESS: Range<usize> = 40..48;
/// Callers that have not shown the token. Past this many, the oldest is dropped.
const MOST_STRANGERS: usize = 16;

fn field<const N: usize>(handle: &Handle, range: Range<usize>) -> [u8; N] {
    std::array::from_fn(|at| handle[range.start + at])
}

pub struct Listener {
    socket: TcpListener,
    token: [u8; 16],
    callers: VecDeque<TcpStream>,
}

impl Listener {
    pub fn new(address: IpAddr, handle: &mut Handle) -> io::Result<Self> {
        let (socket, mut token) = (TcpListener::bind((address, 0))?, [0; 16]);
        socket.set_nonblocking(true)?;
        getrandom::fill(&mut token).map_err(|error| io::Error::other(error.to_string()))?;
        let address = match address {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        handle.fill(0);
        handle[TOKEN].copy_from_slice(&token);
        handle[ADDRESS].copy_from_slice(&address.octets());
        handle[PORT].copy_from_slice(&socket.local_addr()?.port().to_le_bytes());
        Ok(Self { socket, token, callers: VecDeque::new() })
    }

    pub fn accept(&mut self) -> io::Result<Option<TcpStream>> {
        if let Some((caller, _)) = attempt(self.socket.accept())? {
            caller.set_nonblocking(true)?;
            self.callers.truncate(MOST_STRANGERS - 1);
            self.callers.push_front(caller);
        }
        let mut shown = [0; 16];
        let knows = |caller: &TcpStream| matches!(caller.peek(&mut shown), Ok(16)) && shown == self.token;
        let found = self.callers.iter().position(knows).and_then(|at| self.callers.remove(at));
        found.map(|mut caller| caller.read_exact(&mut shown).map(|()| caller)).transpose()
    }
}

fn open(address: SocketAddr, traffic_class: Option<u32>) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    socket.set_tcp_nodelay(true)?;
    match traffic_class {
        Some(class) if address.is_ipv4() => socket.set_tos_v4(class)?,
        Some(class) => socket.set_tclass_v6(class)?,
        None => {}
    }
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// One try at connecting.
///
/// # Safety
/// The handle is as a listener made it, or as the last try left it.
pub unsafe fn dial(handle: &mut Handle, traffic_class: Option<u32>) -> io::Result<Option<Socket>> {
    let ip = Ipv6Addr::from(field::<16>(handle, ADDRESS)).to_canonical();
    let address = SocketAddr::new(ip, u16::from_le_bytes(field(handle, PORT)));
    let explain = |error: io::Error| {
        let hint = if ip.is_loopback() { "; between hosts, set NCCL_SOCKET_IFNAME" } else { "" };
        io::Error::other(format!("cannot connect to {address}: {error}{hint}"))
    };
    let socket = match u64::from_ne_bytes(field(handle, PROGRESS)) {
        0 => Box::new(open(address, traffic_class).map_err(explain)?),
        // SAFETY: the last try left it there.
        kept => unsafe { Box::from_raw(kept as *mut Socket) },
    };
    handle[PROGRESS].fill(0);
    match attempt(socket.send_with_flags(&handle[TOKEN], libc::MSG_NOSIGNAL)).map_err(explain)? {
        Some(sent) if sent == TOKEN.len() => Ok(Some(*socket)),
        Some(_) => Err(explain(ErrorKind::WriteZero.into())),
        None => {
            handle[PROGRESS].copy_from_slice(&(Box::into_raw(socket) as u64).to_ne_bytes());
            Ok(None)
        }
    }
}

#[test]
fn only_the_holder_of_the_handle_is_accepted_and_it_has_its_traffic_class() {
    let mut handle = [0; 128];
    let mut listener = Listener::new([127, 0, 0, 1].into(), &mut handle).unwrap();
    let mut wrong = handle;
    wrong[TOKEN.start] ^= 1;
    let connect = |handle: &mut Handle| loop {
        // SAFETY: each is a listener's handle.
        if let Some(socket) = unsafe { dial(handle, Some(96)) }.unwrap() {
            break socket;
        }
    };
    let (_stranger, caller) = (connect(&mut wrong), connect(&mut handle));
    let accepted = std::iter::repeat_with(|| listener.accept()).find_map(Result::unwrap).unwrap();
    assert_eq!(accepted.peer_addr().ok(), caller.local_addr().unwrap().as_socket());
    assert_eq!(caller.tos_v4().unwrap(), 96);
}
