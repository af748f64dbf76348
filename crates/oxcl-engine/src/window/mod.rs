//! One-sided calls on windows: memory of which each rank has a part that the others write and read.
//!
//! A rank reaches each part by one route, for data and signals alike, which is what keeps them in order:
//! - Directly, where it has the `part` mapped. That is its own, and allocated ones inside its host.
//! - Over a `line` to the owner's `server` thread.
//!
//! Calls in a stream's order take a `track`. Each window is a group of its own, with its own links.

#![allow(unsafe_code)]

mod calls;
mod frame;
mod line;
mod part;
mod registry;
mod server;
mod setup;
mod signals;
mod track;

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::JoinHandle;

use oxcl_core::fork::Maker;
use oxcl_core::{CallKind, Cause, DataType, Error, Result, Signature, lock};
use oxcl_cuda::{Device, Stream};
use oxcl_trace::mapper::Mapped;
use oxcl_trace::{Enqueued, dump};

use self::line::{Line, Lines};
use self::part::{Data, Part, Sent};
pub use self::registry::Registry;
pub use self::setup::{Description, Memory, Prepared};
use self::signals::Condition;
pub use self::signals::{Signal, Until};
use self::track::{Action, Tracks};
use crate::Context;
use crate::wait::Patience;

/// A put or get, checked against the peer's part.
#[derive(Debug, Clone, Copy)]
pub struct Access {
    /// Whose part.
    pub peer: usize,
    /// The first byte in it.
    pub offset: usize,
    /// The origin's buffer.
    pub data: *mut u8,
    /// Its length.
    pub bytes: usize,
    /// The type of its elements.
    pub dtype: DataType,
}

/// What this rank has of one rank, which may be itself.
#[derive(Default)]
struct Peer {
    bytes: usize,
    slots: usize,
    /// Its part, if that is mapped here.
    part: Option<Part>,
    sent: Mutex<Sent>,
    /// How many of its counted signals waits have claimed.
    claimed: AtomicU64,
    line: Line,
    /// Whether a stream has ever been given a put to it.
    streamed: AtomicBool,
    /// Why nothing more will come from it.
    ended: OnceLock<Cause>,
}

struct Shared {
    context: Arc<Context>,
    number: u64,
    rank: usize,
    crowded: bool,
    peers: Vec<Peer>,
    lines: Lines,
    tracks: Tracks,
    /// Blocking calls that are on a link or asleep, by kind and number.
    unfinished: Mutex<BTreeMap<(CallKind, u64), Signature>>,
    stopping: AtomicBool,
    /// What keeps a caller's memory alive.
    owner: Mutex<Option<Box<dyn Any + Send>>>,
    _device_memory: setup::DeviceMemory,
}

/// Lists a call as unfinished while it lives.
struct Unfinished<'a> {
    shared: &'a Shared,
    call: Signature,
    since: Enqueued,
}

impl Unfinished<'_> {
    /// Puts a call that has succeeded on record. Quicker calls are only counted, since a record would slow them.
    fn finish(self) {
        self.shared.context.record_transfer(self.call, self.since);
    }
}

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        lock(&self.shared.unfinished).remove(&(self.call.kind, self.call.seq));
    }
}

impl Shared {
    #[inline]
    fn own(&self) -> &Part {
        self.peers[self.rank].part.as_ref().expect("a rank has its own part mapped")
    }

    fn name(&self) -> String {
        format!("window #{}", self.number)
    }

