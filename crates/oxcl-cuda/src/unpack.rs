//! Gathers the pages that a net plugin has landed in a bounce buffer. The structs mirror kernels/unpack.cuh.

use std::ptr;

use oxcl_core::{Error, Result};

use crate::Stream;
use crate::driver::cuda;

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

#[repr(C)]
struct Argument {
    refused: u64,
    slice_count: u64,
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
    let Some(longest) = slices.iter().map(|slice| slice.into_bytes).max() else { return Ok(()) };
    let (device, count) = (stream.device(), slices.len());
    let mut argument = Argument { refused, slice_count: count as u64, slices: Default::default() };
    let too_many = || Error::invalid(format!("one launch unpacks {} slices, not {count}", Slice::MOST));
    argument.slices.get_mut(..count).ok_or_else(too_many)?.copy_from_slice(slices);

    let share = (device.multiprocessors * BLOCKS_PER_MULTIPROCESSOR).div_ceil(count as u32);
    let blocks = longest.div_ceil(BYTES_PER_BLOCK).clamp(1, share.into()) as u32 * count as u32;
    let mut arguments = [(&raw mut argument).cast()];
    let (arguments, extra) = (arguments.as_mut_ptr(), ptr::null_mut());
    let (function, _current) = (device.kernels()?.unpack, device.enter()?);
    // SAFETY: the driver copies the argument now, and the caller vouches for its addresses.
    unsafe {
        cuda!(
            device.driver,
            cuLaunchKernel(function, blocks, 1, 1, THREADS, 1, 1, 0, stream.raw(), arguments, extra)
        )
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_ptx_has_the_kernel_with_our_argument() {
        let parameter = format!(".align 8 .b8 oxcl_unpack_param_0[{}]", size_of::<super::Argument>());
        assert!(crate::launch::PTX.contains(&parameter));
    }
}
