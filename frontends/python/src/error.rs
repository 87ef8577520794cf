//! Turns the library's errors into the classes of `ray_ascend.errors`.

use pyo3::prelude::*;
use ray_ascend::{Error, ErrorKind};

/// The exception whose class is named after `kind`.
pub(crate) fn exception(kind: ErrorKind, message: impl ToString) -> PyErr {
    Python::attach(|py| {
        let errors = py.import("ray_ascend.errors")?;
        let class =
            errors.getattr(format!("{kind:?}Error")).or_else(|_| errors.getattr("Error"))?;
        Ok(PyErr::from_value(class.call1((message.to_string(),))?))
    })
    .unwrap_or_else(|unimportable| unimportable)
}

pub(crate) fn invalid(message: impl ToString) -> PyErr {
    exception(ErrorKind::InvalidInput, message)
}

pub(crate) trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: Into<Error>> OrRaise<T> for Result<T, E> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(Into::into).map_err(|error: Error| exception(error.kind(), error))
    }
}
