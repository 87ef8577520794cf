//! HCCL's prototypes.

use std::ffi::c_char;

use super::{In, OpaqueId, Out, Text};
use crate::error::hccl;
use crate::hccl::collective::{self, Data};
use crate::hccl::launch::{Launch, Target};
use crate::hccl::meeting::RootInfo;
use crate::hccl::point_to_point::{self, Item};
use crate::hccl::uneven::{self, Parts};
use crate::hccl::{communicator, config, init};

/// The number of `HcclCommConfig` features, up to the buffer name.
extern "C" fn config_capability() -> u32 {
    12
}

extern "C" fn error_string(code: i32) -> *const c_char {
    let text = match code {
        0 => c"success",
        1 => c"bad parameter",
        2 => c"null pointer",
        3 | 24 => c"out of memory",
        4 => c"internal error",
        5 => c"not supported",
        6 => c"resource not found",
        7 => c"resource unavailable",
        8 => c"system call failed",
        9 => c"timed out",
        10 => c"cannot open a file",
        11..=14 | 19 | 21 => c"network error",
        15 => c"runtime call failed",
        20 => c"try again",
        _ => c"unknown error",
    };
    text.as_ptr()
}

exports! {
    /// What CANN 8.5 moved from `libhccl` to `libhcomm`.
    COMMUNICATORS {
        HcclGetRootInfo(info: Out<RootInfo>) => init::root_info(info);
        HcclCommInitRootInfo(size: u32, info: In<RootInfo>, rank: u32, new: Out<OpaqueId>) =>
            init::from_root_info(size, info, rank, None, new);
        HcclCommInitRootInfoConfig(
            size: u32, info: In<RootInfo>, rank: u32, config: In<u8>, new: Out<OpaqueId>
        ) => init::from_root_info(size, info, rank, Some(config), new);
        HcclCommInitClusterInfo(path: Text, rank: u32, new: Out<OpaqueId>) =>
            init::from_rank_table(path, rank, None, new);
        HcclCommInitClusterInfoConfig(path: Text, rank: u32, config: In<u8>, new: Out<OpaqueId>) =>
            init::from_rank_table(path, rank, Some(config), new);
        HcclCommInitAll(count: u32, devices: In<i32>, new: Out<OpaqueId>) =>
            init::for_devices(count, devices, new);
        HcclCreateSubCommConfig(
            parent: In<OpaqueId>, size: u32, ranks: In<u32>, id: u64, rank: u32, config: In<u8>,
            new: Out<OpaqueId>
        ) => init::split(parent, size, ranks, id, rank, config, new);
        HcclCommDestroy(comm: OpaqueId) => communicator::destroy(comm);
        HcclGetRankSize(comm: OpaqueId, size: Out<u32>) => communicator::size(comm, size);
        HcclGetRankId(comm: OpaqueId, rank: Out<u32>) => communicator::rank(comm, rank);
        HcclGetCommName(comm: OpaqueId, name: Out<u8>) => communicator::name(comm, name);
        HcclGetCommAsyncError(comm: OpaqueId, error: Out<i32>) =>
            communicator::async_error(comm, error);
        HcclSetConfig(option: u32, value: i32) => config::set_global(option, value);
        HcclGetConfig(option: u32, value: Out<i32>) => config::get_global(option, value);
        HcclBarrier(comm: OpaqueId, stream: OpaqueId) => collective::barrier(Target { comm, stream });
    }
    also {
        "HcclGetCommConfigCapability" => config_capability;
        "HcclGetErrorString" => error_string;
    }
}

