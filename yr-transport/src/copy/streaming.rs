//! Copies that go past the cache, and so don't read the memory that they overwrite.

type Copy = fn(&mut [u8], &[u8]);

/// Calls `work` with this processor's fastest function for large copies. The copied bytes are not
/// settled until `work` returns, so it must not read or write them again.
pub(super) fn with_copy(work: impl FnOnce(Copy)) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2, and the fence comes before the next use of the target.
        work(|target, source| unsafe { avx2::copy(target, source) });
        // SAFETY: every x86_64 processor has SSE.
        return unsafe { std::arch::x86_64::_mm_sfence() };
    }
    // Arm's cores bypass the cache by themselves when they see whole lines being overwritten.
    work(<[u8]>::copy_from_slice);
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{__m256i, _mm256_loadu_si256, _mm256_stream_si256};

    const LINE: usize = 64;

    /// # Safety
    /// The processor must have AVX2, and this thread must fence before `target` is used again.
    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn copy(target: &mut [u8], source: &[u8]) {
        let lead = target.as_ptr().align_offset(LINE).min(target.len());
        let (target_lead, target) = target.split_at_mut(lead);
        let (source_lead, source) = source.split_at(lead);
        let (target_lines, target_tail) = target.as_chunks_mut::<LINE>();
        let (source_lines, source_tail) = source.as_chunks::<LINE>();

        target_lead.copy_from_slice(source_lead);
        for (target, source) in target_lines.iter_mut().zip(source_lines) {
            let (to, from) = (target.as_mut_ptr().cast::<__m256i>(), source.as_ptr().cast());
            // SAFETY: each line is two vectors long, and the target's is aligned.
            unsafe {
                let (low, high) = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
                _mm256_stream_si256(to, low);
                _mm256_stream_si256(to.add(1), high);
            }
        }
        target_tail.copy_from_slice(source_tail);
    }
}
