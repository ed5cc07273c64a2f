//! The link among ranks on one host, as threads or processes, through shared memory.
//!
//! | File | Job |
//! |---|---|
//! | `rounds` | the lock-step protocol that orders all accesses |
//! | `signatures` | the protocol that compares calls without waiting |
//! | `segment` | the memory and its layout |
//! | `link` | waiting, failure, and the control messages and tiles that the rounds carry |
//! | `transport` | the messages of a schedule, cut to fit the stages |

mod link;
mod rounds;
pub mod segment;
mod signatures;
mod transport;

use std::sync::atomic;

pub use link::ShmLink;
