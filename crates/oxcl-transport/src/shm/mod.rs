//! A link over shared memory: the [`ring`] protocol on a mapping, with a socket beside it.
//!
//! The socket carries no data. A byte on it wakes a sleeping peer, and its end tells of the peer's death.

#![allow(unsafe_code)]

mod fill;
mod ring;

use std::io::IoSlice;
use std::sync::atomic::AtomicU64;

use oxcl_core::{Error, Protocol, Transport, prefetch, prefetch_to_write};

use self::fill::Filler;
use self::ring::{Arrival, BUFFERS, FIRST_LINE_BYTES, Place, Side, lines_for};
use crate::{Header, Interest, Link, LinkError, Mapping, Message, Socket};

/// The longest message that [`Protocol::LowLatency`] sends with a flag in every cache line.
pub const LOW_LATENCY_PAYLOAD: usize = 2048;

type Half = ring::Half<AtomicU64, 256>;

/// Half a page in, because callers' buffers mostly start near a page's start, and loads wait for stores that have
/// the same offset in another page.
const BUFFERS_AT: usize = size_of::<[Half; 2]>().next_multiple_of(4096) + 2048;

/// The memory of one link.
#[derive(Debug)]
pub(crate) struct Region {
    mapping: Mapping,
    buffer_bytes: usize,
    /// 0 on the rank that made it, 1 on the other.
    side: usize,
}

impl Region {
    fn bytes(buffer_bytes: usize) -> usize {
        BUFFERS_AT + BUFFERS * buffer_bytes
    }

    pub fn create(buffer_bytes: usize) -> oxcl_core::Result<(Self, oxcl_core::fd::OwnedFd)> {
        let (mapping, file) = Mapping::create(Self::bytes(buffer_bytes))?;
        Ok((Self { mapping, buffer_bytes, side: 0 }, file))
    }

    pub fn open(file: oxcl_core::fd::OwnedFd, buffer_bytes: usize) -> oxcl_core::Result<Self> {
        Ok(Self { mapping: Mapping::open(file, Self::bytes(buffer_bytes))?, buffer_bytes, side: 1 })
    }

    /// The half that this side writes, and the peer's.
    #[inline]
    fn halves(&self) -> (&Half, &Half) {
        // SAFETY: the mapping is page-aligned, starts with two halves and lives as long as `self`. A half is
        // nothing but atomics, for which any bytes and any concurrent writes are valid.
        let halves = unsafe { &*self.mapping.as_ptr().cast::<[Half; 2]>() };
        (&halves[self.side & 1], &halves[!self.side & 1])
    }

    #[inline]
    fn buffer(&self, index: usize) -> *mut u8 {
        self.mapping.as_ptr().wrapping_add(BUFFERS_AT + index * self.buffer_bytes)
    }
}

/// A link over shared memory. Callers that know this can inline its methods, and answer a message in place.
pub struct ShmLink {
    region: Region,
    socket: Socket,
    side: Side,
    filler: Filler,
    /// Where the message that `peek` returned lies.
    head: Option<Place>,
    waits_for_data: bool,
    /// The lines, and whether a buffer too, that the last send lacked.
    waits_for_room: Option<(u32, bool)>,
    peer_is_gone: bool,
    inline: [[u8; 8]; LOW_LATENCY_PAYLOAD / 8],
}

impl ShmLink {
    pub(crate) fn new(region: Region, socket: Socket) -> Self {
        Self {
            side: Side::new(region.side),
            filler: Filler::default(),
            region,
            socket,
            head: None,
            waits_for_data: false,
            waits_for_room: None,
            peer_is_gone: false,
            inline: [[0; 8]; _],
        }
    }

    /// The buffer of the message that [`Link::peek`] returned, if it has one. It may be written until it is released.
    #[inline]
    pub fn slot(&self) -> Option<*mut u8> {
        Some(self.region.buffer(self.head?.buffer()?))
    }

    /// Whether there is room for [`ShmLink::answer`].
    #[inline]
    pub fn can_answer(&mut self) -> bool {
        self.side.has_room(self.region.halves().1, 1, true)
    }

    /// Releases the message in the [slot](ShmLink::slot), and sends as many bytes as it had from there.
    #[inline]
    pub fn answer(&mut self, header: Header) {
        if let Some(message) = self.head.take() {
            let (own, peer) = self.region.halves();
            self.side.answer(own, peer, message, header);
            self.waits_for_room = None;
        }
    }

