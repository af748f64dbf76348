//! How far the device has come in calls that another library runs.
//!
//! Such a call ends in a CUDA event, which costs far less than having the stream write a word. But only the
//! driver can tell whether an event is reached, so some thread has to ask, and note the answer on the board.

use std::collections::VecDeque;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use oxcl_core::{Result, lock};
use oxcl_cuda::{Event, Stream};

use super::timeline::{Board, Shared};

#[derive(Default)]
struct Pool {
    /// Each with the number of the call that it ends.
    pending: VecDeque<(u64, Event)>,
    spare: Vec<Event>,
}

#[derive(Default)]
pub(super) struct Events(Mutex<Pool>);

impl Events {
    /// Ends call `number` here in `stream`.
    #[inline]
    pub fn record(&self, number: u64, stream: Stream) -> Result<()> {
        // Not under the lock, because a full stream holds this thread up.
        let spare = lock(&self.0).spare.pop();
        let event = match spare {
            Some(event) => event.move_to(stream).map(|()| event),
            None => Event::after(stream),
        }?;
        lock(&self.0).pending.push_back((number, event));
        Ok(())
    }

    /// Makes `stream` wait for the newest call.
    pub fn precede(&self, stream: Stream) -> Result<()> {
        lock(&self.0).pending.back().map_or(Ok(()), |(_, event)| event.precede(stream))
    }

    /// Brings `board` up to date.
    pub fn look(&self, board: &Board) -> Result<()> {
        let Pool { pending, spare } = &mut *lock(&self.0);
        // Calls end in order, and most often all have.
        let (mut reached, mut open) = (0, pending.len());
        let mut next = open.saturating_sub(1);
        while reached < open {
            if pending[next].1.is_reached()? {
                reached = next + 1;
            } else {
                open = next;
            }
            next = reached.midpoint(open);
        }
        if let Some(last) = reached.checked_sub(1) {
            board.note_done(pending[last].0);
        }
        spare.extend(pending.drain(..reached).map(|(_, event)| event));
        Ok(())
    }
}

/// A thread that looks on behalf of the monitor, which must not call the driver.
pub(super) struct Lookout {
    requests: SyncSender<()>,
    thread: JoinHandle<()>,
}

impl Lookout {
    pub fn start(shared: Arc<Shared>) -> Result<Self> {
        let (requests, requested) = mpsc::sync_channel(1);
        let thread =
            oxcl_core::spawn("oxcl-gpu-events", move || requested.iter().for_each(|()| shared.look()))?;
        Ok(Self { requests, thread })
    }

    /// Has it look soon. This never blocks.
    pub fn ask(&self) {
        _ = self.requests.try_send(());
    }

    pub fn stop(self) {
        drop(self.requests);
        oxcl_core::join(self.thread);
    }
}
