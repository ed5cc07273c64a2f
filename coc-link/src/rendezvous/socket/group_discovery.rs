//! Tells apart the groups of one job that give the same domain name, as MindSpeed's 2D op does.
//!
//! By name and rank alone, rank 0 of one group could meet rank 1 of another. So each process first
//! shows its claim, as an abstract socket, and the claims decide who belongs together: the ranks
//! along one axis of a mesh, or else the only ranks that give the name.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::thread;
use std::time::Duration;

use coc_core::{Error, Result};

use super::{Mapping, Meeting, socket_name, system_error};
use crate::close_on_fork::CloseOnFork;

const RETRY: Duration = Duration::from_millis(5);
/// A child that is just being started has the last join's claim for a moment.
const LONGEST_CLAIM_WAIT: Duration = Duration::from_secs(1);

/// Meets the group of process `job_rank` of `job_size`, among the groups that give `name`.
pub fn meet_in_job(
    name: &str,
    (rank, size): (usize, usize),
    (job_rank, job_size): (usize, usize),
    timeout: Duration,
) -> Result<Mapping> {
    let meeting = Meeting::new(name, rank, size, timeout, &|| Ok(()));
    let scopes = meeting.scopes().into_iter();
    let claims = Vec::from_iter(scopes.map(|(scope, _)| socket_name(&format!("{scope}{name}\0{size}"))));
    let address =
        |claims: &str, process, rank| SocketAddr::from_abstract_name(format!("{claims}/{process}/{rank}"));
    let _claim = loop {
        match CloseOnFork::open(|| UnixDatagram::bind_addr(&address(&claims[0], job_rank, rank)?)) {
            Ok(claim) => break claim,
            Err(_) if meeting.now() < LONGEST_CLAIM_WAIT.min(timeout) => thread::sleep(RETRY),
            Err(error) => {
                return Err(Error::setup(format!(
                    "cannot claim rank {rank}: {error}. If two jobs run on this host, give each its own COC_JOB_ID"
                )));
            }
        }
    };
    let probe = UnixDatagram::unbound().map_err(system_error)?;
    let has_claimed = |process, rank| {
        claims
            .iter()
            .any(|claims| address(claims, process, rank).and_then(|it| probe.connect_addr(&it)).is_ok())
    };
    let job = Job { size: job_size, group_size: size, has_claimed };
    loop {
        if let Some(members) = job.group_of(job_rank, rank) {
            return super::meet(&format!("{name}\0{members:?}"), rank, size, timeout, &|| Ok(()));
        }
        if meeting.now() >= timeout {
            let claimants: Vec<_> = (0..size).map(|rank| job.claimants(rank)).collect();
            return Err(Error::setup(format!(
                "timed out: no group of {size} ranks formed within {timeout:?}. By rank, the processes of \
                 this host that gave this name and size are {claimants:?}. A group must be evenly spaced in \
                 the job, or be one that no such groups could be mistaken for{}",
                meeting.advice()
            )));
        }
        meeting.check()?;
        thread::sleep(RETRY);
    }
}

struct Job<F> {
    size: usize,
    group_size: usize,
    /// Whether a process has claimed a rank.
    has_claimed: F,
}

impl<F: Fn(usize, usize) -> bool> Job<F> {
    /// Whether the job has a mesh axis of this `stride`, on which `process` has `rank`.
    fn has_rank(&self, process: usize, rank: usize, stride: usize) -> bool {
        self.size.is_multiple_of(stride * self.group_size) && process / stride % self.group_size == rank
    }

    /// The processes that would share a mesh axis with `process`, for each mesh in which it has `rank`.
    fn axes(&self, process: usize, rank: usize) -> impl Iterator<Item = Vec<usize>> {
        let group_size = self.group_size;
        (1..=self.size / group_size).filter(move |&stride| self.has_rank(process, rank, stride)).map(
            move |stride| (0..group_size).map(|other| process + other * stride - rank * stride).collect(),
        )
    }

    fn claimants(&self, rank: usize) -> Vec<usize> {
        (0..self.size).filter(|&process| (self.has_claimed)(process, rank)).collect()
    }

    /// The group's processes by rank, once the claims tell.
    fn group_of(&self, process: usize, rank: usize) -> Option<Vec<usize>> {
        let is_whole = |axis: &Vec<usize>| (0..).zip(axis).all(|(rank, &it)| (self.has_claimed)(it, rank));
        // In a job of six, 0 and 3 may be the early ranks of the pairs 0, 1 and 2, 3. Closer ranks go first.
        let is_closest = |axis: &Vec<usize>| {
            let stride = axis.get(1).map_or(1, |second| second - axis[0]);
            !(1..stride).any(|closer| (0..).zip(axis).all(|(rank, &it)| self.has_rank(it, rank, closer)))
        };
        self.axes(process, rank).filter(is_closest).find(is_whole).or_else(|| {
            let only = |rank| <[usize; 1]>::try_from(self.claimants(rank)).ok().map(|[process]| process);
            let members: Vec<_> = (0..self.group_size).map(only).collect::<Option<_>>()?;
            let fits_no_mesh = (0..).zip(&members).any(|(rank, &it)| self.axes(it, rank).next().is_none());
            // Otherwise they may be the early ranks of two groups, however long the rest take.
            fits_no_mesh.then_some(members)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The group of the first of `claims`, which are pairs of a process and its rank, in a job of four.
    fn group(claims: &[(usize, usize)]) -> Option<Vec<usize>> {
        let job =
            Job { size: 4, group_size: 2, has_claimed: |process, rank| claims.contains(&(process, rank)) };
        job.group_of(claims[0].0, claims[0].1)
    }

    #[test]
    fn groups_that_share_a_name_follow_the_mesh() {
        assert_eq!(group(&[(3, 1), (0, 0), (1, 1), (2, 0)]), Some(vec![2, 3]));
        assert_eq!(group(&[(3, 1), (0, 0), (1, 0), (2, 1)]), Some(vec![1, 3]));
    }

    #[test]
    fn the_early_ranks_of_two_groups_wait_for_their_own() {
        assert_eq!(group(&[(0, 0), (3, 1)]), None);
        assert_eq!(group(&[(0, 0), (3, 1), (2, 0)]), None);
    }

    #[test]
    fn early_ranks_that_lie_on_a_wider_axis_wait_too() {
        let has_claimed = |process, rank| [(0, 0), (3, 1)].contains(&(process, rank));
        assert_eq!(Job { size: 6, group_size: 2, has_claimed }.group_of(0, 0), None);
    }

    #[test]
    fn ranks_that_fit_no_mesh_can_have_a_name_to_themselves() {
        assert_eq!(group(&[(1, 0), (0, 1)]), Some(vec![1, 0]));
    }
}
