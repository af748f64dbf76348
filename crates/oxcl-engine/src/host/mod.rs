//! Runs schedules on host memory, over links, on the thread that calls.

#![allow(unsafe_code)]

mod channels;
mod duet;
mod observe;
mod pass;
mod program;
mod tiling;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use oxcl_core::{Cause, Error, ReduceOp, Result, reduce};

use self::channels::Channels;
pub use self::duet::Begun;
use self::duet::Duet;
use self::observe::{Observer, Profiled, Waits};
use self::pass::Pass;
pub use self::program::Program;
use crate::trace::LISTED_AFTER;
use crate::wait::{Patience, Waiter};
use crate::{Context, Work};

/// The most sockets per peer that a call uses.
pub const MOST_CHANNELS: usize = 8;

/// The time that a longer message takes to write would be missed in the call's record.
const EARLY_BYTES: u64 = 4096;

/// What differs between the runs of one [`Program`].
#[derive(Debug)]
pub struct Arguments<'a> {
    /// The call's number.
    pub seq: u64,
    /// The caller's input.
    pub input: *const u8,
    /// The caller's output.
    pub output: *mut u8,
    /// The op that the program was made for, with this run's factor.
    pub op: &'a ReduceOp,
    /// How long to wait.
    pub patience: &'a Patience,
}

/// Memory that calls reuse, so that a call allocates nothing once it is warm.
struct Workspace {
    scratch: Vec<u64>,
    /// For each peer of the round being sent, how many of its values have gone. All zero between rounds.
    sent: Vec<usize>,
    /// Room for the inputs of a step, which has at most one from each rank.
    operands: Vec<reduce::Input>,
}

// SAFETY: the pointers in `operands` are used only within the step that stores them.
unsafe impl Send for Workspace {}

impl Workspace {
    #[cold]
    fn grow(&mut self, bytes: usize) -> Result<()> {
        let missing = bytes.div_ceil(8) - self.scratch.len();
        self.scratch.try_reserve_exact(missing).map_err(|_| Error::out_of_memory("scratch space", bytes))?;
        self.scratch.resize(self.scratch.len() + missing, 0);
        Ok(())
    }
}

/// Runs one communicator's collectives on host memory, one at a time. After an error, it must not be used again.
pub struct HostExecutor {
    context: Arc<Context>,
    channels: Channels,
    workspace: Workspace,
    /// The last program that `run` made, kept for its memory.
    spare: Option<Program>,
    crowded: bool,
}

impl HostExecutor {
    /// An executor that has opened no link yet.
    pub fn new(context: Arc<Context>) -> Result<Self> {
        let (ranks, none) = (context.peers.size(), reduce::Input { data: std::ptr::null(), wide: false });
        Ok(Self {
            channels: Channels::new(context.clone())?,
            workspace: Workspace { scratch: Vec::new(), sent: vec![0; ranks], operands: vec![none; ranks] },
            spare: None,
            crowded: context.peers.is_crowded(context.rank()),
            context,
        })
    }

    /// Runs `work` to its end.
    ///
    /// # Safety
    /// The buffers of `work` are host memory, valid for their layouts, and nothing else writes the input or
    /// touches the output until this returns.
    pub unsafe fn run(&mut self, work: &Work<'_>) -> Result<(), Cause> {
        let program = Program::new(work, &self.context.peers, self.spare.take());
        let Work { signature, input, output, ref op, ref patience, .. } = *work;
        // SAFETY: the caller vouches for the buffers, and the program was made for their layouts.
        let outcome = unsafe {
            self.run_program(
                &program,
                &Arguments { seq: signature.seq, input, output, op, patience },
                Begun::default(),
            )
        };
        self.spare = Some(program);
        outcome
    }

    /// Sends the message of a small call early, so that it travels while the caller does its bookkeeping.
    /// [`HostExecutor::run_program`] must follow.
    ///
    /// # Safety
    /// As for [`HostExecutor::run_program`].
    #[inline(always)]
    pub unsafe fn begin(&mut self, program: &Program, arguments: &Arguments<'_>) -> Begun {
        match self.short(program).filter(|duet| duet.bytes_sent(program) <= EARLY_BYTES) {
            // SAFETY: the caller's promise.
            Some(duet) => unsafe { duet.send(program, arguments, &mut self.channels) },
            None => Begun::default(),
        }
    }

