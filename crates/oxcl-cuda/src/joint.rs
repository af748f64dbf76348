//! One kernel that makes the all-reduce of all the ranks in a context, straight between their buffers.
//!
//! The `repr(C)` structs mirror kernels/joint.cuh.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use oxcl_core::{DataType, OpKind, Result};

use crate::{Current, Stream, THREADS, not_a_number};

/// The most ranks that one kernel serves.
pub const MAX_SEATS: usize = crate::launch::MAX_INPUTS;
/// Bytes of device memory, zeroed at first, in which the kernels of one group of ranks keep their notes.
pub const LEDGER: usize = 24;

/// Words in pinned memory that decide between a kernel's running and a failure's taking its buffers away.
///
/// Each side writes its own word and then reads the other's, so at least one of them gives way.
#[repr(C)]
#[derive(Debug)]
pub struct Latch {
    revoked: AtomicU64,
    claimed: AtomicU64,
    /// The last call that a kernel with this latch has made.
    pub finished: AtomicU64,
}

impl Latch {
    /// Makes every kernel that has yet to start leave the other ranks' buffers alone. False while one is running.
    pub fn revoke(&self) -> bool {
        self.revoked.store(1, SeqCst);
        self.claimed.load(SeqCst) <= self.finished.load(SeqCst)
    }
}

/// One rank's buffers.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct Seat {
    /// The device address of its input.
    pub input: u64,
    /// That of its output, which may be the same.
    pub output: u64,
    /// The device address of a word, and what to write there when the output is final.
    pub mark: [u64; 2],
}

/// One rank's part in one call.
#[repr(C, align(16))]
#[derive(Debug, Clone, Copy)]
pub struct Part {
    not_a_number: [u8; 16],
    number: u64,
    /// The length of each buffer.
    pub bytes: u64,
    ledger: u64,
    fill: u64,
    /// The rank's buffers.
    pub seat: Seat,
}

impl Part {
    /// A part in a call of `len` elements. Its `number` is above 0, and above those before it in the `ledger`.
    pub fn new(number: u64, dtype: DataType, len: u64, ledger: u64, seat: Seat) -> Self {
        let (bytes, fill) = (len * dtype.size() as u64, dtype.is_float().into());
        Self { not_a_number: not_a_number(dtype), number, bytes, ledger, fill, seat }
    }

    /// Queues a kernel that fills a float output with NaN unless the call has been made, and writes the mark.
    ///
    /// # Safety
    /// Every address is valid until then, and by then the call's own kernel has ended or will never use the output.
    pub unsafe fn settle(&self, current: &Current, stream: Stream) -> Result<()> {
        // SAFETY: it is the kernel's argument, and the caller vouches for its addresses.
        unsafe { stream.launch(current, current.device.kernels()?.settle, [1, THREADS], self) }
    }
}

/// One call of all ranks, as the first of them queues it.
#[derive(Debug, Clone, Copy)]
pub struct Joint<'a> {
    /// The first rank's part.
    pub own: Part,
    /// Every rank's buffers, in rank order.
    pub seats: &'a [Seat],
    /// The type of the elements.
    pub dtype: DataType,
    /// Any op but a pre-multiplied sum.
    pub op: OpKind,
    /// The device address of a [`Latch`]. With one, the kernel writes only the first rank's mark, and if the call
    /// is revoked, it spoils that rank's output. With none, it always makes the call, and writes every mark.
    pub latch: Option<u64>,
    /// CUDA blocks, or 0 to go by the amount of work.
    pub blocks: u32,
    /// Threads in each, of which at most [`THREADS`] are used.
    pub threads: u32,
}

#[repr(C)]
pub(crate) struct JointArgument {
    own: Part,
    latch: u64,
    dtype: u32,
    op: u32,
    ranks: u32,
    seats: [Seat; MAX_SEATS],
}

impl Joint<'_> {
    /// Queues the kernel.
    ///
    /// # Safety
    /// When it runs, no other kernel with its ledger does, and every address is valid and otherwise unused.
    /// If the latch is revoked by then, the other ranks' need not be.
    pub unsafe fn launch(&self, current: &Current, stream: Stream) -> Result<()> {
        let mut argument = JointArgument {
            own: self.own,
            latch: self.latch.unwrap_or(0),
            dtype: self.dtype as u32,
            op: self.op as u32,
            ranks: self.seats.len() as u32,
            seats: [Seat::default(); _],
        };
        argument.seats[..self.seats.len()].copy_from_slice(self.seats);
        let kernel = current.device.kernels()?.joint(self.dtype);
        let shape = kernel.shape(self.blocks, self.threads.clamp(1, THREADS), [self.own.bytes]);
        // SAFETY: it is the kernel's argument, and the caller vouches for its addresses.
        unsafe { stream.launch(current, kernel.handle, shape, &argument) }
    }
}
