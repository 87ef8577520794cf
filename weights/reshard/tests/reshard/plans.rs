use std::ops::Range;

use proptest::collection::vec;
use proptest::prelude::*;
use reshard::{Layout, LocalTensor, Move, Piece, Planner};

use crate::{assert_refused, indices, pairs, seeded};

/// An element of the checkpoint: its tensor's number, and its index there.
type Element = (usize, Vec<usize>);

/// A piece, and how it lies in its slot of a local tensor.
#[derive(Clone, Debug)]
struct Cutout {
    weight: usize,
    ranges: Vec<Range<usize>>,
    /// For each axis, its local one, or `None` if it is dropped.
    axes: Vec<Option<usize>>,
    padding: Vec<usize>,
}

/// No axis of a checkpoint's tensor is longer. With padding, each piece fits in a cube of `SLOT`.
const LONGEST: usize = 4;
const SLOT: usize = LONGEST + 1;

fn cutout(shapes: Vec<Vec<usize>>) -> impl Strategy<Value = Cutout> {
    (0..shapes.len()).prop_flat_map(move |weight| {
        let range = |&length: &usize| {
            let any = (0..=length, 0..=length).prop_map(|(a, b)| a.min(b)..a.max(b));
            prop_oneof![2 => Just(0..length), 1 => Just(0..length / 2), 1 => Just(length / 2..length), 1 => any]
        };
        let ranges: Vec<_> = shapes[weight].iter().map(range).collect();
        (ranges, Just(vec![1, 2, 3]).prop_shuffle(), vec(0..2usize, 3), any::<bool>()).prop_map(
            move |(ranges, axes, padding, drops)| {
                let kept = |(axis, range): (_, &Range<_>)| (!drops || range.len() != 1).then_some(axis);
                let axes = axes.into_iter().zip(&ranges).map(kept).collect();
                Cutout { weight, ranges, axes, padding }
            },
        )
    })
}

/// A local tensor with a slot for each piece, and what each of its elements is, worked out naively.
fn local(shapes: &[Vec<usize>], cutouts: &[Cutout]) -> (LocalTensor, Vec<Option<Element>>) {
    let (mut pieces, mut elements) = (Vec::new(), vec![None; cutouts.len() * SLOT.pow(3)]);
    for (slot, Cutout { weight, ranges, axes, padding }) in cutouts.iter().enumerate() {
        let start = [&[slot], &padding[..]].concat();
        let kept = Vec::from_iter(axes.iter().flatten().copied());
        let piece = Piece::of(weight.to_string(), &shapes[*weight]).axes(kept).at(&start);
        let narrow = |piece: Piece, (axis, range): (usize, &Range<_>)| match axes[axis] {
            Some(_) => piece.narrow(axis, range.clone()),
            None => piece.select(axis, range.start),
        };
        pieces.push(ranges.iter().enumerate().fold(piece, narrow));
        for index in indices(&ranges.iter().map(Range::len).collect::<Vec<_>>()) {
            let mut place = start.clone();
            axes.iter().zip(&index).for_each(|(axis, at)| place[axis.unwrap_or(0)] += at);
            let global = ranges.iter().zip(index).map(|(range, at)| range.start + at).collect();
            elements[place.iter().fold(0, |flat, at| flat * SLOT + at)] = Some((*weight, global));
        }
    }
    (LocalTensor::new("local", [cutouts.len(), SLOT, SLOT, SLOT], pieces).unwrap(), elements)
}

/// The pieces of each of a process's tensors.
type Process = Vec<Vec<Cutout>>;

/// The checkpoint's shapes, the sources and the target.
fn job() -> impl Strategy<Value = (Vec<Vec<usize>>, Vec<Process>, Process)> {
    vec(vec(1..=LONGEST, 0..=3), 1..3).prop_flat_map(|shapes| {
        let process = || vec(vec(cutout(shapes.clone()), 1..4), 1..3);
        (Just(shapes.clone()), vec(process(), 1..6), process())
    })
}

