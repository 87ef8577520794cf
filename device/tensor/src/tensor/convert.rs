//! Copies that change a tensor's dtype or take part of an axis. On an NPU they go through the host.

use std::borrow::Cow;
use std::ops::RangeBounds;

use half::{bf16, f16};
use num_traits::AsPrimitive;

use super::Tensor;
use super::view::within;
use crate::{DType, Element, Error, Result};

/// An element that converts to others by way of a type that `as` knows.
trait Number: Element {
    type Plain: Copy + 'static;

    fn to_plain(self) -> Self::Plain;
    fn from_plain(plain: Self::Plain) -> Self;
}

macro_rules! numbers {
    ($($($type:ty)* as $plain:ty: $to:expr, $from:expr;)*) => {$($(
        impl Number for $type {
            type Plain = $plain;

            fn to_plain(self) -> $plain {
                $to(self)
            }

            fn from_plain(plain: $plain) -> Self {
                $from(plain)
            }
        }
    )*)*};
}

numbers! {
    i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 as Self: Self::from, Self::from;
    f16 bf16 as f32: Self::to_f32, Self::from_f32;
    bool as f64: f64::from, |plain| plain != 0.0;
}

/// Evaluates `$body` with `$name` as the Rust type of `$dtype`, or gives `None`.
macro_rules! with_number {
    ($dtype:expr, $name:ident => $body:expr) => {
        with_number!($dtype, $name, $body, bool i8 i16 i32 i64 u8 u16 u32 u64 f16 bf16 f32 f64)
    };
    ($dtype:expr, $name:ident, $body:expr, $($type:ty)*) => {
        match $dtype {
            $(<$type>::DTYPE => {
                type $name = $type;
                $body
            })*
            _ => None,
        }
    };
}

impl Tensor {
    /// A copy with another dtype, on the same device.
    ///
    /// It takes `bool`, integers and floats of 16 bits or more. Floats round as in torch, and
    /// integers wrap. A float that an integer can't hold becomes the nearest that it can, or 0 for
    /// a NaN.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() {
            return self.duplicate();
        }
        let cast =
            with_number!(self.dtype(), S => with_number!(dtype, T => Some(self.cast_as::<S, T>())));
        let problem = || {
            format!(
                "{} is not cast to {dtype}: use bool, an integer or a float of 16 bits or more",
                self.dtype()
            )
        };
        self.moved_beside(cast.ok_or_else(|| Error::invalid("cast", problem()))??)
    }

    /// A copy of a range of one axis, on the same device. [`slice`](Self::slice) shares rows instead.
    pub fn narrow(&self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        let refuse =
            |problem| Error::invalid("narrow", format!("{} has no {problem}", self.layout));
        let length = *self.shape().get(axis).ok_or_else(|| refuse(format!("axis {axis}")))?;
        let range =
            within(range, length).map_err(|range| refuse(format!("{range:?} on axis {axis}")))?;
        let mut shape = self.shape().to_vec();
        shape[axis] = range.len();

        let step = self.dtype().byte_len(&shape[axis + 1..])?;
        if shape[..axis].iter().all(|&outer| outer == 1) {
            return self.view(range.start * step, self.dtype(), &shape)?.duplicate();
        }
        let mut part = Self::zeros(self.dtype(), &shape)?;
        if !part.is_empty() {
            let whole = self.on_host()?;
            let rows = whole.as_bytes()?.chunks_exact(length * step);
            for (to, from) in part.as_bytes_mut()?.chunks_exact_mut(range.len() * step).zip(rows) {
                to.copy_from_slice(&from[range.start * step..range.end * step]);
            }
        }
        self.moved_beside(part)
    }

    fn cast_as<S: Number<Plain: AsPrimitive<T::Plain>>, T: Number>(&self) -> Result<Self> {
        let (source, mut target) = (self.on_host()?, Self::zeros(T::DTYPE, self.shape())?);
        for (to, from) in target.as_slice_mut::<T>()?.iter_mut().zip(source.as_slice::<S>()?) {
            *to = T::from_plain(from.to_plain().as_());
        }
        Ok(target)
    }

    /// This tensor, or a copy of it if it is on an NPU or is not aligned for its dtype.
    fn on_host(&self) -> Result<Cow<'_, Self>> {
        let is_usable = self.is_cpu() && self.as_ptr().addr().is_multiple_of(self.dtype().size());
        Ok(if is_usable { Cow::Borrowed(self) } else { Cow::Owned(self.to_cpu()?) })
    }

    /// Puts a CPU tensor on this tensor's device.
    fn moved_beside(&self, other: Self) -> Result<Self> {
        match self.device() {
            Some(device) => device.upload(&other),
            None => Ok(other),
        }
    }
}
