//! The copies that an NPU makes by itself, counted on the simulator.

use std::ffi::OsStr;

use ascend_sim::{calls, copied, live, take_misuse};
use ascend_tensor::{DType, Tensor};
use ray_ascend_weights::Piece;
use ray_ascend_weights::internals::{Job, copy};
use reshard::{Block, View};

use crate::support::{npu, try_routes};

const ROWS: usize = 3000;
const COLUMNS: usize = 700;
const TAKEN: std::ops::Range<usize> = 101..401;

/// Runs `body` in a process of its own, whose simulator has these variables and sees no misuse.
/// That process runs the test again, and passes over the bodies of other `name`s.
pub(crate) fn alone<V: AsRef<OsStr>>(
    name: &str,
    variables: impl IntoIterator<Item = (&'static str, V)>,
    body: impl FnOnce(),
) {
    match testkit::role() {
        None => {
            let mut test = testkit::test_as(std::thread::current().name().unwrap(), name);
            test.envs(variables);
            assert_eq!(testkit::Process::spawn(test).hear(), "passed", "{name}");
        }
        Some(role) if role == name => {
            body();
            assert_eq!((take_misuse(), live().operands), (vec![], 0));
            testkit::say("passed");
        }
        Some(_) => {}
    }
}

/// Takes some columns out of a matrix and puts them back into another, through a CPU tensor or not.
pub(crate) fn columns_go_there_and_back(through_cpu: bool) {
    let matrix: Vec<u8> = (0..ROWS * COLUMNS).map(|at| (at % 251) as u8 + 1).collect();
    let kept = |(at, byte): (usize, &u8)| if TAKEN.contains(&(at % COLUMNS)) { *byte } else { 0 };
    let expected: Vec<u8> = matrix.iter().enumerate().map(kept).collect();
    let source = npu().upload(&Tensor::from_owner(matrix)).unwrap();
    let (mut target, extent) =
        (npu().zeros(DType::U8, &[ROWS, COLUMNS]).unwrap(), [ROWS, TAKEN.len()]);
    let mut between = match through_cpu {
        true => Tensor::zeros(DType::U8, &extent).unwrap(),
        false => npu().empty(DType::U8, &extent).unwrap(),
    };
    let from = Piece::of("", extent).at([0, TAKEN.start]).view(&[ROWS, COLUMNS]);
    let block = Block { extent: extent.to_vec().into(), from, to: View::dense(0, &extent) };
    let job = |block| [Job { from: (0, DType::U8), to: (0, DType::U8), block }];

    let (before, bytes) = (copied(), between.byte_len() as u64);
    assert_eq!(copy(&[&source], &mut [&mut between], &job(block.clone())).unwrap(), bytes);
    assert_eq!(copy(&[&between], &mut [&mut target], &job(block.reversed())).unwrap(), bytes);
    let (after, each_way) = (copied(), if through_cpu { bytes } else { 0 });
    assert_eq!([after.to_host - before.to_host, after.to_device - before.to_device], [each_way; 2]);
    assert_eq!(after.registered - before.registered, 2 * each_way);
    assert!(target.to_bytes().unwrap() == expected);
}

#[test]
fn a_column_slice_is_one_strided_copy_or_else_a_copy_of_each_row() {
    alone("counter", [("RAY_ASCEND_SIM", "1")], || {
        try_routes(npu());
        ascend_sim::reset_counts();
        [false, true].into_iter().for_each(columns_go_there_and_back);
        assert_eq!([calls("aclrtMemcpy2dAsync"), calls("aclrtMemcpyAsync")], [4, 0]);
        ascend_sim::inject("aclrtMemcpy2dAsync=100000").unwrap();
        [false, true].into_iter().for_each(columns_go_there_and_back);
        assert_eq!(calls("aclrtMemcpyAsync"), 4 * ROWS as u64);
    });
}

#[test]
fn only_the_bytes_that_are_written_again_stop_being_undefined() {
    let transposed = View { start: 0, strides: vec![1, 2].into() };
    [View::dense(0, &[2, 2]), transposed].into_iter().for_each(halves_become_defined);
}

fn halves_become_defined(from: View) {
    let source = npu().upload(&Tensor::from_owner(vec![7; 8])).unwrap();
    let mut target = npu().zeros(DType::U8, &[2, 4]).unwrap();
    target.make_undefined();
    for (left, is_whole) in [(0, false), (2, true)] {
        let to = Piece::of("", [2, 2]).at([0, left]).view(&[2, 4]);
        let block = Block { extent: vec![2, 2].into(), from: from.clone(), to };
        let job = Job { from: (0, DType::U8), to: (0, DType::U8), block };
        copy(&[&source], &mut [&mut target], &[job]).unwrap();
        assert_eq!(target.view(4, DType::U8, &[2]).unwrap().to_bytes().unwrap(), [7; 2]);
        assert_eq!(target.to_bytes().ok(), is_whole.then(|| vec![7; 8]));
    }
}
