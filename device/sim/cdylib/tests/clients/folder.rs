//! The folder itself.

use std::ffi::{CStr, CString, c_void};
use std::fs;
use std::io::ErrorKind;

use ascend_sim_cdylib::{Layout, Toolkit};

use crate::{Bench, run};

impl Bench {
    fn exports(&self, library: &str, function: &str) -> bool {
        let symbols = run(self
            .command("nm")
            .args(["-D", "--defined-only"])
            .arg(self.cann.libraries().join(library)));
        symbols.iter().any(|line| line.split(' ').next_back() == Some(function))
    }

    /// Runs the calling test again in a process of its own, with these variables.
    fn rerun(&self, hidden: &[&str]) {
        let mut test = self.command(std::env::current_exe().unwrap());
        test.args(["--exact", std::thread::current().name().unwrap()]);
        hidden.iter().for_each(|variable| _ = test.env_remove(variable));
        let output = run(test.env("LIBRARIES", self.cann.libraries()));
        assert!(output.iter().any(|line| line.contains(" 1 passed")));
    }
}

/// Looks a function up through a library of the folder that [`Bench::rerun`] names.
fn load(library: &str, function: &CStr) -> *mut c_void {
    let path = CString::new(format!("{}/{library}", std::env::var("LIBRARIES").unwrap())).unwrap();
    // SAFETY: both are C strings, and the libraries run no code as they load.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null());
        libc::dlsym(library, function.as_ptr())
    }
}

fn is_rerun() -> bool {
    std::env::var_os("LIBRARIES").is_some()
}

#[test]
fn each_layout_keeps_functions_where_its_release_does() {
    let (classic, split) =
        (Bench::new(Toolkit::new(Layout::Classic)), Bench::new(Toolkit::new(Layout::Split)));
    for (function, old, new) in [
        ("aclrtMalloc", "libascendcl.so", "libacl_rt.so"),
        ("HcclBarrier", "libhccl.so", "libhcomm.so"),
        ("aclnnCast", "libopapi.so", "libopapi_math.so"),
    ] {
        assert!(classic.exports(old, function) && !classic.cann.libraries().join(new).exists());
        assert!(split.exports(new, function) && !split.exports(old, function));
    }
    assert!(split.exports("libhccl.so", "HcclAllReduce"));
    let later = "aclrtIpcMemGetExportKey";
    assert!(split.exports("libacl_rt.so", later) && !classic.exports("libascendcl.so", later));
}

#[test]
fn omitted_libraries_and_functions_are_missing() {
    if !is_rerun() {
        let bench = Bench::new(Toolkit::new(Layout::Split));
        let lacking = Toolkit::new(Layout::Split).without("libhcomm.so").without("HcclScatter");
        lacking.install(bench.cann.root()).unwrap();
        assert!(!bench.cann.libraries().join("libhcomm.so").exists());
        return bench.rerun(&[]);
    }
    assert!(!load("libhccl.so", c"HcclAllReduce").is_null());
    assert!(load("libhccl.so", c"HcclGetRootInfo").is_null());
    assert!(load("libhccl.so", c"HcclScatter").is_null());
}

#[test]
fn the_linked_form_defers_to_the_folder() {
    if !is_rerun() {
        assert!(!ascend_sim::is_shared());
        let bench = Bench::new(Toolkit::new(Layout::Split));
        bench.rerun(&["ASCEND_HOME_PATH"]);
        return bench.rerun(&["LD_LIBRARY_PATH"]);
    }
    let init = |address: *mut c_void| {
        // SAFETY: this is `aclInit`'s prototype, and it accepts null.
        unsafe { std::mem::transmute::<*mut c_void, extern "C" fn(usize) -> i32>(address)(0) }
    };
    assert_eq!(init(ascend_sim::symbol(c"aclInit").unwrap().as_ptr()), 0);
    assert_eq!(init(load("libascendcl.so", c"aclInit")), 100_002);
    ascend_sim::inject("aclInit=7").unwrap();
    assert_eq!(init(load("libacl_rt.so", c"aclInit")), 7);
    assert_eq!((ascend_sim::is_shared(), ascend_sim::calls("aclInit")), (true, 3));
}

#[test]
fn the_controls_reach_a_folder_loaded_by_its_path() {
    if !is_rerun() {
        return Bench::new(Toolkit::new(Layout::Classic))
            .rerun(&["ASCEND_HOME_PATH", "LD_LIBRARY_PATH"]);
    }
    let address = load("libascendcl.so", c"aclrtSynchronizeDevice");
    // SAFETY: this is the function's prototype.
    unsafe { std::mem::transmute::<*mut c_void, extern "C" fn() -> i32>(address)() };
    assert_eq!(ascend_sim::take_misuse(), ["aclrtSynchronizeDevice: aclInit has not been called"]);
}

#[test]
fn a_real_cann_and_an_unknown_name_are_refused() {
    let root = tempfile::tempdir().unwrap();
    let error = Toolkit::new(Layout::Classic).without("libhcomm.so").install(&root).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);

    let real = root.path().join("lib64/libhccl.so");
    fs::create_dir(root.path().join("lib64")).unwrap();
    fs::write(&real, "real").unwrap();
    let error = Toolkit::new(Layout::Classic).install(&root).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AlreadyExists);
    assert_eq!(fs::read(real).unwrap(), b"real");
}
