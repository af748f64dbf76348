//! A process group that cannot outlive the launcher, and the signals that the launcher passes to it.

use std::ffi::c_int;
use std::io::{self, PipeWriter};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{fmt, mem, ptr, thread};

use libc::{
    SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, pid_t,
};
use signal_hook::iterator::{Handle, Signals};

const PASSED_ON: [c_int; 8] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT];

#[derive(Clone, Copy)]
pub struct Signal(c_int);

impl Signal {
    pub fn ends_job(self) -> bool {
        matches!(self.0, SIGHUP | SIGINT | SIGQUIT | SIGTERM)
    }

    pub fn exit_code(self) -> u8 {
        128 + self.0 as u8
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match signal_hook::low_level::signal_name(self.0) {
            Some(name) => f.write_str(name),
            None => write!(f, "signal {}", self.0),
        }
    }
}

/// The exit code that a shell would report, and how the process ended, in words.
pub fn describe(status: ExitStatus) -> (u8, String) {
    match status.signal().map(Signal) {
        Some(signal) => (signal.exit_code(), format!("was killed by {signal}")),
        None => {
            let code = status.code().unwrap_or(1);
            (code as u8, format!("exited with code {code}"))
        }
    }
}

/// The ranks, and whatever they start.
///
/// The group's leader is a guard: a process that waits for the launcher's end of a pipe to close, as it does
/// even on SIGKILL, and then kills the group. It is reaped last, so the group's id cannot be reused meanwhile.
pub struct Group {
    guard: pid_t,
    _lifeline: PipeWriter,
    signals: Receiver<c_int>,
    listener: Handle,
}

impl Group {
    pub fn new() -> io::Result<Self> {
        let (guard, lifeline) = start_guard()?;
        // A signal that the caller ignores, as `nohup` does, stays ignored here and in the ranks.
        let wanted = PASSED_ON.into_iter().filter(|&signal| !is_ignored(signal));
        let mut incoming = Signals::new(wanted.chain([SIGCHLD]))?;
        let listener = incoming.handle();
        let (sender, signals) = mpsc::channel();
        thread::Builder::new()
            .spawn(move || incoming.forever().try_for_each(|signal| sender.send(signal)))?;
        Ok(Self { guard, _lifeline: lifeline, signals, listener })
    }

    /// Call this on a thread that outlives the child.
    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        // SAFETY: the hook makes only system calls, which is allowed after a fork.
        unsafe { command.process_group(self.guard).pre_exec(prepare_rank) }.spawn()
    }

    /// Sleeps until a child may have ended, a signal has come to pass on, or the time is up.
    pub fn wait(&self, timeout: Option<Duration>) -> Option<Signal> {
        let signal = self.signals.recv_timeout(timeout.unwrap_or(Duration::MAX)).ok()?;
        (signal != SIGCHLD).then_some(Signal(signal))
    }

    /// `ranks` must not have been reaped.
    pub fn send<'a>(&self, Signal(signal): Signal, ranks: impl Iterator<Item = &'a Child>) {
        // SAFETY: these calls take no pointers, and the ids are those of our own unreaped children.
        unsafe {
            libc::kill(-self.guard, signal);
            for rank in ranks.map(|child| child.id() as pid_t) {
                // Wrappers such as `timeout` leave for a group of their own.
                match libc::getpgid(rank) {
                    group if group == self.guard => 0,
                    group => libc::kill(if group == rank { -rank } else { rank }, signal),
                };
            }
            if signal == SIGTSTP {
                libc::raise(SIGSTOP);
            }
        }
    }

    pub fn terminate<'a>(&self, ranks: impl Iterator<Item = &'a mut Child>) {
        self.send(Signal(SIGTERM), ranks.map(|child| &*child));
    }

    pub fn kill<'a>(&self, ranks: impl Iterator<Item = &'a mut Child>) {
        self.send(Signal(SIGKILL), ranks.map(|child| &*child));
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.listener.close();
        self.kill(std::iter::empty());
        // SAFETY: the guard is our child, and a null status is allowed.
        unsafe { libc::waitpid(self.guard, ptr::null_mut(), 0) };
    }
}

pub(super) fn checked(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and a null new action changes nothing.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

fn start_guard() -> io::Result<(pid_t, PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    // SAFETY: the sets are valid for these calls, and the child makes only system calls until it exits.
    unsafe {
        // The guard is born with every signal blocked, so those sent to its group pass it by.
        let (mut all, mut before) = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let guard = checked(libc::fork());
        if let Ok(0) = guard {
            keep_guard(reader.as_raw_fd(), writer.as_raw_fd());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        let guard = guard?;
        checked(libc::setpgid(guard, guard))?;
        Ok((guard, writer))
    }
}

fn keep_guard(reader: RawFd, writer: RawFd) -> ! {
    // SAFETY: this process is a fresh fork that never returns, so nothing else in it uses the descriptors.
    unsafe {
        libc::close(writer);
        let mut byte = 0u8;
        while checked(libc::read(reader, (&raw mut byte).cast(), 1) as c_int)
            .is_err_and(|error| error.kind() == io::ErrorKind::Interrupted)
        {}
        // By its own id, which names no group if the launcher died before it made one.
        libc::kill(-libc::getpid(), SIGKILL);
        libc::_exit(0)
    }
}

fn prepare_rank() -> io::Result<()> {
    // SAFETY: the path ends in a NUL, and the other calls take no pointers.
    unsafe {
        // This covers a guard that is killed together with the launcher.
        #[cfg(target_os = "linux")]
        libc::prctl(libc::PR_SET_PDEATHSIG, SIGKILL as libc::c_ulong);
        // A background group is stopped when it reads its controlling terminal, as a debugger would.
        if let Ok(terminal) = checked(libc::open(c"/dev/tty".as_ptr(), libc::O_RDONLY | libc::O_NONBLOCK)) {
            libc::ioctl(terminal, libc::TIOCNOTTY as _);
            libc::close(terminal);
        }
    }
    Ok(())
}
