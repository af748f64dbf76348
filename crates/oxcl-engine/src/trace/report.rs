//! Puts a communicator's records together for a dump. Nothing here waits for a call.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use oxcl_core::{Backend, Cause, Signature, lock, settings};
use oxcl_trace::dump::{self, Call, CallState, Id, Shape, Statistics, Status, Waiting};
use oxcl_trace::lines::{Batch, Cursor};
use oxcl_trace::monitor::Source;
use oxcl_trace::{Calendar, CallRing, Enqueued, Entry, Ticks, Traffic};

use super::Unrecorded;
use super::device::OnDevice;
use crate::Context;

/// Up to this many ranks, each lists the hosts of all.
const FEW_RANKS: usize = 64;
/// How long the stream of calls waits for a GPU time that nobody has read.
const GPU_TIME_DUE: Duration = Duration::from_millis(200);

/// A stored struct, as `fill` leaves it.
fn made<T: Default>(fill: impl FnOnce(&mut T)) -> T {
    let mut value = T::default();
    fill(&mut value);
    value
}

/// Turns records into the calls of a dump.
struct Reader<'a> {
    context: &'a Context,
    calendar: Calendar,
    has_failed: bool,
    shapes: HashMap<(Signature, u64), Arc<Shape>>,
}

impl<'a> Reader<'a> {
    fn new(context: &'a Context) -> Self {
        Self {
            context,
            calendar: Calendar::now(),
            has_failed: context.health.has_failed(),
            shapes: HashMap::new(),
        }
    }

    fn unfinished(
        &mut self,
        mut signature: Signature,
        uneven_bytes: u64,
        enqueued: Enqueued,
        started: Option<Ticks>,
    ) -> Call {
        let (context, seq) = (self.context, std::mem::take(&mut signature.seq));
        let shape = self.shapes.entry((signature, uneven_bytes)).or_insert_with(|| {
            let mut shape = Shape::of(&signature, context.peers.size());
            shape.bytes |= uneven_bytes;
            shape.threads = context.trace.threads(&signature).unwrap_or(shape.threads);
            Arc::new(shape)
        });
        made(|call: &mut Call| {
            (call.shape, call.seq, call.step) = (shape.clone(), seq, enqueued.step());
            call.enqueued = self.calendar.unix_ns(enqueued.at);
            call.started = started.map(|at| self.calendar.unix_ns(at));
            call.state = match started {
                None => CallState::Queued,
                Some(_) if self.has_failed => CallState::Failed,
                Some(_) => CallState::Running,
            };
        })
    }

    /// `steps` are what the call has had on the GPU.
    fn recorded(&mut self, entry: &Entry, steps: &[OnDevice]) -> Call {
        let (started, ended) = match steps {
            [] => (Some(entry.started), entry.ended),
            [first, ..] => (first.started, entry.ended.and(steps[steps.len() - 1].finished)),
        };
        let mut call = self.unfinished(entry.call, entry.uneven_bytes, entry.enqueued, started);
        if let Some(ended) = ended {
            (call.state, call.ended) = (CallState::Done, Some(self.calendar.unix_ns(ended)));
            let took = steps.iter().map(|step| step.took).sum::<Option<Duration>>();
            call.gpu_ns = took.filter(|_| !steps.is_empty()).map(|took| took.as_nanos() as u64);
        }
        if let Some((rank, waited)) = entry.awaited {
            (call.awaited, call.awaited_ns) = (Some(rank), waited.as_nanos() as u64);
        }
        call
    }
}

/// What the GPU has had of a collective: its own calls, or else that of its group.
fn steps_of<'a>(on_device: &'a [OnDevice], entry: &Entry) -> &'a [OnDevice] {
    let (before, from) = on_device.split_at(on_device.partition_point(|step| step.call.seq < entry.call.seq));
    let own = &from[..from.partition_point(|step| step.call.seq == entry.call.seq)];
    let group = before.last().filter(|group| entry.call.device && group.last_seq >= entry.call.seq);
    group.filter(|_| own.is_empty()).map_or(own, std::slice::from_ref)
}

