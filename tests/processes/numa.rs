//! The cores and the memory policy that ranks really have, on a host that is described as two NUMA nodes.

#[path = "../support/two_nodes.rs"]
mod two_nodes;

use std::ffi::c_long;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io, thread};

use coc_ops::{Backend, Context, Domain, Result};
use rustix::thread::{CpuSet, gettid, sched_setaffinity, set_no_new_privs};

use crate::job::{Job, Process, checked_sum, pause, say, setting, until};
use two_nodes::TwoNodes;

const BOTH: &[usize] = &[0, 1];

/// Joins, says this thread's id and its binding, and waits to be looked at.
fn join_and_pause(domain: Domain) -> Result<()> {
    let builder = Context::builder().backend(Backend::Cpu);
    let ctx = if setting("UNASKED").is_some() { builder } else { builder.bind_to_numa(true) }.join(domain)?;
    checked_sum(&ctx, 1, 4)?;
    let (rank, thread) = (ctx.rank(), gettid().as_raw_pid());
    say(format_args!("{rank};{thread};{}", ctx.numa_binding().unwrap_or("none")));
    io::stdin().read_line(&mut String::new()).unwrap();
    Ok(())
}

/// Checks the next rank that speaks in `process`. By rank, `expected` has its nodes, its policy, and part of its line.
#[track_caller]
fn expect(host: &TwoNodes, process: &Process, expected: &[(&[usize], &str, &str)]) {
    let line = process.hear();
    let [rank, thread, binding] = line.split(';').collect::<Vec<_>>()[..] else { panic!("{line}") };
    let (nodes, policy, words) = expected[rank.parse::<usize>().unwrap()];
    let found = host.binding_of(format!("/proc/{thread}"));
    assert!(found.0 == nodes && found.1.starts_with(policy) && binding.contains(words), "{found:?}: {line}");
}

/// Starts a rank for each of `expected`, on both nodes unless `configure` narrows that.
#[track_caller]
fn check(job: &Job, configure: impl Fn(&TwoNodes, usize, &mut Command), expected: &[(&[usize], &str, &str)]) {
    let host = TwoNodes::new("0");
    let ranks = Vec::from_iter((0..expected.len()).map(|rank| {
        let mut command = job.command(rank, expected.len());
        configure(&host, rank, host.host(&mut command, BOTH));
        Process::start(&mut command)
    }));
    ranks.iter().for_each(|rank| expect(&host, rank, expected));
}

const ON_NODE_0: (&[usize], &str, &str) = (&[0], "prefer:0", "memory on node 0");
const ON_NODE_1: (&[usize], &str, &str) = (&[1], "default", "1 thread on node 1");

#[test]
fn each_rank_gets_a_node_but_only_if_it_asks() {
    let job = Job::new(|| join_and_pause(Domain::from_env()?));
    check(&job, |_, _, _| (), &[ON_NODE_0, ON_NODE_1]);
    check(&job, |_, _, _| (), &[ON_NODE_0, ON_NODE_0, ON_NODE_1, ON_NODE_1]);
    check(&job, |_, _, command| _ = command.env("UNASKED", "1"), &[(BOTH, "default", "none"); 2]);
    let is_off = (BOTH, "default", "not bound: COC_NO_BIND is set");
    check(&job, |_, _, command| _ = command.env("COC_NO_BIND", "1"), &[is_off; 2]);
}

#[test]
fn a_launchers_binding_and_a_users_memory_policy_stay() {
    let job = Job::new(|| join_and_pause(Domain::from_env()?));
    check(&job, |host, rank, command| _ = host.host(command, &[1 - rank]), &[ON_NODE_1, ON_NODE_0]);
    check(&job, |host, _, command| _ = host.host(command, &[0]), &[ON_NODE_0; 2]);
    let overlapping = [&[1][..], BOTH].map(|nodes| (nodes, "default", "cannot tell its share"));
    check(&job, |host, rank, command| _ = host.host(command, overlapping[rank].0), &overlapping);

    let membind = || {
        let node_0: libc::c_ulong = 1;
        // SAFETY: the call reads only the mask.
        unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_BIND, &raw const node_0, 2_usize) };
        Ok(())
    };
    // SAFETY: the closure makes one system call.
    let under_numactl = |_: &TwoNodes, _, command: &mut Command| _ = unsafe { command.pre_exec(membind) };
    check(&job, under_numactl, &[(BOTH, "bind:0", "has a memory policy already"); 2]);
}

