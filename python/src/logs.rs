//! Hands the library's log records to Python's `logging`.
//!
//! A thread that logs may hold a lock that a thread with the GIL is waiting for, and the interpreter may be
//! ending. So a record is only queued, and delivered when a call waits or returns, or the program exits.

use std::fmt::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};

use parking_lot::Mutex;
use pyo3::prelude::*;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};

/// Records beyond this many between two calls are dropped.
const MAX_QUEUED: usize = 1024;
const WARNING: u8 = 30;

/// The least of Python's levels that is queued. A debug record prints a whole plan, which takes long.
static THRESHOLD: AtomicU8 = AtomicU8::new(WARNING);
static QUEUED: OnceLock<Mutex<Receiver<(u8, String)>>> = OnceLock::new();

struct LogSender(SyncSender<(u8, String)>);

fn python_level(metadata: &Metadata) -> u8 {
    match *metadata.level() {
        Level::ERROR => 40,
        Level::WARN => WARNING,
        Level::INFO => 20,
        _ => 10,
    }
}

impl Subscriber for LogSender {
    fn register_callsite(&self, _: &Metadata) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && python_level(metadata) >= THRESHOLD.load(Ordering::Relaxed)
    }

    fn event(&self, event: &Event) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        let _ = self.0.try_send((python_level(event.metadata()), text));
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn logger(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    py.import("logging")?.call_method1("getLogger", ("coc_ops",))
}

/// Starts to queue the records that the logger's present level lets through, and warnings in any case.
pub fn listen(py: Python<'_>) -> PyResult<()> {
    let level: i64 = logger(py)?.call_method0("getEffectiveLevel")?.extract()?;
    THRESHOLD.store(level.clamp(0, WARNING.into()) as u8, Ordering::Relaxed);
    QUEUED.get_or_init(|| {
        let (sender, receiver) = mpsc::sync_channel(MAX_QUEUED);
        // This module has its own copy of `tracing`, so there is no other subscriber.
        let _ = tracing::subscriber::set_global_default(LogSender(sender));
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
