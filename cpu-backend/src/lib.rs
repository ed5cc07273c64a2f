//! The CPU backend.
//!
//! This crate is an internal of `coc-ops` and may change in any release.

mod backend;
mod composed;
mod compute;
mod fused;
mod memory;
#[cfg(test)]
#[path = "../tests/support/quantised.rs"]
mod quantised;

pub use backend::{describe, info, open};
#[cfg(target_os = "linux")]
pub use compute::affinity;
pub use compute::{Compute, in_default_float_mode, pack};
pub use memory::available_memory;
