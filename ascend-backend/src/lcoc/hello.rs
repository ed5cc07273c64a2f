//! What each rank tells the others before a group is formed, and what all conclude from it.

use std::collections::HashSet;

use coc_core::{Error, Result};

/// Larger groups are untested by Huawei.
const MAX_RANKS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hello {
    pub process: String,
    /// Equal for two ranks of one host only if they share a device.
    pub device: String,
    /// All that decides which shapes lcoc takes: the chip, the library, the headers.
    pub make: String,
    /// Why this rank cannot use lcoc; empty if it can.
    pub objection: String,
    /// The id that the caller gave; empty if none.
    pub wanted: String,
    /// The names that its process has used.
    pub used: Vec<String>,
    /// The nonces of the groups in which it has an idle seat.
    pub idle: Vec<String>,
}

/// How the ranks can use lcoc.
#[derive(Debug, PartialEq)]
pub enum Verdict {
    Processes,
    Threads,
    NotAtAll(String),
}

impl Hello {
    pub fn to_bytes(&self) -> Vec<u8> {
        let Self { process, device, make, objection, wanted, used, idle } = self;
        [process, device, make, objection, wanted, &used.join(" "), &idle.join(" ")]
            .map(String::as_str)
            .join("\0")
            .into()
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let fields: Vec<String> = str::from_utf8(bytes).ok()?.split('\0').map(Into::into).collect();
        let [process, device, make, objection, wanted, used, idle] = fields.try_into().ok()?;
        let list = |text: String| text.split_whitespace().map(Into::into).collect();
        Some(Self { process, device, make, objection, wanted, used: list(used), idle: list(idle) })
    }
}

/// An error if the ranks cannot work together at all.
pub fn judge(all: &[Hello], on_one_host: bool) -> Result<Verdict> {
    let size = all.len();
    if let Some(rank) = all.iter().position(|hello| hello.wanted != all[0].wanted) {
        let [first, other] = [0, rank].map(|rank| &all[rank].wanted);
        return Err(Error::setup(format!(
            "rank 0 gave the lcoc domain {first:?}, but rank {rank} gave {other:?}"
        )));
    }
    for (rank, hello) in all.iter().enumerate().filter(|_| on_one_host) {
        if let Some(other) = all[..rank].iter().position(|other| other.device == hello.device) {
            let message =
                format!("rank {other} and rank {rank} are on the same device, but each needs its own");
            return Err(Error::unavailable(message));
        }
    }
    let processes = all.iter().map(|hello| &hello.process).collect::<HashSet<_>>().len();
    let reason = if !size.is_power_of_two() || !(2..=MAX_RANKS).contains(&size) {
        format!("it takes 2, 4, 8 or 16 ranks, not {size}")
    } else if !on_one_host {
        "the ranks are on several hosts".into()
    } else if let Some(rank) = all.iter().position(|hello| !hello.objection.is_empty()) {
        format!("on rank {rank}, {}", all[rank].objection)
    } else if let Some(rank) = all.iter().position(|hello| hello.make != all[0].make) {
        format!("rank 0 has {}, but rank {rank} has {}", all[0].make, all[rank].make)
    } else if processes == size {
        return Ok(Verdict::Processes);
    } else if processes == 1 {
        return Ok(Verdict::Threads);
    } else {
        "only some of the ranks share a process".into()
    };
    Ok(Verdict::NotAtAll(reason))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranks(size: usize, change: impl Fn(usize, &mut Hello)) -> Vec<Hello> {
        let hello = |rank: usize| {
            let mut hello = Hello { process: rank.to_string(), device: rank.to_string(), ..Hello::default() };
            change(rank, &mut hello);
            Hello::from_bytes(&hello.to_bytes()).filter(|copy| *copy == hello).unwrap()
        };
        (0..size).map(hello).collect()
    }

    #[test]
    fn lcoc_is_used_only_where_it_works() {
        let plain = |size| ranks(size, |_, hello| hello.used = vec!["1".into(), "63".into()]);
        for size in 1..=32 {
            assert_eq!(
                judge(&plain(size), true).unwrap() == Verdict::Processes,
                [2, 4, 8, 16].contains(&size)
            );
        }
        assert_eq!(judge(&ranks(4, |_, hello| hello.process.clear()), true).unwrap(), Verdict::Threads);
        for (all, on_one_host, reason) in [
            (ranks(4, |rank, hello| hello.device = (rank % 2).to_string()), false, "several hosts"),
            (ranks(4, |rank, hello| hello.process = (rank / 2).to_string()), true, "share a process"),
            (ranks(4, |rank, hello| hello.make = (rank / 3).to_string()), true, "rank 3 has 1"),
            (ranks(2, |rank, hello| hello.objection = "no".repeat(rank)), true, "on rank 1, no"),
        ] {
            let verdict = judge(&all, on_one_host).unwrap();
            assert!(matches!(&verdict, Verdict::NotAtAll(given) if given.contains(reason)), "{verdict:?}");
        }
    }

    #[test]
    fn a_shared_device_and_differing_ids_are_errors() {
        let error = |all: Vec<Hello>| judge(&all, true).unwrap_err().to_string();
        assert!(
            error(ranks(3, |rank, hello| hello.device = (rank % 2).to_string()))
                .contains("rank 0 and rank 2")
        );
        assert!(error(ranks(2, |rank, hello| hello.wanted = "7".repeat(rank))).contains("rank 1 gave \"7\""));
    }
}
