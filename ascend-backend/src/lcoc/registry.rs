//! The lcoc groups of this process.
//!
//! ATB keeps each group, and 204 MiB of device memory, for good. It finds one again by rank and name
//! alone, and would run a new domain of that name with the old one's size and peers. So a name is
//! formed once, and used again only by the very same ranks.

use coc_core::{Error, Result};
use parking_lot::Mutex;

/// One rank's place in a group.
#[derive(Clone, Debug, PartialEq)]
pub struct Membership {
    pub domain: String,
    /// Tells this group from others that had its name in other processes.
    pub nonce: u64,
    pub rank: usize,
    pub size: usize,
    pub device: usize,
    pub threads: bool,
}

struct Registry {
    /// Each name that was handed to ATB, with its group's nonce.
    names: Vec<(String, u64)>,
    idle: Vec<Membership>,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry { names: Vec::new(), idle: Vec::new() });

pub fn names() -> Vec<String> {
    REGISTRY.lock().names.iter().map(|(name, _)| name.clone()).collect()
}

/// Notes that a new group is about to be formed.
pub fn register(member: &Membership) -> Result<()> {
    let names = &mut REGISTRY.lock().names;
    match names.iter().find(|(name, _)| *name == member.domain) {
        Some(&(_, nonce)) if nonce != member.nonce => return Err(in_use(&member.domain)),
        Some(_) => {}
        None => names.push((member.domain.clone(), member.nonce)),
    }
    Ok(())
}

pub fn in_use(domain: &str) -> Error {
    Error::setup(format!(
        "lcoc domain {domain} belongs to another group, which is open, has failed or had other ranks. \
         ATB never forgets a group: give another id, or none"
    ))
}

pub fn release(member: Membership) {
    REGISTRY.lock().idle.push(member);
}

/// Idle memberships that no other thread can take meanwhile. Those left in it go back on drop.
pub struct IdleGroups(pub Vec<Membership>);

impl IdleGroups {
    pub fn take(rank: usize, size: usize, device: usize) -> Self {
        let fits =
            |member: &mut Membership| (member.rank, member.size, member.device) == (rank, size, device);
        Self(REGISTRY.lock().idle.extract_if(.., fits).collect())
    }
}

impl Drop for IdleGroups {
    fn drop(&mut self) {
        REGISTRY.lock().idle.append(&mut self.0);
    }
}
