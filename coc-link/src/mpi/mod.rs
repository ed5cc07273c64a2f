//! MPI as a channel, and as the path of the CPU backend's tensors between hosts.
//!
//! No rank ever waits inside MPI, where no deadline reaches: all transfers are non-blocking and polled.
//!
//! | File | Job |
//! |---|---|
//! | `library` | starting and ending MPI, and the one communicator that all domains use |
//! | `buffer` | memory with transfers under way |
//! | `channel` | control messages |
//! | `transport` | tensors |

mod buffer;
mod channel;
mod library;
mod transport;

pub(crate) use channel::MpiChannel;
