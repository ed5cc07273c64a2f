//! The host's NUMA nodes, as Linux describes them.

use std::fs;
use std::path::Path;

use crate::{Error, Result};

/// Above any number of a core or a node, so that a malformed range cannot take all memory.
const MAX_NUMBER: usize = 1 << 16;

/// A NUMA node that has cores.
#[derive(Debug)]
pub struct Node {
    pub number: usize,
    /// Ascending. Each hardware thread counts as a core.
    pub cores: Vec<usize>,
    /// Whether it has memory that this process may use.
    pub has_memory: bool,
}

/// The nodes that have cores, socket by socket, from the `sys` and `proc` under `root`.
pub fn read_nodes(root: &Path) -> Result<Vec<Node>> {
    let (system, mut nodes) = (root.join("sys/devices/system"), Vec::new());
    let with_memory = read_list(&system.join("node/has_memory"))?;
    // A cpuset may withhold some nodes' memory.
    let status = fs::read_to_string(root.join("proc/self/status")).unwrap_or_default();
    let allowed = status.lines().find_map(|line| parse_list(line.strip_prefix("Mems_allowed_list:")?));
    for number in read_list(&system.join("node/online"))? {
        let cores = read_list(&system.join(format!("node/node{number}/cpulist")))?;
        let has_memory =
            with_memory.contains(&number) && allowed.as_ref().is_none_or(|allowed| allowed.contains(&number));
        nodes.extend((!cores.is_empty()).then_some(Node { number, cores, has_memory }));
    }
    // Some firmware numbers the nodes of two sockets alternately.
    nodes.sort_by_cached_key(|node| {
        read_list(&system.join(format!("cpu/cpu{}/topology/physical_package_id", node.cores[0]))).ok()
    });
    Ok(nodes)
}

fn read_list(path: &Path) -> Result<Vec<usize>> {
    let refuse = |fault: String| Error::invalid(format!("{} {fault}", path.display()));
    let text = fs::read_to_string(path).map_err(|cause| refuse(format!("cannot be read: {cause}")))?;
    parse_list(&text).ok_or_else(|| refuse(format!("holds {:?}, not a list such as 0-3,8", text.trim())))
}

/// The numbers of a list such as `0-3,8`, ascending.
pub fn parse_list(text: &str) -> Option<Vec<usize>> {
    let mut numbers = Vec::new();
    for range in text.trim().split_terminator(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (usize, usize) = (first.parse().ok()?, last.parse().ok()?);
        numbers.extend((first <= last && last < MAX_NUMBER).then_some(first..=last)?);
    }
    numbers.sort_unstable();
    numbers.dedup();
    Some(numbers)
}

/// Ascending numbers of `things`, as in "node 1" or "cores 0-3,8".
pub fn name_list(thing: &str, numbers: &[usize]) -> String {
    let ranges = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    format!("{thing}{} {}", if numbers.len() == 1 { "" } else { "s" }, Vec::from_iter(ranges).join(","))
}
