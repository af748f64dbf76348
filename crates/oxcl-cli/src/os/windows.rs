//! A job object that cannot outlive the launcher. The console delivers Ctrl-C to the ranks by itself.

use std::process::{Child, Command, ExitStatus};
use std::time::Duration;
use std::{fmt, io, mem, ptr, thread};

use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JobObjectExtendedLimitInformation, SetInformationJobObject,
};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

const POLL: Duration = Duration::from_millis(20);

/// Windows has none to pass on.
#[derive(Clone, Copy)]
pub enum Signal {}

impl Signal {
    pub fn ends_job(self) -> bool {
        match self {}
    }

    pub fn exit_code(self) -> u8 {
        match self {}
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, _: &mut fmt::Formatter) -> fmt::Result {
        match *self {}
    }
}

/// An exit code other than 0, and how the process ended, in words.
pub fn describe(status: ExitStatus) -> (u8, String) {
    let code = status.code().unwrap_or(1);
    (u8::try_from(code).unwrap_or(1), format!("exited with code {code}"))
}

/// The ranks, and whatever they start. The launcher joins the job itself, so that they are born into it.
pub struct Group(());

impl Group {
    pub fn new() -> io::Result<Self> {
        // SAFETY: zeros are valid limits, and the size is theirs. The handle stays open until we exit.
        let joined = unsafe {
            let mut limits: JOBOBJECT_EXTENDED_LIMIT_INFORMATION = mem::zeroed();
            limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
            let (class, size) = (JobObjectExtendedLimitInformation, size_of_val(&limits) as u32);
            let job = CreateJobObjectW(ptr::null(), ptr::null());
            !job.is_null()
                && SetInformationJobObject(job, class, (&raw const limits).cast(), size) != 0
                && AssignProcessToJobObject(job, GetCurrentProcess()) != 0
        };
        if joined { Ok(Self(())) } else { Err(io::Error::last_os_error()) }
    }

    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        command.spawn()
    }

    /// Sleeps until it is time to look at the children again.
    pub fn wait(&self, timeout: Option<Duration>) -> Option<Signal> {
        thread::sleep(timeout.map_or(POLL, |timeout| timeout.min(POLL)));
        None
    }

    pub fn send<'a>(&self, signal: Signal, _: impl Iterator<Item = &'a Child>) {
        match signal {}
    }

    pub fn terminate<'a>(&self, ranks: impl Iterator<Item = &'a mut Child>) {
        self.kill(ranks);
    }

    pub fn kill<'a>(&self, ranks: impl Iterator<Item = &'a mut Child>) {
        ranks.for_each(|child| drop(child.kill()));
    }
}
