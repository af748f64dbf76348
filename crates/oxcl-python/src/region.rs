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
const SMALL: usize = 256 << 10;

/// Where some elements lie.
#[derive(Clone, Copy)]
pub struct Span {
    address: usize,
    /// In lanes, as are a region's parts.
    count: usize,
    dtype: DataType,
    memory: Memory,
}

impl Span {
    #[inline]
    pub fn new(address: usize, count: usize, element: &Element, memory: Memory) -> Self {
        Self { address, count: count.saturating_mul(element.lanes), dtype: element.dtype, memory }
    }

    /// Whether a call on it is likely to end within some microseconds.
    #[inline]
    pub fn is_small(&self) -> bool {
        self.memory == Memory::Host && self.count.saturating_mul(self.dtype.size()) <= SMALL
    }

    /// For a call that ends before its caller lets go of the owner.
    #[inline]
    pub fn borrowed(self) -> Held {
        // SAFETY: the package vouches for the memory while its owner lives, and its documentation passes on the
        // rule that nothing else uses the memory during the call.
        let raw = unsafe { RawBuffer::new(self.address as *mut u8, self.count, self.dtype, self.memory) };
        Held { raw, _owner: None, _count: None }
    }
}

/// One side of a call.
pub struct Region<'py> {
    object: Bound<'py, PyAny>,
    span: Span,
    element: Bound<'py, Element>,
    pub parts: Option<Parts>,
}

impl<'py> Region<'py> {
    #[inline]
    pub fn new(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let Ok(fields) = object.cast::<PyTuple>() else { return Self::spanning(object.cast()?) };
        let element = fields.get_item(3)?.cast_into::<Element>()?;
        let stream: Option<usize> = fields.get_borrowed_item(4)?.extract()?;
        let (address, count) =
            (fields.get_borrowed_item(1)?.extract()?, fields.get_borrowed_item(2)?.extract()?);
        let memory = stream.map_or(Memory::Host, |stream| Memory::Device { stream });
        let span = Span::new(address, count, element.get(), memory);
        Ok(Self { object: object.clone(), span, element, parts: None })
    }

    /// One buffer from the lowest region to the highest. A call touches nothing between its parts.
    fn spanning(list: &Bound<'py, PyList>) -> PyResult<Self> {
        let refuse = |message: &str| raise(list.py(), invalid(message));
        let all = list.iter().map(|region| Self::new(&region)).collect::<PyResult<Vec<_>>>()?;
        let first = all.first().ok_or_else(|| refuse("the list is empty, but needs a part for each rank"))?;
        all.iter().try_for_each(|region| first.check_alike(region))?;
        let spans = || all.iter().map(|region| region.span);
        let (size, filled) = (first.span.dtype.size(), || spans().filter(|span| span.count > 0));
        let address = filled().map(|span| span.address).min().unwrap_or(0);
        if filled().any(|span| (span.address - address) % size != 0) {
            return Err(refuse("the parts are not aligned for their element type"));
        }
        let offset = |span: Span| if span.count > 0 { (span.address - address) / size } else { 0 };
        let count = filled().map(|span| offset(span) + span.count).max().unwrap_or(0);
        Ok(Self {
            object: list.clone().into_any(),
            span: Span { address, count, ..first.span },
            element: first.element.clone(),
            parts: Some(Parts::at(spans().map(|span| (offset(span), span.count)))),
        })
    }

    /// The engine cannot tell types apart that it sees as the same lanes.
    #[inline]
    pub fn check_alike(&self, other: &Self) -> PyResult<()> {
        let (ours, theirs) = (&self.element().name, &other.element().name);
        let message = match () {
            () if ours != theirs => format!("one buffer holds {ours}, but another {theirs}"),
            () if self.span.memory != other.span.memory => {
                "the buffers are not all on the same device".to_owned()
            }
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
        self.parts.is_none() && self.span.is_small()
    }

    /// For a call that may outlast the caller's reference, `keep` holds the owner.
    #[inline]
    pub fn buffer(&self, keep: bool) -> Held {
        Held { _owner: keep.then(|| Kept::new(&self.object)), ..self.span.borrowed() }
    }

    /// Writes `values` to a host region of as many `int64`.
    pub fn fill(&self, values: &[i64]) -> PyResult<()> {
        let Span { address, count, dtype, memory } = self.span;
        if (dtype, count, memory) != (DataType::I64, values.len(), Memory::Host) {
            return Err(raise(self.object.py(), invalid("the buffer does not fit the indices")));
        }
        if !values.is_empty() {
            // SAFETY: the region holds that many bytes, and the library's own list is apart from it.
            unsafe { (address as *mut u8).copy_from(values.as_ptr().cast(), size_of_val(values)) };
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
    /// Counts as a reference to `count` for as long as its call has it.
    pub fn counted(self, count: &Arc<()>) -> Self {
        Self { _count: Some(count.clone()), ..self }
    }
}

// SAFETY: the memory is valid while its owner lives; see `Span::borrowed`.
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
