//! How the processes of one host find each other.
//!
//! Rank 0 listens on an abstract local socket, which has no file and so cannot outlive it. Once all
//! ranks have connected, it hands them the segment. Both ends check that the other is the same user.

mod attempt;
mod group_discovery;
mod mapping;
mod peer;
mod root;
mod wire;

pub use group_discovery::find_group;
pub use mapping::Mapping;
pub use peer::connect;
#[cfg(fuzzing)]
pub use wire::{Packet, socket_name};
