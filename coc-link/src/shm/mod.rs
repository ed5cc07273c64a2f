//! The link among ranks on one host, as threads or processes, through shared memory.
//!
//! | File | Job |
//! |---|---|
//! | `rounds` | the lock-step protocol that orders all accesses |
//! | `signatures` | the protocol that compares calls without waiting |
//! | `segment` | the memory and its layout |
//! | `link` | waiting, failure, and the control messages and tensors that the rounds carry |

mod link;
mod rounds;
pub mod segment;
mod signatures;

use std::sync::atomic;

pub use link::ShmLink;
