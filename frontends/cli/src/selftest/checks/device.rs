//! What one NPU does by itself.

use anyhow::{Result, ensure};
use ascend_tensor::cast::{Caster, Strided};
use ascend_tensor::cpu::Kernel;
use ascend_tensor::trial::{FastRoute, Verdict};
use ascend_tensor::{DType, Stream, Tensor};

use crate::selftest::rank::{Rank, compare, noise};
use crate::selftest::report::Finding;
use crate::timing::seconds;

/// The low halves of a float32 that lie on, below and above the ties of both casts.
const LOW_BITS: [u32; 8] = [0, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001];

/// There and back by queued copies, at addresses with no alignment, on two streams.
pub(super) fn copies(rank: &Rank) -> Result<Finding> {
    let (device, bytes) = (rank.device, rank.bytes());
    let (up, down) = (Stream::new(device)?, Stream::new(device)?);
    let (mut given, mut back) =
        (device.pinned(DType::U8, &[bytes + 1])?, device.pinned(DType::U8, &[bytes])?);
    let (mut there, mut finding) = (device.empty(DType::U8, &[bytes + 3])?, Finding::passed());
    for round in 0..2 {
        let expected = noise(round, bytes + 1);
        given.write_bytes(&expected)?;
        let time = seconds(|| {
            up.copy(&mut *there.slice_mut(3..)?, &given.slice(1..)?)?;
            down.copy(&mut back, &there.slice(3..)?)?.wait()
        })?;
        compare("a copy", &back, &expected[1..])?;
        finding = Finding::moved(2 * bytes, time);
    }
    Ok(finding)
}

pub(super) fn trial(rank: &Rank, route: FastRoute) -> Result<Finding> {
    Ok(match route.try_now(rank.device)? {
        Verdict::Works => Finding::passed(),
        // The library's own warning gives the reason.
        Verdict::Refused(_) => Finding::skipped(""),
        Verdict::Wrong => Finding::failed(""),
    })
}

/// Every sign, exponent and tie, with subnormal numbers and NaNs among them.
pub(super) fn casts(rank: &Rank) -> Result<Finding> {
    if FastRoute::Cast.try_now(rank.device)? != Verdict::Works {
        return Ok(Finding::skipped("the host casts instead"));
    }
    let bits = (0..=u16::MAX).flat_map(|high| LOW_BITS.map(|low| u32::from(high) << 16 | low));
    let given = Vec::from_iter(bits.map(f32::from_bits));
    let (on_host, count) = (Tensor::from_slice(&given, &[given.len()])?, given.len());
    let (source, mut caster) = (rank.device.upload(&on_host)?, Caster::new(rank.device)?);
    let mut finding = Finding::passed();
    for (dtype, infinity) in [(DType::BF16, 0x7F80), (DType::F16, 0x7C00)] {
        let (mut target, mut expected) = (rank.device.zeros(dtype, &[count])?, vec![0; 2 * count]);
        let dense = |dtype| Strided { dtype, start: 0, strides: &[1] };
        let time = seconds(|| {
            caster.queue(&[count], (&source, dense(DType::F32)), (&mut target, dense(dtype)))??;
            caster.stream().synchronize()
        })?;
        Kernel::new(DType::F32, dtype).into_iter().try_for_each(|kernel| {
            on_host.as_bytes().map(|bytes| kernel.convert(bytes, &mut expected))
        })?;
        let arrived = target.to_bytes()?;
        let [arrived, expected] = [&arrived, &expected]
            .map(|bytes| bytes.as_chunks().0.iter().map(|&half| u16::from_le_bytes(half)));
        for ((value, got), wanted) in given.iter().zip(arrived).zip(expected) {
            let (bits, is_nan) = (value.to_bits(), value.is_nan() && got & 0x7FFF > infinity);
            ensure!(got == wanted || is_nan, "{bits:#x} is {got:#x} as {dtype}, not {wanted:#x}");
        }
        finding = Finding::moved(on_host.byte_len(), time);
    }
    Ok(finding)
}
