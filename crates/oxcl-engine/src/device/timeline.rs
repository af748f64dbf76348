//! The order, deadlines and outcomes of one communicator's device calls, whichever backend runs them.
//!
//! Calls are numbered from 1, and each ends with its stream writing that number to a word in host memory.
//! So the host learns how far the device has come without calling the driver. NCCL's calls end in
//! [events](super::events) instead.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use oxcl_core::{Cause, Result, Signature, lock};
use oxcl_cuda::{Current, Device, OwnedStream, Status, Stream, WordOps};

use super::Admitted;
use super::events::Events;
use super::monitor::{self, Watched};
use super::ticket::{Finisher, Ticket};
use super::words::Words;
use crate::{Completion, Context};

/// How long a drop waits for the driver to take our memory back. It may be held up by other streams.
const TEARDOWN: Duration = Duration::from_secs(2);

/// The timeline's words: first the kernels' [`Status`], then these.
#[derive(Clone)]
pub(crate) struct Board(Words, Arc<OnceLock<Box<dyn Fn() + Send + Sync>>>);

impl Board {
    /// The last call that the device has finished.
    const DONE: usize = 16;
    /// Streams raise it as a long call gets further.
    const PROGRESS: usize = 24;
    /// CPU threads raise this one.
    const BEATS: usize = 32;
    /// The first call that was unfinished when the host learnt of a failure, or 0.
    const SPOILED: usize = 40;
    /// The last call whose event has been seen to be reached.
    const SEEN: usize = 48;
    /// The last call that has been queued.
    const QUEUED: usize = 56;

    pub fn status(&self) -> &Status {
        // SAFETY: the page starts with room for it, and it holds only atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }

    pub fn status_address(&self) -> u64 {
        self.0.address(0)
    }

    /// A stream that waits for this word to be 0 stays in a call whose kernel found trouble, until the
    /// communicator has failed. So whoever sees the stream finish also sees the error.
    pub fn hold_address(&self) -> u64 {
        self.status_address() + std::mem::offset_of!(Status, hold) as u64
    }

    pub fn done(&self) -> u64 {
        self.0.get(Self::DONE).load(SeqCst).max(self.0.get(Self::SEEN).load(SeqCst))
    }

    pub(super) fn done_address(&self) -> u64 {
        self.0.address(Self::DONE)
    }

    pub(super) fn note_done(&self, number: u64) {
        self.0.get(Self::SEEN).store(number, SeqCst);
    }

    pub fn is_busy(&self) -> bool {
        self.0.get(Self::QUEUED).load(SeqCst) > self.done()
    }

    pub fn progress(&self) -> u64 {
        self.0.get(Self::PROGRESS).load(SeqCst)
    }

    pub fn beat(&self) {
        self.0.get(Self::BEATS).fetch_add(1, Relaxed);
    }

    /// The last call that is done, and what else changes whenever a call gets further.
    pub fn marks(&self) -> [u64; 3] {
        [self.done(), self.progress(), self.0.get(Self::BEATS).load(Relaxed)]
    }

    pub fn progress_address(&self) -> u64 {
        self.0.address(Self::PROGRESS)
    }

    /// Spoils every unfinished call.
    pub(super) fn spoil(&self) {
        _ = self.0.get(Self::SPOILED).compare_exchange(0, self.done() + 1, SeqCst, SeqCst);
    }

    /// Has `warn` run whenever the board is stopped, before a stream can get past a spoiled call. It must not block.
    pub(super) fn before_stop(&self, warn: impl Fn() + Send + Sync + 'static) {
        self.1.get_or_init(|| Box::new(warn));
    }

    /// Spoils every unfinished call, and makes kernels refuse to run. Only then may waits be cut short.
    pub fn stop(&self) {
        self.spoil();
        self.1.get().into_iter().for_each(|warn| warn());
        self.status().failed.store(1, SeqCst);
    }

    /// Whether this call cannot be trusted. Once it is done, a no is final.
    pub fn has_spoiled(&self, number: u64) -> bool {
        [self.0.get(Self::SPOILED), &self.status().call]
            .iter()
            .any(|first| (1..=number).contains(&first.load(SeqCst)))
    }
}

/// A call that the device may not have finished.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub number: u64,
    pub call: Signature,
    pub timeout: Duration,
    pub ends_in_event: bool,
}

#[derive(Default)]
pub(super) struct State {
    pub entries: VecDeque<Entry>,
    pub watched: Vec<Arc<dyn Watched>>,
    /// What the device may use until its last call is done.
    pub kept: Vec<Box<dyn Send>>,
    pub closed: bool,
    /// Whether a call has been captured in a graph, which may be replayed at any time.
    pub has_graphs: bool,
    /// A call that holds a thread of the program without being queued, with its timeout and its start.
    pub on_host: Option<(Signature, Duration, Instant)>,
    /// When the host first saw that a kernel or the communicator had failed.
    pub stopped: Option<Instant>,
}

