//! The CUDA backend: cuBLASLt for products, NCCL for collectives, and a few kernels compiled by NVRTC.
//! All four libraries are loaded at run time.
//!
//! This crate is an internal of `coc-ops`. Only what `coc-ops` re-exports is stable.

mod api;
mod communicators;
mod engine;
mod fallback;
mod gpu;
mod graphs;
mod join;
mod kernels;
mod products;
#[cfg(all(test, feature = "test-real-libraries"))]
mod real_libraries;
mod vendor;

pub use engine::{EngineStream, Graph};
pub use fallback::FallbackMatmul;
pub use join::{info, open, probe};
