//! The lcoc groups of this process.
//!
//! ATB keeps each group, and 204 MiB of device memory, for good. It finds one again by rank and name
//! alone, and would run a new domain of that name with the old one's size and peers. So a name is
//! formed once, and used again only by the very same ranks.

use std::collections::BTreeMap;

use atb_sys::{CommMode, LinearParallelParam, ParallelType};
use coc_core::{Error, Result};
use parking_lot::Mutex;

/// A group of lcoc's, as one of its ranks sees it.
pub struct LcocGroup {
    pub domain: String,
    /// Tells this group from others that had its name in other processes.
    pub nonce: u64,
    pub rank: usize,
    pub size: usize,
    pub device: usize,
    pub threads: bool,
    /// Whether the headers of this build have the 2D op.
    pub has_two_dim: bool,
}

struct Registry {
    /// Each name that was handed to ATB, with its group's nonce.
    names: BTreeMap<String, u64>,
    idle: Vec<LcocGroup>,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry { names: BTreeMap::new(), idle: Vec::new() });

pub fn names() -> Vec<String> {
    REGISTRY.lock().names.keys().cloned().collect()
}

impl LcocGroup {
    /// A buffer of 200 MiB, and 4 MiB of flags.
    pub const DEVICE_BYTES: usize = 204 << 20;

    /// Notes that it is about to be formed.
    pub fn register(&self) -> Result<()> {
        let nonce = *REGISTRY.lock().names.entry(self.domain.clone()).or_insert(self.nonce);
        if nonce == self.nonce { Ok(()) } else { Err(in_use(&self.domain)) }
    }

    /// Lets a later domain of the same ranks use it. A group that is only dropped is never used again.
    pub fn release(self) {
        REGISTRY.lock().idle.push(self);
    }

    pub fn param(&self, parallel_type: ParallelType) -> LinearParallelParam {
        let mut param =
            LinearParallelParam::lcoc(parallel_type, self.rank as i32, self.size as i32, &self.domain);
        param.comm_mode = if self.threads { CommMode::MULTI_THREAD } else { CommMode::MULTI_PROCESS };
        param
    }
}

pub fn in_use(domain: &str) -> Error {
    Error::setup(format!(
        "lcoc domain {domain} belongs to another group, which is open, has failed or had other ranks. \
         ATB never forgets a group: give another id, or none"
    ))
}

/// Idle groups that no other thread can take meanwhile. Those left in it go back on drop.
pub struct IdleGroups(pub Vec<LcocGroup>);

impl IdleGroups {
    pub fn take(rank: usize, size: usize, device: usize) -> Self {
        let fits = |group: &mut LcocGroup| (group.rank, group.size, group.device) == (rank, size, device);
        Self(REGISTRY.lock().idle.extract_if(.., fits).collect())
    }
}

impl Drop for IdleGroups {
    fn drop(&mut self) {
        REGISTRY.lock().idle.append(&mut self.0);
    }
}
