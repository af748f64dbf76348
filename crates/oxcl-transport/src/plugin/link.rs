//! The [`Link`] itself: what its user does, on the user's thread.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Mutex, MutexGuard};

use oxcl_core::{Protocol, Result, Transport, lock};

use super::Terms;
use super::lease::{Direct, Way};
use super::messages::{Inbox, Outbox};
use super::pump::Pump;
use super::state::{Side, State};
use crate::{Doorbell, Header, Interest, Link, LinkError, Message, Socket};

pub(super) struct Shared {
    // First, so that the peer sees the socket close before it sees the plugin's connections fail.
    pub socket: Socket,
    pub state: Mutex<State>,
    /// The pump rings it for a user who sleeps.
    pub doorbell: Doorbell,
    pub dropped: AtomicBool,
    pub takes_device_memory: bool,
}

impl Shared {
    /// The state, for the link's user.
    pub fn attend(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        state.attended = true;
        state
    }
}

pub(super) struct PluginLink {
    shared: Arc<Shared>,
    direct: bool,
    /// Whether `peek` has returned a message that is not released.
    peeked: bool,
    pump: Arc<Pump>,
}

impl PluginLink {
    pub fn new(socket: Socket, terms: Terms, direct: bool, pump: Arc<Pump>) -> Result<Self> {
        let shared = Arc::new(Shared {
            socket,
            state: Mutex::new(State::new(terms, direct)),
            doorbell: Doorbell::new()?,
            dropped: AtomicBool::new(false),
            takes_device_memory: terms.nic.takes_device_memory,
        });
        pump.add(shared.clone());
        Ok(Self { shared, direct, peeked: false, pump })
    }
}

impl Link for PluginLink {
    fn transport(&self) -> Transport {
        Transport::Plugin
    }

    fn try_send(&mut self, header: Header, payload: &[u8], _: Protocol) -> Result<bool, LinkError> {
        let (mut state, socket) = (self.shared.attend(), &self.shared.socket);
        state.verdict(Side::Outbox)?;
        if state.hung_up {
            return Err(LinkError::Closed);
        }
        let put = |state: &mut State| state.outbox.as_mut().is_some_and(|outbox| outbox.put(header, payload));
        let taken = state.is_up() && (put(&mut state) || state.advance(socket) && put(&mut state));
        if taken {
            state.advance_side(Side::Outbox, socket);
        }
        Ok(taken)
    }

    fn peek(&mut self) -> Result<Option<Message<'_>>, LinkError> {
        let mut state = self.shared.attend();
        let front = |state: &State| state.inbox.as_ref().and_then(Inbox::front);
        if front(&state).is_none() {
            state.advance(&self.shared.socket);
        }
        let Some((header, data, len)) = front(&state) else {
            return state.verdict(Side::Inbox).map(|()| None);
        };
        self.peeked = true;
        // SAFETY: the inbox lives as long as the link, and leaves the bytes alone until `release`.
        Ok(Some(unsafe { Message::from_raw(header, data, len) }))
    }

    fn release(&mut self) {
        if std::mem::take(&mut self.peeked) {
            self.shared.attend().release(&self.shared.socket);
        }
    }

    fn flush(&mut self) -> Result<bool, LinkError> {
        let mut state = self.shared.attend();
        let is_empty = |state: &State| state.outbox.as_ref().is_none_or(Outbox::is_empty);
        if is_empty(&state) || state.advance(&self.shared.socket) && is_empty(&state) {
            return Ok(true);
        }
        state.verdict(Side::Outbox).map(|()| false)
    }

    fn arm(&mut self) -> Option<Interest> {
        let mut state = lock(&self.shared.state);
        if std::mem::take(&mut state.news) {
            return None;
        }
        state.asleep = true;
        drop(state);
        self.pump.ring();
        Some(Interest { read: true, write: false })
    }

    fn disarm(&mut self, signalled: bool) {
        lock(&self.shared.state).asleep = false;
        if signalled {
            self.shared.doorbell.clear();
        }
    }

    fn socket(&self) -> &Socket {
        &self.shared.socket
    }

    fn doorbell(&self) -> Option<&Doorbell> {
        Some(&self.shared.doorbell)
    }

    fn direct(&self) -> Option<Direct> {
        self.direct.then(|| Direct(self.shared.clone()))
    }
}

/// The plugin lets go of others' memory now. The pump closes the rest.
impl Drop for PluginLink {
    fn drop(&mut self) {
        let mut state = lock(&self.shared.state);
        [Way::Out, Way::In].into_iter().for_each(|way| state.sever(way));
        self.shared.dropped.store(true, Release);
        self.pump.ring();
    }
}
