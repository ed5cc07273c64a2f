//! Threads for calls that may never return.

use std::thread::{self, JoinHandle};

use coc_core::{Error, Result};

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let spawned = thread::Builder::new().name(name.to_owned()).spawn(work);
    spawned.map_err(|error| Error::setup(format!("a thread could not be started: {error}")))
}
