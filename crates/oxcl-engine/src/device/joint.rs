//! Runs an all-reduce as one kernel, where all ranks are threads of one process on one GPU.
//!
//! The threads meet on the host. The others *offer* their buffers to rank 0, which compares the signatures and
//! queues the kernel for all. They then put a wait for it in their streams. As in [`super::lockstep`],
//! whatever a stream waits for has been queued before the wait. A rank on another path is the watchdog's to find.
//!
//! If no stream has earlier work, the kernel waits for no rank, and is simply run. Otherwise it waits for
//! every stream, and has a [`Latch`] that a failure revokes before it ends the waits. Either way, no kernel
//! touches a rank's buffers after its stream has left the call.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use oxcl_core::{Algorithm, CallKind, Cause, OpKind, Result, Signature, lock, settings};
use oxcl_cuda::joint::{Joint, LEDGER, Latch, MAX_SEATS, Part, Seat};
use oxcl_cuda::{Device, OwnedStream, Pinned, Shareable, THREADS};
use oxcl_transport::Mapping;

use super::lockstep::wait_for_threads;
use super::timeline::Board;
use super::words::Words;
use super::{Queue, RELEASED, Timeline, Watched};
use crate::{Context, Work};

/// Up to this size, a kernel that nothing holds up ends sooner than a wait for it would get through a stream.
const BRIEF_CALL: u64 = 8 << 20;
/// The longest that a thread looks for the end of such a kernel, before it leaves that to its stream.
const BRIEF_WAIT: Duration = Duration::from_micros(25);

/// By group.
static EQUIPMENT: Mutex<BTreeMap<u64, Weak<Equipment>>> = Mutex::new(BTreeMap::new());

/// Whether one kernel does what `call` says. Each rank of a pre-multiplied sum has a factor of its own.
pub(super) fn covers(call: &Signature) -> bool {
    call.kind == CallKind::AllReduce
        && call.op != Some(OpKind::PreMulSum)
        && matches!(call.algorithm, Some(Algorithm::OneShot | Algorithm::TwoShot))
}

/// What a call is known by here. No call's is 0.
fn number(call: &Signature) -> u64 {
    call.seq + 1
}

/// A rank's latest call.
#[derive(Clone, Copy)]
struct Offer {
    call: Signature,
    seat: Seat,
    /// Whether its stream has no earlier work.
    is_clear: bool,
}

#[derive(Default)]
#[repr(C, align(128))]
struct Member {
    /// The last call that its thread has come to.
    offered: AtomicU64,
    offer: Mutex<Option<Offer>>,
}

/// Where the ranks meet.
struct Table {
    members: Vec<Member>,
    homes: Vec<OnceLock<(Weak<Context>, Board)>>,
    /// The latch, the answer, and for each rank but 0, the last call that its stream has come to.
    words: Words,
}

impl Table {
    fn latch(&self) -> &Latch {
        // SAFETY: the page starts with room for it, and it holds only atomics.
        unsafe { &*self.words.as_ptr().cast() }
    }

    fn ready(rank: usize) -> usize {
        16 * (rank + 1)
    }

    /// Twice the last call that rank 0 has queued, plus 1 if its kernel has no latch.
    fn answer(&self) -> &AtomicU64 {
        self.words.get(Self::ready(0))
    }

    /// The ranks whose threads have yet to come to call `number`.
    fn absent(&self, number: u64) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(move |&rank| self.members[rank].offered.load(Acquire) < number)
    }

    /// Those but rank 0 whose streams have yet to.
    fn behind(&self, number: u64) -> impl Iterator<Item = usize> {
        (1..self.members.len()).filter(move |&rank| self.words.get(Self::ready(rank)).load(Acquire) < number)
    }

    /// If `rank` has failed with a call unfinished, fails the others too, since its data is no good and any of
    /// their streams may now leave a call early. True once no kernel can touch another rank's buffers.
    fn revoke(&self, rank: usize) -> bool {
        let busy = self.homes[rank].get().filter(|(_, board)| board.is_busy());
        let Some(cause) = busy.and_then(|(context, _)| context.upgrade()?.health.check().err()) else {
            return false;
        };
        for (context, board) in self.homes.iter().filter_map(OnceLock::get) {
            context.upgrade().into_iter().for_each(|context| context.health.report(None, cause.clone()));
            board.spoil();
        }
        self.latch().revoke()
    }
}

