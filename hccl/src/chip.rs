//! What each family of chips can do, and how dtypes are told to HCCL.

use ascend_tensor::{DType, Device};
use hccl_sys::HcclDataType;

use crate::ReduceOp;
use crate::program::Function;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Chip {
    Ascend910,
    A2,
    A3,
    Ascend310P,
    Ascend950,
    /// One that is newer than this table. HCCL is left to refuse what it cannot do.
    Unknown,
}

impl Chip {
    pub(crate) fn of(device: Device) -> Self {
        let model = device.chip_name().trim_start_matches("Ascend");
        let is = |prefix| model.starts_with(prefix);
        // "910B" with no number after it is of the first generation.
        let is_a2 = model.strip_prefix("910B").is_some_and(|variant| !variant.is_empty());
        match model {
            _ if is_a2 => Self::A2,
            _ if is("910_93") => Self::A3,
            _ if is("950") || is("910_95") => Self::Ascend950,
            _ if is("310P") => Self::Ascend310P,
            "910" | "910A" | "910B" | "910ProA" | "910ProB" | "910PremiumA" => Self::Ascend910,
            _ => Self::Unknown,
        }
    }

    pub(crate) fn has(self, function: Function) -> bool {
        use Function::*;
        match function {
            AllGatherV | ReduceScatterV { .. } => self != Self::Ascend910,
            Broadcast { .. } | Reduce { .. } | Scatter { .. } => self != Self::Ascend310P,
            Send { .. } | Recv { .. } | BatchSendRecv { .. } => self != Self::Ascend310P,
            _ => true,
        }
    }

    /// Whether HCCL knows when a call of `function` is under way, and so refuses to destroy its
    /// communicator unless the call is setting up links.
    pub(crate) fn guards(self, function: Function) -> bool {
        !matches!(self, Self::Ascend950 | Self::Unknown)
            && !matches!(function, Function::AllGatherV | Function::ReduceScatterV { .. })
    }

    pub(crate) fn takes(self, function: Function, dtype: DType) -> bool {
        use DType::*;
        let Some(op) = function.op() else { return true };
        let (is_sum, is_product) = (op == ReduceOp::Sum, op == ReduceOp::Product);
        let evenly = match (dtype, self) {
            (I8 | I32 | F16 | F32, _) => true,
            (I16 | I64 | BF16 | U8 | U16 | U32 | U64 | F64, Self::Unknown) => true,
            (I16 | BF16, Self::A2 | Self::A3 | Self::Ascend950) => !is_product,
            (I16, Self::Ascend310P) => is_sum,
            (I64, _) => self != Self::Ascend310P,
            (U64 | F64, Self::Ascend950) => true,
            _ => false,
        };
        let unevenly = match self {
            Self::A2 => !is_product && dtype != I64,
            Self::A3 => !is_product,
            Self::Ascend310P => is_sum && matches!(dtype, I16 | F16 | F32),
            _ => true,
        };
        evenly && (!matches!(function, Function::ReduceScatterV { .. }) || unevenly)
    }
}

/// HCCL's type for elements of `dtype`, and how many of it make one element.
///
/// Data that only moves goes as unsigned integers, unless every chip knows its type.
pub(crate) fn wire_type(dtype: DType, is_reduced: bool) -> (HcclDataType, usize) {
    let same_size = match dtype {
        DType::I8 => HcclDataType::HCCL_DATA_TYPE_INT8,
        DType::I16 => HcclDataType::HCCL_DATA_TYPE_INT16,
        DType::I32 => HcclDataType::HCCL_DATA_TYPE_INT32,
        DType::I64 => HcclDataType::HCCL_DATA_TYPE_INT64,
        DType::F16 => HcclDataType::HCCL_DATA_TYPE_FP16,
        DType::F32 => HcclDataType::HCCL_DATA_TYPE_FP32,
        DType::F64 => HcclDataType::HCCL_DATA_TYPE_FP64,
        DType::BF16 if is_reduced => HcclDataType::HCCL_DATA_TYPE_BFP16,
        _ => match dtype.size() {
            1 => HcclDataType::HCCL_DATA_TYPE_UINT8,
            2 => HcclDataType::HCCL_DATA_TYPE_UINT16,
            4 => HcclDataType::HCCL_DATA_TYPE_UINT32,
            size => return (HcclDataType::HCCL_DATA_TYPE_UINT64, size / 8),
        },
    };
    (same_size, 1)
}