/// The calls among `wanted` that are still in `ring`.
fn entries(ring: &CallRing, wanted: Range<u64>) -> Vec<(u64, Entry)> {
    let kept = ring.indices();
    let indices = kept.start.max(wanted.start)..kept.end.min(wanted.end);
    indices.filter_map(|index| Some((index, ring.entry(index)?))).collect()
}

impl Context {
    /// The calls that are not in the rings, and how many were in each at that moment, so that none shows twice.
    fn unrecorded(&self) -> (Vec<Unrecorded>, [u64; 2]) {
        let begun = || [self.collectives.begun(), self.transfers.begun()];
        // Whatever a call that begins meanwhile was listed as, it lies past these.
        let before = begun();
        let mut all = self.trace.unrecorded.entries();
        // Queued collectives are numbered from the last that has begun, which is in doubt if the queue has moved.
        if begun()[0] != before[0] {
            all.retain(|call| call.transfer.is_some());
        }
        all.sort_by_key(|call| call.enqueued.at);
        (all, before)
    }

    fn hosts(&self, blamed: impl Iterator<Item = usize>) -> BTreeMap<usize, String> {
        let (peers, rank, size) = (&self.peers, self.rank(), self.peers.size());
        let near = (0..=size.ilog2()).flat_map(|power| [rank + (1 << power), rank + size - (1 << power)]);
        let all = 0..if size <= FEW_RANKS || rank == 0 { size } else { 0 };
        let is_named = self.config.get(&settings::HOST_ID).is_some();
        let host = |rank: usize| {
            // What follows a host's name only tells its networks apart.
            let host = peers.card(rank % size).host();
            let name = host.split_once('/').filter(|_| !is_named).map_or(host, |(name, _)| name);
            (peers.job_rank(rank % size), name.to_owned())
        };
        all.chain(near).chain([rank]).chain(blamed).map(host).collect()
    }

    fn transfers_under_way(&self, unrecorded: &[Unrecorded]) -> Vec<dump::Transfer> {
        let of_pairs = unrecorded.iter().filter_map(|Unrecorded { call, transfer, .. }| {
            let mut transfer = transfer.clone()?;
            transfer.kind = call.kind.to_string();
            Some(transfer)
        });
        self.trace.held_up.entries().into_iter().flatten().chain(of_pairs).collect()
    }

    /// The oldest collective that has begun and not ended, and for how long.
    pub(crate) fn running_call(&self) -> Option<(Signature, Duration)> {
        let newest = self.collectives.entry(self.collectives.begun().wrapping_sub(1));
        let on_host = newest.filter(|entry| entry.ended.is_none()).map(|entry| (entry.call, entry.started));
        let (call, since) = self.oldest_device_call().or(on_host)?;
        Some((call, Calendar::now().duration(Ticks::now().since(since))))
    }

    /// The ranks that a collective is known to be waiting for.
    pub(crate) fn awaited_ranks(&self) -> Vec<usize> {
        let waiting = self.transfers_under_way(&[]).into_iter().filter(|one| one.waiting != Waiting::Nothing);
        let mut ranks: Vec<_> = waiting.filter_map(|transfer| transfer.peer).collect();
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }
}

