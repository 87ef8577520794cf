//! The numbers of the dtypes.

use ascend_tensor::DType;

use crate::status::{Error, RAY_ASCEND_ERROR_UNSUPPORTED, Result};

/// An element type, under torch's name: `RAY_ASCEND_FLOAT32` and its neighbours.
pub type ray_ascend_dtype = i32;

pub const RAY_ASCEND_BOOL: ray_ascend_dtype = 1;
pub const RAY_ASCEND_INT8: ray_ascend_dtype = 2;
pub const RAY_ASCEND_INT16: ray_ascend_dtype = 3;
pub const RAY_ASCEND_INT32: ray_ascend_dtype = 4;
pub const RAY_ASCEND_INT64: ray_ascend_dtype = 5;
pub const RAY_ASCEND_UINT8: ray_ascend_dtype = 6;
pub const RAY_ASCEND_UINT16: ray_ascend_dtype = 7;
pub const RAY_ASCEND_UINT32: ray_ascend_dtype = 8;
pub const RAY_ASCEND_UINT64: ray_ascend_dtype = 9;
pub const RAY_ASCEND_FLOAT16: ray_ascend_dtype = 10;
pub const RAY_ASCEND_BFLOAT16: ray_ascend_dtype = 11;
pub const RAY_ASCEND_FLOAT32: ray_ascend_dtype = 12;
pub const RAY_ASCEND_FLOAT64: ray_ascend_dtype = 13;
pub const RAY_ASCEND_COMPLEX32: ray_ascend_dtype = 14;
pub const RAY_ASCEND_COMPLEX64: ray_ascend_dtype = 15;
pub const RAY_ASCEND_COMPLEX128: ray_ascend_dtype = 16;
pub const RAY_ASCEND_FLOAT8_E4M3FN: ray_ascend_dtype = 17;
pub const RAY_ASCEND_FLOAT8_E4M3FNUZ: ray_ascend_dtype = 18;
pub const RAY_ASCEND_FLOAT8_E5M2: ray_ascend_dtype = 19;
pub const RAY_ASCEND_FLOAT8_E5M2FNUZ: ray_ascend_dtype = 20;
pub const RAY_ASCEND_FLOAT8_E8M0FNU: ray_ascend_dtype = 21;
pub const RAY_ASCEND_FLOAT4_E2M1FN_X2: ray_ascend_dtype = 22;

const NUMBERS: &[(ray_ascend_dtype, DType)] = &[
    (RAY_ASCEND_BOOL, DType::Bool),
    (RAY_ASCEND_INT8, DType::I8),
    (RAY_ASCEND_INT16, DType::I16),
    (RAY_ASCEND_INT32, DType::I32),
    (RAY_ASCEND_INT64, DType::I64),
    (RAY_ASCEND_UINT8, DType::U8),
    (RAY_ASCEND_UINT16, DType::U16),
    (RAY_ASCEND_UINT32, DType::U32),
    (RAY_ASCEND_UINT64, DType::U64),
    (RAY_ASCEND_FLOAT16, DType::F16),
    (RAY_ASCEND_BFLOAT16, DType::BF16),
    (RAY_ASCEND_FLOAT32, DType::F32),
    (RAY_ASCEND_FLOAT64, DType::F64),
    (RAY_ASCEND_COMPLEX32, DType::Complex32),
    (RAY_ASCEND_COMPLEX64, DType::Complex64),
    (RAY_ASCEND_COMPLEX128, DType::Complex128),
    (RAY_ASCEND_FLOAT8_E4M3FN, DType::F8E4M3Fn),
    (RAY_ASCEND_FLOAT8_E4M3FNUZ, DType::F8E4M3Fnuz),
    (RAY_ASCEND_FLOAT8_E5M2, DType::F8E5M2),
    (RAY_ASCEND_FLOAT8_E5M2FNUZ, DType::F8E5M2Fnuz),
    (RAY_ASCEND_FLOAT8_E8M0FNU, DType::F8E8M0Fnu),
    (RAY_ASCEND_FLOAT4_E2M1FN_X2, DType::F4E2M1FnX2),
];

pub(crate) fn from_number(number: ray_ascend_dtype) -> Result<DType> {
    let found = NUMBERS.iter().find(|entry| entry.0 == number).map(|entry| entry.1);
    found.ok_or_else(|| {
        Error::invalid(format!("{number} is no dtype: pass one such as RAY_ASCEND_FLOAT32"))
    })
}

pub(crate) fn to_number(dtype: DType) -> Result<ray_ascend_dtype> {
    let found = NUMBERS.iter().find(|entry| entry.1 == dtype).map(|entry| entry.0);
    found.ok_or_else(|| {
        Error::new(RAY_ASCEND_ERROR_UNSUPPORTED, format!("C has no {dtype}: view it as uint8"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_dtype_is_in_the_header_under_its_own_name() {
        let header = include_str!("../include/ray_ascend.h");
        for &dtype in DType::ALL {
            let (name, number) = (dtype.name().to_uppercase(), to_number(dtype).unwrap());
            assert!(header.contains(&format!("#define RAY_ASCEND_{name} {number}\n")), "{dtype}");
            assert_eq!(from_number(number).unwrap(), dtype);
        }
    }
}
