//! Tests that need root and Open MPI: other hosts, as namespaces, and another user.

#[allow(dead_code, reason = "each target uses a part")]
#[path = "../processes/job.rs"]
mod job;
#[path = "../processes/sockets.rs"]
mod sockets;

mod hosts;
mod mpi;
mod users;
