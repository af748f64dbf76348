//! Collectives, sends and receives
//!
//! Calls on device memory return once they are queued on `stream`. Calls on host memory wait for `stream`,
//! and have finished when they return. Counts are in elements.

use std::ffi::{c_int, c_void};

use oxcl::internal::RawCall;
use oxcl::{Call, Communicator, RawBuffer, ReduceOp};
use oxcl_cuda::placement;
use oxcl_nccl_sys::{Comm, CudaStream, DataType, RedOp, Status};

use crate::arguments::{self, Buffers, data_type, index};
use crate::group::{self, submit};
use crate::outcome::{Result, guard, invalid};
use crate::rank::{Factor, RANKS, Rank};

/// `ncclScalarResidence_t`
type Residence = c_int;
const ON_DEVICE: Residence = 0;
const IMMEDIATE: Residence = 1;

/// What every call has.
struct Common {
    comm: Comm,
    stream: CudaStream,
    datatype: DataType,
    count: usize,
    /// The buffer that every rank uses.
    own: *const c_void,
}

/// A call that is being put together.
struct Draft<'a> {
    rank: &'a Rank,
    comm: &'a Communicator,
    buffers: Buffers,
    count: usize,
}

impl Draft<'_> {
    fn buffer(&self, data: *const c_void, count: usize) -> RawBuffer {
        let mut buffers = self.buffers;
        // The library checks that a device buffer is one, but has to be told of one that meets a host buffer.
        if buffers.place.after.is_some() && count > 0 {
            buffers.place = self.rank.place(self.comm, Some(data), std::ptr::null_mut());
        }
        // SAFETY: the caller of `Common::make` vouches for the buffers.
        unsafe { buffers.at(data, count) }
    }

    /// `count` elements.
    fn one(&self, data: *const c_void) -> RawBuffer {
        self.buffer(data, self.count)
    }

    /// `count` elements for each rank.
    fn all(&self, data: *const c_void) -> RawBuffer {
        self.buffer(data, self.count.saturating_mul(self.comm.world_size()))
    }

    fn finish<B: Copy>(&self, call: Call<B>) -> Result<RawCall> {
        // SAFETY: its buffers are from `one` and `all`.
        let call = unsafe { RawCall::new(call, self.buffers.place) };
        Ok(call.registered_if(|range| self.rank.registered.holds(range)))
    }

    fn reduction<B: Copy>(&self, op: RedOp, call: impl FnOnce(ReduceOp) -> Call<B>) -> Result<RawCall> {
        match self.rank.op(op, self.buffers.dtype)? {
            (op, Some(factor)) if placement::is_on_device(factor as u64) => {
                // SAFETY: whoever made the op vouches for its factor.
                self.finish(unsafe { call(op).factor_on_device(factor as *const u8) })
            }
            (op, Some(factor)) => {
                // SAFETY: as above.
                Ok(unsafe { self.finish(call(op))?.factor_on_host(factor, arguments::scalar) })
            }
            (op, None) => self.finish(call(op)),
        }
    }
}

impl Common {
    /// # Safety
    /// The stream, and the buffers that `call` names, are valid until the call has finished.
    #[inline(always)]
    unsafe fn make(self, call: impl FnOnce(&Draft<'_>) -> Result<RawCall>) -> Status {
        let draft = |rank: &Rank, comm: &Communicator| {
            let place = rank.place(comm, (self.count > 0).then_some(self.own), self.stream);
            let buffers = Buffers { dtype: data_type(self.datatype)?, place };
            call(&Draft { rank, comm, buffers, count: self.count })
        };
        match RANKS.get(self.comm) {
            Ok(rank) if rank.member.is_blocking() && !group::is_open() => guard(|| {
                let comm = rank.member.ready()?;
                Ok(rank.member.run(&comm, draft(&rank, &comm)?)?)
            }),
            rank => submit(|group| {
                let rank = rank?;
                Ok(group.batch.call(&rank.member, draft(&rank, &*rank.member.ready()?)?)?)
            }),
        }
    }
}

/// Makes an op that multiplies this rank's input by `scalar` before the sum. It is for one communicator and type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclRedOpCreatePreMulSum(
    op: *mut RedOp,
    scalar: *mut c_void,
    datatype: DataType,
    residence: Residence,
    comm: Comm,
) -> Status {
    guard(|| {
        // SAFETY: the caller vouches for the place.
        let (out, dtype) = (unsafe { arguments::Out::new(op, "op") }?, data_type(datatype)?);
        let factor = match residence {
            _ if scalar.is_null() => return Err(invalid("scalar is NULL")),
            ON_DEVICE => Factor::At(scalar as usize, dtype),
            IMMEDIATE if placement::is_on_device(scalar as u64) => {
                return Err(invalid("the scalar is in device memory, so it needs ncclScalarDevice"));
            }
            // SAFETY: the caller vouches for the scalar.
            IMMEDIATE => Factor::Known(unsafe { arguments::scalar(scalar, dtype) }),
            other => return Err(invalid(format!("{other} is no ncclScalarResidence_t"))),
        };
        out.set(RANKS.get(comm)?.add_op(factor));
        Ok(())
    })
}

/// Frees such an op. Calls that were given it, in an open group too, keep a copy.
#[unsafe(no_mangle)]
pub extern "C" fn ncclRedOpDestroy(op: RedOp, comm: Comm) -> Status {
    guard(|| RANKS.get(comm)?.remove_op(op))
}

