//! Calls in a stream's order. Each stream with unfinished calls has a *track*: a thread, and pinned memory.
//!
//! A call is some numbered steps. The stream raises `READY` when it has come to a step, and waits until the
//! thread has done it and raised `GATE`. So no kernel runs, the thread keeps the deadline, and it can end any
//! wait by opening the gate. Data goes straight to mapped device memory, and otherwise through two chunks in turn.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use oxcl_core::{CallKind, Cause, Error, Result, Signature, lock};
use oxcl_cuda::{Current, Device, Pinned, Stream, WordOps};
use oxcl_trace::Enqueued;
use oxcl_transport::Mapping;

use super::part::{Data, Part};
use super::{Access, Condition, Shared, Signal};
use crate::Context;
use crate::wait::{Patience, Waiter, doze};

/// The most streams that can have unfinished calls on one window.
const MOST_TRACKS: usize = 16;
const CHUNK: usize = 1 << 20;
/// The words' byte offsets, and then the chunks'.
const READY: usize = 0;
const GATE: usize = 128;
const DONE: usize = 256;
const CHUNKS: usize = 64 << 10;
/// A gate that lets every step pass. Streams compare by a signed difference.
const OPEN: u64 = 1 << 62;

/// The pinned memory that no track is using. It is never freed, since unpinning waits for every stream of the GPU.
static SPARE: Mutex<Vec<(usize, Pinned<Mapping>)>> = Mutex::new(Vec::new());

#[derive(Clone, Copy)]
pub(super) enum Action {
    Put(Access, Option<Signal>),
    Get(Access),
    Signal(usize, Signal),
    Wait(Condition),
    Flush(Option<usize>),
}

/// A call as the thread gets it.
struct Job {
    call: Option<Signature>,
    action: Action,
    first: u64,
    timeout: Duration,
}

// SAFETY: the thread never touches an action's buffer; only the stream does.
unsafe impl Send for Job {}

/// What a track's stream and thread share.
struct Board {
    device: &'static Device,
    memory: Option<Pinned<Mapping>>,
    /// The last step that has been queued.
    queued: AtomicU64,
    /// Recent calls, each with its last step.
    calls: Mutex<VecDeque<(u64, Signature)>>,
    /// Held by the thread while it may touch a part.
    working: Mutex<()>,
}

impl Board {
    fn new(device: &'static Device) -> Result<Self> {
        let mut spare = lock(&SPARE);
        let found = spare.iter().rposition(|(ordinal, _)| *ordinal == device.ordinal());
        let found = found.map(|at| spare.swap_remove(at).1);
        drop(spare);
        let pin = || {
            let len = CHUNKS + 2 * CHUNK;
            let mapping = Mapping::private(len)?;
            // SAFETY: the mapping is not null, is `len` bytes of whole pages, and stays where it is.
            unsafe {
                let memory = NonNull::slice_from_raw_parts(NonNull::new_unchecked(mapping.as_ptr()), len);
                Pinned::new(device, memory, mapping)
            }
        };
        let (queued, calls, working) = Default::default();
        let board = Self { device, memory: Some(found.map_or_else(pin, Ok)?), queued, calls, working };
        [READY, GATE, DONE].into_iter().for_each(|word| board.word(word).store(0, SeqCst));
        Ok(board)
    }

    fn memory(&self) -> &Pinned<Mapping> {
        self.memory.as_ref().expect("only the drop takes it")
    }

    fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: the word is in bounds and aligned, and the device writes such words whole.
        unsafe { AtomicU64::from_ptr(self.memory().owner().as_ptr().add(at).cast()) }
    }

    fn address(&self, at: usize) -> u64 {
        self.memory().address() + at as u64
    }

    /// Where the data of `step` passes through.
    fn chunk(&self, step: u64) -> *mut u8 {
        self.memory().owner().as_ptr().wrapping_add(CHUNKS + step as usize % 2 * CHUNK)
    }

    fn is_busy(&self) -> bool {
        self.queued.load(SeqCst) > self.word(DONE).load(SeqCst)
    }

    fn unfinished(&self) -> std::sync::MutexGuard<'_, VecDeque<(u64, Signature)>> {
        let (mut calls, done) = (lock(&self.calls), self.word(DONE).load(SeqCst));
        while calls.pop_front_if(|(last, _)| *last <= done).is_some() {}
        calls
    }

    /// Waits until the stream has raised `word` to `step`. While the thread is at work, it keeps the deadline.
    fn wait(&self, context: &Context, patience: &Patience, word: usize, step: u64) -> Result<(), Cause> {
        let crowded = context.peers.is_crowded(context.rank());
        let (mut waiter, start) = (Waiter::new(context, patience, crowded), Instant::now());
        let mut done = self.word(DONE).load(SeqCst);
        while self.word(word).load(SeqCst) < step {
            if waiter.pause(|| vec![context.rank()])?.is_some() {
                doze(start.elapsed());
                let before = std::mem::replace(&mut done, self.word(DONE).load(SeqCst));
                if done != before || word == DONE && self.working.try_lock().is_err() {
                    waiter.reset();
                    waiter.stop_spinning();
                }
            }
        }
        Ok(())
    }
}

/// The thread holds the board until the stream is past it.
impl Drop for Board {
    fn drop(&mut self) {
        lock(&SPARE).extend(self.memory.take().map(|memory| (self.device.ordinal(), memory)));
    }
}

struct Track {
    stream: u64,
    board: Arc<Board>,
    jobs: Sender<Job>,
    thread: JoinHandle<()>,
}

/// One window's tracks.
#[derive(Default)]
pub(super) struct Tracks {
    /// Held while a call is queued, which can block in the driver.
    tracks: Mutex<Vec<Track>>,
    boards: Mutex<Vec<Arc<Board>>>,
}

impl Tracks {
    pub fn is_busy(&self) -> bool {
        lock(&self.boards).iter().any(|board| board.is_busy())
    }

    pub fn unfinished(&self) -> Vec<Signature> {
        let calls = |board: &Arc<Board>| board.unfinished().iter().map(|(_, call)| *call).collect::<Vec<_>>();
        lock(&self.boards).iter().flat_map(calls).collect()
    }

    pub fn drain(&self, context: &Context, patience: &Patience) -> Result<(), Cause> {
        let boards = lock(&self.boards).clone();
        boards.iter().try_for_each(|board| board.wait(context, patience, DONE, board.queued.load(SeqCst)))
    }

    /// Waits until the streams have made the puts that they have now for `peer`, or for any rank.
    pub fn finish_puts(
        &self,
        context: &Context,
        peer: Option<usize>,
        patience: &Patience,
    ) -> Result<(), Cause> {
        let is_put = |call: &Signature| {
            call.kind == CallKind::Put && peer.is_none_or(|peer| call.root as usize == peer)
        };
        let boards = lock(&self.boards).clone();
        for board in boards {
            let last = board.unfinished().iter().rfind(|(_, call)| is_put(call)).map_or(0, |(last, _)| *last);
            board.wait(context, patience, DONE, last)?;
        }
        // A failure lets a stream pass without its data.
        context.health.check()
    }

    /// Ends the threads. If any stream is busy, the communicator must have failed.
    pub fn stop(&self) {
        for Track { board, jobs, thread, .. } in std::mem::take(&mut *lock(&self.tracks)) {
            drop((jobs, lock(&board.working)));
            if !board.is_busy() {
                oxcl_core::join(thread);
            }
        }
    }
}

/// The pieces of an access, each with its step, as the thread sees them.
fn pieces(board: &Board, access: Access, first: u64) -> impl Iterator<Item = (u64, Access)> {
    (first..).zip((0..access.bytes).step_by(CHUNK)).map(move |(step, start)| {
        let (offset, bytes) = (access.offset + start, CHUNK.min(access.bytes - start));
        (step, Access { offset, data: board.chunk(step), bytes, ..access })
    })
}

