//! The thread that keeps device calls to their deadlines, and ends their waits after a failure.
//!
//! It never calls the driver while a call is pending: a thread that queues work behind a stuck stream can
//! block in the driver and hold its locks.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use oxcl_core::{CallKind, Cause, Signature, lock};
use oxcl_cuda::Trouble;

use super::events::Lookout;
use super::timeline::Shared;
use crate::Work;

const TICK: Duration = Duration::from_millis(2);
/// Idle ticks before it sleeps for good. Until then, a call need not wake it.
const IDLE_TICKS: u32 = 25;
/// The tick while nothing is queued, but graphs may be running or a thread waits on the host.
const GRAPH_TICK: Duration = Duration::from_millis(50);
/// How long to wait for the watchdog to say why a peer has failed, when a kernel has only seen that it has.
const NEWS: Duration = Duration::from_secs(1);

/// Something that makes streams wait for other ranks. No method may block, or call the CUDA driver.
pub trait Watched: Send + Sync {
    /// Fails if it has gone wrong in the background.
    fn check(&self) -> Result<(), Cause> {
        Ok(())
    }

    /// The other ranks that the oldest unfinished call waits for here, if any. `None` if this keeps the
    /// call's deadline itself just now.
    fn awaited(&self, call: &Signature) -> Option<Vec<usize>>;

    /// Ends every wait. It is called over and over from a failure until the device is done.
    fn release(&self) {}
}

/// Reports what a kernel has found.
fn diagnose(shared: &Shared) {
    let (status, health, rank) = (shared.board.status(), &shared.context.health, shared.context.rank());
    let number = status.call.load(SeqCst);
    if number == 0 || health.has_failed() {
        return;
    }
    let mut state = lock(&shared.state);
    let since = *state.stopped.get_or_insert_with(Instant::now);
    let call = state.entries.iter().find(|entry| entry.number == number).map(|entry| entry.call);
    drop(state);
    let (peer, trouble) = (status.peer.load(SeqCst) as usize, status.trouble.load(SeqCst));
    let theirs = status.signature.each_ref().map(|word| word.load(SeqCst));
    let cause = if trouble == Trouble::Poisoned as u64 {
        if since.elapsed() < NEWS {
            return;
        }
        Cause::broken(peer, "it has failed, and its data cannot be trusted")
    } else {
        let mut ours = call.map_or(theirs, |call| call.to_words());
        ours[1] = status.expected_count.load(SeqCst);
        Work::refusal(rank, ours, peer, theirs)
    };
    health.report(call, cause);
}

/// When the device last got further or was given work, and how far it had come.
struct Progress {
    marks: [u64; 3],
    since: Instant,
}

fn enforce_deadline(
    shared: &Shared,
    (call, timeout, since): (Signature, Duration, Instant),
    watched: &[Arc<dyn Watched>],
) -> Result<(), Cause> {
    watched.iter().try_for_each(|watched| watched.check())?;
    let waited = since.elapsed();
    // The watchdog knows only which collectives a dead rank has missed, and NCCL need not notice at all.
    if matches!(call.kind, CallKind::Send | CallKind::Recv)
        && waited > NEWS
        && let Some(dead @ Cause::Dead { .. }) = shared.context.health.loss(NEWS)
    {
        let mut awaited = watched.iter().filter_map(|watched| watched.awaited(&call)).flatten();
        if awaited.any(|rank| dead.ranks().contains(&rank)) {
            return Err(dead);
        }
    }
    if waited < timeout {
        return Ok(());
    }
    let awaited: Option<Vec<_>> = watched.iter().map(|watched| watched.awaited(&call)).collect();
    let Some(mut ranks) = awaited.map(|lists| lists.concat()) else { return Ok(()) };
    // If nothing waits for a peer, then earlier work holds up this rank's own stream.
    ranks.extend(ranks.is_empty().then(|| shared.context.rank()));
    ranks.sort_unstable();
    ranks.dedup();
    Err(Cause::Late { ranks, waited: timeout })
}

/// Any dead rank may be holding up a replay of a graph, which nothing tells of, or a long wait on the host.
fn watch_blindly(shared: &Shared, watched: &[Arc<dyn Watched>]) -> Result<(), Cause> {
    match shared.context.health.loss(NEWS) {
        Some(dead @ Cause::Dead { .. }) => Err(dead),
        _ => watched.iter().try_for_each(|watched| watched.check()),
    }
}

pub(super) fn run(shared: Arc<Shared>) {
    let (board, health) = (&shared.board, &shared.context.health);
    let mut progress = Progress { marks: [0; 3], since: Instant::now() };
    let (mut watched, mut idle_ticks, mut lookout, mut was_idle) = (Vec::new(), 0, None, true);
    loop {
        let marks = board.marks();
        if marks != progress.marks {
            (progress, idle_ticks) = (Progress { marks, since: Instant::now() }, 0);
            shared.context.note_device_progress();
        }
        diagnose(&shared);
        let failed = board.status().failed.load(SeqCst) != 0;

        let mut state = lock(&shared.state);
        while state.entries.pop_front_if(|entry| entry.number <= marks[0]).is_some() {}
        watched.clone_from(&state.watched);
        let (oldest, closed, has_graphs) = (state.entries.front().copied(), state.closed, state.has_graphs);
        let on_host = state.on_host;
        let stopped = failed.then(|| *state.stopped.get_or_insert_with(Instant::now));
        // Under the lock, so that whoever adds the next entry sees it.
        let parks = oldest.is_none() && idle_ticks >= IDLE_TICKS;
        shared.parked.store(parks, Relaxed);
        drop(state);

        // A deadline starts here, which spares each call a look at the clock.
        if std::mem::replace(&mut was_idle, oldest.is_none()) {
            progress.since = Instant::now();
        }
        let wait = oldest.map(|oldest| (oldest.call, oldest.timeout, progress.since)).or(on_host);
        let is_blind = has_graphs || on_host.is_some_and(|(.., since)| since.elapsed() > NEWS);
        if oldest.is_some_and(|oldest| oldest.ends_in_event) {
            // If no thread can be started now, the next tick tries again.
            lookout = lookout.or_else(|| Lookout::start(shared.clone()).ok());
            lookout.iter().for_each(Lookout::ask);
        }
        if health.has_failed() {
            // The thread that failed it may not have got that far.
            board.stop();
            board.status().hold.store(0, SeqCst);
        }
        if failed {
            watched.iter().for_each(|watched| watched.release());
        } else if let Some(wait) = wait
            && let Err(cause) = enforce_deadline(&shared, wait, &watched)
        {
            health.report(oldest.map(|oldest| oldest.call), cause);
        } else if is_blind && let Err(cause) = watch_blindly(&shared, &watched) {
            health.report(None, cause);
        }
        match oldest {
            None if closed => break,
            None if parks && (has_graphs || on_host.is_some()) => std::thread::park_timeout(GRAPH_TICK),
            None if parks => std::thread::park(),
            // A stream that never drains, as after a crash of its context, should cost little.
            _ => std::thread::park_timeout(
                stopped.map_or(TICK, |at| (at.elapsed() / 16).clamp(TICK, 50 * TICK)),
            ),
        }
        idle_ticks = if oldest.is_none() { idle_ticks.saturating_add(1) } else { 0 };
    }
    lookout.into_iter().for_each(Lookout::stop);
    let mut state = lock(&shared.state);
    let resources = (std::mem::take(&mut state.watched), std::mem::take(&mut state.kept));
    drop(state);
    drop((watched, resources));
    shared.context.drop_timers();
}
