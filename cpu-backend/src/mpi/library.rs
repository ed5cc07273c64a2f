//! Starting and ending MPI. Its state is the process's, so this module's is too.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, Once, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{process, ptr, thread};

use coc_core::{Error, Result};
use mpi::environment::{self, Threading};
use mpi::ffi;

/// After a failure, the ranks get this long to end together and so to print their errors.
const LONGEST_END_AFTER_FAILURE: Duration = Duration::from_secs(2);

static WORLD: OnceLock<Result<World>> = OnceLock::new();
/// Its lock is held for each call into MPI.
static STAGE: Mutex<Stage> = Mutex::new(Stage::Running);
static STAGE_CHANGED: Condvar = Condvar::new();
static ANY_DOMAIN_FAILED: AtomicBool = AtomicBool::new(false);
/// The process that started MPI; a forked child must not wait for its end.
static STARTER: AtomicU32 = AtomicU32::new(0);

#[derive(PartialEq)]
enum Stage {
    Running,
    Ending,
    Ended,
}

/// A private copy of `MPI_COMM_WORLD`, whose errors are returned.
pub struct World {
    comm: ffi::MPI_Comm,
    pub rank: usize,
    pub size: usize,
}

// SAFETY: the handle is only a name, and MPI runs with `MPI_THREAD_MULTIPLE`.
unsafe impl Send for World {}
// SAFETY: as for `Send`.
unsafe impl Sync for World {}

unsafe extern "C" {
    /// glibc's `atexit`, with the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

fn stage() -> MutexGuard<'static, Stage> {
    STAGE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl World {
    /// Starts MPI, unless the program has. That waits for all ranks, so it has a thread of its own.
    pub fn get(timeout: Duration) -> Result<&'static Self> {
        static START: Once = Once::new();
        START.call_once(|| {
            if let Err(error) = crate::hosts::spawn("coc-mpi", run) {
                let _ = WORLD.set(Err(error));
            }
        });
        let deadline = Instant::now() + timeout;
        while Instant::now() < deadline {
            coc_core::interrupt::check()?;
            match WORLD.get() {
                Some(world) => return world.as_ref().map_err(Clone::clone),
                None => thread::sleep(Duration::from_millis(1)),
            }
        }
        Err(Error::setup(format!("timed out: MPI did not start within {timeout:?}; it waits for every rank")))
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
        let stage = stage();
        if *stage != Stage::Running || environment::is_finalized() {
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

/// Notes that peers may never reach the end of MPI.
pub fn note_failure() {
    ANY_DOMAIN_FAILED.store(true, Ordering::Relaxed);
}

/// The thread that starts MPI must be the one to end it, which a launcher expects before the exit.
fn run() {
    let universe = environment::initialize_with_threading(Threading::Multiple);
    if universe.is_some() {
        STARTER.store(process::id(), Ordering::Relaxed);
        // SAFETY: the handler ignores its argument and cannot unwind.
        unsafe { on_exit(end, ptr::null_mut()) };
    }
    let _ = WORLD.set(World::new());
    if universe.map(std::mem::forget).is_some() {
        drop(STAGE_CHANGED.wait_while(stage(), |stage| *stage == Stage::Running));
        if !environment::is_finalized() {
            // SAFETY: this thread started MPI, and `call` lets nobody in any more.
            unsafe { ffi::MPI_Finalize() };
        }
        *stage() = Stage::Ended;
        STAGE_CHANGED.notify_all();
    }
}

/// Ending MPI waits for all ranks, as the launcher does anyway. After a timeout or with a failing status that wait is cut
/// short, whereupon the launcher ends the job.
extern "C" fn end(status: c_int, _: *mut c_void) {
    if STARTER.load(Ordering::Relaxed) != process::id() {
        return;
    }
    super::channel::leave_all_domains();
    let mut stage = stage();
    *stage = Stage::Ending;
    STAGE_CHANGED.notify_all();
    let is_ending = |stage: &mut Stage| *stage == Stage::Ending;
    if status == 0 && !ANY_DOMAIN_FAILED.load(Ordering::Relaxed) {
        drop(STAGE_CHANGED.wait_while(stage, is_ending));
    } else if STAGE_CHANGED
        .wait_timeout_while(stage, LONGEST_END_AFTER_FAILURE, is_ending)
        .is_ok_and(|it| it.1.timed_out())
    {
        // SAFETY: the process is exiting anyway. MPI's own destructors must not run beside its thread.
        unsafe {
            libc::fflush(ptr::null_mut());
            libc::_exit(status);
        }
    }
}
