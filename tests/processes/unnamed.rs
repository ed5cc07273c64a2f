//! Ranks that were started by hand, with no job id.

use std::env;
use std::process::Command;
use std::time::Duration;

use coc_ops::{Domain, Result};

use crate::job::{Job, NEVER, Process, checked_sum, join_domain, say, setting};

/// Starts the ranks in `CHILDREN` and passes on how they end. With a `RANK` it is also that rank of two.
fn starter_main() -> Result<()> {
    let start = |rank: char| {
        let mut command = Command::new(env::current_exe().unwrap());
        Process::start(
            command.args(env::args_os().skip(1)).env_remove("CHILDREN").env("RANK", rank.to_string()),
        )
    };
    let children = Vec::from_iter(env::var("CHILDREN").unwrap_or_default().chars().map(start));
    let own = setting("RANK").map_or(Ok(()), |rank| {
        let name = env::var("NAME").unwrap();
        let domain = match setting("IN_FOLDER") {
            Some(_) => Domain::in_folder(&name, "", rank, 2)?,
            None => Domain::on_host(&name, rank, 2)?,
        };
        let timeout = setting("SECONDS_LEFT").map_or(NEVER, |seconds| Duration::from_secs(seconds as u64));
        checked_sum(&join_domain(domain, timeout)?, setting("NUMBER").unwrap_or(1), 4)
    });
    children.iter().for_each(|child| say(child.hear()));
    own
}

fn start(job: &Job, wrapper: &[&str], variables: &str) -> Process {
    let variables = variables.split_whitespace().flat_map(|pair| pair.split_once('='));
    Process::start(job.under(wrapper).env("NAME", job.folder()).envs(variables))
}

#[test]
#[expect(clippy::redundant_closure, reason = "a job finds its test by the closure's name")]
fn ranks_of_different_parents_do_not_meet_and_are_told_what_to_set() {
    let job = Job::new(|| starter_main());
    for way in ["SECONDS_LEFT=2", "IN_FOLDER=1"] {
        // The second pair's rank 0 is a child of the test, and so an uncle of its rank 1.
        for pair in [["CHILDREN=0", "CHILDREN=1"], ["RANK=0", "CHILDREN=1"]] {
            let strangers = pair.map(|role| start(&job, &[], &format!("{way} {role}")));
            strangers.iter().for_each(|rank| rank.expect(&["setup:", "set COC_JOB_ID"]));
        }
    }
    job.assert_folder_is_empty();
}

#[test]
#[expect(clippy::redundant_closure, reason = "a job finds its test by the closure's name")]
fn a_job_that_waits_for_a_rank_does_not_disturb_others_with_its_name() {
    let job = Job::new(|| starter_main());
    let _waiting = start(&job, &[], "CHILDREN=0");
    let jobs = [2, 3].map(|number| start(&job, &[], &format!("CHILDREN=10 NUMBER={number}")));
    jobs.iter().for_each(|starter| (0..3).for_each(|_| starter.expect_ok()));
}

#[test]
#[expect(clippy::redundant_closure, reason = "a job finds its test by the closure's name")]
fn ranks_meet_their_siblings_behind_wrappers_and_their_own_children() {
    let job = Job::new(|| starter_main());
    for way in ["", "IN_FOLDER=1"] {
        let wrappers = [&["sh", "-c", "\"$@\"; exit", "sh"][..], &["timeout", "300"]];
        let siblings = [0, 1].map(|rank| start(&job, wrappers[rank], &format!("{way} RANK={rank}")));
        siblings.iter().for_each(Process::expect_ok);
        let through_a_shell = |rank| {
            let script = format!("RANK={rank} $COMMAND 2>&1; exit");
            let test = job.under(&[]);
            let words = [test.get_program()].into_iter().chain(test.get_args());
            let mut shell = Command::new("sh");
            shell.args(["-c", &script]).env("COMMAND", Vec::from_iter(words).join(" ".as_ref()));
            for (name, value) in test.get_envs() {
                match value {
                    Some(value) => shell.env(name, value),
                    None => shell.env_remove(name),
                };
            }
            Process::start(shell.env("NAME", job.folder()).envs(way.split_once('=')))
        };
        [0, 1].map(through_a_shell).iter().for_each(Process::expect_ok);
        for roles in ["RANK=0 CHILDREN=1", "RANK=1 CHILDREN=0"] {
            let parent = start(&job, &[], &format!("{way} {roles}"));
            (0..2).for_each(|_| parent.expect_ok());
        }
    }
}
