#![doc = include_str!("../../docs/layers.md")]
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod attention;
mod batched;
mod check;
pub(crate) mod checkpoint;
mod gradients;
mod heads;
mod kernels;
mod mesh;
mod part;
mod sequence;
mod sharded;

pub use attention::Attention;
pub use batched::{attention_context, attention_scores, batched_matmul};
pub use checkpoint::{Checkpoint, JoinedTensor, StoredLinear, StoredTensor};
pub use gradients::Gradients;
pub use heads::Heads;
pub use mesh::Mesh;
pub use sequence::SequenceParallel;
pub use sharded::{Placement, Relabelled, ShardedLinear, ShardedTensor};
