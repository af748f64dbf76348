//! The kind of memory that a test's buffers are in, so that one suite serves the host and the GPU.

use std::cell::UnsafeCell;

use oxcl::{DataType, Memory, RawBuffer};

/// A kind of memory.
pub trait Space {
    /// A copy of `bytes` in this memory, aligned to 16 bytes or more.
    fn place(&self, bytes: &[u8]) -> Box<dyn Placed>;
}

/// Bytes in some [`Space`].
pub trait Placed {
    /// Their address.
    fn address(&self) -> *mut u8;

    /// Their kind of memory.
    fn memory(&self) -> Memory;

    /// The bytes, after waiting for any device work on them.
    fn read(&self) -> Vec<u8>;

    /// `count` elements, from element `offset` on.
    ///
    /// # Safety
    /// They lie within the bytes, which outlive every call that is given the buffer, and are not read meanwhile.
    #[allow(unsafe_code)]
    unsafe fn buffer(&self, offset: usize, count: usize, dtype: DataType) -> RawBuffer {
        // SAFETY: the caller vouches for the range and its lifetime.
        unsafe { RawBuffer::new(self.address().add(offset * dtype.size()), count, dtype, self.memory()) }
    }
}

/// Ordinary memory.
#[derive(Debug)]
pub struct Host;

struct HostBytes {
    words: Vec<UnsafeCell<u128>>,
    len: usize,
}

#[allow(unsafe_code)]
impl Space for Host {
    fn place(&self, bytes: &[u8]) -> Box<dyn Placed> {
        let words = std::iter::repeat_with(UnsafeCell::default).take(bytes.len().div_ceil(16)).collect();
        let placed = HostBytes { words, len: bytes.len() };
        // SAFETY: the words are fresh, and hold at least as many bytes.
        unsafe { placed.address().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Box::new(placed)
    }
}

#[allow(unsafe_code)]
impl Placed for HostBytes {
    fn address(&self) -> *mut u8 {
        UnsafeCell::raw_get(self.words.as_ptr()).cast()
    }

    fn memory(&self) -> Memory {
        Memory::Host
    }

    fn read(&self) -> Vec<u8> {
        // SAFETY: the words hold `len` bytes, and `buffer` forbids reading while a call runs.
        unsafe { std::slice::from_raw_parts(self.address(), self.len) }.to_vec()
    }
}
