//! A shared folder as a channel.
//!
//! | File | Job |
//! |---|---|
//! | `session` | a domain's private folder |
//! | `handshake` | how ranks agree on one |
//! | `poller` | control messages as files in it |
//! | `channel` | the thread that runs those two |

mod channel;
mod handshake;
mod poller;
mod session;

pub use channel::FileChannel;
