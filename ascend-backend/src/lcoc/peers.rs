//! What each rank tells the others before a group is formed, and what all conclude from it.

use std::collections::HashSet;

use coc_core::{Error, Result};
use serde::{Deserialize, Serialize};

/// Larger groups are untested by Huawei.
const MAX_RANKS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PeerInfo {
    pub process: String,
    /// Equal for two ranks of one host only if they share a device.
    pub device: String,
    /// All that decides which shapes lcoc takes: the chip, the library, the headers.
    pub fingerprint: String,
    /// Why this rank cannot use lcoc; empty if it can.
    pub unsupported_reason: String,
    /// The id that the caller gave; empty if none.
    pub wanted: String,
    /// The group names that its process has used.
    pub used: Vec<String>,
    /// The nonces of the idle groups that this rank is a member of.
    pub idle: Vec<u64>,
}

/// How the ranks can use lcoc.
#[derive(Debug, PartialEq)]
pub enum LcocMode {
    Processes,
    Threads,
    Off(String),
}

/// An error if the ranks cannot work together at all.
pub fn select_mode(all: &[PeerInfo], on_one_host: bool) -> Result<LcocMode> {
    let size = all.len();
    if let Some(rank) = all.iter().position(|peer| peer.wanted != all[0].wanted) {
        let [first, other] = [0, rank].map(|rank| &all[rank].wanted);
        return Err(Error::setup(format!(
            "rank 0 gave the lcoc domain {first:?}, but rank {rank} gave {other:?}"
        )));
    }
    for (rank, peer) in all.iter().enumerate().filter(|_| on_one_host) {
        if let Some(other) = all[..rank].iter().position(|other| other.device == peer.device) {
            let message =
                format!("rank {other} and rank {rank} are on the same device, but each needs its own");
            return Err(Error::unavailable(message));
        }
    }
    let processes = all.iter().map(|peer| &peer.process).collect::<HashSet<_>>().len();
    let reason = if !size.is_power_of_two() || !(2..=MAX_RANKS).contains(&size) {
        format!("it takes 2, 4, 8 or 16 ranks, not {size}")
    } else if !on_one_host {
        "the ranks are on several hosts".into()
    } else if let Some(rank) = all.iter().position(|peer| !peer.unsupported_reason.is_empty()) {
        format!("on rank {rank}, {}", all[rank].unsupported_reason)
    } else if let Some(rank) = all.iter().position(|peer| peer.fingerprint != all[0].fingerprint) {
        format!("rank 0 has {}, but rank {rank} has {}", all[0].fingerprint, all[rank].fingerprint)
    } else if processes == size {
        return Ok(LcocMode::Processes);
    } else if processes == 1 {
        return Ok(LcocMode::Threads);
    } else {
        "only some of the ranks share a process".into()
    };
    Ok(LcocMode::Off(reason))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranks(size: usize, change: impl Fn(usize, &mut PeerInfo)) -> Vec<PeerInfo> {
        let peer = |rank: usize| {
            let mut peer =
                PeerInfo { process: rank.to_string(), device: rank.to_string(), ..PeerInfo::default() };
            change(rank, &mut peer);
            coc_core::decode::<PeerInfo>(&coc_core::encode(&peer)).filter(|copy| *copy == peer).unwrap()
        };
        (0..size).map(peer).collect()
    }

    #[test]
    fn lcoc_is_used_only_where_it_works() {
        let plain = |size| ranks(size, |_, peer| peer.used = vec!["1".into(), "63".into()]);
        for size in 1..=32 {
            assert_eq!(
                select_mode(&plain(size), true).unwrap() == LcocMode::Processes,
                [2, 4, 8, 16].contains(&size)
            );
        }
        assert_eq!(select_mode(&ranks(4, |_, peer| peer.process.clear()), true).unwrap(), LcocMode::Threads);
        for (all, on_one_host, reason) in [
            (ranks(4, |rank, peer| peer.device = (rank % 2).to_string()), false, "several hosts"),
            (ranks(4, |rank, peer| peer.process = (rank / 2).to_string()), true, "share a process"),
            (ranks(4, |rank, peer| peer.fingerprint = (rank / 3).to_string()), true, "rank 3 has 1"),
            (ranks(2, |rank, peer| peer.unsupported_reason = "no".repeat(rank)), true, "on rank 1, no"),
        ] {
            let mode = select_mode(&all, on_one_host).unwrap();
            assert!(matches!(&mode, LcocMode::Off(given) if given.contains(reason)), "{mode:?}");
        }
    }

    #[test]
    fn a_shared_device_and_differing_ids_are_errors() {
        let error = |all: Vec<PeerInfo>| select_mode(&all, true).unwrap_err().to_string();
        assert!(
            error(ranks(3, |rank, peer| peer.device = (rank % 2).to_string())).contains("rank 0 and rank 2")
        );
        assert!(error(ranks(2, |rank, peer| peer.wanted = "7".repeat(rank))).contains("rank 1 gave \"7\""));
    }
}
