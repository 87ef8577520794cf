//! CANN internals that the datasystem's device plugin imports.
//!
//! The plugin binds all of them as it loads, but its RDMA route is the only caller of most. Those
//! refuse, so that taking that route is an error rather than a transfer of nothing.

use super::{In, OpaqueId, Out, call};
use crate::acl::ffts::{self, Launch};
use crate::acl::{device, notify};
use crate::error::{Result, acl};
use crate::settings::SETTINGS;

pub(super) fn unsupported() -> Result {
    Err(failure!(acl::NOT_SUPPORTED, "the simulator does not model this function"))
}

extern "C" fn net_init() -> i32 {
    call("HcclNetInit", unsupported)
}

extern "C" fn net_deinit() -> i32 {
    call("HcclNetDeInit", unsupported)
}

exports! {
    /// `rt*`.
    RUNTIME {
        rtNotifyCreate(index: i32, new: Out<OpaqueId>) => notify::create(index, new);
        rtNotifyDestroy(which: OpaqueId) => notify::destroy(which);
        rtNotifyRecord(which: OpaqueId, on: OpaqueId) => notify::record(which, on);
        rtNotifyWait(which: OpaqueId, on: OpaqueId) => notify::wait(which, on);
        rtGeneralCtrl(launch: In<Launch>, words: u32, kind: u32) =>
            ffts::launch(launch, words, kind);
        rtGetDeviceInfo(index: i32, module: i32, item: i32, value: Out<i64>) =>
            ffts::device_info(index, module, item, value);
        rtGetDevicePhyIdByIndex(index: i32, id: Out<u32>) => device::physical_id(index, id);
        rtGetSocVersion(name: Out<u8>, capacity: u32) =>
            name.set_text(&SETTINGS.soc_name.to_string_lossy(), capacity as usize);
    }
    each {
        rtDeviceGetBareTgid rtGetNotifyAddress rtGetNotifyID rtGetVisibleDeviceIdByLogicDeviceId
        rtIpcCloseMemory rtIpcOpenMemory rtIpcOpenNotify rtIpcSetMemoryName rtIpcSetNotifyName
        rtMalloc rtNotifyGetAddrOffset rtRDMADBSend rtSetIpcMemPid rtSetIpcNotifyPid
    } => unsupported();
}

exports! {
    /// HCCL's internals.
    PLATFORM {}
    each { hrtGetDevicePhyIdByIndex hrtGetDeviceRefresh } => unsupported();
    also {
        "_Z11HcclNetInit13NICDeploymentiibb" => net_init;
        "_Z13HcclNetDeInit13NICDeploymentiib" => net_deinit;
    }
}

exports! {
    /// `Ra*`.
    RDMA {}
    each {
        RaDeinit RaDeregisterMr RaGetIfaddrs RaGetIfnum RaGetNotifyBaseAddr RaGetQpStatus
        RaGetSockets RaInit RaMrDereg RaMrReg RaQpConnectAsync RaQpCreateWithAttrs RaQpDestroy
        RaRdevDeinit RaRdevGetHandle RaRdevInitV2 RaRegisterMr RaSendWr RaSendWrlistExt
        RaSetQpAttrQos RaSetQpAttrRetryCnt RaSetQpAttrTimeout RaSocketBatchClose
        RaSocketBatchConnect RaSocketDeinit RaSocketInit RaSocketListenStart RaSocketListenStop
        RaSocketWhiteListAdd RaSocketWhiteListDel RaTypicalSendWr
    } => unsupported();
}
