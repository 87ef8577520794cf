//! Binds a process's tensors to its layout, and again only once they have changed.

use std::sync::Arc;

use ascend_tensor::{DType, Tensor};
use parking_lot::Mutex;
use reshard::{Dims, Layout};

use crate::Result;
use crate::description::{Binding, Targets, address};

#[derive(Debug)]
pub(crate) struct Binder {
    layout: Layout,
    last: Mutex<Option<(Vec<Seen>, Arc<Binding>)>>,
}

/// A worker's tensors, ready to be overwritten.
pub(crate) type Bound<'a> = (Arc<Binding>, Targets<'a>);

/// All of a tensor that a binding depends on.
#[derive(Debug)]
struct Seen {
    name: String,
    address: (Option<u32>, usize),
    dtype: DType,
    shape: Dims,
}

impl Binder {
    pub(crate) fn new(layout: Layout) -> Self {
        Self { layout, last: Mutex::default() }
    }

    /// As [`Binding::new`].
    pub(crate) fn bind(&self, named: &[(&str, &Tensor)]) -> Result<Arc<Binding>> {
        let mut last = self.last.lock();
        if let Some((seen, binding)) = &*last
            && seen.len() == named.len()
            && seen.iter().zip(named).all(|(seen, &(name, tensor))| seen.is(name, tensor))
        {
            return Ok(Arc::clone(binding));
        }
        let binding = Arc::new(Binding::new(&self.layout, named)?);
        let seen = named.iter().map(|&(name, tensor)| Seen::of(name, tensor));
        *last = Some((seen.collect(), Arc::clone(&binding)));
        Ok(binding)
    }

    pub(crate) fn last(&self) -> Option<Arc<Binding>> {
        self.last.lock().as_ref().map(|(_, binding)| Arc::clone(binding))
    }

    /// Binds tensors that are to be overwritten.
    pub(crate) fn bind_targets<'a>(
        &self,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a mut Tensor)>,
    ) -> Result<Bound<'a>> {
        let (names, tensors): (Vec<_>, Vec<_>) = tensors.into_iter().unzip();
        let named = names.iter().zip(&tensors).map(|(name, tensor)| (name.as_ref(), &**tensor));
        let binding = self.bind(&Vec::from_iter(named))?;
        let targets = binding.targets(tensors)?;
        Ok((binding, targets))
    }
}

impl Seen {
    fn of(name: &str, tensor: &Tensor) -> Self {
        let (address, dtype, shape) = (address(tensor), tensor.dtype(), tensor.shape().into());
        Self { name: name.to_owned(), address, dtype, shape }
    }

    fn is(&self, name: &str, tensor: &Tensor) -> bool {
        (&self.name[..], self.address, self.dtype, &self.shape[..])
            == (name, address(tensor), tensor.dtype(), tensor.shape())
    }
}
