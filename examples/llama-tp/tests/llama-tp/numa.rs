//! The program on a host that is described as two NUMA nodes.

#[path = "../../../../tests/support/two_nodes.rs"]
mod two_nodes;

use std::fs;
use std::io::Read;

use serde_json::json;

use crate::checkpoint::{Checkpoint, PROMPT};
use two_nodes::TwoNodes;

#[test]
fn each_rank_decodes_on_its_own_node_and_says_so() {
    let (checkpoint, host) = (Checkpoint::new(json!({})), TwoNodes::new("0"));
    let mut command = checkpoint.command(&["--backend=cpu", "--max-tokens=1000000"]);
    let mut parent = host.host(&mut command, &[0, 1]).spawn().unwrap();
    parent.stdout.as_mut().unwrap().read_exact(&mut [0; PROMPT.len() + 1]).unwrap();
    let ranks = fs::read_to_string(format!("/proc/{0}/task/{0}/children", parent.id())).unwrap();
    let found = Vec::from_iter(ranks.split_whitespace().map(|id| host.binding_of(format!("/proc/{id}"))));
    parent.kill().unwrap();
    let said = String::from_utf8(parent.wait_with_output().unwrap().stderr).unwrap();
    assert_eq!(found, [(vec![0], "prefer:0".to_owned()), (vec![1], "default".to_owned())]);
    assert!((0..2).all(|rank| said.contains(&format!("rank {rank}: 1 thread on node {rank}"))), "{said}");
}