/// One rank's view of the table, for its monitor.
struct Watch(Arc<Table>, usize);

impl Watched for Watch {
    fn awaited(&self, call: &Signature) -> Option<Vec<usize>> {
        let (Self(table, rank), number) = (self, number(call));
        let mut ranks: Vec<_> = match table.answer().load(Acquire) / 2 {
            _ if !covers(call) => return Some(Vec::new()),
            answered if answered < number => table.absent(number).collect(),
            _ => table.behind(number).collect(),
        };
        ranks.extend(ranks.is_empty().then_some(0));
        ranks.retain(|other| other != rank);
        Some(ranks)
    }

    fn release(&self) {
        let Self(table, rank) = self;
        if table.revoke(*rank) {
            table.latch().finished.store(RELEASED, SeqCst);
            (1..table.members.len())
                .for_each(|rank| table.words.get(Table::ready(rank)).store(RELEASED, SeqCst));
        }
    }
}

/// The table, and what it has of the driver. Every rank's timeline keeps it.
struct Equipment {
    table: Arc<Table>,
    ledger: Shareable,
    _pin: Pinned<Arc<Mapping>>,
}

impl Equipment {
    fn new(device: &'static Device, ranks: usize) -> Result<Self> {
        let (ledger, stream) = (Shareable::new(device, LEDGER)?, OwnedStream::new(device)?);
        // SAFETY: the range is in `ledger`, which nothing else uses yet.
        unsafe { stream.zero(ledger.address(), LEDGER) }.and_then(|()| stream.synchronize())?;
        let (words, _pin) = Words::private(device, 8 * Table::ready(ranks))?;
        let (members, homes) = (0..ranks).map(|_| Default::default()).collect();
        Ok(Self { table: Arc::new(Table { members, homes, words }), ledger, _pin })
    }
}

pub(super) struct JointPath {
    context: Arc<Context>,
    board: Board,
    shared: Arc<Equipment>,
    threads: u32,
}

impl JointPath {
    /// Joins the group's table. The ranks must meet between this and their first call.
    pub fn new(timeline: &Timeline) -> Result<Self> {
        let (context, board, device) =
            (timeline.context().clone(), timeline.board().clone(), timeline.device());
        let (rank, id) = (context.rank(), context.peers.id());
        let known = || lock(&EQUIPMENT).get(&id).and_then(Weak::upgrade);
        // Not under the lock, because the driver may wait for the streams of other groups.
        let made = known().map_or_else(|| Equipment::new(device, context.peers.size()).map(Arc::new), Ok)?;
        let mut all = lock(&EQUIPMENT);
        all.retain(|_, equipment| equipment.strong_count() > 0);
        let shared = all.entry(id).or_insert(Arc::downgrade(&made)).upgrade().unwrap_or_else(|| made.clone());
        drop(all);

        shared.table.homes[rank].get_or_init(|| (Arc::downgrade(&context), board.clone()));
        let table = Arc::downgrade(&shared.table);
        board.before_stop(move || _ = table.upgrade().map(|table| table.revoke(rank)));
        timeline.watch(Arc::new(Watch(shared.table.clone(), rank)));
        timeline.keep(shared.clone());
        let threads = context.config.get(&settings::THREADS).unwrap_or(THREADS);
        Ok(Self { context, board, shared, threads })
    }

    /// # Safety
    /// As for [`DeviceExecutor::run`](super::DeviceExecutor::run), and it [`covers`] the call.
    pub unsafe fn run(&self, queue: &mut Queue<'_>, work: &Work<'_>) -> Result<()> {
        let call = work.signature;
        let mark = [self.board.done_address(), queue.number];
        let seat = Seat { input: work.input as u64, output: work.output as u64, mark };
        let own = Part::new(number(&call), call.dtype, call.count, self.shared.ledger.address(), seat);
        queue.flush()?;
        // SAFETY: the caller's promise.
        unsafe {
            if self.context.rank() == 0 { self.lead(queue, work, own) } else { self.follow(queue, work, own) }
        }?;
        queue.is_marked = true;
        self.context.bytes_sent.fetch_add(own.bytes, Relaxed);
        Ok(())
    }

    fn is_clear(&self, queue: &Queue<'_>) -> Result<bool> {
        Ok(self.board.done() + 1 == queue.number && queue.stream.would_start_now()?)
    }

