//! Buffers in the memory of an NVIDIA GPU. Only the driver is needed, and only at run time.
//!
//! A call on device buffers takes its place in their stream, and returns once it is queued there.
//!
//! ```no_run
//! use oxcl::cuda::{DeviceBuffer, Stream};
//! use oxcl::{Communicator, ReduceOp};
//!
//! let comm = Communicator::from_env()?;
//! let stream = Stream::for_rank(&comm)?;
//! let mut gradients = DeviceBuffer::from_slice(&stream, &[1.0f32; 1024])?;
//! comm.all_reduce(&mut gradients, ReduceOp::Sum)?;
//! let sums = gradients.to_vec()?;
//! // A failure on the GPU shows only now.
//! comm.check()?;
//! assert_eq!(sums[0], comm.world_size() as f32);
//! # Ok::<(), oxcl::Error>(())
//! ```

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::Arc;

use oxcl_cuda::{Allocation, Device, OwnedStream};

use crate::{Buffer, BufferMut, Communicator, Element, Error, Memory, RawBuffer, Result};

/// How many GPUs this process can use: at least one, or an error that says why none.
pub fn device_count() -> Result<usize> {
    Device::count()
}

/// A queue of work on one GPU, in the context that the CUDA runtime uses too. Clones are the same stream.
///
/// ```no_run
/// let comm = oxcl::Communicator::from_env()?;
/// let stream = oxcl::cuda::Stream::for_rank(&comm)?;
/// // ... queue kernels on `stream.as_raw()`, and calls on its buffers ...
/// stream.synchronize()?;
/// comm.check()?;
/// # Ok::<(), oxcl::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Stream(pub(crate) Arc<OwnedStream>);

impl Stream {
    /// A new stream on the GPU with this number.
    pub fn new(device: usize) -> Result<Self> {
        Ok(Self(Arc::new(OwnedStream::new(Device::open(device)?)?)))
    }

    /// A new stream on this rank's GPU: its [local rank](Communicator::local_rank), modulo the number of GPUs.
    pub fn for_rank(comm: &Communicator) -> Result<Self> {
        Self::new(comm.local_rank() % device_count()?)
    }

    /// The number of its GPU.
    pub fn device(&self) -> usize {
        self.0.device().ordinal()
    }

    /// Waits for all its work. Whether a collective among it failed is for [`Communicator::check`] to say.
    pub fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }

    /// The `CUstream` or `cudaStream_t`, to launch kernels on. It lasts as long as any clone or buffer does.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.raw()
    }
}

/// Elements in a GPU's memory. Everything that happens to them, their release too, is in one stream's order.
///
/// ```no_run
/// use oxcl::cuda::{DeviceBuffer, Stream};
///
/// let comm = oxcl::Communicator::from_env()?;
/// let stream = Stream::for_rank(&comm)?;
/// let own = DeviceBuffer::from_slice(&stream, &[comm.rank() as u32])?;
/// let mut all = DeviceBuffer::<u32>::zeroed(&stream, comm.world_size())?;
/// comm.all_gather(&own, &mut all)?;
/// assert_eq!(all.to_vec()?[0], 0);
/// # Ok::<(), oxcl::Error>(())
/// ```
#[derive(Debug)]
pub struct DeviceBuffer<T> {
    memory: Allocation,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> DeviceBuffer<T> {
    fn allocate(stream: &Stream, len: usize) -> Result<Self> {
        let bytes = len.checked_mul(size_of::<T>());
        let bytes =
            bytes.ok_or_else(|| Error::invalid(format!("{len} elements are more than any memory holds")))?;
        Ok(Self { memory: Allocation::new(stream.0.clone(), bytes)?, len, element: PhantomData })
    }

    /// `len` zeros.
    pub fn zeroed(stream: &Stream, len: usize) -> Result<Self> {
        let buffer = Self::allocate(stream, len)?;
        // SAFETY: that is the whole allocation, which is freed in this stream's order.
        unsafe { stream.0.zero(buffer.memory.address(), len * size_of::<T>()) }?;
        Ok(buffer)
    }

    /// A copy of `data`. This waits for the stream.
    pub fn from_slice(stream: &Stream, data: &[T]) -> Result<Self> {
        let mut buffer = Self::allocate(stream, data.len())?;
        buffer.copy_from_slice(data)?;
        Ok(buffer)
    }

    /// Replaces the elements with `data`, which must be as many. This waits for the stream.
    pub fn copy_from_slice(&mut self, data: &[T]) -> Result<()> {
        self.check_len(data)?;
        // SAFETY: both hold that many bytes, and both are borrowed until the copy is made.
        unsafe {
            self.memory.stream().copy_now(self.memory.address(), data.as_ptr() as u64, size_of_val(data))
        }
    }

    /// Copies the elements to `data`, which must be as many. This waits for the stream.
    pub fn copy_to_slice(&self, data: &mut [T]) -> Result<()> {
        self.check_len(data)?;
        let bytes = size_of_val(data);
        // SAFETY: as in `copy_from_slice`, and any bytes are a valid `Element`.
        unsafe { self.memory.stream().copy_now(data.as_mut_ptr() as u64, self.memory.address(), bytes) }
    }

    /// A copy of the elements. This waits for the stream.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut data = vec![T::zeroed(); self.len];
        self.copy_to_slice(&mut data).map(|()| data)
    }

    fn check_len(&self, data: &[T]) -> Result<()> {
        match data.len() {
            len if len == self.len => Ok(()),
            len => Err(Error::invalid(format!(
                "the slice has {len} elements, but the device buffer {}",
                self.len
            ))),
        }
    }

    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The stream that it belongs to.
    pub fn stream(&self) -> Stream {
        Stream(self.memory.stream().clone())
    }

    /// The device address of its first element, for kernels on its stream.
    pub fn as_ptr(&self) -> *mut T {
        self.memory.address() as *mut T
    }
}

// SAFETY: every use of the elements is queued on their stream, behind any call that was given them.
unsafe impl<T: Element> Buffer for DeviceBuffer<T> {
    unsafe fn raw(&self) -> RawBuffer {
        let stream = self.memory.stream();
        // SAFETY: as above.
        let raw = unsafe { view(self.as_ptr(), self.len, stream.raw()) };
        RawBuffer { gpu: stream.device().ordinal().try_into().ok(), ..raw }
    }
}

// SAFETY: as above.
unsafe impl<T: Element> BufferMut for DeviceBuffer<T> {
    unsafe fn raw_mut(&mut self) -> RawBuffer {
        // SAFETY: `self` is borrowed exclusively, so the elements may be written too.
        unsafe { self.raw() }
    }
}

/// `len` elements of device memory that another library owns, used in the order of that library's `stream`.
///
/// # Safety
/// `stream` is null, for the default stream, or a `CUstream` or `cudaStream_t` that exists during every call
/// that is given the result. The elements are as [`RawBuffer::new`] requires.
pub unsafe fn view<T: Element>(data: *mut T, len: usize, stream: *mut c_void) -> RawBuffer {
    // SAFETY: the caller's promise.
    unsafe { RawBuffer::new(data.cast(), len, T::DTYPE, Memory::Device { stream: stream as usize }) }
}
