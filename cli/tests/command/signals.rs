//! No rank outlives `coc`, and `coc` outlives no rank for long.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

/// A benchmark that would run for days, with the processes of its ranks.
struct Endless {
    coc: Child,
    ranks: Vec<Pid>,
}

fn until(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A dead process has no memory, even before it is reaped.
fn has_joined(rank: Pid) -> bool {
    fs::read_to_string(format!("/proc/{}/maps", rank.as_raw_pid()))
        .is_ok_and(|maps| maps.contains("memfd:coc-ops"))
}

impl Endless {
    fn start(timeout: &str) -> Self {
        let flags =
            "bench --backend cpu --world-size 3 --op matmul_all_reduce --shape 2x2x2 --iters 1000000000000";
        let mut command = Command::new(env!("CARGO_BIN_EXE_coc"));
        command.args(flags.split(' ')).args(["--timeout", timeout]).process_group(0);
        let default_ctrl_c = || {
            // SAFETY: this only undoes what a shell does to a job in the background.
            unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
            Ok(())
        };
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(default_ctrl_c) };
        let coc = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let (list, mut run) =
            (format!("/proc/{0}/task/{0}/children", coc.id()), Self { coc, ranks: Vec::new() });
        until(|| {
            let children = fs::read_to_string(&list).unwrap();
            run.ranks =
                children.split_whitespace().flat_map(|id| Pid::from_raw(id.parse().unwrap())).collect();
            run.ranks.len() == 3 && run.ranks.iter().all(|&rank| has_joined(rank))
        });
        run
    }

    /// Waits until `coc` and all ranks are gone. Returns its exit status and all their messages.
    fn end(mut self) -> (Option<i32>, String) {
        until(|| self.coc.try_wait().unwrap().is_some() && !self.ranks.iter().any(|&rank| has_joined(rank)));
        let mut messages = String::new();
        self.coc.stderr.take().unwrap().read_to_string(&mut messages).unwrap();
        (self.coc.wait().unwrap().code(), messages)
    }
}

impl Drop for Endless {
    fn drop(&mut self) {
        let _ = self.coc.kill();
        let _ = self.coc.wait();
    }
}

#[test]
fn ctrl_c_leaves_no_rank_behind() {
    let run = Endless::start("86400");
    kill_process_group(Pid::from_child(&run.coc), Signal::INT).unwrap();
    assert_ne!(run.end().0, Some(0));
}

#[test]
fn the_death_of_coc_alone_leaves_no_rank_behind() {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let run = Endless::start("86400");
        kill_process(Pid::from_child(&run.coc), signal).unwrap();
        assert_ne!(run.end().0, Some(0));
    }
}

#[test]
fn a_killed_rank_is_named_whatever_the_timeout() {
    for victim in [0, 2] {
        let run = Endless::start("86400");
        kill_process(run.ranks[victim], Signal::KILL).unwrap();
        let (status, messages) = run.end();
        assert_eq!(status, Some(1));
        assert!(messages.matches(&format!("rank {victim} died")).count() >= 3, "{messages}");
    }
}

#[test]
fn a_job_that_is_paused_for_longer_than_the_timeout_goes_on() {
    let mut run = Endless::start("3");
    let group = Pid::from_child(&run.coc);
    kill_process_group(group, Signal::STOP).unwrap();
    thread::sleep(Duration::from_millis(3500));
    kill_process_group(group, Signal::CONT).unwrap();
    thread::sleep(Duration::from_secs(1));
    assert!(run.coc.try_wait().unwrap().is_none() && run.ranks.iter().all(|&rank| has_joined(rank)));
}

#[test]
fn a_frozen_rank_is_named_and_then_ended() {
    let run = Endless::start("3");
    kill_process(run.ranks[1], Signal::STOP).unwrap();
    let (status, messages) = run.end();
    assert_eq!(status, Some(1));
    assert!(messages.contains("timed out: rank 1 did not"), "{messages}");
}
