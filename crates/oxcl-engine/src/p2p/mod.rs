//! Sends and receives of host or device memory.
//!
//! They have links of their own, so they and collectives never hold each other up. Whichever thread waits
//! drives all of them; while none does, a thread of the library takes over.

#![allow(unsafe_code)]

mod carrier;
mod direct;
mod exchange;
mod frame;
mod ledger;
mod observe;
mod operation;
mod pair;
mod short;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use oxcl_core::{Backend, CallKind, DataType, Result, Signature, lock};
use oxcl_cuda::Stream;
use oxcl_trace::Enqueued;
use oxcl_trace::profile::State;
use oxcl_transport::Doorbell;
use smallvec::SmallVec;

pub use self::carrier::{Carrier, Receipt};
use self::exchange::Exchange;
use self::ledger::Failure;
pub use self::ledger::{EAGER_BYTES, MOST_UNMATCHED};
use self::operation::Operation;
use self::short::Headway;
use crate::device::{Relay, catch_up};
use crate::wait::{INTERRUPT_INTERVAL, Patience, Waiter};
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
    /// The backend wanted. If both ends want the communicator's [`Carrier`], it moves a large message.
    pub backend: Backend,
    /// How long to wait.
    pub patience: Patience,
}

impl Transfer {
    /// The size of its buffer.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.count * self.dtype.size()
    }

    /// The other rank, unless it may be any.
    #[inline]
    pub fn peer(&self) -> Option<usize> {
        match self.direction {
            Direction::To(peer) => Some(peer),
            Direction::From(peer) => peer,
        }
    }

    /// Its signature, if it has the number `seq`.
    #[inline]
    pub fn signature(&self, seq: u64) -> Signature {
        let kind = if self.is_send() { CallKind::Send } else { CallKind::Recv };
        let mut call = Signature::new(kind, self.dtype, self.count as u64);
        (call.seq, call.root) = (seq, self.peer().map_or(Signature::ANY_RANK, |peer| peer as u32));
        call
    }

    #[inline]
    fn is_send(&self) -> bool {
        matches!(self.direction, Direction::To(_))
    }

    /// Whether this receive takes a message from `peer` with `tag`.
    fn wants(&self, peer: usize, tag: u32) -> bool {
        self.tag == tag && self.peer().is_none_or(|wanted| wanted == peer)
    }

    /// What it has to tell on success, once its peer is known.
    #[inline]
    fn status(&self) -> Status {
        Status { source: self.peer().filter(|_| !self.is_send()) }
    }
}

// SAFETY: whoever submits a transfer gives up its buffer until the transfer completes.
unsafe impl Send for Transfer {}

#[derive(Default)]
struct Inbox {
    operations: Vec<Operation>,
    /// What blocking calls have finished with.
    spare: Vec<Arc<Completion>>,
    /// Whether the library's thread should drive.
    wanted: bool,
    stopping: bool,
}

struct Shared {
    context: Arc<Context>,
    doorbell: Arc<Doorbell>,
    inbox: Mutex<Inbox>,
    has_mail: AtomicBool,
    /// Transfers that have been posted and have no outcome yet.
    outstanding: AtomicUsize,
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
    fn post(&self, mut operation: Operation) {
        operation.profile(&self.context);
        self.outstanding.fetch_add(1, SeqCst);
        lock(&self.inbox).operations.push(operation);
        self.has_mail.store(true, Release);
    }

    /// Makes sure that some thread attends to what has been posted.
    fn delegate(&self) {
        lock(&self.inbox).wanted = true;
        self.wanted.notify_one();
        self.doorbell.ring();
    }

    fn is_idle(&self) -> bool {
        self.outstanding.load(SeqCst) == 0
    }

    /// Drives every transfer until `enough` says so, none is left, or a waker is due.
    fn drive(
        &self,
        mut exchange: MutexGuard<'_, Exchange>,
        waiter: &mut Waiter<'_>,
        enough: impl Fn() -> bool,
    ) {
        let mut due = Vec::new();
        while due.is_empty() && !self.is_idle() && !enough() {
            let mut settle = |done: &Completion, outcome| {
                // First, so that whoever sees the last outcome also sees that nothing is unfinished.
                self.outstanding.fetch_sub(1, SeqCst);
                due.extend(done.settle(outcome));
            };
            if let Err(failure) = self.make_progress(&mut exchange, waiter) {
                exchange.fail_all(failure, &mut settle);
            }
            exchange.deliver(settle);
            waiter.reset();
        }
        // A waker may make a call, so the lock goes before they run.
        drop(exchange);
    }

    fn make_progress(&self, exchange: &mut Exchange, waiter: &mut Waiter<'_>) -> Result<(), Failure> {
        loop {
            if self.has_mail.load(Acquire) && self.has_mail.swap(false, Acquire) {
                let (event, mut inbox) = (self.context.trace.control(State::Append), lock(&self.inbox));
                let taken = inbox.operations.len();
                inbox.operations.drain(..).for_each(|operation| exchange.admit(operation));
                drop(inbox);
                event.inspect(|event| event.state(State::AppendEnd(taken)));
            }
            if exchange.advance()? {
                return Ok(());
            }
            if let Some(nap) = waiter.pause(Vec::new).map_err(|cause| (None, cause))? {
                exchange.sleep(&self.doorbell, nap)?;
            }
        }
    }

    /// Lets a little time pass, unless it is time to sleep or to give up.
    #[inline]
    fn stays_awake(&self, waiter: &mut Waiter<'_>) -> bool {
        // The program may say only once that it wants an interruption.
        let paused = waiter.pause(Vec::new).map_err(|cause| self.context.health.report(None, cause));
        paused == Ok(None)
    }

