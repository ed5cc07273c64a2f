//! What launchers tell a process through its environment.

use std::path::PathBuf;
use std::{env, fs};

use crate::{Error, Result};

/// The variables of one launcher. Of several names for a value, the first that is set counts.
#[derive(PartialEq)]
struct Family {
    rank: &'static str,
    size: &'static [&'static str],
    local_rank: &'static str,
    local_size: &'static [&'static str],
    /// Together these tell the job from others. Each is the same on all of its hosts.
    job: &'static [&'static str],
}

const TORCHRUN: Family = Family {
    rank: "RANK",
    size: &["WORLD_SIZE"],
    local_rank: "LOCAL_RANK",
    local_size: &["LOCAL_WORLD_SIZE"],
    job: &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"],
};
const OPEN_MPI: Family = Family {
    rank: "OMPI_COMM_WORLD_RANK",
    size: &["OMPI_COMM_WORLD_SIZE"],
    local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
    local_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
    job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"],
};
const MPICH: Family = Family {
    rank: "PMI_RANK",
    size: &["PMI_SIZE"],
    local_rank: "MPI_LOCALRANKID",
    local_size: &["MPI_LOCALNRANKS"],
    job: &["PMI_JOBID", "PMI_KVSNAME"],
};
const SLURM: Family = Family {
    rank: "SLURM_PROCID",
    size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"],
    local_rank: "SLURM_LOCALID",
    // SLURM_NTASKS_PER_NODE is only what was asked for, and for the whole job.
    local_size: &["SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"],
    job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
};

/// Slurm numbers a batch script and an interactive shell as steps from here on.
const FIRST_SPECIAL_SLURM_STEP: u64 = 0xffff_fff0;

/// A process's variables. An empty one counts as not set.
pub(super) struct Environment<'a>(pub &'a dyn Fn(&str) -> Option<String>);

/// This process's own.
pub(super) const ENVIRONMENT: Environment =
    Environment(&|name| env::var_os(name).map(|value| value.to_string_lossy().into_owned()));

#[derive(Debug, PartialEq)]
pub(super) struct Launch {
    pub rank: usize,
    pub size: usize,
    pub local_rank: Option<usize>,
    pub local_size: Option<usize>,
    pub route: Route,
}

/// How the launcher's ranks are to meet.
#[derive(Debug, PartialEq)]
pub(super) enum Route {
    Host,
    Folder(PathBuf),
    Mpi { forced: bool },
}

