//! From a rank's parameters to its link. Ranks that turn out to share a host move on to shared memory.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use coc_core::{Error, Link, Result};

use crate::params::JoinParams;
use crate::remote::link::RemoteLink;
use crate::rendezvous::callback::{AllGather, CallbackChannel};

/// What a rank takes from a meeting.
pub struct Joined {
    /// Its link to the others.
    pub link: Arc<dyn Link>,
    /// Its number among the ranks of its host.
    pub local_rank: usize,
    /// The ranks of its host.
    pub local_size: usize,
}

impl JoinParams {
    /// Meets through the caller's all-gather. Ranks on several hosts move on to `folder` if all have one.
    pub fn join_by_all_gather(&self, all_gather: AllGather, folder: Option<PathBuf>) -> Result<Joined> {
        let link = RemoteLink::new(CallbackChannel::start(self, all_gather)?, self);
        let roster = link.introduce(&self.name, folder.is_some())?;
        match folder {
            Some(folder) if roster.all_have_folder && roster.placement(self.rank).1 < self.size => {
                Self { name: roster.token, ..self.clone() }.join_in_folder(folder)
            }
            _ => link.settle(&roster),
        }
    }

    /// Meets in a folder that all ranks see.
    #[cfg(target_os = "linux")]
    pub fn join_in_folder(&self, folder: PathBuf) -> Result<Joined> {
        let link =
            RemoteLink::new(crate::rendezvous::file::FolderChannel::start(folder, self, &|| Ok(()))?, self);
        let roster = link.introduce(&self.name, true)?;
        link.settle(&roster)
    }

    /// Processes can only meet on Linux.
    #[cfg(not(target_os = "linux"))]
    pub fn join_in_folder(&self, _: PathBuf) -> Result<Joined> {
        Err(Error::unsupported("ranks can be processes only on Linux; use a domain of threads"))
    }

    /// Meets all the ranks of `MPI_COMM_WORLD`. If `forced`, even those of one host keep to MPI.
    #[cfg(feature = "mpi")]
    pub fn join_by_mpi(&self, forced: bool) -> Result<Joined> {
        let link = RemoteLink::new(crate::mpi::MpiChannel::start(self)?, self);
        let roster = link.introduce(&self.name, false)?;
        let (local_rank, local_size) = roster.placement(self.rank);
        if forced {
            Ok(Joined { link: Arc::new(link), local_rank, local_size })
        } else {
            link.settle(&roster)
        }
    }

    /// MPI is not built in.
    #[cfg(not(feature = "mpi"))]
    pub fn join_by_mpi(&self, _: bool) -> Result<Joined> {
        Err(Error::unavailable("MPI is not built in; build with `--features mpi`"))
    }
}

/// Starts a thread that nobody waits for.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let spawned = thread::Builder::new().name(name.to_owned()).spawn(work);
    spawned.map(drop).map_err(|error| Error::setup(format!("a thread could not be started: {error}")))
}
