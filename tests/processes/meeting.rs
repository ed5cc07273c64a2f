//! Setting up a domain, on a socket and in a folder.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use coc_ops::Domain;

use crate::job::{Job, NEVER, Process, checked_sum, join, join_domain, pause, say, setting, until};
use crate::sockets::{meeting_name, meeting_sockets};

pub type Start = fn(&Job, usize, usize) -> Process;
pub const WAYS: [Start; 2] = [Job::start, Job::start_in_folder];

fn sessions(job: &Job) -> Vec<PathBuf> {
    fs::read_dir(job.folder()).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// Waits until `count` ranks, `host` among them, are in its meeting.
pub fn await_seated(job: &Job, host: &Process, count: usize) {
    let seats = || {
        let files = sessions(job).into_iter().flat_map(fs::read_dir).flatten().flatten();
        files.filter(|file| file.file_name().to_string_lossy().starts_with("claim.")).count()
    };
    until(|| (seats().max(meeting_sockets(host).len()) == count).then_some(()));
}

#[test]
fn a_process_can_hold_several_domains_and_reuse_a_name() {
    let job = Job::new(|| {
        let work = |name: &str| {
            (0..5).try_for_each(|number| {
                checked_sum(&join_domain(Domain::from_env()?.named(name)?, NEVER)?, number, name.len())
            })
        };
        thread::scope(|scope| {
            let other = scope.spawn(|| work("pipeline"));
            work("tensor").and(other.join().unwrap())
        })
    });
    for start in WAYS {
        [0, 1, 2].map(|rank| start(&job, rank, 3)).iter().for_each(Process::expect_ok);
        job.assert_folder_is_empty();
    }
}

#[test]
fn two_ranks_can_share_a_process() {
    let job = Job::new(|| {
        let first = 2 * setting("RANK").unwrap();
        let [even, odd] = [first, first + 1]
            .map(|rank| thread::spawn(move || join_domain(Domain::on_host("", rank, 4)?, NEVER)));
        let (even, odd) = (even.join().unwrap()?, odd.join().unwrap()?);
        // Closing one rank's descriptor must not make the other look dead.
        drop(odd);
        pause();
        even.status()?;
        pause();
        even.status()
    });
    let mut processes = job.start_all(2);
    processes.iter().for_each(|process| process.expect(&["paused"]));
    processes[0].resume();
    processes[0].expect(&["paused"]);
    processes[1].kill();
    processes[0].resume();
    processes[0].expect(&["peer_failed:", "rank 2 died"]);
}

#[test]
fn two_processes_that_claim_one_rank_are_told_so() {
    let job = Job::new(|| join(NEVER).map(drop));
    for (start, twice) in WAYS.into_iter().flat_map(|start| [(start, 0), (start, 1)]) {
        let (host, guest) = (start(&job, 0, 3), start(&job, 1, 3));
        await_seated(&job, &host, 2);
        let rival = start(&job, twice, 3);
        let fault = format!("two processes claim rank {twice}");
        [host, guest, rival].iter().for_each(|rank| rank.expect(&["setup:", &fault]));
        job.assert_folder_is_empty();
    }
}

#[test]
fn ranks_that_differ_on_the_size_are_told_so() {
    let job = Job::new(|| join(NEVER).map(drop));
    for start in WAYS {
        let fault = "rank 2 says that the domain has 3 ranks, but rank 0 says 2";
        [start(&job, 0, 2), start(&job, 2, 3)].iter().for_each(|rank| rank.expect(&["setup:", fault]));
        job.assert_folder_is_empty();
    }
}

#[test]
fn a_rank_that_never_comes_is_named() {
    let job = Job::new(|| {
        pause();
        join(if setting("RANK") == Some(1) { Duration::from_secs(2) } else { NEVER }).map(drop)
    });
    for start in WAYS {
        let begin = |rank| {
            let mut process = start(&job, rank, 4);
            process.expect(&["paused"]);
            process.resume();
            process
        };
        begin(1).expect(&["setup:", "timed out: rank 0 did not"]);
        let (host, patient) = (begin(0), begin(3));
        await_seated(&job, &host, 2);
        let impatient = begin(1);
        [host, impatient, patient]
            .iter()
            .for_each(|rank| rank.expect(&["setup:", "rank 2 did not join within 2s"]));
        job.assert_folder_is_empty();
    }
}

#[test]
fn a_death_during_the_set_up_is_reported_whatever_the_timeout() {
    for (start, victim) in WAYS.into_iter().flat_map(|start| [(start, 0), (start, 1)]) {
        // A new folder, so that the last victim's seat is not counted.
        let job = Job::new(|| join(NEVER).map(drop));
        let mut ranks = Vec::from([0, 1].map(|rank| start(&job, rank, 3)));
        await_seated(&job, &ranks[0], 2);
        // They have met once both have looked again.
        thread::sleep(Duration::from_secs(2));
        ranks.remove(victim).kill();
        ranks[0].expect(&["setup:", &format!("rank {victim} died during the set-up")]);
    }
}

#[test]
fn a_killed_job_leaves_nothing_that_its_restart_could_join() {
    let job = Job::new(|| {
        let ctx = join(NEVER)?;
        checked_sum(&ctx, 1, 1 << 20)?;
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let mut shared = maps.lines().filter(|line| line.contains(" rw-s "));
        assert!(
            shared.next().unwrap().contains("/memfd:coc-ops (deleted)") && shared.next().is_none(),
            "{maps}"
        );
        pause();
        checked_sum(&ctx, 2, 4)
    });
    for start in WAYS {
        let during_set_up = [0, 1].map(|rank| start(&job, rank, 3));
        await_seated(&job, &during_set_up[0], 2);
        during_set_up.iter().for_each(|rank| rank.signal(rustix::process::Signal::STOP));
        drop(during_set_up);
        let running = [2, 1, 0].map(|rank| start(&job, rank, 3));
        running.iter().for_each(|rank| rank.expect(&["paused"]));
        drop(running);
        let mut restarted = [0, 1].map(|rank| start(&job, rank, 2));
        restarted.iter().for_each(|rank| rank.expect(&["paused"]));
        restarted.iter_mut().for_each(Process::resume);
        restarted.iter().for_each(Process::expect_ok);
        job.assert_folder_is_empty();
    }
}

#[test]
fn nothing_listens_once_the_ranks_have_met() {
    let job = Job::new(|| {
        let _ctx = join(NEVER)?;
        pause();
        Ok(())
    });
    let host = job.start(0, 2);
    assert!(meeting_name(&host).starts_with("coc-ops/"));
    let _guest = job.start(1, 2);
    host.expect(&["paused"]);
    assert_eq!(meeting_sockets(&host), [""; 0]);
}

#[test]
fn a_folder_is_private_and_only_abandoned_sessions_are_swept_from_it() {
    let job = Job::new(|| {
        say("started");
        join(NEVER).map(drop)
    });
    let start = |id: &str, rank, size| {
        let mut command = job.command(rank, size);
        let process = Process::start(command.env("COC_RENDEZVOUS_DIR", job.folder()).env("COC_JOB_ID", id));
        process.expect(&["started"]);
        process
    };
    let age = |path: &PathBuf| fs::File::open(path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    let (living, killed) = (start("living", 0, 2), start("killed", 0, 2));
    await_seated(&job, &living, 2);
    drop(killed);
    for session in sessions(&job) {
        assert_eq!(fs::metadata(session).unwrap().permissions().mode() & 0o777, 0o700);
    }
    start("other", 0, 1).expect_ok();
    assert_eq!(sessions(&job).len(), 2, "too young to judge");

    let users_own = job.folder().join("coc-ops-notes");
    fs::create_dir(&users_own).unwrap();
    fs::set_permissions(&users_own, PermissionsExt::from_mode(0o700)).unwrap();
    sessions(&job).iter().for_each(age);
    start("other", 0, 1).expect_ok();
    start("living", 1, 2).expect_ok();
    living.expect_ok();
    assert_eq!(sessions(&job), [users_own]);
}

#[test]
fn an_old_session_is_swept_only_if_this_host_can_tell_that_it_was_killed() {
    let job = Job::new(|| join(NEVER).map(drop));
    let start = |id: &str, size| {
        Process::start(job.command(0, size).env("COC_RENDEZVOUS_DIR", job.folder()).env("COC_JOB_ID", id))
    };
    await_seated(&job, &start("killed", 2), 1);
    // A suspended job on another host, whose locks do not show here.
    let suspended = job.folder().join(format!("coc-ops-{0}-{0}", "0".repeat(32)));
    fs::create_dir(&suspended).unwrap();
    fs::set_permissions(&suspended, PermissionsExt::from_mode(0o700)).unwrap();
    fs::write(suspended.join("claim.0.elsewhere"), "").unwrap();
    let yesterday = SystemTime::now() - Duration::from_secs(24 * 3600);
    sessions(&job).iter().for_each(|path| fs::File::open(path).unwrap().set_modified(yesterday).unwrap());
    start("other", 1).expect_ok();
    assert_eq!(sessions(&job), [suspended]);
}

#[test]
fn a_folder_that_cannot_be_used_is_named() {
    let job = Job::new(|| join(NEVER).map(drop));
    let file = job.folder().join("a file");
    fs::write(&file, "").unwrap();
    Process::start(job.command(1, 2).env("COC_RENDEZVOUS_DIR", &file))
        .expect(&["setup:", "a file cannot be used"]);
}