    unsafe fn lead(&self, queue: &mut Queue<'_>, work: &Work<'_>, own: Part) -> Result<()> {
        let (table, call) = (&*self.shared.table, work.signature);
        let (number, ranks) = (number(&call), table.members.len());
        table.members[0].offered.store(number, Release);
        let (mut seats, mut held) = ([own.seat; MAX_SEATS], [const { None }; MAX_SEATS]);
        let mut all_clear = self.is_clear(queue)?;
        let mut take = |rank: usize| {
            let offer = held[rank].insert(lock(&table.members[rank].offer));
            // Only a rank that has failed withdraws its offer, and it fails this one first.
            self.context.health.check()?;
            let offer = offer.ok_or_else(|| Cause::broken(rank, "it has left the call"))?;
            (seats[rank], all_clear) = (offer.seat, all_clear && offer.is_clear);
            if offer.call == call { Ok(()) } else { Err(Cause::mismatch([(0, call), (rank, offer.call)])) }
        };
        let met = wait_for_threads(&self.context, &work.patience, || table.absent(number));
        if let Err(cause) = met.and_then(|()| (1..ranks).try_for_each(&mut take)) {
            drop(held);
            self.fail(call, cause);
            // SAFETY: the caller's promise, and the call has no kernel.
            return unsafe { own.settle(queue.current, queue.stream) };
        }
        let mut joint = Joint {
            own,
            seats: &seats[..ranks],
            dtype: call.dtype,
            op: work.op.kind(),
            latch: None,
            blocks: call.channels.into(),
            threads: self.threads,
        };
        if all_clear {
            // SAFETY: every rank vouches for its seat, and can withdraw it only under a lock that is held here.
            unsafe { joint.launch(queue.current, queue.stream) }?;
            table.answer().store(2 * number + 1, Release);
            return Ok(());
        }
        // A full stream would hold this thread up.
        drop(held);
        table.behind(number).for_each(|rank| queue.ops.wait(table.words.address(Table::ready(rank)), number));
        queue.flush()?;
        joint.latch = Some(table.words.address(0));
        // SAFETY: every rank vouches for its seat, and its stream stays in the call unless the latch is revoked.
        unsafe { joint.launch(queue.current, queue.stream) }?;
        table.answer().store(2 * number, Release);
        Ok(())
    }

    unsafe fn follow(&self, queue: &mut Queue<'_>, work: &Work<'_>, own: Part) -> Result<()> {
        let (table, call, rank) = (&*self.shared.table, work.signature, self.context.rank());
        let (number, member, is_clear) = (number(&call), &table.members[rank], self.is_clear(queue)?);
        if is_clear {
            table.words.get(Table::ready(rank)).store(number, Release);
        } else {
            queue.ops.write(table.words.address(Table::ready(rank)), number);
            queue.flush()?;
        }
        let met = self.context.health.check().and_then(|()| {
            *lock(&member.offer) = Some(Offer { call, seat: own.seat, is_clear });
            member.offered.store(number, Release);
            let leader = || (table.answer().load(Acquire) / 2 < number).then_some(0).into_iter();
            wait_for_threads(&self.context, &work.patience, leader)
        });
        if let Err(mut cause) = met {
            // Rank 0 is not at fault for waiting for others.
            if let Cause::Late { ranks, .. } = &mut cause
                && table.absent(number).next().is_some()
            {
                *ranks = table.absent(number).collect();
            }
            self.fail(call, cause);
            *lock(&member.offer) = None;
        }
        if table.answer().load(Acquire) != 2 * number + 1 {
            queue.ops.wait(table.words.address(0) + std::mem::offset_of!(Latch, finished) as u64, number);
            queue.flush()?;
            // SAFETY: the caller's promise, and that wait ends only after the kernel has, or has been revoked.
            return unsafe { own.settle(queue.current, queue.stream) };
        }
        let start = Instant::now();
        let is_brief = own.bytes <= BRIEF_CALL && !self.context.peers.is_crowded(rank);
        while self.board.done() < queue.number {
            if !is_brief || start.elapsed() > BRIEF_WAIT {
                queue.ops.wait(self.board.done_address(), queue.number);
                return queue.flush();
            }
            std::hint::spin_loop();
        }
        Ok(())
    }

    /// The error surfaces later, as that of any queued call does.
    #[cold]
    fn fail(&self, call: Signature, cause: Cause) {
        self.context.health.report(Some(call), cause);
        self.board.stop();
    }
}
