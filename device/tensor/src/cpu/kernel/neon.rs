//! Writes pairs of vectors with a hint that they need not stay in the cache.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{BFLOAT16_NAN, Kernel};

const VECTOR: usize = 16;
const PAIR: usize = 2 * VECTOR;

/// Takes each run's bytes, and the byte of `target` at which it is written. They don't overlap,
/// and each is `shrink` times as long as what it becomes.
#[target_feature(enable = "neon")]
pub(super) fn stream_runs<'a>(
    kernel: Kernel,
    shrink: usize,
    target: &mut [u8],
    runs: impl Iterator<Item = (&'a [u8], usize)>,
) {
    for (source, start) in runs {
        let target = &mut target[start..][..source.len() / shrink];
        // A tail of whole elements, since `PAIR` is a multiple of every size.
        let (pairs, target_tail) = target.as_chunks_mut::<PAIR>();
        let (source, source_tail) = source.split_at(pairs.len() * PAIR * shrink);
        match kernel {
            Kernel::Copy(_) => stream(source, pairs, |[bytes]| vreinterpretq_u16_u32(bytes)),
            Kernel::ToBfloat16 => {
                stream(source, pairs, |[low, high]| vuzp2q_u16(to_bfloat16(low), to_bfloat16(high)))
            }
            Kernel::ToFloat16 => stream(source, pairs, |[low, high]| to_float16(low, high)),
            Kernel::FromHalf { .. } => kernel.convert(source, pairs.as_flattened_mut()),
        }
        kernel.convert(source_tail, target_tail);
    }
}

/// Makes each vector of `pairs` from `N` of `source`.
#[target_feature(enable = "neon")]
#[inline]
fn stream<const N: usize>(
    source: &[u8],
    pairs: &mut [[u8; PAIR]],
    convert: impl Fn([uint32x4_t; N]) -> uint16x8_t,
) {
    let groups = source.as_chunks::<PAIR>().0.as_chunks::<N>().0;
    for (to, from) in pairs.iter_mut().zip(groups) {
        // SAFETY: `from` has twice `N` vectors' bytes, and `to` has two's. Neither needs alignment.
        unsafe {
            let [first, second] = from.as_ptr().cast::<[[uint32x4_t; N]; 2]>().read_unaligned();
            // No intrinsic gives this instruction.
            asm!(
                "stnp {first:q}, {second:q}, [{to}]",
                first = in(vreg) convert(first),
                second = in(vreg) convert(second),
                to = in(reg) to.as_mut_ptr(),
                options(nostack, preserves_flags),
            );
        }
    }
}

/// Leaves each result in the high half of its 32 bits. Kunpeng 920 has no instruction for this.
#[target_feature(enable = "neon")]
#[inline]
fn to_bfloat16(bits: uint32x4_t) -> uint16x8_t {
    let odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
    let biased = vaddq_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7FFF)));
    let values = vreinterpretq_f32_u32(bits);
    let nan = vdupq_n_u32(u32::from(BFLOAT16_NAN) << 16);
    vreinterpretq_u16_u32(vbslq_u32(vceqq_f32(values, values), biased, nan))
}

#[target_feature(enable = "neon")]
#[inline]
fn to_float16(low: uint32x4_t, high: uint32x4_t) -> uint16x8_t {
    let halves;
    // SAFETY: it only changes a register. The intrinsics for this are unstable in our oldest Rust.
    unsafe {
        asm!(
            "fcvtn {halves:v}.4h, {low:v}.4s",
            "fcvtn2 {halves:v}.8h, {high:v}.4s",
            halves = out(vreg) halves,
            low = in(vreg) low,
            high = in(vreg) high,
            options(pure, nomem, nostack),
        );
    }
    halves
}
