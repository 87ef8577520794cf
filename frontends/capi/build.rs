//! Gives the shared library its installed name.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libray_ascend.so.1");
    // Its threads outlive every handle, so `dlclose` must not unmap their code.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
