//! Starting and ending MPI. MPI's state belongs to the process, so this module keeps its own in statics.

use std::ffi::{CStr, c_int, c_void};
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Once, OnceLock, Weak};
use std::time::Duration;
use std::{mem, process, ptr};

use coc_core::wait::Backoff;
use coc_core::{Error, Link, Result};
use mpi::environment::{self, Threading};
use mpi::ffi;
use parking_lot::Mutex;

use crate::spawn::spawn;

/// After a failure, the ranks get this long to end together and so to print their errors.
const FINALIZE_TIMEOUT_AFTER_FAILURE: Duration = Duration::from_secs(2);
const POLL: Backoff = Backoff::every(Duration::from_millis(1));

static WORLD: OnceLock<Result<World>> = OnceLock::new();
/// Its lock is held for each call into MPI.
static IS_RUNNING: Mutex<bool> = Mutex::new(true);
static LINKS: Mutex<Vec<Weak<dyn Link>>> = Mutex::new(Vec::new());
static EXIT_BEGUN: OnceLock<()> = OnceLock::new();
static HAS_ENDED: AtomicBool = AtomicBool::new(false);
/// The longest timeout of any domain, in milliseconds.
static TIMEOUT: AtomicU64 = AtomicU64::new(0);
/// The process that started MPI; a forked child must not wait for its end.
static STARTER: AtomicU32 = AtomicU32::new(0);

/// A private copy of `MPI_COMM_WORLD`, whose errors are returned.
pub struct World {
    comm: ffi::MPI_Comm,
    pub rank: usize,
    pub size: usize,
}

// SAFETY: the handle is only a name, and MPI runs with `MPI_THREAD_MULTIPLE`.
unsafe impl Send for World {}
// SAFETY: the fields never change, and `call` lets one thread at a time use the handle.
unsafe impl Sync for World {}

unsafe extern "C" {
    /// glibc's `atexit`, with the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Has `link` left before MPI ends. The launcher sees no exit while MPI's end waits for the peers, so nothing
/// else would tell them.
pub fn leave_at_exit(link: Weak<dyn Link>) {
    let mut links = LINKS.lock();
    links.retain(|link| link.strong_count() > 0);
    links.push(link);
}

impl World {
    /// Starts MPI, unless the program has. That waits for all ranks, so it has a thread of its own.
    pub fn get(timeout: Duration) -> Result<&'static Self> {
        static START: Once = Once::new();
        TIMEOUT.fetch_max(timeout.as_millis() as u64, Ordering::Relaxed);
        START.call_once(|| {
            if let Err(error) = spawn("coc-mpi", run) {
                let _ = WORLD.set(Err(error));
            }
        });
        POLL.until(|waited| {
            if waited >= timeout {
                return Err(Error::setup(format!(
                    "timed out: MPI did not start within {timeout:?}; it waits for every rank"
                )));
            }
            coc_core::interrupt::check()?;
            WORLD.get().map(|world| world.as_ref().map_err(Clone::clone)).transpose()
        })
    }

    fn new() -> Result<Self> {
        if environment::is_finalized() {
            return Err(Error::setup("the program has already ended MPI"));
        }
        if environment::threading_support() != Threading::Multiple {
            return Err(Error::setup("MPI must be started with MPI_THREAD_MULTIPLE"));
        }
        let (mut rank, mut size) = (0, 0);
        // SAFETY: MPI is running, and each call gets valid handles and places for its results.
        let comm = unsafe {
            let mut comm = ffi::RSMPI_COMM_NULL;
            check("MPI_Comm_dup", ffi::MPI_Comm_dup(ffi::RSMPI_COMM_WORLD, &raw mut comm))?;
            check("MPI_Comm_set_errhandler", ffi::MPI_Comm_set_errhandler(comm, ffi::RSMPI_ERRORS_RETURN))?;
            check("MPI_Comm_rank", ffi::MPI_Comm_rank(comm, &raw mut rank))?;
            check("MPI_Comm_size", ffi::MPI_Comm_size(comm, &raw mut size))?;
            comm
        };
        Ok(Self { comm, rank: rank as usize, size: size as usize })
    }

    /// Makes one call that does not wait, while MPI is sure to be running.
    pub fn call(&self, name: &str, call: impl FnOnce(ffi::MPI_Comm) -> c_int) -> Result<()> {
        let is_running = IS_RUNNING.lock();
        if !*is_running || environment::is_finalized() {
            return Err(Error::backend("MPI has been ended"));
        }
        check(name, call(self.comm))
    }
}

fn check(name: &str, status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    let (mut text, mut len) = ([0_u8; ffi::MPI_MAX_ERROR_STRING as usize + 1], 0);
    // SAFETY: the buffer has the room that MPI asks for.
    unsafe { ffi::MPI_Error_string(status, text.as_mut_ptr().cast(), &raw mut len) };
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
    Err(Error::backend(format!("{name} failed with status {status}: {text}")))
}

/// Starts MPI, and ends it at the exit, as launchers expect. MPI wants both done by the same thread.
fn run() {
    let universe = environment::initialize_with_threading(Threading::Multiple);
    if universe.is_some() {
        STARTER.store(process::id(), Ordering::Relaxed);
        // SAFETY: the handler ignores its argument and cannot unwind.
        unsafe { on_exit(end, ptr::null_mut()) };
    }
    let _ = WORLD.set(World::new());
    if universe.map(mem::forget).is_some() {
        EXIT_BEGUN.wait();
        let links = mem::take(&mut *LINKS.lock());
        links.iter().filter_map(Weak::upgrade).for_each(|link| link.leave());
        *IS_RUNNING.lock() = false;
        if !environment::is_finalized() {
            // SAFETY: this thread started MPI, and `call` lets nobody in any more.
            unsafe { ffi::MPI_Finalize() };
        }
        HAS_ENDED.store(true, Ordering::Release);
    }
}

/// Ending MPI waits for all ranks. If they do not come, the process exits without, and the launcher then
/// ends the job. This takes no lock, since the exit may come from within a call into MPI.
extern "C" fn end(status: c_int, _: *mut c_void) {
    if STARTER.load(Ordering::Relaxed) != process::id() {
        return;
    }
    let _ = EXIT_BEGUN.set(());
    let limit = if status == 0 {
        Duration::from_millis(TIMEOUT.load(Ordering::Relaxed))
    } else {
        FINALIZE_TIMEOUT_AFTER_FAILURE
    };
    if let Ok(true) = POLL.poll_for(limit, |_| Ok(HAS_ENDED.load(Ordering::Acquire))) {
        return;
    }
    if status == 0 {
        let message = format!(
            "coc-ops: timed out: the other ranks did not all reach MPI_Finalize within {limit:?} of this one's exit\n"
        );
        let _ = io::stderr().write_all(message.as_bytes());
    }
    // SAFETY: both calls are valid at any time. `_exit` skips MPI's destructors, which must not run beside its thread.
    unsafe {
        libc::fflush(ptr::null_mut());
        libc::_exit(if status == 0 { 1 } else { status });
    }
}
