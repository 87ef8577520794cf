//! The library inside Ray's own C++ worker, which sanitizers rule out.

use std::ffi::OsString;
use std::process::Command;

use ray_actor::Config;
use yr_transport::Worker;

use crate::prefix::{cmake, output, reserve_port, simulate};

#[test]
fn ordinary_cpp_actors_all_reduce_put_and_get() {
    // Actors inherit the simulator from the process that starts their cluster.
    let Some(build) = testkit::role() else {
        let mut ray_cpp = OsString::from("-DRAY_CPP=");
        ray_cpp.push(ray_sys::SDK.find().unwrap().root.join("cpp"));
        let build = cmake("ray", &[ray_cpp], &["ray_actors", "trainer"]);
        let test = "ray::ordinary_cpp_actors_all_reduce_put_and_get";
        let printed =
            simulate(testkit::test_as(test, build.to_str().unwrap()).env_remove("RAY_ADDRESS"));
        return assert!(printed.contains("65536 of 65536 gradients are 4\n"), "{printed}");
    };
    let ray = Config::new().local_resource("CPU", 2.0).init().unwrap();
    let store = Worker::start().unwrap();
    let mut driver = Command::new(format!("{build}/ray_actors"));
    driver.args([ray.address(), &format!("{build}/libtrainer.so")]);
    let rendezvous = reserve_port();
    driver.args([store.address().to_string(), rendezvous.number.to_string()]);
    // Otherwise Ray opens a socket towards the internet to learn its own address.
    driver.arg(format!("--ray_node_ip_address={}", ray.node_address()));
    print!("{}", output(&mut driver));
}
