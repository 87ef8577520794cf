//! The changes to one chunk, as new values of 16-bit words.
//!
//! The chunk is divided into *stretches*, each with changes and a checksum of its own, so that a
//! reader looks only at those that hold its elements. A change overwrites, and so is safe to
//! repeat.

use std::ops::Range;

use reshard::Block;
use twox_hash::XxHash3_64;

use super::scan::{self, LINE, WORD};

const STRETCH_BYTES: usize = 128 << 10;
/// The table starts with its own length.
const HEADER_BYTES: usize = 4;
/// A stretch's row of the table: where its changes end, and their checksum.
const ROW_BYTES: usize = 12;
/// In a gap, this byte skips as many words, and is followed by more of the gap.
const LONG_GAP: u8 = u8::MAX;

/// Gives nothing if over a third of the words differ. The chunks have one length, in whole lines.
pub(super) fn encode(old: &[u8], new: &[u8]) -> Vec<u8> {
    let table_bytes = HEADER_BYTES + stretches(0..new.len()).len() * ROW_BYTES;
    let mut out = (table_bytes as u32).to_le_bytes().to_vec();
    out.resize(table_bytes, 0);
    let (mut changed, words) = (0, new.len() / WORD);
    for (stretch, (old, new)) in
        old.chunks(STRETCH_BYTES).zip(new.chunks(STRETCH_BYTES)).enumerate()
    {
        let (start, mut next) = (out.len(), 0);
        let lines = old.as_chunks::<LINE>().0.iter().zip(new.as_chunks::<LINE>().0);
        for (line, (old, new)) in lines.enumerate() {
            let mut differences = scan::differing_words(old, new);
            while differences != 0 {
                let at = differences.trailing_zeros() as usize;
                differences &= differences - 1;
                let word = line * LINE / WORD + at;
                let (long, rest) =
                    ((word - next) / usize::from(LONG_GAP), (word - next) % usize::from(LONG_GAP));
                out.resize(out.len() + long, LONG_GAP);
                out.extend([rest as u8, new[at * WORD], new[at * WORD + 1]]);
                (next, changed) = (word + 1, changed + 1);
            }
        }
        let (end, checksum) = (out.len() as u32, checksum(stretch, &out[start..]));
        let row = [&end.to_le_bytes()[..], &checksum.to_le_bytes()].concat();
        out[HEADER_BYTES + stretch * ROW_BYTES..][..ROW_BYTES].copy_from_slice(&row);
        if changed * 3 > words {
            return Vec::new();
        }
    }
    out
}

fn checksum(stretch: usize, changes: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(stretch as u64, changes)
}

/// The stretches that these bytes of a chunk lie in.
pub(super) fn stretches(bytes: Range<usize>) -> Range<usize> {
    bytes.start / STRETCH_BYTES..bytes.end.div_ceil(STRETCH_BYTES)
}

/// What [`encode`] gave, as it was found in the store.
#[derive(Clone, Copy)]
pub(super) struct Changes<'a>(pub(super) &'a [u8]);

impl<'a> Changes<'a> {
    /// The bytes that it takes to read a stretch's changes, unless they are missing or damaged.
    pub(super) fn check(self, stretch: usize) -> Option<usize> {
        let (changes, stated) = self.stretch(stretch)?;
        (checksum(stretch, changes) == stated).then_some(ROW_BYTES + changes.len())
    }

    fn stretch(self, stretch: usize) -> Option<(&'a [u8], u64)> {
        let row =
            |row: usize| self.0.get(HEADER_BYTES + row * ROW_BYTES..)?.first_chunk::<ROW_BYTES>();
        let end = |row: &[u8]| Some(u32::from_le_bytes(*row.first_chunk()?) as usize);
        let start = match stretch.checked_sub(1) {
            Some(earlier) => end(row(earlier)?)?,
            None => end(self.0)?,
        };
        let row = row(stretch)?;
        Some((self.0.get(start..end(row)?)?, u64::from_le_bytes(*row.last_chunk()?)))
    }

    /// Each changed word of some checked stretches, after its first byte's place in the chunk.
    fn decode(self, stretches: Range<usize>) -> Vec<(u32, [u8; WORD])> {
        let mut words = Vec::new();
        for stretch in stretches {
            let mut rest = self.stretch(stretch).map_or(&[][..], |(changes, _)| changes);
            let mut at = (stretch * STRETCH_BYTES) as u32;
            while let [gap, after @ ..] = rest {
                at = at.wrapping_add(u32::from(*gap) * WORD as u32);
                rest = after;
                if *gap != LONG_GAP
                    && let Some((word, after)) = rest.split_first_chunk()
                {
                    words.push((at, *word));
                    (at, rest) = (at.wrapping_add(WORD as u32), after);
                }
            }
        }
        words
    }

