//! How many copies of its weight a row's calls take in turn, so that no cache holds the next one.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use coc_ops::__private::available_memory;
use coc_ops::Backend;

/// For each device, and at least for each host. The largest caches of GPUs and NPUs hold less than half of it.
const LEAST_BYTES: usize = 512 << 20;
/// A cache may keep some part of a cycle that it cannot hold whole.
const TIMES_THE_CACHES: usize = 8;
/// A smaller weight would need too many copies, and its calls take their time elsewhere.
pub const SMALLEST_WEIGHT: usize = 64 << 10;

/// The default for each rank, where `local_size` of them share this host.
pub fn default_bytes(backend: Backend, local_size: usize) -> usize {
    if backend != Backend::Cpu {
        return LEAST_BYTES;
    }
    let wanted = LEAST_BYTES.max(TIMES_THE_CACHES * last_level_caches(Path::new("/sys/devices/system/cpu")));
    available_memory().map_or(wanted, |free| wanted.min(free as usize / 4)) / local_size
}

/// Enough to fill `bytes`, with the weight itself.
pub fn copies(bytes: usize, weight_bytes: usize) -> usize {
    if weight_bytes < SMALLEST_WEIGHT { 1 } else { bytes.div_ceil(weight_bytes).max(1) }
}

/// The bytes of all third-level caches that Linux describes under `cpus`.
fn last_level_caches(cpus: &Path) -> usize {
    let cache_of = |cpu: fs::DirEntry| {
        let read = |name: &str| fs::read_to_string(cpu.path().join("cache/index3").join(name)).ok();
        let kib: usize = read("size")?.trim().strip_suffix('K')?.parse().ok()?;
        Some((read("shared_cpu_list")?, kib << 10))
    };
    let by_sharers: HashMap<_, _> =
        fs::read_dir(cpus).into_iter().flatten().flatten().filter_map(cache_of).collect();
    by_sharers.values().sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_that_cores_share_counts_once() {
        let cpus = tempfile::tempdir().unwrap();
        assert_eq!(last_level_caches(cpus.path()), 0);
        for (cpu, sharers, size) in
            [(0, "0-1\n", "98304K\n"), (1, "0-1\n", "98304K\n"), (2, "2\n", "32768K\n")]
        {
            let cache = cpus.path().join(format!("cpu{cpu}/cache/index3"));
            fs::create_dir_all(&cache).unwrap();
            fs::write(cache.join("shared_cpu_list"), sharers).unwrap();
            fs::write(cache.join("size"), size).unwrap();
        }
        assert_eq!(last_level_caches(cpus.path()), 128 << 20);
    }
}
