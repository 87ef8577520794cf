//! The bytes of stored objects. `format.md` describes them.

mod cursor;
pub(crate) mod packed;
mod pickle;
#[cfg(test)]
mod tests;
pub(crate) mod upstream;

pub(crate) use cursor::malformed;

/// Every payload starts at a multiple of this. Every stored value's size is one too, because the
/// datasystem lays small values end to end, and an odd size would misalign the next.
pub(crate) const ALIGNMENT: usize = 64;
