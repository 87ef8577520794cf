//! Finding an SDK and building a bridge to it, with a small SDK made on the spot.

use std::path::Path;
use std::{fs, thread};

use sdk_loader::{Bridge, Error, Library, Sdk, Wheels};

const SDK: Sdk = Sdk {
    name: "Toy",
    variable: "TOY_SDK_DIR",
    package: "toy/sdk",
    marker: "include/toy.h",
    distributions: &["toy-sdk"],
    wheels: Wheels::Runnable,
    pinned: "1.2.3",
    tested: &["1.2"],
};

const BRIDGE: Bridge = Bridge {
    name: "toy",
    files: &[("toy.cc", "#include <toy.h>\nextern \"C\" int answer() { return ANSWER; }")],
    include_dir: "include",
    lib_dir: "lib",
    flags: &[],
};

sdk_loader::function_table! {
    pub fn answer() -> i32;
}

fn make_sdk(site_packages: &Path, version: &str, header: &str) {
    fs::create_dir_all(site_packages.join(format!("toy_sdk-{version}.dist-info"))).unwrap();
    fs::create_dir_all(site_packages.join("toy/sdk/include")).unwrap();
    fs::write(site_packages.join("toy/sdk/include/toy.h"), header).unwrap();
}

fn set(variable: &str, value: impl AsRef<Path>) {
    // SAFETY: this binary has one test, and no other thread runs at this point.
    unsafe { std::env::set_var(variable, value.as_ref()) };
}

#[test]
fn an_sdk_is_found_checked_and_bridged() {
    let folder = tempfile::Builder::new().prefix("a comma, a space").tempdir().unwrap();
    let folder = folder.path();
    set("RAY_ASCEND_HOME", folder);
    let absent = SDK.find().unwrap_err().to_string();
    assert!(absent.contains("sdk/toy-1.2.3") && absent.contains("ray-ascend setup"), "{absent}");

    make_sdk(&folder.join("new"), "1.20.0", "not C++");
    set(SDK.variable, folder.join("new/toy/sdk"));
    assert!(matches!(SDK.find(), Err(Error::Untested { version, .. }) if version == "1.20.0"));
    set("RAY_ASCEND_ALLOW_UNTESTED", "1");
    assert!(matches!(BRIDGE.build(&SDK.find().unwrap()), Err(Error::Compile { .. })));

    make_sdk(&folder.join("good"), "1.2.9", "#define ANSWER 42");
    set(SDK.variable, folder.join("good/toy/sdk"));
    let sdk = SDK.find().unwrap();
    let call_bridge = || {
        // SAFETY: the library is the source above.
        let library = unsafe { Library::open(BRIDGE.build(&sdk).unwrap()) }.unwrap();
        // SAFETY: the table matches that source.
        unsafe { Functions::resolve(|name| library.symbol(name)).unwrap().answer() }
    };
    let answers = thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(call_bridge)).map(|thread| thread.join().unwrap())
    });
    assert_eq!(answers, [42; 4]);

    set("CXX", folder.join("no-compiler"));
    assert_eq!(call_bridge(), 42, "a cached bridge needs no compiler");
    let changed = Bridge { flags: &["-DCHANGED"], ..BRIDGE };
    assert!(matches!(changed.build(&sdk), Err(Error::NoCompiler { .. })));
}
