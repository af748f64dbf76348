//! The twelve element types, in NCCL's order.

use crate::named::named_enum;

named_enum! {
    /// The type of a buffer's elements.
    DataType {
        /// `i8`
        I8 = "i8" | "int8",
        /// `u8`
        U8 = "u8" | "uint8",
        /// `i32`
        I32 = "i32" | "int32",
        /// `u32`
        U32 = "u32" | "uint32",
        /// `i64`
        I64 = "i64" | "int64",
        /// `u64`
        U64 = "u64" | "uint64",
        /// IEEE half precision.
        F16 = "f16" | "float16" | "half",
        /// `f32`
        F32 = "f32" | "float32" | "float",
        /// `f64`
        F64 = "f64" | "float64" | "double",
        /// The upper half of an `f32`.
        BF16 = "bf16" | "bfloat16",
        /// An 8-bit float with 4 exponent bits and no infinity.
        F8E4M3 = "f8e4m3" | "float8_e4m3fn",
        /// An 8-bit float with 5 exponent bits.
        F8E5M2 = "f8e5m2" | "float8_e5m2",
    }
}

impl DataType {
    /// Bytes per element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        !matches!(self, Self::I8 | Self::U8 | Self::I32 | Self::U32 | Self::I64 | Self::U64)
    }

    /// The type that partial results are held in: `f32` for the narrow floats, else this type.
    #[doc(hidden)]
    #[inline]
    pub const fn accumulator(self) -> Self {
        match self {
            Self::F16 | Self::BF16 | Self::F8E4M3 | Self::F8E5M2 => Self::F32,
            other => other,
        }
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that buffers can hold: one for each [`DataType`].
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// This type's name at run time.
    const DTYPE: DataType;
}

macro_rules! elements {
    ($($ty:ty => $dtype:ident),+) => {$(
        impl sealed::Sealed for $ty {}
        impl Element for $ty {
            const DTYPE: DataType = DataType::$dtype;
        }
    )+};
}
elements!(i8 => I8, u8 => U8, i32 => I32, u32 => U32, i64 => I64, u64 => U64, f32 => F32, f64 => F64);
elements!(half::f16 => F16, half::bf16 => BF16, crate::F8E4M3 => F8E4M3, crate::F8E5M2 => F8E5M2);
