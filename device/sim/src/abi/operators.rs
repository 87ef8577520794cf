//! What torch_npu binds as it loads, to compile and run operators.
//!
//! The simulator runs no operator but [a cast](super::aclnn). So these refuse, and a program that
//! needs one gets an error rather than a tensor of garbage. Those that should return a handle return
//! the code too, which only the other functions here are ever given.

use super::Out;
use crate::error::{Result, acl};

fn refuse() -> Result {
    let why = "the simulator runs no operators but a cast. Compute on the CPU, and copy the result";
    Err(failure!(acl::NOT_SUPPORTED, "{why}"))
}

exports! {
    /// What frameworks run operators with.
    OPERATORS {
        // Whether operators are deterministic, and the like.
        aclrtGetSysParamOpt(_option: u32, value: Out<i64>) => value.set(0);
    }
    // Logging, profiling, and settings of what the simulator does not model.
    each {
        aclAppLog aclSetCompileopt aclrtSetOpWaitTimeout MsprofGetHashId MsprofRegisterCallback
        MsprofReportAdditionalInfo MsprofReportApi MsprofReportCompactInfo MsprofSysCycleTime
        aclrtCtxSetSysParamOpt aclrtSetSysParamOpt aclrtSetOpExecuteTimeOut
    } => Ok(());
    each {
        aclCreateDataBuffer aclCreateTensorDesc aclDestroyDataBuffer aclDestroyTensorDesc
        aclGetDeviceCapability aclGetTensorDescDimV2 aclGetTensorDescFormat aclGetTensorDescNumDims
        aclGetTensorDescType aclSetTensorDescName aclSetTensorFormat aclSetTensorPlaceMent
        aclSetTensorShape aclmdlFinalizeDump aclmdlInitDump aclmdlSetDump aclopCompileAndExecute
        aclopCreateAttr aclopDestroyAttr aclopSetAttrBool aclopSetAttrDataType aclopSetAttrFloat
        aclopSetAttrInt aclopSetAttrListBool aclopSetAttrListFloat aclopSetAttrListInt
        aclopSetAttrListListInt aclopSetAttrString
        // Its own kernels and virtual memory, in later releases.
        aclrtBinaryGetFunction aclrtBinaryLoadFromData aclrtDeviceGetBareTgid aclrtFreePhysical
        aclrtGetFunctionAddr aclrtMallocPhysical aclrtMapMem aclrtMemExportToShareableHandle
        aclrtMemImportFromShareableHandle aclrtMemSetPidToShareableHandle aclrtReleaseMemAddress
        aclrtReserveMemAddress aclrtUnmapMem rtDevBinaryRegister rtFunctionRegister
        rtGetC2cCtrlAddr rtKernelLaunch
    } => refuse();
}
