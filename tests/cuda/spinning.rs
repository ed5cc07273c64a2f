//! How the stand-in runs kernels that wait for each other, shown on `stand-ins/cuda/peer_specimens.cpp`.

use std::collections::BTreeSet;
use std::process::{Command, Output};

use crate::support::{VIOLATION, stand_in_folder};

const PLACEMENTS: [&str; 4] = ["", "one_device", "processes", "processes one_device"];

fn run(words: &str, seed: u64, variables: &[(&str, &str)]) -> Output {
    let mut command = Command::new(stand_in_folder().join("peer_specimens"));
    command.args(words.split_whitespace()).env("COC_STAND_IN_SEED", seed.to_string());
    command.envs(variables.iter().copied()).output().unwrap()
}

#[track_caller]
fn printed(words: &str, seed: u64, variables: &[(&str, &str)]) -> String {
    let output = run(words, seed, variables);
    assert!(output.status.success(), "{words}, seed {seed}: {output:?}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

#[track_caller]
fn assert_ends_with(status: i32, report: &str, words: &str, seed: u64) {
    let output = run(words, seed, &[]);
    let reported = String::from_utf8_lossy(&output.stderr).contains(report);
    assert!(output.status.code() == Some(status) && reported, "{words}, seed {seed}: {output:?}");
}

#[test]
fn a_flag_overtakes_its_data_unless_barriers_and_fences_order_them() {
    for seed in 0..2 {
        assert_eq!(printed("message_passing", seed, &[]), "in order");
        for flaw in ["no_barrier", "no_device_fence", "no_system_fence"] {
            assert_eq!(
                printed(&format!("message_passing {flaw}"), seed, &[]),
                "stale",
                "{flaw}, seed {seed}"
            );
        }
    }
}

#[test]
fn stores_to_one_address_keep_their_order_and_arrive_by_the_end_of_the_kernel() {
    for seed in 0..2 {
        printed("same_address", seed, &[]);
    }
}

#[test]
fn only_a_fence_orders_two_blocks_stores_to_the_host() {
    assert_eq!(printed("host_word", 0, &[]), "the second");
    assert_eq!(printed("host_word no_fence", 0, &[]), "either");
}

#[test]
fn a_tagged_push_works_wherever_its_ranks_are() {
    for (seed, placement) in (0..).zip(PLACEMENTS) {
        for variant in ["", "voting", "eight"] {
            printed(&format!("tagged_push {placement} {variant}"), seed, &[]);
        }
    }
}

#[test]
fn each_flaw_of_a_tagged_push_gives_wrong_data() {
    for flaw in ["one_buffer", "no_check", "one_half", "host_counter"] {
        for seed in 0..4 {
            assert_ends_with(
                1,
                "right_data",
                &format!("tagged_push {flaw} {}", PLACEMENTS[seed % 2]),
                seed as u64,
            );
        }
    }
}

#[test]
fn the_seed_interleaves_blocks_and_the_kernels_of_two_streams() {
    let orders = BTreeSet::from_iter((0..16).map(|seed| printed("interleaving one_device", seed, &[])));
    assert!(orders.len() > 8, "{orders:?}");
    assert!(orders.iter().all(|order| "abcd".chars().all(|block| order.matches(block).count() == 3)));
    let overlap = |order: &str, x, y| order.find(x) < order.rfind(y) && order.find(y) < order.rfind(x);
    for (x, y) in [('a', 'b'), ('a', 'c')] {
        assert!(orders.iter().any(|order| overlap(order, x, y)), "{x} and {y}: {orders:?}");
    }
    assert!(orders.iter().any(|order| order.find('a') > order.find('b')));
    assert!(orders.iter().any(|order| order.find('a') < order.find('b')));
}

#[test]
fn blocks_are_resident_together_only_if_they_are_sure_to_fit() {
    for seed in 0..4 {
        for (words, multiprocessors, outcome) in
            [("", "4", "met"), ("small", "1", "met"), ("briefly", "3", "stuck")]
        {
            let device = [("COC_STAND_IN_MULTIPROCESSORS", multiprocessors)];
            assert_eq!(printed(&format!("grid_barrier {words}"), seed, &device), outcome, "seed {seed}");
        }
    }
}

#[test]
fn freeing_and_loading_wait_for_a_kernel_that_spins() {
    for (call, outcome) in [("allocate", "released"), ("free", "timed out"), ("load", "timed out")] {
        assert_eq!(printed(&format!("implicit_wait {call}"), 0, &[]), outcome, "{call}");
    }
}

#[test]
fn a_test_can_break_a_link_or_ipc() {
    for placement in ["", "processes"] {
        for (faults, outcome) in [
            ("1>0:absent,0>2:lossy", "0 10 20"),
            ("0>1:absent", "217 0 0"),
            ("1>0:absent,*>1:lossy", "0 0 0"),
            ("0>*:flip=101", "0 111 121"),
        ] {
            assert_eq!(printed(&format!("link {placement}"), 0, &[("COC_STAND_IN_LINKS", faults)]), outcome);
        }
    }
    assert_eq!(printed("link processes", 0, &[("COC_STAND_IN_NO_IPC_OPEN", "1")]), "205 0 0");
    let output = run("link processes", 0, &[("COC_STAND_IN_NO_IPC_EXPORT", "1")]);
    assert!(String::from_utf8_lossy(&output.stderr).contains("cuIpcGetMemHandle"), "{output:?}");
}

#[test]
fn mapping_follows_the_rules_of_the_driver_and_outlives_a_killed_peer() {
    for words in ["peer_statuses", "ipc_statuses processes", "killed_peer processes"] {
        printed(words, 0, &[]);
    }
}

#[test]
fn misuse_of_a_peers_memory_is_a_violation() {
    for (words, report) in [
        ("no_access", "without peer access"),
        ("plain_operand", "on device 0 uses memory of device 1"),
        ("plain_operand processes one_device", "memory of another process"),
        ("plain_write", "outside its operands"),
        ("atomic", "other than a relaxed load or store"),
        ("misaligned", "misaligned access of 16 bytes"),
        ("outside", "outside its relaxed operands"),
        ("not_host", "takes device memory for the host's"),
        ("freed_by_peer", "freed or closed while it ran"),
        ("inner_handle", "inside an allocation"),
        ("free_while_open processes", "another process still has open"),
        ("free_import processes", "another kind of memory"),
        ("close_own processes", "has not opened"),
        ("closed processes", "freed or not device memory"),
    ] {
        assert_ends_with(VIOLATION, report, &format!("misuse {words}"), 0);
    }
}
