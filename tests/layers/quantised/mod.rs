//! Linears from checkpoints in every format, which the tests write as each format's own tool does.

mod refusals;
mod shards;
mod writer;
