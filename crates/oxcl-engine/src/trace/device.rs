//! When the GPU finished each call, and how long a sample of them took by its own clock.
//!
//! Only a thread that is making calls reads the GPU's events. A dump must not, since the driver may be held up
//! by the very call that is stuck.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use oxcl_core::settings::{self, Config};
use oxcl_core::{Backend, CallKind, Result, Signature, lock, mix};
use oxcl_cuda::{Event, Stream};
use oxcl_trace::profile::{Kinds, Span};
use oxcl_trace::{Calendar, CallRing, Enqueued, Entry, Ticks, is_collective};

use crate::Context;

/// One more than what [`time_gpu_calls`] has asked for; zero for nothing.
static EVERY: AtomicU64 = AtomicU64::new(0);

/// Times one in `every` device calls on the GPU from now on: with 1 all, with 0 none. With `None`, each
/// communicator goes by `OXCL_TRACE_GPU_EVERY` again.
pub fn time_gpu_calls(every: Option<u32>) {
    EVERY.store(every.map_or(0, |every| u64::from(every) + 1), Relaxed);
}

/// One call on the timeline. A sparse call has several, and a group that goes to NCCL has one for all its calls.
#[derive(Clone, Copy)]
pub(super) struct OnDevice {
    pub number: u64,
    pub call: Signature,
    /// The number of the last collective that it may stand for.
    pub last_seq: u64,
    /// How many sends and receives were on record, with any that it stands for.
    pub transfers: u64,
    pub queued: Enqueued,
    /// When it was queued or the one before it finished, whichever was later. `None` until both.
    pub started: Option<Ticks>,
    pub finished: Option<Ticks>,
    pub is_timed: bool,
    pub took: Option<Duration>,
}

impl OnDevice {
    fn entry(&self) -> Entry {
        let Self { call, queued, started, finished, .. } = *self;
        Entry {
            call,
            enqueued: queued,
            started: started.unwrap_or(queued.at),
            ended: finished,
            awaited: None,
            uneven_bytes: 0,
        }
    }
}

#[derive(Default)]
struct Calls {
    all: VecDeque<OnDevice>,
    /// How many of them have finished.
    finished: usize,
    /// The profiler's events for the others, which may yet have transfers.
    events: VecDeque<(u64, Span)>,
}

/// A call that is being timed.
pub(crate) struct Timer {
    number: u64,
    queued: Ticks,
    start: Event,
    event: Option<Span>,
}

#[derive(Default)]
struct Samples {
    unread: VecDeque<(Timer, Event)>,
    /// The start of the last one read, and its time. The driver gives only differences, and long ones coarsely.
    anchor: Option<(Event, u64)>,
}

pub(super) struct DeviceLog {
    every: u64,
    calls: Mutex<Calls>,
    samples: Mutex<Samples>,
    /// The number of the oldest unread sample.
    next_sample: AtomicU64,
}

impl DeviceLog {
    pub fn new(config: &Config) -> Self {
        let (every, (calls, samples)) = (config.get(&settings::TRACE_GPU_EVERY).into(), Default::default());
        Self { every, calls, samples, next_sample: AtomicU64::new(u64::MAX) }
    }

    /// The same on all ranks, and in step with no loop.
    fn picks(&self, seq: u64) -> bool {
        let every = EVERY.load(Relaxed).checked_sub(1).unwrap_or(self.every);
        (mix(0, seq + 1) >> 32).checked_rem(every) == Some(0)
    }
}

impl Context {
    /// Notes that `call` is about to be queued as `number`. True if it should be timed.
    pub(crate) fn note_device_call(&self, number: u64, call: Signature) -> bool {
        let log = &self.trace.device;
        self.read_gpu_times();
        let last_seq = self.collectives.newest_seq();
        let is_alone = is_collective(call.kind) && call.seq == last_seq;
        let event = self.trace.profiler.get().filter(|_| is_alone).and_then(|session| session.call(call.seq));
        let is_timed =
            is_alone && log.picks(call.seq) || event.as_ref().is_some_and(|event| event.wants(Kinds::KERNEL));
        let (queued, mut calls) = (Enqueued::now(), lock(&log.calls));
        let started = (calls.finished == calls.all.len()).then_some(queued.at);
        if calls.finished >= CallRing::CAPACITY {
            calls.all.pop_front();
            calls.finished -= 1;
        }
        calls.all.push_back(OnDevice {
            number,
            call,
            last_seq,
            transfers: self.transfers.begun(),
            queued,
            started,
            finished: None,
            is_timed,
            took: None,
        });
        calls.events.extend(event.map(|event| (number, event)));
        is_timed
    }