impl Shared {
    /// Queues the call that `make` gives, which it asks for only once nothing can refuse it.
    ///
    /// # Safety
    /// The stream can use the action's buffer until it has run the call, and its range lies in the part.
    pub(super) unsafe fn queue(
        self: &Arc<Self>,
        stream: Stream,
        patience: &Patience,
        make: impl FnOnce() -> (Option<Signature>, Action),
    ) -> Result<()> {
        let current = stream.device().enter()?;
        let mut tracks = lock(&self.tracks.tracks);
        let track = self.track_for(&mut tracks, stream.device(), stream.id(&current)?)?;
        let (call, action) = make();
        let call = call.map(|mut call| {
            call.device = true;
            call
        });
        let (board, mut ops) = (&*track.board, WordOps::default());
        let first = board.queued.load(SeqCst) + 1;
        let (copy, action) = self.shortcut(action);
        let last = match action {
            Some(Action::Put(access, _) | Action::Get(access)) => {
                first + (access.bytes - 1) as u64 / CHUNK as u64
            }
            _ => first,
        };
        board.queued.store(last, SeqCst);
        board.unfinished().extend(call.map(|call| (last, call)));
        call.into_iter().for_each(|call| self.context.record_transfer(call, Enqueued::now()));
        // First, since the driver may block until the stream is past some steps. The receiver outlives the track.
        action
            .into_iter()
            .for_each(|action| _ = track.jobs.send(Job { call, action, first, timeout: patience.timeout }));

        // SAFETY: the caller vouches for the buffer, and the thread keeps the board and the parts until `DONE`.
        unsafe {
            let outcome =
                copy.map_or(Ok(()), |(into, from, bytes)| stream.copy(into, from, bytes)).and_then(|()| {
                    action
                        .map_or(Ok(()), |action| lay(board, &current, stream, &mut ops, action, first, last))
                });
            ops.write(board.address(DONE), last);
            let outcome = outcome
                .inspect_err(|error| self.context.health.report(call, Cause::broken(self.rank, error)));
            outcome.and(ops.queue(&current, stream))
        }
        .map_err(|error| self.context.health.fail(call, Cause::broken(self.rank, error)))
    }

    /// Divides an action into a copy that the stream can make alone, and what is left for the thread.
    fn shortcut(&self, action: Action) -> (Option<(u64, u64, usize)>, Option<Action>) {
        let (Action::Put(access, _) | Action::Get(access)) = action else { return (None, Some(action)) };
        let theirs = match self.peers[access.peer].part {
            Some(Part { data: Data::Device(_, start), .. }) => start + access.offset as u64,
            _ if access.bytes == 0 => 0,
            _ => return (None, Some(action)),
        };
        match action {
            Action::Put(_, signal) => (
                Some((theirs, access.data as u64, access.bytes)),
                signal.map(|signal| Action::Signal(access.peer, signal)),
            ),
            _ => (Some((access.data as u64, theirs, access.bytes)), None),
        }
    }

