//! Lets the GPU gather a collective's results out of a net plugin's bounce buffers.
//!
//! What a schedule's last round only copies from another host, no CPU has to read. So those blocks leave the
//! schedule. The proxy moves them as direct transfers, each of which fills the next row of its peer's queue,
//! and the stream gathers all of a chunk's rows into the caller's output.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use oxcl_core::{Algorithm, CallKind, Cause, Error, Result, Signature, Transport, lock};
use oxcl_cuda::{Allocation, Device, OwnedStream, Status};
use oxcl_schedule::{Action, Form, Operand, Place, Schedule, Send, Source, Step};
use oxcl_transport::{Direct, Doorbell, Lane, Lease, LinkError, Links, Progress, Region, Way};

use super::{REFUSED, SLOT, Slice, slot};
use crate::device::relay::stray_page;
use crate::device::timeline::Board;
use crate::device::words::Words;
use crate::device::{Queue, Timeline, doze};
use crate::wait::{Patience, Waiter};
use crate::{Context, Work};

/// The blocks of one chunk, to or from one peer, that go this way. Two chunks' rows are held at a time.
const BLOCKS_PER_PEER: usize = 4;
const _: () = assert!(SLOT <= Direct::SLICE && 2 * BLOCKS_PER_PEER <= Direct::MOST_HELD);

/// What has left one chunk's schedule.
#[derive(Default)]
pub(super) struct Diverted {
    pub sends: Vec<Send>,
    /// The peer and the block of each.
    receives: Vec<(usize, u32)>,
}

/// One direct transfer, as the proxy gets it.
pub(super) struct Move {
    link: Direct,
    peer: usize,
    /// The slot's block that is sent; `None` for a receive.
    source: Option<(Place, u32)>,
    count: usize,
}

/// The links, and the memory that is registered with them. The links go first.
struct Kept {
    links: Links,
    /// A receive must name device memory, though a plugin that unpacks does not write there.
    _target: Allocation,
    _memory: Words,
}

/// The part that the calling thread does.
pub(super) struct Unpacker {
    context: Arc<Context>,
    doorbell: Arc<Doorbell>,
    kept: Arc<Mutex<Kept>>,
    target: Region,
    /// Each peer's queue, at the head of the last receive that has been planned.
    queues: HashMap<usize, oxcl_cuda::Slice>,
    board: Board,
    memory: Words,
}

