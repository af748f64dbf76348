//! The `nccl` backend: NVIDIA's library runs the call, and oxcl keeps its order, its deadline and its errors.

mod enqueue;
mod session;

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use oxcl_core::settings::Config;
use oxcl_cuda::{Allocation, OwnedStream};
use oxcl_engine::Work;
use oxcl_engine::device::{Admitted, Gathering, Timeline};
use oxcl_engine::p2p::Transfer;
use oxcl_engine::wait::Patience;
use oxcl_nccl_sys::{Comm, Nccl, Status, UniqueId, Version};

use self::enqueue::Enqueue;
pub(crate) use self::enqueue::Op;
pub(crate) use self::session::Handle;
use self::session::Session;
use super::device::load_nccl;
use crate::builder::Origin;
use crate::store::Store;
use crate::{Backend, CallKind, Cause, DataType, OpKind, Signature};

const FIRST_WITH_FP8: Version = Version(22400);
/// `NCCL_SPLIT_NOCOLOR`
const NO_COLOR: c_int = -1;

/// What NCCL can do on every rank.
#[derive(Debug, Clone, Copy)]
pub(super) struct Abilities(u8);

impl Abilities {
    const LOADS: u8 = 1;
    const REDUCES_FP8: u8 = 2;
    const SPLITS: u8 = 4;

    /// Asks all ranks, inside the collective `work`.
    pub fn of_all_ranks(timeline: &Timeline, work: &Work<'_>) -> Result<Self, Cause> {
        let own = match load_nccl(&timeline.context().config) {
            Ok(nccl) => {
                let reduces_fp8 = nccl.version >= FIRST_WITH_FP8 && timeline.device().generation() >= 9;
                Self::LOADS
                    | if reduces_fp8 { Self::REDUCES_FP8 } else { 0 }
                    | if nccl.ncclCommSplit.is_some() { Self::SPLITS } else { 0 }
            }
            Err(error) => {
                oxcl_core::info!("device calls go to the native backend, because {error}");
                0
            }
        };
        let all = Gathering::new(timeline.context(), "nccl abilities", work)?.share([own])?;
        Ok(Self(all.iter().fold(own, |common, [theirs]| common & theirs)))
    }

    /// Whether NCCL has this call. `is_named` says that the user has asked for NCCL.
    #[inline]
    pub fn cover(self, call: &Signature, is_named: bool) -> bool {
        let needed = match call.op {
            // Nothing would check that the two ranks of a pair give the same count.
            _ if call.is_pairwise() && !is_named => return false,
            Some(OpKind::BitAnd | OpKind::BitOr | OpKind::BitXor) => return false,
            Some(_) if matches!(call.dtype, DataType::F8E4M3 | DataType::F8E5M2) => Self::REDUCES_FP8,
            _ => Self::LOADS,
        };
        self.0 & needed != 0
    }

    pub fn split(self) -> bool {
        self.0 & Self::SPLITS != 0
    }
}

/// The call that names a group of `calls` in errors: its first collective, or else its first send or receive.
/// If the group has several peers, that is one from any rank, so that none is blamed alone.
pub(super) fn stand_in_for(mut calls: impl Iterator<Item = Signature>) -> Signature {
    let is_transfer = |call: &Signature| matches!(call.kind, CallKind::Send | CallKind::Recv);
    let first = calls.next().expect("a group that is queued has a call");
    calls.fold(first, |mut chosen, call| {
        if is_transfer(&chosen) && !is_transfer(&call) {
            return call;
        }
        if is_transfer(&chosen) && chosen.root != call.root {
            (chosen.kind, chosen.root) = (CallKind::Recv, Signature::ANY_RANK);
        }
        chosen
    })
}

