//! MPI as a channel, and as the CPU backend's transport between hosts.
//!
//! No rank ever waits inside MPI, where no deadline reaches: all transfers are non-blocking and polled.
//!
//! | File | Job |
//! |---|---|
//! | `library` | starting and ending MPI, and the one communicator that all domains use |
//! | `parcel` | memory with transfers under way |
//! | `channel` | control messages |
//! | `transport` | tensors |

mod channel;
mod library;
mod parcel;
mod transport;

pub(crate) use channel::MpiChannel;
pub(crate) use transport::MpiTransport;
