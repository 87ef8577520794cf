//! Checks values that a plan takes to be equal, since it reads only one of them.
//!
//! A target's tied tensor is filled under one of its two names. If the sources hold those apart,
//! every element is compared. Of a tensor that several sources hold, any one is read. Comparing
//! those in full would cost a pass over each replica, so only a few bytes are. That finds shards
//! that were given no layout, which differ throughout.

use std::collections::HashMap;
use std::iter;

use ascend_tensor::cpu::{in_parallel, threads};
use ascend_tensor::{DType, Tensor};
use reshard::{Block, LocalTensor, Move, Planner, View};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::copy::{self, Job, device};
use crate::description::Description;
use crate::{Result, invalid};

const MOST_SAMPLES: usize = 16;
const SAMPLE_BYTES: usize = 256;

/// Two names that share a target's memory, although the sources hold them apart.
#[derive(Clone, Debug)]
pub(crate) struct Tie {
    /// What to say if they differ.
    problem: String,
    /// The copies that would fill the target under each name, each after its source.
    pub(crate) sides: [Vec<(usize, Job)>; 2],
}

impl Tie {
    /// Those of a target. `job` makes a copy from a move.
    pub(crate) fn all(
        planner: &Planner,
        target: &[LocalTensor],
        job: impl Fn(Move) -> Job,
    ) -> Result<Vec<Self>> {
        let mut ties = Vec::new();
        for (place, pair) in planner.ties_held_apart(target).map_err(invalid)? {
            let [taken, dropped] = pair.each_ref().map(|one| one.pieces()[0].name());
            let problem = format!(
                "{dropped:?} is tied to {taken:?} in {:?}, but the sources' values of the two \
                 differ. Tie them in the trainers too, or untie them here, as by setting \
                 `tie_word_embeddings` to false in the config",
                target[place].name()
            );
            let side = |tensor: &LocalTensor| -> Result<_> {
                let moves = planner.plan(std::slice::from_ref(tensor), 0);
                let moves = moves.map_err(invalid)?.into_iter();
                let aim = |mut copy: Move| {
                    copy.to_tensor = place;
                    (copy.source, job(copy))
                };
                Ok(moves.map(aim).collect())
            };
            ties.push(Self { problem, sides: [side(&pair[0])?, side(&pair[1])?] });
        }
        Ok(ties)
    }

    /// Takes the [`digest`]s of the first side, less those of the second.
    pub(crate) fn check(&self, difference: u64) -> Result<()> {
        if difference == 0 { Ok(()) } else { Err(invalid(&self.problem)) }
    }
}

/// A hash of the values that `jobs` would write, and of their places. The wrapping sum of such
/// hashes does not depend on how the elements are shared out among jobs and calls.
pub(crate) fn digest<'a>(
    sources: &[&Tensor],
    jobs: impl IntoIterator<Item = &'a Job>,
) -> Result<u64> {
    let tasks = jobs.into_iter().flat_map(|job| iter::repeat(job).zip(job.tasks()));
    let sums = in_parallel(threads(), tasks, |(job, block)| {
        let (dtype, dense) = (job.to.1, View::dense(0, &block.extent));
        let mut values = Tensor::zeros(DType::U8, &[block.elements() * dtype.size()])?;
        let gather = Block { to: dense.clone(), ..block.clone() };
        let gather = Job { from: job.from, to: (0, dtype), block: gather };
        copy::copy(sources, &mut [&mut values], &[gather])?;
        Ok(hash_in_place(values.as_bytes()?, &Block { from: dense, ..block }, dtype.size()))
    });
    sums.into_iter().try_fold(0u64, |all, sum: Result<u64>| Ok(all.wrapping_add(sum?)))
}

/// Takes a block in writing order, whose source is `values`.
fn hash_in_place(values: &[u8], block: &Block, size: usize) -> u64 {
    let length = block.extent[block.extent.len() - 1] * size;
    let sums = block.runs().map(|run| {
        let (bytes, start) = (&values[run.from * size..][..length], run.to * size);
        match size {
            1 => hash_words(bytes.iter().map(|&byte| byte.into()), start),
            _ => hash_words(
                bytes.as_chunks().0.iter().map(|&word| u16::from_le_bytes(word)),
                start / 2,
            ),
        }
    });
    sums.fold(0, u64::wrapping_add)
}