/// Writes the reduction of all inputs to every rank. In place if sendbuff == recvbuff.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclAllReduce(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: DataType,
    op: RedOp,
    comm: Comm,
    stream: CudaStream,
) -> Status {
    let common = Common { comm, stream, datatype, count, own: sendbuff };
    // SAFETY: the caller vouches for the buffers and the stream.
    unsafe {
        common.make(|c| c.reduction(op, |op| Call::all_reduce_into(c.one(sendbuff), c.one(recvbuff), op)))
    }
}

/// Writes the reduction of all inputs to `root`. Elsewhere, recvbuff is not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclReduce(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: DataType,
    op: RedOp,
    root: c_int,
    comm: Comm,
    stream: CudaStream,
) -> Status {
    let common = Common { comm, stream, datatype, count, own: sendbuff };
    // SAFETY: the caller vouches for the buffers and the stream.
    unsafe {
        common.make(|c| {
            let root = index(root, "root")?;
            c.reduction(op, |op| Call::reduce_into(c.one(sendbuff), c.one(recvbuff), op, root))
        })
    }
}

/// Reduces all inputs, and writes part r to rank r. In place if recvbuff == sendbuff + rank * recvcount.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclReduceScatter(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    recvcount: usize,
    datatype: DataType,
    op: RedOp,
    comm: Comm,
    stream: CudaStream,
) -> Status {
    let common = Common { comm, stream, datatype, count: recvcount, own: recvbuff };
    // SAFETY: the caller vouches for the buffers and the stream.
    unsafe {
        common.make(|c| c.reduction(op, |op| Call::reduce_scatter(c.all(sendbuff), c.one(recvbuff), op)))
    }
}

/// Writes the input of `root` to every rank. Elsewhere, sendbuff is not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclBroadcast(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: DataType,
    root: c_int,
    comm: Comm,
    stream: CudaStream,
) -> Status {
    let common = Common { comm, stream, datatype, count, own: recvbuff };
    // SAFETY: the caller vouches for the buffers and the stream.
    unsafe {
        common
            .make(|c| c.finish(Call::broadcast_into(c.one(sendbuff), c.one(recvbuff), index(root, "root")?)))
    }
}

/// The same in place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclBcast(
    buff: *mut c_void,
    count: usize,
    datatype: DataType,
    root: c_int,
    comm: Comm,
    stream: CudaStream,
) -> Status {
    let common = Common { comm, stream, datatype, count, own: buff };
    // SAFETY: the caller vouches for the buffers and the stream.
    unsafe { common.make(|c| c.finish(Call::broadcast(c.one(buff), index(root, "root")?))) }
}

/// Writes all inputs, in rank order, to every rank. In place if sendbuff == recvbuff + rank * sendcount.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclAllGather(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    sendcount: usize,
    datatype: DataType,
    comm: Comm,
    stream: CudaStream,
) -> Status {
    let common = Common { comm, stream, datatype, count: sendcount, own: sendbuff };
    // SAFETY: the caller vouches for the buffers and the stream.
    unsafe { common.make(|c| c.finish(Call::all_gather(c.one(sendbuff), c.all(recvbuff)))) }
}

/// Writes part r of rank s's input to part s of rank r's output. Each part has `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclAlltoAll(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: DataType,
    comm: Comm,
    stream: CudaStream,
) -> Status {
    let common = Common { comm, stream, datatype, count, own: sendbuff };
    // SAFETY: the caller vouches for the buffers and the stream.
    unsafe { common.make(|c| c.finish(Call::all_to_all(c.all(sendbuff), c.all(recvbuff)))) }
}

/// Writes all inputs, in rank order, to `root`. Elsewhere, recvbuff is not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclGather(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: DataType,
    root: c_int,
    comm: Comm,
    stream: CudaStream,
) -> Status {
    let common = Common { comm, stream, datatype, count, own: sendbuff };
    // SAFETY: the caller vouches for the buffers and the stream.
    unsafe { common.make(|c| c.finish(Call::gather(c.one(sendbuff), c.all(recvbuff), index(root, "root")?))) }
}

/// Writes part r of the input of `root` to rank r. Elsewhere, sendbuff is not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclScatter(
    sendbuff: *const c_void,
    recvbuff: *mut c_void,
    count: usize,
    datatype: DataType,
    root: c_int,
    comm: Comm,
    stream: CudaStream,
) -> Status {
    let common = Common { comm, stream, datatype, count, own: recvbuff };
    // SAFETY: the caller vouches for the buffers and the stream.
    unsafe {
        common.make(|c| c.finish(Call::scatter(c.all(sendbuff), c.one(recvbuff), index(root, "root")?)))
    }
}

/// Sends to `peer`, which receives the same type and count. Put an exchange in a group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclSend(
    sendbuff: *const c_void,
    count: usize,
    datatype: DataType,
    peer: c_int,
    comm: Comm,
    stream: CudaStream,
) -> Status {
    let common = Common { comm, stream, datatype, count, own: sendbuff };
    // SAFETY: the caller vouches for the buffers and the stream.
    unsafe { common.make(|c| c.finish(Call::send(c.one(sendbuff), index(peer, "peer")?, 0).queued())) }
}

/// Receives the oldest message from `peer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclRecv(
    recvbuff: *mut c_void,
    count: usize,
    datatype: DataType,
    peer: c_int,
    comm: Comm,
    stream: CudaStream,
) -> Status {
    let common = Common { comm, stream, datatype, count, own: recvbuff };
    // SAFETY: the caller vouches for the buffers and the stream.
    unsafe { common.make(|c| c.finish(Call::recv(c.one(recvbuff), index(peer, "peer")?, 0).queued())) }
}
