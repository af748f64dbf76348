//! Buffers whose element type is known only at run time, in host or GPU memory.

#![allow(unsafe_code)]

use std::sync::Arc;

use oxcl::{Communicator, DataType, Error, Memory, RawBuffer};
use oxcl_cuda::{Allocation, OwnedStream};

use super::values;
use crate::{Device, Result};

/// Where buffers are made.
pub enum Place {
    Host,
    Gpu(Arc<OwnedStream>),
}

impl Place {
    pub fn new(device: Device, comm: &Communicator) -> Result<Self> {
        if device == Device::Cpu {
            return Ok(Self::Host);
        }
        let gpu = oxcl_cuda::Device::open(comm.local_rank() % oxcl_cuda::Device::count()?)?;
        Ok(Self::Gpu(Arc::new(OwnedStream::new(gpu)?)))
    }

    /// Waits for the calls that have only been queued.
    pub fn settle(&self) -> Result {
        match self {
            Self::Host => Ok(()),
            Self::Gpu(stream) => Ok(stream.synchronize()?),
        }
    }
}

pub struct Buffer {
    dtype: DataType,
    /// The buffer, from a plain `malloc`; or the host's copy of it.
    host: Vec<u8>,
    gpu: Option<Allocation>,
}

impl Buffer {
    /// Every bit is set, which is a NaN in each float type.
    pub fn new(place: &Place, dtype: DataType, count: usize) -> Result<Self> {
        let (mut host, bytes) = (Vec::new(), count.saturating_mul(dtype.size()));
        let no_room =
            |_| Error::system(format!("allocate {bytes} bytes"), &std::io::ErrorKind::OutOfMemory.into());
        host.try_reserve_exact(bytes).map_err(no_room)?;
        host.resize(bytes, u8::MAX);
        let gpu = match place {
            Place::Gpu(stream) => Some(Allocation::new(stream.clone(), bytes.max(1))?),
            Place::Host => None,
        };
        let mut buffer = Self { dtype, host, gpu };
        buffer.copy(Toward::Gpu)?;
        Ok(buffer)
    }

    pub fn bytes(&self) -> usize {
        self.host.len()
    }

    /// Repeats `period` through the buffer.
    pub fn fill(&mut self, period: &[u8]) -> Result {
        values::fill(&mut self.host, period);
        self.copy(Toward::Gpu)
    }

    pub fn read(&mut self) -> Result<&[u8]> {
        self.copy(Toward::Host)?;
        Ok(&self.host)
    }

    /// # Safety
    /// Every call that is given the result must have finished, or been queued on the GPU, before this buffer is
    /// next used or dropped.
    pub unsafe fn lend(&mut self) -> RawBuffer {
        let (data, memory) = match &self.gpu {
            Some(gpu) => (gpu.address() as *mut u8, Memory::Device { stream: gpu.stream().raw() as usize }),
            None => (self.host.as_mut_ptr(), Memory::Host),
        };
        // SAFETY: the caller keeps the memory alive and to itself, and GPU memory is freed in stream order.
        unsafe { RawBuffer::new(data, self.host.len() / self.dtype.size(), self.dtype, memory) }
    }

    fn copy(&mut self, toward: Toward) -> Result {
        let Some(gpu) = self.gpu.as_ref().filter(|_| !self.host.is_empty()) else { return Ok(()) };
        let host = self.host.as_mut_ptr() as u64;
        let (to, from) = match toward {
            Toward::Gpu => (gpu.address(), host),
            Toward::Host => (host, gpu.address()),
        };
        // SAFETY: both hold this many bytes, and stay borrowed until the stream has made the copy.
        unsafe { gpu.stream().copy(to, from, self.host.len()) }?;
        Ok(gpu.stream().synchronize()?)
    }
}

enum Toward {
    Gpu,
    Host,
}
