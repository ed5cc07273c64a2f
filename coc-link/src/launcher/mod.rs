//! What launchers tell a process through its environment.

#[cfg(all(test, target_os = "linux"))]
mod tests;

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use coc_core::{Error, Result};

use crate::lineage::{Process, lineage};

/// The variables of one launcher. Of several names for a value, the first that is set counts.
#[derive(PartialEq)]
struct LauncherVars {
    rank: &'static str,
    size: &'static [&'static str],
    local_rank: &'static str,
    local_size: &'static [&'static str],
    /// Together these tell the job from others. Each is the same on all of its hosts.
    job: &'static [&'static str],
}

const TORCHRUN: LauncherVars = LauncherVars {
    rank: "RANK",
    size: &["WORLD_SIZE"],
    local_rank: "LOCAL_RANK",
    local_size: &["LOCAL_WORLD_SIZE"],
    job: &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"],
};
const OPEN_MPI: LauncherVars = LauncherVars {
    rank: "OMPI_COMM_WORLD_RANK",
    size: &["OMPI_COMM_WORLD_SIZE"],
    local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
    local_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
    job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"],
};
const MPICH: LauncherVars = LauncherVars {
    rank: "PMI_RANK",
    size: &["PMI_SIZE"],
    local_rank: "MPI_LOCALRANKID",
    local_size: &["MPI_LOCALNRANKS"],
    job: &["PMI_JOBID", "PMI_KVSNAME"],
};
/// `mpiexec -pmi-port`. It sets no size, so the user must.
const MPICH_BY_PORT: LauncherVars = LauncherVars { rank: "PMI_ID", ..MPICH };
const SLURM: LauncherVars = LauncherVars {
    rank: "SLURM_PROCID",
    size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"],
    local_rank: "SLURM_LOCALID",
    // SLURM_NTASKS_PER_NODE is only what was asked for, and for the whole job.
    local_size: &["SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"],
    job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
};

const NO_MPI_LAUNCHER: &str = "the ranks were not started by mpirun or srun";

/// Slurm numbers a batch script and an interactive shell as steps from here on.
const FIRST_SPECIAL_SLURM_STEP: u64 = 0xffff_fff0;

/// A process's variables. An empty one counts as not set.
pub struct Environment<'a> {
    variable: &'a dyn Fn(&str) -> Option<OsString>,
    /// The process and its ancestors.
    lineage: &'a dyn Fn() -> Vec<Process>,
}

/// This process's own.
pub const ENVIRONMENT: Environment = Environment { variable: &|name| env::var_os(name), lineage: &lineage };

/// What the launcher says of this process.
#[derive(Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Launch {
    pub rank: usize,
    pub size: usize,
    pub local_rank: Option<usize>,
    pub local_size: Option<usize>,
    pub bootstrap: Bootstrap,
}

/// How the launcher's ranks are to find each other.
#[derive(Debug, PartialEq)]
pub enum Bootstrap {
    /// Through a local socket.
    Host,
    /// In a shared folder.
    Folder(PathBuf),
    /// Through MPI.
    Mpi {
        /// Whether even the ranks of one host keep to it.
        forced: bool,
    },
}

