//! Conversions to and from `candle`.
//!
//! Both ways copy once. Candle owns its elements as a `Vec`, so it can't borrow ours. And any clone
//! of a candle tensor can write them in place, so we can't borrow its own.

use candle_core::{DType as Theirs, Device};
use half::{bf16, f16};

use super::Tensor;
use crate::{DType, Element, Error, Result};

macro_rules! conversions {
    ($($variant:ident $type:ty,)*) => {
        /// Copies a tensor of any layout and on any of candle's devices to the CPU.
        impl TryFrom<&candle_core::Tensor> for Tensor {
            type Error = Error;

            fn try_from(tensor: &candle_core::Tensor) -> Result<Self> {
                match tensor.dtype() {
                    $(Theirs::$variant => from_candle::<$type>(tensor),)*
                    other => Err(unshared(other.as_str())),
                }
            }
        }

        /// Copies a tensor on any device to candle's CPU device.
        impl TryFrom<&Tensor> for candle_core::Tensor {
            type Error = Error;

            fn try_from(tensor: &Tensor) -> Result<Self> {
                let shape = tensor.shape();
                match tensor.dtype() {
                    $(DType::$variant => Self::from_vec(tensor.to_vec::<$type>()?, shape, &Device::Cpu),)*
                    other => return Err(unshared(other.name())),
                }
                .map_err(refused)
            }
        }
    };
}

conversions! { U8 u8, U32 u32, I16 i16, I32 i32, I64 i64, F16 f16, BF16 bf16, F32 f32, F64 f64, }

fn from_candle<T: Element + candle_core::WithDType>(
    tensor: &candle_core::Tensor,
) -> Result<Tensor> {
    let elements = tensor.flatten_all().and_then(|flat| flat.to_vec1::<T>());
    Tensor::from_vec(elements.map_err(refused)?, tensor.dims())
}

fn unshared(dtype: &str) -> Error {
    Error::invalid("converting for candle", format!("{dtype} is not converted: cast it first"))
}

fn refused(error: candle_core::Error) -> Error {
    Error::invalid("converting for candle", error.to_string())
}
