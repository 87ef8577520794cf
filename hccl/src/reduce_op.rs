use std::fmt;
use std::str::FromStr;

use hccl_sys::HcclReduceOp;

use crate::{Error, Result};

/// How a reduction combines the ranks' elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Their sum.
    Sum,
    /// Their product.
    Product,
    /// The largest.
    Max,
    /// The smallest.
    Min,
}

impl ReduceOp {
    /// Every reduction.
    pub const ALL: &[Self] = &[Self::Sum, Self::Product, Self::Max, Self::Min];

    pub(crate) fn raw(self) -> HcclReduceOp {
        match self {
            Self::Sum => HcclReduceOp::HCCL_REDUCE_SUM,
            Self::Product => HcclReduceOp::HCCL_REDUCE_PROD,
            Self::Max => HcclReduceOp::HCCL_REDUCE_MAX,
            Self::Min => HcclReduceOp::HCCL_REDUCE_MIN,
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Max => "max",
            Self::Min => "min",
        })
    }
}

impl FromStr for ReduceOp {
    type Err = Error;

    /// Parses `sum`, `product` (or `prod`), `max` or `min`.
    fn from_str(name: &str) -> Result<Self> {
        match name {
            "sum" => Ok(Self::Sum),
            "product" | "prod" => Ok(Self::Product),
            "max" => Ok(Self::Max),
            "min" => Ok(Self::Min),
            _ => Err(Error::invalid(format!(
                "unknown reduction {name:?}: use sum, product, max or min"
            ))),
        }
    }
}
