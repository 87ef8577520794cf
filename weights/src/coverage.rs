//! Tells a worker that holds a whole model from one that is only a part of an engine.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::description::Description;
use crate::{Result, invalid};

const ADVICE: &str = "If each worker of an engine took the newest version by itself, a publish \
                      could come between them. Give them all one `team`, with each one's rank and \
                      their number, or name the version";

/// Fails if the target holds only some elements of a checkpoint's tensor.
pub(crate) fn check_no_slices(target: &Description) -> Result<()> {
    let elements = |extent: &[usize]| extent.iter().product::<usize>();
    let mut slices = target.pieces().filter(|piece| piece.extent() != piece.shape());
    let (mut held, mut seen) = (HashMap::<_, usize>::new(), HashSet::new());
    for piece in target.pieces() {
        if seen.insert((piece.name(), piece.offset(), piece.extent())) {
            *held.entry(piece.name()).or_default() += elements(piece.extent());
        }
    }
    match slices.find(|piece| held[piece.name()] < elements(piece.shape())) {
        Some(piece) => Err(invalid(format!(
            "this worker holds only the slice {piece} of the shape {:?}. {ADVICE}",
            piece.shape()
        ))),
        None => Ok(()),
    }
}

/// Fails if the target lacks a published tensor that differs from one of its own only in a number,
/// as those of another stage's layers or another rank's experts do.
pub(crate) fn check_no_stage<'a>(
    target: &Description,
    not_held: impl Iterator<Item = &'a str>,
) -> Result<()> {
    let mut not_held = not_held.peekable();
    if not_held.peek().is_none() {
        return Ok(());
    }
    let families: HashMap<_, _> =
        target.pieces().map(|one| (family(one.name()), one.name())).collect();
    match not_held.find_map(|other| Some((families.get(&family(other))?, other))) {
        Some((own, other)) => Err(invalid(format!(
            "this worker holds {own:?} but not {other:?}, so it is one part of an engine. {ADVICE}"
        ))),
        None => Ok(()),
    }
}

/// Fails if there are published tensors that the target takes nothing of.
pub(crate) fn check_none_left(not_taken: &BTreeSet<String>) -> Result<()> {
    if not_taken.is_empty() {
        return Ok(());
    }
    Err(invalid(format!(
        "the pull is strict, but this worker has no place for {} of the published tensors, such as \
         {:?}. Use one model on both sides, or rename them",
        not_taken.len(),
        Vec::from_iter(not_taken.iter().take(8))
    )))
}

/// The parts of a name without their numbers. Digits that end a name, as in `w1`, are no number.
fn family(name: &str) -> Vec<&str> {
    let mut parts = Vec::from_iter(name.split(['.', '_', '/']));
    let last = parts.len() - 1;
    for (place, part) in parts.iter_mut().enumerate() {
        let word = part.trim_end_matches(|letter: char| letter.is_ascii_digit());
        if place < last || word.is_empty() {
            *part = word;
        }
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::family;

    #[test]
    fn names_that_differ_in_a_number_are_of_one_family() {
        for name in ["layers.7.w", "layer_7.w", "expert7.w2", "blocks/7/w", "7"] {
            assert_eq!(family(name), family(&name.replace('7', "12")));
        }
        assert!(family("mlp.w1") != family("mlp.w2") && family("a.0.w") != family("b.0.w"));
    }
}
