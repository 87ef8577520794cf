//! Element types, under torch's names.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

macro_rules! dtypes {
    ($($variant:ident $name:literal $size:literal,)*) => {
        /// The type of a tensor's elements. It prints and parses as torch's name for it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`torch.", $name, "`.")] $variant,)*
        }

        impl DType {
            /// Every dtype.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Torch's name without the `torch.` prefix, such as `float32`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The size of one element in bytes.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => $size,)* }
            }
        }
    };
}

dtypes! {
    Bool "bool" 1,
    I8 "int8" 1,
    I16 "int16" 2,
    I32 "int32" 4,
    I64 "int64" 8,
    U8 "uint8" 1,
    U16 "uint16" 2,
    U32 "uint32" 4,
    U64 "uint64" 8,
    F16 "float16" 2,
    BF16 "bfloat16" 2,
    F32 "float32" 4,
    F64 "float64" 8,
    Complex32 "complex32" 4,
    Complex64 "complex64" 8,
    Complex128 "complex128" 16,
    F8E4M3Fn "float8_e4m3fn" 1,
    F8E4M3Fnuz "float8_e4m3fnuz" 1,
    F8E5M2 "float8_e5m2" 1,
    F8E5M2Fnuz "float8_e5m2fnuz" 1,
    F8E8M0Fnu "float8_e8m0fnu" 1,
    F4E2M1FnX2 "float4_e2m1fn_x2" 1,
}

impl DType {
    /// The size in bytes of a tensor of this dtype and `shape`.
    ///
    /// # Errors
    /// [`Error::TooLarge`] if the non-zero dimensions come to more than `isize::MAX` bytes.
    #[inline]
    pub fn byte_len(self, shape: &[usize]) -> Result<usize> {
        // Check the product of the non-zero dimensions, so that an empty tensor's strides cannot
        // overflow either.
        let bytes = shape
            .iter()
            .try_fold(self.size(), |bytes, &dim| bytes.checked_mul(dim.max(1)))
            .filter(|&bytes| isize::try_from(bytes).is_ok())
            .ok_or_else(|| Error::TooLarge { dtype: self, shape: shape.to_vec() })?;
        Ok(if shape.contains(&0) { 0 } else { bytes })
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    /// Parses torch's name, with or without the `torch.` prefix.
    fn from_str(text: &str) -> Result<Self> {
        let name = text.strip_prefix("torch.").unwrap_or(text);
        let known = Self::ALL.iter().copied().find(|dtype| dtype.name() == name);
        known.ok_or_else(|| Error::UnknownDType(text.to_owned()))
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for DType {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for DType {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
