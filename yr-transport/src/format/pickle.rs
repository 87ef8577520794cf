//! The pickle of `(dtype name, shape)`, and no other: nothing here can build an object or run code.

use super::cursor::{Cursor, malformed};
use crate::Result;

const PROTO: u8 = 0x80;
const FRAME: u8 = 0x95;
const SHORT_BINUNICODE: u8 = 0x8c;
const MEMOIZE: u8 = 0x94;
const BININT1: u8 = b'K';
const BININT2: u8 = b'M';
const BININT: u8 = b'J';
const LONG1: u8 = 0x8a;
const MARK: u8 = b'(';
const TUPLE: u8 = b't';
/// The opcodes that make a tuple of 0, 1, 2 and 3 items. A longer one takes [`MARK`] and [`TUPLE`].
const SHORT_TUPLES: [u8; 4] = [b')', 0x85, 0x86, 0x87];
const ENDING: [u8; 3] = [SHORT_TUPLES[2], MEMOIZE, b'.'];

/// The bytes that Python writes with protocol 5.
pub(super) fn encode(dtype: &str, shape: &[usize], out: &mut Vec<u8>) {
    out.extend([PROTO, 5, FRAME, 0, 0, 0, 0, 0, 0, 0, 0]);
    let frame = out.len();
    out.extend([SHORT_BINUNICODE, dtype.len() as u8]);
    out.extend_from_slice(dtype.as_bytes());
    out.push(MEMOIZE);

    let short_tuple = SHORT_TUPLES.get(shape.len()).copied();
    out.extend(short_tuple.is_none().then_some(MARK));
    for &dimension in shape {
        let bits = (usize::BITS - dimension.leading_zeros()) as usize;
        let (opcode, width): (&[u8], _) = match bits {
            0..=8 => (&[BININT1], 1),
            9..=16 => (&[BININT2], 2),
            17..=31 => (&[BININT], 4),
            _ => (&[LONG1, (bits / 8 + 1) as u8], bits / 8 + 1),
        };
        out.extend_from_slice(opcode);
        out.extend_from_slice(&(dimension as u128).to_le_bytes()[..width]);
    }
    out.push(short_tuple.unwrap_or(TUPLE));
    out.extend((!shape.is_empty()).then_some(MEMOIZE));
    out.extend(ENDING);

    let length = (out.len() - frame) as u64;
    out[frame - 8..frame].copy_from_slice(&length.to_le_bytes());
}

/// Gives the dtype's name, and replaces the contents of `shape`.
pub(super) fn decode<'a>(pickle: &'a [u8], shape: &mut Vec<usize>) -> Result<&'a str> {
    let foreign = || malformed("its pickle is not that of a dtype and a shape");
    let mut cursor = Cursor(pickle);
    if !matches!(cursor.array()?, [PROTO, 4 | 5, FRAME]) || cursor.u64()? != cursor.0.len() {
        return Err(foreign());
    }
    let [SHORT_BINUNICODE, length] = cursor.array()? else { return Err(foreign()) };
    let dtype = str::from_utf8(cursor.bytes(length.into())?).map_err(malformed)?;
    let rest = cursor.0.strip_prefix(&[MEMOIZE]).ok_or_else(foreign)?;
    let is_marked = rest.first() == Some(&MARK);
    cursor.0 = &rest[is_marked.into()..];

    shape.clear();
    let closing = loop {
        let (width, is_signed) = match cursor.u8()? {
            BININT1 => (1, false),
            BININT2 => (2, false),
            BININT => (4, true),
            LONG1 => (cursor.u8()?.into(), true),
            other => break other,
        };
        let bytes = cursor.bytes(width)?;
        if width > size_of::<usize>() || is_signed && bytes.last() >= Some(&0x80) {
            return Err(malformed("a dimension is negative or too large"));
        }
        shape.push(bytes.iter().rfold(0, |number, &byte| number << 8 | usize::from(byte)));
    };

    let expected = if is_marked { Some(&TUPLE) } else { SHORT_TUPLES.get(shape.len()) };
    let ending = cursor.0.strip_prefix(&[MEMOIZE]).unwrap_or(cursor.0);
    if expected != Some(&closing) || ending != ENDING {
        return Err(foreign());
    }
    Ok(dtype)
}
