//! Conversions to and from `candle`.
//!
//! Both ways copy once. Candle owns its elements as a `Vec`, so it can't borrow ours. And any clone
//! of a candle tensor can write them in place, so we can't borrow its own. [`ForCandle`] needs no
//! copy, since its memory is first ours alone, and then candle's.

use candle_core::{DType as Theirs, Device};
use half::{bf16, f16};
use std::collections::HashMap;
use std::mem;
use std::sync::mpsc::{self, Sender};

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

        fn lend_zeros(dtype: DType, shape: &[usize]) -> Result<(Tensor, HandOver)> {
            match dtype {
                $(DType::$variant => lend::<$type>(shape),)*
                other => Err(unshared(other.name())),
            }
        }
    };
}

conversions! { U8 u8, U32 u32, I16 i16, I32 i32, I64 i64, F16 f16, BF16 bf16, F32 f32, F64 f64, }

/// Named CPU tensors to fill, which then become candle's with no copy.
///
/// ```
/// use ascend_tensor::{DType, ForCandle};
///
/// let mut tensors = ForCandle::zeros([("bias", DType::F32, [2])])?;
/// for (_, tensor) in tensors.iter_mut() {
///     tensor.as_slice_mut::<f32>()?.fill(0.5);
/// }
/// assert_eq!(tensors.finish()?["bias"].to_vec1::<f32>()?, [0.5, 0.5]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct ForCandle(Vec<(String, Tensor, HandOver)>);

/// Gives candle's tensor, if ours over the same memory are gone.
type HandOver = Box<dyn FnOnce() -> Option<candle_core::Result<candle_core::Tensor>> + Send>;

impl ForCandle {
    /// Takes each tensor's name, dtype and shape.
    pub fn zeros(
        layouts: impl IntoIterator<Item = (impl Into<String>, DType, impl AsRef<[usize]>)>,
    ) -> Result<Self> {
        let lent = layouts.into_iter().map(|(name, dtype, shape)| {
            let (tensor, hand_over) = lend_zeros(dtype, shape.as_ref())?;
            Ok((name.into(), tensor, hand_over))
        });
        lent.collect::<Result<_>>().map(Self)
    }

    /// Each name with its tensor. Write into them; don't replace them.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&str, &mut Tensor)> {
        self.0.iter_mut().map(|(name, tensor, _)| (&name[..], tensor))
    }

    /// Gives what `VarBuilder::from_tensors` takes. It fails if a clone or view of one is alive.
    pub fn finish(self) -> Result<HashMap<String, candle_core::Tensor>> {
        let finish = |(name, tensor, hand_over): (String, Tensor, HandOver)| {
            // This waits for queued work, and fails if that has left the bytes undefined.
            tensor.as_bytes()?;
            drop(tensor);
            let is_shared = || refused(format!("{name:?} has a clone: drop it first"));
            let theirs = hand_over().ok_or_else(is_shared)?.map_err(refused)?;
            Ok((name, theirs))
        };
        self.0.into_iter().map(finish).collect()
    }
}

impl std::fmt::Debug for ForCandle {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_map()
            .entries(self.0.iter().map(|(name, tensor, _)| (name, tensor)))
            .finish()
    }
}

/// Sends its elements back when the last tensor over them is dropped.
struct Lent<T>(Vec<T>, Sender<Vec<T>>);

impl<T: bytemuck::Pod> AsMut<[u8]> for Lent<T> {
    fn as_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

impl<T> Drop for Lent<T> {
    fn drop(&mut self) {
        let _ = self.1.send(mem::take(&mut self.0));
    }
}

fn lend<T: Element + bytemuck::Pod + candle_core::WithDType>(
    shape: &[usize],
) -> Result<(Tensor, HandOver)> {
    let (ours, (sender, returned)) = (<T as Element>::DTYPE, mpsc::channel());
    let elements = super::host::zeroed_vec::<T>(ours.byte_len(shape)? / ours.size())?;
    let tensor = Tensor::from_owner_mut(Lent(elements, sender)).view(0, ours, shape)?;
    let shape = shape.to_vec();
    let hand_over =
        move || Some(candle_core::Tensor::from_vec(returned.try_recv().ok()?, shape, &Device::Cpu));
    Ok((tensor, Box::new(hand_over)))
}

fn from_candle<T: Element + candle_core::WithDType>(
    tensor: &candle_core::Tensor,
) -> Result<Tensor> {
    let elements = tensor.flatten_all().and_then(|flat| flat.to_vec1::<T>());
    Tensor::from_vec(elements.map_err(refused)?, tensor.dims())
}

fn unshared(dtype: &str) -> Error {
    refused(format!("{dtype} is not converted: cast it first"))
}

fn refused(problem: impl ToString) -> Error {
    Error::invalid("converting for candle", problem.to_string())
}
