//! Addresses and sockets: where this crate asks the operating system about the network.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use oxcl_core::fork::Private;
use oxcl_core::{Error, Result};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

pub type Listener = Private<mio::net::TcpListener>;

/// A host without the brackets of an IPv6 literal.
pub fn bare(host: &str) -> &str {
    host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host)
}

/// Splits `host:port`. An IPv6 literal needs no brackets, since the port is not optional.
pub fn split(address: &str) -> Result<(String, u16)> {
    let parts = address.rsplit_once(':').and_then(|(host, port)| Some((bare(host), port.parse().ok()?)));
    match parts {
        Some((host, port)) if is_host(host) => Ok((host.to_owned(), port)),
        _ => Err(Error::invalid(format!("the address {address:?} is not of the form host:port"))),
    }
}

/// Whether `host` has the form of a name or an address.
pub fn is_host(host: &str) -> bool {
    let without_zone = host.split_once('%').map_or(host, |(address, _)| address);
    let in_name = |letter: char| letter.is_alphanumeric() || "-_.".contains(letter);
    without_zone.parse::<Ipv6Addr>().is_ok() || (!host.is_empty() && host.chars().all(in_name))
}

pub fn show(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// The addresses of a host that means loopback on every machine. A machine's own name does not, even where
/// it resolves to 127.0.1.1.
pub fn loopback(host: &str) -> Option<Vec<IpAddr>> {
    if host.eq_ignore_ascii_case("localhost") {
        return Some(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
    }
    host.parse().ok().map(|ip: IpAddr| ip.to_canonical()).filter(IpAddr::is_loopback).map(|ip| vec![ip])
}

pub fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    match loopback(host) {
        Some(ips) => Ok(ips.into_iter().map(|ip| SocketAddr::new(ip, port)).collect()),
        None => Ok((host, port).to_socket_addrs()?.collect()),
    }
}

/// The address that this machine would use to reach `host`, unless it is loopback. Nothing is sent.
pub fn route_to(host: &str, port: u16) -> Option<IpAddr> {
    resolve(host, port).ok()?.into_iter().find_map(|address| {
        let any: IpAddr =
            if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(address).ok()?;
        Some(socket.local_addr().ok()?.ip()).filter(|ip| !ip.is_loopback())
    })
}

/// The addresses that a peer could dial, with their interfaces' names. Interfaces that are down come last.
pub fn interfaces() -> io::Result<Vec<(String, IpAddr)>> {
    let mut all = if_addrs::get_if_addrs()?;
    // An IPv6 link-local address means nothing without a scope, which differs from host to host.
    all.retain(|each| !matches!(each.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local()));
    all.sort_by_key(|each| !each.is_oper_up());
    Ok(all.into_iter().map(|each| (each.name.clone(), each.ip())).collect())
}

/// Whether `host` resolves, and only to addresses that this machine does not have.
pub fn is_elsewhere(host: &str) -> bool {
    let foreign = |address: &SocketAddr| {
        UdpSocket::bind(address).is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
    };
    resolve(host, 0).is_ok_and(|addresses| addresses.iter().all(foreign))
}

/// Whether the process or the system has run out of descriptors.
pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    const ENFILE: i32 = 23;
    const EMFILE: i32 = 24;
    const WSAEMFILE: i32 = 10024;
    let codes: &[i32] = if cfg!(windows) { &[WSAEMFILE] } else { &[ENFILE, EMFILE] };
    error.raw_os_error().is_some_and(|code| codes.contains(&code))
}

fn socket_for(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    // Lets a server bind a port that closed connections still hold. On Windows it would share live ports.
    socket.set_reuse_address(cfg!(unix))?;
    Ok(socket)
}

fn listen_at(ip: IpAddr, port: u16) -> io::Result<Listener> {
    let address = SocketAddr::new(ip, port);
    let socket = socket_for(address)?;
    if ip == Ipv6Addr::UNSPECIFIED {
        socket.set_only_v6(false)?;
    }
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(i32::MAX)?;
    Ok(Private::new(mio::net::TcpListener::from_std(socket.into())))
}

/// Listens on loopback if `host` means that, and otherwise on all interfaces. Returns the port too.
pub fn listen(host: &str, mut port: u16) -> io::Result<(Vec<Listener>, u16)> {
    let only = loopback(host);
    let everywhere = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
    let (mut listeners, mut last_error) = (Vec::new(), io::ErrorKind::AddrNotAvailable.into());
    for &ip in only.as_deref().unwrap_or(&everywhere) {
        match listen_at(ip, port) {
            Ok(listener) => {
                port = listener.local_addr()?.port();
                listeners.push(listener);
                if only.is_none() {
                    break;
                }
            }
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Err(error),
            // The machine may lack one family.
            Err(error) => last_error = error,
        }
    }
    if listeners.is_empty() { Err(last_error) } else { Ok((listeners, port)) }
}

/// Sends small writes at once, and finds out in the end about a peer whose machine has vanished.
pub fn tune(socket: SockRef<'_>) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))
}

pub fn connect(address: SocketAddr, timeout: Duration) -> io::Result<Private<TcpStream>> {
    let stream = Private::new(TcpStream::from(socket_for(address)?));
    let socket = SockRef::from(&*stream);
    socket.connect_timeout(&address.into(), timeout)?;
    // With nobody listening on a local port, the kernel may pick that port for us and join us to ourselves.
    if stream.local_addr()? == stream.peer_addr()? {
        socket.set_linger(Some(Duration::ZERO))?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    tune(socket)?;
    Ok(stream)
}