pub(super) struct Shared {
    pub context: Arc<Context>,
    pub board: Board,
    pub state: Mutex<State>,
    /// Whether the monitor sleeps until it is woken.
    pub parked: AtomicBool,
    /// An idle stream, on which a crash of any kernel in the context shows.
    pub probe: OwnedStream,
    events: Events,
}

impl Shared {
    /// Asks the driver how far the calls that end in events have come.
    pub fn look(&self) {
        if let Err(error) = self.events.look(&self.board) {
            self.context.health.report(None, super::own_fault(&self.context)(error));
        }
    }
}

/// Where a backend puts one call.
pub struct Queue<'a> {
    /// The device's context, which is current.
    pub current: &'a Current,
    /// The caller's stream.
    pub stream: Stream,
    pub(super) number: u64,
    /// The address of a pre-multiplied sum's factor, if that is in device memory.
    pub(super) factor_at: Option<u64>,
    pub(super) ops: &'a mut WordOps,
    /// Whether a kernel says when the call is done, so that the stream need not.
    pub(super) is_marked: bool,
}

impl Queue<'_> {
    /// Hands the stream the waits and writes gathered so far. Do this before putting other work on it.
    pub fn flush(&mut self) -> Result<()> {
        // SAFETY: only this module's paths add to `ops`, and only words that the timeline keeps pinned.
        unsafe { self.ops.queue(self.current, self.stream) }
    }
}

/// One communicator's device calls, on one device.
pub struct Timeline {
    shared: Arc<Shared>,
    monitor: Thread,
    /// Disconnects when the monitor has freed everything.
    freed: Receiver<()>,
    finisher: OnceLock<Finisher>,
    ops: WordOps,
    /// The latest call, and its stream.
    last: Option<(Entry, Admitted)>,
}

impl Timeline {
    /// A timeline with no call yet. It takes no communication.
    pub fn new(context: Arc<Context>, device: &'static Device) -> Result<Self> {
        let (words, pin) = Words::private(device, 8 * (Board::QUEUED + 1))?;
        let (board, state) =
            (Board(words, Arc::default()), State { kept: vec![Box::new(pin)], ..State::default() });
        let shared = Arc::new(Shared {
            context: context.clone(),
            board: board.clone(),
            state: Mutex::new(state),
            parked: AtomicBool::new(false),
            probe: OwnedStream::new(device)?,
            events: Events::default(),
        });
        super::exit::register(&shared);
        let ((alive, freed), watched) = (mpsc::channel(), shared.clone());
        let monitor = oxcl_core::spawn("oxcl-gpu-watch", move || {
            monitor::run(watched);
            drop(alive);
        })?;
        let (monitor, woken) = (monitor.thread().clone(), monitor.thread().clone());
        context.gpu.get_or_init(|| (device, board.clone()));
        context.health.on_failure(move || {
            board.stop();
            woken.unpark();
        });
        Ok(Self { shared, monitor, freed, finisher: OnceLock::new(), ops: WordOps::default(), last: None })
    }

    /// The communicator that it belongs to.
    pub fn context(&self) -> &Arc<Context> {
        &self.shared.context
    }

