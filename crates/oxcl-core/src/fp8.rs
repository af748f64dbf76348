//! The two 8-bit floats. They are our own types, so that the public API holds none of a crate before its 1.0.

use std::fmt;

macro_rules! fp8 {
    ($($(#[$doc:meta])* $name:ident;)+) => {$(
        $(#[$doc])*
        ///
        /// It only stores a value. `bytemuck::cast_slice` makes a slice of it from bytes, or from another crate's type.
        #[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// The value with these bits.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// Its bits.
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// The nearest finite value, or NaN for NaN.
            pub fn from_f32(value: f32) -> Self {
                Self::from_f64(value.into())
            }

            /// The nearest finite value, or NaN for NaN.
            pub fn from_f64(value: f64) -> Self {
                Self(float8::$name::from_f64(value).to_bits())
            }

            /// Its exact value.
            pub fn to_f32(self) -> f32 {
                float8::$name::from_bits(self.0).to_f32()
            }

            /// Its exact value.
            pub fn to_f64(self) -> f64 {
                self.to_f32().into()
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.to_f32().fmt(f)
            }
        }
    )+};
}

fp8! {
    /// An 8-bit float with 4 exponent bits and no infinity: PyTorch's `float8_e4m3fn`.
    F8E4M3;
    /// An 8-bit float with 5 exponent bits: PyTorch's `float8_e5m2`.
    F8E5M2;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conversions_round_to_even_and_saturate() {
        let narrow = |value| (F8E4M3::from_f32(value).to_f32(), F8E5M2::from_f32(value).to_f32());
        assert_eq!(
            [1.0625, -1.375, f32::INFINITY].map(narrow),
            [(1.0, 1.0), (-1.375, -1.5), (448.0, 57344.0)]
        );
        assert!(narrow(f32::NAN).0.is_nan() && narrow(f32::NAN).1.is_nan());
        assert_eq!((F8E4M3::from_bits(0x38).to_f32(), F8E5M2::from_f32(1.0).to_bits()), (1.0, 0x3C));
    }
}