impl Source for Context {
    fn dump(&self) -> dump::Communicator {
        // A call passes from the queue to the ring to the GPU. Read in the same order, none seems done too soon.
        let (unrecorded, begun) = self.unrecorded();
        let (collectives, of_pairs) =
            (entries(&self.collectives, 0..begun[0]), entries(&self.transfers, 0..begun[1]));
        let ([on_device, on_nccl], mut reader, peers) = (self.device_calls(), Reader::new(self), &self.peers);

        let mut dump = dump::Communicator::default();
        (dump.id, dump.job, dump.name) = (Id(peers.id()), Id(peers.job_id()), self.name());
        (dump.rank, dump.job_rank, dump.job_size) =
            (self.rank(), peers.job_rank(self.rank()), peers.job_size());
        dump.members = (0..peers.size()).map(|rank| peers.job_rank(rank)).collect();
        dump.created = reader.calendar.unix_ns(self.trace.created);
        dump.failure = self.health.failure(peers.size());
        dump.status = if dump.failure.is_some() { Status::Failed } else { Status::Alive };
        if let Some(Cause::Dead { ranks }) = self.health.loss(Duration::ZERO) {
            dump.dead = ranks;
        }
        let blamed = dump.failure.iter().flat_map(|failure| &failure.ranks).take(FEW_RANKS);
        dump.hosts = self.hosts(blamed.chain(&dump.dead).copied());

        dump.begun = begun[0];
        let record = |(_, entry): &(u64, Entry)| reader.recorded(entry, steps_of(&on_device, entry));
        dump.collectives = collectives.iter().map(record).collect();
        // Those that go to NCCL are recorded as they are queued, and end with the next thing that it is given.
        let record = |(index, entry): &(u64, Entry)| {
            let group = on_nccl.get(on_nccl.partition_point(|step| step.transfers <= *index));
            let group = group.filter(|_| entry.call.backend == Backend::Nccl);
            reader.recorded(entry, group.map(|&group| OnDevice { took: None, ..group }).as_slice())
        };
        dump.point_to_point = of_pairs.iter().map(record).collect();
        for Unrecorded { call, enqueued, transfer } in &unrecorded {
            let mut call = reader.unfinished(*call, 0, *enqueued, transfer.as_ref().map(|_| enqueued.at));
            if transfer.is_some() {
                dump.point_to_point.push(call);
            } else {
                call.seq = dump.collectives.last().map_or(0, |last| last.seq + 1);
                dump.collectives.push(call);
            }
        }
        dump.transfers = self.transfers_under_way(&unrecorded);
        dump.peers = Traffic::sum(&lock(&self.trace.traffic), |peer| peers.transport_to(peer));
        (dump.statistics, dump.slow) = (self.statistics(), self.trace.slow.recent());
        dump.links.extend(peers.arrivals().into_iter().map(|from| {
            made(|link: &mut dump::Link| {
                (link.peer, link.messages, link.bytes) = (from.peer, from.messages, from.bytes);
                (link.nanos, link.nanos_per_mib) = (from.nanos, from.nanos_per_mib);
            })
        }));
        dump
    }

    fn statistics(&self) -> Vec<Statistics> {
        let calendar = Calendar::now();
        let mut all: Vec<_> =
            self.collectives.statistics(calendar).chain(self.transfers.statistics(calendar)).collect();
        // The ring has only the one-sided calls that took some time. The windows count them all.
        for (kind, count, bytes) in self.windows.totals().into_iter().filter(|&(_, count, _)| count > 0) {
            let mut timed = all.extract_if(.., |one| one.kind == kind.name()).collect::<Vec<_>>().into_iter();
            let mut one = timed.find(|one| !one.device).unwrap_or_default();
            (one.kind, one.count, one.bytes) = (kind.to_string(), count, bytes);
            all.push(one);
        }
        all
    }

    fn batch(&self, cursor: &mut Cursor, last: bool) -> Batch {
        let news =
            [entries(&self.collectives, cursor[0]..u64::MAX), entries(&self.transfers, cursor[1]..u64::MAX)];
        let ([on_device, _], mut reader, now) = (self.device_calls(), Reader::new(self), Ticks::now());
        let (mut calls, mut lost, calendar) = (Vec::new(), 0, reader.calendar);
        let is_unread = |step: &OnDevice| {
            let is_recent = step.finished.is_some_and(|at| calendar.duration(now.since(at)) < GPU_TIME_DUE);
            step.is_timed && step.took.is_none() && is_recent
        };
        for ((news, next), on_device) in news.iter().zip(cursor).zip([&on_device[..], &[]]) {
            for (index, entry) in news {
                let steps = steps_of(on_device, entry);
                let call = reader.recorded(entry, steps);
                let may_change = matches!(call.state, CallState::Queued | CallState::Running);
                if !last && (may_change || steps.iter().any(is_unread)) {
                    break;
                }
                lost += index - std::mem::replace(next, index + 1);
                calls.push(call);
            }
        }
        Batch { id: Id(self.peers.id()), name: self.name(), rank: self.rank(), calls, lost }
    }
}