    /// The device that its calls run on.
    pub fn device(&self) -> &'static Device {
        self.shared.probe.device()
    }

    pub(super) fn board(&self) -> &Board {
        &self.shared.board
    }

    /// Has the monitor look after something that makes streams wait.
    pub fn watch(&self, watched: Arc<dyn Watched>) {
        lock(&self.shared.state).watched.push(watched);
    }

    /// Holds `resource` until the timeline is dropped and the device is done, then drops it on a thread that
    /// may block.
    pub fn keep(&self, resource: impl Send + 'static) {
        lock(&self.shared.state).kept.push(Box::new(resource));
    }

    /// Refuses a stream that none of oxcl's own work can be queued on. It changes nothing.
    pub fn admit(stream: Stream) -> Result<()> {
        if Admitted::new(stream)?.is_captured() { Err(Admitted::capture_refusal()) } else { Ok(()) }
    }

    /// Has `body` queue one call, after all earlier ones on whichever stream, and starts its deadline.
    pub fn submit(
        &mut self,
        on: Admitted,
        call: Signature,
        timeout: Duration,
        body: impl FnOnce(&mut Queue<'_>) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        self.enter(on, call, timeout, false, body)
    }

    /// As [`Timeline::submit`], for a call that another library queues. If the stream is being captured, the
    /// call gets no place in the order, since it does not run now, and only its capture has a deadline.
    #[inline]
    pub fn submit_foreign(
        &mut self,
        on: Admitted,
        call: Signature,
        timeout: Duration,
        body: impl FnOnce() -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        let own_fault = super::own_fault(&self.shared.context);
        if on.is_captured() {
            lock(&self.shared.state).has_graphs = true;
            return self.on_host(call, timeout, body);
        }
        self.enter(on, call, timeout, true, |queue| queue.flush().map_err(own_fault).and_then(|()| body()))
    }

    /// Runs `body`, which queues nothing to run now but may wait for the ranks that `call` would. The
    /// communicator fails if it takes longer than `timeout`.
    pub fn on_host<T>(
        &mut self,
        call: Signature,
        timeout: Duration,
        body: impl FnOnce() -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        let _current = self.device().enter().map_err(super::own_fault(&self.shared.context))?;
        lock(&self.shared.state).on_host = Some((call, timeout, Instant::now()));
        self.monitor.unpark();
        let outcome = body();
        lock(&self.shared.state).on_host = None;
        // A wait that an abort has ended may look like a success.
        self.shared.context.health.check().and(outcome)
    }

    #[inline]
    fn enter(
        &mut self,
        on: Admitted,
        call: Signature,
        timeout: Duration,
        ends_in_event: bool,
        body: impl FnOnce(&mut Queue<'_>) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        let (shared, own_fault, stream) = (&self.shared, super::own_fault(&self.shared.context), on.stream);
        let current = stream.device().enter().map_err(own_fault)?;
        let done = shared.board.done_address();
        match &self.last {
            Some((last, place)) if place.id == on.id || shared.board.done() >= last.number => {}
            Some((last, _)) if last.ends_in_event => shared.events.precede(stream).map_err(own_fault)?,
            Some((last, _)) => self.ops.wait(done, last.number),
            None => {}
        }
        let number = self.last.as_ref().map_or(1, |(last, _)| last.number + 1);
        let entry = Entry { number, call, timeout, ends_in_event };
        let is_timed = shared.context.note_device_call(number, call);
        lock(&shared.state).entries.push_back(entry);
        shared.board.0.get(Board::QUEUED).store(number, SeqCst);
        if shared.parked.load(Relaxed) && shared.parked.swap(false, Relaxed) {
            self.monitor.unpark();
        }
        self.last = Some((entry, on));

        let mut queue = Queue {
            current: &current,
            stream,
            number,
            factor_at: None,
            ops: &mut self.ops,
            is_marked: false,
        };
        // A call that is only half queued must be spoiled before its stream can mark it done.
        let fail = |cause: &Cause| {
            shared.context.health.report(Some(call), cause.clone());
            shared.board.stop();
        };
        // The wait for the call before it is no part of its time.
        let flushed = if is_timed { queue.flush().map_err(own_fault) } else { Ok(()) };
        let timer = is_timed.then(|| shared.context.start_timer(number, &call, stream)).flatten();
        let outcome = flushed.and_then(|()| body(&mut queue)).inspect_err(fail);
        let ended = if ends_in_event {
            shared.events.record(number, stream)
        } else if queue.is_marked {
            Ok(())
        } else {
            queue.ops.write(done, number);
            queue.flush()
        };
        timer.into_iter().for_each(|timer| shared.context.stop_timer(timer, stream));
        outcome.and(ended.map_err(own_fault).inspect_err(fail))
    }

    /// The latest call, which ends after all others.
    pub fn last(&self) -> Option<Ticket> {
        self.last.map(|(entry, _)| Ticket { shared: self.shared.clone(), entry })
    }

    /// Whether the device has calls to finish. Unlike [`Context::device_is_busy`], this is never behind.
    pub fn is_busy(&self) -> bool {
        self.shared.board.is_busy() && {
            self.shared.look();
            self.shared.board.is_busy()
        }
    }

    /// Finishes `done` with the call's outcome, from a thread of the library. `status` is that of a success.
    pub fn notify(&self, ticket: Ticket, done: Arc<Completion>, status: crate::Status) -> Result<()> {
        let finisher = match self.finisher.get() {
            Some(finisher) => finisher,
            None => Finisher::start().map(|finisher| self.finisher.get_or_init(|| finisher))?,
        };
        finisher.add(ticket, done, status);
        Ok(())
    }
}

/// The monitor frees everything once the streams are past the calls that are still queued.
impl Drop for Timeline {
    fn drop(&mut self) {
        let is_busy = self.is_busy();
        lock(&self.shared.state).closed = true;
        self.monitor.unpark();
        // Otherwise the process might exit while the monitor is inside the driver.
        if !is_busy || self.shared.context.health.has_failed() {
            _ = self.freed.recv_timeout(TEARDOWN);
        }
    }
}
