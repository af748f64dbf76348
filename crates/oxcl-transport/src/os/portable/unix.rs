//! What macOS does otherwise than Windows.

use rustix::io::Errno;

pub const BACKLOG: i32 = 4096;
pub const SHORTAGES: &[Errno] = &[Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::NOBUFS];
/// What a connect that has begun fails with.
pub const CONNECTING: Errno = Errno::INPROGRESS;

/// The name that this host has for itself.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// A refusal ends a connect anyway.
pub fn accept_first_refusal(_: &socket2::Socket) {}
