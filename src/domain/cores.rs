//! A rank's share of its host's cores.

use std::thread;

use coc_core::{Link, all_gather};
#[cfg(target_os = "linux")]
use coc_cpu_backend::affinity::{cores_of_process, cpu_quota, given_cores};
use coc_link::this_machine;

use crate::Result;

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
}

impl Cores {
    /// Collective, if the ranks are processes with a `link`.
    pub fn find(link: Option<&dyn Link>, launcher: Option<u32>) -> Result<Self> {
        #[cfg(target_os = "linux")]
        let (own, quota) = (given_cores(), cpu_quota());
        #[cfg(target_os = "linux")]
        let launchers = launcher.map_or(0, |launcher| cores_of_process(launcher).len());
        #[cfg(not(target_os = "linux"))]
        let (own, quota, launchers, _) = (Vec::<usize>::new(), None, 0, launcher);
        let machine = this_machine();
        let mut neighbours =
            link.map_or(Ok(Vec::new()), |link| all_gather(link, &(machine.clone(), own.clone())))?;
        neighbours.retain(|(theirs, _)| *theirs == machine);
        let is_own = |core: &usize| own.binary_search(core).is_ok();
        let sharing = neighbours.iter().filter(|(_, cores)| cores.iter().any(is_own)).count();
        if own.is_empty() {
            // The system does not tell the cores, so all ranks are taken to share them.
            let own = thread::available_parallelism().map_or(1, usize::from);
            return Ok(Self { own, launchers, quota: None, known: 1, sharing: 1 });
        }
        Ok(Self { own: own.len(), launchers, quota, known: neighbours.len().max(1), sharing })
    }

    /// The threads of one of the host's `local_size` ranks, at least 1.
    pub fn share(self, local_size: usize) -> usize {
        // Ranks outside the domain are taken to lie evenly on the launcher's cores.
        let expected = (local_size * self.own).div_ceil(self.launchers.max(self.own));
        let sharing = if self.known < local_size { self.sharing.max(expected) } else { self.sharing };
        (self.own / sharing.max(1)).min(self.quota.map_or(usize::MAX, |quota| quota / local_size)).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_are_divided_only_among_the_ranks_that_run_on_them() {
        let unbound = Cores { own: 32, launchers: 32, quota: None, known: 4, sharing: 4 };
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
}
