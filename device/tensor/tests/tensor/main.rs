//! Tests of the public API. Those with devices run on the simulator, each in a child process.

mod convert;
mod device;
mod dlpack;
mod host;
mod loading;
mod stream;
mod submission;

use std::ffi::OsStr;
use std::thread;

use ascend_tensor::{Device, DeviceIndex, Tensor};

/// Runs `body` in a child process with only these of CANN's and the simulator's variables.
/// The child runs this test again, and skips the bodies of other `name`s.
fn in_child<V: AsRef<OsStr>>(name: &str, variables: &[(&str, V)], body: impl FnOnce()) {
    match testkit::role() {
        None => {
            let mut command = testkit::test_as(thread::current().name().unwrap(), name);
            for variable in [
                "RAY_ASCEND_SIM",
                "ASCEND_RT_VISIBLE_DEVICES",
                "ASCEND_HOME_PATH",
                "ASCEND_TOOLKIT_HOME",
            ] {
                command.env_remove(variable);
            }
            command.envs(variables.iter().map(|(name, value)| (name, value)));
            assert_eq!(testkit::Process::spawn(command).hear(), "passed");
        }
        Some(role) if role == name => {
            body();
            assert_eq!(ascend_sim::take_misuse(), [""; 0]);
            testkit::say("passed");
        }
        Some(_) => {}
    }
}

fn simulated(body: impl FnOnce(Device)) {
    in_child("simulated", &[("RAY_ASCEND_SIM", "2")], || {
        body(Device::open(DeviceIndex(0)).unwrap())
    });
}

fn filled(device: Device, byte: u8) -> Tensor {
    device.upload(&Tensor::from_owner([byte; 256])).unwrap()
}