    fn list(&self, call: Signature) -> Unfinished<'_> {
        lock(&self.unfinished).insert((call.kind, call.seq), call);
        Unfinished { shared: self, call, since: Enqueued::now() }
    }

    /// Counts and numbers a call.
    #[inline]
    fn sign(&self, kind: CallKind, peer: Option<usize>, access: Option<&Access>) -> Signature {
        let (dtype, bytes) = access.map_or((DataType::U8, 0), |access| (access.dtype, access.bytes));
        let mut call = Signature::new(kind, dtype, (bytes / dtype.size()) as u64);
        call.seq = self.context.windows.count(kind, bytes);
        call.root = peer.map_or(Signature::ANY_RANK, |peer| peer as u32);
        if kind == CallKind::Put && peer != Some(self.rank) {
            self.context.bytes_sent.fetch_add(bytes as u64, Relaxed);
        }
        call
    }

    /// Keeps a signal from the host behind the puts to `peer` that streams have yet to make.
    #[inline]
    fn follow_streams(&self, peer: usize, patience: &Patience) -> Result<()> {
        if !self.peers[peer].streamed.load(Relaxed) {
            return Ok(());
        }
        let finished = self.tracks.finish_puts(&self.context, Some(peer), patience);
        finished.map_err(|cause| self.context.health.fail(None, cause))
    }

    /// Runs a call that may have to wait, and turns its failure into the communicator's.
    fn attend(&self, call: Signature, run: impl FnOnce() -> Result<(), Cause>) -> Result<()> {
        let listed = self.list(call);
        run().map(|()| listed.finish()).map_err(|cause| self.context.health.fail(Some(call), cause))
    }
}

/// A window's entry in dumps. The window empties it as it drops, so that no dump is left to free the memory.
struct Listing(Mutex<Weak<Shared>>);

impl Listing {
    fn ask<T>(&self, question: impl FnOnce(&Shared) -> Vec<T>) -> Vec<T> {
        let window = lock(&self.0);
        window.upgrade().map_or_else(Vec::new, |shared| question(&shared))
    }
}

impl Mapped for Listing {
    fn buffers(&self) -> Vec<dump::Buffer> {
        self.ask(Shared::buffers)
    }

    fn unfinished(&self) -> Vec<dump::OneSided> {
        self.ask(Shared::unfinished)
    }
}

impl Shared {
    fn buffers(&self) -> Vec<dump::Buffer> {
        let mut buffer = dump::Buffer::default();
        (buffer.owner, buffer.rank) = (self.name(), Some(self.rank));
        buffer.communicator = Some(dump::Id(self.context.peers.id()));
        (buffer.address, buffer.device) = (self.own().data.address(), self.own().data.device().is_some());
        buffer.bytes = self.peers[self.rank].bytes as u64;
        vec![buffer]
    }

    /// Calls under way, and for each peer the puts that have returned and are not known to have arrived.
    fn unfinished(&self) -> Vec<dump::OneSided> {
        let entry = |kind: CallKind, peer: Option<usize>, bytes: u64| {
            let mut entry = dump::OneSided::default();
            (entry.kind, entry.window) = (kind.to_string(), self.name());
            (entry.communicator, entry.rank) = (dump::Id(self.context.peers.id()), self.rank);
            (entry.peer, entry.bytes) = (peer, bytes);
            entry
        };
        let mut calls: Vec<_> = lock(&self.unfinished).values().copied().collect();
        calls.extend(self.tracks.unfinished());
        let calls = calls.into_iter().map(|call| {
            let peer = (call.root != Signature::ANY_RANK).then_some(call.root as usize);
            entry(call.kind, peer, call.count * call.dtype.size() as u64)
        });
        let unflushed = self.peers.iter().map(|peer| peer.line.unflushed()).enumerate();
        let unflushed = unflushed.filter(|&(_, bytes)| bytes > 0);
        unflushed.map(|(peer, bytes)| entry(CallKind::Put, Some(peer), bytes)).chain(calls).collect()
    }
}

/// One window on this rank. Its methods take ranks, ranges and slots that have been checked.
pub struct Window {
    shared: Arc<Shared>,
    listing: Arc<Listing>,
    maker: Maker,
    server: Option<JoinHandle<()>>,
}

