//! Translates a tensor's dtype and shape between the format's terms and ours.

use safetensors::Dtype;

use crate::DType;

const PAIRS: &[(Dtype, DType)] = &[
    (Dtype::BOOL, DType::Bool),
    (Dtype::I8, DType::I8),
    (Dtype::I16, DType::I16),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::U8, DType::U8),
    (Dtype::U16, DType::U16),
    (Dtype::U32, DType::U32),
    (Dtype::U64, DType::U64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::C64, DType::Complex64),
    (Dtype::F8_E4M3, DType::F8E4M3Fn),
    (Dtype::F8_E4M3FNUZ, DType::F8E4M3Fnuz),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::F8_E5M2FNUZ, DType::F8E5M2Fnuz),
    (Dtype::F8_E8M0, DType::F8E8M0Fnu),
    // The format counts single 4-bit values. Like torch, we count pairs along the last dimension.
    (Dtype::F4, DType::F4E2M1FnX2),
];

/// An error here and in [`to_file`] completes a sentence that starts with the tensor's name.
pub(super) fn from_file(
    dtype: Dtype,
    mut shape: Vec<usize>,
) -> Result<(DType, Vec<usize>), String> {
    let Some(&(_, ours)) = PAIRS.iter().find(|(theirs, _)| *theirs == dtype) else {
        return Err(format!("has the dtype {dtype}, which `DType` lacks. Store its bytes as U8"));
    };
    if dtype == Dtype::F4 {
        let last = shape.last_mut().filter(|last| last.is_multiple_of(2));
        *last.ok_or("is F4 with an odd last dimension, so it has no pairs. Store it as U8")? /= 2;
    }
    Ok((ours, shape))
}

pub(super) fn to_file(dtype: DType, shape: &[usize]) -> Result<(Dtype, Vec<usize>), String> {
    let Some(&(theirs, _)) = PAIRS.iter().find(|(_, ours)| *ours == dtype) else {
        return Err(format!("is {dtype}, and safetensors has no {dtype}. View it as uint8"));
    };
    let mut shape = shape.to_vec();
    if theirs == Dtype::F4 {
        *shape
            .last_mut()
            .ok_or("is one pair of F4 values with no dimension. Reshape it to [1]")? *= 2;
    }
    Ok((theirs, shape))
}