/// Rank 0's new id, on every rank. It goes through the store, unless that is gone, as it may be after a shrink.
fn agree_on_id(
    nccl: &Nccl,
    timeline: &Timeline,
    origin: &Origin,
    work: &Work<'_>,
) -> Result<UniqueId, Cause> {
    const IN_THE_STORE: [u8; 128] = [0; 128];
    let (context, mut id) = (timeline.context(), UniqueId(IN_THE_STORE));
    let own_fault = |problem: String| Cause::broken(context.rank(), problem);
    let place = origin
        .store
        .as_ref()
        .map(|(store, prefix)| (store, format!("{prefix}nccl/{:x}", context.peers.id())));
    let mut offer = IN_THE_STORE;
    if context.rank() == 0 {
        // SAFETY: `id` is a valid place for the answer.
        let status = unsafe { (nccl.ncclGetUniqueId)(&mut id) };
        if status != Status::SUCCESS {
            return Err(own_fault(format!("ncclGetUniqueId failed: {}", nccl.describe(status))));
        }
        // Reading it back shows that the store has it, since a write gets no answer.
        let stored = |(store, key): &(&Arc<dyn Store>, String)| {
            store.set(key, &id.0).and_then(|()| store.get(key, work.patience.timeout)).is_ok()
        };
        offer = if place.as_ref().is_some_and(stored) { IN_THE_STORE } else { id.0 };
    }
    // This wait, unlike one in the store, ends when the communicator fails.
    let mut gathering = Gathering::new(context, "nccl id", work)?;
    let offered = gathering.share(offer)?[0];
    let Some((store, key)) = place.filter(|_| offered == IN_THE_STORE) else { return Ok(UniqueId(offered)) };
    let bytes = store.get(&key, work.patience.timeout).map_err(|error| own_fault(error.to_string()))?;
    // The key can go once all have read it.
    gathering.share([0])?;
    if context.rank() == 0 {
        _ = store.delete(&key);
    }
    bytes.try_into().map(UniqueId).map_err(|_| own_fault("the store holds a damaged NCCL id".to_owned()))
}

pub(super) struct NcclBackend {
    session: Arc<Session>,
    /// NCCL has no barrier, and drops empty calls, so a barrier sums this byte, on this stream.
    token: (Allocation, Admitted),
    /// The calls that the next flush queues, their streams, and the longest of their timeouts.
    held: Vec<Op>,
    streams: Vec<Admitted>,
    timeout: Duration,
    /// By kind and peer, the number of the next send or receive.
    numbers: HashMap<(CallKind, u32), u64>,
}

impl NcclBackend {
    /// Makes NCCL's communicator, inside the collective `work`.
    pub fn new(timeline: &Timeline, origin: &Origin, work: &Work<'_>) -> Result<Self, Cause> {
        let context = timeline.context();
        let (rank, ranks) = (context.rank() as c_int, context.peers.size() as c_int);
        let nccl = load_nccl(&context.config).map_err(|error| Cause::broken(context.rank(), error))?;
        let id = agree_on_id(nccl, timeline, origin, work)?;
        let handle = Handle::make(nccl, timeline, &context.config, work.patience, move |comm, config| {
            // SAFETY: both pointers are valid for the call.
            Ok(unsafe {
                match nccl.ncclCommInitRankConfig {
                    Some(join) => join(comm, ranks, id, rank, config),
                    None => (nccl.ncclCommInitRank)(comm, ranks, id, rank),
                }
            })
        })?;
        Self::around(handle, timeline)
    }

    /// Takes over a communicator of the same ranks as the timeline's.
    pub fn around(handle: Handle, timeline: &Timeline) -> Result<Self, Cause> {
        let own_fault = |error| Cause::broken(timeline.context().rank(), error);
        let stream = OwnedStream::new(timeline.device()).map_err(own_fault)?;
        let on = Admitted::new(*stream).map_err(own_fault)?;
        Ok(Self {
            token: (Allocation::new(Arc::new(stream), 1).map_err(own_fault)?, on),
            session: Session::open(handle, timeline),
            held: Vec::new(),
            streams: Vec::new(),
            timeout: Duration::ZERO,
            numbers: HashMap::new(),
        })
    }

