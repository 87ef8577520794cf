//! Copies that go past the cache, and so don't read the memory that they overwrite.

const LINE: usize = 64;

type Copy = fn(&mut [u8], &[u8]);

/// Calls `work` with this processor's fastest function for large copies. The copied bytes are not
/// settled until `work` returns, so it must not read or write them again.
pub(super) fn with_copy(work: impl FnOnce(Copy)) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2, and the fence comes before the next use of the target.
        work(|target, source| unsafe { avx2_copy(target, source) });
        // SAFETY: every x86_64 processor has SSE.
        return unsafe { std::arch::x86_64::_mm_sfence() };
    }
    #[cfg(target_arch = "aarch64")]
    work(|target, source| by_lines(target, source, neon_line));
    #[cfg(not(target_arch = "aarch64"))]
    work(<[u8]>::copy_from_slice);
}

/// One thread's share of a large put, for `ray-ascend bench`. The slices have one length.
pub fn copy_past_cache(source: &[u8], target: &mut [u8]) {
    with_copy(|copy| copy(target, source));
}

/// Gives `copy_line` each whole, aligned line of the target, and copies the two ends itself.
#[inline(always)]
fn by_lines(target: &mut [u8], source: &[u8], copy_line: impl Fn(&mut [u8; LINE], &[u8; LINE])) {
    let lead = target.as_ptr().align_offset(LINE).min(target.len());
    let (target_lead, target) = target.split_at_mut(lead);
    let (source_lead, source) = source.split_at(lead);
    let (target_lines, target_tail) = target.as_chunks_mut::<LINE>();
    let (source_lines, source_tail) = source.as_chunks::<LINE>();

    target_lead.copy_from_slice(source_lead);
    target_lines.iter_mut().zip(source_lines).for_each(|(to, from)| copy_line(to, from));
    target_tail.copy_from_slice(source_tail);
}

/// # Safety
/// The processor must have AVX2, and this thread must fence before `target` is used again.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn avx2_copy(target: &mut [u8], source: &[u8]) {
    use std::arch::x86_64::{__m256i, _mm256_loadu_si256, _mm256_stream_si256};

    by_lines(target, source, |target, source| {
        let (to, from) = (target.as_mut_ptr().cast::<__m256i>(), source.as_ptr().cast());
        // SAFETY: each line is two vectors long, and the target's is aligned.
        unsafe {
            let (low, high) = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
            _mm256_stream_si256(to, low);
            _mm256_stream_si256(to.add(1), high);
        }
    });
}

#[cfg(target_arch = "aarch64")]
fn neon_line(target: &mut [u8; LINE], source: &[u8; LINE]) {
    // SAFETY: it reads one line and writes the other. No intrinsic gives `stnp`.
    unsafe {
        std::arch::asm!(
            "ldp {0:q}, {1:q}, [{from}]",
            "ldp {2:q}, {3:q}, [{from}, #32]",
            "stnp {0:q}, {1:q}, [{to}]",
            "stnp {2:q}, {3:q}, [{to}, #32]",
            out(vreg) _, out(vreg) _, out(vreg) _, out(vreg) _,
            from = in(reg) source.as_ptr(),
            to = in(reg) target.as_mut_ptr(),
            options(nostack, preserves_flags),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::noise;

    #[test]
    fn it_equals_a_plain_copy_at_every_length_and_alignment() {
        let bytes = noise(400);
        for (length, start) in (0..300).flat_map(|length| [0, 1, 17, 63].map(|at| (length, at))) {
            let source = &bytes[length % 64..][..length];
            let (mut written, mut expected) = ([0xAA; 400], [0xAA; 400]);
            copy_past_cache(source, &mut written[start..][..length]);
            expected[start..][..length].copy_from_slice(source);
            assert_eq!(written, expected);
        }
    }
}
