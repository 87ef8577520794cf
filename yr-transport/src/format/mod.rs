//! The bytes of stored objects. `docs/formats.md` describes them.

mod cursor;
pub(crate) mod packed;
mod pickle;
#[cfg(test)]
mod tests;
pub(crate) mod upstream;

pub(crate) use cursor::malformed;

/// Of every payload, and of every stored value's size: the datasystem lays small values end to end.
pub(crate) const ALIGNMENT: usize = 64;
