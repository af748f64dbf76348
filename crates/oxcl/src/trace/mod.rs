//! What the communicators of this process have done and are doing.
//!
//! Any thread may ask, also while a call is stuck. `docs/tracing.md` has the settings and the files.
//!
//! ```
//! use oxcl::trace::{self, CallState};
//!
//! let comm = oxcl::Communicator::builder().hint("name", "data").build()?;
//! comm.all_reduce(&mut [1.0f32; 256], oxcl::ReduceOp::Sum)?;
//! let state = trace::lookup(comm.id()).unwrap();
//! assert_eq!((&*state.name, state.collectives[0].state), ("data", CallState::Done));
//! assert_eq!((state.statistics[0].count, state.statistics[0].bytes), (1, 1024));
//! # Ok::<(), oxcl::Error>(())
//! ```

mod startup;

use std::path::PathBuf;

pub use oxcl_engine::time_gpu_calls;
pub use oxcl_trace::dump::{
    Buffer, Call, CallState, Communicator as CommunicatorState, Dump, Failure, Id, Link, Members, OneSided,
    Peer, Reason, Shape, Side, SlowCall, Startup, Statistics, Status, Transfer, Waiting,
};
use oxcl_trace::files;
pub use oxcl_trace::log::print_log;
use oxcl_trace::monitor::Source;
pub use oxcl_trace::monitor::{count, dump_all, lookup};

pub(crate) use self::startup::begin_joining;
use crate::{Communicator, Error, Result};

/// The events that an NCCL profiler plugin hears, for a profiler in the program itself.
///
/// ```
/// use oxcl::trace::profile::{Event, Handle, Kinds, Profiler, set_profiler};
///
/// struct Printer;
///
/// impl Profiler for Printer {
///     fn kinds(&self) -> Kinds {
///         Kinds::COLLECTIVE
///     }
///
///     fn start(&self, _parent: Option<Handle>, event: &Event) -> Option<Handle> {
///         if let Event::Collective { call, .. } = event {
///             println!("{call:#}");
///         }
///         Some(Handle::MIN)
///     }
///
///     fn stop(&self, _event: Handle) {}
/// }
///
/// set_profiler(|_communicator| Some(Box::new(Printer)));
/// oxcl::Communicator::from_env()?.barrier()?;
/// # Ok::<(), oxcl::Error>(())
/// ```
pub mod profile {
    pub use oxcl_trace::profile::{Event, Handle, Kinds, Profiler, State, Subject, set_profiler};
}

/// Writes this process's dump to `OXCL_TRACE_DIR`, and returns that directory. The job's other ranks write theirs
/// soon after, whatever their programs are doing.
pub fn write() -> Result<PathBuf> {
    files::ask_all(Reason::Request);
    let unset = || Error::invalid("no communicator of this process has been given OXCL_TRACE_DIR");
    files::flush().unwrap_or_else(|| Err(unset()))
}

impl Communicator {
    /// Its name in traces: the same on all its ranks, and different for every communicator.
    pub fn id(&self) -> Id {
        Id(self.dispatcher.context.peers.id())
    }

    /// Changes what traces and logs call it on this rank, to a name of up to 256 bytes.
    ///
    /// The hint `name` does that from the start, which a profiler needs.
    pub fn set_name(&self, name: &str) -> Result<()> {
        oxcl_core::settings::Hints::default().set(oxcl_core::settings::NAME.spec.hint, name)?;
        self.dispatcher.context.rename(name);
        Ok(())
    }

    /// Its past, running and queued calls, its transfers and its statistics.
    ///
    /// Unlike [`lookup`], this also asks the CUDA driver for the latest GPU times, if no device call is unfinished.
    /// A forked child gets only the id and the rank.
    pub fn trace(&self) -> CommunicatorState {
        if !self.dispatcher.maker.is_this_process() {
            // The parent's threads may hold its locks, and CUDA's memory is not mapped here.
            let mut state = CommunicatorState::default();
            (state.id, state.rank) = (self.id(), self.rank());
            return state;
        }
        self.dispatcher.context.read_gpu_times_if_idle();
        self.dispatcher.context.dump()
    }
}