impl Environment<'_> {
    fn text(&self, name: &str) -> Option<String> {
        self.0(name).filter(|value| !value.is_empty())
    }

    fn has(&self, name: &str) -> bool {
        self.text(name).is_some()
    }

    fn number(&self, names: &[&str]) -> Result<Option<usize>> {
        let Some((name, value)) = names.iter().find_map(|name| Some((name, self.text(name)?))) else {
            return Ok(None);
        };
        let refuse = |_| Error::invalid(format!("{name} must be a whole number, not {value:?}"));
        value.trim().parse().map(Some).map_err(refuse)
    }

    /// A batch script and salloc's shell have a task's variables, but are alone.
    fn is_slurm_task(&self) -> bool {
        let is_step = match self.text("SLURM_STEP_ID").or_else(|| self.text("SLURM_STEPID")) {
            Some(step) => step.parse().is_ok_and(|step: u64| step < FIRST_SPECIAL_SLURM_STEP),
            None => self.text("ENVIRONMENT").is_none_or(|kind| kind != "BATCH"),
        };
        self.has(SLURM.rank) && is_step
    }

    /// Launchers nest, as torchrun under srun does, so the innermost come first.
    fn family(&self) -> Option<&'static Family> {
        // `srun --mpi=pmi2` sets PMI_RANK too, but only its own variables tell the hosts.
        let is_srun = self.is_slurm_task()
            && !self.has(MPICH.local_rank)
            && self.text(MPICH.rank) == self.text(SLURM.rank)
            && self.text("PMI_SIZE") == self.text("SLURM_STEP_NUM_TASKS");
        [&TORCHRUN, &OPEN_MPI, &MPICH, &SLURM].into_iter().find(|&family| match *family {
            SLURM => self.is_slurm_task(),
            MPICH => self.has(family.rank) && !is_srun,
            _ => self.has(family.rank),
        })
    }

    /// Slurm lists the tasks of all nodes, as in `2(x3),1`.
    fn slurm_local_size(&self) -> Option<usize> {
        let list = SLURM.local_size.iter().find_map(|name| self.text(name))?;
        let mut node = self.number(&["SLURM_NODEID"]).ok()?.unwrap_or(0);
        for run in list.split(',') {
            let (tasks, nodes) =
                run.strip_suffix(')').and_then(|run| run.split_once("(x")).unwrap_or((run, "1"));
            match node.checked_sub(nodes.parse().ok()?) {
                Some(later) => node = later,
                None => return tasks.parse().ok(),
            }
        }
        None
    }

    pub fn launch(&self) -> Result<Option<Launch>> {
        let Some(family) = self.family() else { return Ok(None) };
        let (Some(rank), Some(size)) = (self.number(&[family.rank])?, self.number(family.size)?) else {
            return Err(Error::invalid(format!(
                "{} is set, but {} is not",
                family.rank,
                family.size.join(" or ")
            )));
        };
        let local_rank = self.number(&[family.local_rank])?;
        let local_size = self.local_size(family)?.map(|local_size| local_size.min(size).max(1));
        let route = self.route(family, size, local_size)?;
        Ok(Some(Launch { rank, size, local_rank, local_size, route }))
    }

    fn local_size(&self, family: &Family) -> Result<Option<usize>> {
        if *family == SLURM { Ok(self.slurm_local_size()) } else { self.number(family.local_size) }
    }

    /// The job's processes on this host, whichever domains they are in.
    pub fn processes_on_host(&self) -> usize {
        self.family().and_then(|family| self.local_size(family).ok()?).unwrap_or(1)
    }

    /// This process's number on its host, unless the launcher started too few there to be all of `local_ranks`.
    pub fn local_rank_among(&self, local_ranks: usize) -> Option<usize> {
        self.number(&[self.family()?.local_rank]).ok()?.filter(|_| self.processes_on_host() >= local_ranks)
    }

    /// This process's number in its job, and the job's size.
    pub fn process(&self) -> Option<(usize, usize)> {
        let family = self.family()?;
        self.number(&[family.rank]).ok()?.zip(self.number(family.size).ok()?)
    }

    fn route(&self, family: &Family, size: usize, local_size: Option<usize>) -> Result<Route> {
        let (is_surely_on_one_host, local_size) = (local_size == Some(size), local_size.unwrap_or(size));
        let no_mpi = match *family {
            _ if !cfg!(feature = "mpi") => Some("this build lacks the feature `mpi`"),
            TORCHRUN => Some("the ranks were not started by mpirun or srun"),
            SLURM if !self.has("PMIX_RANK") && !self.has("PMI_RANK") => {
                Some("srun was not given `--mpi=pmix`")
            }
            _ => None,
        };
        let (forced, on_one_host) =
            (self.text("COC_FORCE_MPI").is_some_and(|it| it != "0"), local_size >= size);
        match (self.folder(), no_mpi) {
            (_, Some(reason)) if forced => Err(Error::setup(format!("COC_FORCE_MPI is set, but {reason}"))),
            _ if forced => Ok(Route::Mpi { forced }),
            // Jobs on different hosts may have one id, such as 127.0.0.1:29500, and would mix in a folder.
            _ if is_surely_on_one_host => Ok(Route::Host),
            (Some(_), _) if !on_one_host && self.job_id().is_empty() && *family == MPICH => {
                Err(Error::setup(
                    "this launcher does not name its job, so jobs that share COC_RENDEZVOUS_DIR could mix: set COC_JOB_ID",
                ))
            }
            (Some(folder), _) => Ok(Route::Folder(folder)),
            (None, _) if on_one_host => Ok(Route::Host),
            (None, None) => Ok(Route::Mpi { forced }),
            (None, Some(reason)) => Err(Error::setup(format!(
                "only {local_size} of the {size} ranks are on this host. Several hosts need COC_RENDEZVOUS_DIR, \
                 a folder that they share, or MPI, but {reason}"
            ))),
        }
    }

    pub fn folder(&self) -> Option<PathBuf> {
        self.text("COC_RENDEZVOUS_DIR").map(PathBuf::from)
    }

    /// What keeps two jobs apart.
    pub fn job_id(&self) -> String {
        self.text("COC_JOB_ID").unwrap_or_else(|| {
            let names = self.family().map_or(&[][..], |family| family.job);
            names.iter().filter_map(|name| self.text(name)).collect::<Vec<_>>().join("/")
        })
    }

    /// The same for ranks on one host. MPICH gives no id, but starts them all from one process.
    pub fn local_job_id(&self) -> String {
        match self.job_id() {
            job if job.is_empty() && self.has("PMI_FD") => {
                first_ancestor_without("PMI_FD=").unwrap_or_default()
            }
            job => job,
        }
    }
}

/// Looks past the scripts between a launcher and this process, which inherit its `variable`.
fn first_ancestor_without(variable: &str) -> Option<String> {
    let mut process = "self".to_owned();
    loop {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        process = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().to_owned();
        let variables = fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
        if !variables.split(|&byte| byte == 0).any(|entry| entry.starts_with(variable.as_bytes())) {
            return Some(process);
        }
    }
}
