//! The examples, built as their users would.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use ascend_tensor::Tensor;
use yr_transport::Worker;

use crate::prefix::{
    PREFIX, SANITIZERS, STRICT, client_of, cmake, compile, output, package, scratch, two_ranks,
};

const SUMS: [&str; 2] = ["rank 0: 2 1 30\n", "rank 1: 2 1 30\n"];

static SANITIZED: LazyLock<PathBuf> = LazyLock::new(|| {
    let flags = ["C", "CXX"]
        .map(|language| format!("-DCMAKE_{language}_FLAGS={STRICT} {SANITIZERS}").into());
    cmake("sanitized", &flags, &["all_reduce", "read_object"])
});

#[test]
fn two_c_processes_all_reduce_with_the_shared_library() {
    let program = compile("examples/all_reduce.c");
    assert!(output(Command::new("ldd").arg(&program)).contains("libray_ascend.so.1 => /"));
    assert_eq!(two_ranks(&program), SUMS);
}

#[test]
fn two_c_processes_all_reduce_with_the_static_library() {
    let program = SANITIZED.join("all_reduce");
    assert!(!output(Command::new("ldd").arg(&program)).contains("libray_ascend"));
    assert_eq!(two_ranks(&program), SUMS);
}

#[test]
fn cpp_reads_what_rust_put_where_it_lies() {
    let worker = Worker::start().unwrap();
    let weights =
        Tensor::from_vec((0..1 << 20).map(|at| at as f32).collect(), &[1024, 1024]).unwrap();
    let steps = Tensor::from_vec(vec![7i64, -8, 9], &[3]).unwrap();
    let tensors = [("weights", &weights), ("steps", &steps)];
    let owner = worker.connect().unwrap().put(tensors).unwrap();

    let handle = serde_json::to_string(owner.handle()).unwrap();
    let printed = output(client_of(&worker, &SANITIZED.join("read_object")).arg(handle));
    assert_eq!(printed.lines().count(), 2, "{printed}");
    for (line, (name, tensor)) in printed.lines().zip(tensors) {
        let bytes = tensor.as_bytes().unwrap();
        let mix = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let hash = bytes.iter().fold(0xcbf2_9ce4_8422_2325, mix);
        let expected = format!("{name}: {} bytes, hash {hash}, in /memfd:datasystem", bytes.len());
        assert!(line.starts_with(&expected), "{line:?} is not {expected:?}");
    }
}

#[test]
fn the_manuals_code_compiles() {
    // The package of a release may lie at another depth.
    let read = |folder: &std::path::Path| fs::read_to_string(folder.join("docs/c-api.md")).ok();
    let manual = package("").ancestors().find_map(read).unwrap();
    for language in ["c", "cpp"] {
        let blocks: Vec<_> = manual.split(&format!("```{language}\n")).skip(1).collect();
        assert!(!blocks.is_empty());
        for block in blocks {
            let source = scratch("manual").with_extension(language);
            fs::write(&source, block.split_once("```").unwrap().0).unwrap();
            let standard = if language == "c" { "-std=c99" } else { "-std=c++17" };
            let mut compiler = Command::new("cc");
            compiler.args(STRICT.split(' ')).args(["-fsyntax-only", standard, "-I"]);
            output(compiler.arg(PREFIX.join("include")).arg(source));
        }
    }
}
