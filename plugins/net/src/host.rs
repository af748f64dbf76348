//! What the host lends the plugin: its logger and its profiler.

use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::sync::OnceLock;

use oxcl_nccl_sys::Status;
use oxcl_nccl_sys::net::{Object, ProfilerCallback, SocketEvent};
use oxcl_nccl_sys::plugin::{self, Level, Logger};

/// NCCL's subsystems `INIT` and `NET`.
const SUBSYSTEMS: u8 = 0x11;

static HOST: OnceLock<(Option<Logger>, Option<ProfilerCallback>)> = OnceLock::new();

pub fn remember(logger: Option<Logger>, profiler: Option<ProfilerCallback>) {
    HOST.get_or_init(|| (logger, profiler));
}

pub fn say(level: Level, message: impl std::fmt::Display) {
    if let Some(&(Some(logger), _)) = HOST.get() {
        // SAFETY: `init` was given this logger.
        unsafe { plugin::say(logger, level, SUBSYSTEMS.into(), c"net", &format!("NET/Example: {message}")) };
    }
}

/// Runs one function of the interface. A status cannot say what went wrong, so that goes to the log.
pub fn status(function: impl FnOnce() -> io::Result<()>) -> Status {
    let Err(error) = function() else { return Status::SUCCESS };
    // A host may have posted receives ahead, so this is also how a job ends well.
    say(if error.kind() == ErrorKind::UnexpectedEof { Level::INFO } else { Level::WARN }, &error);
    match error.kind() {
        ErrorKind::InvalidInput => Status::INVALID_USAGE,
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Status::REMOTE_ERROR,
        _ => Status::SYSTEM_ERROR,
    }
}

/// A request as the profiler sees it, until the drop.
pub struct Event(ProfilerCallback, Object);

impl Event {
    /// `None` unless the host is profiling the request, which `parent` says.
    pub fn start(parent: Object, socket: &impl AsRawFd, receives: bool, length: usize) -> Option<Self> {
        let callback = HOST.get()?.1.filter(|_| !parent.is_null())?;
        let (kind, fd) = ([1, 0, 0, 0, 0, 0, 0, 0], socket.as_raw_fd());
        let (mut data, mut event) =
            (SocketEvent { kind, fd, op: receives.into(), length }, Object::default());
        // SAFETY: the host made `parent`, and the data is what this id promises.
        _ = unsafe { callback(&mut event, 0, parent, SocketEvent::ID, (&raw mut data).cast()) };
        (!event.is_null()).then(|| Self(callback, event))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event was started, and is stopped once.
        _ = unsafe { self.0(&mut self.1, 1, Object::default(), SocketEvent::ID, Object::default()) };
    }
}
