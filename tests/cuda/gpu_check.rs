//! The verdicts of `scripts/gpu-check`, on results that fake programs make up.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};

const PASSED: &str = r#"echo '{"check": "a graph", "outcome": "passed"}'"#;
const FAILED: &str = r#"echo '{"check": "a", "outcome": "failed", "detail": "off by one"}'; exit 1"#;

/// A run's exit status and report. It is `sh` that plays `coc`, so each subcommand is a script in the
/// working folder, as is each task of the PyTorch worker. `changes` replace some of them.
fn run(changes: &[(&str, &str)], flags: &[&str]) -> (Option<i32>, String) {
    let folder = tempfile::tempdir().unwrap();
    let usual = [
        ("info", &*info(2)),
        ("check", PASSED),
        ("bench", &bench(&[[500.0, 1000.0, 700.0]])),
        ("python", r#"exec sh "$2""#),
        ("checks", PASSED),
        ("speed", &speed(&[1.0])),
        ("fp8", &fp8(1.04)),
        ("int4", &int4([900.0, 900.0])),
        ("decode", &decode(1.2, 1.11)),
        ("all-reduce", &all_reduce(0.49)),
        ("reserve", &reserve(0.9, Some(1.02))),
        ("compute-sanitizer", PASSED),
    ];
    for (name, text) in usual.iter().chain(changes) {
        let path = folder.path().join(name);
        fs::write(&path, format!("#!/bin/sh\n[ \"${{RANK:-0}}\" = 0 ] || exec >/dev/null\n{text}\n"))
            .unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }
    let path = format!("{}:{}", folder.path().display(), env::var("PATH").unwrap());
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/gpu-check"));
    command.args(["--coc", "sh", "--python", "./python", "--report", "my report.md"]).args(flags);
    command.envs([("PATH", &*path), ("NCCL_HOSTID", "the user's"), ("COC_CACHE_DIR", "the user's")]);
    let output = command.current_dir(&folder).output().unwrap();
    assert!(!String::from_utf8_lossy(&output.stderr).contains("Traceback"), "{output:?}");
    (output.status.code(), fs::read_to_string(folder.path().join("my report.md")).unwrap_or_default())
}

#[track_caller]
fn expect(changes: &[(&str, &str)], flags: &[&str], status: i32, words: &[&str]) {
    let (actual, report) = run(changes, flags);
    assert!(actual == Some(status) && words.iter().all(|word| report.contains(word)), "{actual:?}\n{report}");
}

/// A script that prints `rows`, each with a shape.
fn printing(rows: impl Iterator<Item = Value>) -> String {
    let line = |own: Value| {
        let mut row = json!({"op": "op", "m": 1, "k": 2, "n": 3, "wrong": 0});
        row.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
        format!("echo '{row}'\n")
    };
    rows.map(line).collect()
}

fn info(cards: usize) -> String {
    let info = json!({"available": true, "stand_in": false, "devices": vec!["a"; cards], "libraries": []});
    format!("echo '{info}'")
}

/// `shapes` are the microseconds of the matmul, the unfused plan and the fused one.
fn bench(shapes: &[[f64; 3]]) -> String {
    let row = |times: &[f64; 3]| {
        let [matmul, unfused, fused] = times.map(|micros| micros / 1e6);
        json!({"gemm_seconds": matmul, "unfused_seconds": unfused, "seconds": fused, "plan": "a plan"})
    };
    format!("[ \"$2\" = all_gather_matmul ] || exit 0\n{}", printing(shapes.iter().map(row)))
}

/// `ratios` are our times over PyTorch's.
fn speed(ratios: &[f64]) -> String {
    printing(ratios.iter().map(|ratio| json!({"seconds": ratio, "pytorch_seconds": 1.0})))
}

/// `ratio` is our time over that of PyTorch's cast and product.
fn fp8(ratio: f64) -> String {
    let row = json!({"scales": "tensor", "seconds": ratio, "pytorch_seconds": 1.0, "product_seconds": 0.8});
    printing([row].into_iter())
}

/// `rates` are the GB/s of two weights of one size, on a memory that can give 1000.
fn int4(rates: [f64; 2]) -> String {
    let row = |rate| json!({"seconds": 1.0 / rate, "bytes": 1e9, "peak_bytes_per_second": 1e12});
    printing(rates.into_iter().map(row))
}

/// How many times as fast as PyTorch's compiled ones our gated and normed calls are.
fn decode(gated: f64, normed: f64) -> String {
    let row =
        |(with, gain)| json!({"with": with, "seconds": 1, "pytorch_seconds": gain, "product_seconds": 0.9});
    printing([("a gate", gated), ("a norm", normed)].into_iter().map(row))
}

/// `ratio` is our time over that of NCCL and a norm.
fn all_reduce(ratio: f64) -> String {
    printing([json!({"seconds": ratio, "pytorch_seconds": 1, "plan": "a plan"})].into_iter())
}

/// `seconds` are those of a reserve that connects nothing. `ratio` is the time of a call on another plan than
/// the plain one, over the plain one's.
fn reserve(seconds: f64, ratio: Option<f64>) -> String {
    let call = |(seconds, is_plain): (f64, bool)| {
        let (plan, reason) = ("a plan", "a reason");
        json!({"kind": "call", "seconds": seconds, "plain_seconds": 1, "is_plain": is_plain, "plan": plan, "reason": reason})
    };
    let costs = [
        json!({"kind": "memory", "after": "the join", "reported": 3 << 20, "taken": 5 << 20}),
        json!({"kind": "reserve", "seconds": 7, "connects": true}),
        json!({"kind": "reserve", "seconds": seconds, "connects": false}),
    ];
    let calls = [(1.5, true)].into_iter().chain(ratio.map(|ratio| (ratio, false)));
    printing(costs.into_iter().chain(calls.map(call)))
}

#[test]
fn a_gated_and_a_normed_call_must_each_beat_the_compiled_one() {
    let only = ["--only", "decoding"];
    expect(&[], &only, 0, &["a gate | passed | 1.200 times", "a norm | passed | 1.110 times"]);
    expect(&[("decode", &decode(1.5, 1.09))], &only, 3, &["a gate | passed", "a norm | MISSED | 1.090"]);
    expect(&[("decode", &decode(1.09, 1.5))], &only, 3, &["a gate | MISSED | 1.090", "a norm | passed"]);
}

#[test]
fn several_cards_have_targets_for_the_all_reduce_and_for_reserve() {
    let words = [
        "beside NCCL, W=8 | passed | 0.490 times",
        "its time | passed | at most 0.90 s, against 1.0; an op's first, which connects, 7.00 s",
        "its plans | passed | the worst of 1 calls",
        "| the join | 3 | 5 |",
        "| a plan | a reason |",
    ];
    expect(&[("info", &info(16))], &["--only", "W=8"], 0, &words);
    expect(&[("all-reduce", &all_reduce(0.51))], &["--only", "NCCL"], 3, &["NCCL, W=2 | MISSED | 0.510"]);
    for (seconds, ratio, status, verdict) in [
        (1.1, Some(0.5), 3, "its time | MISSED"),
        (0.5, Some(1.04), 3, "its plans | MISSED"),
        (0.5, None, 0, "its plans | not judged | every call took the plain plan"),
    ] {
        expect(&[("reserve", &reserve(seconds, ratio))], &["--only", "reserve, W"], status, &[verdict]);
    }
    let words = ["Correctness: passed. Speed: passed.", "several cards | skipped"];
    expect(&[("info", &info(1)), ("reserve", "exit 1"), ("all-reduce", "exit 1")], &[], 0, &words);
}

#[test]
fn the_peer_kernel_runs_on_one_card_without_nccl_and_must_pass_in_a_graph() {
    let on_one_card = format!(
        r#"[ "$LOCAL_RANK$NCCL_HOSTID" = 0 ] && [ -d "$COC_CACHE_DIR" ] || exit 1
           case "$*" in *"--filter peer"*) {PASSED};; esac"#
    );
    let no_graph = r#"echo '{"check": "peer", "outcome": "passed"}'"#;
    let unsupported = r#"echo '{"check": "peer graph", "outcome": "unsupported", "detail": "no IPC"}'"#;
    for (program, steps) in [("check", "peer kernel on one card"), ("compute-sanitizer", "sanitizer, peer")] {
        let only = ["--only", steps];
        expect(&[(program, &on_one_card)], &only, 0, &["W=2 | passed", "W=4 | passed"]);
        for nothing_shown in ["", "exit 2", no_graph, unsupported] {
            expect(&[(program, nothing_shown)], &only, 1, &["W=2 | FAILED", "W=4 | FAILED"]);
        }
    }
    expect(&[], &["--only", "no such step"], 1, &["steps | FAILED | 0 contain"]);
}

