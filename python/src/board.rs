//! The all-gather of a rank that meets its peers through a `coc_ops._board.Board`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, TryLockError};
use std::thread::sleep;
use std::time::Duration;

use coc_ops::__private::Stopwatch;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::rank::lock;

/// How long a rank that leaves waits for a store to answer.
const PARTING: Duration = Duration::from_secs(1);

pub struct Board {
    /// Its lock is held while the library's thread may enter the interpreter, which must not end under it.
    object: Mutex<Py<PyAny>>,
    is_closed: AtomicBool,
    timeout: Duration,
}

impl Board {
    pub fn new(object: Py<PyAny>, timeout: Duration) -> Self {
        Self { object: Mutex::new(object), is_closed: AtomicBool::new(false), timeout }
    }

    /// Posts `own` and waits for the other ranks' posts. It runs on a thread of the library's.
    pub fn all_gather(&self, own: &[u8]) -> Result<Vec<Vec<u8>>, String> {
        let object = lock(&self.object);
        let mut stopwatch = Stopwatch::start();
        self.check_open()?;
        visit(&object, |board| board.call_method1("post", (PyBytes::new(board.py(), own),)).map(drop))?;
        let mut wait = || {
            // Just ahead of the link's own deadline, since only the board can name the missing ranks.
            while stopwatch.elapsed() < self.timeout.mul_f64(0.95) {
                self.check_open()?;
                if let Some(posts) = visit(&object, |board| board.call_method0("collect")?.extract())? {
                    return Ok(posts);
                }
                sleep((stopwatch.elapsed() / 8).min(Duration::from_millis(20)));
            }
            let missing: String = visit(&object, |board| board.call_method0("missing")?.extract())?;
            Err(format!("timed out: {missing} did not answer within {:?}", self.timeout))
        };
        wait().inspect_err(|_| drop(visit(&object, |board| board.call_method0("withdraw").map(drop))))
    }

    fn check_open(&self) -> Result<(), String> {
        if self.is_closed.load(Ordering::Relaxed) {
            Err("the context has been closed".into())
        } else {
            Ok(())
        }
    }

    /// Ends a round that is still going. A thread that a frozen store holds is left behind.
    pub fn close(&self) {
        if self.is_closed.swap(true, Ordering::Relaxed) {
            return;
        }
        let mut stopwatch = Stopwatch::start();
        while matches!(self.object.try_lock(), Err(TryLockError::WouldBlock)) && stopwatch.elapsed() < PARTING
        {
            sleep(Duration::from_millis(1));
        }
    }
}

fn visit<T>(object: &Py<PyAny>, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T, String> {
    Python::try_attach(|py| call(object.bind(py)).map_err(|error| error.to_string()))
        .ok_or("the interpreter is ending")?
}
