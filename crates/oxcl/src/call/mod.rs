//! A call as a value: its kind, its buffers and its options.

#![allow(unsafe_code)]

mod parts;
mod request;

use std::time::Duration;

pub use self::parts::Parts;
pub(crate) use self::request::{Extent, Request};
use crate::{
    Algorithm, Backend, Buffer, BufferMut, CallKind, DataType, Memory, Protocol, RawBuffer, ReduceOp,
};

/// What a call may choose differently from its communicator.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Options {
    pub timeout: Option<Duration>,
    pub interrupt: Option<fn() -> bool>,
    pub backend: Option<Backend>,
    pub algorithm: Option<Algorithm>,
    pub protocol: Option<Protocol>,
    pub channels: Option<usize>,
    /// How many collectives its group has; 0 outside a group.
    pub grouped: u32,
    /// Whether its buffers stay the same from run to run.
    pub registered: bool,
    /// Whether a send or receive of device memory takes a place in its stream.
    pub queued: bool,
    /// The device address of a pre-multiplied sum's factor.
    pub factor_at: Option<u64>,
}

/// A call without its buffers.
#[derive(Debug, Clone)]
pub(crate) struct Spec {
    pub kind: CallKind,
    pub op: ReduceOp,
    /// The root, or the peer of a send or receive.
    pub rank: Option<usize>,
    pub tag: u32,
    /// The parts of the input and of the output, in an uneven call.
    pub parts: Option<[Option<Parts>; 2]>,
    pub options: Options,
}

/// One call, which owns or borrows its buffers `B`. Nothing happens until a communicator is given it.
///
/// ```
/// use std::time::Duration;
/// use oxcl::{Call, Communicator, ReduceOp};
///
/// let comm = Communicator::from_env()?;
/// let mut losses = [0.25f32, 0.5];
/// comm.run(Call::all_reduce(&mut losses, ReduceOp::Avg).timeout(Duration::from_secs(5)))?;
///
/// let pending = comm.start(Call::all_gather(vec![7u8], vec![0u8; comm.world_size()]));
/// let ((_, gathered), outcome) = pending.wait();
/// outcome?;
/// assert_eq!(gathered[0], 7);
/// # Ok::<(), oxcl::Error>(())
/// ```
///
/// A buffer that only the root needs is ignored on the other ranks, where it may be empty.
#[derive(Debug)]
#[must_use = "a call does nothing until it is run or started"]
pub struct Call<B> {
    pub(crate) buffers: B,
    /// Finds the input and the output.
    pub(crate) locate: fn(&mut B) -> [RawBuffer; 2],
    pub(crate) spec: Spec,
}

impl<B> Call<B> {
    #[inline(always)]
    fn new(kind: CallKind, buffers: B, locate: fn(&mut B) -> [RawBuffer; 2]) -> Self {
        let spec =
            Spec { kind, op: ReduceOp::Sum, rank: None, tag: 0, parts: None, options: Options::default() };
        Self { buffers, locate, spec }
    }

    #[inline(always)]
    fn with(mut self, change: impl FnOnce(&mut Spec)) -> Self {
        change(&mut self.spec);
        self
    }

    fn uneven(self, input: Option<Parts>, output: Option<Parts>) -> Self {
        self.with(|spec| spec.parts = Some([input, output]))
    }

