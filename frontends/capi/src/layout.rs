//! What a process's tensors hold of a checkpoint.

use std::ffi::{CString, c_char};
use std::sync::OnceLock;

use parking_lot::RwLock;
use ray_ascend_weights::{Layout, LayoutError, ModelConfig, Piece};

use crate::arguments::{
    Extensible, Text, answer, array, create, describe, read_numbers, required, unsigned,
};
use crate::status::{Error, Result, free, guard, ray_ascend_status};

/// Says which pieces of a checkpoint's tensors each local tensor holds.
pub struct ray_ascend_layout(RwLock<Contents>);

struct Contents {
    layout: Layout,
    /// Each tensor's name and shape as C reads them, once it has asked.
    described: OnceLock<Vec<(CString, Vec<i64>)>>,
}

const DROPPED: i64 = -1;

/// A box of a checkpoint's tensor, and where it lies in a local tensor.
#[repr(C)]
pub struct ray_ascend_piece<'a> {
    /// The checkpoint's tensor, with its whole shape.
    name: Text<'a>,
    shape: *const i64,
    ndim: usize,
    /// Where the box starts along each of those axes. NULL for zeros.
    offset: *const i64,
    /// Its length along each. NULL for all the rest.
    extent: *const i64,
    /// Where it starts along each axis of the local tensor. NULL for zeros.
    at: *const i64,
    /// For each of its axes, the local axis that it runs along. NULL for the last ones, in order.
    /// -1 drops an axis along which the box is one element thick.
    axes: *const i64,
}

/// What `ray_ascend_layout_describe` fills in. It is valid until the layout is added to or freed.
#[repr(C)]
pub struct ray_ascend_layout_info {
    size: usize,
    name: *const c_char,
    shape: *const i64,
    ndim: usize,
}

// SAFETY: it is a size, an integer and raw pointers, without padding.
unsafe impl Extensible for ray_ascend_layout_info {
    const FIRST_SIZE: usize = 32;
}

impl ray_ascend_layout {
    fn new(layout: Layout) -> Self {
        Self(RwLock::new(Contents { layout, described: OnceLock::new() }))
    }

    pub(crate) fn to_layout(&self) -> Layout {
        self.0.read().layout.clone()
    }

    fn insert(&self, name: &str, shape: &[usize], pieces: Vec<Piece>) -> Result {
        let mut contents = self.0.write();
        contents.layout.insert(name, shape, pieces)?;
        contents.described.take();
        Ok(())
    }
}

impl From<LayoutError> for Error {
    fn from(error: LayoutError) -> Self {
        Self::invalid(error)
    }
}

impl ray_ascend_piece<'_> {
    /// # Safety
    /// Each array is null, or has as many numbers as its field says.
    unsafe fn read(&self, local_ndim: usize) -> Result<Piece> {
        let optional = |name, first: *const i64, count| {
            // SAFETY: the caller's promise.
            (!first.is_null()).then(|| unsafe { read_numbers(name, first, count) }).transpose()
        };
        // SAFETY: the caller's promise.
        let shape = unsafe { read_numbers("shape", self.shape, self.ndim) }?;
        let offset = optional("offset", self.offset, self.ndim)?.unwrap_or(vec![0; self.ndim]);
        let extent = optional("extent", self.extent, self.ndim)?;
        let mut piece = Piece::of(self.name.required("name")?, &shape)
            .at(optional("at", self.at, local_ndim)?.unwrap_or_default());
        // SAFETY: the caller's promise.
        let axes =
            unsafe { array("axes", self.axes, if self.axes.is_null() { 0 } else { self.ndim }) }?;
        let kept = axes.iter().copied().filter(|&axis| axis != DROPPED);
        piece = piece.axes(unsigned("axes", &Vec::from_iter(kept))?);
        for (axis, &start) in offset.iter().enumerate() {
            if axes.get(axis) == Some(&DROPPED) {
                piece = piece.select(axis, start);
            }
            let end = extent.as_ref().map_or(shape[axis], |extent| start + extent[axis]);
            piece = piece.narrow(axis, start..end);
        }
        Ok(piece)
    }
}

