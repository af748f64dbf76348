//! Reads C's arguments, and refuses those that mean nothing.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::NonNull;

use oxcl::internal::Place;
use oxcl::{RawBuffer, Scalar};
use oxcl_nccl_sys::DataType;

use crate::outcome::{Result, invalid};

/// A place for an answer, which may come later and from another thread.
#[derive(Clone, Copy)]
pub struct Out<T>(NonNull<T>);

// SAFETY: the caller of `new` gives the place up until the answer has come.
unsafe impl<T> Send for Out<T> {}

impl<T> Out<T> {
    /// # Safety
    /// `place` is null, or writable for as long as this is used.
    pub unsafe fn new(place: *mut T, name: &str) -> Result<Self> {
        NonNull::new(place).map(Self).ok_or_else(|| invalid(format!("{name} is NULL")))
    }

    pub fn set(&self, value: T) {
        // SAFETY: the promise made to `new`.
        unsafe { self.0.write_volatile(value) }
    }
}

/// # Safety
/// `text` is null, or a C string that outlives the result.
pub unsafe fn optional_text<'a>(text: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str());
    text.transpose().map_err(|_| invalid(format!("{name} is not UTF-8")))
}

/// # Safety
/// As for [`optional_text`].
pub unsafe fn text<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    unsafe { optional_text(text, name) }?.ok_or_else(|| invalid(format!("{name} is NULL")))
}

/// # Safety
/// `first` is null, or starts `count` values that outlive the result.
pub unsafe fn list<'a, T>(first: *const T, count: c_int, name: &str) -> Result<&'a [T]> {
    if first.is_null() || count < 1 {
        return Err(invalid(format!("{name} is NULL or empty")));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(first, count as usize) })
}

#[inline]
pub fn index(number: c_int, name: &str) -> Result<usize> {
    usize::try_from(number).map_err(|_| invalid(format!("{name} is {number}, and must not be negative")))
}

#[inline]
pub fn data_type(code: DataType) -> Result<oxcl::DataType> {
    let known = usize::try_from(code.0).ok().and_then(|code| oxcl::DataType::ALL.get(code));
    known.copied().ok_or_else(|| invalid(format!("{} is no ncclDataType_t", code.0)))
}

/// # Safety
/// `value` points to a `dtype` in host memory.
pub unsafe fn scalar(value: *const c_void, dtype: oxcl::DataType) -> Scalar {
    let mut bytes = [0; 8];
    // SAFETY: the caller's promise, and no type is wider than `bytes`.
    unsafe { bytes.as_mut_ptr().copy_from(value.cast(), dtype.size()) };
    Scalar::from_bytes(dtype, bytes)
}

/// The buffers of one call: their type, and where they are.
#[derive(Clone, Copy)]
pub struct Buffers {
    pub dtype: oxcl::DataType,
    pub place: Place,
}

impl Buffers {
    /// # Safety
    /// As for [`RawBuffer::new`], if the call uses the buffer on this rank.
    #[inline]
    pub unsafe fn at(&self, data: *const c_void, count: usize) -> RawBuffer {
        // SAFETY: the caller's promise.
        unsafe { RawBuffer::new(data.cast_mut().cast(), count, self.dtype, self.place.memory) }
    }
}
