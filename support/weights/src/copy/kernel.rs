//! Copies and casts of contiguous elements, which need no alignment.

use ascend_tensor::DType;
use half::f16;
use reshard::Run;

use crate::{Result, invalid};

/// The NaN that torch's own rounding function gives. Its vector code gives another.
const BFLOAT16_NAN: u16 = 0x7FC0;

/// What happens to each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kernel {
    /// For elements of this size.
    Copy(usize),
    ToBfloat16,
    ToFloat16,
}

impl Kernel {
    pub(super) fn new(from: DType, to: DType) -> Result<Self> {
        match (from, to) {
            _ if from == to => Ok(Self::Copy(from.size())),
            (DType::F32, DType::BF16) => Ok(Self::ToBfloat16),
            (DType::F32, DType::F16) => Ok(Self::ToFloat16),
            _ => Err(invalid(format!("{from} is not cast to {to}. Use one dtype on both sides"))),
        }
    }

    /// The size of an element where it is read, and where it is written.
    pub(super) fn sizes(self) -> (usize, usize) {
        match self {
            Self::Copy(size) => (size, size),
            Self::ToBfloat16 | Self::ToFloat16 => (4, 2),
        }
    }

    /// Works on any processor. The slices have the same number of elements.
    #[inline]
    pub(super) fn convert(self, source: &[u8], target: &mut [u8]) {
        match self {
            Self::Copy(_) => target.copy_from_slice(source),
            Self::ToBfloat16 => narrow(source, target, to_bfloat16),
            Self::ToFloat16 => narrow(source, target, |value| f16::from_f32(value).to_bits()),
        }
    }

    /// Converts runs of `length` elements, as fast as this processor can.
    pub(super) fn write_runs(
        self,
        source: &[u8],
        target: &mut [u8],
        runs: impl Iterator<Item = Run>,
        length: usize,
    ) {
        let (read, written) = self.sizes();
        let runs = runs.map(|run| (&source[run.from * read..][..length * read], run.to * written));
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            // SAFETY: the processor has both features.
            return unsafe { avx2::write_runs(self, target, runs) };
        }
        // On Arm the compiler vectorizes the cast to bfloat16, and the cores bypass the cache by
        // themselves when they see whole lines being overwritten.
        runs.for_each(|(from, to)| self.convert(from, &mut target[to..][..length * written]));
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

/// Writes whole cache lines past the cache, and so doesn't read the memory that it overwrites.
#[cfg(target_arch = "x86_64")]
#[allow(unused_unsafe, reason = "the fence and the prefetch are unsafe in older Rust")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::{BFLOAT16_NAN, Kernel};

    const LINE: usize = 64;
    const VECTOR: usize = 32;
    /// A cast reads faster than the processor fetches by itself. Asking this far ahead saves a
    /// fifth.
    const PREFETCH: usize = 2048;

    /// Takes each run's bytes, and the byte of `target` at which it is written. They don't overlap.
    #[target_feature(enable = "avx2,f16c")]
    pub(super) fn write_runs<'a>(
        kernel: Kernel,
        target: &mut [u8],
        runs: impl Iterator<Item = (&'a [u8], usize)>,
    ) {
        let (read, written) = kernel.sizes();
        let shrink = read / written;
        let mut runs = runs.peekable();
        while let Some((source, start)) = runs.next() {
            let next = runs.peek().map_or(source.as_ptr_range().end, |(next, _)| next.as_ptr());
            let target = &mut target[start..][..source.len() / shrink];
            let lead = target.as_ptr().align_offset(LINE).min(target.len());
            if shrink > 1 && !lead.is_multiple_of(written) {
                kernel.convert(source, target);
                continue;
            }
            let (target_lead, target) = target.split_at_mut(lead);
            let (source_lead, source) = source.split_at(lead * shrink);
            let (lines, target_tail) = target.split_at_mut(target.len() - target.len() % LINE);
            let (source, source_tail) = source.split_at(lines.len() * shrink);
            kernel.convert(source_lead, target_lead);
            match kernel {
                Kernel::Copy(_) => stream(source, next, lines, |[bytes]| bytes),
                Kernel::ToBfloat16 => stream(source, next, lines, |[low, high]| {
                    let interleaved = _mm256_packus_epi32(to_bfloat16(low), to_bfloat16(high));
                    _mm256_permute4x64_epi64::<0b11_01_10_00>(interleaved)
                }),
                Kernel::ToFloat16 => stream(source, next, lines, |[low, high]| {
                    _mm256_set_m128i(to_float16(high), to_float16(low))
                }),
            }
            kernel.convert(source_tail, target_tail);
        }
        // SAFETY: it has no preconditions. Streamed bytes must not be used again before it.
        unsafe { _mm_sfence() };
    }

    /// Makes each vector of `lines` from `N` of `source`. The following run starts at `next`.
    #[target_feature(enable = "avx2,f16c")]
    #[inline]
    fn stream<const N: usize>(
        source: &[u8],
        next: *const u8,
        lines: &mut [u8],
        convert: impl Fn([__m256i; N]) -> __m256i,
    ) {
        assert!(lines.is_empty() || lines.as_ptr().addr().is_multiple_of(VECTOR));
        let groups = source.as_chunks::<VECTOR>().0.as_chunks::<N>().0;
        let mut ahead = PREFETCH.min(source.len());
        for (to, from) in lines.as_chunks_mut::<VECTOR>().0.iter_mut().zip(groups) {
            if N > 1 {
                let beyond = ahead.checked_sub(source.len());
                let wanted =
                    beyond.map_or(source.as_ptr().wrapping_add(ahead), |at| next.wrapping_add(at));
                // SAFETY: a prefetch may be of any address.
                unsafe { _mm_prefetch::<_MM_HINT_NTA>(wanted.cast()) };
                ahead += N * VECTOR;
            }
            // SAFETY: `from` has `N` vectors' bytes, and `to` has one's and is aligned. The caller
            // fences before `to` is used again.
            unsafe {
                let vectors = from.as_ptr().cast::<[__m256i; N]>().read_unaligned();
                _mm256_stream_si256(to.as_mut_ptr().cast(), convert(vectors));
            }
        }
    }

    /// Leaves each result in the low half of its 32 bits.
    #[target_feature(enable = "avx2")]
    #[inline]
    fn to_bfloat16(bits: __m256i) -> __m256i {
        let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
        let biased = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF)));
        let values = _mm256_castsi256_ps(bits);
        let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(values, values));
        let nan = _mm256_set1_epi32(BFLOAT16_NAN.into());
        _mm256_blendv_epi8(_mm256_srli_epi32::<16>(biased), nan, is_nan)
    }

    #[target_feature(enable = "avx2,f16c")]
    #[inline]
    fn to_float16(bits: __m256i) -> __m128i {
        _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_castsi256_ps(bits))
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    fn run(kernel: Kernel, source: &[u8], misalignment: usize) -> Vec<u8> {
        let (read, written) = kernel.sizes();
        let length = source.len() / read;
        let mut target = vec![0xAA; misalignment + length * written + 1];
        let whole = [Run { from: 0, to: 0 }].into_iter();
        kernel.write_runs(source, &mut target[misalignment..], whole, length);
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
            // At an odd address, every element takes the scalar path.
            (0..64)
                .for_each(|misalignment| assert!(run(kernel, &source, misalignment) == expected));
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
