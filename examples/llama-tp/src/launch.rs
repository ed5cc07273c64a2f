//! Starts the ranks as processes, in the way of torchrun, and ends them all if one fails.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result, anyhow};

const POLL: Duration = Duration::from_millis(50);
/// Time for the other ranks to say what they saw, once one has failed. A paused job counts no polls.
const GRACE_POLLS: usize = 40;

/// The ranks still running. Dropping it kills them.
struct Ranks(Vec<(usize, Child)>);

impl Drop for Ranks {
    fn drop(&mut self) {
        for (_, child) in &mut self.0 {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// Runs this same command line once for each rank, and waits for them.
pub fn run_ranks(size: usize) -> Result<()> {
    let job = format!("llama-tp-{:016x}", getrandom::u64()?);
    let mut ranks = Ranks(Vec::new());
    for rank in 0..size {
        ranks.0.push((rank, start(&job, rank, size).with_context(|| format!("cannot start rank {rank}"))?));
    }
    let (mut failures, mut polls_since_failure) = (Vec::new(), 0);
    while !ranks.0.is_empty() && polls_since_failure < GRACE_POLLS {
        thread::sleep(POLL);
        polls_since_failure += usize::from(!failures.is_empty());
        for index in (0..ranks.0.len()).rev() {
            let Some(status) = ranks.0[index].1.try_wait()? else { continue };
            let (rank, _) = ranks.0.remove(index);
            if !status.success() {
                failures.push((rank, status));
            }
        }
    }
    // A rank that a signal ended could not speak for itself; the others have printed their errors.
    match failures.iter().find(|(_, status)| status.code().is_none()) {
        Some((rank, status)) => Err(anyhow!("rank {rank} was ended by {status}")),
        None if failures.is_empty() => Ok(()),
        None => Err(anyhow!("{} of {size} ranks failed", failures.len())),
    }
}

fn start(job: &str, rank: usize, size: usize) -> io::Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env("COC_JOB_ID", job);
    command.envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())));
    command.envs(["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, size.to_string())));
    // No rank outlives this process, however it ends.
    let end_with_parent =
        || Ok(rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?);
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(end_with_parent) }.spawn()
}
