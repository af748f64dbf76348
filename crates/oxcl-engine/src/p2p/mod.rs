//! Sends and receives on host memory.
//!
//! They have links of their own, so they and collectives never hold each other up. Whichever thread waits
//! drives all of them; while none does, a thread of the library takes over.

#![allow(unsafe_code)]

mod exchange;
mod frame;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use oxcl_core::{DataType, Result, lock};
use oxcl_transport::Doorbell;
use smallvec::SmallVec;

pub use self::exchange::{EAGER_BYTES, MOST_UNMATCHED};
use self::exchange::{Exchange, Operation};
use crate::wait::{Patience, Waiter};
use crate::{Completion, Context, Status};

/// Which way a transfer goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// To this rank.
    To(usize),
    /// From this rank, or from any.
    From(Option<usize>),
}

/// One send or receive, checked.
#[derive(Debug, Clone, Copy)]
pub struct Transfer {
    /// Which way, and with whom.
    pub direction: Direction,
    /// A receive takes the oldest message with its own tag.
    pub tag: u32,
    /// The buffer. A send only reads it.
    pub data: *mut u8,
    /// Its elements, which must be as many at both ends.
    pub count: usize,
    /// Their type, which must be the same at both ends.
    pub dtype: DataType,
    /// How long to wait.
    pub patience: Patience,
}

// SAFETY: whoever submits a transfer gives up its buffer until the transfer completes.
unsafe impl Send for Transfer {}

#[derive(Default)]
struct Inbox {
    operations: Vec<Operation>,
    /// Whether the library's thread should drive.
    wanted: bool,
    stopping: bool,
}

struct Shared {
    context: Arc<Context>,
    doorbell: Arc<Doorbell>,
    inbox: Mutex<Inbox>,
    has_mail: AtomicBool,
    wanted: Condvar,
    /// Held by the thread that drives.
    exchange: Mutex<Exchange>,
    crowded: bool,
}

/// One communicator's sends and receives.
pub struct PointToPoint {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Shared {
    fn post(&self, transfer: Transfer, done: Arc<Completion>) {
        lock(&self.inbox).operations.push(Operation::new(transfer, done));
        self.has_mail.store(true, Release);
    }

    /// Makes sure that some thread attends to what has been posted.
    fn delegate(&self) {
        lock(&self.inbox).wanted = true;
        self.wanted.notify_one();
        self.doorbell.ring();
    }

    /// Drives every transfer until `enough` says so, or none is left.
    fn drive(&self, mut exchange: MutexGuard<'_, Exchange>, patience: Patience, enough: impl Fn() -> bool) {
        // Each transfer has a deadline of its own, which the exchange keeps.
        let unlimited = Patience { timeout: std::time::Duration::MAX, ..patience };
        let mut waiter = Waiter::new(&self.context, &unlimited, self.crowded);
        loop {
            if self.has_mail.load(Acquire) && self.has_mail.swap(false, Acquire) {
                lock(&self.inbox).operations.drain(..).for_each(|operation| exchange.admit(operation));
            }
            let outcome = exchange.advance().and_then(|progress| {
                if progress || exchange.is_idle() {
                    waiter.reset();
                    return Ok(true);
                }
                let nap = waiter.pause(Vec::new).map_err(|cause| (None, cause))?;
                nap.map_or(Ok(()), |nap| exchange.sleep(&self.doorbell, nap)).map(|()| false)
            });
            match outcome {
                Ok(false) => continue,
                Ok(true) => {}
                Err((call, cause)) => exchange.fail_all(call, cause),
            }
            exchange.deliver();
            if exchange.is_idle() {
                return;
            }
            if enough() {
                drop(exchange);
                return self.delegate();
            }
        }
    }

    fn serve(&self) {
        let patience = Patience { timeout: std::time::Duration::MAX, interrupt: None, background: true };
        loop {
            let woken = self.wanted.wait_while(lock(&self.inbox), |inbox| !inbox.wanted && !inbox.stopping);
            if !std::mem::take(&mut woken.unwrap_or_else(PoisonError::into_inner).wanted) {
                return;
            }
            self.drive(lock(&self.exchange), patience, || false);
        }
    }
}

impl PointToPoint {
    /// Starts the thread that drives transfers for which nobody waits.
    pub fn new(context: Arc<Context>) -> Result<Self> {
        let doorbell = context.doorbell()?;
        let shared = Arc::new(Shared {
            exchange: Mutex::new(Exchange::new(context.clone(), doorbell.clone())),
            crowded: context.peers.is_crowded(context.rank()),
            context,
            doorbell,
            inbox: Mutex::default(),
            has_mail: AtomicBool::new(false),
            wanted: Condvar::new(),
        });
        let served = shared.clone();
        Ok(Self { shared, thread: Some(oxcl_core::spawn("oxcl-transfer", move || served.serve())?) })
    }

    /// Starts `transfer`, which finishes `done`.
    ///
    /// # Safety
    /// Its buffer is host memory that stays valid, and that nothing else writes (or, for a receive, reads),
    /// until `done` has finished.
    pub unsafe fn start(&self, transfer: Transfer, done: Arc<Completion>) {
        self.shared.post(transfer, done);
        self.shared.delegate();
    }

    /// Runs `transfers` together, on this thread unless another is driving. Returns their statuses in order.
    ///
    /// # Safety
    /// As for [`PointToPoint::start`], until this returns.
    pub unsafe fn run(&self, transfers: &[Transfer]) -> Result<SmallVec<[Status; 2]>> {
        let Some(&Transfer { patience, .. }) = transfers.first() else { return Ok(SmallVec::new()) };
        let all: SmallVec<[_; 2]> = transfers.iter().map(|_| Completion::new()).collect();
        transfers.iter().zip(&all).for_each(|(transfer, done)| self.shared.post(*transfer, done.clone()));
        match self.shared.exchange.try_lock() {
            Ok(exchange) => {
                self.shared.drive(exchange, patience, || all.iter().all(|done| done.poll(None).is_some()))
            }
            Err(_) => self.shared.delegate(),
        }
        let outcomes: SmallVec<[_; 2]> =
            all.iter().map(|done| patience.until_finished(&self.shared.context, done)).collect();
        outcomes.into_iter().collect()
    }

    /// Whether no transfer is under way.
    pub fn is_idle(&self) -> bool {
        lock(&self.shared.inbox).operations.is_empty()
            && self.shared.exchange.try_lock().is_ok_and(|exchange| exchange.is_idle())
    }

    /// Waits for every transfer. Each ends by its own deadline.
    pub fn drain(&self, patience: Patience) {
        self.shared.drive(lock(&self.shared.exchange), patience, || false);
    }
}

/// The communicator must be idle or have failed, so that the thread is not waiting for a peer.
impl Drop for PointToPoint {
    fn drop(&mut self) {
        lock(&self.shared.inbox).stopping = true;
        self.shared.wanted.notify_one();
        self.thread.take().into_iter().for_each(oxcl_core::join);
    }
}
