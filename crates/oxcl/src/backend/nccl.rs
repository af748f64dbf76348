//! The `nccl` backend: NVIDIA's library runs the call, and oxcl keeps its order, its deadline and its errors.

mod session;

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use oxcl_cuda::{Allocation, OwnedStream, Stream};
use oxcl_engine::Work;
use oxcl_engine::device::{Gathering, Ticket, Timeline};
use oxcl_nccl_sys::{Comm, CudaStream, Nccl, RedOp, Status, UniqueId, Version};

use self::session::Session;
use super::device::load_nccl;
use crate::builder::Origin;
use crate::store::Store;
use crate::{Backend, CallKind, Cause, DataType, OpKind, ReduceOp, Signature};

const FIRST_WITH_FP8: Version = Version(22400);
/// `ncclScalarHostImmediate`
const FACTOR_ON_HOST: c_int = 1;

/// What NCCL can do on every rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Abilities {
    Missing,
    Basic,
    ReducesFp8,
}

impl Abilities {
    /// Asks all ranks, inside the collective `work`.
    pub fn of_all_ranks(timeline: &Timeline, work: &Work<'_>) -> Result<Self, Cause> {
        let own = match load_nccl(&timeline.context().config) {
            Ok(nccl) if nccl.version >= FIRST_WITH_FP8 && timeline.device().generation() >= 9 => {
                Self::ReducesFp8
            }
            Ok(_) => Self::Basic,
            Err(error) => {
                tracing::info!("device calls go to the native backend, because {error}");
                Self::Missing
            }
        };
        let all = Gathering::new(timeline.context(), "nccl abilities", work)?.share([own as u8])?;
        let least = all.iter().map(|&[code]| code).min();
        Ok([Self::Basic, Self::ReducesFp8]
            .into_iter()
            .find(|&level| Some(level as u8) == least)
            .unwrap_or(Self::Missing))
    }

    /// Whether NCCL has this call.
    pub fn cover(self, call: &Signature) -> bool {
        let needed = match call.op {
            _ if call.uneven => return false,
            Some(OpKind::BitAnd | OpKind::BitOr | OpKind::BitXor) => return false,
            // The factor of a narrow float may be an `f32`, which NCCL does not take.
            Some(OpKind::PreMulSum) if call.dtype != call.dtype.accumulator() => return false,
            Some(_) if matches!(call.dtype, DataType::F8E4M3 | DataType::F8E5M2) => Self::ReducesFp8,
            _ => Self::Basic,
        };
        self >= needed
    }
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
    /// NCCL has no barrier, and drops empty calls, so a barrier sums this byte.
    token: Allocation,
}

impl NcclBackend {
    /// Makes NCCL's communicator, inside the collective `work`.
    pub fn new(timeline: &Timeline, origin: &Origin, work: &Work<'_>) -> Result<Self, Cause> {
        let context = timeline.context();
        let own_fault = |error| Cause::broken(context.rank(), error);
        let nccl = load_nccl(&context.config).map_err(own_fault)?;
        let stream = OwnedStream::new(timeline.device()).map_err(own_fault)?;
        let token = Allocation::new(Arc::new(stream), 1).map_err(own_fault)?;
        let id = agree_on_id(nccl, timeline, origin, work)?;
        Ok(Self { session: Session::open(nccl, id, timeline, work.patience)?, token })
    }

    /// # Safety
    /// As for [`DeviceExecutor::run`](oxcl_engine::device::DeviceExecutor::run), and [`Abilities::cover`] holds.
    pub unsafe fn run(
        &self,
        timeline: &mut Timeline,
        stream: Stream,
        work: &Work<'_>,
    ) -> Result<Ticket, Cause> {
        let (rank, ranks) = (timeline.context().rank(), timeline.context().peers.size());
        let mut call = work.signature;
        (call.backend, call.algorithm) = (Backend::Nccl, None);
        timeline.submit(stream, call, work.patience.timeout, |queue| {
            queue.flush().map_err(|error| Cause::broken(rank, error))?;
            self.session.call(call.kind.name(), |nccl, comm| {
                // SAFETY: the caller vouches for the buffers and the stream, and the session for `comm`.
                unsafe { Enqueue { nccl, comm, stream: stream.raw(), work, rank, ranks }.collective() }
            })
        })
    }

    /// Returns when all ranks have called.
    pub fn barrier(&self, timeline: &mut Timeline, work: &Work<'_>) -> Result<(), Cause> {
        let token = self.token.address() as *mut u8;
        // SAFETY: a barrier touches one byte of each buffer, and the token is freed in its stream's order.
        let ticket = unsafe {
            self.run(timeline, ***self.token.stream(), &Work { input: token, output: token, ..*work })
        }?;
        ticket.wait(work.patience).or_else(|_| timeline.context().health.check())
    }
}

fn accepted(status: Status) -> Result<(), Status> {
    if matches!(status, Status::SUCCESS | Status::IN_PROGRESS) { Ok(()) } else { Err(status) }
}

/// One call, on its way into NCCL.
struct Enqueue<'a> {
    nccl: &'a Nccl,
    comm: Comm,
    stream: CudaStream,
    work: &'a Work<'a>,
    rank: usize,
    ranks: usize,
}

