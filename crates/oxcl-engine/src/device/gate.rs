//! Sends and receives that take a place in a stream, and return once they are queued there.
//!
//! The stream says that it has reached a batch of them, and then makes one copy per window of their bytes. It
//! is told only at the last moment *which* copy: a kernel reads that order from host memory. So the transfers
//! of a batch go on independently, in whatever order their peers allow, and yet they need no second stream,
//! which might share a hardware queue with this one, and no thread that calls the driver, which the program
//! might hold up.

use std::collections::HashSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use oxcl_core::{Cause, Error, Result, Signature, lock};
use oxcl_cuda::Device;

use super::relay::{Courier, Relay, WINDOW};
use super::timeline::Board;
use super::words::Words;
use super::{Admitted, Queue, Timeline, Watched, doze, own_fault};
use crate::p2p::{PointToPoint, Transfer};
use crate::{Completion, Context};

/// The words that hold the last batch that the stream has reached, and the last whose transfers have ended.
const REACHED: usize = 0;
const ENDED: usize = 16;
/// The words that count the copies that have been ordered, and those that have been made.
const ORDERED: usize = 32;
const MADE: usize = 48;
/// A ring of orders, each a destination, a source, a length and a spare word.
const ORDERS: usize = 64;
const RING: u64 = 1024;
/// Transfers with one peer that can be moving bytes at once: a small send, a large one and a large receive.
const MOVING_PER_PEER: usize = 3;
/// How long the keeper stays awake for the stream.
const LINGER: Duration = Duration::from_micros(500);

fn order(number: u64) -> usize {
    ORDERS + 4 * (number % RING) as usize
}

struct Shared {
    context: Arc<Context>,
    board: Board,
    words: Words,
    /// Pairs of windows that no transfer holds.
    spare: Mutex<Vec<Words>>,
}

impl Watched for Shared {
    /// Inside a batch, each transfer keeps its own deadline.
    fn awaited(&self, _: &Signature) -> Option<Vec<usize>> {
        (self.words.get(REACHED).load(Acquire) <= self.board.done()).then(Vec::new)
    }
}

/// One transfer's copies. Only the thread that drives the transfers orders any.
struct Errand {
    shared: Arc<Shared>,
    /// Taken at the first byte.
    windows: OnceLock<Option<Words>>,
    /// What stands in if none were left. Then no copy is made.
    fallback: Words,
    last: AtomicU64,
}

impl Errand {
    fn windows(&self) -> Option<&Words> {
        self.windows.get_or_init(|| lock(&self.shared.spare).pop()).as_ref()
    }
}

impl Courier for Errand {
    fn memory(&self) -> &Words {
        self.windows().unwrap_or(&self.fallback)
    }

    fn copy(&self, into: u64, from: u64, len: usize) -> Result<()> {
        let Shared { context, words, .. } = &*self.shared;
        let (number, start) = (words.get(ORDERED).load(Relaxed) + 1, Instant::now());
        while words.get(MADE).load(Acquire) + RING < number && !context.health.has_failed() {
            doze(start.elapsed());
        }
        if self.windows().is_none() || context.health.has_failed() {
            return Err(Error::System {
                message: "a copy between the GPU and the host was not made".to_owned(),
            });
        }
        for (word, value) in (order(number)..).zip([into, from, len as u64]) {
            words.get(word).store(value, Relaxed);
        }
        words.get(ORDERED).store(number, Release);
        self.last.store(number, Relaxed);
        Ok(())
    }

    fn is_idle(&self) -> bool {
        self.shared.words.get(MADE).load(Acquire) >= self.last.load(Relaxed)
    }
}

impl Drop for Errand {
    fn drop(&mut self) {
        lock(&self.shared.spare).extend(self.windows.take().flatten());
    }
}

struct Batch {
    /// Its number on the timeline.
    number: u64,
    /// How many copies there have been by its end.
    copies: u64,
    transfers: Vec<Transfer>,
    by: Arc<PointToPoint>,
    fallback: Words,
}

