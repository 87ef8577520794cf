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

/// An error from what Ray says: plain text, or a nine-byte header and a protobuf inside msgpack.
pub(crate) fn read(kind: ErrorKind, bytes: &[u8]) -> Error {
    if let Some(ours) = read_ours(bytes) {
        return ours;
    }
    let record =
        bytes.get(9..).and_then(|rest| rmp_serde::from_slice::<&serde_bytes::Bytes>(rest).ok());
    let text = record.and_then(|record| match kind {
        ErrorKind::Failed => Some(ExceptionRecord::decode(&**record).ok()?.traceback),
        _ => Some(ErrorRecord::decode(&**record).ok()?.message),
    });
    let printable = |c: char| c != char::REPLACEMENT_CHARACTER && (c == '\n' || !c.is_control());
    let text = text.filter(|text| !text.is_empty());
    let text =
        text.unwrap_or_else(|| String::from_utf8_lossy(bytes).replace(|c| !printable(c), ""));
    kind.because(text.trim())
}

/// The error that a Python caller passed on as if it were a value, which Ray sends as bytes.
pub(crate) fn among_values(bytes: &[u8]) -> Option<Error> {
    const PICKLE: u8 = 0x80;
    let record = &**rmp_serde::from_slice::<&serde_bytes::Bytes>(bytes).ok()?;
    let exception = ExceptionRecord::decode(record).unwrap_or_default();
    let death = ErrorRecord::decode(record).unwrap_or_default().message;
    if let Some((_, from_rust)) = exception.traceback.split_once("RayException: ") {
        Some(ErrorKind::Failed.because(from_rust))
    } else if exception.pickle.starts_with(&[PICKLE]) && !exception.traceback.is_empty() {
        Some(ErrorKind::Failed.because(exception.traceback.trim()))
    } else {
        death.starts_with("The actor ").then(|| ErrorKind::ActorDied.because(death))
    }
}
