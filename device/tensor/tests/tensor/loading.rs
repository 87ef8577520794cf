//! Finding CANN, for which a simulated CANN folder stands in.

use std::ffi::OsString;
use std::path::Path;
use std::{env, fs};

use ascend_sim_cdylib::{Layout, Toolkit};
use ascend_tensor::{Device, DeviceIndex};

use crate::{filled, in_child};

fn install(toolkit: Toolkit, root: &Path) {
    if testkit::role().is_none() {
        toolkit.install(root).unwrap();
    }
}

fn assert_works() {
    assert_eq!(filled(Device::open(DeviceIndex(0)).unwrap(), 9).to_bytes().unwrap(), [9; 256]);
    assert!(ascend_tensor::is_simulated() && cann::Cann::get().unwrap().libraries.is_shared());
}

#[test]
fn cann_is_found_by_each_variable_and_in_either_layout() {
    let home = tempfile::tempdir().unwrap();
    let (classic, newest) =
        (home.path().join("Ascend/ascend-toolkit/latest"), home.path().join("newest"));
    install(Toolkit::new(Layout::Classic), &classic);
    install(Toolkit::new(Layout::Split).without("libascendcl.so"), &newest);
    for (variable, value) in [
        ("ASCEND_HOME_PATH", &*newest),
        ("ASCEND_TOOLKIT_HOME", &classic),
        ("LD_LIBRARY_PATH", &newest.join("lib64")),
        ("HOME", home.path()),
    ] {
        in_child(variable, &[(variable, value)], assert_works);
    }
    let with_variable =
        [("LD_LIBRARY_PATH", newest.join("lib64").into()), ("RAY_ASCEND_SIM", OsString::from("1"))];
    in_child("shared simulator", &with_variable, assert_works);

    let preloaded =
        [("LD_PRELOAD", classic.join("lib64/libascendcl.so")), ("ASCEND_HOME_PATH", newest)];
    in_child("preloaded", &preloaded, || {
        let maps = || fs::read_to_string("/proc/self/maps").unwrap();
        assert_eq!(Device::count().unwrap(), 8);
        assert!(!maps().contains("libacl_rt.so"));
    });
}

#[test]
fn a_missing_or_broken_cann_is_explained_and_never_replaced_by_the_simulator() {
    let root = tempfile::tempdir().unwrap();
    in_child("missing", &[("ASCEND_HOME_PATH", root.path())], || {
        let error = Device::count().unwrap_err().to_string();
        let first = format!("{}/lib64/libascendcl.so", env::var("ASCEND_HOME_PATH").unwrap());
        for phrase in [&first, "/usr/local/Ascend/cann/lib64/libacl_rt.so", "set_env.sh"] {
            assert!(error.contains(phrase), "{error}");
        }
        assert!(!ascend_tensor::is_simulated());
    });
    fs::create_dir(root.path().join("lib64")).unwrap();
    fs::write(root.path().join("lib64/libascendcl.so"), "not a library").unwrap();
    in_child("broken", &[("ASCEND_HOME_PATH", root.path())], || {
        assert!(Device::count().unwrap_err().to_string().contains("CANN did not load"));
    });
}

#[test]
fn cann_is_not_opened_while_the_simulator_is_asked_for() {
    let root = tempfile::tempdir().unwrap();
    testkit::install_idle_cann(root.path());
    let variables = [
        ("ASCEND_HOME_PATH", root.path()),
        ("LD_LIBRARY_PATH", &root.path().join("lib64")),
        ("RAY_ASCEND_SIM", Path::new("3")),
    ];
    in_child("simulator", &variables, || {
        assert_eq!(Device::count().unwrap(), 3);
        assert!(ascend_tensor::is_simulated() && !cann::Cann::get().unwrap().libraries.is_shared());
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("libascendcl.so"));
    });
}
