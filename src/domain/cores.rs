//! A rank's share of its host's cores.

use std::thread;

use coc_core::{Link, all_gather};
#[cfg(target_os = "linux")]
use coc_cpu_backend::affinity::{cores_of_process, cpu_quota, given_cores};
use coc_link::this_machine;

use crate::Result;

/// One of `of` equal shares of some cores, numbered from 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Share {
    pub index: usize,
    pub of: usize,
}

/// What a rank knows of its cores, and of who else runs on them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cores {
    own: usize,
    /// The launcher's, among which it may have bound its ranks.
    launchers: usize,
    /// A limit on processor time, for all ranks of the host together.
    quota: Option<usize>,
    /// The ranks of this machine that have told their cores, and those of them that run on any of `own`.
    /// Both count this rank.
    known: usize,
    sharing: usize,
    equal_share: Option<Share>,
}

impl Cores {
    /// Collective, if the ranks are processes with a `link`. `on_host` is this rank among all of its host, in any
    /// domain, if that is known.
    pub fn find(link: Option<&dyn Link>, launcher: Option<u32>, on_host: Option<Share>) -> Result<Self> {
        #[cfg(target_os = "linux")]
        let (own, quota) = (given_cores(), cpu_quota());
        #[cfg(target_os = "linux")]
        let launchers = launcher.map_or(0, |launcher| cores_of_process(launcher).len());
        #[cfg(not(target_os = "linux"))]
        let (own, quota, launchers, _) = (Vec::<usize>::new(), None, 0, launcher);
        let machine = this_machine();
        let told = (machine.clone(), own.clone());
        let all = link.map_or(Ok(vec![told.clone()]), |link| all_gather(link, &told))?;
        if own.is_empty() {
            // The system does not tell the cores, so all ranks are taken to share them.
            let own = thread::available_parallelism().map_or(1, usize::from);
            return Ok(Self { own, launchers, quota: None, known: 1, sharing: 1, equal_share: None });
        }
        let is_here = |(theirs, _): &&(String, Vec<usize>)| *theirs == machine;
        let index = all[..link.map_or(0, Link::rank)].iter().filter(is_here).count();
        let neighbours = Vec::from_iter(all.iter().filter(is_here).map(|(_, cores)| &cores[..]));
        Ok(Self { quota, ..Self::among(&neighbours, index, launchers, on_host) })
    }

    /// For the rank at `index` of the `neighbours` that have told their cores.
    fn among(neighbours: &[&[usize]], index: usize, launchers: usize, on_host: Option<Share>) -> Self {
        let (own, known) = (neighbours[index], neighbours.len());
        let overlaps = |cores: &&&[usize]| cores.iter().any(|core| own.binary_search(core).is_ok());
        let sharing = neighbours.iter().filter(overlaps).count();
        let same = |ranks: &[&[usize]]| ranks.iter().filter(|&&cores| cores == own).count();
        let equal_share = match on_host {
            Some(all) if all.of <= known => (same(neighbours) == sharing)
                .then(|| Share { index: same(&neighbours[..index]), of: sharing }),
            // Ranks outside the domain have these same cores only if nobody bound the ranks.
            all => {
                all.filter(|all| all.index < all.of && same(neighbours) == known && own.len() >= launchers)
            }
        };
        Self { own: own.len(), launchers, quota: None, known, sharing, equal_share }
    }

    /// How many cores this rank was given.
    pub fn own(self) -> usize {
        self.own
    }

    /// This rank among those that have exactly its cores, unless others may run on some of them.
    pub fn equal_share(self) -> Option<Share> {
        self.equal_share
    }

    /// The cores' worth of time that each of the host's `local_size` ranks may take.
    pub fn quota_share(self, local_size: usize) -> usize {
        self.quota.map_or(usize::MAX, |quota| quota / local_size)
    }

    /// The threads of one of the host's `local_size` ranks, at least 1.
    pub fn share(self, local_size: usize) -> usize {
        // Ranks outside the domain are taken to lie evenly on the launcher's cores.
        let expected = (local_size * self.own).div_ceil(self.launchers.max(self.own));
        let sharing = if self.known < local_size { self.sharing.max(expected) } else { self.sharing };
        (self.own / sharing.max(1)).min(self.quota_share(local_size)).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_are_divided_only_among_the_ranks_that_run_on_them() {
        let unbound = Cores { own: 32, launchers: 32, quota: None, known: 4, sharing: 4, equal_share: None };
        let bound = Cores { own: 8, sharing: 1, ..unbound };
        for (cores, threads) in [
            (unbound, 8),
            (bound, 8),
            // Two ranks on each socket.
            (Cores { own: 16, sharing: 2, ..unbound }, 8),
            // All four on the same eight cores.
            (Cores { sharing: 4, ..bound }, 2),
            // A domain of only one of the four.
            (Cores { known: 1, ..bound }, 8),
            (Cores { known: 1, sharing: 1, ..unbound }, 8),
            (Cores { quota: Some(12), ..bound }, 3),
            (Cores { own: 2, ..unbound }, 1),
        ] {
            assert_eq!(cores.share(4), threads, "{cores:?}");
        }
    }

    #[test]
    fn a_rank_has_an_equal_share_only_among_ranks_with_the_same_cores() {
        let (all, low, high): (&[usize], &[usize], &[usize]) = (&[0, 1, 2, 3], &[0, 1], &[2, 3]);
        let share = |index, of| Some(Share { index, of });
        // It is the last of those that have told their cores.
        for (neighbours, on_host, expected) in [
            (&[all, all, all][..], share(2, 3), share(2, 3)),
            (&[low, high], share(1, 2), share(0, 1)),
            // Ranks that alternate between two sockets.
            (&[low, high, low, high], share(3, 4), share(1, 2)),
            (&[low, all], share(1, 2), None),
            // Domains of only some of the host's ranks.
            (&[all, all], share(3, 4), share(3, 4)),
            (&[high, high], share(3, 4), None),
            (&[low, all], share(3, 4), None),
            (&[all], share(4, 4), None),
            (&[all], None, None),
        ] {
            let cores = Cores::among(neighbours, neighbours.len() - 1, all.len(), on_host);
            assert_eq!(cores.equal_share(), expected, "{neighbours:?}, {on_host:?}");
        }
    }
}
