//! The thread that watches one communicator, whatever its backend.
//!
//! It keeps [`wires`] to the ranks at distances 1, 2, 4, ... On them go *pulses*, which show a neighbour that
//! this rank lives and where it is in its calls, and [`facts`], which every rank passes on. A suspicion opens
//! an inquiry that ends in one [`verdict`], and after that the survivors may hold an [`election`].
//!
//! Calls never wait for it and never wake it: it only reads their ring.

mod dumps;
mod election;
mod exit;
mod facts;
mod inquiry;
mod patrol;
mod position;
mod verdict;
mod wires;

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use oxcl_core::fork::Maker;
use oxcl_core::{Cause, Error, Result, lock};
use oxcl_transport::Doorbell;

use self::patrol::Patrol;
use crate::Context;

/// Why this rank leaves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Leaving {
    Closed,
    Exited,
}

/// What the program asks of the thread.
#[derive(Clone, Copy, Default)]
struct Orders {
    compare: bool,
    /// How long to wait for the other survivors.
    elect: Option<Duration>,
    call_off: bool,
    leave: Option<Leaving>,
}

/// What the thread has done about it.
#[derive(Default)]
struct State {
    orders: Orders,
    compared: bool,
    elected: Option<Result<Vec<usize>>>,
    /// Whether the others have gone on without this rank.
    dropped: bool,
    /// Whether it has said goodbye where it can, and stays for links that have yet to open.
    lingers: bool,
    ended: bool,
}

struct Desk {
    state: Mutex<State>,
    changed: Condvar,
    doorbell: Arc<Doorbell>,
}

impl Desk {
    fn order(&self, change: impl FnOnce(&mut Orders)) {
        change(&mut lock(&self.state).orders);
        self.doorbell.ring();
    }

    fn answer(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.changed.notify_all();
    }

    /// The thread answers every order by a deadline of its own, or ends.
    fn wait(&self, answered: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let woken = self.changed.wait_while(lock(&self.state), |state| !answered(state) && !state.ended);
        woken.unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_for_end(&self, timeout: Duration) {
        drop(self.changed.wait_timeout_while(lock(&self.state), timeout, |state| !state.ended));
    }
}

/// Tells whoever waits that the thread has ended, however it does.
struct Ending(Arc<Desk>);

impl Drop for Ending {
    fn drop(&mut self) {
        self.0.answer(|state| state.ended = true);
    }
}

/// One communicator's watchdog, and its place in the monitor. Dropping it says goodbye to the other ranks.
pub struct Watchdog {
    context: Arc<Context>,
    maker: Maker,
    is_in_monitor: bool,
    /// A rank that is alone needs none.
    thread: Option<(Arc<Desk>, JoinHandle<()>)>,
}

impl Watchdog {
    /// Starts to watch. It waits for no other rank.
    pub fn start(context: Arc<Context>) -> Result<Self> {
        context.open_trace()?;
        exit::watch();
        let maker = Maker::this_process();
        let mut watchdog = Self { context: context.clone(), maker, is_in_monitor: true, thread: None };
        if context.peers.size() > 1 {
            let doorbell = Arc::new(Doorbell::new()?);
            let desk = Arc::new(Desk { state: Mutex::default(), changed: Condvar::new(), doorbell });
            let (patrol, ending) = (Patrol::new(context.clone(), desk.clone()), Ending(desk.clone()));
            context.health.expect_verdicts(desk.doorbell.clone());
            let thread = oxcl_core::spawn("oxcl-watch", move || {
                let _ending = ending;
                patrol.run();
            })?;
            exit::register(&desk);
            watchdog.thread = Some((desk, thread));
        }
        Ok(watchdog)
    }

    fn desk(&self) -> Option<&Desk> {
        self.thread.as_ref().map(|(desk, _)| &**desk)
    }

    /// Compares this rank's calls with its neighbours' for the last time, and fails the communicator if they
    /// differ. A neighbour that does not catch up within a second compares when it does.
    pub fn compare_calls(&self) {
        self.context.read_gpu_times_if_idle();
        if let Some(desk) = self.desk() {
            desk.order(|orders| orders.compare = true);
            drop(desk.wait(|state| state.compared));
        }
    }

    /// Fails the communicator, and agrees with the other survivors on who they are.
    pub fn elect(&self, timeout: Duration) -> Result<Vec<usize>> {
        let (health, rank) = (&self.context.health, self.context.rank());
        health.report(None, Cause::Aborted { rank, reason: "it called shrink".to_owned() });
        let Some(desk) = self.desk() else { return Ok(vec![rank]) };
        let mut earlier = None;
        desk.order(|orders| earlier = orders.elect.replace(timeout));
        if earlier.is_some() {
            return Err(Error::invalid("shrink has been called on this communicator before"));
        }
        let elected = desk.wait(|state| state.elected.is_some()).elected.clone();
        elected.unwrap_or_else(|| Err(election::refusal("this process is exiting", vec![rank])))
    }

    /// Ends this rank's part in an election that is under way.
    pub fn call_off_election(&self) {
        if let Some(desk) = self.desk() {
            desk.order(|orders| orders.call_off = orders.elect.is_some());
        }
    }

    /// Fails if the other ranks are known to have given up on this one.
    pub fn check_not_dropped(&self) -> Result<()> {
        match self.desk().is_some_and(|desk| lock(&desk.state).dropped) {
            true => Err(election::dropped(self.context.rank())),
            false => Ok(()),
        }
    }

    /// Says goodbye, without waiting for any other rank.
    pub fn leave(&mut self) {
        self.say_goodbye();
        if std::mem::take(&mut self.is_in_monitor) && self.maker.is_this_process() {
            self.context.close_trace();
        }
    }

    fn say_goodbye(&mut self) {
        let Some((desk, thread)) = self.thread.take() else { return };
        if !self.maker.is_this_process() {
            // The thread belongs to the parent.
            return std::mem::forget(thread);
        }
        desk.order(|orders| _ = orders.leave.get_or_insert(Leaving::Closed));
        if exit::IS_ABRUPT {
            desk.wait_for_end(exit::PATIENCE);
        }
        let ended = desk.wait(|state| state.lingers).ended;
        if ended {
            oxcl_core::join(thread);
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.leave();
    }
}