    /// Does what copying `block` from the new chunk would do to a `target` that it was copied to
    /// from the old one. Its elements have this size, and its stretches have been checked.
    pub(super) fn apply(self, block: &Block, size: usize, target: &mut [u8]) {
        // Reversed, so that the runs follow the chunk: `to` is in the chunk, and `from` in
        // `target`.
        let block = block.clone().reversed().in_writing_order();
        let last = block.extent.len() - 1;
        let (length, step) = (block.extent[last] * size, block.from.strides[last]);
        let words = self.decode(stretches(crate::copy::bytes_of(&block.to, &block.extent, size)));
        let (mut words, shift) = (&words[..], size.trailing_zeros());
        for run in block.runs() {
            let start = run.to * size;
            words =
                &words[words.iter().take_while(|(at, _)| *at as usize + WORD <= start).count()..];
            for &(at, word) in words.iter().take_while(|(at, _)| (*at as usize) < start + length) {
                // With one-byte elements, half of a word may belong to another run.
                for (at, byte) in (at as usize..).zip(word) {
                    if let Some(within) = at.checked_sub(start).filter(|&within| within < length) {
                        let element = run.from + (within >> shift) * step;
                        target[element * size + (within & (size - 1))] = byte;
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use reshard::Piece;

    use super::*;

    const CHUNK: usize = 2 * STRETCH_BYTES + 5 * LINE;

    fn copy(chunk: &[u8], block: &Block, size: usize) -> Vec<u8> {
        let mut target = vec![0; block.elements() * size];
        let sides =
            [&block.from, &block.to].map(|view| (view.start, view.strides[0], view.strides[1]));
        for row in 0..block.extent[0] {
            for column in 0..block.extent[1] {
                let [from, to] =
                    sides.map(|(start, down, right)| (start + row * down + column * right) * size);
                target[to..to + size].copy_from_slice(&chunk[from..from + size]);
            }
        }
        target
    }

    proptest! {
        #![proptest_config(crate::seeded(32))]

        #[test]
        fn applying_changes_equals_copying_again(
            changed in prop_oneof![vec(0..CHUNK, 0..9), vec(0..CHUNK, 20_000)],
            size in prop_oneof![Just(1), Just(2), Just(4), Just(16usize)],
            (left, width, is_transposed) in (0..20usize, 1..18usize, any::<bool>()),
        ) {
            let old: Vec<u8> = (0..CHUNK).map(|at| (at % 251) as u8).collect();
            let mut new = old.clone();
            changed.into_iter().for_each(|at| new[at] ^= 0x55);
            let rows = CHUNK / size / 37;
            let piece = || Piece::of("", [rows, width]);
            let to = match is_transposed {
                true => piece().axes([1, 0]).view(&[width, rows]),
                false => piece().view(&[rows, width]),
            };
            let from = piece().at([0, left]).view(&[rows, 37]);
            let block = Block { extent: vec![rows, width].into(), from, to };

            let (encoded, mut target) = (encode(&old, &new), copy(&old, &block, size));
            assert!(stretches(0..CHUNK).all(|stretch| Changes(&encoded).check(stretch).is_some()));
            Changes(&encoded).apply(&block, size, &mut target);
            assert!(target == copy(&new, &block, size));
        }
    }

    #[test]
    fn any_damaged_or_missing_byte_fails_a_check() {
        let (old, mut new) = (vec![0; CHUNK], vec![0; CHUNK]);
        [0, 9000, STRETCH_BYTES + 1, CHUNK - 1].into_iter().for_each(|at| new[at] = 1);
        let encoded = encode(&old, &new);
        let is_sound =
            |bytes: &[u8]| stretches(0..CHUNK).all(|one| Changes(bytes).check(one).is_some());
        assert!(is_sound(&encoded));
        for at in 0..encoded.len() {
            let mut damaged = encoded.clone();
            damaged[at] ^= 4;
            assert!(!is_sound(&damaged) && !is_sound(&encoded[..at]), "{at}");
        }
    }

    #[test]
    fn a_change_of_over_a_third_is_not_encoded() {
        let with_changes = |words: usize| {
            let mut new = vec![0; 3 * STRETCH_BYTES];
            new[..words * WORD].fill(1);
            encode(&vec![0; new.len()], &new)
        };
        assert!(!with_changes(STRETCH_BYTES / WORD).is_empty());
        assert!(with_changes(STRETCH_BYTES / WORD + 1).is_empty());
    }
}
