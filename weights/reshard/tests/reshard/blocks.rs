use proptest::collection::vec;
use proptest::prelude::*;
use reshard::{Block, Piece, View, tiles};

use crate::{indices, pairs, seeded};

/// A box's place in a tensor with some padding and any order of axes.
fn view(extent: Vec<usize>) -> impl Strategy<Value = View> {
    let axes = Just(Vec::from_iter(0..extent.len())).prop_shuffle();
    (axes, vec(0..2usize, extent.len())).prop_map(move |(axes, padding)| {
        let mut shape = padding.clone();
        axes.iter().zip(&extent).for_each(|(&axis, length)| shape[axis] += length);
        Piece::of("", &extent).axes(axes).at(padding).view(&shape)
    })
}

fn block() -> impl Strategy<Value = Block> {
    let sides = |extent: Vec<usize>| (Just(extent.clone()), view(extent.clone()), view(extent));
    let parts = vec(1..5usize, 0..5).prop_flat_map(sides);
    parts.prop_map(|(extent, from, to)| Block { extent: extent.into(), from, to })
}

fn by_target(mut pairs: Vec<(usize, usize)>) -> Vec<(usize, usize)> {
    pairs.sort_by_key(|&(_, to)| to);
    pairs
}

proptest! {
    #![proptest_config(seeded(1024))]

    #[test]
    fn runs_write_each_element_once_from_low_to_high(block in block()) {
        let ordered = block.in_writing_order();
        let (length, step) =
            (*ordered.extent.last().unwrap(), *ordered.from.strides.last().unwrap());
        let elements = ordered
            .runs()
            .flat_map(|run| (0..length).map(move |at| (run.from + at * step, run.to + at)));
        assert_eq!(elements.collect::<Vec<_>>(), by_target(pairs(&block)));
    }

    #[test]
    fn the_parts_of_a_split_are_short_and_make_the_whole(
        block in block(),
        (read, written) in (1..40usize, 1..40usize),
    ) {
        let parts = block.split(read, written);
        for Block { extent, from, to } in &parts {
            assert!(from.span(extent).len() <= read && to.span(extent).len() <= written);
        }
        assert_eq!(by_target(parts.iter().flat_map(pairs).collect()), by_target(pairs(&block)));
    }

    #[test]
    fn tiles_follow_each_other(
        extent in vec(1..5usize, 0..4),
        (first, most) in (1..30usize, 1..30usize),
    ) {
        let (whole, mut elements) = (View::dense(0, &extent), Vec::new());
        for (number, (offset, size)) in tiles(&extent, first, most).enumerate() {
            assert!(size.iter().product::<usize>() <= if number == 0 { first } else { most });
            elements.extend(
                indices(&size)
                    .iter()
                    .map(|index| whole.starting_at(&offset).starting_at(index).start),
            );
        }
        assert!(elements.into_iter().eq(0..extent.iter().product()));
    }
}

#[test]
fn whole_rows_are_one_run() {
    let (from, to) = (View::dense(7, &[3, 1, 5]), View::dense(0, &[3, 1, 5]));
    let block = Block { extent: vec![3, 1, 5].into(), from, to };
    assert_eq!(block.in_writing_order().extent[..], [15]);
}
