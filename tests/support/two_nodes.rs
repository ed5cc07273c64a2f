//! Two of this machine's cores, described as two NUMA nodes, and what the kernel says of a thread's binding.

#[path = "topology.rs"]
mod topology;

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use topology::Topology;

pub struct TwoNodes {
    /// The core of node 0, and that of node 1.
    pub cores: [usize; 2],
    topology: Topology,
}

impl TwoNodes {
    /// `with_memory` lists the nodes that are said to have some. Only node 0 is sure to exist.
    pub fn new(with_memory: &str) -> Self {
        let own = sched_getaffinity(None).unwrap();
        let mut own = (0..CpuSet::MAX_CPU).filter(|&core| own.is_set(core));
        let [low, high] = [(); 2].map(|()| own.next().expect("this test needs two cores"));
        // Node 0 has the higher core, so that a core's number cannot pass for its node's.
        let topology = Topology::new(&[(0, high.to_string()), (1, low.to_string())]);
        Self { cores: [high, low], topology: topology.with("node/has_memory", with_memory) }
    }

    /// Has `command` see this host, and start on the cores of `nodes`, as under taskset.
    pub fn host<'a>(&self, command: &'a mut Command, nodes: &[usize]) -> &'a mut Command {
        let mut cores = CpuSet::new();
        nodes.iter().for_each(|&node| cores.set(self.cores[node]));
        command.env("COC_TOPOLOGY_ROOT", self.topology.root()).env_remove("COC_NO_BIND");
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(move || Ok(sched_setaffinity(None, &cores)?)) }
    }

    /// The nodes on which the thread with this `folder` in /proc may run, and its memory policy.
    pub fn binding_of(&self, folder: impl AsRef<Path>) -> (Vec<usize>, String) {
        let id = folder.as_ref().file_name().unwrap().to_str().unwrap().parse().unwrap();
        let cores = sched_getaffinity(rustix::thread::Pid::from_raw(id)).unwrap();
        let nodes = Vec::from_iter((0..2).filter(|&node| cores.is_set(self.cores[node])));
        assert_eq!(cores.count() as usize, nodes.len(), "it has left the cores that it was given");
        let maps = fs::read_to_string(folder.as_ref().join("numa_maps")).unwrap();
        (nodes, maps.split_whitespace().nth(1).unwrap().to_owned())
    }
}
