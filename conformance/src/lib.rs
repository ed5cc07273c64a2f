//! What is right, for every backend: case files, a float64 reference and the conformance suite.
//!
//! `coc` and the tests share this crate. It is an internal of `coc-ops` and may change in any release.

pub mod case;
mod host;
pub mod reference;
mod runner;
pub mod suite;
mod tolerance;

pub use host::{HostTensor, Values};
pub use runner::{Outputs, Staged, call_op, run_case};
pub use tolerance::Tolerance;
