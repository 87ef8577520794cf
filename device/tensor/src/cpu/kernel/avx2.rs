//! Writes whole cache lines. Past the cache, that spares it reading the memory that it overwrites.

#![allow(unused_unsafe, reason = "the fence and the prefetch are unsafe in older Rust")]

use std::arch::x86_64::*;

use super::{BFLOAT16_NAN, Kernel};

const LINE: usize = 64;
const VECTOR: usize = 32;
/// A cast reads faster than the processor fetches by itself. Asking this far ahead saves a
/// fifth.
const PREFETCH: usize = 2048;

/// Takes each run's bytes, and the byte of `target` at which it is written. They don't overlap,
/// and each is `shrink` times as long as what it becomes.
#[target_feature(enable = "avx2,f16c")]
pub(super) fn stream_runs<'a, const PAST_CACHE: bool>(
    kernel: Kernel,
    shrink: usize,
    target: &mut [u8],
    runs: impl Iterator<Item = (&'a [u8], usize)>,
) {
    let (_fence, mut runs) = (Fence, runs.peekable());
    while let Some((source, start)) = runs.next() {
        let next = runs.peek().map_or(source.as_ptr_range().end, |(next, _)| next.as_ptr());
        let target = &mut target[start..][..source.len() / shrink];
        let lead = target.as_ptr().align_offset(LINE).min(target.len());
        if shrink > 1 && !lead.is_multiple_of(kernel.sizes().1) {
            kernel.convert(source, target);
            continue;
        }
        let (target_lead, target) = target.split_at_mut(lead);
        let (source_lead, source) = source.split_at(lead * shrink);
        let (lines, target_tail) = target.split_at_mut(target.len() - target.len() % LINE);
        let (source, source_tail) = source.split_at(lines.len() * shrink);
        kernel.convert(source_lead, target_lead);
        match kernel {
            Kernel::Copy(_) => stream::<1, PAST_CACHE>(source, next, lines, |[bytes]| bytes),
            Kernel::ToBfloat16 => stream::<2, PAST_CACHE>(source, next, lines, |[low, high]| {
                let interleaved = _mm256_packus_epi32(to_bfloat16(low), to_bfloat16(high));
                _mm256_permute4x64_epi64::<0b11_01_10_00>(interleaved)
            }),
            Kernel::ToFloat16 => stream::<2, PAST_CACHE>(source, next, lines, |[low, high]| {
                _mm256_set_m128i(to_float16(high), to_float16(low))
            }),
            Kernel::FromHalf { .. } => kernel.convert(source, lines),
        }
        kernel.convert(source_tail, target_tail);
    }
}

/// Streamed bytes must not be used again before a fence, even after a panic.
struct Fence;

impl Drop for Fence {
    fn drop(&mut self) {
        // SAFETY: it has no preconditions.
        unsafe { _mm_sfence() };
    }
}

/// Makes each vector of `lines` from `N` of `source`. The following run starts at `next`.
#[target_feature(enable = "avx2,f16c")]
#[inline]
fn stream<const N: usize, const PAST_CACHE: bool>(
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
            match PAST_CACHE {
                true => _mm256_stream_si256(to.as_mut_ptr().cast(), convert(vectors)),
                false => _mm256_store_si256(to.as_mut_ptr().cast(), convert(vectors)),
            }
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
