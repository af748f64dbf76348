//! Transfers from buffer to buffer, in host or device memory, one at a time in each direction.
//!
//! A transfer is a *label*, which holds its header and length, and then its slices. The receiver posts no
//! slice before it has checked the label. Each word of a label carries the transfer's number, so it shows
//! its own arrival, and the plugin need not report that.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use oxcl_cuda::placement::Extent;
use oxcl_cuda::{Device, OwnedStream, Slice};
use oxcl_nccl_sys::net::{MOST_REQUESTS, unpack};
use smallvec::SmallVec;

use super::comm::{Comm, MOST_GROUPED, Part, Request};
use super::messages::Slots;
use super::registry::Hold;
use crate::{Header, LinkError};

const LABEL_WORDS: usize = 8;
/// Receives of slices that may be open, or held for the GPU. Each may also have a flush open.
pub(super) const RECEIVES: usize = 8;
const _: () = assert!(2 * RECEIVES < MOST_REQUESTS && RECEIVES <= unpack::DEPTH);

pub(super) struct Transfer {
    number: u64,
    header: Header,
    hold: Hold,
    device: Option<&'static Device>,
    address: u64,
    bytes: usize,
    /// How much the plugin has been given, and how much it has finished with.
    posted: usize,
    pub ended: usize,
    labelled: bool,
    /// The header that came, if the label was not the one expected.
    pub other: Option<Header>,
    /// Receives whose pages wait for the GPU.
    pub landed: VecDeque<(Request, Slice)>,
}

impl Transfer {
    /// Whether the plugin has nothing left to move.
    pub fn has_ended(&self) -> bool {
        self.labelled && self.ended == self.bytes
    }

    fn label(&self) -> [u64; LABEL_WORDS] {
        let [a, b, c] = self.header;
        let (words, flag) = ([a, b, c, self.bytes as u64], (self.number % u64::from(u32::MAX) + 1) << 32);
        std::array::from_fn(|at| flag | u64::from((words[at / 2] >> (at % 2 * 32)) as u32))
    }

    /// Up to `most` slices of `slice` bytes, from where the last post ended.
    fn next_parts(&self, slice: usize, most: usize) -> SmallVec<[Part; MOST_GROUPED]> {
        let part = |offset: usize| Part {
            address: self.address + offset as u64,
            len: slice.min(self.bytes - offset),
            tag: (offset / slice % MOST_GROUPED) as _,
            key: self.hold.key,
        };
        (self.posted..self.bytes).step_by(slice).take(most).map(part).collect()
    }
}

/// A request, and the slices that it moves: none, if it is a label's.
struct Open {
    request: Request,
    parts: SmallVec<[Part; MOST_GROUPED]>,
    /// Set once a receive has ended and only its flush is left.
    flush: Option<Request>,
    head: u64,
}

/// One direction.
pub(super) struct Channel {
    pub slots: Slots,
    slice: usize,
    started: u64,
    transfers: VecDeque<Transfer>,
    open: VecDeque<Open>,
    /// The receive of a label, and whether the plugin has ended it.
    label: Option<(Request, bool)>,
    /// Where a plugin that unpacks lands pages, and the head of the last receive that was posted.
    pub queue: Option<Slice>,
}

impl Channel {
    pub fn new(comm: Comm, slice: usize) -> Result<Self, LinkError> {
        let (slots, (transfers, open)) = (Slots::new(comm, 1, 8 * LABEL_WORDS)?, Default::default());
        Ok(Self { slots, slice, started: 0, transfers, open, label: None, queue: None })
    }

    /// Reads the plugin's unpack handle, which may lie on the GPU.
    pub fn find_queue(&mut self, device: &'static Device) -> Result<(), LinkError> {
        let (comm, mut words) = (&self.slots.comm, [0u64; 3]);
        const _: () = assert!(size_of::<unpack::Handle>() == size_of::<[u64; 3]>());
        let lacks = |what| comm.nic.net.plugin.failing(format_args!("it declares device unpack, but {what}"));
        let holds = |address: u64, bytes: usize| {
            Extent::around(address)
                .map(|extent| extent.range.end - address)
                .filter(|&left| left >= bytes as u64)
        };
        let handle = comm.unpack_handle().filter(|&handle| holds(handle, size_of_val(&words)).is_some());
        let handle = handle.ok_or_else(|| lacks("gave no handle that the GPU can read"))?;
        // SAFETY: the handle lies in an allocation, and `words` is as long.
        unsafe {
            OwnedStream::urgent(device)?.copy_now(words.as_mut_ptr() as u64, handle, size_of_val(&words))
        }?;
        let [queue, bounce, head] = words;
        let bounce_bytes = holds(queue, size_of::<unpack::Queue>()).and_then(|_| holds(bounce, 1));
        let bounce_bytes =
            bounce_bytes.ok_or_else(|| lacks("the GPU cannot read its queue or bounce buffer"))?;
        self.queue = Some(Slice { queue, head, bounce, bounce_bytes, ..Slice::default() });
        Ok(())
    }

