//! The [trial](crate::trial) of the operator.

use super::{Caster, Strided};
use crate::cpu::Kernel;
use crate::trial::Verdict;
use crate::{DType, Device, Result, Tensor};

/// For each of the halves: ties both ways, an overflow, and numbers below the normal ones.
const BITS: [u32; 12] = [
    0x3F80_8000,
    0x3F81_8000,
    0x3F80_1000,
    0xBF80_3000,
    0x7F7F_FFFF,
    0x477F_F000,
    0xFF80_0000,
    0x0040_8000,
    0x3380_0001,
    0xB87F_C000,
    0x8000_0000,
    0x4049_0FDB,
];
const EXTENT: [usize; 2] = [3, 4];
/// The source is transposed, and the target has an odd start and gaps between its rows.
const FROM: [usize; 2] = [1, 3];
const TO: [usize; 2] = [7, 1];
const START: usize = 5;
const TARGET_ELEMENTS: usize = 64;

pub(crate) fn run(device: Device) -> Result<Verdict> {
    let mut caster = match Caster::untried(device) {
        Ok(caster) => caster,
        Err(error) => return Verdict::after(error),
    };
    let given: &[u8] = bytemuck::cast_slice(&BITS);
    let source = device.upload(&Tensor::from_bytes(given, DType::F32, &[BITS.len()])?)?;
    [DType::BF16, DType::F16, DType::F32].into_iter().try_fold(Verdict::Works, |so_far, dtype| {
        so_far.and(|| {
            let mut target = device.zeros(dtype, &[TARGET_ELEMENTS])?;
            let from = Strided { dtype: DType::F32, start: 0, strides: &FROM };
            let to = Strided { dtype, start: START, strides: &TO };
            let answer = caster.queue(&EXTENT, (&source, from), (&mut target, to))?;
            match caster.stream().synchronize().and(answer) {
                Ok(()) => Ok(Verdict::of(&target.to_bytes()?, &on_host(given, dtype))),
                Err(error) => Verdict::after(error),
            }
        })
    })
}

fn on_host(given: &[u8], dtype: DType) -> Vec<u8> {
    let (kernel, size) = (Kernel::new(DType::F32, dtype).unwrap_or(Kernel::Copy(4)), dtype.size());
    let mut target = vec![0; TARGET_ELEMENTS * size];
    for (row, column) in (0..BITS.len()).map(|at| (at / EXTENT[1], at % EXTENT[1])) {
        let [from, to] = [FROM, TO].map(|strides| row * strides[0] + column * strides[1]);
        kernel.convert(&given[4 * from..][..4], &mut target[(START + to) * size..][..size]);
    }
    target
}