    /// How long this call may wait for other ranks without any progress.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.with(|spec| spec.options.timeout = Some(timeout))
    }

    /// Has a thread that waits for this call ask `interrupted` about every 50 ms. A yes aborts the communicator.
    pub fn interrupt(self, interrupted: fn() -> bool) -> Self {
        self.with(|spec| spec.options.interrupt = Some(interrupted))
    }

    /// The backend for this call. All ranks must give the same.
    pub fn backend(self, backend: Backend) -> Self {
        self.with(|spec| spec.options.backend = Some(backend))
    }

    /// The algorithm for this call, which is refused if it cannot do the call. All ranks must give the same.
    ///
    /// [`Algorithm::Ring`] and [`Algorithm::Pat`] add floats in another order than the fixed one.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        self.with(|spec| spec.options.algorithm = Some(algorithm))
    }

    /// The protocol for this call, on shared memory. All ranks must give the same.
    pub fn protocol(self, protocol: Protocol) -> Self {
        self.with(|spec| spec.options.protocol = Some(protocol))
    }

    /// Sockets per peer (at most 8 are used) or CUDA blocks, from 1 to 1024. All ranks must give the same.
    pub fn channels(self, channels: usize) -> Self {
        self.with(|spec| spec.options.channels = Some(channels))
    }

    /// Has this call match the tuning rules for registered buffers, as a persistent one does. All ranks must do so.
    pub fn registered(self) -> Self {
        self.with(|spec| spec.options.registered = true)
    }

    /// Has this call match the tuning rules for a group of this many collectives.
    pub(crate) fn grouped(self, collectives: usize) -> Self {
        self.with(|spec| spec.options.grouped = u32::try_from(collectives).unwrap_or(u32::MAX))
    }

    /// Gives a send or receive of device memory a place in its stream, as a collective has: the call returns once
    /// it is queued, and the stream's later work waits for it. Other calls are not affected.
    ///
    /// Both ends must say this, since the call may then go to NCCL. It names its peer, and its communicator has
    /// been [prepared](crate::Communicator::prepare). Put an exchange in a [`Group`](crate::Group).
    pub fn queued(self) -> Self {
        self.with(|spec| spec.options.queued = true)
    }

    /// Has a [`ReduceOp::PreMulSum`] of device memory read its factor at `address` when the GPU runs the call.
    ///
    /// # Safety
    /// There is one element of the buffers' type there, on their GPU, as [`RawBuffer::new`] requires of an input.
    pub unsafe fn factor_on_device(self, address: *const u8) -> Self {
        self.with(|spec| spec.options.factor_at = Some(address as u64))
    }
}

impl Call<()> {
    /// Finishes on no rank before all have made the call, and before their queued device work is done.
    #[inline(always)]
    pub fn barrier() -> Self {
        Self::new(CallKind::Barrier, (), |()| [RawBuffer::absent(DataType::U8, Memory::Host); 2])
    }
}

impl<B: Buffer> Call<B> {
    /// Sends `data` to rank `to`, which may be this one.
    ///
    /// Up to 8 KiB is taken at once while the link has room; more waits for the matching receive.
    pub fn send(data: B, to: usize, tag: u32) -> Self {
        // SAFETY: whoever locates a call's buffers holds them until the call has finished.
        Self::new(CallKind::Send, data, |data| [unsafe { data.raw() }; 2])
            .with(|spec| (spec.rank, spec.tag) = (Some(to), tag))
    }
}

impl<B: BufferMut> Call<B> {
    #[inline(always)]
    fn in_place(kind: CallKind, data: B) -> Self {
        // SAFETY: whoever locates a call's buffers holds them until the call has finished.
        Self::new(kind, data, |data| [unsafe { data.raw_mut() }; 2])
    }

    /// Replaces `data` on every rank with its element-wise reduction over all ranks.
    #[inline(always)]
    pub fn all_reduce(data: B, op: ReduceOp) -> Self {
        Self::in_place(CallKind::AllReduce, data).with(|spec| spec.op = op)
    }

    /// Replaces `data` on `root` with the reduction over all ranks, and leaves it alone elsewhere.
    #[inline(always)]
    pub fn reduce(data: B, op: ReduceOp, root: usize) -> Self {
        Self::in_place(CallKind::Reduce, data).with(|spec| (spec.op, spec.rank) = (op, Some(root)))
    }

    /// Replaces `data` on every rank with that of `root`.
    #[inline(always)]
    pub fn broadcast(data: B, root: usize) -> Self {
        Self::in_place(CallKind::Broadcast, data).with(|spec| spec.rank = Some(root))
    }

    /// Receives the oldest message with `tag` from rank `from`. Its type and length must be those of `data`.
    pub fn recv(data: B, from: usize, tag: u32) -> Self {
        Self::recv_any(data, tag).with(|spec| spec.rank = Some(from))
    }

    /// Receives a message with `tag` from any rank, which [`Status::source`](crate::Status::source) names.
    pub fn recv_any(data: B, tag: u32) -> Self {
        Self::in_place(CallKind::Recv, data).with(|spec| spec.tag = tag)
    }
}

