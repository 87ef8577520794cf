//! How values travel between Rust processes, and to and from Python.
//!
//! Ray hands over its own error texts as if they were values, and an empty value kills the
//! receiver. So every value and failure of ours starts with a mark.

use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::error::{Cause, Error, ErrorKind, Result};
use crate::failure;

/// 0xc1 occurs in neither msgpack nor UTF-8, which is what Ray's texts start with.
const VALUE: &[u8] = b"\xc1rs1+";
const FAILURE: &[u8] = b"\xc1rs1-";
/// A cross-language value starts with its length, as msgpack padded to this many bytes.
const PYTHON_HEADER: usize = 9;

/// A value as msgpack, with field names so that Python sees a dict.
pub fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>, Cause> {
    Ok(rmp_serde::to_vec_named(value)?)
}

/// The reverse of [`encode`].
pub fn decode<T: DeserializeOwned>(payload: &[u8]) -> Result<T, Cause> {
    Ok(rmp_serde::from_slice(payload)?)
}

pub(crate) fn seal(outcome: Result<&[u8], &Error>) -> Vec<u8> {
    match outcome {
        Ok(payload) => [VALUE, payload].concat(),
        Err(error) => [FAILURE, &encode(error).unwrap_or_default()].concat(),
    }
}

pub(crate) fn seal_value<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>> {
    Ok(seal(Ok(&encode(value).map_err(unserializable)?)))
}

/// An argument for Python code.
pub(crate) fn for_python(value: &impl Serialize) -> Result<Vec<u8>> {
    let payload = encode(value).map_err(unserializable)?;
    let mut bytes = encode(&payload.len()).map_err(unserializable)?;
    bytes.resize(PYTHON_HEADER, 0);
    bytes.extend(payload);
    Ok(bytes)
}

/// The result of Python code.
pub(crate) fn from_python<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Cause> {
    // Only `bytes`, which msgpack marks with 0xc4 to 0xc6, comes without the header.
    let is_bytes = matches!(bytes.first(), Some(0xc4..=0xc6));
    decode(if is_bytes { bytes } else { bytes.get(PYTHON_HEADER..).unwrap_or_default() })
}

fn unserializable(cause: Cause) -> Error {
    ErrorKind::InvalidInput.because(format!("cannot serialize a value: {cause}"))
}

pub(crate) fn open(bytes: &[u8]) -> Result<&[u8]> {
    if let Some(payload) = bytes.strip_prefix(VALUE) {
        return Ok(payload);
    }
    let failure = bytes.strip_prefix(FAILURE).and_then(|failure| decode(failure).ok());
    Err(failure.unwrap_or_else(|| failure::read(ErrorKind::ActorDied, bytes)))
}

/// Python's values have no mark, so Ray's errors can be told from them only by their content.
pub(crate) fn open_bare(bytes: &[u8]) -> Result<&[u8]> {
    let mut rest = bytes;
    match rmp_serde::from_read(&mut rest) {
        Ok(IgnoredAny) if rest.is_empty() => failure::among_values(bytes).map_or(Ok(bytes), Err),
        _ => Err(failure::read(ErrorKind::Failed, bytes)),
    }
}
