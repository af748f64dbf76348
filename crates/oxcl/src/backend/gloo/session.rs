//! Gloo's connections in use: every wait in them is watched, and ends with a cause.
//!
//! The thread that makes a call also waits in Gloo. Another thread nudges it now and then, and at once after
//! a failure, so that it looks up. A call that ends sooner pays nothing for this.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use oxcl_core::reduce::Reducer;
use oxcl_core::{lock, settings};
use oxcl_engine::p2p::{Carrier, Direction, Receipt, Transfer};
use oxcl_engine::wait::{INTERRUPT_INTERVAL, Patience};
use oxcl_engine::{Context, Work};
use oxcl_gloo::{Collective, Failure, Kind, Mesh, Message, Vigil};

use crate::{Backend, Cause, Error, Signature};

/// The most memory that a call works in. Longer calls take several turns.
pub(super) const TILE: usize = 8 << 20;
/// Gloo notices a peer's end without naming the peer. The watchdog has this long to do better.
const NEWS: Duration = Duration::from_secs(1);
/// How long a wait goes on after a rank's death. Gloo overlooks one that comes in the middle of a message.
const LAST_WORDS: Duration = Duration::from_millis(200);
/// The slot of a collective's own messages. Sends have the slots below it.
const COLLECTIVE: u32 = 1 << 31;

/// This rank's fault, unless it may stem from another rank and the watchdog soon says which.
pub(super) fn blame(context: &Context, what: &str, failure: &Failure) -> Cause {
    let start = Instant::now();
    loop {
        if let Some(cause) = context.health.check().err().or_else(|| death(context, Duration::ZERO)) {
            return cause;
        }
        if !matches!(failure, Failure::ConnectionLost(_)) || start.elapsed() > NEWS {
            return Cause::broken(context.rank(), format!("Gloo failed in {what}: {failure}"));
        }
        std::thread::sleep(NEWS / 500);
    }
}

fn death(context: &Context, age: Duration) -> Option<Cause> {
    context.health.loss(age).filter(|loss| matches!(loss, Cause::Dead { .. }))
}

/// Ends a wait inside Gloo as any other wait ends.
struct Watch<'a> {
    context: &'a Context,
    patience: Patience,
    since: Option<Instant>,
    cause: Option<Cause>,
}

impl<'a> Watch<'a> {
    fn over<T>(
        context: &'a Context,
        patience: Patience,
        what: &str,
        wait: impl FnOnce(&mut Self) -> Result<T, Failure>,
    ) -> Result<T, Cause> {
        let mut watch = Self { context, patience, since: None, cause: None };
        wait(&mut watch).map_err(|failure| watch.cause.unwrap_or_else(|| blame(context, what, &failure)))
    }

    fn look_up(&self, waited: Duration, awaited: &[u32]) -> Result<(), Cause> {
        self.context.health.check()?;
        self.patience.check_interrupt(self.context.rank())?;
        let awaited: BTreeSet<_> = awaited.iter().map(|&rank| rank as usize).collect();
        // Any other rank may have finished its part. But only the first deaths are listed, so that has a limit too.
        let grace = |death: &Cause| match death.ranks().iter().any(|rank| awaited.contains(rank)) {
            true => LAST_WORDS,
            false => self.context.config.get(&settings::PEER_TIMEOUT),
        };
        match death(self.context, LAST_WORDS).filter(|death| waited >= grace(death)) {
            Some(death) => Err(death),
            None if waited < self.patience.timeout => Ok(()),
            None => Err(Cause::Late { ranks: awaited.into_iter().collect(), waited: self.patience.timeout }),
        }
    }
}

impl Vigil for Watch<'_> {
    fn goes_on(&mut self, fresh: bool, awaited: &[u32]) -> bool {
        self.since.take_if(|_| fresh);
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        self.cause = self.look_up(waited, awaited).err();
        self.cause.is_none()
    }
}

/// A send or receive that Gloo carries. The message comes first, so that it is dropped before its receipt.
struct Parcel {
    message: Message,
    receipt: Receipt,
    call: Signature,
}

pub(super) struct Session {
    context: Arc<Context>,
    mesh: Arc<Mesh>,
    /// To the thread that waits for sends and receives, from the first of them on.
    courier: Mutex<Option<Sender<Parcel>>>,
}

/// The others hear why before they see the connections close.
fn fail(context: &Context, mesh: &Mesh, call: Signature, cause: Cause) {
    context.health.report(Some(call), cause);
    mesh.sever();
}

impl Session {
    pub fn start(context: &Arc<Context>, mesh: Mesh) -> Result<Arc<Self>, Cause> {
        let mesh = Arc::new(mesh);
        let watched = Arc::downgrade(&mesh);
        let nudger = oxcl_core::spawn("oxcl-gloo-watch", move || {
            while watched.upgrade().map(|mesh| mesh.nudge()).is_some() {
                std::thread::park_timeout(INTERRUPT_INTERVAL);
            }
        });
        let nudger = nudger.map_err(|error| Cause::broken(context.rank(), error))?.thread().clone();
        context.health.on_failure(move || nudger.unpark());
        Ok(Arc::new(Self { context: context.clone(), mesh, courier: Mutex::new(None) }))
    }

    pub fn fail(&self, call: Signature, cause: Cause) {
        fail(&self.context, &self.mesh, call, cause);
    }

