//! Copies and casts of contiguous elements, which need no alignment.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "aarch64")]
mod neon;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::DType;

/// The NaN that torch's own rounding function gives. Its vector code gives another.
const BFLOAT16_NAN: u16 = 0x7FC0;

/// What happens to each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernel {
    /// Copies elements of this size.
    Copy(usize),
    /// Rounds float32 to bfloat16, as torch does.
    ToBfloat16,
    /// Rounds float32 to float16.
    ToFloat16,
    /// Turns bfloat16 or float16 into another float, by way of float32.
    FromHalf {
        /// What it reads.
        from: DType,
        /// What it writes.
        to: DType,
    },
}

impl Kernel {
    /// The one that turns `from` into `to`, if there is one.
    pub fn new(from: DType, to: DType) -> Option<Self> {
        match (from, to) {
            _ if from == to => Some(Self::Copy(from.size())),
            (DType::F32, DType::BF16) => Some(Self::ToBfloat16),
            (DType::F32, DType::F16) => Some(Self::ToFloat16),
            (DType::BF16 | DType::F16, DType::BF16 | DType::F16 | DType::F32) => {
                Some(Self::FromHalf { from, to })
            }
            _ => None,
        }
    }

    /// The size of an element where it is read, and where it is written.
    pub fn sizes(self) -> (usize, usize) {
        match self {
            Self::Copy(size) => (size, size),
            Self::ToBfloat16 | Self::ToFloat16 => (4, 2),
            Self::FromHalf { to, .. } => (2, to.size()),
        }
    }

    /// Converts in portable Rust, and leaves the result in the cache.
    ///
    /// # Panics
    /// It may, unless the slices have the same number of elements.
    #[inline]
    pub fn convert(self, source: &[u8], target: &mut [u8]) {
        match self {
            Self::Copy(_) => target.copy_from_slice(source),
            Self::ToBfloat16 => narrow(source, target, to_bfloat16),
            Self::ToFloat16 => narrow(source, target, |value| f16::from_f32(value).to_bits()),
            Self::FromHalf { .. } => self.cache(target, [(source, 0)].into_iter()),
        }
    }

    /// Converts each run of bytes, and writes it at its offset in `target`. It uses this
    /// processor's vectors, and goes past the cache, so it suits what is too large for that.
    ///
    /// # Panics
    /// If a run ends beyond `target`, or starts before the end of the last.
    pub fn stream<'a>(self, target: &mut [u8], runs: impl Iterator<Item = (&'a [u8], usize)>) {
        self.write::<true>(target, runs);
    }

    /// Like [`stream`](Self::stream), but for a small target that is about to be read.
    pub fn cache<'a>(self, target: &mut [u8], runs: impl Iterator<Item = (&'a [u8], usize)>) {
        self.write::<false>(target, runs);
    }

    fn write<'a, const PAST_CACHE: bool>(
        self,
        target: &mut [u8],
        runs: impl Iterator<Item = (&'a [u8], usize)>,
    ) {
        match self {
            Self::FromHalf { from, to } => runs.for_each(|(source, start)| {
                let target = &mut target[start..][..source.len() / 2 * to.size()];
                from_half::<PAST_CACHE>((source, from), (target, to));
            }),
            _ => self.write_in_one_step::<PAST_CACHE>(target, runs),
        }
    }

    fn write_in_one_step<'a, const PAST_CACHE: bool>(
        self,
        target: &mut [u8],
        runs: impl Iterator<Item = (&'a [u8], usize)>,
    ) {
        let (read, written) = self.sizes();
        let (shrink, mut end) = (read.checked_div(written).unwrap_or(1), 0);
        // Streamed bytes must not be touched again until the last run is done.
        let runs = runs.inspect(|(source, start)| {
            assert!(*start >= end, "the runs must be in order, and must not overlap");
            end = start + source.len() / shrink;
        });
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            // SAFETY: the processor has both features.
            return unsafe { avx2::stream_runs::<PAST_CACHE>(self, shrink, target, runs) };
        }
        #[cfg(target_arch = "aarch64")]
        if PAST_CACHE && std::arch::is_aarch64_feature_detected!("neon") {
            // SAFETY: the processor has NEON.
            return unsafe { neon::stream_runs(self, shrink, target, runs) };
        }
        runs.for_each(|(from, to)| self.convert(from, &mut target[to..][..from.len() / shrink]));
    }
}

/// Widens as many elements at a time as stay in the nearest cache, and writes them from there.
fn from_half<const PAST_CACHE: bool>(
    (source, from): (&[u8], DType),
    (target, to): (&mut [u8], DType),
) {
    const AT_ONCE: usize = 2048;
    let second_step = Kernel::new(DType::F32, to).unwrap_or(Kernel::Copy(4));
    let count = AT_ONCE.min(source.len() / 2);
    let (mut halves, mut wide) = (vec![f16::ZERO; count], vec![0f32; count]);
    for (source, target) in source.chunks(2 * AT_ONCE).zip(target.chunks_mut(to.size() * AT_ONCE)) {
        let (halves, wide) = (&mut halves[..source.len() / 2], &mut wide[..source.len() / 2]);
        if from == DType::F16 {
            bytemuck::cast_slice_mut(halves).copy_from_slice(source);
            halves.convert_to_f32_slice(wide);
        } else {
            for (wide, bytes) in wide.iter_mut().zip(source.as_chunks().0) {
                *wide = f32::from_bits(u32::from(u16::from_ne_bytes(*bytes)) << 16);
            }
        }
        second_step
            .write_in_one_step::<PAST_CACHE>(target, [(bytemuck::cast_slice(wide), 0)].into_iter());
    }
}

