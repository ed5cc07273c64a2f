//! `coc` on a host that is described as two NUMA nodes.

#[path = "../../../tests/support/two_nodes.rs"]
mod two_nodes;

use std::fs;
use std::io::{BufRead, BufReader};

use serde_json::json;

use crate::{finish, start};
use two_nodes::TwoNodes;

const BENCH: &str = "bench --backend cpu --op matmul_all_reduce --shape 2x2x2 --iters";

#[test]
fn the_ranks_that_coc_starts_are_bound_as_info_says() {
    let host = TwoNodes::new("0");
    let on_host = |words: &str| start(|command| host.host(command, &[0, 1]).args(words.split(' ')));
    let planned = [
        format!("1 thread on node 0 (core {}), memory on node 0", host.cores[0]),
        format!("1 thread on node 1 (core {}), memory where it is first touched", host.cores[1]),
    ];
    assert_eq!(finish(on_host("info --json")).expect(0, &[]).objects()[0]["numa_bindings"], json!(planned));
    let info = finish(on_host("info --world-size 4 --threads 2")).expect(0, &[]).stdout;
    assert!(info.contains("  rank 3: not bound: 2 threads are too many for core"), "{info}");

    let endless = on_host(&format!("{BENCH} 1000000000000"));
    let mut coc = scopeguard::guard(endless, |mut coc| _ = coc.kill().and_then(|()| coc.wait()));
    let lines = BufReader::new(coc.stderr.take().unwrap()).lines().map(Result::unwrap);
    let mut said = Vec::from_iter(lines.filter(|line| line.starts_with("coc: rank")).take(2));
    said.sort();
    assert_eq!(said, [0, 1].map(|rank| format!("coc: rank {rank}: {}", planned[rank])));
    let ranks = fs::read_to_string(format!("/proc/{0}/task/{0}/children", coc.id())).unwrap();
    let found = Vec::from_iter(ranks.split_whitespace().map(|id| host.binding_of(format!("/proc/{id}"))));
    assert_eq!(found, [(vec![0], "prefer:0".to_owned()), (vec![1], "default".to_owned())]);
}

#[test]
fn a_bad_setting_of_the_binding_is_named() {
    for (name, value) in [("COC_NO_BIND", "maybe"), ("COC_TOPOLOGY_ROOT", "/no/such/folder")] {
        for words in ["info", &format!("{BENCH} 1")] {
            finish(start(|command| command.args(words.split(' ')).env(name, value)))
                .expect(2, &[name, value]);
        }
    }
}

#[test]
fn bound_and_unbound_ranks_share_their_tuned_plans() {
    let (host, cache) = (TwoNodes::new("0"), tempfile::tempdir().unwrap());
    for no_bind in ["0", "1"] {
        let words = "tune --backend cpu --op matmul_all_reduce --shape 2x2x2 --dtype f32".split(' ');
        let settings = [("COC_NO_BIND", no_bind), ("COC_CACHE_DIR", cache.path().to_str().unwrap())];
        finish(start(|command| host.host(command, &[0, 1]).args(words).envs(settings))).expect(0, &[]);
    }
    let stored = fs::read_to_string(cache.path().join("tuning-v1.json")).unwrap();
    assert_eq!(stored.matches(" cores, ").count(), 1, "{stored}");
}
