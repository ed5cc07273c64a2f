//! From a rank's parameters to its link. Ranks that turn out to share a host move on to shared memory.

use std::path::PathBuf;
use std::sync::Arc;

use coc_core::{Link, Result};
use parking_lot::Mutex;

use crate::params::JoinParams;
use crate::remote::link::{Channel, RemoteLink};
use crate::remote::peer_table::PeerTable;
use crate::rendezvous::callback::{AllGather, CallbackChannel};
use crate::shm::ShmLink;

/// How a rank finds the others.
pub enum Rendezvous {
    /// They are threads of this process, whose links exist already.
    Threads(ShmLink),
    /// Through a local socket.
    Socket,
    /// The same, where other groups of the job may give the same name. It holds this process's number in
    /// the job, and the job's size.
    SocketInJob(usize, usize),
    /// In a folder that all ranks see.
    File(PathBuf),
    /// Through the caller's all-gather, whose lock only makes it `Sync`. Ranks on several hosts move on to
    /// the folder if all have one.
    Callback(Mutex<AllGather>, Option<PathBuf>),
    /// Among all ranks of `MPI_COMM_WORLD`.
    Mpi {
        /// Whether even the ranks of one host keep to MPI.
        forced: bool,
    },
}

/// A rank that has found the others.
pub struct Joined {
    /// Its link to them.
    pub link: Arc<dyn Link>,
    /// Its number among the ranks of its host.
    pub local_rank: usize,
    /// The ranks of its host.
    pub local_size: usize,
}

impl JoinParams {
    /// Collective: finds the other ranks.
    pub fn join(&self, rendezvous: Rendezvous) -> Result<Joined> {
        let link = match rendezvous {
            Rendezvous::Threads(link) => {
                link.set_timeout(self.timeout)?;
                link
            }
            #[cfg(target_os = "linux")]
            Rendezvous::SocketInJob(process, job_size) if job_size > self.size && self.size > 1 => {
                let (group, _claim) = crate::rendezvous::socket::find_group(self, process, job_size)?;
                ShmLink::connect(&group, &|| Ok(()))?
            }
            Rendezvous::Socket | Rendezvous::SocketInJob(..) => ShmLink::connect(self, &|| Ok(()))?,
            Rendezvous::File(folder) => return self.join_in_folder(folder),
            Rendezvous::Callback(all_gather, folder) => {
                return self.join_by_callback(all_gather.into_inner(), folder);
            }
            #[cfg(feature = "mpi")]
            Rendezvous::Mpi { forced } => return self.join_by_mpi(forced),
            #[cfg(not(feature = "mpi"))]
            Rendezvous::Mpi { .. } => {
                return Err(coc_core::Error::unavailable("MPI is not built in; build with `--features mpi`"));
            }
        };
        Ok(Joined { link: Arc::new(link), local_rank: self.rank, local_size: self.size })
    }

    fn join_by_callback(&self, all_gather: AllGather, folder: Option<PathBuf>) -> Result<Joined> {
        let link = RemoteLink::new(CallbackChannel::start(self, all_gather)?, self);
        let peers = PeerTable::gather(&link, &self.name, folder.is_some())?;
        match folder {
            Some(folder) if peers.all_have_folder && peers.place_on_host(self.rank).1 < self.size => {
                Self { job: peers.token, ..self.clone() }.join_in_folder(folder)
            }
            _ => choose_link(link, &peers),
        }
    }

    #[cfg(target_os = "linux")]
    fn join_in_folder(&self, folder: PathBuf) -> Result<Joined> {
        let link =
            RemoteLink::new(crate::rendezvous::file::FileChannel::start(folder, self, &|| Ok(()))?, self);
        let peers = PeerTable::gather(&link, &self.name, true)?;
        let joined = choose_link(link, &peers)?;
        // A folder is open to any host, so ranks with no job id can only be told apart once they have come.
        if self.job.is_empty() {
            crate::lineage::ImplicitJob::of_this_process().check_members(&*joined.link)?;
        }
        Ok(joined)
    }

    #[cfg(not(target_os = "linux"))]
    fn join_in_folder(&self, _: PathBuf) -> Result<Joined> {
        Err(crate::peer_errors::processes_need_linux())
    }

    #[cfg(feature = "mpi")]
    fn join_by_mpi(&self, forced: bool) -> Result<Joined> {
        let link = RemoteLink::new(crate::mpi::MpiChannel::start(self)?, self);
        let peers = PeerTable::gather(&link, &self.name, false)?;
        let (local_rank, local_size) = peers.place_on_host(self.rank);
        if forced {
            Ok(Joined { link: Arc::new(link), local_rank, local_size })
        } else {
            choose_link(link, &peers)
        }
    }
}

/// Collective: keeps `remote`, unless all ranks are on one host and can share memory.
pub fn choose_link(remote: RemoteLink<impl Channel>, peers: &PeerTable) -> Result<Joined> {
    let (local_rank, local_size) = peers.place_on_host(remote.rank());
    let link: Arc<dyn Link> = if local_size == remote.size() {
        Arc::new(ShmLink::connect_within(&remote, &Vec::from_iter(0..local_size), &peers.token)?)
    } else {
        remote.put_into_use(peers.hosts.clone())
    };
    Ok(Joined { link, local_rank, local_size })
}
