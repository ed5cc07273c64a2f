//! Binding a CPU rank to NUMA nodes.

mod placement;
#[cfg(test)]
mod tests;
mod thread;
mod topology;

use std::env;
use std::path::Path;

use coc_core::limits::MAX_THREADS;
use coc_link::ENVIRONMENT;

use super::cores::{Cores, Share};
use crate::Result;
use placement::{Placement, Threads};
use topology::{Node, read_nodes};

const NO_BIND: &str = "COC_NO_BIND";
const TOPOLOGY_ROOT: &str = "COC_TOPOLOGY_ROOT";

/// What became of a rank that asked to be bound.
pub(crate) struct Binding {
    /// The threads that it is to have, if it was bound.
    pub threads: Option<usize>,
    pub description: String,
}

/// A host with cores on several nodes, as one of its `local_size` ranks sees it.
pub(crate) struct Numa {
    nodes: Vec<Node>,
    cores: Cores,
    threads: Threads,
    is_off: bool,
}

impl Numa {
    /// `None` on any other host. `threads` is the caller's number, if it gave one.
    pub(super) fn find(cores: Cores, local_size: usize, threads: Option<usize>) -> Result<Option<Self>> {
        let is_off = ENVIRONMENT.switch(NO_BIND)?;
        let nodes = match env::var_os(TOPOLOGY_ROOT).filter(|root| !root.is_empty()) {
            Some(root) => read_nodes(root.as_ref()).map_err(|error| error.context(TOPOLOGY_ROOT))?,
            // A kernel may be built without NUMA, and a sandbox may hide the files.
            None => read_nodes(Path::new("/")).unwrap_or_default(),
        };
        let most = cores.quota_share(local_size).min(MAX_THREADS);
        let threads = threads.map_or(Threads::AtMost(most), Threads::Exactly);
        Ok((nodes.len() > 1).then_some(Self { nodes, cores, threads, is_off }))
    }

    /// The place of the rank that has `share`, or why it stays as it is.
    fn place(&self, share: Option<Share>) -> Result<Placement, String> {
        let given = thread::cores();
        let reason = match share {
            _ if self.is_off => &format!("{NO_BIND} is set"),
            _ if thread::has_memory_policy() => "it has a memory policy already",
            _ if (1..self.cores.own()).contains(&given.len()) => "its thread is pinned already",
            None => "it cannot tell its share of its cores",
            Some(share) => return Placement::new(&self.nodes, &given, share, self.threads),
        };
        Err(reason.to_owned())
    }

    /// Binds the calling thread. What the system refuses costs only speed, so it is no error.
    pub fn bind(&self) -> Binding {
        let bound = self.place(self.cores.equal_share()).and_then(|placement| {
            thread::set_cores(&placement.cores)
                .map_err(|cause| format!("sched_setaffinity failed: {cause}"))?;
            let threads = Some(placement.threads);
            let description = match thread::prefer_memory_of(&placement.memory) {
                Ok(()) => placement.to_string(),
                Err(cause) => {
                    let placement = Placement { memory: Vec::new(), ..placement };
                    format!("{placement}, since set_mempolicy failed: {cause}")
                }
            };
            Ok(Binding { threads, description })
        });
        bound.unwrap_or_else(|reason| Binding { threads: None, description: not_bound(reason) })
    }
}

fn not_bound(reason: String) -> String {
    format!("not bound: {reason}")
}

/// What would become of each of `size` ranks that this thread started. It is empty on a host with one node.
pub fn planned_bindings(size: usize, threads: Option<usize>) -> Result<Vec<String>> {
    let Some(numa) = Numa::find(Cores::find(None, None, None)?, size, threads)? else {
        return Ok(Vec::new());
    };
    let places = (0..size).map(|index| numa.place(Some(Share { index, of: size })));
    Ok(places.map(|place| place.map_or_else(not_bound, |placement| placement.to_string())).collect())
}
