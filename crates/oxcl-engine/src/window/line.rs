//! The origin's end of the link to a part that is not mapped here. The calling thread drives it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use oxcl_core::{Cause, Protocol, Result, lock};
use oxcl_transport::{Doorbell, Lane, Link, LinkError, Peers, Port};

use super::frame::Frame;
use super::{Access, Shared, Signal};
use crate::wait::{INTERRUPT_INTERVAL, Patience, Waiter};

pub(super) type Opened = Result<Box<dyn Link>, LinkError>;

/// Where a window's links come from. A pair of ranks has one lane for each of them as the origin.
pub(super) struct Lines {
    pub ports: [Port; 2],
    /// Wakes the server, which takes in every new link.
    pub doorbell: Arc<Doorbell>,
    /// Never rings. Several origins may sleep at once, so they look up now and then instead.
    quiet: Doorbell,
    pub max_payload: usize,
}

impl Lines {
    pub fn new(group: &Peers) -> Result<Self> {
        let doorbell = Arc::new(Doorbell::new()?);
        let ports = [0, 1].map(|lane| group.port(Lane::Window(lane), doorbell.clone()));
        Ok(Self { ports, doorbell, quiet: Doorbell::new()?, max_payload: group.max_payload() })
    }

    pub fn lane(origin: usize, target: usize) -> usize {
        usize::from(origin > target)
    }
}

/// Where a line's link is. A call takes it away, so that no lock is held while that call waits.
#[derive(Default)]
enum Cradle {
    #[default]
    Unopened,
    Free(Opened),
    Taken,
    HungUp,
}

#[derive(Default)]
struct State {
    cradle: Cradle,
    sleepers: usize,
}

/// The way to one target.
#[derive(Default)]
pub(super) struct Line {
    state: Mutex<State>,
    freed: Condvar,
    /// Whether anything has been sent since the target last answered, and how much data.
    dirty: AtomicBool,
    unflushed: AtomicU64,
}

impl Line {
    /// Gives the line its link: a new one, or the one that a call is done with.
    pub fn give(&self, link: Opened) {
        let mut state = lock(&self.state);
        if matches!(state.cradle, Cradle::HungUp) {
            return link.into_iter().for_each(say_goodbye);
        }
        state.cradle = Cradle::Free(link);
        if state.sleepers > 0 {
            self.freed.notify_one();
        }
    }

    /// Takes the link if it is free within `nap`, or else says where it is.
    fn take(&self, nap: Duration) -> Cradle {
        let mut state = lock(&self.state);
        if !nap.is_zero() && matches!(state.cradle, Cradle::Unopened | Cradle::Taken) {
            state.sleepers += 1;
            state = self.freed.wait_timeout(state, nap).unwrap_or_else(PoisonError::into_inner).0;
            state.sleepers -= 1;
        }
        match state.cradle {
            Cradle::Unopened => Cradle::Unopened,
            Cradle::HungUp => Cradle::HungUp,
            _ => std::mem::replace(&mut state.cradle, Cradle::Taken),
        }
    }

    pub fn unflushed(&self) -> u64 {
        self.unflushed.load(Relaxed)
    }

    pub fn is_dirty(&self) -> bool {
        self.dirty.load(Acquire)
    }

    /// Tells the target that nothing more will come, now or as soon as the link is free.
    pub fn hang_up(&self) {
        let cradle = std::mem::replace(&mut lock(&self.state).cradle, Cradle::HungUp);
        if let Cradle::Free(Ok(link)) = cradle {
            say_goodbye(link);
        }
    }
}

/// Tells the other end that this is no death, if the link has room.
pub(super) fn say_goodbye(mut link: Box<dyn Link>) {
    _ = link.try_send(Frame::Goodbye.encode(), &[], Protocol::Simple).and_then(|_| link.flush());
}

/// One call's use of a line.
pub(super) struct Visit<'a> {
    shared: &'a Shared,
    peer: usize,
    link: Option<Opened>,
    waiter: Waiter<'a>,
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.link.take().into_iter().for_each(|link| self.shared.peers[self.peer].line.give(link));
    }
}

impl Shared {
    /// Takes the line to `peer`, and opens it if this is its first use.
    pub(super) fn visit<'a>(&'a self, peer: usize, patience: &'a Patience) -> Result<Visit<'a>, Cause> {
        let (mut waiter, mut nap) = (Waiter::new(&self.context, patience, self.crowded), Duration::ZERO);
        loop {
            match self.peers[peer].line.take(nap) {
                Cradle::Free(link) => {
                    let visit = Visit { shared: self, peer, link: Some(link), waiter };
                    // The call before this one may have left the link in the middle of something.
                    return self.context.health.check().map(|()| visit);
                }
                Cradle::Unopened => self.lines.ports[Lines::lane(self.rank, peer)].request(peer),
                // The call that has it keeps the deadline.
                Cradle::Taken => waiter.reset(),
                Cradle::HungUp => return Err(self.abandoned()),
            }
            waiter.stop_spinning();
            nap = waiter.pause(|| vec![peer])?.unwrap_or_default().min(INTERRUPT_INTERVAL);
        }
    }

