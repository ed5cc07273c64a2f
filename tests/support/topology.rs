//! A described host: the files in which Linux tells its NUMA nodes, in a temporary folder.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

pub struct Topology(TempDir);

impl Topology {
    /// Each node is its number and its cores, as in `0-3,8`. All have memory.
    pub fn new(nodes: &[(usize, impl AsRef<str>)]) -> Self {
        let numbers = Vec::from_iter(nodes.iter().map(|(number, _)| number.to_string())).join(",");
        let host =
            Self(TempDir::new().unwrap()).with("node/online", &numbers).with("node/has_memory", &numbers);
        nodes.iter().fold(host, |host, (number, cores)| {
            host.with(&format!("node/node{number}/cpulist"), cores.as_ref())
        })
    }

    /// Writes one line to `file`, which lies in `sys/devices/system` unless it starts with a slash.
    pub fn with(self, file: &str, line: &str) -> Self {
        let path = Path::new("/sys/devices/system").join(file);
        let path = self.root().join(path.strip_prefix("/").unwrap());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{line}\n")).unwrap();
        self
    }

    /// The value for `COC_TOPOLOGY_ROOT`.
    pub fn root(&self) -> &Path {
        self.0.path()
    }
}
