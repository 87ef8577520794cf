//! C and C++ programs of the release, both as they were built then and when they are built again.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::jobs::Job;
use crate::shell::files_in;
use crate::test;

pub(super) fn check(capi: &Path) -> Result<()> {
    compile_with_todays_headers(capi).context("its C code no longer compiles")?;
    // These tests build and run the examples, and compile the code in the manual.
    let mut test = test::cargo_test("--workspace --test installed -- examples:: ray::");
    test.env("RELEASED_CAPI", capi);
    Job::new("a release's C examples and headers", test).run()
}

fn compile_with_todays_headers(capi: &Path) -> Result<()> {
    let header = fs::read_to_string(capi.join("include/ray_ascend.h"))?;
    fs::write(capi.join("examples/declarations.c"), redeclare(&header)?)?;
    let sources = files_in(&capi.join("examples"))?;
    let ray = ray_sys::SDK.find()?.root.join("cpp/include");
    for (compiler, standard, extension) in [("cc", "-std=c11", "c"), ("c++", "-std=c++17", "cpp")] {
        let mut compile = Command::new(compiler);
        compile.args([standard, "-fsyntax-only", "-Ifrontends/capi/include", "-isystem"]).arg(&ray);
        let is_source = |file: &&_| Path::extension(file).is_some_and(|its| its == extension);
        let sources = sources.iter().map(AsRef::as_ref).filter(is_source);
        ensure!(compile.args(sources).status()?.success(), "see what {compiler} printed above");
    }
    Ok(())
}

/// C that compiles only if today's header has each function of `header` with the same type, and
/// each constant with the same value. The manual promises that.
fn redeclare(header: &str) -> Result<String> {
    let code: Vec<_> = header.lines().filter(|line| !line.trim().starts_with("//")).collect();
    let code = code.join("\n");
    let is_prototype = |block: &&str| block.ends_with(");") && !block.starts_with("typedef");
    let mut checks = String::new();
    for prototype in code.split("\n\n").filter(is_prototype) {
        let name = prototype.split('(').next().and_then(|head| head.rsplit([' ', '*']).next());
        let name = name.context("a prototype has no name")?;
        checks += &format!("void *has_{name} = (void *){name};\n{prototype}\n");
    }
    ensure!(!checks.is_empty(), "found no function in the released header");
    for (name, value) in code.lines().filter_map(|it| it.strip_prefix("#define ")?.split_once(' '))
    {
        checks += &format!("_Static_assert({name} == {value}, \"{name} was {value}\");\n");
    }
    Ok(format!("#include <ray_ascend.h>\n{checks}"))
}
