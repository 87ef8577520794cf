//! Runs the C and C++ tests of `programs/`, with sanitizers.

use std::process::Command;

use ascend_tensor::{DType, Tensor, bf16};
use ray_ascend_weights::{Layout, PullOptions, Puller};
use yr_transport::{Handle, Worker, WorkerOptions};

use crate::prefix::{client_of, compile, reserve_port, simulate, two_ranks};

#[test]
fn the_abi_is_as_released_and_refuses_bad_arguments() {
    assert_eq!(simulate(&mut Command::new(compile("tests/programs/abi.c"))), "passed\n");
}

#[test]
fn tensors_lend_and_borrow_memory() {
    assert_eq!(simulate(&mut Command::new(compile("tests/programs/tensors.cpp"))), "passed\n");
}

#[test]
fn every_collective_works_blocking_and_on_the_callers_stream() {
    assert_eq!(two_ranks(&compile("tests/programs/collectives.cpp")), ["passed\n"; 2]);
}

#[test]
fn objects_are_put_got_and_ended_and_rust_reads_one() {
    let worker = Worker::start().unwrap();
    let printed = simulate(&mut client_of(&worker, &compile("tests/programs/transport.cpp")));
    let handle: Handle = serde_json::from_str(&printed).unwrap();
    let left = worker.connect().unwrap().get(&handle).unwrap();
    let counts = left.get("counts").unwrap();
    assert_eq!((counts.dtype(), counts.shape()), (DType::I32, &[100_000][..]));
    assert!(counts.as_slice::<i32>().unwrap().iter().copied().eq(0..100_000));
}

#[test]
fn sharded_weights_are_published_and_pulled_and_rust_pulls_them_too() {
    let worker = Worker::start().unwrap();
    let printed = simulate(&mut client_of(&worker, &compile("tests/programs/weights.cpp")));
    assert_eq!(printed, "passed\n");
    let mut whole = Tensor::zeros(DType::BF16, &[5, 4]).unwrap();
    let (client, mut puller) = (worker.connect().unwrap(), Puller::new("policy", Layout::new()));
    assert_eq!(puller.pull(&client, [("w", &mut whole)], &PullOptions::new()).unwrap(), 1);
    assert!(
        whole.as_slice::<bf16>().unwrap().iter().copied().eq((0..19).chain([99u8]).map(bf16::from))
    );
}

#[test]
fn each_failure_of_a_worker_has_its_own_status() {
    let small = WorkerOptions::new().size_mb(64).start().unwrap();
    let keys = ["--system_access_key=visitor", "--system_secret_key=open-sesame"];
    let locked = WorkerOptions::new().size_mb(64).arguments(keys).start().unwrap();
    let mut program = client_of(&small, &compile("tests/programs/failures.cpp"));
    let closed = reserve_port();
    program.args([locked.address().to_string(), format!("127.0.0.1:{}", closed.number)]);
    assert_eq!(simulate(&mut program), "passed\n");
}