impl Unpacker {
    /// `None` unless the job's plugin unpacks, and links this rank to some other.
    pub fn new(timeline: &Timeline, memory: &Words) -> Result<Option<(Self, Mover)>> {
        let (context, device): (_, &'static Device) = (timeline.context().clone(), timeline.device());
        let is_far = |peer| peer != context.rank() && context.peers.transport_to(peer) == Transport::Plugin;
        if !context.peers.plugin_unpacks() || !(0..context.peers.size()).any(is_far) {
            return Ok(None);
        }
        device.load_kernels()?;
        let allocation = Allocation::new(Arc::new(OwnedStream::new(device)?), SLOT)?;
        allocation.stream().synchronize()?;
        let (target, doorbell) =
            (Region::lasting(allocation.address(), SLOT, Some(device)), context.doorbell()?);
        let links = Links::new(&context.peers, Lane::DeviceData(0), doorbell.clone());
        let kept = Arc::new(Mutex::new(Kept { links, _target: allocation, _memory: memory.clone() }));
        timeline.keep(kept.clone());
        let (board, memory) = (timeline.board().clone(), memory.clone());
        let mover = Mover {
            context: context.clone(),
            target: target.clone(),
            memory: memory.clone(),
            held: VecDeque::new(),
        };
        Ok(Some((Self { context, doorbell, kept, target, queues: HashMap::new(), board, memory }, mover)))
    }

    /// The schedule without the blocks that go this way, if any do. Both ends of a block decide alike.
    pub fn divert(&self, call: &Signature, whole: &Schedule) -> Option<(Schedule, Diverted)> {
        // In the other calls, a finished block may be sent from the executor's scratch space.
        let from_slots = match call.kind {
            CallKind::Gather | CallKind::Scatter => call.algorithm == Some(Algorithm::OneShot),
            CallKind::AllReduce | CallKind::AllGather | CallKind::AllToAll | CallKind::Broadcast => true,
            _ => false,
        };
        let mut taken: BTreeMap<(u32, bool), usize> = BTreeMap::new();
        let mut takes = |peer: u32, sends, form| {
            let is_far = self.context.peers.transport_to(peer as usize) == Transport::Plugin;
            is_far && (form == Form::Final || !call.kind.reduces()) && {
                let taken = taken.entry((peer, sends)).or_default();
                *taken += 1;
                *taken <= BLOCKS_PER_PEER
            }
        };
        let (mut schedule, mut receives) = (from_slots.then(|| whole.clone())?, Vec::new());
        let last = schedule.rounds.last_mut()?;
        let sends: Vec<_> = last.sends.extract_if(.., |send| takes(send.to, true, send.form)).collect();
        last.steps.retain(|Step { block, action, inputs, .. }| match (action, &inputs[..]) {
            (Action::Copy, &[Operand { source: Source::Peer(peer), form }]) if takes(peer, false, form) => {
                receives.push((peer as usize, *block));
                false
            }
            _ => true,
        });
        (!taken.is_empty()).then_some((schedule, Diverted { sends, receives }))
    }

    /// What the proxy must move, and what the stream must gather afterwards.
    pub fn plan(
        &mut self,
        slice: &Slice<'_>,
        diverted: &Diverted,
    ) -> Result<(Vec<Move>, Vec<oxcl_cuda::Slice>)> {
        let sends =
            diverted.sends.iter().map(|send| (send.to as usize, Some((send.from, send.block)), send.block));
        let all: Vec<_> =
            sends.chain(diverted.receives.iter().map(|&(peer, block)| (peer, None, block))).collect();
        all.iter().for_each(|&(peer, ..)| lock(&self.kept).links.request(peer));
        let (mut moves, mut rows) = (Vec::new(), Vec::new());
        for (peer, source, block) in all {
            let link = self.open(peer, source.is_none(), &slice.work.patience).map_err(|cause| {
                self.context.health.report(Some(slice.work.signature), cause);
                Error::System { message: format!("the net plugin has no link to rank {peer}") }
            })?;
            let count = slice.count(source.map_or(Place::Output, |(place, _)| place), block).unwrap_or(0);
            if let Some(queue) = self.queues.get_mut(&peer).filter(|_| source.is_none() && count > 0) {
                queue.head += 1;
                let into_bytes = (count * slice.work.signature.dtype.size()) as u64;
                rows.push(oxcl_cuda::Slice {
                    into: slice.device_address(Place::Output, block),
                    into_bytes,
                    ..*queue
                });
            }
            moves.push(Move { link, peer, source, count });
        }
        Ok((moves, rows))
    }

    /// Waits for the link to `peer`, whose program takes no part. Finds its queue too, if it `receives`.
    fn open(&mut self, peer: usize, receives: bool, patience: &Patience) -> Result<Direct, Cause> {
        let blame = |error: LinkError| error.blame(self.context.rank(), peer);
        let (links, mut waiter) = (&mut lock(&self.kept).links, Waiter::new(&self.context, patience, true));
        let link = loop {
            links.collect();
            let link = links.get(peer).map_err(blame)?.and_then(|link| link.direct());
            match link {
                Some(link) if link.is_up().map_err(blame)? => break link,
                _ => {}
            }
            if let Some(nap) = waiter.pause(|| vec![peer])? {
                oxcl_transport::sleep(links.open(|other| other == peer), &self.doorbell, nap);
            }
        };
        if receives && !self.queues.contains_key(&peer) {
            // SAFETY: the target is kept for longer than the links.
            drop(unsafe { link.lease(Way::In, &self.target) }.map_err(blame)?);
            self.queues.extend(link.queue().map(|queue| (peer, queue)));
        }
        Ok(link)
    }

    /// Queues the gathering of `rows`, or their spoiling if the rank has failed by then.
    ///
    /// # Safety
    /// The rows go to the caller's output, and the stream has been told to wait for their chunk.
    pub unsafe fn gather(
        &self,
        queue: &mut Queue<'_>,
        call: &Signature,
        rows: &[oxcl_cuda::Slice],
    ) -> Result<()> {
        let filler = if call.dtype.is_float() { oxcl_cuda::not_a_number(call.dtype) } else { [0; 16] };
        let failed = self.board.status_address() + offset_of!(Status, failed) as u64;
        rows.chunks(oxcl_cuda::Slice::MOST).try_for_each(|rows| {
            queue.flush()?;
            // SAFETY: the caller's promise, and the timeline keeps the links and both words.
            unsafe {
                oxcl_cuda::unpack_unless(queue.stream, rows, self.memory.address(REFUSED), failed, filler)
            }
        })
    }
}

/// The part that the proxy does. It never calls the driver, since the target is registered beforehand.
pub(super) struct Mover {
    context: Arc<Context>,
    target: Region,
    memory: Words,
    /// Receives that the stream may not have gathered yet, each with its chunk and its peer.
    held: VecDeque<(u64, usize, Lease)>,
}

impl Mover {
    /// Takes note that the stream has gathered every chunk before `chunk`.
    pub fn settle(&mut self, chunk: u64) -> Result<(), Cause> {
        let rank = self.context.rank();
        if self.memory.get(REFUSED).load(Acquire) != 0 {
            return Err(Cause::broken(rank, stray_page()));
        }
        while let Some((_, peer, mut lease)) = self.held.pop_front_if(|(held, ..)| *held < chunk) {
            lease.gathered(1).map_err(|error| error.blame(rank, peer))?;
        }
        Ok(())
    }

