//! What else goes on in a rank's process: forks, pauses, and settings of the calling thread.

use std::time::Duration;
use std::{fs, thread};

use coc_ops::{Backend, Context, Domain};
use rustix::process::Signal;
use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};

use crate::job::{Job, NEVER, Process, checked_sum, join, join_domain, pause, say, setting, until};
use crate::meeting::{WAYS, await_seated};
use crate::sockets::meeting_sockets;

/// Forks, once the test resumes this rank, a child that lives until the test ends.
fn fork_when_told() {
    pause();
    // SAFETY: the child makes only system calls.
    unsafe {
        if libc::fork() == 0 {
            let mut hang_up = libc::pollfd { fd: libc::STDIN_FILENO, events: 0, revents: 0 };
            libc::poll(&raw mut hang_up, 1, 300_000);
            libc::_exit(0);
        }
    }
    say("forked");
}

fn make_fork(rank: &mut Process) {
    rank.expect(&["paused"]);
    rank.resume();
    rank.expect(&["forked"]);
}

#[test]
fn a_child_forked_during_a_join_does_not_keep_the_name() {
    let job = Job::new(|| {
        let (rank, timeout) = (setting("RANK").unwrap(), Duration::from_secs(30));
        if rank == 0 {
            thread::spawn(fork_when_told);
        }
        (0..2).try_for_each(|number| {
            let process = setting("JOB_SIZE").map(|size| (rank, size));
            checked_sum(
                &join_domain(Domain::on_host_in_job("tp", rank, 2, process, "")?, timeout)?,
                number,
                4,
            )
        })
    });
    // In the larger job, rank 0 holds a claim while it waits, and does not listen yet.
    for size in ["2", "4"] {
        let start = |rank| Process::start(job.command(rank, 2).env("JOB_SIZE", size));
        let mut host = start(0);
        until(|| meeting_sockets(&host).pop());
        make_fork(&mut host);
        [start(1), host].iter().for_each(Process::expect_ok);
    }
}

#[test]
fn a_child_forked_during_a_join_does_not_hide_its_parents_death() {
    for (start, victim) in WAYS.into_iter().flat_map(|start| [(start, 0), (start, 1)]) {
        let job = Job::new(|| {
            thread::spawn(fork_when_told);
            join(Duration::from_secs(30)).map(drop)
        });
        let mut ranks = [0, 1].map(|rank| start(&job, rank, 3));
        await_seated(&job, &ranks[0], 2);
        make_fork(&mut ranks[victim]);
        // They have met once both have looked again.
        thread::sleep(Duration::from_secs(1));
        ranks[victim].signal(Signal::KILL);
        ranks[1 - victim].expect(&["paused"]);
        ranks[1 - victim].expect(&["setup:", &format!("rank {victim} died during the set-up")]);
    }
}

#[test]
fn a_job_that_is_stopped_while_it_joins_goes_on() {
    const TIMEOUT: Duration = Duration::from_secs(5);
    let rank_main = || {
        pause();
        let (rank, process) = (setting("RANK").unwrap(), setting("JOB_SIZE"));
        let domain = match process {
            Some(size) => Domain::on_host_in_job("tp", rank, 3, Some((rank, size)), "")?,
            None => Domain::from_env()?,
        };
        checked_sum(&join_domain(domain, TIMEOUT)?, 1, 4)
    };
    let on_host_in_job = |job: &Job, rank, size| Process::start(job.command(rank, size).env("JOB_SIZE", "6"));
    let mut jobs = [WAYS[0], WAYS[1], on_host_in_job].map(|start| {
        let job = Job::new(rank_main);
        let mut ranks = [0, 1, 2].map(|rank| start(&job, rank, 3));
        ranks.iter().for_each(|rank| rank.expect(&["paused"]));
        ranks[..2].iter_mut().for_each(Process::resume);
        thread::sleep(Duration::from_millis(300));
        ranks.iter().for_each(|rank| rank.signal(Signal::STOP));
        (job, ranks)
    });
    thread::sleep(TIMEOUT);
    for (_, ranks) in &mut jobs {
        ranks.iter().for_each(|rank| rank.signal(Signal::CONT));
        thread::sleep(Duration::from_millis(100));
        ranks[2].resume();
        ranks.iter().for_each(Process::expect_ok);
    }
}

/// The cores of each of this process's compute workers.
fn workers() -> Vec<CpuSet> {
    let threads = || fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().path());
    let name = |path: &std::path::PathBuf| fs::read_to_string(path.join("comm")).unwrap_or_default();
    // A thread has its creator's name until it runs.
    let own = name(&"/proc/thread-self".into());
    until(|| (threads().filter(|path| name(path) == own).count() == 1).then_some(()));
    let workers = threads().filter(|path| name(path).starts_with("coc-compute"));
    let id = |path: std::path::PathBuf| Pid::from_raw(path.file_name()?.to_str()?.parse().ok()?);
    workers.map(|path| sched_getaffinity(id(path)).unwrap()).collect()
}

fn first_core(cores: &CpuSet) -> CpuSet {
    let mut first = CpuSet::new();
    first.set((0..).find(|&core| cores.is_set(core)).unwrap());
    first
}

#[test]
fn a_pinned_caller_does_not_shrink_the_pool_but_a_pinned_process_does() {
    let job = Job::new(|| {
        let (given, cores) =
            (sched_getaffinity(None).unwrap(), thread::available_parallelism().unwrap().get());
        let main_thread = Some(rustix::process::getpid());
        let by_openmp = std::env::var_os("OMP_PROC_BIND").is_some();
        if by_openmp {
            // SAFETY: loading GCC's OpenMP only reads its variables and pins this thread.
            std::mem::forget(unsafe { libloading::Library::new("libgomp.so.1") }.unwrap());
            // An interpreter loads it on the main thread.
            sched_setaffinity(main_thread, &sched_getaffinity(None).unwrap()).unwrap();
        } else {
            sched_setaffinity(None, &first_core(&given)).unwrap();
        }
        let pinned = sched_getaffinity(None).unwrap();
        assert_eq!(pinned.count(), 1);
        let builder = Context::builder().backend(Backend::Cpu);
        let ctx = builder.clone().join(Domain::from_env()?)?;
        assert_eq!(workers(), vec![given; cores - 1]);
        assert_eq!(sched_getaffinity(None).unwrap(), pinned);
        drop(ctx);
        if !by_openmp {
            until(|| workers().is_empty().then_some(()));
            sched_setaffinity(main_thread, &pinned).unwrap();
            let _ctx = builder.threads(2).join(Domain::from_env()?)?;
            assert_eq!(workers(), [pinned]);
        }
        Ok(())
    });
    // With one test thread the test would run on the main one.
    let start = |variables: &[(&str, &str)]| {
        Process::start(job.under(&[]).env("RUST_TEST_THREADS", "2").envs(variables.iter().copied()))
    };
    start(&[]).expect_ok();
    start(&[("OMP_PROC_BIND", "close")]).expect_ok();
}

#[test]
fn unbound_ranks_divide_the_cores() {
    let job = Job::new(|| {
        let _ctx = Context::builder().backend(Backend::Cpu).timeout(NEVER).join(Domain::from_env()?)?;
        assert_eq!(workers().len() + 1, (thread::available_parallelism().unwrap().get() / 2).max(1));
        Ok(())
    });
    let ranks = [0, 1].map(|rank| Process::start(job.command(rank, 2).env("RUST_TEST_THREADS", "2")));
    ranks.iter().for_each(Process::expect_ok);
}
