//! The CPU backend, and the links over which the ranks of every backend meet.
//!
//! This crate is an internal of `coc-ops` and may change in any release.

mod backend;
mod blame;
mod composed;
mod compute;
mod fused;
#[cfg(fuzzing)]
pub mod fuzzing;
mod hosts;
mod memory;
#[cfg(feature = "mpi")]
mod mpi;
mod shared;
mod yielder;

pub use backend::{info, open};
pub use compute::Compute;
pub use hosts::{AllGather, Joined, Ticket};
pub use memory::available_memory;
pub use shared::{SharedLink, random_token};
