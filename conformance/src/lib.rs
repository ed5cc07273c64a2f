//! What is right, for every backend: case files, a float64 reference and the conformance suite.
//!
//! `coc` and the tests share this crate. It is an internal of `coc-ops` and may change in any release.

// A new dtype or activation must be a compile error wherever it has to be handled.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

pub mod case;
mod e4m3;
mod finish;
mod groups;
mod host;
mod interval;
pub mod quant;
pub mod reference;
mod runner;
mod staged;
pub mod suite;
mod tolerance;

pub use finish::{Expected, Finish};
pub use groups::RankGroups;
pub use host::{HostTensor, Values};
pub use runner::{Margins, Outputs, PACKED, run_case};
pub use staged::Staged;
pub use tolerance::Tolerance;
