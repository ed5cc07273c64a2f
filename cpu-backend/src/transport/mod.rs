//! The sends and receives of the shared schedules, over each path that a link can offer.

mod mpi;
mod shm;

pub(crate) use mpi::MpiTransport;
pub(crate) use shm::ShmTransport;
