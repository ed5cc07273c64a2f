//! Groups of ranks, and the ways in which they meet.

mod cores;
#[cfg(all(test, target_os = "linux"))]
mod tests;

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use coc_core::Link;
use coc_core::limits::{MAX_NAME_BYTES, MAX_RANKS};
use coc_link::{AllGather, Bootstrap, ENVIRONMENT, JoinParams, Joined, Kin, ShmLink, name_in_job};

use crate::mock::rank::MockRank;
use crate::{Error, Result};
use cores::Cores;

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// One rank's ticket to a group of ranks. Nothing is contacted until a context
/// [joins](crate::ContextBuilder::join) it. A process can hold any number of domains.
pub struct Domain {
    rank: usize,
    size: usize,
    /// What the launcher said, if anything.
    local_rank: Option<usize>,
    local_size: Option<usize>,
    name: String,
    way: Way,
    pub(crate) mock: Option<MockRank>,
}

/// A rank among those of its host.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub local_rank: usize,
    pub local_size: usize,
    cores: Cores,
}

impl Placement {
    /// For a domain of one that does the local work of `rank` of `size`.
    pub fn with_display_rank(&self, rank: usize, size: usize) -> Self {
        Self { local_rank: rank, local_size: size.max(self.local_size), ..*self }
    }

    /// This rank's share of the host's cores, at least 1.
    pub fn cores(&self) -> usize {
        self.cores.share(self.local_size)
    }
}

enum Way {
    Threads(ShmLink),
    Host {
        job: String,
    },
    /// On one host, as process `.0` of the job's `.1`.
    Namesake {
        process: (usize, usize),
        job: String,
    },
    /// The lock only makes a domain `Sync`.
    AllGather {
        all_gather: Mutex<AllGather>,
        folder: Option<PathBuf>,
    },
    Folder {
        folder: PathBuf,
        job: String,
    },
    Mpi {
        forced: bool,
    },
}

impl Domain {
    /// The domains of `size` ranks in this process, by rank. Each must be joined on its own thread.
    pub fn threads(size: usize) -> Result<Vec<Self>> {
        check_rank(0, size)?;
        let links = ShmLink::for_threads(size, DEFAULT_TIMEOUT)?.into_iter().enumerate();
        links.map(|(rank, link)| Self::new(rank, size, Way::Threads(link))).collect()
    }

    /// The processes of this host that give the same `name`.
    ///
    /// Names are scoped by user and by job: `COC_JOB_ID`, or else what the launcher provides. With neither,
    /// the ranks must have been started by one process, which may be one of them.
    pub fn on_host(name: &str, rank: usize, size: usize) -> Result<Self> {
        Self::new(rank, size, Way::Host { job: ENVIRONMENT.local_job_id() })?.named(name)
    }

    /// The processes, on any hosts, that see the same `folder` and give the same `name`.
    ///
    /// Names are scoped as for [`on_host`](Self::on_host), so ranks on several hosts need a job id. Only
    /// set-up data and news of failure go through the folder. Between hosts the CPU backend needs MPI
    /// instead.
    pub fn in_folder(folder: impl Into<PathBuf>, name: &str, rank: usize, size: usize) -> Result<Self> {
        Self::new(rank, size, Way::Folder { folder: folder.into(), job: ENVIRONMENT.job_id() })?.named(name)
    }

    /// As [`on_host`](Self::on_host), where several groups of one job may give the same name. `process`
    /// is this one's number in the job and the job's size, in place of the launcher's. `job` serves if the
    /// environment has no job id.
    #[doc(hidden)]
    pub fn on_host_in_job(
        name: &str,
        rank: usize,
        size: usize,
        process: Option<(usize, usize)>,
        job: &str,
    ) -> Result<Self> {
        let process = process.map_or_else(|| ENVIRONMENT.process(), |process| Ok(Some(process)))?;
        match process.filter(|(number, job_size)| number < job_size) {
            Some(process) => {
                let job = Some(ENVIRONMENT.local_job_id()).filter(|id| !id.is_empty()).unwrap_or(job.into());
                Self::new(rank, size, Way::Namesake { process, job })?.named(name)
            }
            None => Self::on_host(name, rank, size),
        }
    }

    /// The ranks that the caller's own `all_gather` spans, such as a `torch.distributed` group.
    ///
    /// It takes this rank's bytes and returns every rank's, in rank order; lengths may differ. It runs
    /// on another thread while the caller waits, so one that never returns ends in a timeout.
    ///
    /// Ranks on one host call it once, while joining, and then share memory. Ranks on several hosts do
    /// the same if they all have `COC_RENDEZVOUS_DIR`. Otherwise they keep it for every call that waits
    /// on the host, and a [split](crate::Context::split) whose parts span hosts is unsupported.
    pub fn from_all_gather<F>(rank: usize, size: usize, all_gather: F) -> Result<Self>
    where
        F: FnMut(&[u8]) -> Result<Vec<Vec<u8>>, Box<dyn std::error::Error + Send + Sync>> + Send + 'static,
    {
        let all_gather: Mutex<AllGather> = Mutex::new(Box::new(all_gather));
        Self::new(rank, size, Way::AllGather { all_gather, folder: ENVIRONMENT.folder() })
    }

