//! The committed C header against cbindgen's.

use std::fs;
use std::path::Path;

use crate::prefix::package;

#[test]
fn is_not_stale() {
    let config = cbindgen::Config::from_file(package("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(package("src/lib.rs"));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    // cbindgen puts a space after the types that its configuration renames to pointers.
    let generated = String::from_utf8(generated).unwrap().replace(" * ", " *");

    let fresh = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ray_ascend.h");
    fs::write(&fresh, &generated).unwrap();
    let committed = package("include/ray_ascend.h");
    let is_current = fs::read_to_string(&committed).unwrap() == generated;
    assert!(is_current, "the header is stale: cp {} {}", fresh.display(), committed.display());
}
