//! CANN's cast operator, and the tensor descriptions that it takes.
//!
//! These are written out, since the headers that the other bindings come from lack them.

#![allow(missing_docs, non_camel_case_types, non_snake_case)]

use core::ffi::{c_int, c_void};

use crate::{aclError, aclrtStream};

pub type aclTensor = c_void;
pub type aclOpExecutor = c_void;
pub type aclDataType = c_int;

pub const ACL_FLOAT: aclDataType = 0;
pub const ACL_FLOAT16: aclDataType = 1;
pub const ACL_INT8: aclDataType = 2;
pub const ACL_INT32: aclDataType = 3;
pub const ACL_INT16: aclDataType = 6;
pub const ACL_INT64: aclDataType = 9;
pub const ACL_COMPLEX128: aclDataType = 17;
pub const ACL_BF16: aclDataType = 27;
pub const ACL_FORMAT_ND: c_int = 2;

sdk_loader::optional_function_table! {
    pub fn aclCreateTensor(
        extent: *const i64,
        axes: u64,
        dtype: aclDataType,
        strides: *const i64,
        offset: i64,
        format: c_int,
        storage_extent: *const i64,
        storage_axes: u64,
        storage: *mut c_void,
    ) -> *mut aclTensor;
    pub fn aclDestroyTensor(tensor: *const aclTensor) -> aclError;
    pub fn aclDestroyAclOpExecutor(executor: *mut aclOpExecutor) -> aclError;
    pub fn aclnnCastGetWorkspaceSize(
        source: *const aclTensor,
        dtype: aclDataType,
        target: *mut aclTensor,
        workspace_bytes: *mut u64,
        executor: *mut *mut aclOpExecutor,
    ) -> aclError;
    pub fn aclnnCast(
        workspace: *mut c_void,
        workspace_bytes: u64,
        executor: *mut aclOpExecutor,
        stream: aclrtStream,
    ) -> aclError;
}
