//! The life of one `ncclComm_t`: made under a deadline, watched for errors, and aborted when a rank fails.
//!
//! It is a blocking communicator, because a non-blocking one starts a thread for every call. So making and
//! aborting it, which may both block, happen on threads of their own.

use std::ffi::{CString, c_int};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use oxcl_core::{lock, settings};
use oxcl_engine::Context;
use oxcl_engine::device::{Timeline, Watched};
use oxcl_engine::wait::{INTERRUPT_INTERVAL, Patience};
use oxcl_nccl_sys::abi::OwnedConfig;
use oxcl_nccl_sys::{Comm, Config, Nccl, Status};

use crate::{Backend, CallKind, Cause, Signature};

/// NCCL notices a peer's death without naming the peer. The watchdog has this long to do better.
const NEWS: Duration = Duration::from_secs(1);
/// How long an abort waits for a call to come out of NCCL. After that, only the abort can bring it out.
const LAST_CALL: Duration = Duration::from_millis(200);
const POLL: Duration = Duration::from_micros(50);

/// Runs `body` with the options for NCCL that `settings` give.
fn configured<T>(settings: &settings::Config, body: impl FnOnce(&mut Config) -> T) -> Result<T, String> {
    let given = OwnedConfig::parse(&settings.get(&settings::NCCL_CONFIG).unwrap_or_default())?;
    let mut config = Config { blocking: 1, ..given.get() };
    let net =
        settings.get(&settings::NET).map(CString::new).transpose().map_err(|error| error.to_string())?;
    if let Some(net) = net.as_ref().filter(|_| config.net_name.is_null()) {
        config.net_name = net.as_ptr();
    }
    if let Some(class) =
        settings.get(&settings::TRAFFIC_CLASS).filter(|_| config.traffic_class == Config::UNSET)
    {
        config.traffic_class = class as c_int;
    }
    Ok(body(&mut config))
}

