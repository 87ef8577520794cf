//! ACL's prototypes. Addresses that may be on a device are integers.

use std::ffi::c_char;

use super::{In, OpaqueId, Out, Text};
use crate::acl::batch::{self, Attribute, Attributes, Copies};
use crate::acl::callback::{self, Callback};
use crate::acl::copy::{self, Rows};
use crate::acl::{cast, device, event, ipc, memory, registration, stream};
use crate::control;
use crate::settings::SETTINGS;
use crate::state;

const FOREVER: i32 = -1;

extern "C" fn soc_name() -> *const c_char {
    SETTINGS.soc_name.as_ptr()
}

/// An `aclCANNPackageVersion`: the whole version and its four parts, as texts of fixed widths.
fn cann_version() -> Vec<u8> {
    format!("{:\0<128}{:\0<64}{:\0<64}{:\0<64}{:\0<192}", "8.2.RC1", 8, 2, "RC1", "").into_bytes()
}

exports! {
    /// `aclInit`, `aclrt*` and the simulator's own control function.
    ACL {
        ascendSimControl(request: Text, reply: Out<u8>, capacity: usize) =>
            control::serve(request, reply, capacity);

        aclInit(config: Text) => device::initialize(config);
        aclFinalize() => device::finalize();
        aclFinalizeReference(left: Out<u64>) => device::finalize_reference(left);
        aclrtGetVersion(major: Out<i32>, minor: Out<i32>, patch: Out<i32>) =>
            major.set(1).and(minor.set(17)).and(patch.set(0));
        aclsysGetCANNVersion(_package: u32, version: Out<u8>) => version.set_all(&cann_version());
        aclrtGetRunMode(mode: Out<u32>) => mode.set(device::RUNS_ON_HOST);

        aclrtGetDeviceCount(count: Out<u32>) => device::count(count);
        aclrtSetDevice(index: i32) => device::set(index);
        aclrtGetDevice(index: Out<i32>) => index.set(device::probe_context()?.device as i32);
        aclrtResetDevice(index: i32) => device::reset(index, false);
        aclrtResetDeviceForce(index: i32) => device::reset(index, true);
        aclrtQueryDeviceStatus(index: i32, status: Out<u32>) =>
            device::index(index).and_then(|_| status.set(0));
        aclrtGetLogicDevIdByUserDevId(index: i32, id: Out<u32>) => device::physical_id(index, id);
        aclrtGetUserDevIdByLogicDevId(id: u32, index: Out<i32>) => device::visible_index(id, index);
        aclrtDeviceCanAccessPeer(can: Out<i32>, index: i32, peer: i32) =>
            device::can_access_peer(can, index, peer);
        aclrtDeviceEnablePeerAccess(peer: i32, flags: u32) =>
            device::set_peer_access(peer, flags, true);
        aclrtDeviceDisablePeerAccess(peer: i32) => device::set_peer_access(peer, 0, false);
        aclrtSetDeviceSatMode(mode: u32) => cast::set_overflow_mode(mode);
        aclrtGetDeviceSatMode(mode: Out<u32>) => mode.set((!state::lock().operators.saturates()).into());
        aclrtSynchronizeDevice() => stream::synchronize_device(FOREVER);
        aclrtSynchronizeDeviceWithTimeout(ms: i32) => stream::synchronize_device(ms);

        aclrtCreateContext(context: Out<OpaqueId>, index: i32) =>
            device::create_context(context, index);
        aclrtDestroyContext(context: OpaqueId) => device::destroy_context(context);
        aclrtSetCurrentContext(context: OpaqueId) => device::set_context(context);
        aclrtGetCurrentContext(context: Out<OpaqueId>) => context.set(device::probe_context()?.handle);
        aclrtCtxGetCurrentDefaultStream(default: Out<OpaqueId>) =>
            default.set(state::lock().context()?.default_stream);

        aclrtCreateStream(new: Out<OpaqueId>) => stream::create(new, 0, 0);
        aclrtCreateStreamWithConfig(new: Out<OpaqueId>, priority: u32, flags: u32) =>
            stream::create(new, priority, flags);
        aclrtDestroyStream(on: OpaqueId) => stream::destroy(on, false);
        aclrtDestroyStreamForce(on: OpaqueId) => stream::destroy(on, true);
        aclrtSynchronizeStream(on: OpaqueId) => stream::synchronize(on, FOREVER);
        aclrtSynchronizeStreamWithTimeout(on: OpaqueId, ms: i32) => stream::synchronize(on, ms);
        aclrtStreamQuery(on: OpaqueId, status: Out<u32>) => stream::query(on, status);
        aclrtStreamAbort(on: OpaqueId) => stream::abort(on);
        aclrtSetStreamFailureMode(on: OpaqueId, mode: u64) => stream::set_failure_mode(on, mode);
        aclrtGetStreamAvailableNum(count: Out<u32>) => stream::available(count);

        aclrtCreateEvent(new: Out<OpaqueId>) => event::create(new, event::SYNC | event::TIMED, false);
        aclrtCreateEventWithFlag(new: Out<OpaqueId>, flags: u32) => event::create(new, flags, false);
        aclrtCreateEventExWithFlag(new: Out<OpaqueId>, flags: u32) => event::create(new, flags, true);
        aclrtDestroyEvent(which: OpaqueId) => event::destroy(which);
        aclrtRecordEvent(which: OpaqueId, on: OpaqueId) => event::record(which, on);
        aclrtResetEvent(which: OpaqueId, on: OpaqueId) => event::reset(which, on);
        aclrtStreamWaitEvent(on: OpaqueId, which: OpaqueId) => event::make_stream_wait(on, which);
        aclrtQueryEventStatus(which: OpaqueId, status: Out<u32>) => event::query(which, status);
        aclrtSynchronizeEvent(which: OpaqueId) => event::synchronize(which, FOREVER);
        aclrtSynchronizeEventWithTimeout(which: OpaqueId, ms: i32) => event::synchronize(which, ms);
        aclrtEventElapsedTime(ms: Out<f32>, start: OpaqueId, end: OpaqueId) =>
            event::elapsed(ms, start, end);

        aclrtMalloc(new: Out<usize>, size: usize, policy: u32) =>
            memory::allocate_device(new, size, policy);
        aclrtMallocAlign32(new: Out<usize>, size: usize, policy: u32) =>
            memory::allocate_device(new, size, policy);
        aclrtMallocHost(new: Out<usize>, size: usize) => memory::allocate_pinned(new, size);
        aclrtFree(address: usize) => memory::free_device(address);
        aclrtFreeHost(address: usize) => memory::free_pinned(address);
        aclrtGetMemInfo(kind: u32, free: Out<u64>, total: Out<u64>) =>
            memory::info(kind, free, total);
        aclrtPointerGetAttributes(address: usize, attributes: Out<[u32; 7]>) =>
            memory::attributes(address, attributes);
        aclrtHostRegister() => super::plugin::unsupported();
        aclrtHostRegisterV2(address: usize, size: usize, flags: u32) =>
            registration::register(address, size, flags);
        aclrtHostUnregister(address: usize) => registration::unregister(address);

        aclrtIpcMemGetExportKey(address: usize, size: usize, key: Out<u8>, room: usize, flags: u64) =>
            ipc::export(address, size, key, room, flags);
        aclrtIpcMemImportByKey(new: Out<usize>, key: Text, flags: u64) => ipc::import(new, key, flags);
        aclrtIpcMemClose(key: Text) => ipc::close(key);

        aclrtMemcpy(to: usize, room: usize, from: usize, len: usize, kind: u32) =>
            copy::blocking(to, room, from, len, kind);
        aclrtMemcpyAsync(to: usize, room: usize, from: usize, len: usize, kind: u32, on: OpaqueId) =>
            copy::queued(to, room, from, len, kind, on);
        aclrtMemcpyBatch(
            to: In<usize>, room: In<usize>, from: In<usize>, len: In<usize>, count: usize,
            values: In<Attribute>, starts: In<usize>, attributes: usize, failed: Out<usize>
        ) => batch::copy(
            Copies { to, room, from, len, count },
            Attributes { values, starts, count: attributes },
            failed
        );
        aclrtMemcpy2dAsync(
            to: usize, to_pitch: usize, from: usize, from_pitch: usize,
            width: usize, height: usize, kind: u32, on: OpaqueId
        ) => copy::queued_rows(
            [Rows { start: to, pitch: to_pitch }, Rows { start: from, pitch: from_pitch }],
            width, height, kind, on
        );
        aclrtMemset(to: usize, room: usize, value: i32, len: usize) =>
            copy::fill(to, room, value, len, None);
        aclrtMemsetAsync(to: usize, room: usize, value: i32, len: usize, on: OpaqueId) =>
            copy::fill(to, room, value, len, Some(on));

        aclrtSubscribeReport(thread: u64, on: OpaqueId) => callback::subscribe(thread, on);
        aclrtUnSubscribeReport(thread: u64, on: OpaqueId) => callback::unsubscribe(thread, on);
        aclrtLaunchCallback(function: Option<Callback>, data: usize, blocks: u32, on: OpaqueId) =>
            callback::launch(function, data, blocks != 0, on);
        aclrtProcessReport(ms: i32) => callback::process(ms);
    }
    also {
        "aclGetRecentErrMsg" => super::recent_error;
        "aclrtGetSocName" => soc_name;
    }
}
