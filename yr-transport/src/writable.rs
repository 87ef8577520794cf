//! From read-only views of the store to tensors that their reader may write.

use ascend_tensor::{DType, Tensor};

use crate::store::private::PrivateMappings;
use crate::store::shared::SharedMapping;
use crate::{Result, Tensors};

/// Less than this is quicker to copy than to map.
const MAPPED_FROM: usize = 256 << 10;

/// Replaces each tensor that is not writable already.
pub(crate) fn make_writable(
    mut objects: Vec<Tensors>,
    mappings: &PrivateMappings,
) -> Result<Vec<Tensors>> {
    let tensors = objects.iter_mut().flat_map(|object| &mut object.tensors);
    let mut views = Vec::from_iter(tensors.filter(|tensor| !tensor.is_writable()));
    // The views' buffers must stay in place for as long as `shared` is used, so none is dropped
    // yet.
    let (mut tensors, mut shared) = (vec![None; views.len()], None);
    let mut all: Vec<_> = views.iter().map(|view| &**view).enumerate().collect();
    all.sort_by_cached_key(|(_, view)| (view.allocation_id(), view.as_ptr()));
    for buffer in all.chunk_by(|(_, a), (_, b)| a.allocation_id() == b.allocation_id()) {
        let parts: Vec<_> = buffer.iter().map(|(_, view)| *view).collect();
        let writable = match map_again(&parts, mappings, &mut shared) {
            Some(mapped) => mapped,
            None => parts.iter().map(|view| view.duplicate()).collect::<Result<_, _>>()?,
        };
        buffer.iter().zip(writable).for_each(|((place, _), one)| tensors[*place] = Some(one));
    }
    views.iter_mut().zip(tensors.into_iter().flatten()).for_each(|(view, own)| **view = own);
    Ok(objects)
}

/// Takes views of one buffer, in the order of their addresses.
fn map_again(
    views: &[&Tensor],
    mappings: &PrivateMappings,
    shared: &mut Option<SharedMapping>,
) -> Option<Vec<Tensor>> {
    let first = *views.first()?;
    let start = first.as_ptr().addr();
    let end = views.iter().map(|view| view.as_ptr().addr() + view.byte_len()).max()?;
    if end - start < MAPPED_FROM {
        return None;
    }
    if !shared.as_ref().is_some_and(|known| known.holds(start)) {
        *shared = SharedMapping::at(start);
    }
    let loan = mappings.lend(shared.as_ref()?, start..end)?;
    let data = loan.as_mut_ptr();
    // SAFETY: the loan's pages are this tensor's alone. Until they are written they show the
    // buffer, which the clone of its view keeps unchanged.
    let whole = unsafe {
        Tensor::from_raw_parts(data, DType::U8, &[end - start], None, (loan, first.clone()))
    };
    let parts = views.iter().map(|view| (view.as_ptr().addr() - start, view.dtype(), view.shape()));
    whole.and_then(|whole| whole.split(parts)).ok()
}
