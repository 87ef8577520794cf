//! The host ports and the interface on which HCCL's ranks meet.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::ops::RangeInclusive;

use ascend_tensor::PhysicalId;

use super::{Context, Outcome, failed, ok, skipped, variable, warning};

const HOST_RANGE: &str = "HCCL_HOST_SOCKET_PORT_RANGE";
const DEVICE_RANGE: &str = "HCCL_NPU_SOCKET_PORT_RANGE";
const BASE_PORT: &str = "HCCL_IF_BASE_PORT";
const ADDRESS: &str = "HCCL_IF_IP";
const NPU_ADDRESSES: &str = "/etc/hccn.conf";
const NAMES: &str = "HCCL_SOCKET_IFNAME";

/// Without real NPUs, HCCL's network matters only to someone who has configured it.
fn require_relevance(context: Context, variables: &[&str]) -> Result<(), Outcome> {
    let is_configured = variables.iter().any(|name| variable(name).is_some());
    let is_relevant = is_configured || context.npus > 0 && !context.is_simulated;
    if is_relevant { Ok(()) } else { Err(skipped("there is no real NPU")) }
}

pub(super) fn ports(context: Context) -> Result<Outcome, Outcome> {
    require_relevance(context, &[HOST_RANGE, DEVICE_RANGE, BASE_PORT])?;
    ranges(DEVICE_RANGE)?;
    let is_free = |&port: &u16| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).is_ok();
    let fix = format!("Set {HOST_RANGE}=auto, and {DEVICE_RANGE}=auto if jobs share an NPU");
    if let Some(ranges) = ranges(HOST_RANGE)? {
        return match ranges.into_iter().flatten().find(is_free) {
            Some(_) => Ok(ok(format!("{HOST_RANGE} has a free port"))),
            None => Err(failed(format!("every port of {HOST_RANGE} is taken"), fix)),
        };
    }

    let first = variable(BASE_PORT).map_or(Ok(60000), |text| {
        let port = text.parse::<u16>().ok().filter(|port| (1024..=65520).contains(port));
        port.ok_or_else(|| {
            failed(format!("{BASE_PORT} is {text:?}"), "Set it to a port from 1024 to 65520")
        })
    })?;
    // Each device takes the port at its number on the host, which has up to 16.
    let numbers = PhysicalId::all_on_host().into_iter().filter(|&number| number < 16);
    let mut ports = Vec::from_iter(numbers.map(|number| first + number as u16));
    if ports.is_empty() {
        ports.extend(first..=first + 15);
    }
    match ports.iter().find(|port| !is_free(port)) {
        Some(port) => {
            Err(failed(format!("port {port} is taken, so a root that needs it fails"), fix))
        }
        None => Ok(ok(format!("the ports {ports:?} are free"))),
    }
}

/// Reads `auto`, or a list such as `60000,60050-60100`. Port 0 stands for any.
fn ranges(name: &str) -> Result<Option<Vec<RangeInclusive<u16>>>, Outcome> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let (first, last) = (first.parse().ok()?, last.parse().ok()?);
        (0 < first && first <= last).then_some(first..=last)
    };
    let read = |text: String| match text.as_str() {
        "auto" => Ok(vec![0..=0]),
        list => list.split(',').map(range).collect::<Option<_>>().ok_or_else(|| {
            failed(
                format!("{name} is {list:?}"),
                "Set it to auto, or to ports such as 60000,60050-60100",
            )
        }),
    };
    variable(name).map(read).transpose()
}

pub(super) fn interface(context: Context) -> Result<Outcome, Outcome> {
    require_relevance(context, &[ADDRESS, NAMES])?;
    let mut interfaces = if_addrs::get_if_addrs()?;
    // HCCL's own order, for when nothing is named.
    interfaces.sort_by_key(|found| {
        (
            found.is_loopback(),
            found.name.starts_with("docker"),
            found.ip().is_ipv6(),
            found.name.clone(),
        )
    });
    let describe = |found: &if_addrs::Interface| format!("{} ({})", found.name, found.ip());
    let (chosen, setting) = match (variable(ADDRESS), variable(NAMES)) {
        (Some(address), _) => {
            let ip = address.parse::<IpAddr>().ok();
            (interfaces.iter().find(|found| Some(found.ip()) == ip), format!("{ADDRESS}={address}"))
        }
        (None, Some(names)) => (
            interfaces.iter().find(|found| is_named(&found.name, &names)),
            format!("{NAMES}={names}"),
        ),
        (None, None) => (interfaces.first(), "HCCL's default".to_owned()),
    };
    let Some(chosen) = chosen else {
        let known = Vec::from_iter(interfaces.iter().map(describe)).join(", ");
        let fix = format!("Name an interface that has an address here: {known}");
        return Err(failed(format!("{setting} matches no interface"), fix));
    };
    let seen = format!("{}, by {setting}", describe(chosen));
    let is_local = chosen.is_loopback()
        || ["docker", "br-", "virbr"].iter().any(|bridge| chosen.name.starts_with(bridge));
    Ok(match is_local {
        true => warning(
            format!("{seen}, which other hosts cannot reach"),
            format!("For jobs on several hosts, set {NAMES} to the interface between them"),
        ),
        false => ok(seen),
    })
}

/// `names` lists prefixes. A leading `=` makes them whole names, and `^` before that excludes them.
fn is_named(interface: &str, names: &str) -> bool {
    let (excludes, names) = names.strip_prefix('^').map_or((false, names), |rest| (true, rest));
    let is_listed = match names.strip_prefix('=') {
        Some(names) => names.split(',').any(|name| name == interface),
        None => names.split_terminator(',').any(|prefix| interface.starts_with(prefix)),
    };
    is_listed != excludes
}

/// The NPUs' own network, which HCCL takes between machines.
pub(super) fn npu_addresses(context: Context) -> Result<Outcome, Outcome> {
    require_relevance(context, &[])?;
    let listed = fs::read(NPU_ADDRESSES).unwrap_or_default();
    let lines = listed.split(|&byte| byte == b'\n');
    let is_address =
        |line: &[u8]| line.starts_with(b"address_") || line.starts_with(b"IPv6address");
    Ok(match lines.filter(|line| is_address(line.trim_ascii())).count() {
        0 => warning(
            format!("{NPU_ADDRESSES} gives no NPU an address, so HCCL may reach only this machine"),
            format!("For several, mount the host's {NPU_ADDRESSES}, which `hccn_tool` writes"),
        ),
        count => ok(format!("{NPU_ADDRESSES} has {count} addresses")),
    })
}
