//! The shared segment as an anonymous file, and the locks on it that show who is alive.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{fs, io};

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, SealFlags};

use crate::close_on_fork::CloseOnFork;

/// A rank's mapping of the segment. While it exists, the rank holds a lock on the byte with its
/// number. The kernel drops the lock however the process ends, and any peer can ask about it.
pub struct Mapping {
    pub memory: MmapRaw,
    pub file: OwnedFd,
    _own_description: Option<CloseOnFork<fs::File>>,
}

/// A file with no name, which goes with its last user and takes no room in /dev/shm.
pub fn create_file(bytes: usize) -> io::Result<OwnedFd> {
    // The limit on a file's size holds for this one too, and passing it raises a signal that ends the process.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    if let Some(limit) = limit.filter(|&limit| limit < bytes as u64) {
        let (needed, limit) = (bytes.div_ceil(1024), limit / 1024);
        return Err(io::Error::other(format!(
            "it takes {needed} KiB, but the limit on a file's size (ulimit -f) is {limit} KiB"
        )));
    }
    let file = rustix::fs::memfd_create("coc-ops", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::fchmod(&file, rustix::fs::Mode::RUSR | rustix::fs::Mode::WUSR)?;
    rustix::fs::ftruncate(&file, bytes as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

impl Mapping {
    /// Maps `file` and takes the lock of `rank`.
    ///
    /// A process's lock is not passed on by `fork`, so a surviving child cannot hide a death. But it
    /// is lost when the process closes any descriptor of the file. A rank that `shares_process`
    /// with another therefore locks a file description of its own instead.
    pub fn new(file: OwnedFd, bytes: usize, rank: usize, shares_process: bool) -> io::Result<Self> {
        let sealed = rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        if !sealed || rustix::fs::fstat(&file)?.st_size as u64 != bytes as u64 {
            return Err(io::Error::other("the shared memory has the wrong size"));
        }
        let reopen =
            || fs::File::options().read(true).write(true).open(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let own_description = shares_process.then(|| CloseOnFork::open(reopen)).transpose()?;
        match &own_description {
            Some(own) => lock_command(own.as_fd(), libc::F_OFD_SETLK, rank)?,
            None => lock_command(file.as_fd(), libc::F_SETLK, rank)?,
        };
        Ok(Self { memory: MmapRaw::map_raw(&file)?, file, _own_description: own_description })
    }

    /// Whether `rank` still holds its lock. If the kernel cannot tell, it counts as held, and a timeout
    /// ends the wait.
    pub fn is_held_by(&self, rank: usize) -> bool {
        lock_command(self.file.as_fd(), libc::F_GETLK, rank).map_or(true, |kind| kind != libc::F_UNLCK)
    }
}

/// Sets, or asks about, a write lock on one byte. Returns the kind of lock that the call left.
fn lock_command(file: BorrowedFd, command: libc::c_int, byte: usize) -> io::Result<libc::c_int> {
    // SAFETY: `flock` holds only integers, for which zero is valid.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
    (lock.l_start, lock.l_len) = (byte as _, 1);
    // SAFETY: the descriptor is open, and these commands take a pointer to a `flock`.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } == -1 {
        return Err(io::Error::last_os_error());
    }
    Ok(lock.l_type.into())
}
