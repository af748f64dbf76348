//! What Windows does otherwise than macOS.

#![allow(unsafe_code)]

use std::os::windows::io::AsRawSocket;
use std::ptr::null_mut;

use rustix::io::Errno;
use windows_sys::Win32::Networking::WinSock::{
    SIO_TCP_INITIAL_RTO, SOCKET, TCP_INITIAL_RTO_NO_SYN_RETRANSMISSIONS, TCP_INITIAL_RTO_PARAMETERS, WSAIoctl,
};
use windows_sys::Win32::System::SystemInformation::{ComputerNamePhysicalDnsHostname, GetComputerNameExW};

/// `SOMAXCONN_HINT(4096)`. A plain number is cut to 200, and callers past that are refused as if we had died.
pub const BACKLOG: i32 = -4096;
pub const SHORTAGES: &[Errno] = &[Errno::MFILE, Errno::NOBUFS];
/// What a connect that has begun fails with.
pub const CONNECTING: Errno = Errno::WOULDBLOCK;

/// The name that this host has for itself.
pub fn host_name() -> String {
    let mut name = [0; 256];
    let mut len = name.len() as u32;
    // SAFETY: `name` has room for `len` characters.
    let found = unsafe { GetComputerNameExW(ComputerNamePhysicalDnsHostname, name.as_mut_ptr(), &mut len) };
    if found == 0 { "localhost".to_owned() } else { String::from_utf16_lossy(&name[..len as usize]) }
}

/// Has a connect send one SYN. Windows otherwise tries for seconds, though the refusal proves a rank's death.
pub fn accept_first_refusal(socket: &socket2::Socket) {
    let once = TCP_INITIAL_RTO_PARAMETERS {
        Rtt: u16::MAX, // Left to the system.
        MaxSynRetransmissions: TCP_INITIAL_RTO_NO_SYN_RETRANSMISSIONS as u8,
    };
    let (socket, input, len) =
        (socket.as_raw_socket() as SOCKET, (&raw const once).cast(), size_of_val(&once));
    // SAFETY: the input has `len` bytes, there is no output, and the call is not overlapped.
    unsafe {
        WSAIoctl(socket, SIO_TCP_INITIAL_RTO, input, len as u32, null_mut(), 0, &mut 0, null_mut(), None)
    };
}
