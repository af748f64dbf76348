//! How each of our calls is spelt in NCCL's.

use std::ffi::{c_int, c_void};

use oxcl_cuda::Stream;
use oxcl_engine::Work;
use oxcl_nccl_sys::{Comm, CudaStream, DataType as Theirs, Nccl, RedOp, Status};
use oxcl_schedule::Span;

use crate::{Backend, CallKind, DataType, F8E4M3, F8E5M2, ReduceOp, Result, Scalar, Signature, bf16, f16};

/// `ncclScalarDevice` and `ncclScalarHostImmediate`
const FACTOR_ON_DEVICE: c_int = 0;
const FACTOR_ON_HOST: c_int = 1;
/// Calls that only move data move bytes, which every release and GPU can.
const BYTE: Theirs = Theirs::UINT8;

/// `ncclGather` or `ncclScatter`
type Rooted =
    unsafe extern "C" fn(*const c_void, *mut c_void, usize, Theirs, c_int, Comm, CudaStream) -> Status;

/// One call, on its way into NCCL.
pub(crate) struct Op {
    pub call: Signature,
    op: ReduceOp,
    factor_at: Option<u64>,
    input: usize,
    output: usize,
    /// In an uneven call, each rank's part of the input and of the output.
    parts: Vec<[Span; 2]>,
    /// Whether `input` is a copy, which has to be freed.
    is_copied: bool,
}

impl Op {
    #[inline]
    pub fn collective(work: &Work<'_>, factor_at: Option<u64>, ranks: usize) -> Self {
        let mut call = work.signature;
        (call.backend, call.algorithm) = (Backend::Nccl, None);
        let parts = |rank| [work.input_layout.span(rank), work.output_layout.span(rank)];
        let parts = if call.uneven { (0..ranks as u32).map(parts).collect() } else { Vec::new() };
        let (input, output) = (work.input as usize, work.output as usize);
        Self { call, op: work.op, factor_at, input, output, parts, is_copied: false }
    }

    pub fn transfer(call: Signature, data: *mut u8) -> Self {
        let (input, output) = (data as usize, data as usize);
        Self { call, op: ReduceOp::Sum, factor_at: None, input, output, parts: Vec::new(), is_copied: false }
    }

    /// The address and length in elements of `rank`'s part of the input (side 0) or the output (side 1).
    fn part(&self, side: usize, rank: usize) -> (*mut c_void, usize) {
        let len = self.call.count as usize;
        let is_cut = self.call.kind != [CallKind::Gather, CallKind::Scatter][side];
        let even = Span { offset: if is_cut { rank * len } else { 0 }, len };
        let Span { offset, len } = self.parts.get(rank).map_or(even, |parts| parts[side]);
        (([self.input, self.output][side] + offset * self.call.dtype.size()) as *mut _, len)
    }

    /// NCCL's all-to-all does not work in place, so such a call reads a copy of its input.
    ///
    /// # Safety
    /// Its buffers are valid in the order of `stream`.
    #[inline]
    pub unsafe fn copy_input(&mut self, stream: Stream, ranks: usize) -> Result<()> {
        let is_in_place = |rank| self.part(0, rank) == self.part(1, rank) && self.part(0, rank).1 > 0;
        if self.call.kind != CallKind::AllToAll || self.input != self.output || !(0..ranks).any(is_in_place) {
            return Ok(());
        }
        let parts: Vec<_> = (0..ranks).map(|rank| self.part(0, rank)).collect();
        let (size, mut offset) = (self.call.dtype.size(), 0);
        self.input = stream.allocate(parts.iter().map(|(_, len)| len * size).sum())? as usize;
        self.is_copied = true;
        for (rank, (from, len)) in parts.into_iter().enumerate() {
            // SAFETY: the part is the caller's, and the copy has room for all parts.
            unsafe { stream.copy((self.input + offset * size) as u64, from as u64, len * size) }?;
            self.parts.get_mut(rank).into_iter().for_each(|[input, _]| input.offset = offset);
            offset += len;
        }
        Ok(())
    }

