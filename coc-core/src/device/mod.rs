//! The vendor-neutral half of a device that queues work on streams.
//!
//! A vendor implements [`Runtime`] (memory, streams, events) and [`Vendor`] (kernels, collectives), and
//! [`open`] makes a [`Backend`](crate::Backend) of them.
//!
//! Every call outside a capture ends by recording one event, its backend's *timeline*. A change of stream,
//! a tensor that another context used last, and the freeing of memory all wait for that event.

mod backend;
mod call;
mod exit_guard;
mod handles;
mod health;
mod memory;
mod milestones;
mod vendor;
mod watchdog;
mod work;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use backend::open;
pub use call::CallScope;
pub use exit_guard::Reported;
pub use vendor::{Event, Runtime, Vendor};

use crate::wait::{Backoff, poll_for};

/// Locks even after a panic, which only a caller's kernel can cause, and which leaves the state whole.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
