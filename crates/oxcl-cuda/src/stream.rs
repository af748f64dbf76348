//! Streams, and what they can do besides running kernels.

use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::ops::Deref;
use std::ptr;

use oxcl_core::{Error, Result};

use crate::driver::{Handle, NOT_READY, RowCopy, Rows, WordOp, cuda};
use crate::{Current, Device};

const NON_BLOCKING: c_uint = 1;
const WAIT_64: c_int = 4;
const WRITE_64: c_int = 5;
const MOST_WORD_OPS: usize = 255;
const ANY_MEMORY: c_int = 4;
/// Up to this size, the driver has the compute engine make a plain copy to the device.
const TINY_COPY: usize = 1024;

/// A stream of a device's primary context, which somebody else keeps alive.
#[derive(Debug, Clone, Copy)]
pub struct Stream {
    device: &'static Device,
    raw: Handle,
}

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    /// A caller's `CUstream` or `cudaStream_t`. Null is the default stream.
    ///
    /// # Safety
    /// The stream must exist whenever the result, or a copy of it, is used.
    pub unsafe fn from_raw(device: &'static Device, raw: *mut c_void) -> Self {
        Self { device, raw }
    }

    /// The device that it runs on.
    pub fn device(&self) -> &'static Device {
        self.device
    }

    /// The `CUstream`.
    pub fn raw(&self) -> *mut c_void {
        self.raw
    }

    /// Whether work queued now would be recorded into a CUDA graph.
    pub fn is_capturing(&self, _: &Current) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the stream exists, and `status` is a valid place for the answer.
        unsafe { cuda!(self.device.driver, cuStreamIsCapturing(self.raw, &mut status)) }?;
        Ok(status != 0)
    }

    /// A number that no other stream of this process has had. Refuses a stream of another context.
    pub fn id(&self, _: &Current) -> Result<u64> {
        thread_local! {
            /// The context and number of the stream that passed last. A stream never changes its context.
            static PASSED: Cell<(Handle, u64)> = const { Cell::new((ptr::null_mut(), 0)) };
        }
        let (mut context, mut id) = (ptr::null_mut(), 0);
        // SAFETY: the stream exists, and `id` is a valid place for the answer.
        unsafe { cuda!(self.device.driver, cuStreamGetId(self.raw, &mut id)) }?;
        if PASSED.get() == (self.device.context, id) {
            return Ok(id);
        }
        // SAFETY: as above, for `context`.
        unsafe { cuda!(self.device.driver, cuStreamGetCtx(self.raw, &mut context)) }?;
        if context != self.device.context {
            let device = self.device;
            return Err(Error::invalid(format!("the stream is not in the primary context of {device:?}")));
        }
        PASSED.set((context, id));
        Ok(id)
    }

    /// Whether all its work is done. An error in any kernel of the context shows here.
    pub fn is_idle(&self) -> Result<bool> {
        let _guards = (self.device.enter()?, self.device.relax());
        // SAFETY: the stream exists.
        match unsafe { (self.device.driver.cuStreamQuery)(self.raw) } {
            NOT_READY => Ok(false),
            status => self.device.driver.check("cuStreamQuery", status).map(|()| true),
        }
    }

    /// Whether work queued now would certainly wait for no other.
    pub fn would_start_now(&self) -> Result<bool> {
        let (_current, mut flags) = (self.device.enter()?, 0);
        // SAFETY: the stream exists, and `flags` is a valid place for the answer.
        unsafe { cuda!(self.device.driver, cuStreamGetFlags(self.raw, &mut flags)) }?;
        // The legacy default stream and all blocking ones wait for each other.
        Ok(flags & NON_BLOCKING != 0 && self.is_idle()?)
    }

    /// Waits until all its work is done.
    pub fn synchronize(&self) -> Result<()> {
        let _current = self.device.enter()?;
        // SAFETY: the stream exists.
        unsafe { cuda!(self.device.driver, cuStreamSynchronize(self.raw)) }
    }

    /// Queues a copy between any two kinds of memory.
    ///
    /// # Safety
    /// Both ranges must be valid, apart, and otherwise unused until the stream has made the copy.
    pub unsafe fn copy(&self, into: u64, from: u64, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let _current = self.device.enter()?;
        // SAFETY: the caller's promise.
        unsafe { cuda!(self.device.driver, cuMemcpyAsync(into, from, bytes, self.raw)) }
    }

    /// As [`Stream::copy`] from pinned memory to the device, but without the compute engine, which a GPU that
    /// processes share must first switch to this one's context.
    ///
    /// # Safety
    /// As for [`Stream::copy`].
    pub unsafe fn upload(&self, into: u64, from: u64, bytes: usize) -> Result<()> {
        if !(4..=TINY_COPY).contains(&bytes) {
            // SAFETY: the caller's promise.
            return unsafe { self.copy(into, from, bytes) };
        }
        // Rows with a gap between them go to a copy engine: the first and third quarter, then the other two.
        let (_current, pitch) = (self.device.enter()?, bytes / 2);
        let width = (bytes - pitch).div_ceil(2);
        for start in [0, (bytes - pitch - width) as u64] {
            let rows =
                |address| Rows { origin: [0; 2], memory_type: ANY_MEMORY, host: 0, address, array: 0, pitch };
            let copy = RowCopy { from: rows(from + start), into: rows(into + start), width, height: 2 };
            // SAFETY: the second row ends at `start + pitch + width`, which is at most `bytes`.
            unsafe { cuda!(self.device.driver, cuMemcpy2DAsync_v2(&copy, self.raw)) }?;
        }
        Ok(())
    }

    /// Waits for the stream, and makes a copy to or from host memory that need not be pinned.
    ///
    /// # Safety
    /// Both ranges must be valid, apart, and otherwise unused until this returns.
    pub unsafe fn copy_now(&self, into: u64, from: u64, bytes: usize) -> Result<()> {
        // Such a copy would otherwise wait for the stream inside the driver, where it holds up other threads.
        self.synchronize()?;
        // SAFETY: the caller's promise, and this waits for the copy.
        unsafe { self.copy(into, from, bytes) }?;
        self.synchronize()
    }

    /// Queues a kernel that copies whatever three words at `order` say when it runs: where to, where from, and
    /// how many bytes. It is sized for up to a megabyte.
    ///
    /// # Safety
    /// Then the words, and the two ranges, must be as for [`Stream::copy`].
    pub unsafe fn copy_as_told(&self, current: &Current, order: u64) -> Result<()> {
        // SAFETY: it is the kernel's argument, and the caller vouches for the address.
        unsafe { self.launch(current, self.device.kernels()?.copy_as_told, [32, 256], &order) }
    }

    /// # Safety
    /// `argument` is the one that `kernel` takes, and every address in it is valid when the kernel runs.
    pub(crate) unsafe fn launch<T>(
        &self,
        _: &Current,
        kernel: Handle,
        [blocks, threads]: [u32; 2],
        argument: &T,
    ) -> Result<()> {
        let (mut arguments, extra) = ([ptr::from_ref(argument).cast_mut().cast()], ptr::null_mut());
        // SAFETY: the caller's promise. The driver only copies the argument, and does so now.
        unsafe {
            let arguments = arguments.as_mut_ptr();
            cuda!(
                self.device.driver,
                cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, self.raw, arguments, extra)
            )
        }
    }

    /// Device memory with any contents, for the work that this stream gets from now on.
    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        let (_current, mut address) = (self.device.enter()?, 0);
        // SAFETY: the stream exists, and `address` is a valid place for the answer.
        unsafe { cuda!(self.device.driver, cuMemAllocAsync(&mut address, bytes.max(1), self.raw)) }?;
        Ok(address)
    }

    /// Frees memory from [`Stream::allocate`], once this stream has done the work that it has now.
    ///
    /// # Safety
    /// Nothing uses the memory after that.
    pub unsafe fn free(&self, address: u64) -> Result<()> {
        let _current = self.device.enter()?;
        // SAFETY: the caller's promise.
        unsafe { cuda!(self.device.driver, cuMemFreeAsync(address, self.raw)) }
    }

    /// Queues the zeroing of device memory.
    ///
    /// # Safety
    /// The range must be valid, and otherwise unused, until the stream has zeroed it.
    pub unsafe fn zero(&self, address: u64, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let _current = self.device.enter()?;
        // SAFETY: the caller's promise.
        unsafe { cuda!(self.device.driver, cuMemsetD8Async(address, 0, bytes, self.raw)) }
    }
}