    /// The track that `stream` is on, or else an idle or a new one.
    fn track_for<'a>(
        self: &Arc<Self>,
        tracks: &'a mut Vec<Track>,
        device: &'static Device,
        stream: u64,
    ) -> Result<&'a Track> {
        let find = |wanted: &dyn Fn(&Track) -> bool| {
            tracks.iter().position(|track| std::ptr::eq(track.board.device, device) && wanted(track))
        };
        if let Some(at) =
            find(&|track| track.stream == stream).or_else(|| find(&|track| !track.board.is_busy()))
        {
            tracks[at].stream = stream;
            return Ok(&tracks[at]);
        }
        if tracks.len() == MOST_TRACKS {
            let message =
                format!("{MOST_TRACKS} other streams, the limit, have unfinished calls on this window");
            return Err(Error::invalid(message));
        }
        let (board, (jobs, inbox)) = (Arc::new(Board::new(device)?), mpsc::channel());
        let (shared, own) = (self.clone(), board.clone());
        let thread = oxcl_core::spawn("oxcl-gpu-window", move || shared.follow(&own, inbox))?;
        lock(&self.tracks.boards).push(board.clone());
        tracks.push(Track { stream, board, jobs, thread });
        Ok(&tracks[tracks.len() - 1])
    }

    /// A track's thread. It never calls the driver, whose locks a stuck stream can hold.
    fn follow(&self, board: &Board, jobs: Receiver<Job>) {
        let health = &self.context.health;
        for job in jobs {
            let _working = lock(&board.working);
            if let Err(cause) = health.check().and_then(|()| self.work(board, &job)) {
                // First, so that whoever sees the stream pass also sees the error.
                health.report(job.call, cause);
                board.word(GATE).store(OPEN, SeqCst);
            }
        }
        let start = Instant::now();
        while board.is_busy() {
            std::thread::sleep(
                (start.elapsed() / 16).clamp(Duration::from_micros(100), Duration::from_secs(1)),
            );
        }
    }

    fn work(&self, board: &Board, job: &Job) -> Result<(), Cause> {
        let patience = &Patience { timeout: job.timeout, interrupt: None, background: false };
        let step = |step: u64, run: &dyn Fn() -> Result<(), Cause>| {
            board.wait(&self.context, patience, READY, step)?;
            self.context.health.check()?;
            run().map(|()| board.word(GATE).store(step, SeqCst))
        };
        match job.action {
            Action::Put(access, signal) => {
                pieces(board, access, job.first).try_for_each(|(number, piece)| {
                    let is_last = piece.offset + piece.bytes == access.offset + access.bytes;
                    // SAFETY: the stream has filled the chunk, and leaves it alone until the gate opens.
                    step(number, &|| unsafe { self.put(&piece, signal.filter(|_| is_last), patience) })
                })
            }
            Action::Get(access) => pieces(board, access, job.first).try_for_each(|(number, piece)| {
                // SAFETY: the stream has emptied the chunk, and leaves it alone until the gate opens.
                step(number, &|| unsafe { self.get(&piece, patience) })
            }),
            Action::Signal(peer, signal) => step(job.first, &|| self.signal(peer, signal, patience)),
            Action::Wait(condition) => step(job.first, &|| self.wait(condition, patience, || {})),
            Action::Flush(peer) => step(job.first, &|| self.flush(peer, patience)),
        }
    }
}

/// Gives the stream its side of steps `first` to `last`. The final words stay in `ops`.
///
/// # Safety
/// As for [`Shared::queue`].
unsafe fn lay(
    board: &Board,
    current: &Current,
    stream: Stream,
    ops: &mut WordOps,
    action: Action,
    first: u64,
    last: u64,
) -> Result<()> {
    let (ready, gate) = (board.address(READY), board.address(GATE));
    let buffer = |access: Access, step: u64| access.data as u64 + (step - first) * CHUNK as u64;
    // SAFETY: the caller's promise. The words keep the stream and the thread in different chunks.
    unsafe {
        match action {
            Action::Put(access, _) => {
                for (step, piece) in pieces(board, access, first) {
                    if step >= first + 2 {
                        ops.wait(gate, step - 2);
                    }
                    ops.queue(current, stream)?;
                    stream.copy(piece.data as u64, buffer(access, step), piece.bytes)?;
                    ops.write(ready, step);
                }
            }
            Action::Get(access) => {
                for (step, piece) in pieces(board, access, first) {
                    // The other chunk is empty by now, so the thread may run one step ahead.
                    ops.write(ready, last.min(step + 1));
                    ops.wait(gate, step);
                    ops.queue(current, stream)?;
                    stream.upload(buffer(access, step), piece.data as u64, piece.bytes)?;
                }
                return Ok(());
            }
            _ => ops.write(ready, first),
        }
    }
    ops.wait(gate, last);
    Ok(())
}