/// A communicator that is aborted if it is dropped.
pub(crate) struct Handle(&'static Nccl, Comm);

// SAFETY: NCCL lets a communicator pass between threads, and lets any thread poll or abort it.
unsafe impl Send for Handle {}

impl Handle {
    /// Has `join` make a communicator with the options that `settings` give. If that does not end in time, its
    /// thread is left to abort the communicator when it does.
    pub(super) fn make(
        nccl: &'static Nccl,
        timeline: &Timeline,
        settings: &settings::Config,
        patience: Patience,
        join: impl FnOnce(*mut Comm, *mut Config) -> Result<Status, Cause> + Send + 'static,
    ) -> Result<Self, Cause> {
        let (context, device, settings) = (timeline.context(), timeline.device(), settings.clone());
        let (rank, (sender, made)) = (context.rank(), mpsc::channel());
        let own_fault = move |error| Cause::broken(rank, error);
        let make = move || {
            // NCCL takes its GPU from the current context.
            let _current = device.enter().map_err(own_fault)?;
            let mut handle = Self(nccl, std::ptr::null_mut());
            let joined = configured(&settings, |config| join(&mut handle.1, config));
            let mut status = joined.map_err(|problem| Cause::broken(rank, problem))??;
            // NCCL_COMM_BLOCKING=0 overrules the configuration.
            while status == Status::IN_PROGRESS {
                std::thread::sleep(POLL);
                status = handle.status();
            }
            Ok(if status == Status::SUCCESS { Ok(handle) } else { Err(status) })
        };
        oxcl_core::spawn("oxcl-nccl-init", move || _ = sender.send(make())).map_err(own_fault)?;

        let start = Instant::now();
        loop {
            match made.recv_timeout(INTERRUPT_INTERVAL) {
                Ok(made) => return made?.map_err(|status| blame_in_the_end(context, nccl, "set-up", status)),
                Err(RecvTimeoutError::Timeout) if start.elapsed() < patience.timeout => {}
                Err(_) => return Err(Cause::Late { ranks: other_ranks(context), waited: patience.timeout }),
            }
            context.health.check()?;
            patience.check_interrupt(rank)?;
        }
    }

    fn status(&self) -> Status {
        let mut status = Status::SUCCESS;
        // SAFETY: the communicator exists, and `status` is a valid place for the answer.
        match unsafe { (self.0.ncclCommGetAsyncError)(self.1, &mut status) } {
            Status::SUCCESS => status,
            refusal => refusal,
        }
    }

    /// Unlike an abort, this lets data that is still on its way to a peer arrive.
    fn destroy(self) {
        // SAFETY: the communicator exists, and is not used again.
        _ = unsafe { (self.0.ncclCommDestroy)(self.1) };
        std::mem::forget(self);
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the communicator is null or exists, and no call begins on it after this.
        _ = unsafe { (self.0.ncclCommAbort)(self.1) };
    }
}

#[derive(Default)]
struct State {
    /// `None` once it is being ended.
    handle: Option<Handle>,
    /// Whether a thread is inside NCCL with it.
    in_call: bool,
    aborter: Option<JoinHandle<()>>,
}

pub(super) struct Session {
    pub nccl: &'static Nccl,
    context: Arc<Context>,
    this: Weak<Self>,
    state: Mutex<State>,
    call_ended: Condvar,
    /// NCCL's first error in the background, and when it was seen.
    trouble: OnceLock<(Status, Instant)>,
}

/// Ends the session when the device has finished its calls.
struct Ending(Arc<Session>);

impl Drop for Ending {
    fn drop(&mut self) {
        // The thread of a split that has failed may still be inside NCCL, and only the aborter waits for it.
        let aborter = lock(&self.0.state).aborter.take();
        aborter.into_iter().for_each(oxcl_core::join);
        let handle = lock(&self.0.state).handle.take();
        handle.filter(|_| !self.0.context.health.has_failed()).into_iter().for_each(Handle::destroy);
    }
}

fn blame(context: &Context, nccl: &Nccl, what: &str, status: Status) -> Cause {
    Cause::broken(context.rank(), format!("NCCL failed in {what}: {}", nccl.describe(status)))
}

/// As [`blame`], unless the error may stem from another rank and the watchdog soon says which.
fn blame_in_the_end(context: &Context, nccl: &Nccl, what: &str, status: Status) -> Cause {
    let (cause, start) = (blame(context, nccl, what, status), Instant::now());
    let second_hand = matches!(status, Status::REMOTE_ERROR | Status::SYSTEM_ERROR);
    while second_hand && !context.health.has_failed() && start.elapsed() < NEWS {
        std::thread::sleep(NEWS / 100);
    }
    cause
}

fn other_ranks(context: &Context) -> Vec<usize> {
    (0..context.peers.size()).filter(|&rank| rank != context.rank()).collect()
}

impl Session {
    /// Has the timeline watch `handle`, and end it with itself.
    pub fn open(handle: Handle, timeline: &Timeline) -> Arc<Self> {
        let session = Arc::new_cyclic(|this| Self {
            nccl: handle.0,
            context: timeline.context().clone(),
            this: this.clone(),
            state: Mutex::new(State { handle: Some(handle), ..State::default() }),
            call_ended: Condvar::new(),
            trouble: OnceLock::new(),
        });
        timeline.watch(session.clone());
        timeline.keep(Ending(session.clone()));
        session
    }

    /// Lets `call` use the communicator, and gives its status once NCCL has finished with it on the host.
    #[inline]
    pub fn call(&self, call: impl FnOnce(&Nccl, Comm) -> Status) -> Result<Status, Cause> {
        let ended = || Cause::broken(self.context.rank(), "its NCCL communicator was aborted");
        let mut state = lock(&self.state);
        // A call that began after the aborter might get none of the time that it allows.
        let comm = state.handle.as_ref().filter(|_| state.aborter.is_none()).ok_or_else(ended)?.1;
        state.in_call = true;
        drop(state);
        let mut status = call(self.nccl, comm);
        let mut state = lock(&self.state);
        state.in_call = false;
        // Waking is a system call even if nobody waits.
        if state.aborter.is_some() || self.context.health.has_failed() {
            self.call_ended.notify_all();
        }
        drop(state);
        while status == Status::IN_PROGRESS {
            std::thread::sleep(POLL);
            status = lock(&self.state).handle.as_ref().ok_or_else(ended)?.status();
        }
        Ok(status)
    }

    /// Why the communicator fails, now that NCCL has answered `what` with `status`.
    #[cold]
    pub fn blame(&self, what: &str, status: Status) -> Cause {
        blame_in_the_end(&self.context, self.nccl, what, status)
    }
}

impl Watched for Session {
    fn check(&self) -> Result<(), Cause> {
        let status = lock(&self.state).handle.as_ref().map(Handle::status);
        if let Some(status) =
            status.filter(|status| !matches!(*status, Status::SUCCESS | Status::IN_PROGRESS))
        {
            self.trouble.get_or_init(|| (status, Instant::now()));
        }
        match self.trouble.get().filter(|(_, seen)| seen.elapsed() > NEWS) {
            Some(&(status, _)) => Err(blame(&self.context, self.nccl, "the background", status)),
            None => Ok(()),
        }
    }

    /// NCCL does not tell which rank a collective waits for.
    fn awaited(&self, call: &Signature) -> Option<Vec<usize>> {
        Some(match call.kind {
            _ if call.backend != Backend::Nccl => Vec::new(),
            CallKind::Send | CallKind::Recv if call.root != Signature::ANY_RANK => vec![call.root as usize],
            _ => other_ranks(&self.context),
        })
    }

    fn release(&self) {
        let mut state = lock(&self.state);
        let Some(this) = self.this.upgrade().filter(|_| state.aborter.is_none() && state.handle.is_some())
        else {
            return;
        };
        let abort = move || {
            let waited =
                this.call_ended.wait_timeout_while(lock(&this.state), LAST_CALL, |state| state.in_call);
            let handle = waited.unwrap_or_else(PoisonError::into_inner).0.handle.take();
            drop(handle);
        };
        // If no thread can be started now, the monitor asks again.
        state.aborter = oxcl_core::spawn("oxcl-nccl-abort", abort).ok();
    }
}