    /// This rank's part of a split, if it gives a color. `config` is that of the new communicator.
    pub fn split(
        &self,
        timeline: &Timeline,
        color_and_key: Option<(c_int, c_int)>,
        config: &Config,
        patience: Patience,
    ) -> Result<Option<Handle>, Cause> {
        let (parent, nccl) = (self.session.clone(), self.session.nccl);
        let Some(split) = nccl.ncclCommSplit else { return Ok(None) };
        let (color, key) = color_and_key.unwrap_or((NO_COLOR, 0));
        let handle = Handle::make(nccl, timeline, config, patience, move |child, config| {
            // SAFETY: both pointers are valid until the call has ended, and the session vouches for `comm`.
            parent.call(|_, comm| unsafe { split(comm, color, key, child, config) })
        })?;
        Ok(color_and_key.map(|_| handle))
    }

    /// Lets `call` use the communicator for up to `timeout`. What it returns is its own affair.
    pub fn lend(
        &self,
        timeline: &mut Timeline,
        what: &str,
        timeout: Duration,
        call: impl FnOnce(&Nccl, Comm) -> Status,
    ) -> Result<Status, Cause> {
        oxcl_core::debug!("passing {what} on to NCCL");
        // It may wait for every rank, as the registration of a window does.
        let mut like = Signature::new(CallKind::Barrier, DataType::U8, 0);
        like.backend = Backend::Nccl;
        timeline.on_host(like, timeout, || self.session.call(call))
    }

    /// The signature of `transfer`, as the next of its kind with its peer.
    pub fn number(&mut self, transfer: &Transfer) -> Signature {
        let mut call = transfer.signature(0);
        let next = self.numbers.entry((call.kind, call.root)).or_default();
        (call.seq, call.device, call.backend) = (*next, true, Backend::Nccl);
        *next += 1;
        call
    }

    /// Holds `op` for the next flush.
    ///
    /// # Safety
    /// Its stream lasts until then, its buffers until the stream has run it, and [`Abilities::cover`] holds.
    #[inline]
    pub unsafe fn add(&mut self, op: Op, on: Admitted, timeout: Duration) {
        self.held.push(op);
        on.join(&mut self.streams);
        self.timeout = self.timeout.max(timeout);
    }

    /// Holds a call that ends on no rank before all have made it.
    pub fn add_barrier(&mut self, work: &Work<'_>) {
        let token = self.token.0.address() as *mut u8;
        let op = Op::collective(&Work { input: token, output: token, ..*work }, None, 0);
        // SAFETY: a barrier touches one byte of each buffer, and the token is freed in its stream's order.
        unsafe { self.add(op, self.token.1, work.patience.timeout) };
    }

    /// Queues the calls that are held, as one group on the stream of the first.
    #[inline]
    pub fn flush(&mut self, timeline: &mut Timeline) -> Result<(), Cause> {
        if self.held.is_empty() {
            return Ok(());
        }
        let outcome = timeline.context().health.check().and_then(|()| self.queue(timeline));
        self.held.clear();
        self.streams.clear();
        self.timeout = Duration::ZERO;
        outcome
    }

    #[inline]
    fn queue(&mut self, timeline: &mut Timeline) -> Result<(), Cause> {
        let Self { session, held, streams, timeout, .. } = self;
        let (rank, ranks) = (timeline.context().rank(), timeline.context().peers.size());
        let (own_fault, stream) = (|error| Cause::broken(rank, error), streams[0].stream);
        let call = stand_in_for(held.iter().map(|op| op.call));
        let body = || {
            // SAFETY: whoever added a call vouches for its buffers and stream, and the session for `comm`.
            let status = unsafe {
                held.iter_mut().try_for_each(|op| op.copy_input(stream, ranks)).map_err(own_fault)?;
                session.call(|nccl, comm| {
                    Enqueue { nccl, comm, stream, rank, ranks, is_in_progress: false }.all(held)
                })
            };
            held.iter().try_for_each(|op| op.free_copy(stream)).map_err(own_fault)?;
            match status? {
                Status::SUCCESS => Ok(()),
                status => {
                    Err(session.blame(if held.len() > 1 { "a group" } else { call.kind.name() }, status))
                }
            }
        };
        let submit = || timeline.submit_foreign(streams[0], call, *timeout, body);
        streams[0].standing_for(&streams[1..], submit).map_err(own_fault)?
    }
}