    /// # Safety
    /// As for [`Mesh::post`].
    unsafe fn post(&self, is_send: bool, slot: u32, piece: Piece) -> Result<Message, Failure> {
        // SAFETY: the caller's promise.
        let message = unsafe { self.mesh.post(is_send, piece.peer, slot, piece.data, piece.bytes) }?;
        self.context.bytes_sent.fetch_add(if is_send { piece.bytes as u64 } else { 0 }, Relaxed);
        Ok(message)
    }

    /// Both ends of every parcel have been matched, so none waits for the program, and their order is no matter.
    fn start_courier(&self) -> Result<Sender<Parcel>, Error> {
        let (context, mesh, (sender, parcels)) = (self.context.clone(), self.mesh.clone(), mpsc::channel());
        // Whoever matched them keeps their deadlines.
        let patience = Patience { timeout: Duration::MAX, interrupt: None, background: true };
        oxcl_core::spawn("oxcl-gloo-carry", move || {
            for Parcel { message, receipt, call } in parcels.iter().filter(|_| !context.health.has_failed()) {
                match Watch::over(&context, patience, call.kind.name(), |watch| message.wait(watch)) {
                    Ok(()) => receipt.sign(),
                    Err(cause) => fail(&context, &mesh, call, cause),
                }
            }
        })?;
        Ok(sender)
    }
}

impl Carrier for Session {
    fn name(&self) -> Backend {
        Backend::Gloo
    }

    unsafe fn carry(&self, transfer: &Transfer, number: u64, receipt: Receipt) {
        let (context, call, mut courier) = (&self.context, transfer.signature(number), lock(&self.courier));
        let is_send = matches!(transfer.direction, Direction::To(_));
        let piece = Piece { peer: call.root as usize, data: transfer.data, bytes: transfer.bytes() };
        let start = || {
            let courier = match &mut *courier {
                Some(courier) => courier,
                none => {
                    none.insert(self.start_courier().map_err(|error| Cause::broken(context.rank(), error))?)
                }
            };
            // SAFETY: the two ends have been matched, and the parcel keeps the receipt while the message lives.
            let posted = unsafe { self.post(is_send, number as u32 % COLLECTIVE, piece) };
            let message = posted.map_err(|failure| blame(context, call.kind.name(), &failure))?;
            // The courier holds the receiver until this sender is dropped.
            _ = courier.send(Parcel { message, receipt, call });
            Ok(())
        };
        start().unwrap_or_else(|cause| self.fail(call, cause));
    }
}

/// Bytes for a peer, or the place for bytes from it.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub peer: usize,
    pub data: *mut u8,
    pub bytes: usize,
}

/// Memory that calls reuse, of at most a [`TILE`].
#[derive(Default)]
pub(super) struct Scratch(Vec<u64>);

/// One collective, on its way through Gloo.
pub(super) struct Caller<'a> {
    pub session: &'a Session,
    pub work: &'a Work<'a>,
    pub rank: usize,
    pub ranks: usize,
}

impl Caller<'_> {
    pub fn root(&self) -> usize {
        self.work.signature.root as usize
    }

    pub fn reserve(&self, Scratch(words): &mut Scratch, bytes: usize) -> Result<*mut u8, Cause> {
        let missing = bytes.div_ceil(8).saturating_sub(words.len());
        let lack = |_| Cause::broken(self.rank, Error::out_of_memory("scratch space", bytes));
        words.try_reserve_exact(missing).map_err(lack)?;
        words.resize(words.len() + missing, 0);
        Ok(words.as_mut_ptr().cast())
    }

    fn watched<T>(&self, wait: impl FnOnce(&mut Watch<'_>) -> Result<T, Failure>) -> Result<T, Cause> {
        Watch::over(&self.session.context, self.work.patience, self.work.signature.kind.name(), wait)
    }

    /// One of Gloo's collectives, unless it would move nothing.
    ///
    /// # Safety
    /// As for [`Mesh::run`].
    pub unsafe fn call(
        &self,
        kind: Kind,
        (input, output): (*const u8, *mut u8),
        bytes: usize,
        reducer: Option<(&Reducer, usize)>,
    ) -> Result<(), Cause> {
        if bytes == 0 && kind != Kind::Barrier {
            return Ok(());
        }
        let call = Collective { kind, root: self.root(), input, output, bytes, reducer };
        // SAFETY: the caller's promise.
        let sent = self.watched(|watch| unsafe { self.session.mesh.run(&call, watch) })?;
        self.session.context.bytes_sent.fetch_add(sent, Relaxed);
        Ok(())
    }

    /// Sends and receives all at once. Empty pieces, and this rank's own, are left out.
    ///
    /// # Safety
    /// As for [`Mesh::post`], for each piece.
    pub unsafe fn exchange(&self, sends: &[Piece], receives: &[Piece]) -> Result<(), Cause> {
        let all =
            receives.iter().map(|&piece| (false, piece)).chain(sends.iter().map(|&piece| (true, piece)));
        let all = all.filter(|(_, piece)| piece.bytes > 0 && piece.peer != self.rank);
        self.watched(|watch| {
            // SAFETY: the caller's promise, and no message outlives this.
            let posted = all.map(|(is_send, piece)| unsafe { self.session.post(is_send, COLLECTIVE, piece) });
            posted.collect::<Result<Vec<_>, _>>()?.into_iter().try_for_each(|message| message.wait(watch))
        })
    }
}
