//! What the ACL and HCCL bindings hold.

use anyhow::Result;
use bindgen::Builder;

use crate::tools;

pub(crate) const X86_64: &str = "--target=x86_64-unknown-linux-gnu";
pub(crate) const AARCH64: &str = "--target=aarch64-unknown-linux-gnu";

pub(crate) fn acl(builder: Builder, target: &str) -> Result<Builder> {
    Ok(with_header(builder, target, "acl/inc/acl/acl_rt.h")?
        .allowlist_function("aclInit|aclGetRecentErrMsg|aclrtGet(SocName|DeviceCount|MemInfo)")
        .allowlist_function("aclrtSetDevice|aclrt[GS]etCurrentContext|aclrtGetDeviceSatMode")
        .allowlist_function("aclrt(Malloc|Free)(Host)?|aclrtMemcpy(Async)?|aclrtMemset")
        .allowlist_function("aclrtCreateStream|aclrtDestroyStreamForce|aclrtStreamAbort")
        .allowlist_function("aclrtSynchronizeStreamWithTimeout|aclrtStreamWaitEvent")
        .allowlist_function("aclrtCreateEventExWithFlag|aclrt(Record|Destroy)Event")
        .allowlist_function("aclrtQueryEventStatus|aclrtMemcpy(Batch|2dAsync)")
        .allowlist_function("aclrtHost(RegisterV2|Unregister)")
        .allowlist_function("aclrtIpcMem(GetExportKey|ImportByKey|Close)")
        .allowlist_var("ACL_HOST_REG_PINNED|ACL_RT_IPC_MEM_EXPORT_FLAG_DISABLE_PID_VALIDATION")
        .allowlist_var("ACL_RT_IPC_MEM_IMPORT_FLAG_ENABLE_PEER_ACCESS")
        .allowlist_var("ACL_ERROR_INVALID_PARAM|ACL_ERROR_RT_FEATURE_NOT_SUPPORT")
        .allowlist_var("ACL_SUCCESS|ACL_EVENT_SYNC|ACL_ERROR_REPEAT_INITIALIZE")
        .allowlist_var(
            "ACL_ERROR_RT_(MEMORY_ALLOCATION|NO_DEVICE|PARAM_INVALID|NO_(STREAM|EVENT)_RESOURCE)",
        )
        .default_macro_constant_type(bindgen::MacroTypeVariation::Signed))
}

pub(crate) fn hccl(builder: Builder, target: &str) -> Result<Builder> {
    Ok(with_header(builder, target, "hccl/inc/hccl/hccl.h")?
        .allowlist_function("HcclGetRootInfo|HcclCommInit(RootInfo|ClusterInfo)(Config)?")
        .allowlist_function("HcclCommInitAll|HcclCreateSubCommConfig|HcclCommDestroy")
        .allowlist_function("HcclGet(RankSize|RankId|CommAsyncError)")
        .allowlist_function("Hccl(Broadcast|AllReduce|Reduce|Scatter|Barrier)")
        .allowlist_function("Hccl(AllGather|ReduceScatter|AlltoAll)V?")
        .allowlist_function("Hccl(Send|Recv|BatchSendRecv)")
        .allowlist_var("HCCL_COMM_CONFIG_(MAGIC_WORD|VERSION)|HCCL_COMM_.*_NOT_SET")
        .allowlist_var("HCCL_ROOT_INFO_BYTES|HCCL_DEFAULT_SYMMETRIC_MEMORY_STRIDE")
        .blocklist_type("aclrtStream")
        .raw_line("use crate::aclrtStream;"))
}

fn with_header(builder: Builder, target: &str, header: &str) -> Result<Builder> {
    let headers = tools::cann_headers()?;
    let folders = [headers.join(".."), headers.join("acl/inc")];
    // Freestanding, so that no target needs a C library's headers.
    Ok(builder
        .header(headers.join(header).to_string_lossy())
        .clang_args([target, "-ffreestanding", "-xc++"])
        .clang_args(folders.iter().map(|folder| format!("-I{}", folder.display()))))
}