exports! {
    /// HCCL's operations.
    COLLECTIVES {
        HcclBroadcast(
            buffer: usize, count: u64, dtype: u32, root: u32, comm: OpaqueId, stream: OpaqueId
        ) => Launch::unless_empty(count, Target { comm, stream }, |launch| {
            collective::broadcast(launch, buffer, count, dtype, root)
        });
        HcclAllReduce(
            send: usize, recv: usize, count: u64, dtype: u32, op: u32, comm: OpaqueId, stream: OpaqueId
        ) => Launch::unless_empty(count, Target { comm, stream }, |launch| {
            collective::all_reduce(launch, Data(send, recv, count, dtype), op)
        });
        HcclReduce(
            send: usize, recv: usize, count: u64, dtype: u32, op: u32, root: u32, comm: OpaqueId,
            stream: OpaqueId
        ) => Launch::unless_empty(count, Target { comm, stream }, |launch| {
            collective::reduce(launch, Data(send, recv, count, dtype), op, root)
        });
        HcclAllGather(
            send: usize, recv: usize, count: u64, dtype: u32, comm: OpaqueId, stream: OpaqueId
        ) => Launch::unless_empty(count, Target { comm, stream }, |launch| {
            collective::all_gather(launch, Data(send, recv, count, dtype))
        });
        HcclReduceScatter(
            send: usize, recv: usize, count: u64, dtype: u32, op: u32, comm: OpaqueId, stream: OpaqueId
        ) => Launch::unless_empty(count, Target { comm, stream }, |launch| {
            collective::reduce_scatter(launch, Data(send, recv, count, dtype), op)
        });
        HcclScatter(
            send: usize, recv: usize, count: u64, dtype: u32, root: u32, comm: OpaqueId,
            stream: OpaqueId
        ) => Launch::unless_empty(count, Target { comm, stream }, |launch| {
            collective::scatter(launch, Data(send, recv, count, dtype), root)
        });
        HcclAlltoAll(
            send: usize, count: u64, dtype: u32, recv: usize, recv_count: u64, recv_type: u32,
            comm: OpaqueId, stream: OpaqueId
        ) => Launch::unless_empty(count.max(recv_count), Target { comm, stream }, |launch| {
            let is_even = (count, dtype) == (recv_count, recv_type);
            require!(is_even, hccl::PARA, "the two sides differ in count or type");
            collective::all_to_all(launch, Data(send, recv, count, dtype))
        });

        HcclAllGatherV(
            send: usize, count: u64, base: usize, counts: In<u64>, offsets: In<u64>, dtype: u32,
            comm: OpaqueId, stream: OpaqueId
        ) => uneven::all_gather(
            send, count, Parts { base, counts, offsets, dtype }, Target { comm, stream },
        );
        HcclReduceScatterV(
            base: usize, counts: In<u64>, offsets: In<u64>, recv: usize, count: u64, dtype: u32,
            op: u32, comm: OpaqueId, stream: OpaqueId
        ) => uneven::reduce_scatter(
            Parts { base, counts, offsets, dtype }, recv, count, op, Target { comm, stream },
        );
        HcclAlltoAllV(
            send: usize, send_counts: In<u64>, send_offsets: In<u64>, send_type: u32, base: usize,
            counts: In<u64>, offsets: In<u64>, dtype: u32, comm: OpaqueId, stream: OpaqueId
        ) => uneven::all_to_all(
            Parts { base: send, counts: send_counts, offsets: send_offsets, dtype: send_type },
            Parts { base, counts, offsets, dtype },
            Target { comm, stream },
        );

        HcclSend(buffer: usize, count: u64, dtype: u32, peer: u32, comm: OpaqueId, stream: OpaqueId) =>
            point_to_point::single(
                Item { kind: Item::SEND, buffer, count, dtype, peer }, Target { comm, stream },
            );
        HcclRecv(buffer: usize, count: u64, dtype: u32, peer: u32, comm: OpaqueId, stream: OpaqueId) =>
            point_to_point::single(
                Item { kind: Item::RECV, buffer, count, dtype, peer }, Target { comm, stream },
            );
        HcclBatchSendRecv(items: In<Item>, count: u32, comm: OpaqueId, stream: OpaqueId) =>
            point_to_point::batch(items, count, Target { comm, stream });
    }
}
