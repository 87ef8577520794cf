//! How values travel between Rust processes, and to and from Python.
//!
//! An empty value kills the receiver, and a failed argument arrives in a value's place. So every
//! value of ours starts with a mark.

use std::any::Any;
use std::sync::Arc;

use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::error::{Cause, Error, ErrorKind, Result};
use crate::failure;

/// 0xc1 occurs in neither msgpack nor UTF-8, which is what Ray's texts start with.
const VALUE: &[u8] = b"\xc1rs1+";
/// The cargo's location follows as msgpack, and then the payload.
const VALUE_WITH_CARGO: &[u8] = b"\xc1rs1@";
/// Between Rust and our Python package, a value with cargo is a msgpack list of three: this text,
/// the cargo's location and the payload. Any other value is only its payload.
const PYTHON_VALUE_WITH_CARGO: &[u8] = b"\x93\xacray-ascend/1";
/// The text that the package puts ahead of a call's arguments, to say that it knows that form.
pub(crate) const PYTHON_PACKAGES_CALL: &[u8] = b"\xb1ray-ascend/1 call";
pub(crate) const MSGPACK_NIL: u8 = 0xc0;
/// A cross-language value starts with its length, as msgpack padded to this many bytes.
const PYTHON_HEADER: usize = 9;

/// A value without its type.
#[derive(Clone, Debug, Default)]
pub struct Encoded {
    /// What Ray carries.
    pub payload: Vec<u8>,
    /// The parts that travel outside Ray, by the [`Carrier`](crate::extension::Carrier).
    pub cargo: Cargo,
}

/// The parts of a value that travel outside Ray.
#[derive(Clone, Debug, Default)]
pub enum Cargo {
    /// It has no such parts.
    #[default]
    None,
    /// They are in this process.
    Here(Load),
    /// They have been sent, and this tells the carrier where to fetch them.
    At(Vec<u8>),
}

/// Cargo in the carrier's own type.
pub type Load = Arc<dyn Any + Send + Sync>;

/// A value as msgpack, with field names so that Python sees a dict.
pub fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>, Cause> {
    Ok(rmp_serde::to_vec_named(value)?)
}

/// The reverse of [`encode`].
pub fn decode<T: DeserializeOwned>(payload: &[u8]) -> Result<T, Cause> {
    Ok(rmp_serde::from_slice(payload)?)
}

/// Any cargo must have been sent.
pub(crate) fn seal(encoded: &Encoded) -> Result<Vec<u8>> {
    let Cargo::At(location) = &encoded.cargo else { return Ok([VALUE, &encoded.payload].concat()) };
    let location = encode(serde_bytes::Bytes::new(location)).map_err(unserializable)?;
    Ok([VALUE_WITH_CARGO, &location, &encoded.payload].concat())
}

/// Any cargo must have been sent.
pub(crate) fn seal_for_python(encoded: Encoded) -> Vec<u8> {
    let Cargo::At(location) = &encoded.cargo else { return encoded.payload };
    let payload = if encoded.payload.is_empty() { &[MSGPACK_NIL] } else { &encoded.payload[..] };
    [PYTHON_VALUE_WITH_CARGO, location, payload].concat()
}

/// The reverse of [`seal_for_python`].
pub(crate) fn open_from_python(bytes: &[u8]) -> Encoded {
    let with_cargo = bytes.strip_prefix(PYTHON_VALUE_WITH_CARGO).and_then(|both| {
        let mut payload = both;
        let IgnoredAny = rmp_serde::from_read(&mut payload).ok()?;
        let location = both[..both.len() - payload.len()].to_vec();
        Some(Encoded { payload: payload.to_vec(), cargo: Cargo::At(location) })
    });
    with_cargo.unwrap_or_else(|| Encoded { payload: bytes.to_vec(), cargo: Cargo::None })
}

/// An argument for Python code.
pub(crate) fn python_argument(encoded: Encoded) -> Result<Vec<u8>> {
    let payload = seal_for_python(encoded);
    let mut bytes = encode(&payload.len()).map_err(unserializable)?;
    bytes.resize(PYTHON_HEADER, 0);
    bytes.extend(payload);
    Ok(bytes)
}

/// The result of Python code.
pub(crate) fn python_result(bytes: &[u8]) -> Encoded {
    // Only `bytes`, which msgpack marks with 0xc4 to 0xc6, comes without the header.
    let is_bytes = matches!(bytes.first(), Some(0xc4..=0xc6));
    open_from_python(if is_bytes { bytes } else { bytes.get(PYTHON_HEADER..).unwrap_or_default() })
}

pub(crate) fn unserializable(cause: Cause) -> Error {
    ErrorKind::InvalidInput.because(format!("cannot serialize a value: {cause}"))
}

pub(crate) fn open(bytes: &[u8]) -> Result<Encoded> {
    if let Some(payload) = bytes.strip_prefix(VALUE) {
        return Ok(Encoded { payload: payload.to_vec(), cargo: Cargo::None });
    }
    let with_cargo = bytes.strip_prefix(VALUE_WITH_CARGO).and_then(|mut rest| {
        let location: serde_bytes::ByteBuf = rmp_serde::from_read(&mut rest).ok()?;
        Some(Encoded { payload: rest.to_vec(), cargo: Cargo::At(location.into_vec()) })
    });
    with_cargo.ok_or_else(|| failure::read(ErrorKind::ActorDied, bytes))
}

/// Python's values have no mark, but are msgpack, which the record of a failed object is not.
pub(crate) fn open_bare(bytes: &[u8]) -> Result<&[u8]> {
    let mut rest = bytes;
    match rmp_serde::from_read(&mut rest) {
        Ok(IgnoredAny) if rest.is_empty() => Ok(bytes),
        _ => Err(failure::of_object(bytes).unwrap_or_else(|| {
            ErrorKind::InvalidInput.because(
                "Python pickled this value, which Rust cannot read. Pass only what msgpack holds: \
                 None, numbers, text, bytes, lists and dicts",
            )
        })),
    }
}
