//! Lets the thread that waits end its own wait, as an interpreter must on Ctrl-C.
//!
//! A wait calls [`check`] each time it wakes from a sleep, so calls that never sleep pay nothing.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::{Error, ErrorKind, Result};

/// How often the hook is asked, and so the longest that a wait should sleep at a time.
pub const INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
enum Watch {
    Off,
    On { is_interrupted: fn() -> bool, due: Option<Instant> },
    Interrupted,
}

thread_local!(static WATCH: Cell<Watch> = const { Cell::new(Watch::Off) });

/// Runs `body`. Its waits on this thread fail, and close their domain, once `is_interrupted` says so.
pub fn watch<T>(is_interrupted: fn() -> bool, body: impl FnOnce() -> T) -> T {
    let _restore =
        scopeguard::guard(WATCH.replace(Watch::On { is_interrupted, due: None }), |was| WATCH.set(was));
    body()
}

/// Fails if this thread's wait should end.
pub fn check() -> Result<()> {
    if let Watch::On { is_interrupted, due } = WATCH.get() {
        let now = Instant::now();
        WATCH.set(match due {
            Some(due) if now < due => return Ok(()),
            Some(_) if is_interrupted() => Watch::Interrupted,
            _ => Watch::On { is_interrupted, due: Some(now + INTERVAL) },
        });
    }
    match WATCH.get() {
        Watch::Interrupted => Err(Error::new(ErrorKind::Aborted, "it was interrupted")),
        Watch::Off | Watch::On { .. } => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_wait_asks_and_the_answer_lasts_as_long_as_the_watch() {
        watch(
            || true,
            || {
                assert!(check().is_ok());
                std::thread::sleep(INTERVAL);
                assert_eq!(check().unwrap_err().kind(), ErrorKind::Aborted);
                assert!(check().is_err());
            },
        );
        assert!(check().is_ok());
    }
}