    /// Whom to suspect when a link with `peer` fails. A rank that has left the window answers `Retired`.
    #[cold]
    pub(super) fn blame(&self, peer: usize, error: LinkError) -> Cause {
        let (number, rank) = (self.number, self.rank);
        match error {
            LinkError::Retired => {
                Cause::broken(peer, format!("it has left window #{number}, which rank {rank} still needs"))
            }
            error => error.blame(rank, peer),
        }
    }
}

impl Visit<'_> {
    /// Tries `attempt` until it says yes.
    fn until(
        &mut self,
        mut attempt: impl FnMut(&mut dyn Link) -> Result<bool, LinkError>,
    ) -> Result<(), Cause> {
        let (shared, peer) = (self.shared, self.peer);
        let link = self.link.as_mut().expect("a visit starts with a link");
        let link = link.as_mut().map_err(|error| shared.blame(peer, error.clone()))?;
        self.waiter.reset();
        loop {
            match attempt(&mut **link).and_then(|done| Ok(done || link.flush().map(|_| false)?)) {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(error) => {
                    let left =
                        matches!(link.peek(), Ok(Some(last)) if last.header == Frame::Goodbye.encode());
                    return Err(shared.blame(peer, if left { LinkError::Retired } else { error }));
                }
            }
            if let Some(nap) = self.waiter.pause(|| vec![peer])? {
                oxcl_transport::sleep(
                    [&mut *link].into_iter(),
                    &shared.lines.quiet,
                    nap.min(INTERRUPT_INTERVAL),
                );
            }
        }
    }

    fn send(&mut self, frame: Frame, payload: &[u8]) -> Result<(), Cause> {
        self.shared.context.health.check()?;
        self.until(|link| link.try_send(frame.encode(), payload, Protocol::LowLatency))
    }

    fn push(&mut self) -> Result<(), Cause> {
        self.until(|link| link.flush())
    }

    /// Waits for a message of this kind, and gives its payload to `take`, which says whether that fits.
    fn receive(&mut self, frame: Frame, mut take: impl FnMut(*const u8, usize) -> bool) -> Result<(), Cause> {
        self.shared.context.health.check()?;
        self.until(|link| {
            let Some(message) = link.peek()? else { return Ok(false) };
            if message.header != frame.encode() || !take(message.as_ptr(), message.bytes()) {
                return Err(LinkError::Malformed("an answer that fits no call on the window"));
            }
            link.release();
            link.flush().map(|_| true)
        })?;
        // The target serves in order, so all that was sent before the question has arrived.
        let line = &self.shared.peers[self.peer].line;
        line.dirty.store(false, Release);
        line.unflushed.store(0, Relaxed);
        Ok(())
    }

    /// Returns once the link has taken everything.
    pub fn put(&mut self, offset: usize, data: &[u8], signal: Option<Signal>) -> Result<(), Cause> {
        let (line, piece) = (&self.shared.peers[self.peer].line, self.shared.lines.max_payload);
        line.dirty.store(true, Relaxed);
        for (index, payload) in data.chunks(piece).enumerate() {
            if index > 0 {
                // The target starts on one piece while the next is copied.
                self.until(|link| link.flush().map(|_| true))?;
            }
            self.send(Frame::Put { offset: offset + index * piece }, payload)?;
        }
        signal.into_iter().try_for_each(|signal| self.send(Frame::Signal(signal), &[]))?;
        self.push().map(|()| _ = line.unflushed.fetch_add(data.len() as u64, Relaxed))
    }

    /// # Safety
    /// The buffer of `access` is writable.
    pub unsafe fn get(&mut self, &Access { offset, data, bytes, .. }: &Access) -> Result<(), Cause> {
        self.send(Frame::Get { offset, bytes }, &[])?;
        self.push()?;
        let mut done = 0;
        while done < bytes {
            self.receive(Frame::Data, |from, len| {
                let fits = (1..=bytes - done).contains(&len);
                if fits {
                    // SAFETY: the payload is readable, and fits in the rest of the buffer.
                    unsafe { oxcl_core::copy_bytes(from, data.add(done), len) };
                    done += len;
                }
                fits
            })?;
        }
        Ok(())
    }

    /// Asks the target to say when it has served all that was sent.
    pub fn ask(&mut self) -> Result<(), Cause> {
        self.send(Frame::Flush, &[])?;
        self.push()
    }

    /// Waits for the answer to [`Visit::ask`].
    pub fn hear(&mut self) -> Result<(), Cause> {
        self.receive(Frame::Flush, |_, len| len == 0)
    }
}
