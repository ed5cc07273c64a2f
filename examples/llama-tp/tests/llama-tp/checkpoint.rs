//! A tiny random Llama, and the program run on it.

use std::collections::HashMap;
use std::fs;
use std::process::{Command, Output, Stdio};

use candle_core::{Device, Tensor};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const VOCAB: usize = 53;
pub const HIDDEN: usize = 48;
pub const INTERMEDIATE: usize = 37;
pub const KV_FEATURES: usize = 16;
pub const LAYERS: usize = 2;
pub const PROMPT: &str = "3 14 15 9 26";

pub struct Checkpoint(pub TempDir);

impl Checkpoint {
    /// `changes` replace entries of its `config.json`.
    pub fn new(changes: Value) -> Self {
        let checkpoint = Self(TempDir::new().unwrap());
        let mut config = json!({
            "model_type": "llama", "vocab_size": VOCAB, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE,
            "num_hidden_layers": LAYERS, "num_attention_heads": 6, "num_key_value_heads": 2,
            "attention_bias": true, "mlp_bias": true, "max_position_embeddings": 1 << 20,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        checkpoint.write("config.json", &config);
        let vocab: HashMap<_, _> = (0..VOCAB).map(|token| (token.to_string(), token)).collect();
        let model = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "0"});
        checkpoint
            .write("tokenizer.json", &json!({"model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}));
        checkpoint.write_weights(&weights());
        checkpoint
    }

    pub fn write(&self, file: &str, json: &Value) {
        fs::write(self.0.path().join(file), json.to_string()).unwrap();
    }

    pub fn write_weights(&self, weights: &HashMap<String, Tensor>) {
        candle_core::safetensors::save(weights, self.0.path().join("model.safetensors")).unwrap();
    }

    /// `flags` replace the tests' usual ones.
    pub fn command(&self, flags: &[&str]) -> Command {
        let prompt = format!("--prompt={PROMPT}");
        let name = |flag: &str| flag.split('=').next().map(str::to_owned);
        let generates = flags.iter().all(|flag| !flag.starts_with("--perplexity"));
        let usual =
            ["--dtype=f32", &prompt, "--max-tokens=12"].into_iter().take(if generates { 3 } else { 1 });
        let mut command = Command::new(env!("CARGO_BIN_EXE_llama-tp"));
        command.args(usual.filter(|usual| flags.iter().all(|flag| name(flag) != name(usual)))).args(flags);
        command.arg("--model").arg(self.0.path()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn report(&self, flags: &[&str]) -> Value {
        report_of(self.command(flags).arg("--json").output().unwrap())
    }

    pub fn error(&self, flags: &[&str]) -> String {
        error_of(self.command(flags).arg("--json").output().unwrap())
    }

    /// One of two ranks, as torchrun would start it. `job` keeps tests apart.
    pub fn launched(&self, rank: usize, job: &Checkpoint) -> Command {
        let mut command = self.command(&["--json"]);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", "2").env("COC_JOB_ID", job.0.path());
        command
    }
}

pub fn report_of(output: Output) -> Value {
    assert!(output.status.success(), "{output:?}");
    assert_eq!(output.stdout.iter().filter(|&&byte| byte == b'\n').count(), 1, "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

pub fn error_of(output: Output) -> String {
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

pub fn weights() -> HashMap<String, Tensor> {
    let (mut random, mut weights) = (fastrand::Rng::with_seed(1), HashMap::new());
    let mut add = |name: String, shape: &[usize]| {
        let mean = f32::from(name.contains("norm"));
        let values = (0..shape.iter().product()).map(|_| mean + random.f32() - 0.5).collect();
        weights.insert(name, Tensor::from_vec(values, shape, &Device::Cpu).unwrap());
    };
    add("model.embed_tokens.weight".to_owned(), &[VOCAB, HIDDEN]);
    add("lm_head.weight".to_owned(), &[VOCAB, HIDDEN]);
    add("model.norm.weight".to_owned(), &[HIDDEN]);
    for layer in 0..LAYERS {
        for norm in ["input_layernorm", "post_attention_layernorm"] {
            add(format!("model.layers.{layer}.{norm}.weight"), &[HIDDEN]);
        }
        for (linear, shape) in [
            ("self_attn.q_proj", [HIDDEN, HIDDEN]),
            ("self_attn.k_proj", [KV_FEATURES, HIDDEN]),
            ("self_attn.v_proj", [KV_FEATURES, HIDDEN]),
            ("self_attn.o_proj", [HIDDEN, HIDDEN]),
            ("mlp.gate_proj", [INTERMEDIATE, HIDDEN]),
            ("mlp.up_proj", [INTERMEDIATE, HIDDEN]),
            ("mlp.down_proj", [HIDDEN, INTERMEDIATE]),
        ] {
            add(format!("model.layers.{layer}.{linear}.weight"), &shape);
            add(format!("model.layers.{layer}.{linear}.bias"), &shape[..1]);
        }
    }
    weights
}
