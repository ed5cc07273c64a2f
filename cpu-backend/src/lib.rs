//! The CPU backend, and the links over which the ranks of every backend meet.
//!
//! This crate is an internal of `coc-ops` and may change in any release.

mod backend;
mod blame;
#[cfg(target_os = "linux")]
mod close_on_fork;
mod composed;
mod compute;
mod fused;
#[cfg(fuzzing)]
pub mod fuzzing;
mod hosts;
mod lineage;
mod memory;
#[cfg(feature = "mpi")]
mod mpi;
mod shared;
mod yielder;

pub use backend::{info, open};
#[cfg(target_os = "linux")]
pub use compute::affinity;
pub use compute::{Compute, in_default_float_mode};
pub use hosts::{AllGather, Joined, Ticket};
pub use lineage::{Kin, Process, lineage, name_in_job, this_machine};
pub use memory::available_memory;
pub use shared::{SharedLink, random_token};
