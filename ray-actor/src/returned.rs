//! Turns the error that remote code returned into ours, keeping as much as its type allows.
//!
//! Generated code calls `(&&&Returned(&error)).report()`. Rust tries the traits with the most
//! references first, and takes the first whose bounds hold.

use std::error::Error as StdError;
use std::fmt::Display;

use crate::carrier;
use crate::error::{Error, ErrorKind};

#[derive(Debug)]
pub struct Returned<'a, E>(pub &'a E);

/// For `anyhow::Error` and boxed errors.
pub trait Wrapped {
    fn report(&self) -> Error;
}

impl<E: AsRef<dyn StdError + Send + Sync>> Wrapped for &&Returned<'_, E> {
    fn report(&self) -> Error {
        carrier::report(ErrorKind::Failed, self.0.as_ref())
    }
}

/// For `Box<dyn Error>`.
pub trait Boxed {
    fn report(&self) -> Error;
}

impl Boxed for &&Returned<'_, Box<dyn StdError>> {
    fn report(&self) -> Error {
        carrier::report(ErrorKind::Failed, &**self.0)
    }
}

pub trait Typed {
    fn report(&self) -> Error;
}

impl<E: StdError + 'static> Typed for &Returned<'_, E> {
    fn report(&self) -> Error {
        carrier::report(ErrorKind::Failed, self.0)
    }
}

pub trait Text {
    fn report(&self) -> Error;
}

impl<E: Display> Text for Returned<'_, E> {
    fn report(&self) -> Error {
        ErrorKind::Failed.because(format!("{:#}", self.0))
    }
}