    /// The ranks that torchrun, mpirun or srun started. Without a launcher it is this process alone.
    ///
    /// Ranks on several hosts meet in the folder `COC_RENDEZVOUS_DIR`, or else through MPI.
    pub fn from_env() -> Result<Self> {
        match Self::from_launcher()? {
            Some(domain) => Ok(domain),
            None => Ok(Self::threads(1)?.remove(0)),
        }
    }

    /// The ranks that torchrun, mpirun or srun started, or `None` without a launcher.
    pub fn from_launcher() -> Result<Option<Self>> {
        let Some(launch) = ENVIRONMENT.launch()? else { return Ok(None) };
        let way = match launch.route {
            Bootstrap::Host => Way::Host { job: ENVIRONMENT.local_job_id() },
            Bootstrap::Folder(folder) => Way::Folder { folder, job: ENVIRONMENT.job_id() },
            Bootstrap::Mpi { forced } => Way::Mpi { forced },
        };
        let domain = Self::new(launch.rank, launch.size, way)?;
        Ok(Some(Self { local_rank: launch.local_rank, local_size: launch.local_size, ..domain }))
    }

    /// Gives it a name, so that the same processes can be joining several domains at once.
    pub fn named(self, name: &str) -> Result<Self> {
        if name.len() > MAX_NAME_BYTES {
            return Err(Error::invalid(format!(
                "a domain's name can have {MAX_NAME_BYTES} bytes, not {}",
                name.len()
            )));
        }
        Ok(Self { name: name.to_owned(), ..self })
    }

    /// How many ranks the launcher says are on this host. Not part of the stable interface.
    #[doc(hidden)]
    pub fn ranks_on_host(&self) -> Option<usize> {
        self.local_size
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    fn new(rank: usize, size: usize, way: Way) -> Result<Self> {
        check_rank(rank, size)?;
        Ok(Self { rank, size, local_rank: None, local_size: None, name: String::new(), way, mock: None })
    }

    /// Collective: meets the other ranks.
    pub(crate) fn connect(self, timeout: Duration) -> Result<(Arc<dyn Link>, Placement)> {
        let Self { rank, size, name, .. } = self;
        let ticket = |job: &str| JoinParams { name: name_in_job(job, &name), rank, size, timeout };
        let on_one_host = |link| Joined { link: Arc::new(link), local_rank: rank, local_size: size };
        let is_process = !matches!(self.way, Way::Threads(_));
        let (launched_rank, launched_size) = ENVIRONMENT.place_on_host()?;
        let joined = match self.way {
            Way::Threads(mut link) => {
                link.set_timeout(timeout);
                on_one_host(link)
            }
            Way::Host { job } => on_one_host(ShmLink::meet(&ticket(&job).name, rank, size, timeout)?),
            Way::AllGather { all_gather, folder } => {
                let all_gather = all_gather.into_inner().unwrap_or_else(PoisonError::into_inner);
                ticket("").join_by_all_gather(all_gather, folder)?
            }
            Way::Folder { folder, job } => {
                let ticket = ticket(&job);
                let joined = ticket.join_in_folder(folder)?;
                Kin::unless_in_job(&ticket.name)
                    .map_or(Ok(()), |kin| refuse_strangers(&*joined.link, &kin))?;
                joined
            }
            Way::Mpi { forced } => ticket("").join_by_mpi(forced)?,
            Way::Namesake { process, job } => {
                on_one_host(ShmLink::meet_in_job(&ticket(&job).name, rank, size, process, timeout)?)
            }
        };
        // Each group of a job numbers its ranks from 0, but they must not all take device 0. If the launcher
        // started fewer processes here than there are ranks, these are the children of one.
        let in_job = launched_rank.filter(|_| is_process && launched_size >= joined.local_size);
        let local_rank = self.local_rank.or(in_job).unwrap_or(joined.local_rank);
        let local_size = self.local_size.unwrap_or(joined.local_size.max(launched_size));
        let cores = Cores::find(is_process.then_some(&*joined.link), ENVIRONMENT.launcher())?;
        Ok((joined.link, Placement { local_rank, local_size, cores }))
    }
}

/// Collective. A folder is open to any host, so ranks with no job id are told apart once they have come.
fn refuse_strangers(link: &dyn Link, kin: &Kin) -> Result<()> {
    let Some(rank) = Kin::first_stranger(&link.all_gather(kin.describe().as_bytes())?) else { return Ok(()) };
    Err(Error::setup(format!("rank 0 and rank {rank} may belong to different jobs. {}", Kin::ADVICE))
        .with_rank_at_fault(rank))
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, rank, size, .. } = self;
        f.debug_struct("Domain")
            .field("name", name)
            .field("rank", rank)
            .field("size", size)
            .finish_non_exhaustive()
    }
}

fn check_rank(rank: usize, size: usize) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(Error::invalid(format!("a domain can have 1 to {MAX_RANKS} ranks, not {size}")));
    }
    if rank >= size {
        return Err(Error::invalid(format!("there is no rank {rank} in a domain of {size}")));
    }
    Ok(())
}
