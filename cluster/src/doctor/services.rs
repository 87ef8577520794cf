//! The servers that the environment names: Ray's head, a datasystem worker and etcd.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::thread;
use std::time::Duration;

use ray_actor::extension::{Probe, probe, reach};
use yr_transport::{ClientOptions, WorkerOptions};

use super::{Context, Outcome, failed, ok, skipped, variable, warning};

pub(super) fn ray_cluster(context: Context) -> Result<Outcome, Outcome> {
    let Some(address) = variable("RAY_ADDRESS").filter(|address| address != "local") else {
        return Ok(skipped("RAY_ADDRESS names none, so each job starts its own"));
    };
    if context.is_for_python {
        reach(&address)?;
        return Ok(ok(format!("{address} answers")));
    }
    let Probe { address, version, nodes, .. } = probe(&address, context.timeout / 10 * 9)?;
    let verdicts = nodes.iter().map(|(node, obstacle)| {
        let verdict = obstacle.as_ref().map_or("can run Rust actors", |obstacle| &obstacle.cause);
        format!("\nnode {node} {verdict}")
    });
    let detail = format!(
        "{address} runs Ray {version}, and lets this node in{}",
        String::from_iter(verdicts)
    );
    let obstacles = Vec::from_iter(nodes.iter().filter_map(|(_, obstacle)| obstacle.as_ref()));
    let fixes =
        Vec::from_iter(BTreeSet::from_iter(obstacles.iter().map(|obstacle| &*obstacle.fix)));
    match obstacles.len() {
        0 => Ok(ok(detail)),
        some if some < nodes.len() => Ok(warning(detail, fixes.join(". "))),
        _ => Err(failed(detail, fixes.join(". "))),
    }
}

pub(super) fn datasystem_worker(context: Context) -> Result<Outcome, Outcome> {
    let Some(host) = variable("YR_DS_WORKER_HOST") else {
        return Ok(skipped("YR_DS_WORKER_HOST names none, so each job starts its own"));
    };
    let options = ClientOptions::from_env()?.timeout(context.network_timeout());
    let port = variable("YR_DS_WORKER_PORT").and_then(|port| port.parse().ok()).unwrap_or(0u16);
    // The client would retry a closed port until its timeout, and may have a bridge to compile.
    connect((host.trim_matches(['[', ']']), port), context.network_timeout()).map_err(|cause| {
        failed(
            format!("cannot reach {host}:{port}: {cause}"),
            "Start a worker with `ray-ascend store serve`, or correct YR_DS_WORKER_HOST and \
             YR_DS_WORKER_PORT",
        )
    })?;
    let client = options.connect()?;
    client.health_check()?;
    let Some(missing) = client.worker().missing_flags() else {
        return Ok(ok(format!("{host}:{port} answers. Its flags can't be seen from here")));
    };
    if missing.is_empty() {
        return Ok(ok(format!("{host}:{port} answers")));
    }
    let costs =
        Vec::from_iter(missing.iter().map(|(flag, cost)| format!("Without {flag}, {cost}")));
    Ok(warning(
        format!("{host}:{port} answers. {}", costs.join(". ")),
        "Start every worker of the cluster with those flags, as `ray-ascend store serve` does",
    ))
}

pub(super) fn etcd(context: Context) -> Result<Outcome, Outcome> {
    // This refuses a mode that does not exist, and etcd mode without an address.
    let _ = WorkerOptions::from_env()?;
    let Some(addresses) = variable("YR_DS_ETCD_ADDRESS") else {
        return Ok(skipped("the datasystem uses its own metastore"));
    };
    let ask = |address: &str| {
        let cause = ask_health(address.trim(), context.network_timeout()).err()?;
        Some(format!("{address}: {cause}"))
    };
    let answers: Vec<_> = thread::scope(|scope| {
        let asking =
            Vec::from_iter(addresses.split(',').map(|address| scope.spawn(move || ask(address))));
        asking.into_iter().filter_map(|thread| thread.join().ok()).collect()
    });
    let faults = Vec::from_iter(answers.iter().flatten().cloned());
    let fix = "Start etcd there, or set YR_DS_ETCD_ADDRESS to the host:port of its members";
    match faults.len() {
        0 if variable("YR_DS_INIT_MODE").as_deref() != Some("etcd") => Ok(warning(
            format!("{addresses} is healthy, but the datasystem uses its own metastore"),
            "Set YR_DS_INIT_MODE=etcd",
        )),
        0 => Ok(ok(format!("{addresses} is healthy"))),
        some if some < answers.len() => Ok(warning(faults.join("; "), fix)),
        _ => Err(failed(faults.join("; "), fix)),
    }
}

fn ask_health(address: &str, timeout: Duration) -> io::Result<()> {
    let mut stream = connect(address, timeout)?;
    // With this flag the worker speaks TLS to etcd, so a connection is all that we can try.
    if variable("YR_DS_WORKER_ARGS").is_some_and(|flags| flags.contains("enable_etcd_auth")) {
        return Ok(());
    }
    stream.set_read_timeout(Some(timeout))?;
    stream.write_all(b"GET /health HTTP/1.0\r\n\r\n")?;
    let mut answer = Vec::new();
    // What arrived before an error still counts.
    let _ = stream.take(4096).read_to_end(&mut answer);
    match String::from_utf8_lossy(&answer) {
        answer if answer.contains(r#""health":"true""#) => Ok(()),
        answer if answer.contains(r#""health""#) => {
            Err(io::Error::other("it has no quorum, or an alarm"))
        }
        _ => Err(io::Error::other("what listens there does not answer as etcd")),
    }
}

fn connect(address: impl ToSocketAddrs, timeout: Duration) -> io::Result<TcpStream> {
    let candidates = Vec::from_iter(address.to_socket_addrs()?);
    let mut connection = Err(io::Error::other("the name has no address"));
    for candidate in &candidates {
        let share = timeout / candidates.len() as u32;
        connection = connection.or_else(|_| TcpStream::connect_timeout(candidate, share));
    }
    connection
}