    /// Frees what [`Op::copy_input`] took, after the work that `stream` has now.
    #[inline]
    pub fn free_copy(&self, stream: Stream) -> Result<()> {
        // SAFETY: the copy is ours, and only the call that was just queued uses it.
        if self.is_copied { unsafe { stream.free(self.input as u64) } } else { Ok(()) }
    }
}

/// NCCL takes a factor only in the type of the elements.
fn narrowed(factor: Scalar, dtype: DataType) -> Scalar {
    let wide = factor.bytes().try_into().ok().filter(|_| factor.dtype() != dtype).map(f32::from_ne_bytes);
    match (wide, dtype) {
        (Some(wide), DataType::F16) => f16::from_f32(wide).into(),
        (Some(wide), DataType::BF16) => bf16::from_f32(wide).into(),
        (Some(wide), DataType::F8E4M3) => F8E4M3::from_f32(wide).into(),
        (Some(wide), DataType::F8E5M2) => F8E5M2::from_f32(wide).into(),
        _ => factor,
    }
}

/// Makes calls, and remembers whether a communicator that does not block has yet to finish queueing one.
pub(super) struct Enqueue<'a> {
    pub nccl: &'a Nccl,
    pub comm: Comm,
    pub stream: Stream,
    pub rank: usize,
    pub ranks: usize,
    pub is_in_progress: bool,
}

type Outcome = Result<(), Status>;

