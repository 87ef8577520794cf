//! Data types, and which chip can move and reduce which.

use strum::{Display, FromRepr};

use crate::chip::Chip;
use crate::error::{Result, hccl};
use crate::settings::SETTINGS;

/// `HcclDataType`, in the order of its codes.
#[derive(Clone, Copy, PartialEq, Eq, Display, FromRepr)]
#[strum(serialize_all = "lowercase")]
#[repr(u32)]
pub(super) enum Dtype {
    I8,
    I16,
    I32,
    F16,
    F32,
    I64,
    U64,
    U8,
    U16,
    U32,
    F64,
    Bf16,
    I128,
    Hif8 = 14,
    Fp8E4M3,
    Fp8E5M2,
    Fp8E8M0,
}

/// `HcclReduceOp`, in the order of its codes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromRepr)]
#[repr(u32)]
pub(super) enum Op {
    Sum,
    Prod,
    Max,
    Min,
}

impl Dtype {
    pub(super) fn size(self) -> usize {
        use Dtype::*;
        match self {
            I8 | U8 | Hif8 | Fp8E4M3 | Fp8E5M2 | Fp8E8M0 => 1,
            I16 | U16 | F16 | Bf16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 => 8,
            I128 => 16,
        }
    }

    /// Reads an `HcclDataType` that this chip can move.
    pub(super) fn movable(code: u32) -> Result<Self> {
        use Dtype::*;
        let unknown = || misuse!(hccl::NOT_SUPPORT, "{code} is no data type");
        let (chip, dtype) = (SETTINGS.chip, Self::from_repr(code).ok_or_else(unknown)?);
        let can_move = match dtype {
            Bf16 => !chip.is_first_generation(),
            Hif8 | Fp8E4M3 | Fp8E5M2 | Fp8E8M0 => chip == Chip::Ascend950,
            _ => dtype != I128,
        };
        require!(can_move, hccl::NOT_SUPPORT, "{chip:?} cannot move {dtype}");
        Ok(dtype)
    }

    /// Reads an `HcclReduceOp` that this chip can apply to this type.
    pub(super) fn op(self, code: u32) -> Result<Op> {
        use Dtype::*;
        let unknown = || misuse!(hccl::NOT_SUPPORT, "{code} is no reduction");
        let (chip, op) = (SETTINGS.chip, Op::from_repr(code).ok_or_else(unknown)?);
        let can_reduce = match (self, chip) {
            (I8 | I32 | F16 | F32, _) => true,
            (I16, Chip::Ascend310P) => op == Op::Sum,
            (I16 | Bf16, _) => !chip.is_first_generation() && op != Op::Prod,
            (I64, _) => chip != Chip::Ascend310P,
            (U64 | F64, _) => chip == Chip::Ascend950,
            _ => false,
        };
        require!(can_reduce, hccl::NOT_SUPPORT, "{chip:?} has no {op:?} of {self}");
        Ok(op)
    }

    /// `HcclReduceScatterV` supports less.
    pub(super) fn uneven_op(self, code: u32) -> Result<Op> {
        let (op, chip) = (self.op(code)?, SETTINGS.chip);
        let can_reduce = match chip {
            Chip::A2 => op != Op::Prod && self != Self::I64,
            Chip::A3 => op != Op::Prod,
            Chip::Ascend310P => op == Op::Sum && matches!(self, Self::I16 | Self::F16 | Self::F32),
            _ => true,
        };
        require!(can_reduce, hccl::NOT_SUPPORT, "{chip:?} has no uneven {op:?} of {self}");
        Ok(op)
    }
}
