//! Buffers whose element type is known only at run time, in host or GPU memory.

#![allow(unsafe_code)]

use oxcl::cuda::{DeviceBuffer, Stream};
use oxcl::{Communicator, DataType, Error, Memory, RawBuffer};

use super::values;
use crate::{Device, Result};

/// Where buffers are made.
pub enum Place {
    Host,
    Gpu(Stream),
}

impl Place {
    pub fn new(device: Device, comm: &Communicator) -> Result<Self> {
        Ok(match device {
            Device::Cpu => Self::Host,
            Device::Cuda => Self::Gpu(Stream::for_rank(comm)?),
        })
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
    gpu: Option<DeviceBuffer<u8>>,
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
            Place::Gpu(stream) => Some(DeviceBuffer::from_slice(stream, &host)?),
            Place::Host => None,
        };
        Ok(Self { dtype, host, gpu })
    }

    pub fn bytes(&self) -> usize {
        self.host.len()
    }

    /// Repeats `period` through the buffer.
    pub fn fill(&mut self, period: &[u8]) -> Result {
        values::fill(&mut self.host, period);
        if let Some(gpu) = &mut self.gpu {
            gpu.copy_from_slice(&self.host)?;
        }
        Ok(())
    }

    pub fn read(&mut self) -> Result<&[u8]> {
        if let Some(gpu) = &self.gpu {
            gpu.copy_to_slice(&mut self.host)?;
        }
        Ok(&self.host)
    }

    /// The bytes of a buffer in host memory.
    pub fn host_mut(&mut self) -> &mut [u8] {
        &mut self.host
    }

    /// # Safety
    /// Every call that is given the result must have finished, or been queued on the GPU, before this buffer is
    /// next used or dropped.
    pub unsafe fn lend(&mut self) -> RawBuffer {
        let (data, memory) = match &self.gpu {
            Some(gpu) => (gpu.as_ptr(), Memory::Device { stream: gpu.stream().as_raw() as usize }),
            None => (self.host.as_mut_ptr(), Memory::Host),
        };
        // SAFETY: the caller keeps the memory alive and to itself, and GPU memory is freed in stream order.
        unsafe { RawBuffer::new(data, self.host.len() / self.dtype.size(), self.dtype, memory) }
    }
}
