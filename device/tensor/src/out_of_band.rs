//! Serializing a value while its tensors travel some other way.
//!
//! A [`Tensor`] is normally written as its `dtype`, `shape` and `data`, and read back on the CPU.
//! Inside [`collect`] it is written as its place in a list instead, and inside [`provide`] it is
//! taken from that list.

use std::cell::RefCell;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_bytes::ByteBuf;

use crate::{DType, Tensor};

/// The name of the newtype struct that a tensor is to serde.
pub const MARK: &str = "ascend_tensor::Tensor";

thread_local! {
    static LIST: RefCell<Option<Vec<Tensor>>> = const { RefCell::new(None) };
}

/// Calls `serialize`, and gives the tensors that it met on this thread. None is copied.
pub fn collect(serialize: impl FnOnce()) -> Vec<Tensor> {
    provide(Vec::new(), serialize)
}

/// Calls `deserialize`, which takes its tensors from those that [`collect`] gave. It gives them back.
pub fn provide(tensors: Vec<Tensor>, deserialize: impl FnOnce()) -> Vec<Tensor> {
    /// Puts back the list of an outer call, also after a panic.
    struct Outer(Option<Vec<Tensor>>);
    impl Drop for Outer {
        fn drop(&mut self) {
            LIST.set(self.0.take());
        }
    }
    let _outer = Outer(LIST.replace(Some(tensors)));
    deserialize();
    LIST.take().unwrap_or_default()
}

#[derive(Serialize, Deserialize)]
#[serde(rename = "ascend_tensor::Tensor")]
struct Marked<T>(T);

/// Not a bare number, which an untagged enum could take for one of its own.
#[derive(Serialize, Deserialize)]
enum Place {
    #[serde(rename = "$tensor")]
    At(usize),
}

#[derive(Serialize, Deserialize)]
struct Contents {
    dtype: DType,
    shape: Vec<usize>,
    data: ByteBuf,
}

impl Serialize for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let place = LIST.with_borrow_mut(|list| {
            list.as_mut()?.push(self.clone());
            Some(list.as_ref()?.len() - 1)
        });
        if let Some(place) = place {
            return Marked(Place::At(place)).serialize(serializer);
        }
        let data = self.to_bytes().map_err(ser::Error::custom)?.into();
        Marked(Contents { dtype: self.dtype(), shape: self.shape().to_vec(), data })
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Tensor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if LIST.with_borrow(Option::is_some) {
            let Marked(Place::At(place)) = Marked::deserialize(deserializer)?;
            let tensor = LIST.with_borrow(|list| list.as_ref()?.get(place).cloned());
            return tensor
                .ok_or_else(|| de::Error::custom(format!("tensor {place} was not provided")));
        }
        let Marked(Contents { dtype, shape, data }) = Marked::deserialize(deserializer)?;
        Self::from_bytes(&data, dtype, &shape).map_err(de::Error::custom)
    }
}
