//! Python's element types and ops in terms of the library's.

use oxcl::{DataType, OpKind, ReduceOp, Result, Scalar};
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::call::named;
use crate::error::{OrRaise, invalid};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Number,
    Bool,
    Complex,
    /// Can be moved, as bytes, but not reduced.
    Opaque,
}

/// An element type, by NumPy's or PyTorch's name for it.
#[pyclass(frozen, module = "oxcl._native")]
pub struct Element {
    #[pyo3(get)]
    pub name: String,
    class: Class,
    /// The engine sees each element as `lanes` of these.
    pub dtype: DataType,
    pub lanes: usize,
}

#[pymethods]
impl Element {
    #[new]
    fn new(name: String, size: usize) -> Self {
        let (class, dtype) = match name.as_str() {
            "bool" => (Class::Bool, DataType::U8),
            "complex32" => (Class::Complex, DataType::F16),
            "complex64" => (Class::Complex, DataType::F32),
            "complex128" => (Class::Complex, DataType::F64),
            name => name.parse().map_or((Class::Opaque, DataType::U8), |dtype| (Class::Number, dtype)),
        };
        Self { name, class, dtype, lanes: size / dtype.size() }
    }

    /// Raises what a reduction of these elements by `op` would.
    fn check_op(&self, op: &Bound<'_, PyAny>) -> PyResult<()> {
        self.named_op(op)?.check(self.dtype).or_raise(op.py())
    }

    /// Whether these are integers or real floats that can be reduced.
    #[getter]
    fn is_number(&self) -> bool {
        self.class == Class::Number
    }
}

impl Element {
    /// `op` is an op's name, or the factor of a pre-multiplied sum.
    pub fn named_op(&self, op: &Bound<'_, PyAny>) -> PyResult<ReduceOp> {
        let (kind, factor) = match op.cast::<PyString>() {
            Ok(name) => match name.to_str()? {
                "sum" => (OpKind::Sum, 1.0),
                name => (named("op", name).or_raise(op.py())?, 1.0),
            },
            Err(_) => (OpKind::PreMulSum, op.extract()?),
        };
        self.op(kind, factor).or_raise(op.py())
    }

    /// The op that does `kind` to these elements.
    #[inline]
    pub fn op(&self, kind: OpKind, factor: f64) -> Result<ReduceOp> {
        let kind = match (self.class, kind) {
            (Class::Number, _) | (Class::Complex, OpKind::Sum | OpKind::Avg | OpKind::PreMulSum) => kind,
            // A bool's byte has to stay 0 or 1.
            (Class::Bool, OpKind::Sum) => OpKind::Max,
            (Class::Bool, _) if !matches!(kind, OpKind::Avg | OpKind::PreMulSum) => kind,
            (Class::Opaque, _) => {
                return Err(invalid(format!("{} elements can be moved, but not reduced", self.name)));
            }
            _ => return Err(invalid(format!("{kind} is not defined for {} elements", self.name))),
        };
        let factor = match self.dtype {
            DataType::F64 => Scalar::from(factor),
            dtype if dtype.is_float() || kind != OpKind::PreMulSum => Scalar::from(factor as f32),
            _ => return Err(invalid(format!("{kind} needs floats, not {} elements", self.name))),
        };
        Ok(kind.with_factor(factor))
    }
}