/// A layout with no tensors.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_layout_new(
    out: Option<&mut *mut ray_ascend_layout>,
) -> ray_ascend_status {
    create(out, || Ok(ray_ascend_layout::new(Layout::new())))
}

/// What vLLM holds at `rank` of a tensor-parallel `size`. `config_json` is the text of the
/// config.json of a model of the Llama or Qwen2 family.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_layout_vllm(
    config_json: Text,
    rank: usize,
    size: usize,
    out: Option<&mut *mut ray_ascend_layout>,
) -> ray_ascend_status {
    create(out, || {
        let model = ModelConfig::from_json(config_json.required("config_json")?)?;
        Ok(ray_ascend_layout::new(model.vllm(rank, size)?))
    })
}

/// Says which pieces the local tensor of this name and shape holds, in place of any before.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_layout_add(
    layout: Option<&ray_ascend_layout>,
    name: Text,
    shape: *const i64,
    ndim: usize,
    pieces: *const ray_ascend_piece,
    count: usize,
) -> ray_ascend_status {
    guard(|| {
        let (layout, name) = (required("layout", layout)?, name.required("name")?);
        // SAFETY: C's promise about arrays, also those inside each piece.
        let (shape, pieces) = unsafe {
            let pieces = array("pieces", pieces, count)?.iter().map(|piece| piece.read(ndim));
            (read_numbers("shape", shape, ndim)?, pieces.collect::<Result<_>>()?)
        };
        layout.insert(name, &shape, pieces)
    })
}

/// Adds the rows that FSDP2 gives `rank` of the checkpoint's tensor of this name and whole shape.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_layout_add_fsdp2(
    layout: Option<&ray_ascend_layout>,
    name: Text,
    shape: *const i64,
    ndim: usize,
    rank: usize,
    world_size: usize,
) -> ray_ascend_status {
    guard(|| {
        let (layout, name) = (required("layout", layout)?, name.required("name")?);
        // SAFETY: C's promise about arrays.
        let shape = unsafe { read_numbers("shape", shape, ndim) }?;
        let shards = Layout::fsdp2([(name, shape)], rank, world_size)?;
        let mut shards = shards.tensors().iter();
        shards.try_for_each(|shard| layout.insert(name, shard.shape(), shard.pieces().to_vec()))
    })
}

/// The number of local tensors.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_layout_count(
    layout: Option<&ray_ascend_layout>,
    out: Option<&mut usize>,
) -> ray_ascend_status {
    answer(out, || Ok(required("layout", layout)?.0.read().layout.tensors().len()))
}

/// The name and shape of a local tensor, by its place in name order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_layout_describe(
    layout: Option<&ray_ascend_layout>,
    index: usize,
    out: *mut ray_ascend_layout_info,
) -> ray_ascend_status {
    let find = || {
        let contents = required("layout", layout)?.0.read();
        let all = contents.described.get_or_init(|| {
            let for_c = contents.layout.tensors().iter().map(|tensor| {
                // Names come from C or from a ready layout, and so have no NUL.
                let name = CString::new(tensor.name()).unwrap_or_default();
                (name, tensor.shape().iter().map(|&length| length as i64).collect())
            });
            for_c.collect()
        });
        let (name, shape) = all.get(index).ok_or_else(|| {
            Error::invalid(format!("the layout has {} tensors, so none at {index}", all.len()))
        })?;
        Ok(ray_ascend_layout_info {
            size: 0,
            name: name.as_ptr(),
            shape: shape.as_ptr(),
            ndim: shape.len(),
        })
    };
    // SAFETY: C's promise about sized structs.
    unsafe { describe(out, find) }
}

/// Frees a layout. Weights that were made with it stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_layout_free(layout: Option<Box<ray_ascend_layout>>) {
    free(layout);
}
