use std::fs;
use std::path::Path;
use std::process::Command;

/// Writes a CANN whose functions succeed and do nothing. `root` is for `ASCEND_HOME_PATH`.
///
/// What a call then costs is the caller's own work. It needs a C compiler.
pub fn install_idle_cann(root: &Path) {
    let (folder, source) = (root.join("lib64"), root.join("idle_cann.c"));
    fs::create_dir_all(&folder).unwrap();
    fs::write(&source, include_str!("idle_cann.c")).unwrap();
    let library = folder.join("libascendcl.so");
    let compiled = Command::new("cc")
        .args(["-shared", "-fPIC", "-O2", "-o"])
        .args([&library, &source])
        .status();
    assert!(compiled.expect("cannot run cc").success());
    fs::copy(&library, folder.join("libhccl.so")).unwrap();
}
