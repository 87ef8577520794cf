//! The prototypes of `aclnnCast`, and of the objects that it takes.

use super::{In, OpaqueId, Out};
use crate::acl::cast::{self, Description, natural, naturals};

/// Gives null if it fails.
extern "C" fn create_tensor(
    extent: In<i64>,
    axes: usize,
    dtype: i32,
    strides: In<i64>,
    offset: i64,
    format: i32,
    storage_extent: In<i64>,
    storage_axes: usize,
    storage: usize,
) -> OpaqueId {
    let mut handle = OpaqueId::NULL;
    super::call("aclCreateTensor", || {
        let size = cast::element_size(dtype, format)?;
        let storage_bytes =
            naturals(storage_extent, storage_axes)?.iter().product::<usize>() * size;
        let (extent, strides) = (naturals(extent, axes)?, naturals(strides, axes)?);
        let start = storage + natural(offset)? * size;
        let tensor = Description { extent, strides, dtype, size, start, storage, storage_bytes };
        cast::add_tensor(tensor).map(|added| handle = added)
    });
    handle
}

/// Uses the executor up whatever the outcome, even an injected one.
extern "C" fn launch(workspace: usize, bytes: usize, executor: OpaqueId, on: OpaqueId) -> i32 {
    let executor = cast::take_executor(executor);
    super::call("aclnnCast", || cast::launch(workspace, bytes, executor?, on))
}

exports! {
    /// The tensor descriptions and executors that `aclnn*` takes.
    OPERANDS {
        aclDestroyTensor(tensor: OpaqueId) => cast::destroy_tensor(tensor);
        aclDestroyAclOpExecutor(executor: OpaqueId) => cast::take_executor(executor).map(drop);
    }
    also { "aclCreateTensor" => create_tensor; }
}

exports! {
    /// `aclnnCast`, in its two phases.
    CAST {
        aclnnCastGetWorkspaceSize(
            from: OpaqueId, dtype: i32, to: OpaqueId, bytes: Out<usize>, executor: Out<OpaqueId>
        ) => cast::prepare(from, dtype, to, bytes, executor);
    }
    also { "aclnnCast" => launch; }
}
