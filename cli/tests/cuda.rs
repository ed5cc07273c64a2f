//! The command on the CUDA stand-ins, with processes as ranks:
//! `scripts/simulate cuda cargo test -p coc-cli --features cuda --test cuda`.

#[path = "../../tests/support/topology.rs"]
mod topology;

use std::process::Command;

use serde_json::Value;

/// Runs `coc` with `arguments`, expects success, and gives what it printed and what it noted.
fn coc(arguments: &[&str]) -> (String, String) {
    assert!(std::env::var_os("COC_CUDA_LIBRARY_PATH").is_some(), "run this under `scripts/simulate cuda`");
    let cache = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_coc"));
    let output = command.args(arguments).env("COC_CACHE_DIR", cache.path()).output().unwrap();
    let [printed, noted] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{arguments:?}: {}\n{printed}{noted}", output.status);
    (printed, noted)
}

fn rows(arguments: &[&str]) -> Vec<Value> {
    let (printed, _) = coc(&[arguments, &["--json"]].concat());
    printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn conforms(size: &str, reduction: &str) {
    let arguments = ["--backend", "cuda", "--world-size", size, "--reduction", reduction, "--timeout", "300"];
    let (printed, noted) = coc(&[&["check"], &arguments[..]].concat());
    let skipped = if size == "1" { 35 } else { 0 };
    assert!(printed.ends_with(&format!(" 0 failed, 0 unsupported, {skipped} skipped\n")), "{printed}");
    assert!(["graph replay", "stream switch", "stuck work"].iter().all(|name| printed.contains(name)));
    assert!(printed.contains("cuda (stand-in libraries)") && noted.contains("no hardware is tested"));
}

// More ranks, and both modes at every size, take too long here; scripts/full-check runs them.
macro_rules! conformance {
    ($($name:ident: $size:literal $reduction:literal,)+) => {
        $(#[test]
        fn $name() {
            conforms($size, $reduction);
        })+
    };
}

conformance! {
    one_rank_conforms: "1" "fast",
    two_ranks_conform: "2" "exact",
    three_ranks_conform: "3" "fast",
    four_ranks_conform: "4" "exact",
}

#[test]
fn ranks_on_gpus_are_not_bound_to_numa_nodes() {
    let host = topology::Topology::new(&[(0, "0"), (1, "1-1023")]);
    for (backend, is_bound) in [("auto", false), ("cpu", true)] {
        let words = "bench --op pure_matmul --shape 2x2x2 --iters 1 --backend".split(' ');
        let mut command = Command::new(env!("CARGO_BIN_EXE_coc"));
        let output = command.args(words).arg(backend).env("COC_TOPOLOGY_ROOT", host.root()).output().unwrap();
        let noted = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && noted.contains(" on node") == is_bound, "{backend}: {noted}");
    }
}

#[test]
fn the_peer_kernel_conforms_on_one_gpu_and_is_unsupported_without_an_arena() {
    let check = |variable: &str, size| {
        let words = "check --backend cuda --reduction fast --filter peer --world-size".split(' ');
        let output =
            Command::new(env!("CARGO_BIN_EXE_coc")).args(words).arg(size).env(variable, "1").output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    let shared = check("COC_STAND_IN_DEVICES", "2");
    assert!(shared.contains("graph replay") && shared.contains(" 0 failed, 0 unsupported"), "{shared}");
    let refused = check("COC_STAND_IN_NO_IPC_OPEN", "2");
    let words = [" 0 failed, 18 unsupported", "there is no peer arena", "cuIpcOpenMemHandle"];
    assert!(words.iter().all(|word| refused.contains(word)), "{refused}");
}

#[test]
fn the_check_of_overlapped_plans_gets_them_on_four_ranks() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_coc"));
    let words = "check --backend cuda --world-size 4 --reduction fast --filter".split(' ');
    let output = command
        .args(words)
        .arg("plans on aligned shapes bf16")
        .env("COC_LOG", "debug")
        .env("COC_STAND_IN_NCCL_VERSION", "23007")
        .output()
        .unwrap();
    let noted = String::from_utf8_lossy(&output.stderr);
    let plans: Vec<_> = noted.lines().filter(|line| line.contains("rank 0 plans")).collect();
    assert!(output.status.success() && plans.len() >= 20, "{noted}");
    assert!(["Window+", "matmul 4 x", "every"].iter().all(|step| noted.contains(step)), "{noted}");
    assert!(plans.iter().all(|plan| plan.contains("Overlapped")), "{plans:#?}");
}

