//! Starting the ranks, and joining as one of them.

use std::env;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context as _, Result};
use coc_core::wait::Backoff;
use coc_ops::__private::{available_memory, random_token};
use coc_ops::{Backend, Context, ContextBuilder, Domain, Error, ErrorKind, Reduction};

use crate::args::Common;
use crate::report::{self, Status, bad_input};

const STARTED_BY_COC: &str = "COC_STARTED_BY_COC";
pub const DEFAULT_SIZE: usize = 2;
/// The parent looks at its children seldom, so that it takes no time from ranks that are being timed.
const POLL: Backoff = Backoff::every(Duration::from_millis(5));
/// After one rank has failed, the others have this long to report it themselves.
const GRACE: Duration = Duration::from_secs(3);

/// The ranks of this run, and whether this process is one of them.
pub struct Ranks<'a> {
    common: &'a Common,
    pub size: usize,
    timeout: Duration,
    launched: bool,
    /// The ranks that share this host's memory.
    pub local_size: usize,
}

impl<'a> Ranks<'a> {
    /// The size is the launcher's, the flag's or the case file's, all of which must agree.
    pub fn new(common: &'a Common, case_file: Option<(String, usize)>) -> Result<Self> {
        // A launcher's only task, as under `srun -n 1`, can start the ranks that it is asked for.
        let wants_several = common.world_size.or(case_file.as_ref().map(|(_, size)| *size)) > Some(1);
        let domain = Domain::from_launcher()?.filter(|domain| domain.size() > 1 || !wants_several);
        let launcher = domain.as_ref().map(|domain| ("the launcher".to_owned(), domain.size()));
        let launched = launcher.is_some();
        let flag = common.world_size.map(|size| ("--world-size".to_owned(), size));
        let mut sources = [launcher, flag, case_file].into_iter().flatten();
        let (first, size) = sources.next().unwrap_or((String::new(), DEFAULT_SIZE));
        if let Some((other, other_size)) = sources.find(|(_, other_size)| *other_size != size) {
            return Err(bad_input(format!("{first} gives {size} ranks, but {other} has {other_size}")));
        }
        let local_size = domain.and_then(|domain| domain.ranks_on_host()).unwrap_or(size);
        Ok(Self { common, size, timeout: common.timeout()?, launched, local_size })
    }

    /// Refuses `what` at once if this host cannot give each of its ranks `bytes`. Linux would grant
    /// the allocation, and then kill a rank when it touched the pages.
    pub fn check_memory(&self, what: impl std::fmt::Display, bytes: u128) -> Result<()> {
        // The process that started us has asked already, before any rank took its share.
        let needed = if env::var_os(STARTED_BY_COC).is_some() { 0 } else { bytes * self.local_size as u128 };
        let gib = |bytes: u128| bytes as f64 / f64::from(1 << 30);
        match available_memory().map(u128::from) {
            Some(free) if needed > free => Err(bad_input(format!(
                "{what} is too large for memory: it needs about {:.1} GiB, but {:.1} GiB are available",
                gib(needed),
                gib(free)
            ))),
            _ => Ok(()),
        }
    }

    /// If this process is a rank, it joins the domain `name` and runs `rank_main`. Otherwise it starts this same
    /// command once for each rank.
    pub fn run(
        &self,
        name: &str,
        checked: bool,
        rank_main: impl FnOnce(Context) -> Result<Status>,
    ) -> Result<Status> {
        if self.launched || self.size == 1 {
            let ctx = self.join(name, self.common.reduction, checked)?;
            describe_backend(&ctx);
            return rank_main(ctx);
        }
        // It may own a whole case file, which this process no longer needs.
        drop(rank_main);
        let job = random_token();
        let mut children = Children(Vec::new());
        for rank in 0..self.size {
            let child =
                self.start(rank, &job).with_context(|| format!("rank {rank} could not be started"))?;
            children.0.push(Some(child));
        }
        children.wait()
    }

