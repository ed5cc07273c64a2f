//! Ranks in network namespaces of their own, which to a domain are other hosts.

use std::env;
use std::time::Duration;

use coc_core::{Link, Op};
use coc_link::{JoinParams, Rendezvous};
use coc_ops::{Domain, Result};

use crate::job::{Job, NEVER, Process, checked_sum, join, join_domain, say, setting};

fn start_apart(job: &Job, rank: usize, size: usize, in_folder: bool) -> Process {
    let mut command = job.command_under(&["unshare", "--net"], rank, size);
    Process::start(command.envs(in_folder.then_some(("COC_RENDEZVOUS_DIR", job.folder()))))
}

fn params() -> JoinParams {
    let (rank, size) = (setting("RANK").unwrap(), setting("WORLD_SIZE").unwrap());
    JoinParams { job: "test".to_owned(), name: String::new(), rank, size, timeout: NEVER }
}

/// Waits as a device's backend does for work that needs all ranks.
fn await_queued_work(link: &dyn Link) -> Result<()> {
    link.enter(Op::AllReduce);
    coc_core::wait::poll(link, || Ok(false))
}

#[test]
fn one_name_on_two_hosts_is_a_set_up_error_within_the_timeout() {
    let job = Job::new(|| join(Duration::from_secs(1)).map(drop));
    let ranks = [0, 1].map(|rank| start_apart(&job, rank, 2, false));
    ranks[0].expect(&["setup:", "rank 1 did not join within 1s", "network namespace"]);
    ranks[1].expect(&["setup:", "rank 0 did not answer within 1s", "another host"]);
}

#[test]
fn the_cpu_backend_says_that_two_hosts_need_mpi() {
    let job = Job::new(|| join(NEVER).map(drop));
    let ranks = [0, 1].map(|rank| start_apart(&job, rank, 2, true));
    ranks.iter().for_each(|rank| rank.expect(&["unsupported:", "only through MPI"]));
    job.assert_folder_is_empty();
}

#[test]
fn a_folder_tells_local_ranks_and_reports_a_death_on_another_host() {
    let job = Job::new(|| {
        let joined = params().join(Rendezvous::File(env::var("COC_RENDEZVOUS_DIR").unwrap().into()))?;
        let (link, rank) = (&*joined.link, joined.link.rank());
        let part = link.split([&[0, 2][..], &[1], &[0, 2]][rank])?;
        assert!(part.on_one_host() && !link.on_one_host());
        assert_eq!(link.all_gather(&[rank as u8; 128])?, [0, 1, 2].map(|rank| vec![rank; 128]));
        say(format_args!("local rank {} of {}", joined.local_rank, joined.local_size));
        await_queued_work(link)
    });
    for victim in [0, 1] {
        let mut ranks =
            vec![job.start_in_folder(0, 3), start_apart(&job, 1, 3, true), job.start_in_folder(2, 3)];
        ranks.iter().zip(["0 of 2", "0 of 1", "1 of 2"]).for_each(|(rank, place)| rank.expect(&[place]));
        ranks.remove(victim).kill();
        ranks.iter().for_each(|rank| rank.expect(&["peer_failed:", &format!("rank {victim} died")]));
        job.assert_folder_is_empty();
    }
}

#[test]
fn the_callers_all_gather_hands_over_to_a_folder_between_hosts() {
    let job = Job::new(|| {
        let mut callers_own =
            Some(params().join(Rendezvous::File(env::var("COC_RENDEZVOUS_DIR").unwrap().into()))?.link);
        let all_gather = move |own: &[u8]| Ok(callers_own.take().ok_or("called twice")?.all_gather(own)?);
        let error = join_domain(Domain::from_all_gather(params().rank, 2, all_gather)?, NEVER).unwrap_err();
        // It takes several rounds to agree on a backend.
        assert!(error.to_string().contains("only through MPI"), "{error}");
        Ok(())
    });
    [0, 1].map(|rank| start_apart(&job, rank, 2, true)).iter().for_each(Process::expect_ok);
}

#[test]
fn ranks_need_no_room_in_dev_shm() {
    let job = Job::new(|| checked_sum(&join(NEVER)?, 1, 4 << 20));
    let cramped =
        ["unshare", "--mount", "sh", "-c", "mount -t tmpfs -o size=4k none /dev/shm && exec \"$@\"", "sh"];
    let ranks = [0, 1, 2, 3].map(|rank| Process::start(&mut job.command_under(&cramped, rank, 4)));
    ranks.iter().for_each(Process::expect_ok);
}
