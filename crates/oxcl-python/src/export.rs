//! Reads where an object's memory lies, through DLPack or the buffer protocol.

#![allow(unsafe_code)]

use std::ffi::c_void;

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

/// `DLTensor`, which is all that is read of a legacy `DLManagedTensor`.
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: [*mut c_void; 2],
    flags: u64,
    tensor: Tensor,
}

/// The flags for read-only memory, and for a copy, to which writing would be of no use.
const NOT_WRITABLE: u64 = 0b11;

fn type_name(Tensor { code, bits, lanes, .. }: &Tensor) -> String {
    match (code, lanes) {
        (0, 1) => format!("int{bits}"),
        (1, 1) => format!("uint{bits}"),
        (2, 1) => format!("float{bits}"),
        (4, 1) => format!("bfloat{bits}"),
        (5, 1) => format!("complex{bits}"),
        (6, 1) => "bool".to_owned(),
        (10, 1) => "float8_e4m3fn".to_owned(),
        (12, 1) => "float8_e5m2".to_owned(),
        _ => format!("DLPack type ({code}, {bits}, {lanes})"),
    }
}

/// `(address, count, type, item size, contiguous, writable)` of the tensor in a capsule.
///
/// The capsule is not consumed, so it keeps the memory alive and frees it in the end.
#[pyfunction]
pub fn describe_dlpack(
    capsule: &Bound<'_, PyCapsule>,
) -> PyResult<(usize, usize, String, usize, bool, bool)> {
    // SAFETY: DLPack fixes what a capsule of either name points to, and the version's place in the first.
    let (tensor, flags) = unsafe {
        match capsule.pointer_checked(Some(c"dltensor_versioned")) {
            Ok(pointer) if pointer.cast::<u32>().read() != 1 => {
                return Err(PyBufferError::new_err("only DLPack 0.x and 1.x are supported"));
            }
            Ok(pointer) => {
                let versioned = pointer.cast::<Versioned>().as_ref();
                (&versioned.tensor, versioned.flags)
            }
            Err(_) => (capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref(), 0),
        }
    };
    let bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    if bits % 8 != 0 {
        return Err(PyBufferError::new_err(format!("elements of {bits} bits must be viewed as bytes")));
    }
    let (mut count, mut contiguous) = (1i64, true);
    for axis in (0..tensor.ndim.max(0) as usize).rev() {
        // SAFETY: the shape has `ndim` entries, and so have the strides unless they are null.
        let (length, stride) = unsafe {
            (*tensor.shape.add(axis), (!tensor.strides.is_null()).then(|| *tensor.strides.add(axis)))
        };
        contiguous &= length == 1 || stride.is_none_or(|stride| stride == count);
        count = count.saturating_mul(length);
    }
    let address = tensor.data as usize + tensor.byte_offset as usize;
    let writable = flags & NOT_WRITABLE == 0;
    Ok((address, count as usize, type_name(tensor), bits / 8, contiguous || count == 0, writable))
}

/// The address of a `memoryview`'s first byte.
#[pyfunction]
pub fn buffer_address(view: &Bound<'_, PyAny>) -> PyResult<usize> {
    // PyO3 wants a shape, which a view of a single value lacks.
    let flat = view.getattr("ndim")?.extract::<usize>()? == 0;
    let view = if flat { view.call_method1("cast", ("B",))? } else { view.clone() };
    Ok(PyUntypedBuffer::get(&view)?.buf_ptr() as usize)
}