impl<I: Buffer, O: BufferMut> Call<(I, O)> {
    #[inline(always)]
    fn apart(kind: CallKind, input: I, output: O) -> Self {
        // SAFETY: whoever locates a call's buffers holds them until the call has finished.
        Self::new(kind, (input, output), |(input, output)| unsafe { [input.raw(), output.raw_mut()] })
    }

    /// Writes the element-wise reduction of all inputs to every rank's `output`.
    #[inline(always)]
    pub fn all_reduce_into(input: I, output: O, op: ReduceOp) -> Self {
        Self::apart(CallKind::AllReduce, input, output).with(|spec| spec.op = op)
    }

    /// Writes the element-wise reduction of all inputs to the `output` of `root`.
    #[inline(always)]
    pub fn reduce_into(input: I, output: O, op: ReduceOp, root: usize) -> Self {
        Self::apart(CallKind::Reduce, input, output).with(|spec| (spec.op, spec.rank) = (op, Some(root)))
    }

    /// Writes the `input` of `root` to every rank's `output`.
    #[inline(always)]
    pub fn broadcast_into(input: I, output: O, root: usize) -> Self {
        Self::apart(CallKind::Broadcast, input, output).with(|spec| spec.rank = Some(root))
    }

    /// Writes all inputs, in rank order, to every rank's `output`.
    #[inline(always)]
    pub fn all_gather(input: I, output: O) -> Self {
        Self::apart(CallKind::AllGather, input, output)
    }

    /// Reduces all inputs, and writes part `r` of the result to the `output` of rank `r`.
    #[inline(always)]
    pub fn reduce_scatter(input: I, output: O, op: ReduceOp) -> Self {
        Self::apart(CallKind::ReduceScatter, input, output).with(|spec| spec.op = op)
    }

    /// Writes part `r` of the `input` of each rank `s` to part `s` of the `output` of rank `r`.
    #[inline(always)]
    pub fn all_to_all(input: I, output: O) -> Self {
        Self::apart(CallKind::AllToAll, input, output)
    }

    /// Writes all inputs, in rank order, to the `output` of `root`.
    #[inline(always)]
    pub fn gather(input: I, output: O, root: usize) -> Self {
        Self::apart(CallKind::Gather, input, output).with(|spec| spec.rank = Some(root))
    }

    /// Writes part `r` of the `input` of `root` to the `output` of rank `r`.
    #[inline(always)]
    pub fn scatter(input: I, output: O, root: usize) -> Self {
        Self::apart(CallKind::Scatter, input, output).with(|spec| spec.rank = Some(root))
    }

    /// [`Call::all_gather`] into uneven `parts` of the output. All ranks give the same counts.
    pub fn all_gather_v(input: I, output: O, parts: impl Into<Parts>) -> Self {
        Self::all_gather(input, output).uneven(None, Some(parts.into()))
    }

    /// [`Call::reduce_scatter`] from uneven `parts` of the input. All ranks give the same counts.
    pub fn reduce_scatter_v(input: I, parts: impl Into<Parts>, output: O, op: ReduceOp) -> Self {
        Self::reduce_scatter(input, output, op).uneven(Some(parts.into()), None)
    }

    /// [`Call::all_to_all`] between uneven parts. Each pair of ranks must agree on what passes between them.
    pub fn all_to_all_v(input: I, sent: impl Into<Parts>, output: O, received: impl Into<Parts>) -> Self {
        Self::all_to_all(input, output).uneven(Some(sent.into()), Some(received.into()))
    }

    /// [`Call::gather`] into uneven `parts` of the root's output.
    pub fn gather_v(input: I, output: O, parts: impl Into<Parts>, root: usize) -> Self {
        Self::gather(input, output, root).uneven(None, Some(parts.into()))
    }

    /// [`Call::scatter`] from uneven `parts` of the root's input.
    pub fn scatter_v(input: I, parts: impl Into<Parts>, output: O, root: usize) -> Self {
        Self::scatter(input, output, root).uneven(Some(parts.into()), None)
    }
}