    fn serve(&self) {
        let patience = Patience { timeout: std::time::Duration::MAX, interrupt: None, background: true };
        loop {
            let woken = self.wanted.wait_while(lock(&self.inbox), |inbox| !inbox.wanted && !inbox.stopping);
            if !std::mem::take(&mut woken.unwrap_or_else(PoisonError::into_inner).wanted) {
                return;
            }
            self.context.trace.control(State::Active);
            self.drain(patience);
            self.context.trace.control(State::Idle);
        }
    }

    fn drain(&self, patience: Patience) {
        let patience = unlimited(patience);
        let mut waiter = Waiter::new(&self.context, &patience, self.crowded);
        while !self.is_idle() {
            self.drive(lock(&self.exchange), &mut waiter, || false);
        }
    }

    /// Posts what the short way has left of a blocking call, and waits for it.
    #[inline(never)]
    fn run_rest(
        &self,
        (transfers, headway): (&[Transfer], Headway),
        statuses: &mut [Status],
        enqueued: Enqueued,
        waiter: &mut Waiter<'_>,
    ) -> Result<()> {
        let post = |(at, transfer): (usize, &Transfer)| {
            let done = lock(&self.inbox).spare.pop().unwrap_or_default();
            self.post(Operation::new(*transfer, None, done.clone(), enqueued));
            (at, done)
        };
        let all: SmallVec<[_; 8]> = headway.rest(transfers).map(post).collect();
        for (_, done) in &all {
            while !done.is_finished() {
                if let Ok(exchange) = self.exchange.try_lock() {
                    self.drive(exchange, waiter, || all.iter().all(|(_, done)| done.is_finished()));
                    continue;
                }
                self.delegate();
                // Not for ever: this may be the library's own thread, inside a waker.
                if done.wait(INTERRUPT_INTERVAL).is_none() {
                    transfers[0].patience.look_up(&self.context);
                }
            }
        }
        if !self.is_idle() {
            self.delegate();
        }
        for (at, done) in &all {
            statuses[*at] = done.recycle().expect("it has finished")?;
        }
        lock(&self.inbox).spare.extend(all.into_iter().map(|(_, done)| done));
        Ok(())
    }
}

/// The patience of a thread that drives. Each transfer has a deadline of its own, which the exchange keeps.
#[inline]
fn unlimited(patience: Patience) -> Patience {
    Patience { timeout: std::time::Duration::MAX, ..patience }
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
            outstanding: AtomicUsize::new(0),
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
        self.shared.post(Operation::new(transfer, None, done, Enqueued::now()));
        self.shared.delegate();
    }

    /// Waits for the work that `stream` has now, and then starts `transfer`. After an error, it has not begun.
    ///
    /// # Safety
    /// As for [`PointToPoint::start`], but the buffer is memory of the stream's device.
    pub unsafe fn start_after(
        &self,
        stream: Stream,
        transfer: Transfer,
        done: Arc<Completion>,
    ) -> Result<()> {
        let (context, Transfer { data, patience, .. }) = (&self.shared.context, transfer);
        catch_up(context, stream, &patience)
            .map_err(|cause| context.health.fail(Some(transfer.signature(0)), cause))?;
        // SAFETY: the caller's promise. An operation drops its relay before `done` is finished.
        let relay = unsafe {
            Relay::new(context.clone(), stream.device(), data as u64, transfer.bytes(), patience.timeout)
        };
        // SAFETY: as above.
        unsafe { self.start_relayed(transfer, relay, done) };
        Ok(())
    }

    /// Starts `transfer`, whose buffer `relay` reaches.
    ///
    /// # Safety
    /// As for [`PointToPoint::start_after`].
    pub(crate) unsafe fn start_relayed(&self, transfer: Transfer, relay: Relay, done: Arc<Completion>) {
        self.shared.post(Operation::new(transfer, Some(Box::new(relay)), done, Enqueued::now()));
        self.shared.delegate();
    }

    /// Runs `transfers` together, on this thread unless another is driving, and gives each its place in `statuses`.
    ///
    /// # Safety
    /// As for [`PointToPoint::start`], until this returns.
    pub unsafe fn run(&self, transfers: &[Transfer], statuses: &mut [Status]) -> Result<()> {
        let Some(first) = transfers.first() else { return Ok(()) };
        let (shared, enqueued, patience) = (&*self.shared, Enqueued::now(), unlimited(first.patience));
        let mut waiter = Waiter::new(&shared.context, &patience, shared.crowded);
        statuses.iter_mut().zip(transfers).for_each(|(status, transfer)| *status = transfer.status());
        let mut headway = Headway::default();
        if let Ok(mut exchange) = shared.exchange.try_lock()
            && shared.is_idle()
        {
            // Another thread's transfer must not wait for ours.
            let pause = || !shared.has_mail.load(Relaxed) && shared.stays_awake(&mut waiter);
            // SAFETY: the caller's promise.
            match unsafe { exchange.hurry(transfers, enqueued, pause) } {
                Ok(()) => return Ok(()),
                Err(made) => headway = made,
            }
        }
        shared.run_rest((transfers, headway), statuses, enqueued, &mut waiter)
    }

    /// Whether no transfer is under way.
    pub fn is_idle(&self) -> bool {
        self.shared.is_idle()
    }

    /// Waits for every transfer. Each ends by its own deadline.
    pub fn drain(&self, patience: Patience) {
        self.shared.drain(patience);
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
