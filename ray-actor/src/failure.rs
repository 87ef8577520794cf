//! Reads the errors that Ray reports: its own, and ours that it carries as exceptions.

use prost::Message;

use crate::error::{Error, ErrorKind};

/// The field that we read of Ray's `RayErrorInfo`.
#[derive(Message)]
struct ErrorRecord {
    #[prost(string, tag = "5")]
    message: String,
}

/// The fields that we read of Ray's `RayException`.
#[derive(Message)]
struct ExceptionRecord {
    #[prost(bytes, tag = "2")]
    pickle: Vec<u8>,
    #[prost(string, tag = "3")]
    traceback: String,
}

/// Starts the bridge's record of a failed object. No value does, since it is not msgpack.
const FAILED_OBJECT: &[u8] = b"\xc1rs1!";
/// The number of `TASK_EXECUTION_EXCEPTION` in Ray's `ErrorType`.
const EXCEPTION: u8 = 3;

/// Stands between an exception's readable text and the whole error as JSON, which has no tab.
pub(crate) const DETAILS: &str = "\tFor the caller: ";

/// The text of an exception, so that Ray records the call as failed. It is one line in Ray's log,
/// and has no NUL, where Ray would cut it.
pub(crate) fn write(error: &Error) -> Vec<u8> {
    let details = serde_json::to_string(error).unwrap_or_default();
    format!("{}{DETAILS}{details}", error.to_string().replace(['\0', '\n'], " ")).into_bytes()
}

fn read_ours(bytes: &[u8]) -> Option<Error> {
    let text = String::from_utf8_lossy(bytes);
    serde_json::Deserializer::from_str(text.rsplit_once(DETAILS)?.1).into_iter().next()?.ok()
}

/// An error from what Ray says. It is of this `kind`, unless it is a failed object or one of ours.
pub(crate) fn read(kind: ErrorKind, bytes: &[u8]) -> Error {
    of_object(bytes).or_else(|| read_ours(bytes)).unwrap_or_else(|| kind.because(printable(bytes)))
}

/// The error in `bytes`, if they are the bridge's record of a failed object.
pub(crate) fn of_object(bytes: &[u8]) -> Option<Error> {
    let (&error_type, data) = bytes.strip_prefix(FAILED_OBJECT)?.split_first()?;
    if let Some(ours) = read_ours(data) {
        return Some(ours);
    }
    let (kind, summary) = describe(error_type);
    let details = details(error_type, data).unwrap_or_else(|| printable(data));
    Some(kind.because(match details.trim() {
        "" => format!("{summary} (Ray's error type {error_type})"),
        details => details.to_owned(),
    }))
}

/// The kind of a number of Ray's `ErrorType`, and a text for when Ray gives none.
fn describe(error_type: u8) -> (ErrorKind, &'static str) {
    match error_type {
        EXCEPTION => (ErrorKind::Failed, "the call raised an exception. Look in its worker's log"),
        5 => (ErrorKind::Cancelled, "the call was cancelled"),
        9 => (ErrorKind::Other, "the owner of the ref died. Keep it alive while the ref is in use"),
        2 | 8 | 10 | 12..=14 | 21 | 26..=32 => {
            (ErrorKind::Other, "the value was lost or freed. Make it again")
        }
        _ => (ErrorKind::ActorDied, "the call's process died or never started. Look in Ray's logs"),
    }
}

/// The text in `data`, if that is a nine-byte header and a protobuf inside msgpack.
fn details(error_type: u8, data: &[u8]) -> Option<String> {
    let record = &**rmp_serde::from_slice::<&serde_bytes::Bytes>(data.get(9..)?).ok()?;
    if error_type != EXCEPTION {
        return Some(ErrorRecord::decode(record).ok()?.message);
    }
    let ExceptionRecord { pickle, traceback } = ExceptionRecord::decode(record).ok()?;
    // Only Python pickles an exception. Ray puts words of its own ahead of one from Rust.
    let from_rust = traceback.split_once("RayException: ").filter(|_| pickle.is_empty());
    Some(from_rust.map_or(&*traceback, |(_, text)| text).to_owned())
}

fn printable(bytes: &[u8]) -> String {
    let is_noise = |c: char| c == char::REPLACEMENT_CHARACTER || c != '\n' && c.is_control();
    String::from_utf8_lossy(bytes).replace(is_noise, "").trim().to_owned()
}
