//! Turns the error that remote code returned into ours, keeping as much as its type allows.
//!
//! Generated code calls `(&&&&Returned(&error)).report()`. Rust tries the impls with the most
//! references first, and takes the first whose bounds hold.

use std::error::Error as StdError;
use std::fmt::Display;

use crate::carrier;
use crate::error::{Error, ErrorKind};

#[derive(Debug)]
pub struct Returned<'a, E>(pub &'a E);

pub trait Report {
    fn report(&self) -> Error;
}

/// For `Box<dyn Error>`.
impl Report for &&&Returned<'_, Box<dyn StdError>> {
    fn report(&self) -> Error {
        carrier::report(ErrorKind::Failed, &**self.0)
    }
}

/// For `anyhow::Error` and boxed errors.
impl<E: AsRef<dyn StdError + Send + Sync>> Report for &&Returned<'_, E> {
    fn report(&self) -> Error {
        carrier::report(ErrorKind::Failed, self.0.as_ref())
    }
}

impl<E: StdError + 'static> Report for &Returned<'_, E> {
    fn report(&self) -> Error {
        carrier::report(ErrorKind::Failed, self.0)
    }
}

impl<E: Display> Report for Returned<'_, E> {
    fn report(&self) -> Error {
        ErrorKind::Failed.because(format!("{:#}", self.0))
    }
}