#[inline]
fn narrow(source: &[u8], target: &mut [u8], round: impl Fn(f32) -> u16) {
    for (to, from) in target.as_chunks_mut().0.iter_mut().zip(source.as_chunks().0) {
        *to = round(f32::from_ne_bytes(*from)).to_ne_bytes();
    }
}

/// To the nearest, and on a tie to the even one.
#[inline]
fn to_bfloat16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = (bits.wrapping_add(0x7FFF + (bits >> 16 & 1)) >> 16) as u16;
    if value.is_nan() { BFLOAT16_NAN } else { rounded }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    fn run(kernel: Kernel, source: &[u8], misalignment: usize) -> Vec<u8> {
        let (read, written) = kernel.sizes();
        let length = source.len() / read;
        let mut target = vec![0xAA; misalignment + length * written + 1];
        let mut cached = target.clone();
        kernel.stream(&mut target, [(source, misalignment)].into_iter());
        kernel.cache(&mut cached, [(source, misalignment)].into_iter());
        assert!(cached == target);
        assert!(
            target.pop() == Some(0xAA) && target.drain(..misalignment).all(|byte| byte == 0xAA)
        );
        target
    }

    /// Each line has a float32, and what torch 2.7.1 makes of it as bfloat16 and as float16.
    #[test]
    fn casts_round_as_torch_does() {
        let lines = include_str!("casts.txt").lines();
        let rows: Vec<Vec<u32>> = lines
            .map(|line| line.split(' ').map(|hex| u32::from_str_radix(hex, 16).unwrap()).collect())
            .collect();
        let source: Vec<u8> = rows.iter().flat_map(|row| row[0].to_ne_bytes()).collect();
        for (kernel, column) in [(Kernel::ToBfloat16, 1), (Kernel::ToFloat16, 2)] {
            let expected: Vec<u8> =
                rows.iter().flat_map(|row| (row[column] as u16).to_ne_bytes()).collect();
            let mut by_scalars = vec![0; expected.len()];
            kernel.convert(&source, &mut by_scalars);
            assert!(by_scalars == expected);
            (0..64)
                .for_each(|misalignment| assert!(run(kernel, &source, misalignment) == expected));
        }
    }

    #[test]
    fn vectors_agree_with_scalars_at_every_length_and_alignment() {
        let bytes: Vec<u8> =
            (0..1100u32).map(|at| (at.wrapping_mul(0x9E37_79B1) >> 13) as u8).collect();
        for kernel in [Kernel::Copy(1), Kernel::ToBfloat16, Kernel::ToFloat16] {
            let (read, written) = kernel.sizes();
            for length in 0..260 {
                let source = &bytes[length % 7..][..length * read];
                let mut expected = vec![0; length * written];
                kernel.convert(source, &mut expected);
                assert!(run(kernel, source, length % 67) == expected, "{kernel:?}, {length}");
            }
        }
    }

    #[test]
    #[should_panic(expected = "out of range")]
    fn widened_halves_that_do_not_fit_are_not_silently_left_out() {
        let kernel = Kernel::FromHalf { from: DType::BF16, to: DType::F32 };
        kernel.stream(&mut [0; 4 * 2048], [(&[0; 2 * 2049][..], 0)].into_iter());
    }

    #[test]
    fn every_half_is_widened_exactly_and_then_rounded_once() {
        let source: Vec<u8> = (0..=u16::MAX).chain(0..5).flat_map(u16::to_ne_bytes).collect();
        let bits = || source.as_chunks().0.iter().map(|&bytes| u16::from_ne_bytes(bytes));
        let brains = bits().map(|bits| f32::from_bits(u32::from(bits) << 16));
        let halves = bits().map(|bits| f16::from_bits(bits).to_f32());
        for (from, other, wide) in [
            (DType::BF16, DType::F16, Vec::from_iter(brains)),
            (DType::F16, DType::BF16, Vec::from_iter(halves)),
        ] {
            let (wide, kernel) =
                (bytemuck::cast_slice(&wide), |from, to| Kernel::new(from, to).unwrap());
            for misalignment in [0, 1, 6] {
                assert!(run(kernel(from, DType::F32), &source, misalignment) == wide);
                assert!(
                    run(kernel(from, other), &source, misalignment)
                        == run(kernel(DType::F32, other), wide, 0)
                );
            }
        }
    }

    #[test]
    fn every_exponent_and_every_kind_of_remainder_agrees_with_the_half_crate() {
        let lows = [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF];
        let values =
            (0..=0xFFFFu32).flat_map(|high| lows.map(|low| f32::from_bits(high << 16 | low)));
        let source: Vec<u8> = values.clone().flat_map(f32::to_ne_bytes).collect();
        let brain = |value: f32| if value.is_nan() { bf16::NAN } else { bf16::from_f32(value) };
        let brains: Vec<u8> = values.clone().flat_map(|one| brain(one).to_ne_bytes()).collect();
        let halves: Vec<u8> = values.flat_map(|one| f16::from_f32(one).to_ne_bytes()).collect();
        for misalignment in [0, 1, 2] {
            assert!(run(Kernel::ToBfloat16, &source, misalignment) == brains);
            assert!(run(Kernel::ToFloat16, &source, misalignment) == halves);
            assert!(run(Kernel::Copy(4), &source, misalignment) == source);
        }
    }
}