impl Window {
    /// The communicator that it belongs to.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.shared.context
    }

    /// The number of the collective that made it.
    pub fn number(&self) -> u64 {
        self.shared.number
    }

    /// The bytes and the slots of a rank's part, if there is such a rank.
    #[inline]
    pub fn shape(&self, rank: usize) -> Option<(usize, usize)> {
        self.shared.peers.get(rank).map(|peer| (peer.bytes, peer.slots))
    }

    /// Where a rank's part is mapped, if it is.
    pub fn address(&self, rank: usize) -> Option<u64> {
        self.shared.peers[rank].part.as_ref().map(|part| part.data.address())
    }

    /// The GPU that holds this rank's part.
    pub fn device(&self) -> Option<&'static Device> {
        self.shared.own().data.device()
    }

    /// Refuses any call in a forked child, after a failure, or once the communicator is gone.
    #[inline]
    pub fn check_usable(&self) -> Result<()> {
        self.check_process()?;
        self.context().health.result()?;
        match self.context().windows.is_closed() {
            true => Err(Error::invalid("the window's communicator has been closed")),
            false => Ok(()),
        }
    }

    /// Refuses any call in a forked child.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        match self.maker.is_this_process() {
            true => Ok(()),
            false => Err(Error::invalid("this window was made before a fork, and belongs to the parent")),
        }
    }

    /// The value in one of this rank's slots.
    pub fn slot(&self, slot: usize) -> u64 {
        self.shared.own().signals.slot(slot).load(SeqCst)
    }

    /// The counted signals from `peer` that no wait has claimed.
    pub fn pending(&self, peer: usize) -> u64 {
        let arrived = self.shared.own().signals.count(peer).load(SeqCst);
        arrived.saturating_sub(self.shared.peers[peer].claimed.load(Relaxed))
    }

    /// Writes to a part, and then signals its rank.
    ///
    /// # Safety
    /// The buffer is host memory that nothing writes until this returns.
    #[inline]
    pub unsafe fn put(&self, access: &Access, signal: Option<Signal>, patience: &Patience) -> Result<()> {
        let shared = &*self.shared;
        let peer = &shared.peers[access.peer];
        if signal.is_some() {
            shared.follow_streams(access.peer, patience)?;
        }
        if let Some(part @ Part { data: Data::Host(start), .. }) = &peer.part {
            // SAFETY: the caller vouches for the buffer and the range.
            unsafe { part.put_on_host(*start, access, signal, shared.rank, &peer.sent) };
            // Only now, while the signal is on its way.
            shared.sign(CallKind::Put, Some(access.peer), Some(access));
            return Ok(());
        }
        let call = shared.sign(CallKind::Put, Some(access.peer), Some(access));
        // SAFETY: the caller's promise.
        shared.attend(call, || unsafe { shared.put(access, signal, patience) })
    }

    /// Reads from a part.
    ///
    /// # Safety
    /// The buffer is host memory that nothing else uses until this returns.
    #[inline]
    pub unsafe fn get(&self, access: &Access, patience: &Patience) -> Result<()> {
        let shared = &*self.shared;
        let call = shared.sign(CallKind::Get, Some(access.peer), Some(access));
        // SAFETY: the caller's promise.
        let run = || unsafe { shared.get(access, patience) };
        match shared.peers[access.peer].part {
            Some(Part { data: Data::Host(_), .. }) => {
                run().map_err(|cause| shared.context.health.fail(Some(call), cause))
            }
            _ => shared.attend(call, run),
        }
    }

    /// Reads from this rank's own part, even after a failure.
    ///
    /// # Safety
    /// As for [`Window::get`].
    #[inline]
    pub unsafe fn read(&self, access: &Access, patience: &Patience) -> Result<()> {
        let Access { offset, data, bytes, .. } = *access;
        // SAFETY: the caller's promise.
        unsafe { self.shared.own().load(&self.shared.context, offset, data, bytes, patience.timeout) }
    }

    /// Signals `peer`, after this rank's earlier puts to it.
    #[inline]
    pub fn signal(&self, peer: usize, signal: Signal, patience: &Patience) -> Result<()> {
        let shared = &*self.shared;
        shared.follow_streams(peer, patience)?;
        if let Peer { part: Some(part), sent, .. } = &shared.peers[peer] {
            part.signal(signal, shared.rank, sent);
            shared.sign(CallKind::Signal, Some(peer), None);
            return Ok(());
        }
        shared
            .attend(shared.sign(CallKind::Signal, Some(peer), None), || shared.signal(peer, signal, patience))
    }

    /// Waits for a signal.
    #[inline]
    pub fn wait(&self, until: Until, patience: &Patience) -> Result<()> {
        let shared = &*self.shared;
        let (call, mut listed) = (shared.sign(CallKind::WaitSignal, until.peer(), None), None);
        shared
            .wait(shared.claim(until), patience, || _ = listed.get_or_insert_with(|| shared.list(call)))
            .map(|()| listed.into_iter().for_each(Unfinished::finish))
            .map_err(|cause| shared.context.health.fail(Some(call), cause))
    }

    /// Waits until this rank's puts and signals have arrived at `peer`, or at every rank.
    pub fn flush(&self, peer: Option<usize>, patience: &Patience) -> Result<(), Cause> {
        self.shared.tracks.finish_puts(self.context(), peer, patience)?;
        self.shared.flush(peer, patience)
    }

    /// Waits for the calls that streams have yet to finish.
    pub fn drain(&self, patience: Patience) -> Result<(), Cause> {
        self.shared.tracks.drain(self.context(), &patience)
    }

    /// Queues a put on `stream`.
    ///
    /// # Safety
    /// The stream can read the buffer, and nothing writes it until the stream has run the call. The stream is
    /// on the window's GPU, if that has one, and `Timeline::admit` has accepted it.
    pub unsafe fn queue_put(
        &self,
        stream: Stream,
        access: &Access,
        signal: Option<Signal>,
        patience: &Patience,
    ) -> Result<()> {
        self.shared.peers[access.peer].streamed.store(true, Relaxed);
        let sign = || self.shared.sign(CallKind::Put, Some(access.peer), Some(access));
        // SAFETY: the caller's promise.
        unsafe { self.shared.queue(stream, patience, || (Some(sign()), Action::Put(*access, signal))) }
    }

    /// Queues a get on `stream`.
    ///
    /// # Safety
    /// As for [`Window::queue_put`], and the stream can write the buffer.
    pub unsafe fn queue_get(&self, stream: Stream, access: &Access, patience: &Patience) -> Result<()> {
        let sign = || self.shared.sign(CallKind::Get, Some(access.peer), Some(access));
        // SAFETY: the caller's promise.
        unsafe { self.shared.queue(stream, patience, || (Some(sign()), Action::Get(*access))) }
    }

    /// Queues a signal on `stream`.
    pub fn queue_signal(
        &self,
        stream: Stream,
        peer: usize,
        signal: Signal,
        patience: &Patience,
    ) -> Result<()> {
        let sign = || self.shared.sign(CallKind::Signal, Some(peer), None);
        // SAFETY: the action has no buffer.
        unsafe { self.shared.queue(stream, patience, || (Some(sign()), Action::Signal(peer, signal))) }
    }

    /// Queues a wait on `stream`.
    pub fn queue_wait(&self, stream: Stream, until: Until, patience: &Patience) -> Result<()> {
        let shared = &self.shared;
        let sign = || shared.sign(CallKind::WaitSignal, until.peer(), None);
        // SAFETY: the action has no buffer.
        unsafe { shared.queue(stream, patience, || (Some(sign()), Action::Wait(shared.claim(until)))) }
    }

    /// Queues a flush on `stream`.
    pub fn queue_flush(&self, stream: Stream, peer: Option<usize>, patience: &Patience) -> Result<()> {
        // SAFETY: the action has no buffer.
        unsafe { self.shared.queue(stream, patience, || (None, Action::Flush(peer))) }
    }

    /// Ends the window, and gives back what owns the caller's memory, unless a stream may still use that.
    pub fn into_owner(mut self) -> Option<Box<dyn Any + Send>> {
        self.stop();
        if self.shared.tracks.is_busy() { None } else { lock(&self.shared.owner).take() }
    }

    /// After this, no thread of the library touches this rank's part. It waits for no peer.
    fn stop(&mut self) {
        let shared = &*self.shared;
        if shared.stopping.swap(true, SeqCst) {
            return;
        }
        if shared.tracks.is_busy() {
            let reason = format!("{} was dropped with calls unfinished", shared.name());
            shared.context.health.report(None, Cause::Aborted { rank: shared.rank, reason });
        }
        shared.tracks.stop();
        shared.lines.doorbell.ring();
        self.server.take().into_iter().for_each(oxcl_core::join);
        shared.peers.iter().for_each(|peer| peer.line.hang_up());
        shared.context.windows.remove(shared.number);
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        match self.maker.is_this_process() {
            true => {
                self.stop();
                *lock(&self.listing.0) = Weak::new();
            }
            // In a forked child, the threads that would be joined do not exist.
            false => std::mem::forget((self.shared.clone(), self.server.take())),
        }
    }
}
