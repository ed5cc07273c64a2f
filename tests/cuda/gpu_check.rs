//! The verdicts of `scripts/gpu-check`, on timings that a fake `coc` makes up.

use std::fs;
use std::process::Command;

use serde_json::json;

/// It is `sh` that gets to play `coc`, so each subcommand is a script in the working folder.
const SUBCOMMANDS: [(&str, &str); 3] = [
    ("info", r#"echo '{"available": true, "stand_in": false, "devices": ["a", "b"], "libraries": []}'"#),
    ("check", r#"echo '{"check": "graph replay", "outcome": "passed"}'"#),
    ("bench", r#"[ "$2" != all_gather_matmul ] || cat rows"#),
];

/// The report, given each shape's microseconds for the matmul, unfused and fused.
fn report(shapes: &[[f64; 3]]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let row = |times: &[f64; 3]| {
        let [matmul, unfused, fused] = times.map(|micros| micros / 1e6);
        let row = json!({
            "op": "op", "m": 1, "k": 2, "n": 3,
            "gemm_seconds": matmul, "unfused_seconds": unfused, "seconds": fused,
        });
        format!("{row}\n")
    };
    let rows: String = shapes.iter().map(row).collect();
    for (name, text) in SUBCOMMANDS.into_iter().chain([("rows", &*rows)]) {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/gpu-check"));
    let output = command.args(["--coc", "sh"]).current_dir(&folder).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).ends_with("gpu-check.md\n"), "{output:?}");
    fs::read_to_string(folder.path().join("gpu-check.md")).unwrap()
}

#[test]
fn only_shapes_that_perfect_overlap_could_bring_to_the_target_are_judged() {
    let (mostly_matmul, mostly_collective) = ([900.0, 1000.0, 950.0], [200.0, 1000.0, 850.0]);
    let (fast, slow) = ([500.0, 1000.0, 700.0], [500.0, 1000.0, 800.0]);
    for (shapes, verdict) in [
        (&[mostly_matmul, mostly_collective, fast][..], "passed | 1 of 1 shapes"),
        (&[mostly_matmul, fast, slow], "MISSED | 1 of 2 shapes"),
        (&[mostly_matmul, mostly_collective], "not judged | perfect overlap could not reach 1.3 on 2 of"),
    ] {
        let report = report(shapes);
        assert!(report.contains(&format!("| fused beside unfused, W=2 | {verdict}")), "{report}");
        assert!(
            report.contains("| op | 1 | 2 | 3 | 900.0 | 1000.0 | 950.0 | 1.053 | 1.111 | no |"),
            "{report}"
        );
    }
}
