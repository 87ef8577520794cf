//! Data types, and which chip can move and reduce which.

use std::fmt;

use crate::chip::Chip;
use crate::error::{Result, hccl};
use crate::settings::SETTINGS;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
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
    Hif8,
    Fp8E4M3,
    Fp8E5M2,
    Fp8E8M0,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Dtype {
    pub(super) kind: Kind,
    pub(super) size: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Op {
    Sum,
    Prod,
    Max,
    Min,
}

impl Dtype {
    /// Reads an `HcclDataType` that this chip can move.
    pub(super) fn movable(code: u32) -> Result<Self> {
        use Kind::*;
        let (kind, size) = match code {
            0 => (I8, 1),
            1 => (I16, 2),
            2 => (I32, 4),
            3 => (F16, 2),
            4 => (F32, 4),
            5 => (I64, 8),
            6 => (U64, 8),
            7 => (U8, 1),
            8 => (U16, 2),
            9 => (U32, 4),
            10 => (F64, 8),
            11 => (Bf16, 2),
            12 => (I128, 16),
            14 => (Hif8, 1),
            15 => (Fp8E4M3, 1),
            16 => (Fp8E5M2, 1),
            17 => (Fp8E8M0, 1),
            _ => return Err(misuse!(hccl::NOT_SUPPORT, "{code} is no data type")),
        };
        let (chip, dtype) = (SETTINGS.chip, Self { kind, size });
        let can_move = match kind {
            Bf16 => !chip.is_first_generation(),
            Hif8 | Fp8E4M3 | Fp8E5M2 | Fp8E8M0 => chip == Chip::Ascend950,
            _ => kind != I128,
        };
        require!(can_move, hccl::NOT_SUPPORT, "{chip:?} cannot move {dtype}");
        Ok(dtype)
    }

    /// Reads an `HcclReduceOp` that this chip can apply to this type.
    pub(super) fn op(self, code: u32) -> Result<Op> {
        use Kind::*;
        let op = [Op::Sum, Op::Prod, Op::Max, Op::Min].get(code as usize).copied();
        let op = op.ok_or_else(|| misuse!(hccl::NOT_SUPPORT, "{code} is no reduction"))?;
        let chip = SETTINGS.chip;
        let can_reduce = match (self.kind, chip) {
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
            Chip::A2 => op != Op::Prod && self.kind != Kind::I64,
            Chip::A3 => op != Op::Prod,
            Chip::Ascend310P => {
                op == Op::Sum && matches!(self.kind, Kind::I16 | Kind::F16 | Kind::F32)
            }
            _ => true,
        };
        require!(can_reduce, hccl::NOT_SUPPORT, "{chip:?} has no uneven {op:?} of {self}");
        Ok(op)
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{:?}", self.kind).to_lowercase())
    }
}
