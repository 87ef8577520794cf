//! The Rust types that a tensor's bytes can be viewed as.

use bytemuck::checked::{self, CheckedCastError};
use half::{bf16, f16};

use crate::DType;

/// A Rust type that stands for one [`DType`].
///
/// A complex number is `[real, imaginary]`. The 8-bit and 4-bit floats have no Rust type: use
/// [`Tensor::as_bytes`](crate::Tensor::as_bytes).
pub trait Element: bytemuck::NoUninit + Send + Sync + Cast {
    /// The dtype of a tensor of these elements.
    const DTYPE: DType;
}

/// Seals [`Element`], and lets all types but `bool` skip the scan for invalid values.
mod sealed {
    use super::CheckedCastError;

    pub trait Cast: Sized {
        /// A type of the same layout for which all bit patterns are valid.
        type Bits: bytemuck::Pod;

        fn cast(bits: &[Self::Bits]) -> Result<&[Self], CheckedCastError>;
        fn cast_mut(bits: &mut [Self::Bits]) -> Result<&mut [Self], CheckedCastError>;
        fn cast_vec(bits: Vec<Self::Bits>) -> Result<Vec<Self>, CheckedCastError>;
    }
}
pub(crate) use sealed::Cast;

macro_rules! plain_elements {
    ($($type:ty => $dtype:ident,)*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl Cast for $type {
            type Bits = Self;

            fn cast(bits: &[Self]) -> Result<&[Self], CheckedCastError> {
                Ok(bits)
            }

            fn cast_mut(bits: &mut [Self]) -> Result<&mut [Self], CheckedCastError> {
                Ok(bits)
            }

            fn cast_vec(bits: Vec<Self>) -> Result<Vec<Self>, CheckedCastError> {
                Ok(bits)
            }
        }
    )*};
}

plain_elements! {
    i8 => I8,
    i16 => I16,
    i32 => I32,
    i64 => I64,
    u8 => U8,
    u16 => U16,
    u32 => U32,
    u64 => U64,
    f16 => F16,
    bf16 => BF16,
    f32 => F32,
    f64 => F64,
    [f16; 2] => Complex32,
    [f32; 2] => Complex64,
    [f64; 2] => Complex128,
}

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

impl Cast for bool {
    type Bits = u8;

    fn cast(bits: &[u8]) -> Result<&[Self], CheckedCastError> {
        checked::try_cast_slice(bits)
    }

    fn cast_mut(bits: &mut [u8]) -> Result<&mut [Self], CheckedCastError> {
        checked::try_cast_slice_mut(bits)
    }

    fn cast_vec(bits: Vec<u8>) -> Result<Vec<Self>, CheckedCastError> {
        Self::cast(&bits).map(<[Self]>::to_vec)
    }
}
