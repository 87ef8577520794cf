//! The copy engine, against a copy of one element at a time.

use ascend_tensor::{DType, Tensor, bf16, f16};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use ray_ascend_weights::Piece;
use ray_ascend_weights::internals::{Job, copy};
use reshard::{Block, View};

use crate::support::npu;

/// A box's place in a tensor with some padding and any order of axes, and that tensor's length.
fn place(extent: Vec<usize>) -> impl Strategy<Value = (View, usize)> {
    let axes = Just(Vec::from_iter(0..extent.len()));
    (prop_oneof![axes.clone(), axes.prop_shuffle()], vec(0..2usize, extent.len())).prop_map(
        move |(axes, padding)| {
            let mut shape = padding.clone();
            axes.iter().zip(&extent).for_each(|(&axis, length)| shape[axis] += length);
            (Piece::of("", &extent).axes(axes).at(padding).view(&shape), shape.iter().product())
        },
    )
}

fn case() -> impl Strategy<Value = (Vec<usize>, (View, usize), (View, usize))> {
    let extents = prop_oneof![
        vec(1..5usize, 0..4),
        (1..4usize, 1..300usize).prop_map(|(a, b)| vec![a, b]),
        (1..300usize).prop_map(|rows| vec![rows, 2])
    ];
    extents.prop_flat_map(|extent| (Just(extent.clone()), place(extent.clone()), place(extent)))
}

proptest! {
    #![proptest_config(Config {
        cases: 512,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn any_block_goes_between_any_devices_and_touches_nothing_else(
        (extent, (from, from_length), (to, to_length)) in case(),
        (read, written) in prop::sample::select(vec![
            (DType::U8, DType::U8), (DType::BF16, DType::BF16), (DType::F32, DType::F32),
            (DType::I64, DType::I64), (DType::Complex128, DType::Complex128),
            (DType::F32, DType::BF16), (DType::F32, DType::F16),
        ]),
        on_npu in any::<[bool; 2]>(),
    ) {
        // No four of these bytes are a NaN.
        let source: Vec<u8> =
            (0..from_length * read.size()).map(|at| (at * 7 % 127) as u8).collect();
        let blank = vec![0xAA; to_length * written.size()];
        let mut expected = blank.clone();
        for mut rest in 0..extent.iter().product() {
            let index: Vec<_> =
                extent.iter().map(|length| (rest % length, rest /= length).0).collect();
            let element = &source[from.starting_at(&index).start * read.size()..][..read.size()];
            let value = || f32::from_ne_bytes(element.try_into().unwrap());
            let element = match written {
                _ if read == written => element.to_vec(),
                DType::BF16 => bf16::from_f32(value()).to_ne_bytes().to_vec(),
                _ => f16::from_f32(value()).to_ne_bytes().to_vec(),
            };
            expected[to.starting_at(&index).start * written.size()..][..written.size()]
                .copy_from_slice(&element);
        }

        let tensor = |bytes: &[u8], dtype: DType, on_npu| {
            let tensor = Tensor::from_bytes(bytes, dtype, &[bytes.len() / dtype.size()]).unwrap();
            if on_npu { npu().upload(&tensor).unwrap() } else { tensor }
        };
        let (source, mut target) =
            (tensor(&source, read, on_npu[0]), tensor(&blank, written, on_npu[1]));
        let block = Block { extent: extent.into(), from, to };
        copy(&[&source], &mut [&mut target], &[Job { from: (0, read), to: (0, written), block }])
            .unwrap();
        assert!(target.to_bytes().unwrap() == expected);
        assert!(
            target.is_writable() && (target.dtype(), target.shape()) == (written, &[to_length][..])
        );
    }
}