#[test]
fn ranks_in_different_domains_of_one_job_get_different_nodes() {
    let job = Job::new(|| join_and_pause(Domain::on_host(&format!("{:?}", setting("RANK")), 0, 1)?));
    let host = TwoNodes::new("0");
    for (rank, expected) in [ON_NODE_0, ON_NODE_1].into_iter().enumerate() {
        // The shell stands for the launcher, which has the same cores as its ranks.
        let mut launcher = job.command_under(&["sh", "-c", r#"RANK=$LOCAL_RANK "$0" "$@"; true"#], rank, 2);
        launcher.env_remove("RANK").env("LOCAL_RANK", rank.to_string()).env("LOCAL_WORLD_SIZE", "2");
        expect(&host, &Process::start(host.host(&mut launcher, BOTH)), &[expected]);
    }
}

#[test]
fn ranks_that_are_threads_are_bound_each_alone() {
    let job = Job::new(|| {
        let ranks = Domain::threads(2)?.into_iter().map(|domain| thread::spawn(|| join_and_pause(domain)));
        Vec::from_iter(ranks).into_iter().try_for_each(|rank| rank.join().unwrap())
    });
    let host = TwoNodes::new("0");
    let process = Process::start(host.host(&mut job.under(&[]), BOTH));
    (0..2).for_each(|_| expect(&host, &process, &[ON_NODE_0, ON_NODE_1]));
    assert_eq!(host.binding_of(format!("/proc/{}", process.id())), (BOTH.to_vec(), "default".to_owned()));
}

#[test]
fn a_thread_that_the_engine_pinned_is_not_moved() {
    let job = Job::new(|| {
        let pinned = || {
            let mut core = CpuSet::new();
            core.set(setting("CORE").unwrap());
            sched_setaffinity(None, &core).unwrap();
            join_and_pause(Domain::from_env()?)
        };
        thread::spawn(pinned).join().unwrap()
    });
    let pinned = (&[0][..], "default", "not bound: its thread is pinned already");
    check(&job, |host, _, command| _ = command.env("CORE", host.cores[0].to_string()), &[pinned; 2]);
}

#[test]
fn a_single_ranks_worker_shares_its_cores_and_its_interleaving() {
    let job = Job::new(|| {
        let builder = Context::builder().backend(Backend::Cpu).bind_to_numa(true);
        let _ctx = builder.join(Domain::from_env()?)?;
        pause();
        Ok(())
    });
    let host = TwoNodes::new("0-1");
    let process = Process::start(host.host(&mut job.under(&[]), BOTH));
    process.expect(&["paused"]);
    let worker = until(|| {
        let threads = fs::read_dir(format!("/proc/{}/task", process.id())).unwrap();
        let mut threads = threads.map(|entry| entry.unwrap().path());
        threads.find(|path| fs::read_to_string(path.join("comm")).is_ok_and(|name| name == "coc-compute-1\n"))
    });
    let (nodes, policy) = host.binding_of(worker);
    // The kernel leaves out a node that does not exist.
    assert!(nodes == BOTH && policy.starts_with("interleave:0"), "{nodes:?}, {policy}");
}

/// Has the system `calls` fail in the process of `command`, as a container's seccomp profile does.
fn forbid(command: &mut Command, calls: &[c_long]) {
    let step = |code: u32, k: u32, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in calls {
        filter.push(step(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 1));
        filter.push(step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0));
    }
    filter.push(step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    let install = move || {
        set_no_new_privs(true)?;
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // SAFETY: the call only reads the program.
        let status =
            unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    };
    // SAFETY: the closure makes two system calls and allocates nothing.
    unsafe { command.pre_exec(install) };
}

#[test]
fn a_rank_runs_and_says_why_where_the_system_calls_are_forbidden() {
    let job = Job::new(|| join_and_pause(Domain::from_env()?));
    let cores_only =
        (&[0][..], "default", "first touched, since set_mempolicy failed: Operation not permitted");
    let policies = [libc::SYS_get_mempolicy, libc::SYS_set_mempolicy];
    check(&job, |_, _, command| forbid(command, &policies), &[cores_only, ON_NODE_1]);
    let unbound = (BOTH, "default", "not bound: sched_setaffinity failed: Operation not permitted");
    check(&job, |_, _, command| forbid(command, &[libc::SYS_sched_setaffinity]), &[unbound; 2]);
}
