//! The real datasystem client and its unmodified device plugin.

use std::io;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use ascend_sim_cdylib::{Layout, Toolkit};
use tether::Tether;

use crate::{Bench, NOT_INSTALLED, run};

fn start_worker(
    sdk: &Path,
    tether: &mut Tether,
    [port, metastore_port]: [u16; 2],
) -> io::Result<u16> {
    let folder = tether.folder().to_owned();
    let mut worker = Command::new(sdk.join("datasystem_worker"));
    worker.env("LD_LIBRARY_PATH", sdk.join("lib")).args([
        format!("--worker_address=127.0.0.1:{port}"),
        format!("--master_address=127.0.0.1:{port}"),
        format!("--metastore_address=127.0.0.1:{metastore_port}"),
    ]);
    worker.args(["--start_metastore_service=true", "--enable_distributed_master=false"]);
    worker.args(["--arena_per_tenant=1", "--shared_memory_size_mb=256", "--minloglevel=2"]);
    for flag in ["ready_check_path", "log_dir", "unix_domain_socket_dir", "rocksdb_store_dir"] {
        worker.arg(format!("--{flag}={}", folder.join(&flag[..3]).display()));
    }
    tether.spawn(&worker)?;
    tether.wait_until(Duration::from_secs(120), || folder.join("rea").exists().then_some(port))
}

#[test]
fn the_device_plugin_moves_buffers_between_processes() {
    let sdk = yr_datasystem_sys::SDK.find().expect(NOT_INSTALLED).root;
    let bench = Bench::new(Toolkit::new(Layout::Split));
    let mut compiler = bench.compiler("hetero.cpp");
    compiler.arg("-isystem").arg(sdk.join("include")).arg("-L").arg(sdk.join("lib"));
    compiler
        .args(["-Wl,--disable-new-dtags", "-Xlinker", "-rpath", "-Xlinker"])
        .arg(sdk.join("lib"));
    run(compiler.args(["-ldatasystem", "-lacl_rt"]));
    let start = |tether: &mut _, ports| start_worker(&sdk, tether, ports);
    let (_worker, port) = Tether::on_free_ports("sim", Ipv4Addr::LOCALHOST.into(), start).unwrap();

    for policy in ["ffts", "direct"] {
        let mut client = bench.command(bench.path("client"));
        client
            .args([&port.to_string(), policy])
            .env("DATASYSTEM_CLIENT_LOG_DIR", bench.path("logs"));
        client.env("DS_D2H_MEMCPY_POLICY", policy).env("DS_H2D_MEMCPY_POLICY", policy);
        let expected = ["gathered", "large", "through-host"].map(|key| format!("{key} arrived"));
        assert_eq!(run(&mut client), expected);
        assert_eq!(bench.misuse(), "");
    }
}