#[test]
fn a_result_that_cannot_be_read_fails_its_step_and_the_later_ones_still_run() {
    let words =
        ["beside PyTorch | FAILED | it could not be judged: KeyError", "Python package, W=2 | passed"];
    expect(&[("speed", "echo '{}'")], &[], 1, &words);
}

#[test]
fn fp8_and_int4_have_targets_of_their_own() {
    expect(&[], &[], 0, &["fp8 beside PyTorch | passed | 1.040 times", "one row | passed | 90.0% of"]);
    expect(&[("fp8", &fp8(1.06))], &[], 3, &["fp8 beside PyTorch | MISSED | 1.060 times"]);
    expect(&[("fp8", r#"echo '{"skipped": "no fp8"}'"#)], &[], 0, &["fp8 beside PyTorch | skipped | no fp8"]);
    // The mean of these rates would pass, but the two together take too long.
    expect(
        &[("int4", &int4([600.0, 900.0]))],
        &[],
        3,
        &["one row | MISSED | 72.0% of the memory's 1000 GB/s"],
    );
}

#[test]
fn only_shapes_that_perfect_overlap_could_bring_to_the_target_are_judged() {
    let (mostly_matmul, mostly_collective) = ([900.0, 1000.0, 950.0], [200.0, 1000.0, 850.0]);
    let (fast, slow) = ([500.0, 1000.0, 700.0], [500.0, 1000.0, 900.0]);
    for (shapes, status, verdict) in [
        (&[mostly_matmul, mostly_collective, fast][..], 0, "passed | 1.43 times as fast"),
        (&[mostly_matmul, fast, slow], 3, "MISSED | 1.26 times as fast"),
        (
            &[mostly_matmul, mostly_collective],
            0,
            "not judged | perfect overlap could not reach 1.3 on 2 of 2",
        ),
    ] {
        let row = "| op | 1 | 2 | 3 | 900.0 | 1000.0 | 950.0 | 1.053 | 1.111 | no | a plan |";
        expect(&[("bench", &bench(shapes))], &[], status, &[&format!("beside plain, W=2 | {verdict}"), row]);
    }
}

#[test]
fn speed_is_judged_by_the_geometric_mean_and_apart_from_correctness() {
    expect(
        &[("speed", &speed(&[1.25, 0.8]))],
        &[],
        0,
        &["Correctness: passed. Speed: passed.", "1.000 times"],
    );
    expect(
        &[("speed", &speed(&[1.21, 1.0]))],
        &[],
        3,
        &["Correctness: passed. Speed: MISSED.", "1.100 times"],
    );
    for step in ["check", "checks"] {
        expect(&[(step, FAILED)], &[], 1, &["Correctness: FAILED. Speed: passed.", "a: off by one"]);
    }
    let wrong = printing([json!({"seconds": 1, "pytorch_seconds": 1, "wrong": 7})].into_iter());
    expect(&[("speed", &wrong)], &[], 1, &["Correctness: FAILED.", "7 wrong"]);
}

#[test]
fn a_step_in_which_nothing_passed_fails() {
    let skipped = r#"echo '{"check": "a", "outcome": "skipped", "detail": "it rains"}'"#;
    expect(&[("checks", skipped)], &[], 1, &["W=1 | FAILED | 0 passed, 0 failed, 1 skipped"]);
    let no_package = "echo No module named coc_ops >&2; exit 1";
    expect(&[("checks", no_package)], &[], 1, &["Correctness: FAILED.", "No module named coc_ops"]);
}

#[test]
fn a_sanitizer_that_refuses_the_device_is_skipped_but_its_findings_fail() {
    let refusal = "echo '========= Error: Device not supported.'; exit 1";
    expect(
        &[("compute-sanitizer", refusal)],
        &[],
        0,
        &["compute-sanitizer | skipped", "Device not supported"],
    );
    let finding = format!("{PASSED}; echo '========= Invalid __global__ read of size 4 bytes'; exit 1");
    expect(&[("compute-sanitizer", &finding)], &[], 1, &["compute-sanitizer | FAILED", "Invalid __global__"]);
}

#[test]
fn a_race_that_only_the_sanitizers_racecheck_sees_fails() {
    let racy =
        format!("{PASSED}; [ \"$2\" != racecheck ] || {{ echo '========= Error: Race reported'; exit 1; }}");
    let words = ["compute-sanitizer | passed", "bytes | passed", "races | FAILED", "Race reported"];
    expect(&[("compute-sanitizer", &racy)], &[], 1, &words);
}

#[test]
fn a_step_that_hangs_is_ended_and_the_later_ones_still_run() {
    let hangs_alone = format!("{PASSED}; [ \"$WORLD_SIZE\" != 1 ] || exec sleep 600");
    let words = ["Correctness: incomplete.", "package, W=1 | incomplete | 1 passed", "package, W=2 | passed"];
    expect(&[("checks", &hangs_alone)], &["--seconds", "30"], 1, &words);
}

#[test]
fn a_run_that_is_killed_leaves_its_report_so_far() {
    let words = ["Correctness: incomplete.", "conformance, W=1 | passed", "Not finished: pure_matmul beside"];
    let (status, report) = run(&[("speed", "kill -KILL $PPID")], &[]);
    assert!(status.is_none() && words.iter().all(|word| report.contains(word)), "{report}");
    assert_eq!(run(&[], &["--report", "no/such/folder"]).0, Some(2));
}