    /// Queues a transfer, and gives its number.
    ///
    /// # Safety
    /// `range` lies within `hold`, and is the plugin's until the transfer has ended or the channel drops.
    pub unsafe fn start(
        &mut self,
        header: Header,
        hold: Hold,
        device: Option<&'static Device>,
        range: Range<u64>,
    ) -> u64 {
        self.started += 1;
        self.transfers.push_back(Transfer {
            number: self.started,
            header,
            hold,
            device,
            address: range.start,
            bytes: (range.end - range.start) as usize,
            posted: 0,
            ended: 0,
            labelled: false,
            other: None,
            landed: VecDeque::new(),
        });
        self.started
    }

    pub fn is_idle(&self) -> bool {
        self.transfers.is_empty()
    }

    pub fn transfer(&mut self, number: u64) -> Option<&mut Transfer> {
        self.transfers.iter_mut().find(|transfer| transfer.number == number)
    }

    /// Forgets a transfer, if nothing is left of it. False if something is.
    pub fn retire(&mut self, number: u64) -> bool {
        self.transfers
            .retain(|known| known.number != number || !known.has_ended() || !known.landed.is_empty());
        self.transfer(number).is_none()
    }

    /// Hands the plugin back the pages of a transfer's oldest `count` receives.
    pub fn free_pages(&mut self, number: u64, count: usize) -> Result<(), LinkError> {
        for _ in 0..count {
            let Some((request, _)) = self.transfer(number).and_then(|known| known.landed.pop_front()) else {
                break;
            };
            // SAFETY: the receive has ended, and has just left the list.
            unsafe { self.slots.comm.consume(request, 1) }?;
        }
        Ok(())
    }

    fn label_words(slots: &Slots) -> &[AtomicU64; LABEL_WORDS] {
        // SAFETY: the slot is aligned and this long.
        unsafe { &*slots.start(0).cast() }
    }

    pub fn send(&mut self, moved: &mut bool) -> Result<(), LinkError> {
        let Self { slots, slice, transfers, open, label, .. } = self;
        let Some(transfer) = transfers.iter_mut().find(|transfer| !transfer.has_ended()) else {
            return Ok(());
        };
        if !transfer.labelled && label.is_none() {
            Self::label_words(slots)
                .iter()
                .zip(transfer.label())
                .for_each(|(word, new)| word.store(new.to_le(), Relaxed));
            // SAFETY: the slot is next written once this transfer has ended.
            let Some(request) = (unsafe { slots.comm.send(slots.part(0, 8 * LABEL_WORDS)) })? else {
                return Ok(());
            };
            (*label, *moved) = (Some((request, false)), true);
        }
        let most_open = slots.comm.nic.net.functions.most_requests();
        while open.len() + 1 < most_open && transfer.posted < transfer.bytes {
            let parts = transfer.next_parts(*slice, 1);
            // SAFETY: whoever started the transfer vouched for it.
            let Some(request) = (unsafe { slots.comm.send(parts[0]) })? else { break };
            (transfer.posted, *moved) = (transfer.posted + parts[0].len, true);
            open.push_back(Open { request, parts, flush: None, head: 0 });
        }
        // SAFETY: each request is forgotten as it ends.
        unsafe {
            if let Some((request, _)) = *label
                && slots.comm.test(request)?.is_some()
            {
                (*label, transfer.labelled, *moved) = (None, true, true);
            }
            // Only the oldest request is tested, which some plugins count on.
            while let Some(oldest) = open.front().filter(|_| label.is_none())
                && slots.comm.test(oldest.request)?.is_some()
            {
                (transfer.ended, *moved) = (transfer.ended + oldest.parts[0].len, true);
                open.pop_front();
            }
        }
        Ok(())
    }