impl Enqueue<'_> {
    /// # Safety
    /// `comm`, `stream` and the buffers of `work` are valid.
    unsafe fn collective(&self) -> Result<(), Status> {
        let Self { nccl, comm, stream, work, .. } = *self;
        let (call, input, output) = (work.signature, work.input.cast(), work.output.cast());
        // Calls that only move data move bytes, which every release and GPU can.
        let (bytes, byte) = (call.count as usize * call.dtype.size(), oxcl_nccl_sys::DataType::UINT8);
        let root = call.root as usize;
        // SAFETY: the request was checked, so each buffer has as many elements as NCCL takes it to have.
        unsafe {
            match call.kind {
                CallKind::Barrier => {
                    accepted((nccl.ncclAllReduce)(input, output, 1, byte, RedOp::SUM, comm, stream))
                }
                CallKind::Broadcast => {
                    accepted((nccl.ncclBroadcast)(input, output, bytes, byte, root as c_int, comm, stream))
                }
                CallKind::AllGather => {
                    accepted((nccl.ncclAllGather)(input, output, bytes, byte, comm, stream))
                }
                CallKind::AllToAll => self.exchange(bytes, |_, _| true),
                CallKind::Gather => self.exchange(bytes, |_, to| to == root),
                CallKind::Scatter => self.exchange(bytes, |from, _| from == root),
                _ => self.reduction(),
            }
        }
    }

    unsafe fn reduction(&self) -> Result<(), Status> {
        let Self { nccl, comm, stream, work, .. } = *self;
        let (call, input, output) = (work.signature, work.input.cast(), work.output.cast());
        // Our types, and our first five ops, are numbered as NCCL's.
        let (count, dtype) = (call.count as usize, oxcl_nccl_sys::DataType(call.dtype as c_int));
        let mut op = RedOp(work.op.kind() as c_int);
        // SAFETY: as in `collective`. NCCL copies the factor at once, and the op when the call is queued.
        unsafe {
            if let ReduceOp::PreMulSum(factor) = work.op {
                let factor = factor.bytes().as_ptr().cast_mut().cast();
                accepted((nccl.ncclRedOpCreatePreMulSum)(&mut op, factor, dtype, FACTOR_ON_HOST, comm))?;
            }
            accepted(match call.kind {
                CallKind::Reduce => {
                    (nccl.ncclReduce)(input, output, count, dtype, op, call.root as c_int, comm, stream)
                }
                CallKind::ReduceScatter => {
                    (nccl.ncclReduceScatter)(input, output, count, dtype, op, comm, stream)
                }
                _ => (nccl.ncclAllReduce)(input, output, count, dtype, op, comm, stream),
            })?;
            if let ReduceOp::PreMulSum(_) = work.op {
                accepted((nccl.ncclRedOpDestroy)(op, comm))?;
            }
        }
        Ok(())
    }

    /// Moves a part of `bytes` between each pair that `flows`, as NCCL's own all-to-all, gather and scatter do
    /// in the releases that have them.
    unsafe fn exchange(&self, bytes: usize, flows: impl Fn(usize, usize) -> bool) -> Result<(), Status> {
        let Self { nccl, comm, stream, work, rank, ranks } = *self;
        let (size, byte) = (work.signature.dtype.size(), oxcl_nccl_sys::DataType::UINT8);
        // SAFETY: as in `collective`. The group is ended whatever happens inside it.
        unsafe {
            accepted((nccl.ncclGroupStart)())?;
            let queued = (0..ranks).try_for_each(|peer| {
                let input: *const c_void =
                    work.input.wrapping_add(work.input_layout.span(peer as u32).offset * size).cast();
                let output =
                    work.output.wrapping_add(work.output_layout.span(peer as u32).offset * size).cast();
                if flows(rank, peer) {
                    accepted((nccl.ncclSend)(input, bytes, byte, peer as c_int, comm, stream))?;
                }
                if flows(peer, rank) {
                    accepted((nccl.ncclRecv)(output, bytes, byte, peer as c_int, comm, stream))?;
                }
                Ok(())
            });
            queued.and(accepted((nccl.ncclGroupEnd)()))
        }
    }
}

#[cfg(test)]
mod tests {
    use oxcl_nccl_sys::DataType as Theirs;

    use super::*;

    #[test]
    fn types_and_ops_are_numbered_as_in_nccl() {
        let types =
            [DataType::I8, DataType::U64, DataType::F16, DataType::F64, DataType::BF16, DataType::F8E5M2];
        let theirs = [
            Theirs::INT8,
            Theirs::UINT64,
            Theirs::FLOAT16,
            Theirs::FLOAT64,
            Theirs::BFLOAT16,
            Theirs::FLOAT8_E5M2,
        ];
        assert_eq!(types.map(|dtype| Theirs(dtype as c_int)), theirs);
        let ops = [OpKind::Sum, OpKind::Product, OpKind::Max, OpKind::Min, OpKind::Avg];
        assert_eq!(
            ops.map(|op| RedOp(op as c_int)),
            [RedOp::SUM, RedOp::PROD, RedOp::MAX, RedOp::MIN, RedOp::AVG]
        );
    }
}