impl Enqueue<'_> {
    /// Queues `ops`, as one group if there are several.
    ///
    /// # Safety
    /// `comm`, `stream` and the buffers of every op are valid.
    #[inline]
    pub unsafe fn all(mut self, ops: &[Op]) -> Status {
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            match ops {
                [op] => self.one(op),
                _ => self.grouped(|this| ops.iter().try_for_each(|op| this.one(op))),
            }
        };
        outcome.err().unwrap_or(if self.is_in_progress { Status::IN_PROGRESS } else { Status::SUCCESS })
    }

    #[inline]
    fn note(&mut self, status: Status) -> Outcome {
        self.is_in_progress |= status == Status::IN_PROGRESS;
        if matches!(status, Status::SUCCESS | Status::IN_PROGRESS) { Ok(()) } else { Err(status) }
    }

    fn grouped(&mut self, body: impl FnOnce(&mut Self) -> Outcome) -> Outcome {
        // SAFETY: neither takes an argument, and the group is ended whatever happens inside it.
        unsafe {
            self.note((self.nccl.ncclGroupStart)())?;
            body(self).and(self.note((self.nccl.ncclGroupEnd)()))
        }
    }

    #[inline]
    unsafe fn one(&mut self, op: &Op) -> Outcome {
        let (nccl, comm, stream, call) = (self.nccl, self.comm, self.stream.raw(), &op.call);
        let (input, output) = (op.input as *const c_void, op.output as *mut c_void);
        let (size, root) = (call.dtype.size(), call.root as c_int);
        let bytes = (call.count as usize).wrapping_mul(size);
        // SAFETY: the request was checked, so each buffer has as many elements as NCCL takes it to have.
        unsafe {
            let status = match (call.kind, call.uneven) {
                (kind, _) if kind.reduces() => return self.reduction(op),
                (CallKind::Barrier, _) => {
                    (nccl.ncclAllReduce)(input, output, 1, BYTE, RedOp::SUM, comm, stream)
                }
                (CallKind::Send, _) => (nccl.ncclSend)(input, bytes, BYTE, root, comm, stream),
                (CallKind::Recv, _) => (nccl.ncclRecv)(output, bytes, BYTE, root, comm, stream),
                (CallKind::Broadcast, _) => {
                    (nccl.ncclBroadcast)(input, output, bytes, BYTE, root, comm, stream)
                }
                (CallKind::AllGather, false) => {
                    (nccl.ncclAllGather)(input, output, bytes, BYTE, comm, stream)
                }
                (CallKind::AllGather, true) => {
                    return self.for_each_rank(|this, rank| {
                        let (output, len) = op.part(1, rank);
                        let input = if rank == this.rank { input } else { output };
                        this.note((nccl.ncclBroadcast)(
                            input,
                            output,
                            len * size,
                            BYTE,
                            rank as c_int,
                            comm,
                            stream,
                        ))
                    });
                }
                (kind, uneven) => {
                    let rooted = |call: Option<Rooted>| {
                        call.map(|call| call(input, output, bytes, BYTE, root, comm, stream))
                    };
                    let status = match kind {
                        _ if uneven => None,
                        CallKind::Gather => rooted(nccl.ncclGather),
                        CallKind::Scatter => rooted(nccl.ncclScatter),
                        _ => nccl.ncclAlltoAll.map(|call| call(input, output, bytes, BYTE, comm, stream)),
                    };
                    let Some(status) = status else { return self.exchange(op) };
                    status
                }
            };
            self.note(status)
        }
    }

    fn for_each_rank(&mut self, body: impl Fn(&mut Self, usize) -> Outcome) -> Outcome {
        self.grouped(|this| (0..this.ranks).try_for_each(|rank| body(this, rank)))
    }

    #[inline]
    unsafe fn reduction(&mut self, op: &Op) -> Outcome {
        let (nccl, comm, stream, call) = (self.nccl, self.comm, self.stream.raw(), &op.call);
        let (input, output) = (op.input as *const c_void, op.output as *mut c_void);
        // Our types, and our first five ops, are numbered as NCCL's.
        let (count, dtype) = (call.count as usize, Theirs(call.dtype as c_int));
        let mut how = RedOp(op.op.kind() as c_int);
        // SAFETY: as in `one`. NCCL copies a factor on the host at once, and the op when the call is made.
        unsafe {
            if let ReduceOp::PreMulSum(factor) = op.op {
                let factor = narrowed(factor, call.dtype);
                let (factor, residence) = match op.factor_at {
                    Some(address) => (address as *mut c_void, FACTOR_ON_DEVICE),
                    None => (factor.bytes().as_ptr().cast_mut().cast(), FACTOR_ON_HOST),
                };
                self.note((nccl.ncclRedOpCreatePreMulSum)(&mut how, factor, dtype, residence, comm))?;
            }
            let reduce =
                |input, count, root| (nccl.ncclReduce)(input, output, count, dtype, how, root, comm, stream);
            match call.kind {
                CallKind::Reduce => self.note(reduce(input, count, call.root as c_int)),
                CallKind::ReduceScatter if call.uneven => self.for_each_rank(|this, rank| {
                    let (input, len) = op.part(0, rank);
                    this.note(reduce(input, len, rank as c_int))
                }),
                CallKind::ReduceScatter => {
                    self.note((nccl.ncclReduceScatter)(input, output, count, dtype, how, comm, stream))
                }
                _ => self.note((nccl.ncclAllReduce)(input, output, count, dtype, how, comm, stream)),
            }?;
            if let ReduceOp::PreMulSum(_) = op.op {
                self.note((nccl.ncclRedOpDestroy)(how, comm))?;
            }
        }
        Ok(())
    }

    /// An all-to-all, gather or scatter as sends and receives, which is how NCCL runs its own.
    unsafe fn exchange(&mut self, op: &Op) -> Outcome {
        let (nccl, comm, stream) = (self.nccl, self.comm, self.stream.raw());
        let (size, root) = (op.call.dtype.size(), op.call.root as usize);
        let flows = |from, to| match op.call.kind {
            CallKind::Gather => to == root,
            CallKind::Scatter => from == root,
            _ => true,
        };
        self.for_each_rank(|this, peer| {
            let ((input, sent), (output, received)) = (op.part(0, peer), op.part(1, peer));
            // SAFETY: as in `one`.
            unsafe {
                if flows(this.rank, peer) && sent > 0 {
                    this.note((nccl.ncclSend)(input, sent * size, BYTE, peer as c_int, comm, stream))?;
                }
                if flows(peer, this.rank) && received > 0 {
                    this.note((nccl.ncclRecv)(output, received * size, BYTE, peer as c_int, comm, stream))?;
                }
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::OpKind;

    #[test]
    fn a_wide_factor_is_rounded_to_the_elements_type() {
        assert_eq!(narrowed(0.3f32.into(), DataType::BF16), bf16::from_f32(0.3).into());
        assert_eq!(narrowed(0.3f32.into(), DataType::F32), 0.3f32.into());
        assert_eq!(narrowed(f16::ONE.into(), DataType::F16), f16::ONE.into());
    }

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
