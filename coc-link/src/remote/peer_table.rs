//! What the ranks first tell each other, and what follows from it.

use std::fs;

use coc_core::{Error, Result};

use crate::identity::{VERSION, digest};
use crate::{random_token, this_machine};

const MAGIC: &str = "coc-ops";

/// The same on all ranks.
pub struct PeerTable {
    /// By rank: equal for ranks that can share memory.
    pub hosts: Vec<String>,
    /// A name that no other domain has.
    pub token: String,
    /// Whether every rank knows a shared folder.
    pub all_have_folder: bool,
}

/// Local sockets reach as far as one boot of one kernel, one network namespace and one user.
pub fn this_host() -> String {
    let boot = this_machine();
    let network = fs::read_link("/proc/thread-self/ns/net").unwrap_or_default();
    digest(&format!("{boot} {} {}", network.display(), crate::identity::user()))
}

pub fn introduction(name: &str, rank: usize, host: &str, has_folder: bool) -> String {
    format!("{MAGIC} {VERSION} {rank} {} {host} {} {has_folder}", digest(name), random_token())
}

impl PeerTable {
    /// Reads every rank's introduction.
    pub fn new(all: &[Vec<u8>]) -> Result<Self> {
        let mut roster = Self { hosts: Vec::new(), token: String::new(), all_have_folder: true };
        let mut first_name = None;
        for (rank, bytes) in all.iter().enumerate() {
            let words: Vec<_> = str::from_utf8(bytes).unwrap_or_default().splitn(8, ' ').collect();
            let fault = match words[..] {
                [MAGIC, version, ..] if version != VERSION => {
                    format!("rank {rank} runs coc-ops {version}, but this rank runs {VERSION}")
                }
                [MAGIC, _, claim, ..] if claim != rank.to_string() => {
                    format!("the process in place {rank} of the all-gather claims rank {claim}")
                }
                [MAGIC, _, _, name, ..] if name != *first_name.get_or_insert(name) => {
                    format!("rank {rank} is joining a domain with another name than rank 0's")
                }
                [MAGIC, _, _, _, host, token, has_folder] => {
                    roster.hosts.push(host.to_owned());
                    roster.all_have_folder &= has_folder == "true";
                    if rank == 0 {
                        token.clone_into(&mut roster.token);
                    }
                    continue;
                }
                _ => format!("rank {rank} sent something else than a request to join"),
            };
            return Err(Error::setup(fault).with_rank_at_fault(rank));
        }
        Ok(roster)
    }

    /// The number of `rank` among the ranks of its host, and how many those are.
    pub fn placement(&self, rank: usize) -> (usize, usize) {
        let neighbours = |hosts: &[String]| hosts.iter().filter(|&host| *host == self.hosts[rank]).count();
        (neighbours(&self.hosts[..rank]), neighbours(&self.hosts))
    }
}
