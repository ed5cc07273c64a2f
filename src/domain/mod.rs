//! Groups of ranks, and the ways in which they meet.

mod cores;
mod numa;
#[cfg(all(test, target_os = "linux"))]
mod tests;

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use coc_core::limits::{MAX_NAME_BYTES, MAX_RANKS};
use coc_core::{Link, require};
use coc_link::{Bootstrap, ENVIRONMENT, JoinParams, Rendezvous, ShmLink};
use parking_lot::Mutex;

use crate::Result;
use crate::mock::rank::MockRank;
use cores::{Cores, Share};
pub use numa::planned_bindings;
use numa::{Binding, Numa};

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// One rank's place in a group of ranks. Nothing is contacted until a context
/// [joins](crate::ContextBuilder::join) it. A process can hold any number of domains.
pub struct Domain {
    rank: usize,
    size: usize,
    /// What the launcher said, if anything.
    local_rank: Option<usize>,
    local_size: Option<usize>,
    job: String,
    name: String,
    rendezvous: Rendezvous,
    pub(crate) mock: Option<MockRank>,
}

// Its locks do not poison, but nothing behind them is used before the join, which consumes the domain.
impl UnwindSafe for Domain {}
impl RefUnwindSafe for Domain {}

/// A rank among those of its host.
#[derive(Clone, Copy)]
pub(crate) struct HostPlacement {
    pub local_rank: usize,
    pub local_size: usize,
    cores: Cores,
}

impl HostPlacement {
    /// For a domain of one that does the local work of `rank` of `size`.
    pub fn with_display_rank(&self, rank: usize, size: usize) -> Self {
        Self { local_rank: rank, local_size: size.max(self.local_size), ..*self }
    }

    /// This rank's share of the host's cores, at least 1.
    pub fn cores(&self) -> usize {
        self.cores.share(self.local_size)
    }

    /// Binds the calling thread to this rank's NUMA nodes, if the host has several.
    pub fn bind(&self, threads: Option<usize>) -> Result<Option<Binding>> {
        Ok(Numa::find(self.cores, self.local_size, threads)?.map(|numa| numa.bind()))
    }
}

impl Domain {
    /// The domains of `size` ranks in this process, by rank. Each must be joined on its own thread.
    pub fn threads(size: usize) -> Result<Vec<Self>> {
        check_rank(0, size)?;
        let links = ShmLink::for_threads(size, DEFAULT_TIMEOUT)?.into_iter().enumerate();
        links.map(|(rank, link)| Self::new(rank, size, Rendezvous::Threads(link))).collect()
    }

    /// The processes of this host that give the same `name`.
    ///
    /// Names are scoped by user and by job: `COC_JOB_ID`, or else what the launcher provides. With neither,
    /// the ranks must have been started by one process, which may be one of them.
    pub fn on_host(name: &str, rank: usize, size: usize) -> Result<Self> {
        Self { job: ENVIRONMENT.local_job_id(), ..Self::new(rank, size, Rendezvous::Socket)? }.named(name)
    }

    /// The processes, on any hosts, that see the same `folder` and give the same `name`.
    ///
    /// Names are scoped as for [`on_host`](Self::on_host), so ranks on several hosts need a job id. Only
    /// set-up data and news of failure go through the folder. Between hosts the CPU backend needs MPI
    /// instead.
    pub fn in_folder(folder: impl Into<PathBuf>, name: &str, rank: usize, size: usize) -> Result<Self> {
        Self { job: ENVIRONMENT.job_id(), ..Self::new(rank, size, Rendezvous::File(folder.into()))? }
            .named(name)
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
        let domain = Self::on_host(name, rank, size)?;
        let Some((number, job_size)) = process.filter(|(number, job_size)| number < job_size) else {
            return Ok(domain);
        };
        let job = if domain.job.is_empty() { job.to_owned() } else { domain.job };
        Ok(Self { job, rendezvous: Rendezvous::SocketInJob(number, job_size), ..domain })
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
        Self::new(rank, size, Rendezvous::Callback(Mutex::new(Box::new(all_gather)), ENVIRONMENT.folder()))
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
        let domain = match launch.bootstrap {
            Bootstrap::Host => Self::on_host("", launch.rank, launch.size),
            Bootstrap::Folder(folder) => Self::in_folder(folder, "", launch.rank, launch.size),
            Bootstrap::Mpi { forced } => Self::new(launch.rank, launch.size, Rendezvous::Mpi { forced }),
        }?;
        Ok(Some(Self { local_rank: launch.local_rank, local_size: launch.local_size, ..domain }))
    }

    /// Gives it a name, so that the same processes can be joining several domains at once.
    pub fn named(self, name: &str) -> Result<Self> {
        require!(
            name.len() <= MAX_NAME_BYTES,
            "a domain's name can have {MAX_NAME_BYTES} bytes, not {}",
            name.len()
        )?;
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

    fn new(rank: usize, size: usize, rendezvous: Rendezvous) -> Result<Self> {
        check_rank(rank, size)?;
        let (job, name) = Default::default();
        Ok(Self { rank, size, local_rank: None, local_size: None, job, name, rendezvous, mock: None })
    }

    /// Collective: finds the other ranks.
    pub(crate) fn connect(self, timeout: Duration) -> Result<(Arc<dyn Link>, HostPlacement)> {
        let Self { job, name, rank, size, .. } = self;
        let is_process = !matches!(self.rendezvous, Rendezvous::Threads(_));
        let (launched_rank, launched_size) = ENVIRONMENT.place_on_host()?;
        let joined = JoinParams { job, name, rank, size, timeout }.join(self.rendezvous)?;
        // Each group of a job numbers its ranks from 0, but they must not all take device 0. If the launcher
        // started fewer processes here than there are ranks, those share a parent's local rank, so it is no use.
        let in_job = launched_rank.filter(|_| is_process && launched_size >= joined.local_size);
        let local_rank = self.local_rank.or(in_job).unwrap_or(joined.local_rank);
        let local_size = self.local_size.unwrap_or(joined.local_size.max(launched_size));
        // A domain's own numbers tell a rank from all others of the host only if there is no other domain.
        let is_numbered = self.local_rank.or(in_job).is_some()
            || if is_process { joined.local_size >= local_size } else { launched_size == 1 };
        let on_host = is_numbered.then_some(Share { index: local_rank, of: local_size });
        let cores = Cores::find(is_process.then_some(&*joined.link), ENVIRONMENT.launcher(), on_host)?;
        Ok((joined.link, HostPlacement { local_rank, local_size, cores }))
    }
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
    require!((1..=MAX_RANKS).contains(&size), "a domain can have 1 to {MAX_RANKS} ranks, not {size}")?;
    require!(rank < size, "there is no rank {rank} in a domain of {size}")
}
