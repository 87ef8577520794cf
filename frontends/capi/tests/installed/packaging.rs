//! What the installer writes.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use crate::prefix::{PREFIX, installer, output, scratch};

#[test]
fn both_libraries_export_the_headers_functions_and_nothing_else() {
    let header = fs::read_to_string(PREFIX.join("include/ray_ascend.h")).unwrap();
    let words = header.split([' ', '*', '\n']).filter_map(|word| Some(word.split_once('(')?.0));
    let declared: BTreeSet<_> = words.filter(|name| name.starts_with("ray_ascend_")).collect();
    assert!(declared.contains("ray_ascend_all_reduce"));

    for (library, scope) in
        [("libray_ascend.so", "--dynamic"), ("libray_ascend.a", "--extern-only")]
    {
        let mut nm = Command::new("nm");
        let listing =
            output(nm.args([scope, "--defined-only"]).arg(PREFIX.join("lib").join(library)));
        let exported: BTreeSet<_> =
            listing.lines().filter_map(|line| line.split(' ').nth(2)).collect();
        assert_eq!(exported, declared, "{library}");
    }
}

#[test]
fn the_archive_links_beside_another_rust_library() {
    let (other, main) = (scratch("other.rs"), scratch("both.c"));
    let catches = "std::panic::catch_unwind(|| panic!()).map_or(7, |()| 0)";
    fs::write(&other, format!("#[no_mangle] extern \"C\" fn other() -> i32 {{ {catches} }}"))
        .unwrap();
    let program = r#"#include <ray_ascend.h>
        int other(void);
        int main(void) { return ray_ascend_device_count(0) != 1 || other() != 7; }"#;
    fs::write(&main, program).unwrap();
    output(
        Command::new("rustc")
            .arg("--crate-type=staticlib")
            .arg(other)
            .arg("-o")
            .arg(scratch("other.a")),
    );

    let mut link = Command::new("cc");
    link.arg("-I").arg(PREFIX.join("include")).arg(main).arg(PREFIX.join("lib/libray_ascend.a"));
    output(
        link.arg(scratch("other.a")).args(["-pthread", "-ldl", "-lm", "-o"]).arg(scratch("both")),
    );
    output(&mut Command::new(scratch("both")));
}

#[test]
fn the_installer_refuses_what_is_no_prefix() {
    fs::write(scratch("a file"), "kept").unwrap();
    let refusal = installer().arg(scratch("a file")).output().unwrap();
    assert_eq!(refusal.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("a prefix that you can write to"));
    assert_eq!(fs::read_to_string(scratch("a file")).unwrap(), "kept");
    for arguments in [&[][..], &[""], &["--help"], &["one", "two"]] {
        assert_eq!(installer().args(arguments).output().unwrap().status.code(), Some(2));
    }
}
