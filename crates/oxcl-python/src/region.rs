//! Memory as the package describes it: a tuple `(owner, address, count, element, stream)`.
//!
//! The package vouches that the memory is contiguous and valid while `owner` lives. `stream` is `None` for host
//! memory. A list of regions, one for each rank, is a buffer with uneven parts.

#![allow(unsafe_code)]

use std::sync::Arc;

use oxcl::{Buffer, BufferMut, DataType, Memory, Parts, RawBuffer};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::element::Element;
use crate::error::{invalid, raise};
use crate::gil::Kept;

/// A call on up to this many bytes of host memory is likely to end within some microseconds.
pub const SMALL: usize = 256 << 10;

/// One side of a call.
pub struct Region<'py> {
    object: Bound<'py, PyAny>,
    address: usize,
    /// In lanes, as are the parts.
    count: usize,
    element: Bound<'py, Element>,
    memory: Memory,
    pub parts: Option<Parts>,
}

impl<'py> Region<'py> {
    #[inline]
    pub fn new(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let Ok(fields) = object.cast::<PyTuple>() else { return Self::spanning(object.cast()?) };
        let element = fields.get_item(3)?.cast_into::<Element>()?;
        let stream: Option<usize> = fields.get_borrowed_item(4)?.extract()?;
        Ok(Self {
            object: object.clone(),
            address: fields.get_borrowed_item(1)?.extract()?,
            count: fields.get_borrowed_item(2)?.extract::<usize>()?.saturating_mul(element.get().lanes),
            element,
            memory: stream.map_or(Memory::Host, |stream| Memory::Device { stream }),
            parts: None,
        })
    }

    /// One buffer from the lowest region to the highest. A call touches nothing between its parts.
    fn spanning(list: &Bound<'py, PyList>) -> PyResult<Self> {
        let refuse = |message: &str| raise(list.py(), invalid(message));
        let all = list.iter().map(|region| Self::new(&region)).collect::<PyResult<Vec<_>>>()?;
        let first = all.first().ok_or_else(|| refuse("the list is empty, but needs a part for each rank"))?;
        let (size, filled) = (first.element().dtype.size(), || all.iter().filter(|region| region.count > 0));
        let address = filled().map(|region| region.address).min().unwrap_or(0);
        all.iter().try_for_each(|region| first.check_alike(region))?;
        if filled().any(|region| (region.address - address) % size != 0) {
            return Err(refuse("the parts are not aligned for their element type"));
        }
        let offset = |region: &Self| if region.count > 0 { (region.address - address) / size } else { 0 };
        Ok(Self {
            object: list.clone().into_any(),
            address,
            count: filled().map(|region| offset(region) + region.count).max().unwrap_or(0),
            element: first.element.clone(),
            memory: first.memory,
            parts: Some(Parts::at(all.iter().map(|region| (offset(region), region.count)))),
        })
    }

    /// The engine cannot tell types apart that it sees as the same lanes.
    #[inline]
    pub fn check_alike(&self, other: &Self) -> PyResult<()> {
        let (ours, theirs) = (&self.element().name, &other.element().name);
        let message = match () {
            () if ours != theirs => format!("one buffer holds {ours}, but another {theirs}"),
            () if self.memory != other.memory => "the buffers are not all on the same device".to_owned(),
            () => return Ok(()),
        };
        Err(raise(self.object.py(), invalid(message)))
    }

    #[inline]
    pub fn element(&self) -> &Element {
        self.element.get()
    }

    /// Whether a call on it is likely to end within some microseconds.
    #[inline]
    pub fn is_small(&self) -> bool {
        let used = self.count.saturating_mul(self.element().dtype.size());
        self.memory == Memory::Host && self.parts.is_none() && used <= SMALL
    }

    /// For a call that may outlast the caller's reference, `keep` holds the owner.
    #[inline]
    pub fn buffer(&self, keep: bool) -> Held {
        // SAFETY: the package vouches for the memory while its owner lives, and its documentation passes on the
        // rule that nothing else uses the memory during the call.
        let raw =
            unsafe { RawBuffer::new(self.address as *mut u8, self.count, self.element().dtype, self.memory) };
        Held { raw, _owner: keep.then(|| Kept::new(&self.object)), _count: None }
    }

    /// Writes `values` to a host region of as many `int64`.
    pub fn fill(&self, values: &[i64]) -> PyResult<()> {
        if (self.element().dtype, self.count, self.memory) != (DataType::I64, values.len(), Memory::Host) {
            return Err(raise(self.object.py(), invalid("the buffer does not fit the indices")));
        }
        if !values.is_empty() {
            // SAFETY: the region holds that many bytes, and the library's own list is apart from it.
            unsafe { (self.address as *mut u8).copy_from(values.as_ptr().cast(), size_of_val(values)) };
        }
        Ok(())
    }
}

/// A region that the engine may hold, and drop on any thread.
pub struct Held {
    raw: RawBuffer,
    _owner: Option<Kept>,
    _count: Option<Arc<()>>,
}

impl Held {
    /// `count` elements whose owner the caller holds until the call returns.
    #[inline]
    pub fn borrowed(address: usize, count: usize, element: &Element, memory: Memory) -> Self {
        // SAFETY: as in `Region::buffer`.
        let raw = unsafe { RawBuffer::new(address as *mut u8, count * element.lanes, element.dtype, memory) };
        Self { raw, _owner: None, _count: None }
    }

    /// Counts as a reference to `count` for as long as its call has it.
    pub fn counted(self, count: &Arc<()>) -> Self {
        Self { _count: Some(count.clone()), ..self }
    }
}

// SAFETY: the memory is valid while its owner lives; see `Region::buffer`.
unsafe impl Buffer for Held {
    #[inline]
    unsafe fn raw(&self) -> RawBuffer {
        self.raw
    }
}

// SAFETY: as above, and the package refuses read-only memory as an output.
unsafe impl BufferMut for Held {
    #[inline]
    unsafe fn raw_mut(&mut self) -> RawBuffer {
        self.raw
    }
}
