//! The protocol of a shared-memory link, free of pointers and system calls so that loom can check it.
//!
//! Each direction is a ring of cache lines. Every line starts with a stamp that says which lap wrote it, so a
//! reader polls the data itself. A small message lies in the ring; a large one names one of the pair's buffers.
//!
//! A buffer changes owner with its message, and the receiver sends its next message in the buffer that it has
//! just read. Those lines are already in its cache, so in an exchange each line crosses between cores once
//! per use, where separate buffers per direction would make it cross twice.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

use crate::{Header, Interest, LinkError};

/// The buffers that each side starts with, and the most that it keeps unused.
const KEPT: usize = 5;
/// The buffers of a pair.
pub const BUFFERS: usize = 2 * KEPT;
/// A side holds at most `KEPT + IN_FLIGHT` buffers, which leaves its peer at least one.
const IN_FLIGHT: usize = KEPT - 1;

const INLINE: u64 = 0xff;
/// What fits in one line, behind the stamp and the header.
pub const FIRST_LINE_BYTES: usize = 32;
const LINE_BYTES: usize = 56;
const WANTS_DATA: u64 = 1;
const WANTS_ROOM: u64 = 2;

/// The lines that an inline message of `len` bytes takes.
#[inline]
pub const fn lines_for(len: usize) -> u32 {
    if len <= FIRST_LINE_BYTES { 1 } else { 1 + (len - FIRST_LINE_BYTES).div_ceil(LINE_BYTES) as u32 }
}

/// An atomic word: the real one, or loom's model of it.
pub trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    fn fetch_or(&self, value: u64, order: Ordering) -> u64;
    fn fence(order: Ordering);
}

macro_rules! word {
    ($($atomic:ident)::+) => {
        impl Word for $($atomic)::+::AtomicU64 {
            #[inline]
            fn load(&self, order: Ordering) -> u64 { self.load(order) }
            #[inline]
            fn store(&self, value: u64, order: Ordering) { self.store(value, order) }
            #[inline]
            fn swap(&self, value: u64, order: Ordering) -> u64 { self.swap(value, order) }
            #[inline]
            fn fetch_or(&self, value: u64, order: Ordering) -> u64 { self.fetch_or(value, order) }
            #[inline]
            fn fence(order: Ordering) { $($atomic)::+::fence(order) }
        }
    };
}
word!(std::sync::atomic);
#[cfg(test)]
word!(loom::sync::atomic);

/// Keeps a word away from its neighbours, and from the line that prefetchers pair with it.
#[repr(C, align(128))]
struct Alone<W>(W);

/// What one side writes for the other. All zeros is its initial state; `LINES` is a power of two.
#[repr(C)]
pub struct Half<W, const LINES: usize> {
    lines: [[W; 8]; LINES],
    /// How far this side has read the other's lines.
    consumed: Alone<W>,
    /// One bit per buffer that this side has given back.
    returned: Alone<W>,
    /// What this side waits for, while it sleeps.
    asleep: Alone<W>,
}

impl<W: Word, const LINES: usize> Half<W, LINES> {
    #[inline]
    fn line(&self, position: u32) -> &[W; 8] {
        &self.lines[position as usize % LINES]
    }

    /// The first word of the line at `position`, once this lap has written it.
    #[inline]
    fn stamp(&self, position: u32) -> Option<u64> {
        // Pairs with the Release stores of stamps in `Side::send_inline` and `Side::publish`.
        Some(self.line(position)[0].load(Acquire)).filter(|&stamp| stamp as u32 == position.wrapping_add(1))
    }
}

/// A message at the head of the ring.
#[derive(Debug, Clone, Copy)]
pub struct Arrival {
    pub header: Header,
    pub len: usize,
    pub place: Place,
}

/// Where a message lies: the upper half of its first stamp, which has its buffer and its length.
#[derive(Debug, Clone, Copy)]
pub struct Place(u32);

impl Place {
    /// Its buffer; without one, the payload was copied out of the ring.
    #[inline]
    pub fn buffer(self) -> Option<usize> {
        Some(self.0 as usize >> 24).filter(|&buffer| buffer != INLINE as usize)
    }

    #[inline]
    fn bytes(self) -> usize {
        self.0 as usize & 0xff_ffff
    }
}

/// One side's private state. Its methods take the half that it writes, and the half that its peer writes.
pub struct Side {
    written: u32,
    /// How far the peer was last known to have read.
    acknowledged: u32,
    read: u32,
    /// Owned and unused, with the one most recently read last.
    free: VecDeque<usize>,
    /// The ring positions after our messages that carry buffers and may be unread.
    in_flight: VecDeque<u32>,
    /// What has changed for the peer since [`Side::must_wake`].
    news: u64,
}

