//! The conformance suite. Every rank runs it on its own context, of any backend and any size.

mod aborts;
mod catalog;
mod check;
mod check_run;
mod collectives;
mod domains;
mod engine;
mod fused;
#[cfg(feature = "cuda")]
mod graphs;
mod kernels;
mod known_faults;
mod random;
mod refusals;

pub use check::{Check, Outcome};
pub use domains::Suite;
pub use random::{CaseSize, random_case};