    /// A profiler is told of every chunk, which only a pass does.
    #[inline(always)]
    fn short<'a>(&self, program: &'a Program) -> Option<&'a Duet> {
        program.short.as_ref().filter(|_| self.context.trace.profiler.get().is_none())
    }

    /// Runs `program` to its end.
    ///
    /// # Safety
    /// As for [`HostExecutor::run`], with the layouts and the kind of op that `program` was made for.
    #[inline(always)]
    pub unsafe fn run_program(
        &mut self,
        program: &Program,
        arguments: &Arguments<'_>,
        mut begun: Begun,
    ) -> Result<(), Cause> {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(duet) = self.short(program) {
                if !begun.0 {
                    begun = duet.send(program, arguments, &mut self.channels);
                }
                if begun.0 == duet.sent.is_some()
                    && duet.finish(program, arguments, &mut self.channels).is_some()
                {
                    self.context.bytes_sent.fetch_add(duet.bytes_sent(program), Relaxed);
                    return Ok(());
                }
            }
            self.run_pass(program, arguments, begun)
        }
    }

    /// # Safety
    /// As for [`HostExecutor::run_program`].
    #[inline(never)]
    unsafe fn run_pass(
        &mut self,
        program: &Program,
        arguments: &Arguments<'_>,
        begun: Begun,
    ) -> Result<(), Cause> {
        let Self { context, channels, workspace, .. } = self;
        channels.ensure(program.tiling.channels);
        if workspace.scratch.len() * 8 < program.scratch_bytes {
            workspace.grow(program.scratch_bytes).map_err(|error| Cause::broken(channels.rank, error))?;
        }
        let profiled =
            context.trace.profiler.get().and_then(|_| Profiled::start(context, program, arguments.seq));
        // SAFETY: the caller vouches for the buffers, and the scratch space was just reserved.
        unsafe {
            match profiled {
                None => self.run_observed(program, arguments, begun, ()),
                Some(profiled) => self.run_observed(program, arguments, begun, profiled),
            }
        }
    }

    /// # Safety
    /// As for [`Pass::new`].
    #[inline(never)]
    unsafe fn run_observed(
        &mut self,
        program: &Program,
        arguments: &Arguments<'_>,
        begun: Begun,
        observer: impl Observer,
    ) -> Result<(), Cause> {
        let Self { context, channels, workspace, crowded, .. } = self;
        // SAFETY: the caller's promise.
        let mut pass = unsafe { Pass::new(program, arguments, workspace, observer) };
        pass.resume(begun);
        let mut waiter = Waiter::new(context, arguments.patience, *crowded);
        let mut waits = Waits::new(program, arguments.seq);
        let outcome = drive(context, program, channels, &mut pass, &mut waiter, &mut waits);
        if outcome.is_err() {
            let waited = waiter.catch_up();
            waits.end(context, channels, waited);
            context.trace.held_up.list(pass.transfers(channels, waited)).keep();
        }
        outcome
    }
}

#[inline(always)]
fn drive(
    context: &Context,
    program: &Program,
    channels: &mut Channels,
    pass: &mut Pass<'_, impl Observer>,
    waiter: &mut Waiter<'_>,
    waits: &mut Waits,
) -> Result<(), Cause> {
    loop {
        let mut progress = pass.send(channels)? | pass.compute(channels)?;
        if !channels.unflushed.is_empty() {
            progress |= channels.flush_backlog()?;
        }
        if progress && let Some(waited) = waiter.waited() {
            waits.end(context, channels, waited);
            waiter.reset();
        }
        if pass.is_done() && channels.unflushed.is_empty() {
            if pass.bytes_sent > 0 {
                context.bytes_sent.fetch_add(pass.bytes_sent, Relaxed);
            }
            return Ok(());
        }
        if channels.opening {
            let code = &program.code;
            let peers =
                code.outgoing.iter().map(|to| to.0).chain(code.values.iter().filter_map(|value| value.peer));
            if channels.open(peers, program.tiling.channels) {
                // The time that links take to open is no peer's fault.
                (waits.delay, waits.listing) = (None, None);
                waiter.reset();
                continue;
            }
            waiter.stop_spinning();
        }
        if progress {
            context.health.check()?;
            waiter.reset();
            continue;
        }
        let nap = waiter.pause(|| pass.awaited(channels))?;
        let Some(waited) = waiter.waited() else { continue };
        waits.delay = pass.delay(channels);
        match nap {
            None => continue,
            Some(nap) if waited < LISTED_AFTER => channels.sleep(nap.min(LISTED_AFTER)),
            Some(nap) => {
                let transfers = pass.transfers(channels, waited);
                match &waits.listing {
                    Some(listing) => listing.update(transfers),
                    None => waits.listing = Some(context.trace.held_up.list(transfers)),
                }
                channels.sleep(nap);
            }
        }
        waiter.catch_up();
    }
}