/// In 32 bits, which vectorizes. Each step can be undone, so one changed word always shows.
fn hash_words(words: impl Iterator<Item = u16>, first: usize) -> u64 {
    const STEP: u32 = 0x9E37_79B1;
    let (mut place, mut sum) = ((first as u32).wrapping_mul(STEP), 0u64);
    for word in words {
        let mixed = (place ^ u32::from(word)).wrapping_mul(0x85EB_CA6B);
        sum = sum.wrapping_add((mixed ^ mixed >> 15).wrapping_mul(0xC2B2_AE35).into());
        place = place.wrapping_add(STEP);
    }
    sum
}

/// Hashes of a few bytes of some of the matrices that a source holds whole, each after its name and
/// a hash of its form. Vectors are left out: statistics may differ between ranks, and the lowest
/// rank's are taken.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Samples(Vec<(String, u64, u64)>);

impl Samples {
    /// Takes the described tensors.
    pub fn of(description: &Description, tensors: &[&Tensor]) -> Result<Self> {
        let whole = description.tensors.iter().zip(tensors).filter_map(|(local, &tensor)| {
            let piece = local.pieces().first()?;
            let is_whole = piece.extent() == piece.shape() && piece.shape() == local.shape();
            (is_whole && local.shape().len() > 1 && !tensor.is_empty()).then_some((piece, tensor))
        });
        let whole = Vec::from_iter(whole);
        let chosen = whole.iter().step_by(whole.len().div_ceil(MOST_SAMPLES).max(1));
        let sample = |&(piece, tensor): &(&reshard::Piece, &Tensor)| {
            let start = tensor.byte_len().saturating_sub(SAMPLE_BYTES) / 2;
            let bytes = device::read(tensor, start..tensor.byte_len().min(start + SAMPLE_BYTES))?;
            let form = crate::description::hash(&(piece, tensor.dtype()));
            Ok((piece.name().to_owned(), form, XxHash3_64::oneshot(&bytes)))
        };
        chosen.map(sample).collect::<Result<_>>().map(Self)
    }

    /// Like [`of`](Self::of), for one of so many ranks. A rank that is alone needs none.
    pub fn of_rank(ranks: usize, description: &Description, tensors: &[&Tensor]) -> Result<Self> {
        if ranks > 1 { Self::of(description, tensors) } else { Ok(Self::default()) }
    }

    /// Takes every source's, in order.
    pub fn check_agree<'a>(all: impl IntoIterator<Item = &'a Self>) -> Result<()> {
        let mut known = HashMap::new();
        for (rank, Self(samples)) in all.into_iter().enumerate() {
            for (name, form, value) in samples {
                let (first, expected) = *known.entry(form).or_insert((rank, value));
                if expected != value {
                    return Err(invalid(format!(
                        "ranks {first} and {rank} each hold all of {name:?}, but with different \
                         values. If they hold shards of it, give each its layout"
                    )));
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use reshard::Piece;

    use super::*;

    #[test]
    fn a_digest_sees_any_change_but_not_how_the_elements_are_shared_out() {
        let digest_of = |values: &[f32], cuts: &[(usize, std::ops::Range<usize>)]| {
            let whole = Tensor::from_slice(values, &[4, 6]).unwrap();
            let job = |(axis, range): &(usize, std::ops::Range<usize>)| {
                let piece = Piece::of("", [4, 6]).narrow(*axis, range.clone());
                let view = View::dense(0, &[4, 6]).starting_at(piece.offset());
                let block = Block { extent: piece.extent().into(), from: view.clone(), to: view };
                Job { from: (0, DType::F32), to: (0, DType::BF16), block }
            };
            digest(&[&whole], &Vec::from_iter(cuts.iter().map(job))).unwrap()
        };
        let values = Vec::from_iter((0..24).map(|number| number as f32));
        let expected = digest_of(&values, &[(0, 0..4)]);
        assert_eq!(digest_of(&values, &[(0, 0..1), (0, 1..4)]), expected);
        assert_eq!(digest_of(&values, &[(1, 0..5), (1, 5..6)]), expected);
        for place in 1..24 {
            let (mut changed, mut swapped) = (values.clone(), values.clone());
            changed[place] = -changed[place];
            swapped.swap(0, place);
            assert!([changed, swapped].iter().all(|one| digest_of(one, &[(0, 0..4)]) != expected));
        }
    }
}