    /// Starts to time call `number`, which is the next work on `stream`. The stream must not be capturing.
    pub(crate) fn start_timer(&self, number: u64, call: &Signature, stream: Stream) -> Option<Timer> {
        let session = self.trace.profiler.get().filter(|_| call.backend != Backend::Gloo);
        let event = session.and_then(|session| session.call(call.seq));
        Some(Timer { number, queued: Ticks::now(), start: Event::timed(stream).ok()?, event })
    }

    /// Notes that the call that `timer` is for has all been queued on `stream`.
    pub(crate) fn stop_timer(&self, timer: Timer, stream: Stream) {
        if let Ok(end) = Event::timed(stream) {
            let mut samples = lock(&self.trace.device.samples);
            self.trace.device.next_sample.fetch_min(timer.number, Relaxed);
            samples.unread.push_back((timer, end));
        }
    }

    /// Notes which calls the GPU has finished since the last time. It does not call the driver.
    pub(crate) fn note_device_progress(&self) {
        let Some((_, board)) = self.gpu.get() else { return };
        let (done, mut guard) = (board.done(), lock(&self.trace.device.calls));
        let (Calls { all, finished, events }, now, mut slow) = (&mut *guard, Ticks::now(), None);
        let is_done = |call: &&mut OnDevice| call.number <= done && !board.has_spoiled(call.number);
        while let Some(call) = all.get_mut(*finished).filter(is_done) {
            call.finished = Some(now);
            slow = slow.or(Some(*call));
            *finished += 1;
            all.get_mut(*finished).into_iter().for_each(|next| next.started = Some(now));
        }
        while events.pop_front_if(|event| event.0 <= done).is_some() {}
        drop(guard);
        // Only the first can have been waiting since before now.
        if let Some(entry) = slow.map(|step| step.entry())
            && let took = now.since(entry.started)
            && took >= self.trace.slow.least_ticks()
        {
            self.trace.slow.judge(&entry, Calendar::now().duration(took), None);
        }
    }

    /// The collectives, and all that NCCL was given.
    pub(super) fn device_calls(&self) -> [Vec<OnDevice>; 2] {
        self.note_device_progress();
        let calls = lock(&self.trace.device.calls);
        let only = |is_wanted: fn(&Signature) -> bool| {
            calls.all.iter().filter(|step| is_wanted(&step.call)).copied().collect()
        };
        [only(|call| is_collective(call.kind)), only(|call| call.backend == Backend::Nccl)]
    }

    /// The oldest call that the GPU has not finished, and since when it has been that.
    pub(super) fn oldest_device_call(&self) -> Option<(Signature, Ticks)> {
        self.note_device_progress();
        let calls = lock(&self.trace.device.calls);
        calls.all.get(calls.finished).and_then(|oldest| Some((oldest.call, oldest.started?)))
    }

    /// Reads the times of the calls that have finished, if the GPU has no others of this communicator.
    pub fn read_gpu_times_if_idle(&self) {
        if !self.device_is_busy() && !self.health.has_failed() {
            self.read_gpu_times();
        }
    }

    /// Gives the driver its events back, on a thread that may block.
    pub(crate) fn drop_timers(&self) {
        *lock(&self.trace.device.samples) = Samples::default();
    }

    #[inline]
    fn read_gpu_times(&self) {
        let next = self.trace.device.next_sample.load(Relaxed);
        if next < u64::MAX && self.gpu.get().is_some_and(|(_, board)| board.done() >= next) {
            self.read_samples();
        }
    }

    #[cold]
    fn read_samples(&self) {
        let Ok(mut samples) = self.trace.device.samples.try_lock() else { return };
        let Samples { unread, anchor } = &mut *samples;
        while let Some((timer, end)) = unread.pop_front_if(|(_, end)| end.is_reached().unwrap_or(true)) {
            _ = self.read_sample(timer, &end, anchor);
        }
        self.trace.device.next_sample.store(unread.front().map_or(u64::MAX, |next| next.0.number), Relaxed);
    }

    fn read_sample(&self, timer: Timer, end: &Event, anchor: &mut Option<(Event, u64)>) -> Result<()> {
        let took = end.since(&timer.start)?;
        let mut calls = lock(&self.trace.device.calls);
        let found = calls.all.binary_search_by_key(&timer.number, |call| call.number).ok().map(|at| {
            calls.all[at].took = Some(took);
            calls.all[at]
        });
        drop(calls);
        // One step of a sparse call says little about the whole.
        if let Some(step) =
            found.filter(|step| step.call.device && step.call.kind != CallKind::SparseAllReduce)
        {
            self.collectives.note_device_time(&step.entry(), took);
        }
        if let Some(event) = timer.event {
            let started = match anchor {
                Some((earlier, time)) => *time + timer.start.since(earlier)?.as_nanos() as u64,
                None => timer.queued.unix_ns(),
            };
            event.kernels(started, started + took.as_nanos() as u64);
            *anchor = Some((timer.start, started));
        }
        Ok(())
    }
}