impl Environment<'_> {
    fn value(&self, name: &str) -> Option<OsString> {
        (self.variable)(name).filter(|value| !value.is_empty())
    }

    fn text(&self, name: &str) -> Option<String> {
        self.value(name).map(|value| value.into_string().unwrap_or_else(|value| format!("{value:?}")))
    }

    fn has(&self, name: &str) -> bool {
        self.text(name).is_some()
    }

    /// The first of `names` that is set, and its value.
    fn first_set<'n>(&self, names: &[&'n str]) -> Option<(&'n str, String)> {
        names.iter().find_map(|&name| Some((name, self.text(name)?)))
    }

    fn number(&self, names: &[&str]) -> Result<Option<usize>> {
        let Some((name, value)) = self.first_set(names) else { return Ok(None) };
        let refuse = |_| Error::invalid(format!("{name} must be a whole number, not {value:?}"));
        value.trim().parse().map(Some).map_err(refuse)
    }

    /// A variable that turns something on. Unset, it is off.
    pub fn switch(&self, name: &str) -> Result<bool> {
        let value = self.text(name).unwrap_or_default();
        match &*value.trim().to_ascii_lowercase() {
            "1" | "true" | "yes" | "on" => Ok(true),
            "" | "0" | "false" | "no" | "off" => Ok(false),
            _ => Err(Error::invalid(format!("{name} must be 1 or 0, not {value:?}"))),
        }
    }

    /// A batch script and salloc's shell have a task's variables, but are alone.
    fn is_slurm_task(&self) -> bool {
        let is_step = match self.text("SLURM_STEP_ID").or_else(|| self.text("SLURM_STEPID")) {
            Some(step) => step.trim().parse().is_ok_and(|step: u64| step < FIRST_SPECIAL_SLURM_STEP),
            None => self.text("ENVIRONMENT").is_none_or(|kind| kind != "BATCH"),
        };
        self.has(SLURM.rank) && is_step
    }

    /// Launchers nest, as torchrun under srun does, so the innermost come first.
    fn family(&self) -> Option<&'static LauncherVars> {
        // `srun --mpi=pmi2` sets PMI_RANK too, but only its own variables tell the hosts.
        let is_srun = self.is_slurm_task()
            && !self.has(MPICH.local_rank)
            && self.text(MPICH.rank) == self.text(SLURM.rank)
            && self.text("PMI_SIZE") == self.text("SLURM_STEP_NUM_TASKS");
        let outer = [&OPEN_MPI, &MPICH, &MPICH_BY_PORT, &SLURM].into_iter().find(|&family| match *family {
            SLURM => self.is_slurm_task(),
            MPICH => self.has(family.rank) && !is_srun,
            _ => self.has(family.rank),
        });
        let is_innermost = self.has(TORCHRUN.rank) && !outer.is_some_and(|outer| self.inherits_rank(outer));
        if is_innermost { Some(&TORCHRUN) } else { outer }
    }

    /// Whether `RANK` was set before `outer` started its tasks, as by a container, and not by one of them.
    /// The rank's value must not decide, since all ranks must come to one answer.
    fn inherits_rank(&self, outer: &LauncherVars) -> bool {
        let size_of = |family: &LauncherVars| self.number(family.size).ok().flatten();
        let untold = if *outer == MPICH_BY_PORT { usize::MAX } else { 1 };
        let (world, tasks) = (size_of(&TORCHRUN).unwrap_or(1), size_of(outer).unwrap_or(untold));
        let had_it = |process: &Process| {
            [TORCHRUN.rank, TORCHRUN.size[0], TORCHRUN.local_size[0], "TORCHELASTIC_RUN_ID"].iter().all(
                |name| process.variable(name).filter(|value| !value.is_empty()) == self.text(name).as_deref(),
            )
        };
        let (within, launcher) = self.ancestry(outer);
        match within.last() {
            Some(task) if !had_it(task) => false,
            // A launcher's only task may start ranks, one of which is given the inherited number again.
            _ if launcher.as_ref().is_some_and(had_it) => tasks > 1 || within.len() == 1,
            // Launchers also forward variables. A RANK that numbers processes comes with LOCAL_RANK, and one
            // that numbers hosts does not.
            _ => tasks > 1 && (world == 1 || world <= tasks && !self.has(TORCHRUN.local_rank)),
        }
    }

    /// The processes from this one up to the task that `family`'s launcher started, and that launcher.
    fn ancestry(&self, family: &LauncherVars) -> (Vec<Process>, Option<Process>) {
        let (mut within, rank) = ((self.lineage)(), self.text(family.rank));
        let is_within = |process: &&Process| process.variable(family.rank) == rank.as_deref();
        // This process may have set the variable itself, or overwritten its list with a title.
        let depth = 1 + within.iter().skip(1).take_while(is_within).count();
        let launcher = within.drain(depth.min(within.len())..).next();
        within.retain(|process| is_within(&process));
        (within, launcher)
    }

    /// The process id of the launcher on this host.
    pub fn launcher(&self) -> Option<u32> {
        Some(self.ancestry(self.family()?).1?.id)
    }

    /// Slurm lists the tasks of all nodes, as in `2(x3),1`.
    fn slurm_local_size(&self) -> Result<Option<usize>> {
        let Some((name, list)) = self.first_set(SLURM.local_size) else { return Ok(None) };
        let own = self.number(&["SLURM_NODEID"])?.unwrap_or(0);
        let find = |mut node: usize| {
            for run in list.split(',') {
                let (tasks, nodes) =
                    run.strip_suffix(')').and_then(|run| run.split_once("(x")).unwrap_or((run, "1"));
                match node.checked_sub(nodes.parse().ok()?) {
                    Some(later) => node = later,
                    None => return tasks.parse().ok(),
                }
            }
            None
        };
        let refuse =
            || Error::invalid(format!("{name} is {list:?}, which does not give the tasks of node {own}"));
        find(own).map(Some).ok_or_else(refuse)
    }

    /// `None` if no launcher started this process.
    pub fn launch(&self) -> Result<Option<Launch>> {
        let (family, forced) = (self.family(), self.switch("COC_FORCE_MPI")?);
        let process = self.process()?;
        if process.is_none_or(|(_, size)| size == 1) {
            self.check_alone(family)?;
        }
        let (family, (rank, size)) = match (family, process) {
            (Some(family), Some(process)) => (family, process),
            (Some(&MPICH_BY_PORT), None) => {
                return Err(Error::invalid(
                    "PMI_ID is set, but PMI_SIZE is not: with -pmi-port, mpiexec does not tell the number of ranks. \
                     Leave that option out, or add `-genv PMI_SIZE N`",
                ));
            }
            (Some(family), None) => return Err(half_set(family.rank, &family.size.join(" or "))),
            (None, _) if forced => {
                return Err(Error::setup(format!("COC_FORCE_MPI is set, but {NO_MPI_LAUNCHER}")));
            }
            (None, _) => return Ok(None),
        };
        if rank >= size {
            let name = family.size.iter().find(|name| self.has(name)).unwrap_or(&family.size[0]);
            return Err(Error::invalid(format!(
                "{} is {rank} and {name} is {size}, but there is no rank {rank} in a domain of {size}",
                family.rank
            )));
        }
        let local_rank = self.number(&[family.local_rank])?;
        let local_size = self.local_size(family)?.map(|local_size| local_size.min(size));
        let bootstrap = self.bootstrap(family, size, local_size, forced)?;
        Ok(Some(Launch { rank, size, local_rank, local_size, bootstrap }))
    }

    /// Before a process runs as one rank: fails if a launcher within `own`, or any without one, has left
    /// only some of its variables.
    fn check_alone(&self, own: Option<&LauncherVars>) -> Result<()> {
        // Slurm's other variables describe the allocation, and are set in shells too.
        let step =
            LauncherVars { size: &SLURM.size[..1], local_rank: SLURM.size[0], local_size: &[], ..SLURM };
        let families = [&TORCHRUN, &OPEN_MPI, &MPICH, &step].into_iter();
        for family in
            families.take_while(|&family| Some(family) != own).filter(|family| !self.has(family.rank))
        {
            let mut names = family.size.iter().chain([&family.local_rank]).chain(family.local_size);
            let is_by_port = *family == MPICH && self.has(MPICH_BY_PORT.rank);
            if let Some(name) = names.find(|name| self.has(name))
                && !is_by_port
                && self.number(family.size)? != Some(1)
            {
                return Err(half_set(name, family.rank));
            }
        }
        let mut steps =
            ["SLURM_STEP_ID", "SLURM_STEPID"].into_iter().filter_map(|name| Some((name, self.text(name)?)));
        match steps.find(|(_, step)| step.trim().parse::<i64>().is_err()) {
            Some((name, step)) => Err(Error::invalid(format!("{name} must be a whole number, not {step:?}"))),
            None => Ok(()),
        }
    }

    fn local_size(&self, family: &LauncherVars) -> Result<Option<usize>> {
        match if *family == SLURM { self.slurm_local_size() } else { self.number(family.local_size) }? {
            Some(0) => Err(Error::invalid(format!("{} must be at least 1", family.local_size[0]))),
            local_size => Ok(local_size),
        }
    }

    /// This process's number on its host, and the job's processes there, whichever domains they are in.
    pub fn place_on_host(&self) -> Result<(Option<usize>, usize)> {
        let Some(family) = self.family() else { return Ok((None, 1)) };
        Ok((self.number(&[family.local_rank])?, self.local_size(family)?.unwrap_or(1)))
    }

    /// This process's number in its job, and the job's size.
    pub fn process(&self) -> Result<Option<(usize, usize)>> {
        let Some(family) = self.family() else { return Ok(None) };
        Ok(self.number(&[family.rank])?.zip(self.number(family.size)?))
    }

    fn bootstrap(
        &self,
        family: &LauncherVars,
        size: usize,
        local_size: Option<usize>,
        forced: bool,
    ) -> Result<Bootstrap> {
        let (is_surely_on_one_host, local_size) = (local_size == Some(size), local_size.unwrap_or(size));
        let no_mpi = match *family {
            _ if !cfg!(feature = "mpi") => Some("this build lacks the feature `mpi`"),
            TORCHRUN => Some(NO_MPI_LAUNCHER),
            SLURM if !self.has("PMIX_RANK") && !self.has("PMI_RANK") => {
                Some("srun was not given `--mpi=pmix`")
            }
            _ => None,
        };
        let on_one_host = local_size >= size;
        match (self.folder(), no_mpi) {
            (_, Some(reason)) if forced => Err(Error::setup(format!("COC_FORCE_MPI is set, but {reason}"))),
            _ if forced => Ok(Bootstrap::Mpi { forced }),
            // Jobs on different hosts may have one id, such as 127.0.0.1:29500, and would mix in a folder.
            _ if is_surely_on_one_host => Ok(Bootstrap::Host),
            (Some(_), _) if !on_one_host && self.job_id().is_empty() => Err(Error::setup(
                "this launcher does not name its job, so jobs that share COC_RENDEZVOUS_DIR could mix: set COC_JOB_ID",
            )),
            (Some(folder), _) => Ok(Bootstrap::Folder(folder)),
            (None, _) if on_one_host => Ok(Bootstrap::Host),
            (None, None) => Ok(Bootstrap::Mpi { forced }),
            (None, Some(reason)) => Err(Error::setup(format!(
                "only {local_size} of the {size} ranks are on this host. Several hosts need COC_RENDEZVOUS_DIR, \
                 a folder that they share, or MPI, but {reason}"
            ))),
        }
    }

    /// The folder that the hosts share, if the user named one.
    pub fn folder(&self) -> Option<PathBuf> {
        self.value("COC_RENDEZVOUS_DIR").map(PathBuf::from)
    }

    /// What keeps two jobs apart.
    pub fn job_id(&self) -> String {
        self.text("COC_JOB_ID").unwrap_or_else(|| {
            let names = self.family().map_or(&[][..], |family| family.job);
            // MASTER_ADDR alone is no id, since all jobs of a host have the same.
            if !names.iter().any(|&name| name != "MASTER_ADDR" && self.has(name)) {
                return String::new();
            }
            names.iter().filter_map(|name| self.text(name)).collect::<Vec<_>>().join("/")
        })
    }

    /// The same for ranks on one host. MPICH gives no id, but starts them all from one process.
    pub fn local_job_id(&self) -> String {
        match self.job_id() {
            job if job.is_empty() && (self.has("PMI_FD") || self.has("PMI_PORT")) => {
                let family = if self.has(MPICH.rank) { &MPICH } else { &MPICH_BY_PORT };
                self.ancestry(family).1.map(|launcher| launcher.id.to_string()).unwrap_or_default()
            }
            job => job,
        }
    }
}

fn half_set(present: &str, absent: &str) -> Error {
    Error::invalid(format!("{present} is set, but {absent} is not"))
}
