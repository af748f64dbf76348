//! Waiting for a queued device call.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use oxcl_core::{Result, lock};

use super::timeline::{Entry, Shared};
use super::{doze, own_fault};
use crate::wait::{INTERRUPT_INTERVAL, Patience};
use crate::{Completion, Status};

/// How long a thread of the program yields before it sleeps. The driver's own waits never sleep by default.
const GIVE_WAY: Duration = Duration::from_millis(2);
/// How long after a failure the stream may take to get past the call, before the error is given anyway.
const DRAIN: Duration = Duration::from_secs(2);

/// One queued device call.
#[derive(Clone)]
pub struct Ticket {
    pub(super) shared: Arc<Shared>,
    pub(super) entry: Entry,
}

impl Ticket {
    /// The call's outcome, once the device has run it or it has failed.
    pub fn poll(&self) -> Option<Result<()>> {
        let (board, health) = (&self.shared.board, &self.shared.context.health);
        if self.entry.ends_in_event && board.done() < self.entry.number {
            self.shared.look();
        }
        let done = board.done() >= self.entry.number;
        if !board.has_spoiled(self.entry.number) {
            return done.then_some(Ok(()));
        }
        let cause = health.check().err()?;
        let over = done || lock(&self.shared.state).stopped.is_some_and(|at| at.elapsed() > DRAIN);
        over.then(|| Err(health.fail(Some(self.entry.call), cause)))
    }

    /// Waits for the outcome. The call's own deadline bounds that, so the timeout in `patience` is not used.
    pub fn wait(&self, patience: Patience) -> Result<()> {
        let (context, start) = (&self.shared.context, Instant::now());
        let mut next_look = INTERRUPT_INTERVAL;
        loop {
            if let Some(outcome) = self.poll() {
                return outcome;
            }
            let waited = start.elapsed();
            if waited < GIVE_WAY && !patience.background {
                std::thread::yield_now();
                continue;
            }
            doze(waited);
            if waited > next_look {
                next_look = waited + INTERRUPT_INTERVAL;
                let probed = self.shared.probe.is_idle().map_err(own_fault(context));
                if let Err(cause) = probed.and_then(|_| patience.check_interrupt(context.rank())) {
                    context.health.report(Some(self.entry.call), cause);
                }
            }
        }
    }
}

/// A thread that waits for calls, in order, on behalf of their handles. It ends after the last of them.
///
/// It is not the monitor, because finishing a handle runs the program's code, which may call the driver.
pub(super) struct Finisher(Sender<(Ticket, Arc<Completion>, Status)>);

impl Finisher {
    pub fn start() -> Result<Self> {
        let (sender, calls) = mpsc::channel::<(Ticket, Arc<Completion>, Status)>();
        let patience = Patience { timeout: Duration::MAX, interrupt: None, background: true };
        oxcl_core::spawn("oxcl-gpu-finish", move || {
            for (ticket, done, status) in calls {
                done.finish(ticket.wait(patience).map(|()| status));
            }
        })?;
        Ok(Self(sender))
    }

    pub fn add(&self, ticket: Ticket, done: Arc<Completion>, status: Status) {
        // The thread holds the receiver until this sender is dropped.
        _ = self.0.send((ticket, done, status));
    }
}
