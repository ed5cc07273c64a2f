//! Descriptors that a forked child does not keep.
//!
//! A socket's name and a file's lock last until the last copy of their descriptor is closed. A child that
//! another thread forks would keep the name from the next join, and hide its parent's death. Linux has no
//! flag for this, so the process keeps a list.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

type List = MutexGuard<'static, Vec<RawFd>>;

/// This is the standard library's lock because a forked child unlocks it. parking_lot's would then lock its
/// global table of waiters, which a thread that the child lacks may hold.
static LIST: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());
thread_local!(static HELD_ACROSS_FORK: Cell<Option<ManuallyDrop<List>>> = const { Cell::new(None) });

pub struct CloseOnFork<T: AsFd> {
    inner: ManuallyDrop<T>,
    /// Whether closing it can wait for a file server, and so must not hold up forks and other joins.
    may_block: bool,
}

impl<T: AsFd> CloseOnFork<T> {
    /// `open` must not block, since forks wait until its descriptor is in the list.
    pub fn open<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        let mut list = list();
        let inner = open()?;
        list.push(inner.as_fd().as_raw_fd());
        Ok(Self { inner: ManuallyDrop::new(inner), may_block: false })
    }

    /// For a file that is open already, because opening it can wait for a file server.
    pub fn adopt(file: T) -> Self {
        list().push(file.as_fd().as_raw_fd());
        Self { inner: ManuallyDrop::new(file), may_block: true }
    }
}

impl<T: AsFd> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsFd> AsFd for CloseOnFork<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl<T: AsFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        let mut list = list();
        list.retain(|&other| other != self.as_fd().as_raw_fd());
        let _held = (!self.may_block).then_some(list);
        // SAFETY: `self` is being dropped, so `inner` is not used again.
        unsafe { ManuallyDrop::drop(&mut self.inner) };
    }
}

fn list() -> List {
    static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);
    if !HAS_HANDLERS.swap(true, Ordering::Relaxed) {
        // SAFETY: the handlers cannot unwind, and the child's makes only system calls.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    }
    LIST.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    HELD_ACROSS_FORK.set(Some(ManuallyDrop::new(list())));
}

extern "C" fn in_parent() {
    drop(HELD_ACROSS_FORK.take().map(ManuallyDrop::into_inner));
}

/// Closes the listed descriptors. A placeholder keeps each number taken, since the child may still drop the
/// value that owns it.
extern "C" fn in_child() {
    let Some(mut list) = HELD_ACROSS_FORK.take().map(ManuallyDrop::into_inner) else { return };
    for descriptor in list.drain(..) {
        // SAFETY: the descriptor is open and ours, and the child has no other thread to take its number.
        unsafe {
            libc::close(descriptor);
            let placeholder = libc::open(c"/".as_ptr(), libc::O_PATH | libc::O_CLOEXEC);
            if placeholder != descriptor {
                libc::dup3(placeholder, descriptor, libc::O_CLOEXEC);
                libc::close(placeholder);
            }
        }
    }
}
