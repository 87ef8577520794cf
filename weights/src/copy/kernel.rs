//! Copies and casts of contiguous elements, which need no alignment.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "aarch64")]
mod neon;

use ascend_tensor::DType;
use half::f16;
use reshard::Run;

use crate::{Result, invalid};

/// The NaN that torch's own rounding function gives. Its vector code gives another.
const BFLOAT16_NAN: u16 = 0x7FC0;

/// What happens to each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kernel {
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
    pub(crate) fn convert(self, source: &[u8], target: &mut [u8]) {
        match self {
            Self::Copy(_) => target.copy_from_slice(source),
            Self::ToBfloat16 => narrow(source, target, to_bfloat16),
            Self::ToFloat16 => narrow(source, target, |value| f16::from_f32(value).to_bits()),
        }
    }

    /// Converts runs of `length` elements, as fast as this processor can.
    pub(crate) fn write_runs(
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
        #[cfg(target_arch = "aarch64")]
        if std::arch::is_aarch64_feature_detected!("neon") {
            // SAFETY: the processor has NEON.
            return unsafe { neon::write_runs(self, target, runs) };
        }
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
