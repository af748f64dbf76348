//! How the values of all ranks are combined.

use crate::named::named_enum;
use crate::{DataType, Element, Error, Result};

/// One value of an element type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Scalar {
    dtype: DataType,
    bytes: [u8; 8],
}

impl Scalar {
    /// The value of type `dtype` whose bytes come first in `bytes`.
    #[doc(hidden)]
    pub fn from_bytes(dtype: DataType, mut bytes: [u8; 8]) -> Self {
        bytes[dtype.size()..].fill(0);
        Self { dtype, bytes }
    }

    /// The value's type.
    pub fn dtype(&self) -> DataType {
        self.dtype
    }

    /// The value as it lies in memory.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.dtype.size()]
    }
}

impl<T: Element> From<T> for Scalar {
    fn from(value: T) -> Self {
        let mut bytes = [0; 8];
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        Self { dtype: T::DTYPE, bytes }
    }
}

/// How a reduction combines the ranks' values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The largest value. NaN wins, and +0 is above -0.
    Max,
    /// The smallest value. NaN wins, and -0 is below +0.
    Min,
    /// The sum, divided once by the number of ranks. Integers round toward zero.
    Avg,
    /// Bitwise AND of integers.
    BitAnd,
    /// Bitwise OR of integers.
    BitOr,
    /// Bitwise XOR of integers.
    BitXor,
    /// The sum, after each rank has multiplied its input by a factor of its own.
    ///
    /// The factor has the buffer's type; for the narrow floats it may also be an `f32`.
    PreMulSum(Scalar),
}

named_enum! {
    /// A [`ReduceOp`] without its factor: the part that all ranks must agree on.
    OpKind {
        /// [`ReduceOp::Sum`]
        Sum = "sum",
        /// [`ReduceOp::Product`]
        Product = "prod" | "product",
        /// [`ReduceOp::Max`]
        Max = "max",
        /// [`ReduceOp::Min`]
        Min = "min",
        /// [`ReduceOp::Avg`]
        Avg = "avg" | "average",
        /// [`ReduceOp::BitAnd`]
        BitAnd = "and" | "band",
        /// [`ReduceOp::BitOr`]
        BitOr = "or" | "bor",
        /// [`ReduceOp::BitXor`]
        BitXor = "xor" | "bxor",
        /// [`ReduceOp::PreMulSum`]
        PreMulSum = "premul-sum",
    }
}

impl ReduceOp {
    /// The op without its factor.
    #[inline]
    pub const fn kind(self) -> OpKind {
        match self {
            Self::Sum => OpKind::Sum,
            Self::Product => OpKind::Product,
            Self::Max => OpKind::Max,
            Self::Min => OpKind::Min,
            Self::Avg => OpKind::Avg,
            Self::BitAnd => OpKind::BitAnd,
            Self::BitOr => OpKind::BitOr,
            Self::BitXor => OpKind::BitXor,
            Self::PreMulSum(_) => OpKind::PreMulSum,
        }
    }

    /// Refuses a type that this op does not apply to.
    #[doc(hidden)]
    #[inline]
    pub fn check(self, dtype: DataType) -> Result<()> {
        match self {
            Self::BitAnd | Self::BitOr | Self::BitXor if dtype.is_float() => {
                Err(Error::invalid(format!("bitwise {} needs an integer type, not {dtype}", self.kind())))
            }
            Self::PreMulSum(factor) if factor.dtype != dtype && factor.dtype != dtype.accumulator() => {
                Err(Error::invalid(format!("the factor is {}, but the buffer holds {dtype}", factor.dtype)))
            }
            _ => Ok(()),
        }
    }
}

impl OpKind {
    /// The op of this kind. `factor` is used by [`OpKind::PreMulSum`] alone.
    pub const fn with_factor(self, factor: Scalar) -> ReduceOp {
        match self {
            Self::Sum => ReduceOp::Sum,
            Self::Product => ReduceOp::Product,
            Self::Max => ReduceOp::Max,
            Self::Min => ReduceOp::Min,
            Self::Avg => ReduceOp::Avg,
            Self::BitAnd => ReduceOp::BitAnd,
            Self::BitOr => ReduceOp::BitOr,
            Self::BitXor => ReduceOp::BitXor,
            Self::PreMulSum => ReduceOp::PreMulSum(factor),
        }
    }

    /// Whether the order of the operands can change a result of this type.
    #[doc(hidden)]
    pub const fn depends_on_order(self, dtype: DataType) -> bool {
        dtype.is_float() && !matches!(self, Self::Max | Self::Min)
    }
}
