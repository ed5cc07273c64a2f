//! The lcoc groups of this process.
//!
//! ATB keeps each group, and 204 MiB of device memory, for good. It finds one again by rank and name
//! alone, and would run a new domain of that name with the old one's size and peers. So a name is
//! formed once, and used again only by the very same ranks.

use std::sync::Mutex;

use coc_core::device::lock;
use coc_core::{Error, Result};

/// One rank's place in a group.
#[derive(Clone, Debug, PartialEq)]
pub struct Seat {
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
    idle: Vec<Seat>,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry { names: Vec::new(), idle: Vec::new() });

pub fn names() -> Vec<String> {
    lock(&REGISTRY).names.iter().map(|(name, _)| name.clone()).collect()
}

/// Notes that a new group is about to be formed.
pub fn register(seat: &Seat) -> Result<()> {
    let names = &mut lock(&REGISTRY).names;
    match names.iter().find(|(name, _)| *name == seat.domain) {
        Some(&(_, nonce)) if nonce != seat.nonce => return Err(in_use(&seat.domain)),
        Some(_) => {}
        None => names.push((seat.domain.clone(), seat.nonce)),
    }
    Ok(())
}

pub fn in_use(domain: &str) -> Error {
    Error::setup(format!(
        "lcoc domain {domain} belongs to another group, which is open, has failed or had other ranks. \
         ATB never forgets a group: give another id, or none"
    ))
}

pub fn release(seat: Seat) {
    lock(&REGISTRY).idle.push(seat);
}

/// Idle seats that no other thread can take meanwhile. Those left in it go back on drop.
pub struct Borrowed(pub Vec<Seat>);

impl Borrowed {
    pub fn take(rank: usize, size: usize, device: usize) -> Self {
        let fits = |seat: &mut Seat| (seat.rank, seat.size, seat.device) == (rank, size, device);
        Self(lock(&REGISTRY).idle.extract_if(.., fits).collect())
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        lock(&REGISTRY).idle.append(&mut self.0);
    }
}