    pub fn receive(&mut self, moved: &mut bool) -> Result<(), LinkError> {
        let Some(at) = self.transfers.iter().position(|transfer| !transfer.has_ended()) else {
            return Ok(());
        };
        if !self.transfers[at].labelled && self.transfers[at].other.is_none() {
            self.receive_label(at, moved)?;
        }
        if self.transfers[at].labelled {
            self.post_slices(at, moved)?;
            while self.end_oldest(at)? {
                *moved = true;
            }
        }
        Ok(())
    }

    fn receive_label(&mut self, at: usize, moved: &mut bool) -> Result<(), LinkError> {
        let Self { slots, transfers, label, .. } = self;
        if label.is_none() {
            // SAFETY: the slot is only read as atomics.
            *label = unsafe { slots.comm.receive(&[slots.part(0, 8 * LABEL_WORDS)], true) }?
                .map(|new| (new, false));
            *moved |= label.is_some();
        }
        let Some((request, ended)) = label else { return Ok(()) };
        // SAFETY: it is not tested again once it has ended.
        *ended = *ended || unsafe { slots.comm.test(*request) }?.is_some();
        let came = Self::label_words(slots).each_ref().map(|word| u64::from_le(word.load(Acquire)));
        let expected = transfers[at].label();
        if !*ended || came.iter().any(|word| word >> 32 != expected[0] >> 32) {
            return Ok(());
        }
        // SAFETY: it has ended, and is forgotten next.
        unsafe { slots.comm.consume(*request, 1) }?;
        (*label, transfers[at].labelled, *moved) = (None, came == expected, true);
        let header = std::array::from_fn(|at| came[2 * at + 1] << 32 | u64::from(came[2 * at] as u32));
        transfers[at].other = (came != expected).then_some(header);
        Ok(())
    }

    fn post_slices(&mut self, at: usize, moved: &mut bool) -> Result<(), LinkError> {
        let held: usize = self.transfers.iter().map(|transfer| transfer.landed.len()).sum();
        let (transfer, comm) = (&mut self.transfers[at], &mut self.slots.comm);
        let mut queue = self.queue.as_mut().filter(|_| transfer.device.is_some());
        // A row of the unpack queue describes one buffer.
        let most = if queue.is_some() { 1 } else { comm.nic.most_grouped.min(MOST_GROUPED) };
        let most_open = RECEIVES.min(comm.nic.net.functions.most_requests() / 2);
        while self.open.len() + held < most_open && transfer.posted < transfer.bytes {
            let parts = transfer.next_parts(self.slice, most);
            // SAFETY: whoever started the transfer vouched for it.
            let Some(request) = (unsafe { comm.receive(&parts, false) })? else { break };
            transfer.posted += parts.iter().map(|part| part.len).sum::<usize>();
            queue.iter_mut().for_each(|queue| queue.head += 1);
            let head = queue.as_ref().map_or(0, |queue| queue.head);
            self.open.push_back(Open { request, parts, flush: None, head });
            *moved = true;
        }
        Ok(())
    }

    /// Takes the oldest receive of slices one step further, if it can.
    fn end_oldest(&mut self, at: usize) -> Result<bool, LinkError> {
        let (transfer, comm) = (&mut self.transfers[at], &mut self.slots.comm);
        let queue = self.queue.filter(|_| transfer.device.is_some());
        let Some(Open { request, parts, flush, head }) = self.open.front_mut() else { return Ok(false) };
        // SAFETY: a flush takes the place of its receive as that ends, and leaves the queue at its own end.
        let Some(lens) = (unsafe { comm.test(flush.unwrap_or(*request)) })? else { return Ok(false) };
        if flush.is_none() {
            if parts.iter().zip(lens).any(|(part, len)| len.is_some_and(|len| len != part.len)) {
                return Err(LinkError::Malformed("a slice of the wrong length"));
            }
            if let Some(device) = transfer.device.filter(|_| queue.is_none() || comm.nic.always_flushes) {
                // Some plugins flush by a call to the driver.
                let _current = device.enter()?;
                *flush = comm.flush(parts)?;
            }
            if flush.is_some() {
                return Ok(true);
            }
        }
        transfer.ended += parts.iter().map(|part| part.len).sum::<usize>();
        let (into, into_bytes) = (parts[0].address, parts[0].len as u64);
        match queue {
            Some(queue) => {
                transfer.landed.push_back((*request, Slice { head: *head, into, into_bytes, ..queue }))
            }
            // SAFETY: it has ended, and leaves the queue next.
            None => unsafe { comm.consume(*request, parts.len()) }?,
        }
        self.open.pop_front();
        Ok(true)
    }
}
