use std::collections::HashSet;

use serde_json::{Value, json};

use crate::checkpoint::{Checkpoint, HIDDEN, INTERMEDIATE, KV_FEATURES, LAYERS, PROMPT, VOCAB, report_of};

fn tokens(report: &Value) -> Vec<u64> {
    serde_json::from_value(report["token_ids"].clone()).unwrap()
}

fn words(tokens: &[u64]) -> String {
    tokens.iter().map(|token| format!(" {token}")).collect()
}

#[test]
fn every_world_size_gives_the_same_tokens() {
    let checkpoint = Checkpoint::new(json!({}));
    let alone = checkpoint.report(&["--world-size=1"]);
    assert!(tokens(&alone).into_iter().collect::<HashSet<_>>().len() > 4, "too dull to tell: {alone}");
    let layer = HIDDEN * (2 * HIDDEN + 2 * KV_FEATURES + 3 * INTERMEDIATE);
    // Of the last layer, all but the prompt's last token stop after Q, K and V.
    let spared = 4 * HIDDEN * (HIDDEN + 3 * INTERMEDIATE);
    assert_eq!(alone["flops"], 2 * ((5 + 11) * LAYERS * layer - spared + 12 * VOCAB * HIDDEN));
    for size in 2..=6 {
        let sharded = checkpoint.report(&[&format!("--world-size={size}")]);
        assert_eq!((&sharded["world_size"], tokens(&sharded)), (&json!(size), tokens(&alone)));
    }
}

#[test]
fn sixteen_bits_mostly_choose_as_f32_does() {
    let checkpoint = Checkpoint::new(json!({}));
    let choices = |dtype| {
        let prompts =
            ["1 2 3", "40 7", "9 9 52 30", "21 0", "33 18 5"].map(|words| format!("--prompt={words}"));
        prompts.map(|prompt| tokens(&checkpoint.report(&[dtype, &prompt, "--max-tokens=1"])))
    };
    let exact = choices("--dtype=f32");
    for dtype in ["--dtype=f16", "--dtype=bf16"] {
        // Rounding may settle a near tie the other way.
        let differing = choices(dtype).iter().zip(&exact).filter(|(a, b)| a != b).count();
        assert!(differing <= 1, "{dtype} differs on {differing} prompts");
    }
}

#[test]
fn decoding_agrees_with_reading_the_same_tokens_as_a_prompt() {
    for changes in [json!({}), json!({"model_type": "mistral", "sliding_window": 7})] {
        let checkpoint = Checkpoint::new(changes);
        // The cache grows while the first run decodes, and within the prompt of the second.
        let prompt = words(&(0..508).map(|index| index * index % VOCAB as u64).collect::<Vec<_>>());
        let decoded = tokens(&checkpoint.report(&[&format!("--prompt={prompt}")]));
        let resumed = tokens(&checkpoint.report(&[&format!("--prompt={prompt}{}", words(&decoded[..7]))]));
        assert_eq!(resumed[..5], decoded[7..]);
    }
}

#[test]
fn text_streams_after_the_prompt() {
    let checkpoint = Checkpoint::new(json!({}));
    let (report, output) = (checkpoint.report(&[]), checkpoint.command(&[]).output().unwrap());
    let text = words(&tokens(&report));
    assert_eq!(report["text"], text);
    assert_eq!(String::from_utf8_lossy(&output.stdout), format!("{PROMPT}{text}\n"));
    let summary = String::from_utf8_lossy(&output.stderr);
    assert!(summary.contains("tokens/s") && summary.contains("GFLOP"), "{summary}");
}

#[test]
fn it_stops_at_any_end_token_and_at_the_end_of_the_context() {
    let checkpoint = Checkpoint::new(json!({"max_position_embeddings": 5 + 9}));
    let full = checkpoint.report(&[]);
    let all = tokens(&full);
    assert_eq!((all.len(), &full["stop"]), (9, &json!("context_full")));
    assert!(tokens(&checkpoint.report(&["--max-tokens=0"])).is_empty());

    let last = (2..all.len()).find(|&index| !all[..index].contains(&all[index])).unwrap();
    checkpoint.write("generation_config.json", &json!({"eos_token_id": [999, all[last]]}));
    let ended = checkpoint.report(&[]);
    assert_eq!((&tokens(&ended)[..], &ended["stop"]), (&all[..=last], &json!("end_token")));
}

#[test]
fn both_spellings_of_rope_scaling_mean_the_same() {
    let run = |changes| tokens(&Checkpoint::new(changes).report(&[]));
    let older = run(json!({"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 4.0}}));
    assert_eq!(
        older,
        run(json!({"rope_parameters": {"rope_theta": 50, "rope_type": "linear", "factor": 4}}))
    );
    assert_ne!(older, run(json!({"rope_theta": 50.0})));
}

#[test]
fn under_a_launcher_it_is_one_rank() {
    let checkpoint = Checkpoint::new(json!({}));
    let ranks = [0, 1].map(|rank| checkpoint.launched(rank, &checkpoint).spawn().unwrap());
    let [first, second] = ranks.map(|rank| rank.wait_with_output().unwrap());
    assert!(second.status.success() && second.stdout.is_empty(), "{second:?}");
    assert_eq!(tokens(&report_of(first)), tokens(&checkpoint.report(&["--world-size=1"])));
}
