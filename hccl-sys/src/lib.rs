//! Raw bindings to HCCL, the collective library of Huawei's CANN. Programs use `hccl` instead.
//!
//! Nothing is linked. [`Functions::resolve`] fills a table from a library that the caller has
//! opened, and a function that the library lacks returns [`MissingSymbol`] when it is called.
//!
//! This crate serves the other ray-ascend crates. It promises no stable API.

#[allow(missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals)]
mod bindings;

use std::ffi::c_char;

pub use ascend_acl_sys::{MissingSymbol, aclrtStream};
pub use bindings::*;

/// The configuration with nothing set, as the header's inline `HcclCommConfigInit` makes it.
impl Default for HcclCommConfig {
    fn default() -> Self {
        // HCCL reads this prefix to tell which fields the caller knows of.
        let mut prefix = [0; 24];
        prefix[..8].copy_from_slice(&size_of::<Self>().to_ne_bytes());
        prefix[8..12].copy_from_slice(&HCCL_COMM_CONFIG_MAGIC_WORD.to_ne_bytes());
        prefix[12..16].copy_from_slice(&HCCL_COMM_CONFIG_VERSION.to_ne_bytes());
        Self {
            reserved: prefix.map(|byte| c_char::from_ne_bytes([byte])),
            hcclBufferSize: HCCL_COMM_BUFFSIZE_CONFIG_NOT_SET,
            hcclDeterministic: HCCL_COMM_DETERMINISTIC_CONFIG_NOT_SET,
            hcclRdmaTrafficClass: HCCL_COMM_TRAFFIC_CLASS_CONFIG_NOT_SET,
            hcclRdmaServiceLevel: HCCL_COMM_SERVICE_LEVEL_CONFIG_NOT_SET,
            hcclExecTimeOut: HCCL_COMM_EXECTIMEOUT_CONFIG_NOT_SET,
            hcclQos: HCCL_COMM_QOS_CONFIG_NOT_SET,
            hcclSymWinMaxMemSizePerRank: HCCL_DEFAULT_SYMMETRIC_MEMORY_STRIDE,
            // SAFETY: the struct holds only integers.
            ..unsafe { std::mem::zeroed() }
        }
    }
}

// The sizes that every CANN release has kept, and that of this version of the configuration.
const _: () = assert!(size_of::<HcclRootInfo>() == 4108);
const _: () = assert!(size_of::<HcclSendRecvItem>() == 32);
const _: () = assert!(size_of::<HcclCommConfig>() == 2240);
