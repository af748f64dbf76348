//! What calls take as buffers.

#![allow(unsafe_code)]

use crate::{DataType, Element};

/// Where a buffer lies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// In the host's memory.
    Host,
    /// On the communicator's GPU.
    Device {
        /// The `CUstream` or `cudaStream_t` in whose order the buffer is used, as an integer.
        stream: usize,
    },
}

/// A buffer given by its address: the one unsafe way in, for memory that Rust does not own.
///
/// Two raw buffers of one call may overlap only in the way that NCCL calls "in place". An uneven call touches
/// nothing between its parts, so only they need be memory, and the other buffer may lie between them.
///
/// ```
/// use oxcl::{Communicator, DataType, Memory, RawBuffer};
///
/// let comm = Communicator::from_env()?;
/// let mut foreign = [7i32; 4];
/// // SAFETY: the array outlives the call, and nothing else uses it meanwhile.
/// let mut buffer = unsafe { RawBuffer::new(foreign.as_mut_ptr().cast(), 4, DataType::I32, Memory::Host) };
/// comm.broadcast(&mut buffer, 0)?;
/// # Ok::<(), oxcl::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RawBuffer {
    pub(crate) data: *mut u8,
    pub(crate) count: usize,
    pub(crate) dtype: DataType,
    pub(crate) memory: Memory,
    /// The GPU that holds it, where that is certain without asking the driver.
    pub(crate) gpu: Option<u8>,
}

// SAFETY: `new` makes its caller answer for every use of the address, on whatever thread.
unsafe impl Send for RawBuffer {}
// SAFETY: as above.
unsafe impl Sync for RawBuffer {}

impl RawBuffer {
    /// `count` elements at `data`.
    ///
    /// # Safety
    /// From the start of each call that is given this buffer until that call has finished (on its stream, for
    /// device memory), the elements are valid and nothing else writes them. If the call writes the buffer, it
    /// is writable and nothing else reads it. A [window](crate::window) over it may read and write it until that
    /// window is freed or dropped, and the program's own accesses must keep apart from those by signals.
    #[inline]
    pub const unsafe fn new(data: *mut u8, count: usize, dtype: DataType, memory: Memory) -> Self {
        Self { data, count, dtype, memory, gpu: None }
    }

    /// Stands for a buffer that this rank does not have.
    pub(crate) const fn absent(dtype: DataType, memory: Memory) -> Self {
        Self { data: std::ptr::null_mut(), count: 0, dtype, memory, gpu: None }
    }
}

/// Elements that a call can read: a slice, an array, a `Vec`, a device buffer, or a reference or box to one.
///
/// ```
/// use oxcl::{Buffer, Communicator, Result, bf16};
///
/// fn collect(comm: &Communicator, own: &(impl Buffer + ?Sized)) -> Result<Vec<bf16>> {
///     let mut all = vec![bf16::ZERO; 2 * comm.world_size()];
///     comm.all_gather(own, &mut all).map(|()| all)
/// }
///
/// let comm = Communicator::from_env()?;
/// assert_eq!(collect(&comm, &[bf16::ONE; 2])?, collect(&comm, &vec![bf16::ONE; 4][2..])?);
/// # Ok::<(), oxcl::Error>(())
/// ```
///
/// # Safety
/// The buffer that `raw` describes stays valid and unchanged while `self` is neither moved nor mutably borrowed.
pub unsafe trait Buffer {
    /// Where the elements are.
    ///
    /// # Safety
    /// The result is used only for reading, and only while `self` is neither moved nor mutably borrowed.
    unsafe fn raw(&self) -> RawBuffer;
}

/// Elements that a call can also write.
///
/// # Safety
/// Nothing else reads or writes the buffer that `raw_mut` describes, while `self` is neither moved nor borrowed.
pub unsafe trait BufferMut: Buffer {
    /// Where the elements are.
    ///
    /// # Safety
    /// The result is used only while `self` is neither moved nor borrowed.
    unsafe fn raw_mut(&mut self) -> RawBuffer;
}

/// Implements both traits by way of something that `self` owns or borrows exclusively.
macro_rules! buffer {
    ([$($generics:tt)*] $ty:ty, |$this:ident| $shared:expr, $exclusive:expr) => {
        // SAFETY: the borrow of `self` covers the elements.
        unsafe impl<$($generics)*> Buffer for $ty {
            #[inline]
            unsafe fn raw(&self) -> RawBuffer {
                let $this = self;
                // SAFETY: the caller's promise covers what `self` owns or borrows.
                #[allow(unused_unsafe)]
                unsafe { $shared }
            }
        }
        // SAFETY: the exclusive borrow of `self` covers the elements, and any bytes are a valid `Element`.
        unsafe impl<$($generics)*> BufferMut for $ty {
            #[inline]
            unsafe fn raw_mut(&mut self) -> RawBuffer {
                let $this = self;
                // SAFETY: as above.
                #[allow(unused_unsafe)]
                unsafe { $exclusive }
            }
        }
    };
}

#[inline]
fn host<T: Element>(data: *mut T, count: usize) -> RawBuffer {
    RawBuffer { data: data.cast(), count, dtype: T::DTYPE, memory: Memory::Host, gpu: None }
}

buffer!([T: Element] [T], |this| host(this.as_ptr().cast_mut(), this.len()), host(this.as_mut_ptr(), this.len()));
buffer!([T: Element, const N: usize] [T; N], |this| this[..].raw(), this[..].raw_mut());
buffer!([T: Element] Vec<T>, |this| this[..].raw(), this[..].raw_mut());
buffer!([B: BufferMut + ?Sized] &mut B, |this| (**this).raw(), (**this).raw_mut());
buffer!([B: BufferMut + ?Sized] Box<B>, |this| (**this).raw(), (**this).raw_mut());
buffer!([] RawBuffer, |this| *this, *this);

// SAFETY: the reference keeps its target from being moved or mutably borrowed.
unsafe impl<B: Buffer + ?Sized> Buffer for &B {
    #[inline]
    unsafe fn raw(&self) -> RawBuffer {
        // SAFETY: the caller's promise covers the target.
        unsafe { (**self).raw() }
    }
}

// SAFETY: this owner keeps the others from mutating the target.
unsafe impl<B: Buffer + ?Sized> Buffer for std::sync::Arc<B> {
    unsafe fn raw(&self) -> RawBuffer {
        // SAFETY: the caller's promise covers the target.
        unsafe { (**self).raw() }
    }
}
