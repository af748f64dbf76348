//! A link's messages, each one send from a registered slot to a slot whose receive was posted ahead.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;

use super::comm::{Comm, Part, Request};
use super::registry::{Key, Region};
use crate::{Header, LinkError, Mapping};

/// In front of each payload: its header and its length.
pub(super) const PREFIX: usize = size_of::<[u64; 4]>();
const SLOTS: usize = 4;
/// A message up to this long moves out of its slot as it arrives, so that its sender can run far ahead.
const SHORT: usize = 8 << 10;
const MOST_MOVED_OUT: usize = 1 << 20;

/// A connection and its registered memory.
pub(super) struct Slots {
    pub comm: Comm,
    memory: ManuallyDrop<Mapping>,
    stride: usize,
    key: Key,
}

impl Slots {
    pub fn new(mut comm: Comm, count: usize, bytes: usize) -> Result<Self, LinkError> {
        let stride = bytes.next_multiple_of(128);
        let memory = Mapping::private(count * stride)?;
        // SAFETY: the memory outlives the connection.
        let key = unsafe { comm.hold(&Region::lasting(memory.as_ptr() as u64, count * stride, None)) }?.key;
        Ok(Self { comm, memory: ManuallyDrop::new(memory), stride, key })
    }

    pub fn start(&self, slot: usize) -> *mut u8 {
        self.memory.as_ptr().wrapping_add(slot * self.stride)
    }

    pub fn part(&self, slot: usize, len: usize) -> Part {
        Part { address: self.start(slot) as u64, len, tag: 0, key: self.key }
    }
}

/// A plugin that has not closed the connection may still write the slots, so then they stay mapped.
impl Drop for Slots {
    fn drop(&mut self) {
        if self.comm.close() {
            // SAFETY: nothing uses it after this.
            unsafe { ManuallyDrop::drop(&mut self.memory) };
        }
    }
}

pub(super) struct Outbox {
    slots: Slots,
    payload: usize,
    free: Vec<usize>,
    /// Slots and their lengths that the plugin has not taken yet.
    filled: VecDeque<(usize, usize)>,
    posted: VecDeque<(usize, Request)>,
}

impl Outbox {
    pub fn new(comm: Comm, payload: usize) -> Result<Self, LinkError> {
        let (slots, free) = (Slots::new(comm, SLOTS, PREFIX + payload)?, (0..SLOTS).collect());
        Ok(Self { slots, payload, free, filled: VecDeque::new(), posted: VecDeque::new() })
    }

    pub fn is_empty(&self) -> bool {
        self.free.len() == SLOTS
    }

    /// Takes a copy of a message, if there is room.
    pub fn put(&mut self, [a, b, c]: Header, payload: &[u8]) -> bool {
        assert!(payload.len() <= self.payload, "a message is longer than its link allows");
        let Some(slot) = self.free.pop() else { return false };
        let start = self.slots.start(slot);
        // SAFETY: the slot is aligned, has room for both, and is in no request.
        unsafe {
            start.cast::<[u64; 4]>().write([a, b, c, payload.len() as u64].map(u64::to_le));
            start.add(PREFIX).copy_from_nonoverlapping(payload.as_ptr(), payload.len());
        }
        self.filled.push_back((slot, PREFIX + payload.len()));
        true
    }

    pub fn advance(&mut self, moved: &mut bool) -> Result<(), LinkError> {
        while let Some(&(slot, len)) = self.filled.front() {
            // SAFETY: the slot is not free until the request has ended.
            let Some(request) = (unsafe { self.slots.comm.send(self.slots.part(slot, len)) })? else { break };
            self.filled.pop_front();
            self.posted.push_back((slot, request));
            *moved = true;
        }
        while let Some(&(slot, request)) = self.posted.front() {
            // SAFETY: a request leaves the queue as it ends.
            let Some(_) = (unsafe { self.slots.comm.test(request) })? else { break };
            self.posted.pop_front();
            self.free.push(slot);
            *moved = true;
        }
        Ok(())
    }
}

