//! The device memory that an operation works on.

use std::{fmt, ptr};

use ascend_tensor::DType;

use crate::{Error, Result};

/// Elements in device memory that a plan's submission holds.
///
/// Its address and length are private, and no safe method makes a buffer reach further.
#[derive(Clone, Copy)]
pub(crate) struct Buffer {
    address: *mut u8,
    dtype: DType,
    len: usize,
}

impl Buffer {
    pub(crate) const NONE: Self = Self { address: ptr::null_mut(), dtype: DType::U8, len: 0 };

    /// # Safety
    /// The submission of the plan that will use it holds `len` elements at `address`.
    pub(crate) unsafe fn new(address: *mut u8, dtype: DType, len: usize) -> Self {
        Self { address, dtype, len }
    }

    pub(crate) fn address(self) -> *mut u8 {
        self.address
    }

    pub(crate) fn dtype(self) -> DType {
        self.dtype
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }

    pub(crate) fn bytes(self) -> usize {
        self.len * self.dtype.size()
    }

    /// `len` elements from `start` on, or as many of them as there are.
    pub(crate) fn part(self, start: usize, len: usize) -> Self {
        let start = start.min(self.len);
        let address = self.address.wrapping_add(start * self.dtype.size());
        Self { address, len: len.min(self.len - start), ..self }
    }

    /// Part `index` of those that have `len` elements each.
    pub(crate) fn chunk(self, index: usize, len: usize) -> Self {
        self.part(index.saturating_mul(len), len)
    }

    /// The same bytes as elements of `dtype`.
    pub(crate) fn cast(self, dtype: DType) -> Self {
        Self { dtype, len: self.bytes() / dtype.size(), ..self }
    }

    /// The bytes of both, if `next` begins where this ends.
    pub(crate) fn join(self, next: Self) -> Option<Self> {
        let joined = Self { dtype: DType::U8, len: self.bytes() + next.bytes(), ..self };
        (self.address.wrapping_add(self.bytes()) == next.address).then_some(joined)
    }

    /// A null buffer, for an argument of a call that only the root has.
    pub(crate) fn absent(self) -> Self {
        Self { address: ptr::null_mut(), ..self }
    }

    /// Checks that this buffer, the caller's `role`, has `len` elements of `dtype`.
    pub(crate) fn expect(self, role: &str, dtype: DType, len: usize, reason: &str) -> Result<Self> {
        if (self.dtype, self.len) == (dtype, len) {
            return Ok(self);
        }
        Err(Error::invalid(format!("the {role} is {self}, but must be {dtype} x {len}: {reason}")))
    }

    /// Checks that this buffer, the caller's output, has the dtype and length of `input`.
    pub(crate) fn expect_like(self, input: Self) -> Result<Self> {
        self.expect("output", input.dtype, input.len, "the same as the input")
    }

    /// Checks that this buffer, the caller's `role`, holds one `part` for each of `ranks`.
    pub(crate) fn expect_parts(self, role: &str, ranks: usize, part: Self) -> Result<Self> {
        self.expect(role, part.dtype, part.len.saturating_mul(ranks), "one part for each rank")
    }
}

impl fmt::Display for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {}", self.dtype, self.len)
    }
}

#[test]
fn no_part_reaches_outside_its_buffer() {
    let start = ptr::without_provenance_mut(4096);
    // SAFETY: no plan uses it.
    let whole = unsafe { Buffer::new(start, DType::I32, 10) };
    let span = |part: Buffer| (part.address.addr() - 4096, part.bytes());
    let chunks = [0, 2, 3, usize::MAX].map(|index| span(whole.chunk(index, 4)));
    assert_eq!(chunks, [(0, 16), (32, 8), (40, 0), (40, 0)]);
    assert_eq!(span(whole.part(1, 3).cast(DType::F64)), (4, 8));
    assert_eq!(whole.chunk(0, 4).join(whole.chunk(1, 4)).map(span), Some((0, 32)));
    assert!(whole.chunk(0, 4).join(whole.chunk(2, 4)).is_none());
}
