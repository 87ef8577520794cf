//! The ports that HCCL binds. Each is an abstract Unix socket, which dies with its process.
//!
//! Only processes with the same `RAY_ASCEND_SIM_HOST` compete, so parallel tests never clash.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::RangeInclusive;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use super::config::number;
use crate::error::{Result, hccl};
use crate::settings::{SETTINGS, variable};

const HOST_RANGE: &str = "HCCL_HOST_SOCKET_PORT_RANGE";
const DEVICE_RANGE: &str = "HCCL_NPU_SOCKET_PORT_RANGE";
const HOST_BASE_PORT: u64 = 60000;
const DEVICE_PORT: u16 = 16666;

/// Holds a port until dropped.
pub(super) struct Port {
    _socket: Option<UnixListener>,
}

/// The simulated host's name. By default each network namespace is a host.
pub(crate) fn host() -> String {
    SETTINGS.host.clone().unwrap_or_else(|| {
        std::fs::read_link("/proc/self/ns/net").unwrap_or_default().display().to_string()
    })
}

pub(crate) fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The port on which a root listens for its ranks.
pub(super) fn bind_host_port(device: usize) -> Result<Port> {
    let base = number("HCCL_IF_BASE_PORT", HOST_BASE_PORT, 1024..=65520)?;
    let default = (base as u16).saturating_add(SETTINGS.visible[device] as u16);
    let ranges = ranges(HOST_RANGE)?.unwrap_or(vec![default..=default]);
    bind("host", &ranges).ok_or_else(|| {
        failure!(hccl::TCP_CONNECT, "EJ0003: failed to bind host port {}", ranges[0].start())
    })
}

/// The port that all of a process's communicators on a device share.
pub(super) fn bind_device_port(device: usize) -> Result<Port> {
    let ranges = ranges(DEVICE_RANGE)?.filter(|_| !SETTINGS.chip.is_first_generation());
    let ranges = ranges.unwrap_or(vec![DEVICE_PORT..=DEVICE_PORT]);
    let id = SETTINGS.visible[device];
    bind(&format!("device{id}"), &ranges).ok_or_else(|| {
        failure!(hccl::UNAVAIL, "EJ0003: failed to bind port {} of NPU {id}", ranges[0].start())
    })
}

fn bind(interface: &str, ranges: &[RangeInclusive<u16>]) -> Option<Port> {
    let Some(host) = SETTINGS.host.as_ref().map(digest) else {
        return Some(Port { _socket: None });
    };
    ranges.iter().cloned().flatten().find_map(|port| {
        let name =
            SocketAddr::from_abstract_name(format!("ascend-sim/{host:x}/{interface}/{port}"));
        Some(Port { _socket: Some(UnixListener::bind_addr(&name.ok()?).ok()?) })
    })
}

/// Reads `auto`, or a list such as `60000,60050-60100`.
fn ranges(name: &str) -> Result<Option<Vec<RangeInclusive<u16>>>> {
    let parse_range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty())
    };
    let parse = |text: String| match text.as_str() {
        "auto" => Ok(vec![32768..=59999]),
        list => list.split(',').map(parse_range).collect::<Option<_>>().ok_or_else(|| {
            failure!(hccl::PARA, "EI0001: {name} is {list:?}, not \"auto\" or a list of ranges")
        }),
    };
    variable(name).map(parse).transpose()
}
