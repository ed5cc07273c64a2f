//! Ends the process when device work was lost and the program has not been told.
//!
//! An engine that only waits on its own stream, or only replays graphs, makes no call that could return the
//! error. Aborted work looks finished to it, so it would go on with outputs that were never written.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Once, OnceLock, Weak};
use std::time::Duration;
use std::{mem, process, thread};

use parking_lot::Mutex;

use crate::Error;
use crate::wait::poll_for;

/// How long the program has to make a call that returns the error.
const GRACE: Duration = Duration::from_secs(10);

static GUARDS: Mutex<Vec<Weak<ExitGuard>>> = Mutex::new(Vec::new());
/// The last process to add a guard. A forked child that adds none leaves the list and its lock alone.
static GUARDED_PROCESS: AtomicU32 = AtomicU32::new(0);

/// Says why a backend's work was lost, if some was. It calls no vendor library, since those may have shut down.
type LostWork = Box<dyn Fn() -> Option<Error> + Send + Sync>;

/// Whether a call has told the program that a domain is closed.
#[derive(Default)]
pub struct Reported {
    flag: AtomicBool,
    /// The flag of the domain that a layer split this one from. The program may know only that one.
    parent: Option<Arc<Self>>,
}

impl Reported {
    /// A flag that also counts as set when `parent` is.
    pub fn with_parent(parent: &Arc<Self>) -> Self {
        Self { flag: false.into(), parent: Some(parent.clone()) }
    }

    /// Notes that the program has been told.
    pub fn set(&self) {
        self.flag.store(true, Ordering::Relaxed);
    }

    /// Whether the program has been told.
    pub fn get(&self) -> bool {
        self.flag.load(Ordering::Relaxed) || self.parent.as_ref().is_some_and(|parent| parent.get())
    }
}

pub(super) struct ExitGuard {
    lost_work: LostWork,
    reported: Arc<Reported>,
    cause: OnceLock<Error>,
    process: u32,
}

impl ExitGuard {
    pub fn new(lost_work: LostWork, reported: Arc<Reported>) -> Arc<Self> {
        static HOOK: Once = Once::new();
        // SAFETY: the function takes nothing, does not unwind, and uses only statics.
        HOOK.call_once(|| _ = unsafe { libc::atexit(check_at_exit) });
        let guard = Arc::new(Self { lost_work, reported, cause: OnceLock::new(), process: process::id() });
        let mut guards = GUARDS.lock();
        guards.retain(|guard| guard.strong_count() > 0);
        guards.push(Arc::downgrade(&guard));
        GUARDED_PROCESS.store(guard.process, Ordering::Relaxed);
        guard
    }

    /// Starts the countdown, unless it runs already. It goes on after the backend is dropped.
    pub fn arm(self: &Arc<Self>, cause: Error) {
        if self.reported.get() || self.cause.set(cause.clone()).is_err() {
            return;
        }
        let guard = self.clone();
        let count_down = move || {
            if !poll_for(GRACE, |_| Ok(guard.reported.get())).unwrap_or(false) {
                end_process(&cause, format_args!("within {GRACE:?}"));
            }
        };
        if thread::Builder::new().name("coc-lost-work".into()).spawn(count_down).is_err() {
            // With no thread to hold the guard, a leaked share keeps it for the check at exit.
            mem::forget(self.clone());
        }
    }
}

extern "C" fn check_at_exit() {
    if GUARDED_PROCESS.load(Ordering::Relaxed) != process::id() {
        return;
    }
    for guard in GUARDS.lock().iter().filter_map(Weak::upgrade) {
        if guard.process != process::id() || guard.reported.get() {
            continue;
        }
        if let Some(cause) = guard.cause.get().cloned().or_else(&guard.lost_work) {
            // SAFETY: a null stream means all of C's streams, which this exit was about to flush.
            unsafe { libc::fflush(std::ptr::null_mut()) };
            end_process(&cause, format_args!("before the exit"));
        }
    }
}

fn end_process(cause: &Error, when: std::fmt::Arguments) -> ! {
    // This does not go through the log, which may have no subscriber.
    let message = format!(
        "coc-ops: {cause}\ncoc-ops: ending the process, since no call returned this error {when}. \
         Call `status` or `synchronize` before you use outputs.\n"
    );
    let _ = io::stderr().write_all(message.as_bytes());
    // SAFETY: it has no precondition. Exit handlers are skipped, since they may wait for the device.
    unsafe { libc::_exit(1) }
}
