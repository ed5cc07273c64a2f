//! Hands the library's log records to Python's `logging`. With no subscriber, `tracing` passes them to `log`.
//!
//! A thread that logs may hold a lock that a thread with the GIL is waiting for, and the interpreter may be
//! ending. So a record is only queued, and delivered when a call waits or returns, or the program exits.

use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver, SyncSender};

use log::{Level, Log, Metadata, Record};
use parking_lot::Mutex;
use pyo3::prelude::*;

/// Records beyond this many between two calls are dropped.
const MAX_QUEUED: usize = 1024;

static QUEUED: OnceLock<Mutex<Receiver<(u8, String)>>> = OnceLock::new();

struct LogSender(SyncSender<(u8, String)>);

fn python_level(level: Level) -> u8 {
    match level {
        Level::Error => 40,
        Level::Warn => 30,
        Level::Info => 20,
        Level::Debug | Level::Trace => 10,
    }
}

impl Log for LogSender {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        let _ = self.0.try_send((python_level(record.level()), record.args().to_string()));
    }

    fn flush(&self) {}
}

fn logger(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    py.import("logging")?.call_method1("getLogger", ("coc_ops",))
}

/// Starts to queue the records that the logger's present level lets through, and warnings in any case. The
/// others are never formatted: a debug record prints a whole plan, which takes long.
pub fn listen(py: Python<'_>) -> PyResult<()> {
    let least: i64 = logger(py)?.call_method0("getEffectiveLevel")?.extract()?;
    let wanted = Level::iter().filter(|&level| i64::from(python_level(level)) >= least);
    log::set_max_level(wanted.fold(Level::Warn, Ord::max).to_level_filter());
    QUEUED.get_or_init(|| {
        let (sender, receiver) = mpsc::sync_channel(MAX_QUEUED);
        // This module has its own copy of `log`, so there is no other logger.
        let _ = log::set_boxed_logger(Box::new(LogSender(sender)));
        Mutex::new(receiver)
    });
    Ok(())
}

/// Delivers the queued records.
#[pyfunction]
pub fn flush_logs(py: Python<'_>) -> PyResult<()> {
    // The lock is released before a handler runs, since that may release the GIL or make a call.
    let next = || QUEUED.get()?.try_lock()?.try_recv().ok();
    while let Some(record) = next() {
        logger(py)?.call_method1("log", record)?;
    }
    Ok(())
}
