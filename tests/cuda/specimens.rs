//! How the stand-in runs a block's threads, shown on the kernels of `stand-ins/cuda/specimens.cpp`.

use std::process::{Command, Output};

use crate::support::{VIOLATION, stand_in_folder};

fn run(name: &str, seed: u64) -> Output {
    let mut command = Command::new(stand_in_folder().join("specimens"));
    command.arg(name).env("COC_STAND_IN_SEED", seed.to_string()).output().unwrap()
}

#[test]
fn shuffles_shared_memory_and_votes_work_in_any_order() {
    for name in ["shuffles", "shared_memory", "votes"] {
        for seed in 0..8 {
            let output = run(name, seed);
            assert!(output.status.success(), "{name}, seed {seed}: {output:?}");
        }
    }
}

#[test]
fn the_seed_picks_the_order_of_blocks_warps_and_lanes() {
    let order = |seed| -> Vec<usize> {
        let printed = String::from_utf8(run("order", seed).stdout).unwrap();
        printed.lines().map(|line| line.parse().unwrap()).collect()
    };
    let mut orders = Vec::from_iter((0..16).map(order));
    assert_eq!(orders[1], order(1));
    for bit in [64, 32, 1] {
        assert!(orders.iter().any(|order| order[0] & bit != orders[0][0] & bit), "{bit}");
    }
    for order in &mut orders {
        order.sort_unstable();
        assert_eq!(*order, Vec::from_iter(0..128));
    }
}

#[test]
fn what_cuda_leaves_undefined_is_a_violation() {
    for (name, words) in [
        ("barrier_for_some", "only 63 of 64 threads reach the barrier"),
        ("two_barriers", "different barriers"),
        ("absent_lane", "not all lanes of the mask"),
        ("two_intrinsics", "not all lanes of the mask"),
        ("caller_outside_mask", "not in its own mask"),
        ("source_outside_mask", "reads lane 16"),
        ("misaligned_shared", "misaligned access on line"),
        ("misaligned_global", "misaligned access of 16 bytes"),
        ("outside_shared", "outside an array"),
    ] {
        for seed in 0..4 {
            let output = run(name, seed);
            let reported = String::from_utf8_lossy(&output.stderr).contains(words);
            assert!(output.status.code() == Some(VIOLATION) && reported, "{name}, seed {seed}: {output:?}");
        }
    }
}
