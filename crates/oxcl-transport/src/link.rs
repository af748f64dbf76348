//! The interface that every kind of link has.

use std::marker::PhantomData;

use oxcl_core::{Cause, Error, Protocol, Transport};

use crate::pace::Samples;
use crate::{Direct, Doorbell, ShmLink, Socket};

/// No link carries a longer message.
pub const MAX_PAYLOAD: usize = 512 << 10;

/// Three words that travel in front of every message. Links do not read them.
pub type Header = [u64; 3];

/// Why a link cannot be used. It stays that way.
#[derive(Debug, Clone)]
pub enum LinkError {
    /// The peer closed its end or died, and all that it sent has been read.
    Closed,
    /// The peer's process answered that it has dropped this group.
    Retired,
    /// No route to the peer works.
    Unreachable(String),
    /// The peer broke the link's protocol.
    Malformed(&'static str),
    /// This process lacks something.
    Local(Box<Error>),
}

impl LinkError {
    /// Whom `rank` should suspect, when its link to `peer` fails in this way.
    #[cold]
    pub fn blame(self, rank: usize, peer: usize) -> Cause {
        match self {
            Self::Closed => Cause::Dead { ranks: vec![peer] },
            Self::Retired => Cause::Closed { rank: peer },
            Self::Unreachable(why) => Cause::broken(peer, format!("rank {rank} cannot reach it: {why}")),
            Self::Malformed(what) => Cause::broken(peer, format!("it sent rank {rank} {what}")),
            Self::Local(error) => Cause::broken(rank, error),
        }
    }
}

impl From<Error> for LinkError {
    fn from(error: Error) -> Self {
        Self::Local(Box::new(error))
    }
}

/// A received message. Its bytes stay in place until [`Link::release`].
///
/// They may lie in shared memory, so they are never lent out as a slice.
#[derive(Debug, Clone, Copy)]
pub struct Message<'a> {
    /// What the sender put in front.
    pub header: Header,
    data: *const u8,
    len: usize,
    link: PhantomData<&'a [u8]>,
}

#[allow(unsafe_code)]
impl<'a> Message<'a> {
    /// A message in private memory.
    #[inline]
    pub fn new(header: Header, payload: &'a [u8]) -> Self {
        Self { header, data: payload.as_ptr(), len: payload.len(), link: PhantomData }
    }

    /// # Safety
    /// `len` bytes at `data` are readable for `'a`.
    #[inline]
    pub(crate) unsafe fn from_raw(header: Header, data: *const u8, len: usize) -> Self {
        Self { header, data, len, link: PhantomData }
    }

    /// The payload's first byte.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.data
    }

    /// The payload's length.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.len
    }

    /// A private copy of the payload.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut copy = vec![0; self.len];
        // SAFETY: the payload is readable for `'a`, and `copy` is a fresh buffer of its length.
        unsafe { self.data.copy_to_nonoverlapping(copy.as_mut_ptr(), self.len) };
        copy
    }
}

/// What must happen on a link's socket before the link is worth trying again.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Interest {
    /// It has something to read.
    pub read: bool,
    /// It has room to write.
    pub write: bool,
}

/// An ordered, two-way stream of messages to one peer. No method blocks.
///
/// A link whose peer has released everything takes at least one more message.
pub trait Link: Send {
    /// What it runs over.
    fn transport(&self) -> Transport;

    /// Takes a copy of a message, or returns false if there is no room yet.
    ///
    /// The payload is at most [`Peers::max_payload`](crate::Peers::max_payload) bytes.
    fn try_send(&mut self, header: Header, payload: &[u8], protocol: Protocol) -> Result<bool, LinkError>;

    /// The oldest message that has not been released, if it has arrived.
    fn peek(&mut self) -> Result<Option<Message<'_>>, LinkError>;

    /// Frees the message that [`Link::peek`] returned.
    fn release(&mut self);

    /// Makes sure that the peer notices earlier sends and releases. True once nothing is left to push.
    fn flush(&mut self) -> Result<bool, LinkError>;

    /// Asks for the socket to signal when whatever last failed could succeed. `None` if it already can.
    fn arm(&mut self) -> Option<Interest>;

    /// Ends a sleep that [`Link::arm`] prepared.
    fn disarm(&mut self, signalled: bool);

    /// The socket to sleep on.
    fn socket(&self) -> &Socket;

    /// What signals in the socket's place, if something does.
    fn doorbell(&self) -> Option<&Doorbell> {
        None
    }

    /// Itself, if it runs over shared memory.
    fn as_shared(&mut self) -> Option<&mut ShmLink> {
        None
    }

    /// Its way to move bytes from buffer to buffer, if it has one.
    fn direct(&self) -> Option<Direct> {
        None
    }

    /// Where it notes how fast messages come in, if it does.
    fn pace(&self) -> Option<Samples> {
        None
    }
}
