//! Finds the 16-bit words in which two cache lines differ.

pub(crate) const WORD: usize = 2;
pub(crate) const LINE: usize = 64;

/// A bit for each word, as fast as this processor can.
#[inline]
pub(crate) fn differing_words(old: &[u8; LINE], new: &[u8; LINE]) -> u32 {
    // SAFETY: every x86_64 processor has SSE2.
    #[cfg(target_arch = "x86_64")]
    return unsafe { by_sse2(old, new) };
    // SAFETY: every aarch64 processor that runs Linux has NEON.
    #[cfg(target_arch = "aarch64")]
    return unsafe { by_neon(old, new) };
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    by_scalars(old, new)
}

#[inline]
pub(crate) fn by_scalars(old: &[u8; LINE], new: &[u8; LINE]) -> u32 {
    let words = old.as_chunks::<WORD>().0.iter().zip(new.as_chunks::<WORD>().0).enumerate();
    words.fold(0, |bits, (at, (old, new))| bits | u32::from(old != new) << at)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "sse2")]
#[inline]
fn by_sse2(old: &[u8; LINE], new: &[u8; LINE]) -> u32 {
    use std::arch::x86_64::*;

    // SAFETY: a line has four vectors' bytes.
    let [old, new] =
        [old, new].map(|line| unsafe { line.as_ptr().cast::<[__m128i; 4]>().read_unaligned() });
    let equal = |at: usize| _mm_cmpeq_epi16(old[at], new[at]);
    let bits = |at| _mm_movemask_epi8(_mm_packs_epi16(equal(at), equal(at + 1))) as u32;
    !(bits(0) | bits(2) << 16)
}

#[cfg(target_arch = "aarch64")]
#[target_feature(enable = "neon")]
#[inline]
fn by_neon(old: &[u8; LINE], new: &[u8; LINE]) -> u32 {
    use std::arch::aarch64::*;

    // SAFETY: a line has four vectors' bytes.
    let [old, new] =
        [old, new].map(|line| unsafe { line.as_ptr().cast::<[uint16x8_t; 4]>().read_unaligned() });
    let equal = |at: usize| vreinterpretq_u8_u16(vceqq_u16(old[at], new[at]));
    // NEON cannot gather a bit from each lane. So each word's byte keeps its own bit, and three
    // rounds of adding neighbours make one byte of every eight.
    let own_bit = vreinterpretq_u8_u64(vdupq_n_u64(0x8040_2010_0804_0201));
    let bits = |at| vbicq_u8(own_bit, vuzp1q_u8(equal(at), equal(at + 1)));
    let twos = vpaddq_u8(bits(0), bits(2));
    let fours = vpaddq_u8(twos, twos);
    vgetq_lane_u32::<0>(vreinterpretq_u32_u8(vpaddq_u8(fours, fours)))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn both_ways_find_exactly_the_changed_words(
            old in any::<[u8; LINE]>(),
            changes in vec((0..LINE, 0..8u8), 0..70),
        ) {
            let mut new = old;
            changes.iter().for_each(|&(at, bit)| new[at] = old[at] ^ 1 << bit);
            let expected = changes.iter().fold(0, |bits, (at, _)| bits | 1 << (at / WORD));
            assert_eq!([differing_words(&old, &new), by_scalars(&old, &new)], [expected; 2]);
        }
    }
}