proptest! {
    #![proptest_config(seeded(1024))]

    #[test]
    fn a_plan_equals_a_gather_and_slice_or_names_a_real_gap(
        (shapes, sources, target) in job(),
        replica in 0..5usize,
    ) {
        let build = |process: &Process| -> (Vec<_>, Vec<_>) {
            process.iter().map(|cutouts| local(&shapes, cutouts)).unzip()
        };
        let (layouts, held): (Vec<_>, Vec<_>) = sources.iter().map(build).unzip();
        let (target, expected) = build(&target);
        let gathered: Vec<&Element> = held.iter().flatten().flatten().flatten().collect();
        let is_possible = expected.iter().flatten().flatten().all(|one| gathered.contains(&one));

        match Planner::new(layouts.iter().map(Vec::as_slice)).unwrap().plan(&target, replica) {
            Ok(moves) => {
                let mut found: Vec<_> = expected.iter().map(|one| vec![None; one.len()]).collect();
                for Move { source, from_tensor, to_tensor, block, .. } in &moves {
                    for (from, to) in pairs(block) {
                        let element =
                            held[*source][*from_tensor][from].clone().expect("padding was read");
                        assert_eq!(found[*to_tensor][to].replace(element), None, "written twice");
                    }
                }
                assert!(found == expected);
            }
            Err(error) => {
                assert!(!is_possible, "{error}");
                let message = error.to_string();
                let (_, rest) = message.split_once('"').unwrap();
                let (weight, rest) = rest.split_once("\"[").unwrap();
                let ranges =
                    rest.split_once(']').unwrap().0.split(", ").filter(|text| !text.is_empty());
                let corner = ranges.map(|range| range.split_once("..").unwrap().0.parse().unwrap());
                assert!(
                    !gathered.contains(&&(weight.parse().unwrap(), corner.collect())),
                    "{error}"
                );
            }
        }
    }
}

fn one(name: &str, shape: &[usize], pieces: impl IntoIterator<Item = Piece>) -> Vec<LocalTensor> {
    vec![LocalTensor::new(name, shape, pieces).unwrap()]
}

fn plan(sources: &[&[LocalTensor]], target: &[LocalTensor]) -> reshard::Result<Vec<Move>> {
    Planner::new(sources.iter().copied())?.plan(target, 0)
}

