//! The conformance suite. Every rank runs it on its own context, of any backend and any size.

mod aborts;
mod any_dtype;
mod bad_keywords;
mod block_faults;
mod catalog;
mod check;
mod check_run;
mod collectives;
mod domains;
mod engine;
mod engine_streams;
mod fused;
mod graphs;
mod kernel_epilogues;
mod kernels;
mod keywords;
mod known_faults;
mod pairs;
#[cfg(feature = "cuda")]
mod peer;
mod plain_sums;
mod quant_calls;
mod quant_faults;
mod quant_values;
mod random;
mod refusals;
mod sample;
mod scheme;
mod scheme_data;

pub use check::{Check, Outcome};
pub use domains::Suite;
pub use random::{CaseSize, random_case};
