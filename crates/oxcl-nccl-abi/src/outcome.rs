//! Turns errors and panics into result codes, and keeps the words.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, Once};

use oxcl::internal::Progress;
use oxcl::{Cause, Error};
use oxcl_core::lock;
use oxcl_nccl_sys::Status;

/// Why a function failed.
#[derive(Debug, Clone)]
pub struct Failure {
    status: Status,
    message: String,
}

pub type Result<T = ()> = std::result::Result<T, Failure>;

pub fn invalid(message: impl Into<String>) -> Failure {
    Error::invalid(message).into()
}

pub fn misuse(message: impl Into<String>) -> Failure {
    Failure { status: Status::INVALID_USAGE, message: message.into() }
}

/// A result of the real NCCL, if it was asked.
pub fn of_nccl(what: &str, status: Option<Status>) -> Result {
    match status.filter(|&status| status != Status::SUCCESS) {
        Some(status) => {
            Err(Failure { status, message: format!("NCCL failed in {what}, with code {}", status.0) })
        }
        None => Ok(()),
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::InvalidArgument { .. } | Error::Setting { .. } => Status::INVALID_ARGUMENT,
            Error::Unavailable { .. } => Status::INVALID_USAGE,
            Error::Startup { ranks, .. } if !ranks.is_empty() => Status::REMOTE_ERROR,
            Error::Fault(fault) => match fault.cause {
                Cause::Mismatch { .. } => Status::INVALID_USAGE,
                Cause::Aborted { rank, .. } if rank == fault.rank => Status::INVALID_USAGE,
                Cause::Broken { rank, .. } if rank == fault.rank => Status::SYSTEM_ERROR,
                _ => Status::REMOTE_ERROR,
            },
            _ => Status::SYSTEM_ERROR,
        };
        Self { status, message: error.to_string() }
    }
}

/// What a function can succeed with.
pub trait Success {
    fn status(self) -> Status;
}

impl Success for () {
    fn status(self) -> Status {
        Status::SUCCESS
    }
}

impl Success for Progress {
    fn status(self) -> Status {
        if self == Self::Done { Status::SUCCESS } else { Status::IN_PROGRESS }
    }
}

static LAST_OF_PROCESS: Mutex<String> = Mutex::new(String::new());

thread_local! {
    static LAST_OF_THREAD: RefCell<Option<String>> = const { RefCell::new(None) };
    static LENT: RefCell<CString> = RefCell::default();
}

impl Failure {
    /// Makes it the last error. It is logged too, because many programs print only the code.
    #[cold]
    pub fn record(self) -> Status {
        let mut last = lock(&LAST_OF_PROCESS);
        if *last != self.message {
            last.clone_from(&self.message);
            oxcl_core::warn!("{}", self.message);
        }
        _ = LAST_OF_THREAD.try_with(|last| last.replace(Some(self.message)));
        self.status
    }
}

/// This thread's last error, or else that of any thread.
///
/// NCCL's is in static memory, so programs keep the pointer. Here, the latest texts take turns in such memory.
pub fn last_error() -> *const c_char {
    const TEXTS: usize = 32;
    const BYTES: usize = 4096;
    static SHOWN: Mutex<([[u8; BYTES]; TEXTS], usize)> = Mutex::new(([[0; BYTES]; TEXTS], 0));

    let own = LAST_OF_THREAD.try_with(|last| last.borrow().clone()).ok().flatten();
    let text = own.unwrap_or_else(|| lock(&LAST_OF_PROCESS).clone());
    let text = [&text.as_bytes()[..text.floor_char_boundary(BYTES - 1)], &[0]].concat();
    let (texts, latest) = &mut *lock(&SHOWN);
    let at = texts.iter().position(|shown| shown.starts_with(&text)).unwrap_or_else(|| {
        *latest = (*latest + 1) % TEXTS;
        texts[*latest][..text.len()].copy_from_slice(&text);
        *latest
    });
    texts[at].as_ptr().cast()
}

/// `text` as a C string, which lasts until this thread is lent another.
pub fn lend(text: &str) -> *const c_char {
    let text = CString::new(text.replace('\0', "\\0")).unwrap_or_default();
    let lent = LENT.try_with(|lent| {
        lent.replace(text);
        lent.borrow().as_ptr()
    });
    lent.unwrap_or(c"".as_ptr())
}

/// Runs the body of an exported function.
#[inline(always)]
pub fn guard<T: Success>(body: impl FnOnce() -> Result<T>) -> Status {
    static LOG: Once = Once::new();
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        LOG.call_once(oxcl::trace::print_log);
        body().map_or_else(Failure::record, T::status)
    }));
    outcome.unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        let message = format!("a bug in oxcl: {}", text.unwrap_or("it panicked"));
        Failure { status: Status::INTERNAL_ERROR, message }.record()
    })
}
