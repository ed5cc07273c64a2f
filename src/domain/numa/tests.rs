#[path = "../../../tests/support/topology.rs"]
mod described;

use super::placement::{Placement, Threads};
use super::topology::{Node, parse_list, read_nodes};
use crate::domain::cores::Share;
use described::Topology;

const ANY: Threads = Threads::AtMost(usize::MAX);

/// Two sockets of 16 cores, whose second hardware threads are numbered from 32.
fn two_sockets() -> Topology {
    Topology::new(&[(0, "0-15,32-47"), (1, "16-31,48-63")])
}

/// What becomes of each of `size` ranks that were all given `cores`.
fn plan(host: &Topology, cores: &str, size: usize, threads: Threads) -> Vec<String> {
    let (nodes, cores) = (read_nodes(host.root()).unwrap(), parse_list(cores).unwrap());
    let place = |index| Placement::new(&nodes, &cores, Share { index, of: size }, threads);
    (0..size).map(|rank| place(rank).map_or_else(|reason| reason, |place| place.to_string())).collect()
}

fn on_socket(socket: usize, threads: usize) -> String {
    let cores = ["0-15,32-47", "16-31,48-63"][socket];
    format!("{threads} threads on node {socket} (cores {cores}), memory on node {socket}")
}

#[test]
fn neighbouring_ranks_share_a_whole_node_with_both_threads_of_each_core() {
    assert_eq!(plan(&two_sockets(), "0-63", 2, ANY), [0, 1].map(|socket| on_socket(socket, 32)));
    assert_eq!(plan(&two_sockets(), "0-63", 4, ANY), [0, 0, 1, 1].map(|socket| on_socket(socket, 16)));
}

#[test]
fn a_single_rank_keeps_the_whole_host() {
    let whole = "64 threads on nodes 0-1 (cores 0-63), memory interleaved over nodes 0-1";
    assert_eq!(plan(&two_sockets(), "0-63", 1, ANY), [whole]);
    let lopsided = "18 threads on nodes 0-1 (cores 14-31), memory on node 1";
    assert_eq!(plan(&two_sockets(), "14-31", 1, ANY), [lopsided]);
}

#[test]
fn a_rank_that_spans_nodes_gets_those_of_one_socket() {
    let host = Topology::new(&[(0, "0-3"), (1, "4-7"), (2, "8-11"), (3, "12-15")]);
    let host = [(0, "0"), (4, "1"), (8, "0"), (12, "1")].into_iter().fold(host, |host, (core, socket)| {
        host.with(&format!("cpu/cpu{core}/topology/physical_package_id"), socket)
    });
    let expected = [
        "8 threads on nodes 0,2 (cores 0-3,8-11), memory interleaved over nodes 0,2",
        "8 threads on nodes 1,3 (cores 4-7,12-15), memory interleaved over nodes 1,3",
    ];
    assert_eq!(plan(&host, "0-15", 2, ANY), expected);
}

#[test]
fn where_the_counts_do_not_divide_one_rank_lies_across_so_that_all_are_equal() {
    let across = "21 threads on nodes 0-1 (cores 0-63), memory interleaved over nodes 0-1".to_owned();
    assert_eq!(plan(&two_sockets(), "0-63", 3, ANY), [on_socket(0, 21), across, on_socket(1, 21)]);
}

#[test]
fn ranks_keep_within_their_cores_and_do_not_span_nodes_for_a_few_more() {
    let nearly_even = [
        "14 threads on node 0 (cores 2-15), memory on node 0",
        "15 threads on node 1 (cores 16-31), memory on node 1",
    ];
    assert_eq!(plan(&two_sockets(), "2-31", 2, ANY), nearly_even);
    let one_node = "4 threads on node 1 (cores 16-23), memory on node 1";
    assert_eq!(plan(&two_sockets(), "16-23", 2, ANY), [one_node; 2]);
}

#[test]
fn more_ranks_than_cores_are_dealt_evenly() {
    let on = |node| format!("1 thread on node {node} (core {}), memory on node {node}", 15 + node);
    assert_eq!(plan(&two_sockets(), "15-16", 6, ANY), [0, 0, 0, 1, 1, 1].map(on));
}

#[test]
fn a_number_of_threads_is_kept_and_does_not_narrow_the_binding() {
    for threads in [Threads::Exactly(4), Threads::AtMost(4)] {
        assert_eq!(plan(&two_sockets(), "0-63", 2, threads), [0, 1].map(|socket| on_socket(socket, 4)));
    }
    let too_many = plan(&two_sockets(), "0-63", 2, Threads::Exactly(33));
    assert_eq!(too_many[1], "33 threads are too many for cores 16-31,48-63");
    let alone = "1 thread on nodes 0-1 (cores 0-63), memory where it is first touched";
    assert_eq!(plan(&two_sockets(), "0-63", 1, Threads::Exactly(1)), [alone]);
}

#[test]
fn nodes_may_be_sparse_and_lack_cores_or_memory() {
    let host = || Topology::new(&[(0, "0-3"), (1, ""), (8, "4-7"), (252, "")]);
    let expected = [
        "4 threads on node 0 (cores 0-3), memory where it is first touched",
        "4 threads on node 8 (cores 4-7), memory on node 8",
    ];
    let in_cpuset = host().with("/proc/self/status", "Mems_allowed:\t102\nMems_allowed_list:\t1,8");
    for host in [host().with("node/has_memory", "1,8,252"), in_cpuset] {
        assert_eq!(plan(&host, "0-7", 2, ANY), expected);
        assert_eq!(plan(&host, "0-7", 1, ANY), ["8 threads on nodes 0,8 (cores 0-7), memory on node 8"]);
    }
}

#[test]
fn a_core_on_no_node_or_on_two_prevents_binding() {
    for (second, cores) in [("4-7", "0-8"), ("3-7", "0-7"), ("4-7", "")] {
        let reasons = plan(&Topology::new(&[(0, "0-3"), (1, second)]), cores, 1, ANY);
        assert_eq!(reasons, ["the system does not tell one node for each of its cores"]);
    }
}

#[test]
fn a_malformed_list_is_named() {
    for list in ["3-1", "0-", "a", "0,,1", "0-99999999999"] {
        let error = read_nodes(Topology::new(&[(0, list)]).root()).unwrap_err().to_string();
        assert!(error.contains("node0/cpulist") && error.contains(list), "{error}");
    }
}

#[test]
fn on_any_host_each_rank_keeps_most_of_an_even_share_and_no_node_is_overfull() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let (mut total, size) = (0, rng.usize(1..20));
        let nodes = Vec::from_iter((0..rng.usize(2..9)).map(|number| {
            let first = total;
            total += rng.usize(1..24);
            Node { number, cores: Vec::from_iter(first..total), has_memory: true }
        }));
        let given = Vec::from_iter(0..total);
        let place = |index| Placement::new(&nodes, &given, Share { index, of: size }, ANY).unwrap();
        let ranks = Vec::from_iter((0..size).map(place));
        for rank in &ranks {
            assert!((total * 2 / 3 / size..=rank.cores.len()).contains(&rank.threads), "{rank}: {nodes:?}");
            assert!(rank.memory.iter().all(|node| rank.nodes.contains(node)), "{rank}");
            // The ranks that cannot leave this one's cores fit on them.
            let within =
                ranks.iter().filter(|other| other.nodes.iter().all(|node| rank.nodes.contains(node)));
            let threads: usize = within.map(|other| other.threads).sum();
            assert!(threads <= rank.cores.len() || size > total * 2 / 3, "{rank}: {nodes:?}");
        }
    }
}