/// A stream of our own. It does not wait for the default stream, and dropping it does not wait for it.
#[derive(Debug)]
pub struct OwnedStream(Stream);

impl OwnedStream {
    /// A new stream.
    pub fn new(device: &'static Device) -> Result<Self> {
        Self::with_priority(device, 0)
    }

    /// A new stream of the highest priority, for work that others' must not hold up.
    pub fn urgent(device: &'static Device) -> Result<Self> {
        // The driver takes the nearest priority that it has.
        Self::with_priority(device, -100)
    }

    fn with_priority(device: &'static Device, priority: c_int) -> Result<Self> {
        let (_current, mut raw) = (device.enter()?, ptr::null_mut());
        // SAFETY: `raw` is a valid place for the answer.
        unsafe { cuda!(device.driver, cuStreamCreateWithPriority(&mut raw, NON_BLOCKING, priority)) }?;
        Ok(Self(Stream { device, raw }))
    }
}

impl Deref for OwnedStream {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.0
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        if let Ok(_current) = self.device.enter() {
            // SAFETY: the stream is ours. The driver keeps it until its queued work is done.
            unsafe { (self.device.driver.cuStreamDestroy_v2)(self.raw) };
        }
    }
}

/// Writes to 64-bit words and waits for them, gathered so that a stream takes them in one driver call.
///
/// A stream that waits for a word holds no part of the GPU, so other processes can use it meanwhile.
#[derive(Debug, Default)]
pub struct WordOps(Vec<WordOp>);

impl WordOps {
    /// Adds a write, which becomes visible after all that the stream wrote before it.
    pub fn write(&mut self, address: u64, value: u64) {
        self.0.push(WordOp { operation: WRITE_64, address, value, flags_and_padding: [0; 3] });
    }

    /// Adds a wait until the word, read as signed, is at least `value`.
    pub fn wait(&mut self, address: u64, value: u64) {
        self.0.push(WordOp { operation: WAIT_64, address, value, flags_and_padding: [0; 3] });
    }

    /// Queues what was gathered, in order, and forgets it.
    ///
    /// # Safety
    /// Every word must be aligned, and stay mapped for the device until the stream is past it.
    pub unsafe fn queue(&mut self, _: &Current, stream: Stream) -> Result<()> {
        let result = self.0.chunks_mut(MOST_WORD_OPS).try_for_each(|ops| {
            let (count, ops) = (ops.len() as c_uint, ops.as_mut_ptr());
            // SAFETY: the driver reads `count` entries now, and the caller vouches for the addresses.
            unsafe { cuda!(stream.device.driver, cuStreamBatchMemOp_v2(stream.raw, count, ops, 0)) }
        });
        self.0.clear();
        result
    }
}