impl Shared {
    /// Runs the batch once the stream is there. Whatever happens, it lets the stream go on afterwards.
    fn serve(self: &Arc<Self>, device: &'static Device, batch: Batch) {
        let (context, words, start) = (&self.context, &self.words, Instant::now());
        // The monitor keeps the deadline here.
        while words.get(REACHED).load(Acquire) < batch.number && !context.health.has_failed() {
            let waited = start.elapsed();
            if waited < LINGER { std::thread::yield_now() } else { doze(waited) }
        }
        let begin = |&transfer: &Transfer| {
            let (done, shared, fallback) = (Completion::new(), self.clone(), batch.fallback.clone());
            let errand = Errand { shared, windows: OnceLock::new(), fallback, last: AtomicU64::new(0) };
            let (address, timeout) = (transfer.data as u64, transfer.patience.timeout);
            // SAFETY: the buffer is valid while the stream is in the batch, and only that stream touches it.
            unsafe {
                let relay = Relay::new(context.clone(), device, address, transfer.bytes(), timeout);
                batch.by.start_relayed(transfer, relay.by(Box::new(errand)), done.clone());
            }
            done
        };
        let begun: Vec<_> =
            batch.transfers.iter().take_while(|_| !context.health.has_failed()).map(begin).collect();
        let succeeded = begun.iter().filter(|done| matches!(done.wait(Duration::MAX), Some(Ok(_)))).count();
        if succeeded < batch.transfers.len() {
            // The communicator has failed, so the ring stays empty for good.
            self.board.stop();
            (0..RING).for_each(|number| words.get(order(number) + 2).store(0, Relaxed));
            words.get(ORDERED).store(batch.copies, Release);
        }
        self.board.beat();
        words.get(ENDED).store(batch.number, Release);
    }
}

/// Puts one communicator's sends and receives in stream order.
pub struct Gate {
    shared: Arc<Shared>,
    keeper: Sender<Batch>,
    copies: u64,
    /// Every pair of windows.
    windows: Vec<Words>,
}

impl Gate {
    /// It takes no communication, but may wait for all of the device's streams.
    pub fn new(timeline: &Timeline) -> Result<Self> {
        let (context, board, device) =
            (timeline.context().clone(), timeline.board().clone(), timeline.device());
        device.load_kernels()?;
        let (words, _) = Words::create(timeline, 8 * (order(RING - 1) + 4))?;
        let shared = Arc::new(Shared { context, board, words, spare: Mutex::default() });
        timeline.watch(shared.clone());
        let ((keeper, batches), served) = (mpsc::channel(), shared.clone());
        oxcl_core::spawn("oxcl-gpu-gate", move || {
            batches.iter().for_each(|batch| served.serve(device, batch))
        })?;
        Ok(Self { shared, keeper, copies: 0, windows: Vec::new() })
    }

    /// Pins enough windows for `transfers`, because the thread that moves their bytes must not.
    fn reserve(&mut self, timeline: &Timeline, transfers: &[Transfer]) -> Result<()> {
        let peers = || transfers.iter().map(Transfer::peer).collect::<HashSet<_>>().len();
        // A small receive holds its windows only for a moment, so one pair serves them all.
        while self.windows.len() < transfers.len() && self.windows.len() <= MOVING_PER_PEER * peers() {
            let (windows, _) = Words::create(timeline, 2 * WINDOW)?;
            lock(&self.shared.spare).push(windows.clone());
            self.windows.push(windows);
        }
        Ok(())
    }

    /// Queues `transfers`, at least one, which `by` runs together when the stream gets there. `call` stands for
    /// them in errors.
    ///
    /// # Safety
    /// Their buffers are memory of the timeline's device, and valid until the stream has run them.
    pub unsafe fn run(
        &mut self,
        timeline: &mut Timeline,
        on: Admitted,
        call: Signature,
        by: &Arc<PointToPoint>,
        transfers: Vec<Transfer>,
    ) -> Result<(), Cause> {
        let own_fault = own_fault(timeline.context());
        self.reserve(timeline, &transfers).map_err(own_fault)?;
        let timeout = transfers.iter().map(|transfer| transfer.patience.timeout).max().unwrap_or_default();
        timeline.submit(on, call, timeout, |queue| self.queue(queue, by, transfers).map_err(own_fault))
    }

    fn queue(
        &mut self,
        queue: &mut Queue<'_>,
        by: &Arc<PointToPoint>,
        transfers: Vec<Transfer>,
    ) -> Result<()> {
        let (words, number, first) = (&self.shared.words, queue.number, self.copies + 1);
        self.copies += transfers.iter().map(|transfer| transfer.bytes().div_ceil(WINDOW) as u64).sum::<u64>();
        // First, because a long batch fills the stream, and then this thread waits for the keeper.
        let (copies, by, fallback) = (self.copies, by.clone(), self.windows[0].clone());
        // The keeper holds the receiver until this sender is dropped.
        _ = self.keeper.send(Batch { number, copies, transfers, by, fallback });
        queue.ops.write(words.address(REACHED), number);
        for copy in first..=copies {
            queue.ops.wait(words.address(ORDERED), copy);
            queue.flush()?;
            // SAFETY: by then the order is empty, or names a window and a part of a transfer's buffer.
            unsafe { queue.stream.copy_as_told(queue.current, words.address(order(copy))) }?;
            queue.ops.write(words.address(MADE), copy);
        }
        queue.ops.wait(words.address(ENDED), number);
        Ok(())
    }
}
