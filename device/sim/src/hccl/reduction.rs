//! Combining the ranks' data.

use std::fmt;
use std::ops::{Add, Mul};

use half::{bf16, f16};

use super::dtype::{Dtype, Op};
use super::launch::Collective;
use crate::acl::block::{Block, Place, Span};
use crate::error::{Result, hccl};

#[derive(Clone, Copy)]
pub(super) struct Reduction {
    pub(super) dtype: Dtype,
    pub(super) op: Op,
}

impl Reduction {
    pub(super) fn new(dtype: u32, op: u32) -> Result<Self> {
        let dtype = Dtype::movable(dtype)?;
        Ok(Self { dtype, op: dtype.op(op)? })
    }

    pub(super) fn check_aligned(self, span: Span) -> Result<Span> {
        let address = span.range().start;
        let is_aligned = address.is_multiple_of(self.dtype.size());
        require!(is_aligned, hccl::PARA, "{address:#x} is not aligned for {}", self.dtype);
        Ok(span)
    }

    /// One round in which each rank sends `part(peer)` to `peer`, and reduces all that it gets
    /// with its own part into `output`. `output` may be that part.
    pub(super) fn scatter(
        self,
        collective: &mut Collective,
        part: impl Fn(usize) -> Span,
        output: &Span,
    ) -> Result {
        let rank = collective.rank;
        let own = part(rank);
        let scratch = |_| Block::allocate(own.len, Place::Scratch, None);
        let mut received = collective.peers().map(scratch).collect::<Result<Vec<_>>>()?;
        let slot = |peer: usize| received[if peer > rank { peer - 1 } else { peer }].clone();
        collective.round(|peer| Some(part(peer)), |peer| Some(slot(peer)))?;

        // Rounding depends on the order, which HCCL does not fix by default.
        let turn = collective.rotation.checked_rem(received.len()).unwrap_or(0);
        received.rotate_left(turn);
        received.push(own);
        received[1..].iter().for_each(|other| self.fold(&received[0], other));
        output.copy_from(&received[0]);
        Ok(())
    }

    fn fold(self, total: &Span, other: &Span) {
        use std::num::Wrapping;
        let fold = match self.dtype {
            Dtype::I8 => fold::<Wrapping<i8>>,
            Dtype::I16 => fold::<Wrapping<i16>>,
            Dtype::I32 => fold::<Wrapping<i32>>,
            Dtype::I64 => fold::<Wrapping<i64>>,
            Dtype::U64 => fold::<Wrapping<u64>>,
            Dtype::F16 => fold::<f16>,
            Dtype::Bf16 => fold::<bf16>,
            Dtype::F32 => fold::<f32>,
            Dtype::F64 => fold::<f64>,
            other => unreachable!("no chip reduces {other}"),
        };
        fold(self.op, total, other);
    }
}

/// `T` must be a plain number.
fn fold<T: Copy + PartialOrd + Add<Output = T> + Mul<Output = T>>(
    op: Op,
    total: &Span,
    other: &Span,
) {
    match op {
        Op::Sum => combine(total, other, T::add),
        Op::Prod => combine(total, other, T::mul),
        Op::Max => combine(total, other, |a: T, b| if b > a { b } else { a }),
        Op::Min => combine(total, other, |a: T, b| if b < a { b } else { a }),
    }
}

fn combine<T: Copy>(total: &Span, other: &Span, op: impl Fn(T, T) -> T) {
    let count = total.len.min(other.len) / size_of::<T>();
    let (total, other) = (total.pointer().cast::<T>(), other.pointer().cast::<T>());
    for index in 0..count {
        // SAFETY: both spans hold `count` values, and any bits are a number.
        unsafe {
            let (total, other) = (total.add(index), other.add(index));
            total.write_unaligned(op(total.read_unaligned(), other.read_unaligned()));
        }
    }
}

impl fmt::Display for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {:?}", self.dtype, self.op)
    }
}