#[test]
fn a_refusal_names_the_tensor_and_the_range() {
    let w = || Piece::of("w", [6, 4]);
    let shards = [0, 1, 2].map(|rank| Layout::fsdp2([("w", [6, 4])], rank, 3).unwrap());
    let [first, second, third] = shards.each_ref().map(Layout::tensors);
    let right = one("right", &[6, 2], [w().narrow(1, 2..4)]);
    assert_refused(
        plan(&[first, third], &right),
        r#"no source holds "w"[2..4, 2..4], which "right""#,
    );

    let all = [first, second, third];
    assert_refused(plan(&all, &one("v", &[3], [Piece::of("v", [3])])), r#"any of "v"[0..3]"#);
    let taller = one("w", &[7, 4], [Piece::of("w", [7, 4])]);
    assert_refused(
        plan(&all, &taller),
        r#""w"[0..7, 0..4] of the shape [7, 4], but the sources' "w" has the shape [6, 4]"#,
    );
    assert_refused(
        plan(&[first, &taller], &right),
        r#"but source 1 has "w"[0..7, 0..4] of the shape [7, 4]"#,
    );
    let clash = one("both", &[5, 4], [w().narrow(0, 0..3), w().narrow(0, 3..6).at([2, 0])]);
    assert_refused(plan(&all, &clash), r#""both"[2..3, 0..4] would be written by both"#);
    let same_place = one("both", &[3, 4], [w().narrow(0, 0..3), w().narrow(0, 3..6)]);
    assert_refused(plan(&all, &same_place), "would be written by both");
}

#[test]
fn a_piece_that_does_not_fit_is_refused_at_once() {
    let w = || Piece::of("w", [6, 4]);
    for (piece, words) in [
        (w().narrow(0, 4..7), r#""w"[4..7, 0..4], outside its shape [6, 4]"#),
        (w().narrow(0, usize::MAX - 1..usize::MAX), "outside its shape"),
        (w().narrow(2, 0..1), "an axis that its shape [6, 4] lacks"),
        (w().narrow(0, Range { start: 3, end: 1 }), "runs backwards"),
        (w().select(0, 6), "outside its shape"),
        (w().select(0, usize::MAX), "runs backwards"),
        (w().select(2, 0), "an axis that its shape [6, 4] lacks"),
        (w().select(0, 1).narrow(0, 0..2), "drops the axes [0]"),
        (w().select(0, 1).axes([0, 1]), "each of the piece's 1 axes"),
        (w().axes([0, 0]), "axes [0, 0]"),
        (w().axes([0, 2]), "axes [0, 2]"),
        (w().at([1]), "position [1]"),
        (w().at([usize::MAX, 0]), "would lie at"),
        (w().axes([1, 0]), "would lie at [0..4, 0..6]"),
        (Piece::of("w", [1, 6, 4]), "each of the piece's 3 axes"),
    ] {
        assert_refused(Layout::new().insert("local", [6, 4], [piece]), words);
    }
    assert_refused(Layout::new().insert("local", [1 << 40, 1 << 40], []), "larger than any memory");
    let outside =
        r#"{"name":"w","shape":[2],"pieces":[{"name":"w","shape":[3],"offset":[0],"extent":[3]}]}"#;
    assert!(serde_json::from_str::<LocalTensor>(outside).is_err());
}

#[test]
fn a_tie_is_filled_once_from_whichever_name_the_sources_have() {
    let first = Piece::of("embedding", [4]);
    let tied = one("t", &[4], [first.clone(), first.tied("head")]);
    let [embedding, head] =
        ["embedding", "head"].map(|name| one(name, &[4], [Piece::of(name, [4])]));
    let pieces = |sources: &[&[LocalTensor]]| -> Vec<_> {
        plan(sources, &tied).unwrap().iter().map(|one| (one.source, one.piece)).collect()
    };
    assert_eq!(pieces(&[&head, &embedding]), [(1, 0)]);
    assert_eq!(pieces(&[&head]), [(0, 1)]);
    assert_eq!(plan(&[&tied], &[embedding, head].concat()).unwrap().len(), 2);
}

#[test]
fn pieces_in_one_place_are_refused_if_the_sources_hold_them_apart() {
    let stacked = one("gate_up", &[8], ["gate", "up"].map(|name| Piece::of(name, [4])));
    let [gate, up] = ["gate", "up"].map(|name| one(name, &[4], [Piece::of(name, [4])]));
    let error = plan(&[&gate, &up], &stacked).unwrap_err().to_string();
    assert!(error.contains(r#"both "gate"[0..4] and "up"[0..4]"#), "{error}");
    assert_eq!(plan(&[&stacked], &stacked).unwrap().len(), 1);
    assert_eq!(plan(&[&up], &stacked).unwrap().len(), 1);
}

#[test]
fn matrices_come_from_the_chosen_replica_and_vectors_from_the_first() {
    let counts = |shape: &[usize], replica| {
        let model = Layout::fsdp2((0..12).map(|number| (number.to_string(), shape)), 0, 1).unwrap();
        let planner = Planner::new([model.tensors(); 3]).unwrap();
        let moves = planner.plan(model.tensors(), replica).unwrap();
        [0, 1, 2].map(|source| moves.iter().filter(|one| one.source == source).count())
    };
    assert_eq!(counts(&[8, 2], 4), [0, 12, 0]);
    assert_eq!(counts(&[8], 4), [12, 0, 0]);
}
