//! Runs the library without the GIL, and lets Ctrl-C end its waits.

use std::cell::{Cell, RefCell};

use coc_core::interrupt;
use coc_ops::Result;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::errors::exception;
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

/// Runs `body` without the GIL. A signal handler's exception, as on Ctrl-C, replaces its result.
pub fn wait<T: Send>(py: Python<'_>, body: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    if IN_HANDLER.get() {
        // The interrupted call holds its context, so this one could wait for ever.
        return Err(PyRuntimeError::new_err("a signal handler cannot make a call while another is waiting"));
    }
    let result = py.detach(|| interrupt::watch(is_interrupted, body));
    let raised = RAISED.take();
    flush_logs(py)?;
    raised.map_or_else(|| result.map_err(exception), Err)
}