#[test]
fn every_case_file_is_right_with_the_cpu_backends_flops() {
    let folder = |name| std::fs::read_dir(format!("{}/../{name}/cases", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let paths = folder("tests")
        .chain(folder("conformance"))
        .map(|entry| entry.unwrap().path().into_os_string().into_string().unwrap());
    let cases: Vec<_> = paths.filter(|path| path.ends_with(".safetensors")).collect();
    assert!(cases.len() >= 36);
    for case in &cases {
        let on_cpu = rows(&["run", case, "--backend", "cpu"]).remove(0);
        for reduction in ["fast", "exact"] {
            let row = rows(&["run", case, "--backend", "cuda", "--reduction", reduction]).remove(0);
            assert!(
                row["backend"] == "cuda" && row["wrong"] == 0 && row["flops"] == on_cpu["flops"],
                "{case}: {row}"
            );
        }
    }
}

#[test]
fn auto_takes_cuda_and_bench_checks_each_op() {
    let rows = rows(&["bench", "--shape", "8x32x16", "--iters", "2", "--world-size", "4"]);
    assert!(
        rows.len() >= 6 && rows.iter().all(|row| row["backend"] == "cuda" && row["wrong"] == 0),
        "{rows:?}"
    );
}

#[test]
fn bench_checks_plain_collectives_and_the_copies_of_a_weight() {
    let plain = "--op all_reduce,reduce_scatter,all_gather,all_gather_columns --shape 8x16";
    for (flags, count, rotates) in
        [(plain, 4, false), ("--op pure_matmul --shape 1x256x256 --quantize int8", 1, true)]
    {
        let rows =
            rows(&Vec::from_iter(format!("bench --backend cuda --iters 1 --rotate 1 {flags}").split(' ')));
        assert_eq!(rows.len(), count);
        assert!(
            rows.iter().all(|row| row["wrong"] == 0 && (row["weight_copies"].as_u64() > Some(1)) == rotates),
            "{rows:?}"
        );
    }
}

#[test]
fn bench_times_and_names_the_plan_that_reserve_picks() {
    let bench = "bench --backend cuda --shape 8x32x16 --iters 2 --op";
    // On the stand-ins' clock the peer kernel saves the norm's launch.
    for (flags, plan, reason) in [
        ("matmul_all_reduce --norm", "fused", "reserved"),
        ("matmul_reduce_scatter --counts 7,1", "unfused", "default: a call with counts"),
    ] {
        let row = rows(&Vec::from_iter(format!("{bench} {flags}").split(' '))).remove(0);
        assert!(row["plan"].as_str().unwrap().starts_with(plan), "{row}");
        assert!(row["reason"].as_str().unwrap().starts_with(reason), "{row}");
        assert!(row["reserve_seconds"].as_f64() > Some(0.0) && row["wrong"] == 0, "{row}");
    }
    let (printed, _) = coc(&Vec::from_iter(bench.split(' ').chain(["all_gather_matmul"])));
    assert!(printed.contains("\n#   plan: unfused, algorithm 0; reserve took "), "{printed}");
}

#[test]
fn info_says_that_it_sees_stand_ins() {
    let (printed, _) = coc(&["info", "--backend", "cuda"]);
    let words = ["stand-in libraries", "device 15: Stand-in GPU", "NCCL 2.28.9", "libcublasLt.so.13"];
    assert!(words.iter().all(|word| printed.contains(word)), "{printed}");
}

#[test]
fn tune_times_chunks_and_cublaslts_algorithms() {
    let row = rows(&["tune", "--backend", "cuda", "--op", "matmul_reduce_scatter", "--shape", "32x16x16"])
        .remove(0);
    // Five arrangements, each with four algorithms.
    assert!(row["candidates"].as_u64() >= Some(20) && row["rejected"] == Value::Array(Vec::new()), "{row}");
}
