//! Runs the library without the GIL, lets Ctrl-C end its waits, and turns its errors into exceptions.

use std::cell::{Cell, RefCell};

use coc_ops::__private::interrupt;
use coc_ops::{Error, Result};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::logs::flush_logs;

thread_local! {
    /// What a signal handler raised during this thread's wait.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    static IN_HANDLER: Cell<bool> = const { Cell::new(false) };
}

/// Runs the signal handlers that are due, and delivers log records. The library asks only after it has
/// slept for a while.
fn is_interrupted() -> bool {
    IN_HANDLER.set(true);
    let raised = Python::try_attach(|py| py.check_signals().and_then(|()| flush_logs(py)).err()).flatten();
    IN_HANDLER.set(false);
    raised.map(|raised| RAISED.set(Some(raised))).is_some()
}

/// Runs `body` without the GIL. The outer error is a signal handler's, such as `KeyboardInterrupt`.
pub fn try_wait<T: Send>(py: Python<'_>, body: impl FnOnce() -> T + Send) -> PyResult<T> {
    if IN_HANDLER.get() {
        // The interrupted call holds its context, so this one could wait for ever.
        return Err(PyRuntimeError::new_err("a signal handler cannot make a call while another is waiting"));
    }
    let result = py.detach(|| interrupt::watch(is_interrupted, body));
    let raised = RAISED.take();
    flush_logs(py)?;
    raised.map_or(Ok(result), Err)
}

/// Runs `body` without the GIL, and raises its error.
pub fn wait<T: Send>(py: Python<'_>, body: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    try_wait(py, body)?.map_err(exception)
}

/// The exception that stands for `error`.
pub fn exception(error: Error) -> PyErr {
    Python::attach(|py| {
        let details = (error.to_string(), error.kind().name(), error.rank_at_fault());
        let made = py.import("coc_ops._errors").and_then(|errors| errors.call_method1("exception", details));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}
