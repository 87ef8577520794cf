//! C and C++ programs of the release, both as they were built then and when they are built again.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{files_in, run_tests};

/// Each builds and runs one of the programs that the release had.
const TESTS: [&str; 9] = [
    "examples::two_c_processes_all_reduce_with_the_shared_library",
    "examples::two_c_processes_all_reduce_with_the_static_library",
    "examples::cpp_reads_what_rust_put_where_it_lies",
    "programs::the_abi_is_as_released_and_refuses_bad_arguments",
    "programs::tensors_lend_and_borrow_memory",
    "programs::every_collective_works_blocking_and_on_the_callers_stream",
    "programs::objects_are_put_got_and_ended_and_rust_reads_one",
    "programs::each_failure_of_a_worker_has_its_own_status",
    "ray::ordinary_cpp_actors_all_reduce_put_and_get",
];

pub(super) fn check(release: &Path) -> Result<()> {
    let capi = release.join("capi");
    compile_with_todays_headers(&capi).context("released C code no longer compiles")?;
    run_tests("--test installed", &TESTS, &[("RELEASED_CAPI", &capi)])
        .context("programs built with the released headers fail with today's library")
}

fn compile_with_todays_headers(capi: &Path) -> Result<()> {
    let header = fs::read_to_string(capi.join("include/ray_ascend.h"))?;
    fs::write(capi.join("examples/declarations.c"), redeclare(&header)?)?;
    let sources = [files_in(&capi.join("examples"))?, files_in(&capi.join("tests/programs"))?];
    let ray = ray_sys::SDK.find()?.root.join("cpp/include");
    for (compiler, standard, extension) in [("cc", "-std=c11", "c"), ("c++", "-std=c++17", "cpp")] {
        let mut compile = Command::new(compiler);
        compile.args([standard, "-fsyntax-only", "-Ifrontends/capi/include", "-isystem"]).arg(&ray);
        let is_source = |file: &&_| Path::extension(file).is_some_and(|its| its == extension);
        let sources = sources.iter().flatten().map(AsRef::as_ref).filter(is_source);
        ensure!(compile.args(sources).status()?.success(), "see what {compiler} printed above");
    }
    Ok(())
}

/// C that compiles only if today's header has each function of `header` with the same type, and
/// each constant with the same value. That also covers those that no program uses.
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
