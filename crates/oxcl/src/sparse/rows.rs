//! The result of a sparse all-reduce that stays sparse.

use super::blocks::{self, Run};
use super::with_room;
use crate::{BufferMut, DataType, Element, Error, Memory, RawBuffer, Result};

/// Rows of a matrix, by ascending index and each once: what [`SparseCall::all_reduce_rows`] gives.
///
/// A call that is given the result of an earlier one reuses its memory.
///
/// [`SparseCall::all_reduce_rows`]: crate::SparseCall::all_reduce_rows
#[derive(Default)]
pub struct Rows {
    indices: Vec<i64>,
    /// The type and number of the values, once a call has succeeded.
    holds: Option<(DataType, usize)>,
    /// Words, so that they are aligned for any type.
    words: Vec<u64>,
}

impl Rows {
    /// The index of each row.
    pub fn indices(&self) -> &[i64] {
        &self.indices
    }

    /// The rows, one after another. Refused unless they are in host memory, and `T` is the call's type.
    pub fn values<T: Element>(&self) -> Result<&[T]> {
        let count = self.count_of(T::DTYPE)?;
        // SAFETY: the words hold `count` values, are aligned for any `Element`, and any bytes are a valid one.
        Ok(unsafe { std::slice::from_raw_parts(self.words.as_ptr().cast(), count) })
    }

    /// Copies the rows, one after another, to a buffer of exactly their type and length.
    pub fn copy_values(&self, into: &mut (impl BufferMut + ?Sized)) -> Result<()> {
        let into = into.raw_mut();
        let count = self.count_of(into.dtype)?;
        if into.count != count {
            return Err(Error::invalid(format!(
                "the rows have {count} elements, but the buffer {}",
                into.count
            )));
        }
        if into.memory != Memory::Host {
            return Err(Error::invalid("the rows are in host memory, but the buffer is not"));
        }
        // SAFETY: both hold `count` elements, and the buffer is borrowed exclusively.
        unsafe { into.data.copy_from_nonoverlapping(self.words.as_ptr().cast(), count * into.dtype.size()) };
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

    /// Forgets the rows, and gives room for those of `union`, each `length` elements like those of `values`.
    pub(super) fn prepare(&mut self, union: &[Run], length: usize, values: RawBuffer) -> Result<RawBuffer> {
        self.indices.clear();
        self.holds = None;
        let rows = blocks::covered(union);
        if self.indices.capacity() < rows {
            self.indices = with_room(rows)?;
        }
        let count = rows.saturating_mul(length);
        let words = count.saturating_mul(values.dtype.size()).div_ceil(size_of::<u64>());
        if self.words.len() < words {
            self.words = Vec::new();
            self.words = with_room(words)?;
            self.words.resize(words, 0);
        }
        Ok(RawBuffer { data: self.words.as_mut_ptr().cast(), count, ..values })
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
