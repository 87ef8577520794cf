//! What the compiler tells those who misuse the attributes.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use testkit::assert_has;

const PRELUDE: &str = "
    #![allow(warnings)]
    use ray_actor::{actor, remote};
    struct A;
    struct Opaque;
";

/// The newest build of this crate, which is of today's source whatever its flags were.
fn library(folder: &Path) -> PathBuf {
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let builds = files.filter(|file| {
        let name = file.file_name().unwrap().to_string_lossy();
        name.starts_with("libray_actor-") && name.ends_with(".rlib")
    });
    builds.max_by_key(|file| file.metadata().unwrap().modified().unwrap()).unwrap()
}

/// Checks `code` against the libraries beside this test, so nothing is built again.
fn errors(code: &str) -> String {
    let (program, folder) = (env::current_exe().unwrap(), tempfile::tempdir().unwrap());
    let libraries = program.parent().unwrap();
    fs::write(folder.path().join("user.rs"), format!("{PRELUDE}{code}")).unwrap();
    let mut rustc = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"));
    rustc.args(["user.rs", "--edition=2024", "--crate-type=lib", "--emit=metadata", "-L"]);
    rustc.arg(libraries).arg(format!("--extern=ray_actor={}", library(libraries).display()));
    let output = rustc.current_dir(&folder).output().unwrap();
    assert!(!output.status.success(), "this compiles: {code}");
    String::from_utf8(output.stderr).unwrap()
}

fn actor_with(method: &str) -> String {
    format!("#[actor] impl A {{ fn new() -> Self {{ A }} {method} }}")
}

#[test]
fn a_refusal_is_the_only_error() {
    let with_options = |options| format!("#[actor({options})] impl A {{ fn new() -> A {{ A }} }}");
    let (plain, inherent) = ("can't be generic, async or unsafe", "needs `impl Name`");
    for (code, message) in [
        ("#[actor] struct B;".into(), "`#[actor]` goes on an `impl` block"),
        ("#[remote] struct B;".into(), "`#[remote]` goes on a function"),
        ("impl A { #[remote] fn f(&self) {} }".into(), "put `#[actor]` on its `impl` block"),
        ("#[actor] impl Default for A { fn default() -> A { A } }".into(), inherent),
        ("#[actor] impl self::A {}".into(), inherent),
        ("struct B<T>(T); #[actor] impl<T> B<T> {}".into(), inherent),
        ("#[actor] impl A {}".into(), "an actor needs `fn new`"),
        ("#[actor] impl A { fn new(&self) -> A { A } }".into(), "which takes no `self`"),
        (with_options("threads = 2"), "the options are `concurrency = N` and `crate = path`"),
        (with_options("concurrency = 0"), "calls that run at once, from 1 to 65535"),
        (with_options("concurrency = 65536"), "calls that run at once, from 1 to 65535"),
        ("#[remote(concurrency = 2)] fn f() {}".into(), "only an actor has a concurrency"),
        (actor_with("fn f(self) {}"), "takes `&self` or `&mut self`"),
        (actor_with("fn f<T>(&self) {}"), plain),
        (actor_with("fn f(&self, x: impl Copy) {}"), plain),
        (actor_with("async fn f(&self) {}"), plain),
        (actor_with("unsafe fn f(&self) {}"), plain),
        ("#[remote] async fn f() {}".into(), plain),
        (actor_with("fn f(&self, x: &mut u8) {}"), "would not see a change to this; take it by"),
        (actor_with(r#"fn f(&self) -> &str { "" }"#), "return an owned value"),
    ] {
        assert_has(&errors(&code), &[message, "due to 1 previous error"]);
    }
}

#[test]
fn a_type_that_does_not_fit_is_named() {
    let call = "fn g(a: AHandle) { a.f(1.5); }";
    let shared = "struct B(std::cell::Cell<u8>); #[actor(concurrency = 2)]";
    for (code, message) in [
        (actor_with("fn f(&self, x: Opaque) {}"), "`Opaque` can't travel"),
        (actor_with("fn f(&self) -> Opaque { Opaque }"), "`Opaque` can't travel"),
        ("#[remote] fn f(x: Opaque) {}".into(), "derive serde's `Serialize` and `Deserialize`"),
        (actor_with("fn f(&self) -> Result<(), Opaque> { Ok(()) }"), "`Opaque: std::fmt::Display`"),
        (actor_with("fn f(&self, x: u8) {}") + call, "pass a `u8`, a borrowed one, or an `Obj"),
        ("#[actor] impl A { fn new() -> u8 { 0 } }".into(), "expected `A`, found `u8`"),
        (
            "struct B(std::rc::Rc<u8>); #[actor] impl B { fn new() -> B { B(0.into()) } }".into(),
            "`Rc<u8>` cannot be sent between threads",
        ),
        (
            format!("{shared} impl B {{ fn new() -> B {{ B(0.into()) }} }}"),
            "`Cell<u8>` cannot be shared between threads",
        ),
    ] {
        assert_has(&errors(&code), &[message]);
    }
}
