//! The thread that looks after a backend while nobody is calling.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::{Error, Result};

const TICK: Duration = Duration::from_millis(25);

/// A thread that stops on drop.
pub(super) struct Watchdog(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Watchdog {
    /// Calls `look` on every tick.
    pub fn start(mut look: impl FnMut() + Send + 'static) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let watch = move || {
            while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                look();
            }
        };
        match thread::Builder::new().name("coc-watchdog".into()).spawn(watch) {
            Ok(thread) => Ok(Self(Some((stop, thread)))),
            Err(error) => Err(Error::setup(format!("cannot start the watchdog: {error}"))),
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
