//! What the ranks first tell each other, and what follows from it.

use coc_core::{Error, ErrorKind, Link, Result, decode, encode};
use serde::{Deserialize, Serialize};

use crate::identity::{VERSION, digest, random_token, this_host};
use crate::peer_errors::reworded;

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

#[derive(Serialize, Deserialize)]
struct Introduction {
    rank: usize,
    name: String,
    host: String,
    token: String,
    has_folder: bool,
}

/// The release travels outside the encoded introduction, so that any other release can read it.
pub fn introduction(name: &str, rank: usize, host: &str, has_folder: bool) -> Vec<u8> {
    let own =
        Introduction { rank, name: digest(&name), host: host.to_owned(), token: random_token(), has_folder };
    encode(&(MAGIC, VERSION, encode(&own)))
}

impl Introduction {
    fn read(rank: usize, bytes: &[u8]) -> Result<Self> {
        let envelope = decode::<(String, String, Vec<u8>)>(bytes).filter(|(magic, ..)| magic == MAGIC);
        let fault = match envelope.map(|(_, version, body)| (version, decode::<Self>(&body))) {
            Some((version, _)) if version != VERSION => {
                format!("rank {rank} runs coc-ops {version}, but this rank runs {VERSION}")
            }
            Some((_, Some(theirs))) if theirs.rank == rank => return Ok(theirs),
            Some((_, Some(theirs))) => {
                format!("the process in place {rank} of the all-gather claims rank {}", theirs.rank)
            }
            _ => format!("rank {rank} sent something else than a request to join"),
        };
        Err(Error::setup(fault).with_rank_at_fault(rank))
    }
}

impl PeerTable {
    /// Collective: checks that the ranks belong together, and learns their hosts.
    pub fn gather(link: &dyn Link, name: &str, has_folder: bool) -> Result<Self> {
        let all = link.all_gather(&introduction(name, link.rank(), &this_host(), has_folder));
        Self::new(&all.map_err(|error| reworded(&error, ErrorKind::Setup, &error.to_string()))?)
    }

    /// Reads every rank's introduction.
    pub fn new(all: &[Vec<u8>]) -> Result<Self> {
        let all = (0..)
            .zip(all)
            .map(|(rank, bytes)| Introduction::read(rank, bytes))
            .collect::<Result<Vec<_>>>()?;
        if let Some(rank) = all.iter().position(|theirs| theirs.name != all[0].name) {
            let message = format!("rank {rank} is joining a domain with another name than rank 0's");
            return Err(Error::setup(message).with_rank_at_fault(rank));
        }
        let (token, all_have_folder) = (all[0].token.clone(), all.iter().all(|theirs| theirs.has_folder));
        Ok(Self { hosts: all.into_iter().map(|theirs| theirs.host).collect(), token, all_have_folder })
    }

    /// The number of `rank` among the ranks of its host, and how many those are.
    pub fn place_on_host(&self, rank: usize) -> (usize, usize) {
        let neighbours = |hosts: &[String]| hosts.iter().filter(|&host| *host == self.hosts[rank]).count();
        (neighbours(&self.hosts[..rank]), neighbours(&self.hosts))
    }
}
