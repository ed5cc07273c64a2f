//! The CUDA backend: cuBLASLt for GEMMs, NCCL for collectives, and a few kernels compiled by NVRTC.
//! All four libraries are loaded at run time.
//!
//! This crate is an internal of `coc-ops`. Only what `coc-ops` re-exports is stable.

#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod api;
mod capabilities;
mod communicators;
mod engine;
mod gemm;
mod gpu;
mod graphs;
mod join;
mod kernels;
mod mapped_word;
mod peer;
#[cfg(all(test, feature = "test-real-libraries"))]
mod real_libraries;
mod vendor;

pub use engine::{EngineStream, FallbackMatmul, Graph};
pub use join::{info, open, probe};
