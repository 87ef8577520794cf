//! Runs tests under AddressSanitizer, which finds what unsafe code does to memory by mistake.

use std::env::consts::ARCH;
use std::process::Command;

use anyhow::Result;

use crate::jobs::Job;
use crate::shell::{self, cargo};
use crate::test;

/// The crates with unsafe code that a Rust test reaches. The C API's tests build C programs with
/// the sanitizer by themselves.
const CRATES: &str = "-p ascend-sim -p ascend-tensor -p hccl -p ray-actor -p ray-ascend-cann \
    -p ray-ascend-weights -p sdk-loader -p yr-transport";

const LEFT_OUT: &[&str] = &[
    // The model checker switches stacks without telling the sanitizer.
    "::model::",
    // It measures the process's memory, and the sanitizer holds freed memory back.
    "a_thousand_groups",
    // They run the compiler, start clusters or repeat what others do once, which takes minutes.
    "compile_errors::",
    "drivers::",
    "fan_out::",
    "killed_clients_leave_room_",
    "lost_hosts::",
    "shared_clusters::",
    "ten_thousand_cycles_",
];

/// Stable Rust ships the sanitizer, but its flag is unstable. The simulator's shared library takes
/// the sanitizer's functions from the test that loads it.
const FLAGS: &str = "-Zsanitizer=address -Clink-arg=-Wl,--export-dynamic-symbol=__asan_*";

const OPTIONS: &[&str] = &[
    // We leak memory that is not proven idle.
    "detect_leaks=0",
    // Tests ask for too much, and fault on purpose.
    "allocator_may_return_null=1",
    "handle_segv=0",
    // This keeps the start of a thread cheap.
    "max_uar_stack_size_log=16",
];

pub(crate) fn run() -> Result<()> {
    test::install()?;
    shell::run_yielding(&mut cargo_test("--no-run"))?;
    let mut test = cargo_test("-- --include-ignored");
    test.args(LEFT_OUT.iter().flat_map(|name| ["--skip", name]));
    test.env("ASAN_OPTIONS", OPTIONS.join(":")).env("RUST_TEST_THREADS", test::threads());
    Job::new("AddressSanitizer", test).run()
}

fn cargo_test(words: &str) -> Command {
    // Naming the target keeps the flags away from build scripts and macros.
    let mut test = cargo(&format!(
        "test --offline --no-fail-fast --tests {CRATES} --features yr-transport/sim,ascend-tensor/serde \
         --target {ARCH}-unknown-linux-gnu --target-dir target/sanitize {words}"
    ));
    test.env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", FLAGS);
    test
}
