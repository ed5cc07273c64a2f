//! The vendor-neutral half of a device that queues work on streams.
//!
//! A vendor implements [`Runtime`] (memory, streams, events) and [`Vendor`] (kernels, collectives), and
//! [`open`] makes a [`Backend`](crate::Backend) of them.
//!
//! Every call outside a capture ends by recording its backend's *completion event*. A change of stream,
//! a tensor that another context used last, and the freeing of memory all wait for that event.

mod backend;
mod call;
mod exit_guard;
mod handles;
mod health;
mod memory;
mod progress;
mod reserve;
mod runtime;
mod shared;
mod timeline;
mod vendor;
mod watchdog;
mod work;

pub use backend::open;
pub use call::CallScope;
pub use exit_guard::Reported;
pub use runtime::{Event, Runtime};
pub use vendor::Vendor;
