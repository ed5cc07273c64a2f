use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::{Ended, finish, start};

const CALL: &str = "--backend cpu --threads 1 --op matmul_all_reduce --dtype f32";

fn start_with_cache(folder: &Path, words: &str) -> std::process::Child {
    start(|command| command.args(words.split_whitespace()).env("COC_CACHE_DIR", folder))
}

fn with_cache(folder: &Path, words: &str) -> Ended {
    finish(start_with_cache(folder, words))
}

fn entries(folder: &Path) -> Vec<String> {
    let cache: Value = serde_json::from_slice(&fs::read(folder.join("tuning-v1.json")).unwrap()).unwrap();
    assert_eq!(cache["version"], 1);
    let machines = cache["machines"].as_object().unwrap().values();
    machines.flat_map(|entries| entries.as_object().unwrap().keys().cloned()).collect()
}

#[test]
fn eight_writers_at_once_lose_no_entry() {
    let folder = tempfile::tempdir().unwrap();
    let tune =
        |m| start_with_cache(folder.path(), &format!("tune --json {CALL} --world-size 1 --shape {m}x8x8"));
    for writer in (1..=8).map(tune).collect::<Vec<_>>() {
        let row = &finish(writer).expect(0, &["saved to"]).objects()[0];
        assert!(row["seconds"].as_f64().unwrap() <= row["default_seconds"].as_f64().unwrap());
    }
    let mut keys = entries(folder.path());
    keys.sort();
    assert!(keys.into_iter().eq((1..=8).map(|m| format!("matmul_all_reduce f32 nk m={m} k=8 n=8 fast w=1"))));
}

#[test]
fn calls_with_keywords_have_entries_of_their_own() {
    for (flags, field, key) in [
        ("--op matmul_all_reduce --residual --norm --output-dtype f32", "norm", "residual norm f32 output"),
        ("--op all_gather_matmul_v2 --gated --counts 4,0 --input-dtype f32", "gated", "gated f32 input"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let tune = format!("tune --backend cpu --threads 1 --json --shape 4x8x8 {flags}");
        let row = &with_cache(folder.path(), &tune).expect(0, &["saved to"]).objects()[0];
        assert_eq!((&row[field], &row["rejected"]), (&true.into(), &Value::Array(Vec::new())));
        let op = row["op"].as_str().unwrap();
        assert_eq!(entries(folder.path()), [format!("{op} bf16 nk m=4 k=8 n=8 fast w=2 {key}")]);
        with_cache(folder.path(), "tune --op matmul_all_reduce --gated")
            .expect(2, &["does not take --gated"]);
    }
}

#[test]
fn a_quantised_call_has_an_entry_of_its_own_which_later_calls_find() {
    let folder = tempfile::tempdir().unwrap();
    let (file, call) = (folder.path().join("tuning-v1.json"), format!("{CALL} --shape 4x256x8"));
    let tuned = "--quantize int4 --input-quant int8";
    let row = &with_cache(folder.path(), &format!("tune --json {call} {tuned}")).expect(0, &[]).objects()[0];
    assert_eq!((&row["quantize"], &row["rejected"]), (&"int4".into(), &Value::Array(Vec::new())));
    let key =
        "matmul_all_reduce f32 nk m=4 k=256 n=8 fast w=2 (int4 weight in groups of 128, dynamic int8 input)";
    assert_eq!(entries(folder.path()), [key]);

    // Which plan wins is chance, so the entry gets one that is not the default.
    let mut cache: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    let machine = cache["machines"].as_object_mut().unwrap().values_mut().next().unwrap();
    machine[key] = json!({"strategy": "unfused", "algorithm": 0});
    fs::write(&file, cache.to_string()).unwrap();
    for flags in [tuned, "--quantize int4", "--quantize int4 --input-quant int8 --block 1,32", ""] {
        let words = format!("bench --iters 1 {call} {flags}");
        let bench = start(|command| {
            command.args(words.split_whitespace()).env("COC_CACHE_DIR", folder.path()).env("COC_LOG", "debug")
        });
        let plan = if flags == tuned { "no bias): Unfused" } else { "no bias): Fused" };
        let noted = finish(bench).expect(0, &[]).stderr;
        let first = noted.lines().find(|line| line.contains("rank 0 plans matmul_all_reduce"));
        assert!(first.unwrap().contains(plan), "{flags}: {noted}");
    }
}

#[test]
fn a_damaged_cache_is_a_miss_with_a_warning_and_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let (file, tune) = (folder.path().join("tuning-v1.json"), format!("tune {CALL} --shape 4x8x8"));
    let bench = format!("bench {CALL} --shape 4x8x8 --iters 1");
    assert!(!with_cache(folder.path(), &bench).expect(0, &[]).stderr.contains("tuning"));
    with_cache(folder.path(), &tune).expect(0, &[]);
    let whole = fs::read_to_string(&file).unwrap();
    let bad_entry = whole.replace("\"strategy\"", "\"tactic\"");
    for damaged in
        [&whole[..whole.len() / 2], "", "[]", "{\"version\": 1, \"machines\": {\"a\": 3}}", &bad_entry]
    {
        fs::write(&file, damaged).unwrap();
        with_cache(folder.path(), &bench).expect(0, &["WARN", "damaged"]);
        with_cache(folder.path(), &tune).expect(0, &[]);
        assert_eq!(entries(folder.path()).len(), 1);
    }
}

#[test]
fn a_cache_that_cannot_be_written_fails_tune_but_no_op() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let folder = file.path().join("below-a-file");
    with_cache(&folder, &format!("tune {CALL} --shape 4x8x8")).expect(1, &["not saved", "COC_CACHE_DIR"]);
    with_cache(&folder, &format!("bench {CALL} --shape 4x8x8 --iters 1")).expect(0, &[]);
}
