use std::collections::BTreeMap;
use std::ops::Index;
use std::{fmt, vec};

use ascend_tensor::Tensor;

use crate::Result;
use crate::names::Names;

/// The tensors of an object, in the order of the put. Those of a list are named `0`, `1` and so on.
#[derive(Clone, Default)]
pub struct Tensors {
    pub(crate) names: Names,
    pub(crate) tensors: Vec<Tensor>,
    pub(crate) metadata: BTreeMap<String, String>,
}

impl Tensors {
    /// Collects a list or a named map of tensors, which share their memory with the result.
    pub fn new<'a>(tensors: impl IntoIterator<Item: Source<'a>>) -> Result<Self> {
        let (names, tensors) = unzip(tensors, Tensor::clone)?;
        Ok(Self { names, tensors, metadata: BTreeMap::new() })
    }

    pub(crate) fn map(self, change: impl FnMut(Tensor) -> Tensor) -> Self {
        Self { tensors: self.tensors.into_iter().map(change).collect(), ..self }
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.tensors.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.tensors.is_empty()
    }

    /// The bytes of them all.
    pub fn byte_len(&self) -> usize {
        self.tensors.iter().map(Tensor::byte_len).sum()
    }

    /// The tensor of this name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.names.position(name).map(|index| &self.tensors[index])
    }

    /// Each name with its tensor.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.names.iter().zip(&self.tensors)
    }

    /// The tensors without their names.
    pub fn as_slice(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The tensors without their names.
    pub fn into_vec(self) -> Vec<Tensor> {
        self.tensors
    }

    /// The tensors with their names, as a `Vec` of pairs or any map.
    pub fn into_named<C: FromIterator<(String, Tensor)>>(self) -> C {
        self.names.iter().map(str::to_owned).zip(self.tensors).collect()
    }

    /// What [`PutOptions::metadata`](crate::PutOptions::metadata) stored.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }
}

impl Index<usize> for Tensors {
    type Output = Tensor;

    fn index(&self, place: usize) -> &Tensor {
        &self.tensors[place]
    }
}

/// Panics if there is no such name, as a map does. [`Tensors::get`] does not.
impl Index<&str> for Tensors {
    type Output = Tensor;

    #[track_caller]
    fn index(&self, name: &str) -> &Tensor {
        self.get(name).unwrap_or_else(|| panic!("there is no tensor named {name:?}"))
    }
}

impl IntoIterator for Tensors {
    type Item = (String, Tensor);
    type IntoIter = vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.into_named::<Vec<_>>().into_iter()
    }
}

impl<'a> IntoIterator for &'a Tensors {
    type Item = (&'a str, &'a Tensor);
    type IntoIter = Box<dyn ExactSizeIterator<Item = Self::Item> + Send + 'a>;

    fn into_iter(self) -> Self::IntoIter {
        Box::new(self.iter())
    }
}

/// The names of `sources`, and what `keep` makes of each tensor.
pub(crate) fn unzip<'a, T>(
    sources: impl IntoIterator<Item: Source<'a>>,
    keep: impl Fn(&'a Tensor) -> T,
) -> Result<(Names, Vec<T>)> {
    let sources = sources.into_iter().map(Source::into_source);
    let mut kept = Vec::with_capacity(sources.size_hint().0);
    let names = Names::unique(sources.map(|(name, tensor)| {
        kept.push(keep(tensor));
        name
    }))?;
    Ok((names, kept))
}

impl fmt::Debug for Tensors {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_map().entries(self.iter()).finish()
    }
}

/// A tensor to put, with or without a name: the item of a borrowed list, map or list of pairs.
pub trait Source<'a> {
    /// The name, if there is one, and the tensor.
    fn into_source(self) -> (Option<&'a str>, &'a Tensor);
}

impl<'a> Source<'a> for &'a Tensor {
    fn into_source(self) -> (Option<&'a str>, &'a Tensor) {
        (None, self)
    }
}

impl<'a, N: AsRef<str> + ?Sized> Source<'a> for (&'a N, &'a Tensor) {
    fn into_source(self) -> (Option<&'a str>, &'a Tensor) {
        (Some(self.0.as_ref()), self.1)
    }
}

impl<'a, N: AsRef<str>> Source<'a> for &'a (N, Tensor) {
    fn into_source(self) -> (Option<&'a str>, &'a Tensor) {
        (Some(self.0.as_ref()), &self.1)
    }
}

/// A tensor to get into: as [`Source`], but borrowed mutably.
pub trait Target<'a> {
    /// The name, if there is one, and the tensor.
    fn into_target(self) -> (Option<&'a str>, &'a mut Tensor);
}

impl<'a> Target<'a> for &'a mut Tensor {
    fn into_target(self) -> (Option<&'a str>, &'a mut Tensor) {
        (None, self)
    }
}

impl<'a, N: AsRef<str> + ?Sized> Target<'a> for (&'a N, &'a mut Tensor) {
    fn into_target(self) -> (Option<&'a str>, &'a mut Tensor) {
        (Some(self.0.as_ref()), self.1)
    }
}

impl<'a, N: AsRef<str>> Target<'a> for &'a mut (N, Tensor) {
    fn into_target(self) -> (Option<&'a str>, &'a mut Tensor) {
        (Some(self.0.as_ref()), &mut self.1)
    }
}