#[inline(always)]
fn store_bytes<W: Word>(words: &[W], bytes: &[u8]) {
    let (whole, rest) = bytes.as_chunks();
    for (word, chunk) in words.iter().zip(whole) {
        word.store(u64::from_le_bytes(*chunk), Relaxed);
    }
    if !rest.is_empty() {
        words[whole.len()]
            .store(rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)), Relaxed);
    }
}

#[inline(always)]
fn load_words<W: Word>(words: &[W], into: &mut [[u8; 8]]) {
    for (word, chunk) in words.iter().zip(into) {
        *chunk = word.load(Relaxed).to_le_bytes();
    }
}

impl Side {
    /// Side 0 or 1 of a fresh link.
    pub fn new(side: usize) -> Self {
        let mut free = VecDeque::with_capacity(2 * BUFFERS);
        free.extend((side * KEPT..(side + 1) * KEPT).rev());
        Self { written: 0, acknowledged: 0, read: 0, free, in_flight: VecDeque::with_capacity(KEPT), news: 0 }
    }

    #[inline]
    pub fn next_to_write<'a, W: Word, const N: usize>(&self, own: &'a Half<W, N>) -> &'a [W; 8] {
        own.line(self.written)
    }

    #[inline]
    pub fn next_to_read<'a, W: Word, const N: usize>(&self, peer: &'a Half<W, N>) -> &'a [W; 8] {
        peer.line(self.read)
    }

    #[inline]
    fn acknowledge(&mut self, position: u32) {
        let unread = |end: u32, from: u32| self.written.wrapping_sub(end) < self.written.wrapping_sub(from);
        // An old or impossible position changes nothing.
        if unread(position, self.acknowledged) {
            self.acknowledged = position;
            while self.in_flight.front().is_some_and(|&end| !unread(end, position)) {
                self.in_flight.pop_front();
            }
        }
    }

    /// Whether a message of `lines` lines fits, with a buffer if it needs one.
    #[inline(always)]
    pub fn has_room<W: Word, const N: usize>(&mut self, peer: &Half<W, N>, lines: u32, buffer: bool) -> bool {
        let fits = |side: &Self| {
            side.written.wrapping_sub(side.acknowledged) + lines <= N as u32
                && (!buffer || side.in_flight.len() < IN_FLIGHT && !side.free.is_empty())
        };
        if fits(self) {
            return true;
        }
        // Pairs with the Release store in `release`.
        self.acknowledge(peer.consumed.0.load(Acquire) as u32);
        self.take_back(peer);
        fits(self)
    }

    #[inline]
    fn take_back<W: Word, const N: usize>(&mut self, peer: &Half<W, N>) {
        if self.free.len() < BUFFERS && peer.returned.0.load(Relaxed) != 0 {
            // Pairs with the Release write in `release`.
            let returned = peer.returned.0.swap(0, Acquire);
            (0..BUFFERS)
                .filter(|index| returned >> index & 1 == 1)
                .for_each(|index| self.free.push_front(index));
        }
    }

    #[inline(always)]
    fn publish<W: Word, const N: usize>(&mut self, own: &Half<W, N>, header: Header, len: usize, place: u64) {
        let line = own.line(self.written);
        for (word, value) in line[1..4].iter().zip(header) {
            word.store(value, Relaxed);
        }
        self.written = self.written.wrapping_add(1);
        line[0].store(place << 56 | (len as u64) << 32 | u64::from(self.written), Release);
        self.news |= WANTS_DATA;
    }

    /// Sends `payload` in the ring itself. Call [`Side::has_room`] first.
    #[inline(always)]
    pub fn send_inline<W: Word, const N: usize>(&mut self, own: &Half<W, N>, header: Header, payload: &[u8]) {
        let (first, rest) = payload.split_at(payload.len().min(FIRST_LINE_BYTES));
        store_bytes(&own.line(self.written)[4..], first);
        self.publish(own, header, payload.len(), INLINE);
        for chunk in rest.chunks(LINE_BYTES) {
            let line = own.line(self.written);
            store_bytes(&line[1..], chunk);
            self.written = self.written.wrapping_add(1);
            line[0].store(u64::from(self.written), Release);
        }
    }

    /// Has `fill` write `len` bytes into the buffer of some index, and sends it. Call [`Side::has_room`] first.
    #[inline]
    pub fn send_buffer<W: Word, const N: usize>(
        &mut self,
        own: &Half<W, N>,
        header: Header,
        len: usize,
        fill: impl FnOnce(usize),
    ) {
        let buffer = self.free.pop_back().expect("has_room found a buffer");
        fill(buffer);
        // Saves the peer a cache miss on `consumed`.
        own.line(self.written)[4].store(u64::from(self.read), Relaxed);
        self.publish(own, header, len, buffer as u64);
        self.in_flight.push_back(self.written);
    }

    /// Frees `message`, and sends its buffer straight back. Call [`Side::has_room`] first.
    #[inline]
    pub fn answer<W: Word, const N: usize>(
        &mut self,
        own: &Half<W, N>,
        peer: &Half<W, N>,
        message: Place,
        header: Header,
    ) {
        self.release(own, peer, message);
        self.send_buffer(own, header, message.bytes(), |index| assert_eq!(Some(index), message.buffer()));
    }

    #[inline(always)]
    pub fn has_news<W: Word, const N: usize>(&self, peer: &Half<W, N>) -> bool {
        peer.stamp(self.read).is_some()
    }

    /// The next message, if it is whole. An inline payload is copied to `inline`, which bounds its length.
    #[inline(always)]
    pub fn peek<W: Word, const N: usize>(
        &mut self,
        peer: &Half<W, N>,
        inline: &mut [[u8; 8]],
    ) -> Result<Option<Arrival>, LinkError> {
        let Some(stamp) = peer.stamp(self.read) else { return Ok(None) };
        let line = peer.line(self.read);
        let header = [1, 2, 3].map(|at| line[at].load(Relaxed));
        let place = Place((stamp >> 32) as u32);
        let len = place.bytes();
        if let Some(buffer) = place.buffer() {
            if buffer >= BUFFERS {
                return Err(LinkError::Malformed("a buffer that does not exist"));
            }
            self.acknowledge(line[4].load(Relaxed) as u32);
            return Ok(Some(Arrival { header, len, place }));
        }
        // All four words, which is quicker than counting them.
        if let Some(words) = inline.first_chunk_mut::<4>().filter(|_| len <= FIRST_LINE_BYTES) {
            load_words(&line[4..], words);
            return Ok(Some(Arrival { header, len, place }));
        }
        let Some(words) = inline.get_mut(..len.div_ceil(8)) else {
            return Err(LinkError::Malformed("an inline message longer than the limit"));
        };
        let (first, rest) = words.split_at_mut(words.len().min(FIRST_LINE_BYTES / 8));
        load_words(&line[4..], first);
        let mut position = self.read;
        for chunk in rest.chunks_mut(LINE_BYTES / 8) {
            position = position.wrapping_add(1);
            if peer.stamp(position).is_none() {
                return Ok(None);
            }
            load_words(&peer.line(position)[1..], chunk);
        }
        Ok(Some(Arrival { header, len, place }))
    }

    /// Frees the message that [`Side::peek`] returned.
    #[inline(always)]
    pub fn release<W: Word, const N: usize>(&mut self, own: &Half<W, N>, peer: &Half<W, N>, message: Place) {
        if let Some(buffer) = message.buffer() {
            // What waits to be taken back counts as ours, or we could end up with every buffer.
            self.take_back(peer);
            self.free.push_back(buffer);
            for coldest in self.free.drain(..self.free.len().saturating_sub(KEPT)) {
                own.returned.0.fetch_or(1 << coldest, Release);
            }
        }
        self.read =
            self.read.wrapping_add(if message.buffer().is_some() { 1 } else { lines_for(message.bytes()) });
        own.consumed.0.store(u64::from(self.read), Release);
        self.news |= WANTS_ROOM;
    }

    /// Whether the peer sleeps, waiting for something that this side has since done.
    #[inline]
    pub fn must_wake<W: Word, const N: usize>(&mut self, peer: &Half<W, N>) -> bool {
        let news = std::mem::take(&mut self.news);
        if news == 0 {
            return false;
        }
        // Pairs with the fence in `announce_sleep`: either we see the flag, or the peer sees our news.
        W::fence(SeqCst);
        peer.asleep.0.load(Relaxed) & news != 0 && peer.asleep.0.swap(0, Relaxed) != 0
    }

    /// Says what this side will sleep for. It must then look once more before it sleeps.
    pub fn announce_sleep<W: Word, const N: usize>(own: &Half<W, N>, wants: Interest) {
        let wants = u64::from(wants.read) * WANTS_DATA + u64::from(wants.write) * WANTS_ROOM;
        own.asleep.0.swap(wants, Relaxed);
        W::fence(SeqCst);
    }
}

#[cfg(test)]
mod tests;