    fn start(&self, rank: usize, job: &str) -> std::io::Result<Child> {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).stdin(Stdio::null());
        command.env("COC_JOB_ID", job).env(STARTED_BY_COC, "1");
        command.envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())));
        command.envs(["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, self.size.to_string())));
        end_with_this_process(&mut command);
        command.spawn()
    }

    /// What the flags ask of a context.
    pub fn builder(&self) -> ContextBuilder {
        let builder = Context::builder().backend(self.common.backend).timeout(self.timeout);
        self.common.threads.map_or(builder.clone(), |threads| builder.threads(threads))
    }

    /// Joins the domain `name` as this process's rank.
    pub fn join(&self, name: &str, reduction: Option<Reduction>, checked: bool) -> Result<Context> {
        let builder = self.builder().reduction(reduction.unwrap_or_default()).checked(checked);
        Ok(builder.bind_to_numa(true).join(Domain::from_env()?.named(name)?)?)
    }
}

/// Says where this rank runs and, on rank 0, what `auto` passed over and whether the backend is a stand-in.
fn describe_backend(ctx: &Context) {
    if let Some(binding) = ctx.numa_binding() {
        report::note(format_args!("rank {}: {binding}", ctx.rank()));
    }
    if ctx.rank() != 0 {
        return;
    }
    for (backend, reason) in ctx.passed_over() {
        report::note(format_args!("not using {backend}: {reason}"));
    }
    if ctx.backend() != Backend::Cpu && ctx.backend().info().is_ok_and(|info| info.stand_in) {
        report::note(format_args!(
            "the {} libraries are stand-ins: no hardware is tested, and timings mean nothing",
            ctx.backend()
        ));
    }
}

/// Has the kernel kill the child when this process ends, however that happens.
#[cfg(target_os = "linux")]
fn end_with_this_process(command: &mut Command) {
    use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
    use std::os::unix::process::CommandExt;

    let parent = getpid();
    let in_child = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() == Some(parent) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
    };
    // SAFETY: the closure makes two system calls and allocates nothing, as a forked child must.
    unsafe { command.pre_exec(in_child) };
}

#[cfg(not(target_os = "linux"))]
fn end_with_this_process(_: &mut Command) {}

/// The ranks that are still running, by rank. They are killed on drop.
struct Children(Vec<Option<Child>>);

impl Children {
    /// The status of the first rank to fail.
    fn wait(&mut self) -> Result<Status> {
        let mut failure = None;
        POLL.poll_for(Duration::MAX, |_| Ok(self.reap(&mut failure)? || failure.is_some()))?;
        let all_ended = POLL.poll_for(GRACE, |_| self.reap(&mut failure))?;
        let Some((rank, status)) = failure else { return Ok(Status::Success) };
        if !all_ended {
            report::note(format_args!("error: rank {rank} failed; ending the ranks that are still running"));
        }
        Ok(status)
    }

    /// Collects the ranks that have exited, notes any `failure` among them, and says whether all have.
    fn reap(&mut self, failure: &mut Option<(usize, Status)>) -> coc_ops::Result<bool> {
        for (rank, slot) in self.0.iter_mut().enumerate() {
            let exit = slot.as_mut().map_or(Ok(None), Child::try_wait);
            let Some(exit) = exit.map_err(|error| Error::new(ErrorKind::Io, error.to_string()))? else {
                continue;
            };
            *slot = None;
            let status = status_of(rank, exit);
            // Bad input on one rank shows as a plain failure on the others, so it takes precedence.
            if status != Status::Success && (failure.is_none() || status == Status::BadInput) {
                *failure = Some((rank, status));
            }
        }
        Ok(self.0.iter().all(Option::is_none))
    }
}

fn status_of(rank: usize, exit: ExitStatus) -> Status {
    let known = [Status::Success, Status::Failed, Status::BadInput, Status::Unsupported];
    known.into_iter().find(|&status| exit.code() == Some(status as i32)).unwrap_or_else(|| {
        report::note(format_args!("error: rank {rank} died ({exit})"));
        Status::Failed
    })
}

impl Drop for Children {
    fn drop(&mut self) {
        for child in self.0.iter_mut().flatten() {
            // Either fails only if the child has ended already.
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
