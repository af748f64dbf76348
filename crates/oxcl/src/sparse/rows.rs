//! The result of a sparse all-reduce that stays sparse.

use std::sync::Arc;

use oxcl_cuda::{Allocation, Device};

use super::blocks::{self, Run};
use super::device::Gpu;
use super::request::Sum;
use super::with_room;
use crate::backend::device::stream_on;
use crate::{BufferMut, DataType, Element, Error, Memory, RawBuffer, Result};

/// Rows of a matrix, by ascending index and each once: what [`SparseCall::all_reduce_rows`] gives.
///
/// The values are in the same kind of memory as the call's. A call that is given the result of an earlier one
/// reuses its memory.
///
/// ```
/// let comm = oxcl::Communicator::from_env()?;
/// let rows = comm.sparse_all_reduce_rows(&[1u32, 2, 10, 20], &[5i64, 5], 2)?;
/// assert_eq!(rows.indices(), [5]);
/// assert_eq!(rows.values::<u32>()?, [11, 22].map(|each| each * comm.world_size() as u32));
/// # Ok::<(), oxcl::Error>(())
/// ```
///
/// [`SparseCall::all_reduce_rows`]: crate::SparseCall::all_reduce_rows
#[derive(Default)]
pub struct Rows {
    indices: Vec<i64>,
    /// The type and number of the values, once a call has succeeded.
    holds: Option<(DataType, usize)>,
    room: Room,
}

/// Memory for the values.
enum Room {
    /// Words, so that they are aligned for any type.
    Host(Vec<u64>),
    /// With its size in bytes.
    Device(Arc<Allocation>, usize),
}

impl Default for Room {
    fn default() -> Self {
        Self::Host(Vec::new())
    }
}

impl Room {
    fn new(bytes: usize, gpu: Option<&Gpu>) -> Result<Self> {
        if let Some(gpu) = gpu {
            return Ok(Self::Device(gpu.allocate(bytes)?, bytes));
        }
        let len = bytes.div_ceil(size_of::<u64>());
        let mut words = with_room(len)?;
        words.resize(len, 0);
        Ok(Self::Host(words))
    }

    fn serves(&self, bytes: usize, gpu: Option<&Gpu>) -> bool {
        match (self, gpu) {
            (Self::Host(words), None) => bytes <= size_of_val(&words[..]),
            (Self::Device(memory, size), Some(gpu)) => {
                bytes <= *size && memory.stream().device().ordinal() == gpu.own.device().ordinal()
            }
            _ => false,
        }
    }
}

impl Rows {
    /// The index of each row.
    pub fn indices(&self) -> &[i64] {
        &self.indices
    }

    /// The rows, one after another. Refused unless they are in host memory, and `T` is the call's type.
    pub fn values<T: Element>(&self) -> Result<&[T]> {
        let count = self.count_of(T::DTYPE)?;
        let Room::Host(words) = &self.room else {
            return Err(Error::invalid("the rows are in device memory: use copy_values"));
        };
        // SAFETY: the words hold `count` values, are aligned for any `Element`, and any bytes are a valid one.
        Ok(unsafe { std::slice::from_raw_parts(words.as_ptr().cast(), count) })
    }

    /// Copies the rows, one after another, to a buffer of exactly their type and length, in any memory.
    ///
    /// This waits for the stream of a device buffer.
    pub fn copy_values(&self, into: &mut (impl BufferMut + ?Sized)) -> Result<()> {
        // SAFETY: the buffer stays borrowed until the copy has finished.
        let into = unsafe { into.raw_mut() };
        let count = self.count_of(into.dtype)?;
        if into.count != count {
            return Err(Error::invalid(format!(
                "the rows have {count} elements, but the buffer {}",
                into.count
            )));
        }
        let (to, bytes) = (into.data as u64, count * into.dtype.size());
        let from = match &self.room {
            _ if bytes == 0 => return Ok(()),
            Room::Host(words) => words.as_ptr() as u64,
            Room::Device(memory, _) => memory.address(),
        };
        // SAFETY: both hold that many bytes, the buffer is borrowed exclusively, and it vouches for its stream.
        unsafe {
            match (into.memory, &self.room) {
                (Memory::Device { stream }, _) => {
                    let nowhere =
                        || Error::invalid(format!("the buffer, at {to:#x}, is not in any GPU's memory"));
                    stream_on(Device::holding(to)?.ok_or_else(nowhere)?, stream).copy_now(to, from, bytes)?;
                }
                (Memory::Host, Room::Device(memory, _)) => memory.stream().copy_now(to, from, bytes)?,
                (Memory::Host, Room::Host(words)) => into.data.copy_from(words.as_ptr().cast(), bytes),
            }
        }
        Ok(())
    }

    fn count_of(&self, dtype: DataType) -> Result<usize> {
        match self.holds {
            Some((held, _)) if held != dtype => {
                Err(Error::invalid(format!("the rows hold {held}, not {dtype}")))
            }
            holds => Ok(holds.map_or(0, |(_, count)| count)),
        }
    }

    /// Forgets the rows, and gives room for those of `sum`, each of `length` elements.
    pub(super) fn prepare(&mut self, sum: &Sum, length: usize, gpu: Option<&mut Gpu>) -> Result<RawBuffer> {
        self.indices.clear();
        self.holds = None;
        let rows = blocks::covered(&sum.union);
        if self.indices.capacity() < rows {
            self.indices = with_room(rows)?;
        }
        let count = rows.saturating_mul(length);
        let bytes = count.saturating_mul(sum.values.dtype.size());
        if !self.room.serves(bytes, gpu.as_deref()) {
            // The old memory goes first, so that the two need not fit side by side.
            self.room = Room::default();
            self.room = Room::new(bytes, gpu.as_deref())?;
        }
        let data = match &mut self.room {
            Room::Host(words) => words.as_mut_ptr().cast(),
            Room::Device(memory, _) => {
                gpu.into_iter().for_each(|gpu| gpu.keep(memory.clone()));
                memory.address() as *mut u8
            }
        };
        Ok(RawBuffer { data, count, ..sum.values })
    }

    /// Declares that the room from `prepare` now holds the sums.
    pub(super) fn finish(&mut self, union: &[Run], sums: RawBuffer) {
        self.indices.extend(union.iter().flat_map(|&[start, end]| start..end).map(|index| index as i64));
        self.holds = Some((sums.dtype, sums.count));
    }
}

impl std::fmt::Debug for Rows {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Rows").field("rows", &self.indices.len()).finish_non_exhaustive()
    }
}
