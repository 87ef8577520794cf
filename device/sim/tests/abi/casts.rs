//! `aclnnCast`.

use crate::client::*;
use crate::job::{Job, on_device};

const FLOAT: usize = 0;
const HALF: usize = 1;
const BRAIN: usize = 27;
const INVALID: i32 = 161_002;
const WORKSPACE: usize = 17 << 20;

/// Describes `stored` elements at `storage`, from element `offset` on.
fn describe(
    dtype: usize,
    axes: &[[usize; 2]],
    offset: usize,
    (storage, stored): (usize, usize),
) -> usize {
    let [extent, strides] = [0, 1].map(|side| Vec::from_iter(axes.iter().map(|axis| axis[side])));
    let [extent, strides, stored] =
        [extent.as_ptr(), strides.as_ptr(), &stored].map(|at| at as usize);
    call("aclCreateTensor", &[extent, axes.len(), dtype, strides, offset, 2, stored, 1, storage])
}

fn vector(dtype: usize, storage: usize, length: usize) -> usize {
    describe(dtype, &[[length, 1]], 0, (storage, length))
}

/// Gives the workspace's size and the executor.
fn prepare(from: usize, dtype: usize, to: usize) -> (usize, usize) {
    let mut bytes = 0_usize;
    let executor = get!(out => aclnnCastGetWorkspaceSize(from, dtype, to, &raw mut bytes, out));
    (bytes, executor)
}

fn to_half(values: &[f32], stream: usize) -> Vec<u16> {
    let (count, target) = (values.len(), allocate(2 * values.len()));
    let (bytes, executor) =
        prepare(vector(FLOAT, upload(values), count), HALF, vector(HALF, target, count));
    ok!(aclnnCast(allocate(bytes), bytes, executor, stream));
    ok!(aclrtSynchronizeStream(stream));
    download(target, count)
}

#[test]
fn a_cast_follows_the_strides_and_holds_its_memory_until_it_is_waited_for() {
    on_device(|| {
        let (source, target) = (upload(&[0f32, 1.0, 2.0, 3.0, 4.0]), upload(&[7u16; 5]));
        let from = describe(FLOAT, &[[2, 1], [2, 2]], 1, (source, 5));
        let to = describe(BRAIN, &[[2, 3], [2, 1]], 0, (target, 5));
        let ((bytes, executor), stream) = (prepare(from, BRAIN, to), new_stream());
        assert_eq!((bytes, ascend_sim::live().operands), ((16 << 20) + 3 * 512, 3));
        let workspace = allocate(bytes);
        ok!(aclnnCast(workspace, bytes, executor, stream));
        misused!(161_001, "has been used", aclnnCast(workspace, bytes, executor, stream));
        misused!(0, "a queued aclnnCast writes", aclrtMemset(workspace, 1, 0, 1));
        ok!(aclDestroyTensor(from));
        ok!(aclDestroyTensor(to));
        misused!(INVALID, "no live tensor", aclDestroyTensor(to));
        ok!(aclrtSynchronizeStream(stream));
        assert_eq!(download::<u16>(target, 5), [0x3F80, 0x4040, 7, 0x4000, 0x4080]);
        assert_eq!(ascend_sim::live().operands, 0);
    });
}

#[test]
fn descriptions_and_both_phases_check_their_arguments() {
    on_device(|| {
        let (source, target, workspace) = (allocate(64), allocate(64), allocate(WORKSPACE));
        for (text, axis, storage) in [
            ("not aligned", [4, 1], source + 4),
            ("beyond its storage", [4, 2], source),
            ("negative", [4, usize::MAX], source),
        ] {
            assert_eq!(describe(FLOAT, &[axis], 0, (storage, 4)), 0);
            assert_misuse(text);
        }
        let (from, to) = (vector(FLOAT, source, 4), vector(HALF, target, 4));
        let (deep, mut out) = (describe(FLOAT, &[[1, 1]; 9], 0, (source, 1)), 0_usize);
        let out = &raw mut out;
        for (text, from, dtype) in [
            ("more than 8 axes", deep, HALF),
            ("shapes differ", vector(FLOAT, source, 3), HALF),
            ("not of dtype", from, BRAIN),
        ] {
            misused!(INVALID, text, aclnnCastGetWorkspaceSize(from, dtype, to, out, out));
        }
        fails!(207_000, "only float32", aclnnCastGetWorkspaceSize(to, FLOAT, from, out, out));

        let on_host = get!(out => aclrtMallocHost(out, 64));
        for (code, text, to, bytes) in [
            (INVALID, "the workspace has", to, 1 << 20),
            (INVALID, "lie apart", vector(HALF, source, 4), WORKSPACE),
            (107_000, "overrun", describe(HALF, &[[4, 1]], 0, (target, 33)), WORKSPACE),
            (107_000, "host memory", vector(HALF, on_host, 4), WORKSPACE),
        ] {
            misused!(code, text, aclnnCast(workspace, bytes, prepare(from, HALF, to).1, 0));
        }
        let (_, executor) = prepare(from, HALF, to);
        ok!(aclDestroyTensor(from));
        misused!(161_001, "no live tensor", aclnnCast(workspace, WORKSPACE, executor, 0));
    });
}

#[test]
fn a_stream_keeps_the_overflow_mode_that_it_was_made_in() {
    const VALUES: [f32; 3] = [-1e6, f32::NAN, 1.0];
    on_device(|| {
        let earlier = new_stream();
        ok!(aclrtSetDeviceSatMode(0));
        assert_eq!(to_half(&VALUES, earlier), [0xFC00, 0x7FFF, 0x3C00]);
        assert_eq!(to_half(&VALUES, new_stream()), [0xFBFF, 0, 0x3C00]);
    });
    Job::of(1).env("RAY_ASCEND_SIM_CHIP", "Ascend910A").run(|rank| {
        rank.set_device();
        fails!(207_000, "lacks overflow mode", aclrtSetDeviceSatMode(1));
        assert_eq!(to_half(&VALUES, new_stream()), [0xFBFF, 0, 0x3C00]);
        let (from, to) = (vector(FLOAT, allocate(4), 1), vector(BRAIN, allocate(2), 1));
        let mut out = 0_usize;
        let out = &raw mut out;
        fails!(INVALID, "no bfloat16", aclnnCastGetWorkspaceSize(from, BRAIN, to, out, out));
    });
}
