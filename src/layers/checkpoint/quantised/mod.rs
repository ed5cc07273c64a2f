//! Quantised linears in the formats of compressed-tensors, DeepSeek's fp8, GPTQ and AWQ.
//!
//! ```text
//! Config (the JSON files) -> Scheme (one linear's) -> Tensors (checked against it) -> Shard (read) -> Weight
//! ```

mod compressed_tensors;
mod config;
mod methods;
mod scheme;
mod shard;
mod table;
mod tensors;

pub(super) use config::Config;
pub(super) use shard::Shard;
pub(super) use tensors::Tensors;
