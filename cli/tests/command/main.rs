//! The `coc` command, run as a user would.

mod bench;
#[cfg(target_os = "linux")]
mod numa;
mod run;
#[cfg(target_os = "linux")]
mod signals;
#[cfg(target_os = "linux")]
mod surroundings;
mod tune;

use std::ffi::OsStr;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

struct Ended {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Ended {
    #[track_caller]
    fn expect(self, status: i32, words: &[&str]) -> Self {
        assert_eq!(self.status, Some(status), "{}{}", self.stdout, self.stderr);
        for word in words {
            assert!(self.stderr.contains(word), "no {word:?} in {}", self.stderr);
        }
        self
    }

    fn objects(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

fn start(configure: impl FnOnce(&mut Command) -> &mut Command) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_coc"));
    configure(command.stdout(Stdio::piped()).stderr(Stdio::piped())).spawn().unwrap()
}

fn coc(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Ended {
    finish(start(|command| command.args(args)))
}

fn finish(child: Child) -> Ended {
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ended { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

fn coc_with(words: &str) -> Ended {
    coc(words.split_whitespace())
}

#[test]
fn check_passes_with_processes_as_ranks() {
    let ended = coc_with("check --backend cpu --world-size 3 --json").expect(0, &[]);
    let rows = ended.objects();
    assert!(rows.len() > 60);
    assert!(rows.iter().all(|row| row["outcome"] == "passed" && row["world_size"] == 3));
}

#[test]
fn a_check_that_needs_peers_is_skipped_on_one_rank_and_is_no_pass() {
    let rows = coc_with("check --backend cpu --world-size 1 --json --filter abort").expect(3, &[]).objects();
    assert_eq!(rows.len(), 4);
    assert!(
        rows.iter().all(|row| row["outcome"] == "skipped" && row["detail"] == "it needs two ranks or more")
    );
    let printed = coc_with("check --backend cpu --world-size 1 --filter refuse").expect(0, &[]).stdout;
    assert!(printed.ends_with("1 passed, 0 failed, 0 unsupported, 1 skipped\n"), "{printed}");
}

#[test]
fn check_refuses_a_filter_that_matches_nothing() {
    coc_with("check --backend cpu --filter nothing-like-it").expect(2, &["nothing-like-it"]);
}

#[test]
fn info_lists_every_backend_and_says_why_one_is_unavailable() {
    let rows = coc_with("info --json").expect(0, &[]).objects();
    assert_eq!(
        rows.iter().map(|row| row["backend"].as_str().unwrap()).collect::<Vec<_>>(),
        ["cpu", "cuda", "ascend"]
    );
    assert_eq!(rows[0]["available"], true);
    assert!(rows.iter().all(|row| row["available"] == row["reason"].is_null()));
}

#[test]
fn a_backend_asked_for_by_name_never_falls_back() {
    for backend in [coc_ops::Backend::Cuda, coc_ops::Backend::Ascend] {
        let ended =
            coc_with(&format!("bench --json --iters 1 --op pure_matmul --shape 2x2x2 --backend {backend}"));
        match backend.info() {
            Ok(_) => assert!(ended.objects().iter().all(|row| row["backend"] == backend.name())),
            Err(reason) => assert_eq!(ended.expect(1, &[backend.name(), &reason.to_string()]).stdout, ""),
        }
    }
}

#[test]
fn help_lists_the_values_of_each_flag() {
    for (command, list) in [
        ("bench", "auto, cpu, cuda or ascend"),
        ("bench", "f16, bf16 or f32; repeatable"),
        ("bench", "kn or nk"),
        ("run", "none, relu, leaky_relu, gelu, gelu_tanh, quick_gelu, sigmoid or silu"),
    ] {
        let help = coc([command, "--help"]).expect(0, &[]).stdout;
        assert!(help.contains(list), "no {list:?} in {help}");
    }
}

#[test]
fn bad_flags_are_usage_errors() {
    for (flags, word) in [
        ("--world-size 0", "1 to 1024"),
        ("--world-size 5000", "1 to 1024"),
        ("--threads 0", "1 to 1024"),
        ("--timeout 0", "above 0"),
        ("--timeout nan", "above 0"),
        ("--backend tpu", "auto, cpu, cuda, ascend"),
        ("--op barrier", "matmul_all_reduce"),
        ("--op all_reduce --prepare", "all_reduce has no weight"),
        ("--op all_gather --quantize int8", "all_gather has no weight"),
        ("--op all_gather --output-dtype f32", "all_gather does not take --output-dtype"),
        ("--op all_reduce --input-dtype f32", "all_reduce does not take --input-dtype"),
        ("--op all_gather_columns --counts 1,1", "all_gather_columns does not take --counts"),
        ("--shape 0..4x4x4", "start at 1 or more"),
        ("--shape 8..4x4x4", "cannot fall"),
        ("--shape 1..x4x4", "MxKxN"),
        ("--shape 4", "MxKxN"),
        ("--rotate -1", "-1"),
        (
            "--backend cpu --rotate 4000000000",
            "--rotate: pure_matmul at 8x2048x4096 in bf16 is too large for memory",
        ),
        ("--dtype f64", "expected f16, bf16 or f32"),
        ("--dtype i8", "expected f16, bf16 or f32"),
        ("--input-dtype u8", "expected f16, bf16 or f32"),
        ("--dtype f32 --output-dtype bf16", "in f32: --output-dtype is bf16"),
        ("--residual --residual-dtype f16", "in bf16: --residual-dtype is f16"),
        ("--residual-dtype f32", "--residual\n"),
        ("--norm-eps 1e-5", "--norm\n"),
        ("--norm-offset 1", "--norm\n"),
        ("--norm --norm-eps -1e-5", "not negative"),
        ("--norm --norm-offset 1e39", "finite"),
        ("--gated --op matmul_all_reduce", "matmul_all_reduce does not take --gated"),
        ("--residual --op pure_matmul,all_gather_matmul", "all_gather_matmul does not take --residual"),
        ("--norm --op all_gather_matmul_reduce_scatter", "does not take --norm"),
        ("--counts 1,1 --op pure_matmul", "pure_matmul does not take --counts"),
        ("--gated --norm --counts 1,1", "no op takes --gated, --norm and --counts together"),
        ("--gated --shape 4x4x5", "even N, not 5"),
        ("--counts 1,2,3", "each of the 2 ranks, but has 3"),
        ("--counts 1,2 --shape 4x4x4", "adds up to 3, but M is 4"),
        ("--counts 1,18446744073709551615", "--counts"),
        ("--quantize int2", "expected int8, fp8 or int4"),
        ("--quantize int8 --block 128", "two whole numbers"),
        ("--quantize int8 --block 0,128", "two whole numbers"),
        ("--quantize fp8 --zero-point", "an fp8 weight has none"),
        ("--quantize int8 --input-quant int4", "int8, fp8"),
        ("--quantize int8 --input-dtype f32", "cannot be used with"),
        ("--quantize int8 --static-input", "--input-quant <CODES>\n"),
        ("--input-quant int8", "--quantize <CODES>\n"),
        ("--block 1,32", "--quantize <CODES>\n"),
        ("--zero-point", "--quantize <CODES>\n"),
        ("--shape 4x4", "MxKxN"),
        ("--iters 0", "--iters"),
        ("--ag-dim 3", "world size 2"),
        ("--op all_gather_matmul_reduce_scatter --shape 3x4x4", "divide"),
    ] {
        assert_eq!(coc_with(&format!("bench {flags}")).expect(2, &[word]).stdout, "");
    }
}