    /// Runs the moves of the chunk whose slots `work` describes.
    ///
    /// # Safety
    /// Nothing writes those slots meanwhile.
    pub unsafe fn run(&mut self, chunk: u64, work: &Work<'_>, moves: &[Move]) -> Result<(), Cause> {
        let (rank, size) = (self.context.rank(), work.signature.dtype.size());
        let slots = Region::lasting(self.memory.as_ptr() as u64, slot(1, 1) + SLOT, None);
        let mut open = Vec::new();
        for planned @ &Move { ref link, peer, source, count } in moves {
            let (way, region, start) = match source {
                None => (Way::In, &self.target, 0),
                Some((place, block)) => {
                    self.context.bytes_sent.fetch_add((count * size) as u64, Relaxed);
                    let side = usize::from(place == Place::Output);
                    (Way::Out, &slots, slot(chunk, side) + work.span(place, block).offset * size)
                }
            };
            // SAFETY: both regions are kept for longer than the links, and the caller vouches for the slots.
            let lease = unsafe {
                let mut lease = link.lease(way, region).map_err(|error| error.blame(rank, peer))?;
                lease.start(work.header(count), start..start + count * size);
                lease
            };
            open.push((planned, lease));
        }
        let crowded = self.context.peers.is_crowded(rank);
        let (mut waiter, mut since) = (Waiter::new(&self.context, &work.patience, crowded), Instant::now());
        while !open.is_empty() {
            let before = open.len();
            for (planned @ &Move { peer, count, .. }, mut lease) in std::mem::take(&mut open) {
                match lease.poll().map_err(|error| error.blame(rank, peer))? {
                    Progress::Moving(_) => open.push((planned, lease)),
                    Progress::Landed(_) => self.held.push_back((chunk, peer, lease)),
                    Progress::Refused(theirs) => {
                        return Err(Work::refusal(rank, work.header(count), peer, theirs));
                    }
                    Progress::Done => {}
                }
            }
            let awaited =
                || open.iter().map(|(planned, _)| planned.peer).collect::<std::collections::BTreeSet<_>>();
            if open.len() < before {
                waiter.reset();
                since = Instant::now();
            } else if waiter.pause(|| awaited().into_iter().collect())?.is_some() {
                doze(since.elapsed());
            }
        }
        Ok(())
    }
}