enum Place {
    Slot(usize),
    /// Words, so that the payload is aligned for any element.
    Heap(Vec<u64>),
}

struct Arrival {
    header: Header,
    len: usize,
    place: Place,
}

pub(super) struct Inbox {
    slots: Slots,
    payload: usize,
    free: Vec<usize>,
    posted: VecDeque<(usize, Request)>,
    arrived: VecDeque<Arrival>,
    /// The memory that arrivals take outside the slots.
    moved_out: usize,
}

impl Inbox {
    pub fn new(comm: Comm, payload: usize) -> Result<Self, LinkError> {
        let (slots, free) = (Slots::new(comm, SLOTS, PREFIX + payload)?, (0..SLOTS).collect());
        Ok(Self { slots, payload, free, posted: VecDeque::new(), arrived: VecDeque::new(), moved_out: 0 })
    }

    /// The oldest message. Its bytes stay in place until [`Inbox::release`].
    pub fn front(&self) -> Option<(Header, *const u8, usize)> {
        let Arrival { header, len, place } = self.arrived.front()?;
        let data = match place {
            Place::Slot(slot) => self.slots.start(*slot).wrapping_add(PREFIX).cast_const(),
            Place::Heap(words) => words.as_ptr().cast(),
        };
        Some((*header, data, *len))
    }

    /// True if that has freed a slot.
    pub fn release(&mut self) -> bool {
        match self.arrived.pop_front() {
            Some(Arrival { place: Place::Slot(slot), .. }) => self.free.push(slot),
            Some(Arrival { len, .. }) => self.moved_out -= size_of::<Arrival>() + len,
            None => {}
        }
        !self.free.is_empty()
    }

    pub fn post(&mut self, moved: &mut bool) -> Result<(), LinkError> {
        while let Some(&slot) = self.free.last() {
            let part = self.slots.part(slot, PREFIX + self.payload);
            // SAFETY: nothing reads the slot until the request has ended.
            let Some(request) = (unsafe { self.slots.comm.receive(&[part], false) })? else { break };
            self.free.pop();
            self.posted.push_back((slot, request));
            *moved = true;
        }
        Ok(())
    }

    pub fn advance(&mut self, moved: &mut bool) -> Result<(), LinkError> {
        while let Some(&(slot, request)) = self.posted.front() {
            // SAFETY: a request leaves the queue as it ends.
            let Some([bytes, ..]) = (unsafe { self.slots.comm.test(request) })? else { break };
            self.posted.pop_front();
            *moved = true;
            // SAFETY: it has just ended. Host memory is written in place, so the plugin holds nothing of ours.
            unsafe { self.slots.comm.consume(request, 1) }?;
            self.take_in(slot, bytes)?;
        }
        self.post(moved)
    }

    fn take_in(&mut self, slot: usize, bytes: Option<usize>) -> Result<(), LinkError> {
        let start = self.slots.start(slot);
        // SAFETY: the slot is aligned, and in no request.
        let [header @ .., len] = unsafe { start.cast::<[u64; 4]>().read() }.map(u64::from_le);
        let len = len as usize;
        if len > self.payload || bytes.is_some_and(|bytes| bytes != PREFIX + len) {
            return Err(LinkError::Malformed("bytes that are not a frame"));
        }
        let mut place = Place::Slot(slot);
        if len <= SHORT && self.moved_out < MOST_MOVED_OUT {
            let mut words = vec![0u64; len.div_ceil(8)];
            // SAFETY: the payload lies in the slot, and the words have room for it.
            unsafe { start.add(PREFIX).copy_to_nonoverlapping(words.as_mut_ptr().cast(), len) };
            self.moved_out += size_of::<Arrival>() + len;
            self.free.push(slot);
            place = Place::Heap(words);
        }
        self.arrived.push_back(Arrival { header, len, place });
        Ok(())
    }
}
