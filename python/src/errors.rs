//! The library's errors as exceptions, and exceptions that name the argument at fault.

use coc_ops::Error;
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;

/// The attribute that marks the exception of a call which the library has counted.
pub const COUNTED: &str = "_coc_counted";

/// The exception that stands for `error`.
pub fn exception(error: Error) -> PyErr {
    Python::attach(|py| {
        let details = (error.to_string(), error.kind().name(), error.rank_at_fault());
        let made = py.import("coc_ops._errors").and_then(|errors| errors.call_method1("exception", details));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

/// Marks `error`, so that the package's wrappers do not refuse its call a second time.
pub fn mark_counted(py: Python<'_>, error: PyErr) -> PyErr {
    // Every exception has a `__dict__`, whereas its class may forbid `setattr`.
    let _ = error.value(py).getattr("__dict__").and_then(|names| names.set_item(COUNTED, true));
    error
}

/// Puts the name of the argument at fault in front of the message.
pub fn about(py: Python<'_>, name: &str, error: PyErr) -> PyErr {
    let message = format!("{name}: {}", error.value(py));
    reworded(py, error, message)
}

/// Gives an error about an argument a fuller `message`. Any other error stays as it is.
pub fn reworded(py: Python<'_>, error: PyErr, message: String) -> PyErr {
    if error.is_instance_of::<PyTypeError>(py) {
        PyTypeError::new_err(message)
    } else if error.is_instance_of::<PyValueError>(py) || error.is_instance_of::<PyOverflowError>(py) {
        PyValueError::new_err(message)
    } else {
        error
    }
}

/// Reads an argument that cannot be negative.
pub fn count(name: &str, value: &Bound<'_, PyAny>) -> PyResult<usize> {
    value.extract().map_err(|error| about(value.py(), &format!("{name} = {value:?}"), error))
}

/// Reads an argument that is a string.
pub fn text(name: &str, value: &Bound<'_, PyAny>) -> PyResult<String> {
    value.extract().map_err(|error| about(value.py(), name, error))
}
