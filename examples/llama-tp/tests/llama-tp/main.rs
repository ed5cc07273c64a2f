//! Runs the program on tiny random checkpoints. `check.py` compares it with transformers.

// The model is included by path, so that it can run on mocked ranks.
#[path = "../../src/adapter.rs"]
mod adapter;
#[path = "../../src/attention/mod.rs"]
mod attention;
#[allow(dead_code)]
#[path = "../../src/config.rs"]
mod config;
#[allow(dead_code)]
#[path = "../../src/decoding.rs"]
mod decoding;
#[path = "../../src/embedding.rs"]
mod embedding;
#[allow(dead_code)]
#[path = "../../src/llama.rs"]
mod llama;
#[path = "../../src/quantise.rs"]
mod quantise;
#[path = "../../src/rope.rs"]
mod rope;
#[path = "../../src/shards.rs"]
mod shards;
#[path = "../../src/windows.rs"]
mod windows;

mod attending;
mod calls;
mod checkpoint;
mod choosing;
mod failures;
mod generation;
mod numa;
mod quantised;
mod tensors;
