//! How the ranks of every backend find each other and exchange control messages.
//!
//! This crate is an internal of `coc-ops` and may change in any release.
//!
//! | Module | Job |
//! |---|---|
//! | `launcher` | what torchrun, mpirun and srun tell a process |
//! | `join` | the entry point, from a rank's parameters to its link |
//! | `rendezvous` | first contact: through a local socket, a shared folder or the caller's all-gather |
//! | `calls` | comparing a rank's call with its peers' |
//! | `shm` | the link among the ranks of one host |
//! | `remote` | the link between hosts, over any channel |
//! | `mpi` | MPI as such a channel |

mod adaptive_yield;
mod calls;
#[cfg(target_os = "linux")]
mod close_on_fork;
#[cfg(fuzzing)]
pub mod fuzzing;
mod identity;
mod join;
mod launcher;
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
mod lineage;
#[cfg(feature = "mpi")]
mod mpi;
mod params;
mod peer_errors;
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
mod remote;
mod rendezvous;
mod shm;
mod spawn;

pub use calls::{Agreement, OwnCall};
pub use identity::{random_token, this_machine};
pub use join::{Joined, Rendezvous};
pub use launcher::{Bootstrap, ENVIRONMENT, Environment, Launch};
pub use params::JoinParams;
pub use shm::ShmLink;
