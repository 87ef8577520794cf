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

    /// Binds tensors that are to be overwritten, each of the name at its place.
    pub(crate) fn bind_targets<'a>(
        &self,
        names: &[&str],
        tensors: Vec<&'a mut Tensor>,
    ) -> Result<(Arc<Binding>, Targets<'a>)> {
        let named: Vec<_> = names.iter().copied().zip(tensors.iter().map(|one| &**one)).collect();
        let binding = self.bind(&named)?;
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
