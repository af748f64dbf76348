//! Gathers the pages that a net plugin has landed in a bounce buffer. The structs mirror kernels/unpack.cuh.

use oxcl_core::{Error, Result};

use crate::Stream;

const THREADS: u32 = 256;
/// A block's eight warps then take one page of 4 KiB each.
const BYTES_PER_BLOCK: u64 = 32 << 10;
const BLOCKS_PER_MULTIPROCESSOR: u32 = 16;

/// One receive: a row of a plugin's queue, and where its pages go. Addresses are as the device sees them.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct Slice {
    /// The connection's `netUnpackMeta`.
    pub queue: u64,
    /// The connection's head, once raised for this receive. The row is this modulo 16.
    pub head: u64,
    /// The bounce buffer.
    pub bounce: u64,
    /// Its length.
    pub bounce_bytes: u64,
    /// The destination.
    pub into: u64,
    /// Its length.
    pub into_bytes: u64,
}

impl Slice {
    /// The most that one launch takes.
    pub const MOST: usize = 32;
}

#[repr(C, align(16))]
struct Argument {
    filler: [u8; 16],
    refused: u64,
    failed: u64,
    slice_count: u64,
    unused: u64,
    slices: [Slice; Slice::MOST],
}

/// Queues one kernel that gathers all of `slices`, which may come from several peers.
///
/// A page that reaches outside either buffer is not copied, nor is any of a row that claims too many pages.
/// The kernel then stores that slice's index plus 1 in the 64-bit word at `refused`, which it never clears.
///
/// # Safety
/// The queues, the buffers and the word stay valid for the device until the stream has run the kernel, and
/// nothing else uses the destinations meanwhile.
pub unsafe fn unpack(stream: Stream, slices: &[Slice], refused: u64) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { unpack_unless(stream, slices, refused, 0, [0; 16]) }
}

/// As [`unpack`], unless the 64-bit word at `failed` is set by then. In that case no queue is read, and each
/// destination is filled with `filler`, over and over.
///
/// # Safety
/// As for [`unpack`], also for that word, unless `failed` is 0.
pub unsafe fn unpack_unless(
    stream: Stream,
    slices: &[Slice],
    refused: u64,
    failed: u64,
    filler: [u8; 16],
) -> Result<()> {
    let Some(longest) = slices.iter().map(|slice| slice.into_bytes).max() else { return Ok(()) };
    let (device, count) = (stream.device(), slices.len());
    let mut argument = Argument {
        filler,
        refused,
        failed,
        slice_count: count as u64,
        unused: 0,
        slices: Default::default(),
    };
    let too_many = || Error::invalid(format!("one launch unpacks {} slices, not {count}", Slice::MOST));
    argument.slices.get_mut(..count).ok_or_else(too_many)?.copy_from_slice(slices);

    let share = (device.multiprocessors * BLOCKS_PER_MULTIPROCESSOR).div_ceil(count as u32);
    let blocks = longest.div_ceil(BYTES_PER_BLOCK).clamp(1, share.into()) as u32 * count as u32;
    // SAFETY: it is the kernel's argument, and the caller vouches for its addresses.
    unsafe { stream.launch(&device.enter()?, device.kernels()?.unpack, [blocks, THREADS], &argument) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_ptx_has_the_kernel_with_our_argument() {
        let parameter = format!(".align 16 .b8 oxcl_unpack_param_0[{}]", size_of::<super::Argument>());
        assert!(crate::module::PTX.contains(&parameter));
    }
}
