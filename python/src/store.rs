//! The all-gather of a rank that joins through a process group's store. `coc_ops._store` has the protocol.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::Duration;

use coc_core::wait::poll_for;
use coc_ops::{Error, Result};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

/// How long a rank that leaves waits for a store to answer.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

pub struct StoreRendezvous {
    /// It is locked while the library's thread may enter the interpreter, so that `close` can wait.
    protocol: Mutex<Py<PyAny>>,
    is_closed: AtomicBool,
    timeout: Duration,
}

impl StoreRendezvous {
    pub fn new(protocol: Py<PyAny>, timeout: Duration) -> Self {
        Self { protocol: Mutex::new(protocol), is_closed: AtomicBool::new(false), timeout }
    }

    /// Posts `own` and waits for the other ranks' posts. It runs on a thread of the library's.
    pub fn all_gather(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let protocol = self.protocol.lock();
        self.check_open()?;
        attached(&protocol, |it| it.call_method1("post", (PyBytes::new(it.py(), own),)).map(drop))?;
        let posts = self.collect(&protocol);
        if posts.is_err() {
            let _ = attached(&protocol, |it| it.call_method0("withdraw").map(drop));
        }
        posts
    }

    fn collect(&self, protocol: &Py<PyAny>) -> Result<Vec<Vec<u8>>> {
        let mut posts = None;
        // It gives up just before the link would, since only the store can name the missing ranks.
        poll_for(self.timeout.mul_f64(0.95), |waited| {
            // Looks must be rare, since each takes the GIL and loads a store that the whole job shares.
            sleep((waited / 8).min(Duration::from_millis(20)));
            self.check_open()?;
            posts = attached(protocol, |it| it.call_method0("collect")?.extract())?;
            Ok(posts.is_some())
        })?;
        let Some(posts) = posts else {
            let missing: String = attached(protocol, |it| it.call_method0("missing")?.extract())?;
            return Err(Error::setup(format!(
                "timed out: {missing} did not answer within {:?}",
                self.timeout
            )));
        };
        Ok(posts)
    }

    fn check_open(&self) -> Result<()> {
        if self.is_closed.load(Ordering::Relaxed) {
            Err(Error::setup("the context has been closed"))
        } else {
            Ok(())
        }
    }

    /// Ends a round that is still going. A thread that a frozen store holds is left behind.
    pub fn close(&self) {
        if !self.is_closed.swap(true, Ordering::Relaxed) {
            drop(self.protocol.try_lock_for(SHUTDOWN_TIMEOUT));
        }
    }
}

fn attached<T>(object: &Py<PyAny>, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
    Python::try_attach(|py| call(object.bind(py)).map_err(|error| Error::setup(error.to_string())))
        .unwrap_or_else(|| Err(Error::setup("the interpreter is ending")))
}
