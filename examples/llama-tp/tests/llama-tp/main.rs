//! Runs the program on tiny random checkpoints. `check.py` compares it with transformers.

// Included by path, as an engine that lifts it out would.
#[allow(dead_code)]
#[path = "../../src/adapter.rs"]
mod adapter;
mod checkpoint;
mod failures;
mod generation;
mod tensors;
