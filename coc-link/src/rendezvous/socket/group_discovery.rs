//! Tells apart the groups of one job that give the same domain name, as MindSpeed's 2D op does.
//!
//! By name and rank alone, rank 0 of one group could pair with rank 1 of another. So each process first
//! shows its claim, as an abstract socket, and the claims decide who belongs together: the ranks
//! along one axis of a mesh, or else the only ranks that give the name.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use coc_core::wait::Backoff;
use coc_core::{Error, Result};

use super::attempt::Attempt;
use super::wire::{socket_name, system_error};
use crate::close_on_fork::CloseOnFork;
use crate::identity::digest;
use crate::params::JoinParams;

const RETRY: Backoff = Backoff::every(Duration::from_millis(5));
/// The last join's claim may still be bound for a moment, in a child process that is just being started.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(1);

/// Finds the group of `process` in a job of `job_size`. Returns parameters that only this group has, and the
/// process's claim, which must be kept until the group has connected.
pub fn find_group(
    params: &JoinParams,
    process: usize,
    job_size: usize,
) -> Result<(JoinParams, CloseOnFork<UnixDatagram>)> {
    let &JoinParams { ref name, rank, size, timeout, .. } = params;
    let attempt = Attempt::new(params, &|| Ok(()));
    let prefixes = Vec::from_iter(attempt.job_ids().iter().map(|(job, _)| socket_name(&(job, name, size))));
    let address =
        |prefix: &str, process, rank| SocketAddr::from_abstract_name(format!("{prefix}/{process}/{rank}"));
    let bind = || UnixDatagram::bind_addr(&address(&prefixes[0], process, rank)?);
    let claim = RETRY.until(|_| match CloseOnFork::open(bind) {
        Err(error) if attempt.now() >= CLAIM_TIMEOUT.min(timeout) => Err(Error::setup(format!(
            "cannot claim rank {rank}: {error}. If two jobs run on this host, give each its own COC_JOB_ID"
        ))),
        bound => Ok(bound.ok()),
    })?;
    let probe = UnixDatagram::unbound().map_err(system_error)?;
    let has_claimed = |process, rank| {
        prefixes
            .iter()
            .flat_map(|prefix| address(prefix, process, rank))
            .any(|it| probe.connect_addr(&it).is_ok())
    };
    let job = JobClaims { size: job_size, group_size: size, has_claimed };
    let members = RETRY.until(|_| match job.group_of(process, rank) {
        None if attempt.now() >= timeout => Err(Error::setup(format!(
            "timed out: no group of {size} ranks formed within {timeout:?}. By rank, the processes of this host \
             that gave this name and size are {:?}. A group must be evenly spaced in the job, or be one that no \
             such groups could be mistaken for{}",
            Vec::from_iter((0..size).map(|rank| job.claimants(rank))),
            attempt.advice()
        ))),
        None => attempt.check().map(|()| None),
        members => Ok(members),
    })?;
    Ok((JoinParams { name: digest(&(name, members)), ..params.clone() }, claim))
}

struct JobClaims<F> {
    size: usize,
    group_size: usize,
    /// Whether a process has claimed a rank.
    has_claimed: F,
}

impl<F: Fn(usize, usize) -> bool> JobClaims<F> {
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
        // An axis is passed over if its processes also fit one of a smaller stride. In a job of six, processes
        // 0 and 3 look like a pair, but may be the first to arrive of the pairs (0, 1) and (2, 3).
        let is_closest = |axis: &Vec<usize>| {
            let stride = axis.get(1).map_or(1, |second| second - axis[0]);
            !(1..stride).any(|closer| (0..).zip(axis).all(|(rank, &it)| self.has_rank(it, rank, closer)))
        };
        self.axes(process, rank).filter(is_closest).find(is_whole).or_else(|| {
            let only = |rank| <[usize; 1]>::try_from(self.claimants(rank)).ok().map(|[process]| process);
            let members: Vec<_> = (0..self.group_size).map(only).collect::<Option<_>>()?;
            let fits_no_mesh = (0..).zip(&members).any(|(rank, &it)| self.axes(it, rank).next().is_none());
            // Processes that all fit a mesh may be the first to arrive of two groups, so they wait for the rest.
            fits_no_mesh.then_some(members)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The group of the first of `claims`, which are pairs of a process and its rank, in a job of four.
    fn group(claims: &[(usize, usize)]) -> Option<Vec<usize>> {
        let job = JobClaims {
            size: 4,
            group_size: 2,
            has_claimed: |process, rank| claims.contains(&(process, rank)),
        };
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
        assert_eq!(JobClaims { size: 6, group_size: 2, has_claimed }.group_of(0, 0), None);
    }

    #[test]
    fn ranks_that_fit_no_mesh_can_have_a_name_to_themselves() {
        assert_eq!(group(&[(1, 0), (0, 1)]), Some(vec![1, 0]));
    }
}
