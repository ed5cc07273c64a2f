//! Which nodes a rank gets.

use std::fmt;

use super::topology::{Node, name_list};
use crate::domain::cores::Share;

/// A rank's part of a node is minor if its largest part is more than this many times as large.
const MINOR: usize = 4;

/// The threads that a rank is to have.
#[derive(Clone, Copy)]
pub enum Threads {
    Exactly(usize),
    /// One for each core of its share, up to this many.
    AtMost(usize),
}

/// Where a rank runs, and where its memory lies. All lists ascend.
#[derive(Debug)]
pub struct Placement {
    pub nodes: Vec<usize>,
    /// All that the rank was given on those nodes. Among them the scheduler keeps threads off each other's
    /// physical cores, also those of other jobs, which a tighter binding would prevent.
    pub cores: Vec<usize>,
    pub threads: usize,
    /// One node is preferred, and several are interleaved. With none, a page lies where it is first touched.
    pub memory: Vec<usize>,
}

impl Placement {
    /// Lines up the `given` cores node by node, and cuts them into equal shares, since the slowest rank sets the
    /// pace. A rank gets the nodes that its share lies on. The error says why it had better stay unbound.
    pub fn new(nodes: &[Node], given: &[usize], share: Share, threads: Threads) -> Result<Self, String> {
        let given_on =
            |node: &Node| Vec::from_iter(node.cores.iter().copied().filter(|core| given.contains(core)));
        if given.is_empty() || nodes.iter().map(|node| given_on(node).len()).sum::<usize>() != given.len() {
            return Err("the system does not tell one node for each of its cores".to_owned());
        }
        // A core is `share.of` long, so that the cuts fall on whole numbers.
        let (start, end) = (share.index * given.len(), (share.index + 1) * given.len());
        let (mut parts, mut node_start) = (Vec::new(), 0);
        for node in nodes {
            let cores = given_on(node);
            let node_end = node_start + cores.len() * share.of;
            let length = node_end.min(end).saturating_sub(node_start.max(start));
            parts.extend((length > 0).then_some(Part { node, cores, length }));
            node_start = node_end;
        }
        let largest = parts.iter().map(|part| part.length).max().unwrap_or(0);
        let is_major = |part: &Part| part.length * MINOR >= largest;
        // A few more cores are not worth a second node, unless no other rank would use that node.
        parts.retain(|part| is_major(part) || part.length == part.cores.len() * share.of);
        parts.sort_by_key(|part| part.node.number);

        let nodes = Vec::from_iter(parts.iter().map(|part| part.node.number));
        let mut cores = Vec::from_iter(parts.iter().flat_map(|part| &part.cores).copied());
        cores.sort_unstable();
        let threads = match threads {
            Threads::Exactly(threads) if threads > cores.len() => {
                return Err(format!("{threads} threads are too many for {}", name_list("core", &cores)));
            }
            Threads::Exactly(threads) => threads,
            Threads::AtMost(most) => {
                (parts.iter().map(|part| part.length).sum::<usize>() / share.of).min(most).max(1)
            }
        };
        // Any thread may take any tile of a weight, so a rank on several nodes spreads its pages over them. That
        // does not pay if it has too few threads to run on them all.
        let holds_memory = |part: &&Part| is_major(part) && part.node.has_memory && threads >= nodes.len();
        let memory = parts.iter().filter(holds_memory).map(|part| part.node.number).collect();
        Ok(Self { nodes, cores, threads, memory })
    }
}

/// What a rank's share has of one node.
struct Part<'a> {
    node: &'a Node,
    cores: Vec<usize>,
    length: usize,
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (nodes, cores) = (name_list("node", &self.nodes), name_list("core", &self.cores));
        let plural = if self.threads == 1 { "" } else { "s" };
        write!(f, "{} thread{plural} on {nodes} ({cores}), memory ", self.threads)?;
        match self.memory.len() {
            0 => write!(f, "where it is first touched"),
            1 => write!(f, "on {}", name_list("node", &self.memory)),
            _ => write!(f, "interleaved over {}", name_list("node", &self.memory)),
        }
    }
}