    /// Whether the next message has begun to arrive. This costs less than a peek.
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.side.has_news(self.region.halves().1)
    }

    #[inline(always)]
    fn find_room(&mut self, lines: u32, buffer: bool) -> Result<bool, LinkError> {
        let peer = self.region.halves().1;
        if !self.side.has_room(peer, lines, buffer) {
            self.waits_for_room = Some((lines, buffer));
            return self.nothing(false);
        }
        self.waits_for_room = None;
        // In an exchange, the peer's message then travels at the same time as ours.
        prefetch(self.side.next_to_read(peer).as_ptr().cast());
        Ok(true)
    }

    #[inline(never)]
    fn try_send_long(
        &mut self,
        header: Header,
        payload: &[u8],
        protocol: Protocol,
    ) -> Result<bool, LinkError> {
        let len = payload.len();
        let inline = protocol == Protocol::LowLatency && len <= LOW_LATENCY_PAYLOAD;
        if !self.find_room(if inline { lines_for(len) } else { 1 }, !inline)? {
            return Ok(false);
        }
        let own = self.region.halves().0;
        if inline {
            self.side.send_inline(own, header, payload);
        } else if len <= self.region.buffer_bytes {
            self.side.send_buffer(own, header, len, |index| {
                // SAFETY: the ring gives only indices below `BUFFERS`, `len` fits a buffer, and this side owns
                // the buffer until it is published. `payload` is private memory, so they do not overlap.
                unsafe { self.filler.fill(index, self.region.buffer(index), payload) }
            });
        } else {
            return Err(Error::invalid(format!("a message of {len} bytes does not fit the link")).into());
        }
        Ok(true)
    }

    #[inline]
    fn nothing<T>(&self, yet: T) -> Result<T, LinkError> {
        if self.peer_is_gone { Err(LinkError::Closed) } else { Ok(yet) }
    }
}

impl Link for ShmLink {
    fn transport(&self) -> Transport {
        Transport::Shm
    }

    #[inline(always)]
    fn try_send(&mut self, header: Header, payload: &[u8], protocol: Protocol) -> Result<bool, LinkError> {
        if payload.len() > FIRST_LINE_BYTES {
            return self.try_send_long(header, payload, protocol);
        }
        let has_room = self.find_room(1, false)?;
        if has_room {
            self.side.send_inline(self.region.halves().0, header, payload);
        }
        Ok(has_room)
    }

    #[inline(always)]
    fn peek(&mut self) -> Result<Option<Message<'_>>, LinkError> {
        let arrival = self.side.peek(self.region.halves().1, &mut self.inline)?;
        self.waits_for_data = arrival.is_none();
        let Some(Arrival { header, len, place }) = arrival else { return self.nothing(None) };
        self.head = Some(place);
        match place.buffer() {
            None => Ok(Some(Message::new(header, &self.inline.as_flattened()[..len]))),
            Some(_) if len > self.region.buffer_bytes => {
                Err(LinkError::Malformed("more than a buffer holds"))
            }
            // SAFETY: the ring checked the index and `len` fits a buffer. The mapping is sealed and lives as
            // long as `self`, which the message borrows.
            Some(index) => Ok(Some(unsafe { Message::from_raw(header, self.region.buffer(index), len) })),
        }
    }

    #[inline(always)]
    fn release(&mut self) {
        if let Some(message) = self.head.take() {
            let (own, peer) = self.region.halves();
            self.side.release(own, peer, message);
            message.buffer().inspect(|&index| self.filler.note_read(index));
            // The peer is not polling this line yet, so our next send finds it in our cache.
            prefetch_to_write(self.side.next_to_write(own).as_ptr().cast());
        }
    }

    #[inline(always)]
    fn flush(&mut self) -> Result<bool, LinkError> {
        if self.side.must_wake(self.region.halves().1) {
            // A full socket already holds a wake-up, and a closed one is noticed when we wait.
            _ = self.socket.send(&[IoSlice::new(&[0])], None);
        }
        Ok(true)
    }

    fn arm(&mut self) -> Option<Interest> {
        let wants = Interest { read: self.waits_for_data, write: self.waits_for_room.is_some() };
        if wants == Interest::default() {
            return Some(wants);
        }
        let (own, peer) = self.region.halves();
        Side::announce_sleep(own, wants);
        let ready = self.peer_is_gone
            || wants.read && !matches!(self.side.peek(peer, &mut self.inline), Ok(None))
            || self.waits_for_room.is_some_and(|(lines, buffer)| self.side.has_room(peer, lines, buffer));
        (!ready).then_some(Interest { read: true, write: false })
    }

    fn disarm(&mut self, signalled: bool) {
        if self.waits_for_data || self.waits_for_room.is_some() {
            Side::announce_sleep(self.region.halves().0, Interest::default());
        }
        if signalled && self.socket.recv(&mut [0; 64]).is_err() {
            self.peer_is_gone = true;
        }
    }

    fn as_shared(&mut self) -> Option<&mut ShmLink> {
        Some(self)
    }

    fn socket(&self) -> &Socket {
        &self.socket
    }
}
