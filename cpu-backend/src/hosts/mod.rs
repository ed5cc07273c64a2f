//! Links for ranks that may be on several hosts. Those that turn out to share one move on to
//! shared memory.
//!
//! | File | Job |
//! |---|---|
//! | `channel` | what a carrier of control messages must do |
//! | `link` | the link over any channel: rounds, deadlines, failure, splits |
//! | `reports` | what ranks tell each other between rounds |
//! | `callback` | the caller's all-gather as a channel |
//! | `folder` | a shared folder as a channel |
//! | `introduction` | what the ranks first tell each other |

mod callback;
mod channel;
#[cfg(target_os = "linux")]
mod folder;
mod introduction;
mod link;
mod reports;
#[cfg(all(test, target_os = "linux"))]
mod tests;

use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use coc_core::{Error, Link, Result};

pub use callback::AllGather;
use callback::CallbackChannel;
#[cfg(feature = "mpi")]
pub(crate) use channel::Channel;
#[cfg(any(feature = "mpi", fuzzing))]
pub(crate) use channel::Letter;
#[cfg(fuzzing)]
pub(crate) use introduction::Roster;
pub(crate) use link::RemoteLink;

/// What a rank brings to a meeting.
#[derive(Clone, Debug)]
pub struct Ticket {
    /// The same on all ranks.
    pub name: String,
    /// This rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// How long any wait may last.
    pub timeout: Duration,
}

/// What a rank takes from a meeting.
pub struct Joined {
    /// Its link to the others.
    pub link: Arc<dyn Link>,
    /// Its number among the ranks of its host.
    pub local_rank: usize,
    /// The ranks of its host.
    pub local_size: usize,
}

impl Ticket {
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
        let link = RemoteLink::new(folder::FolderChannel::start(folder, self, &|| Ok(()))?, self);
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
