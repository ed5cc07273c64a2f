//! Types, traits and schedules that all backends share.
//!
//! This crate is an internal of `coc-ops`. Only what `coc-ops` re-exports is stable.
//!
//! ```text
//! Call -> Problem (validated once) -> Backend::plan (cached) -> Plan::enqueue(operands, stream)
//! ```

mod activation;
mod backend;
mod device;
mod dtype;
mod error;
mod group;
pub mod interrupt;
mod kernel;
pub mod limits;
mod linear;
mod link;
mod matrix;
mod names;
mod op;
mod primitives;
mod problem;
pub mod queue;
pub mod schedule;
mod signature;
mod stopwatch;
mod view;

pub use activation::Activation;
pub use backend::{
    Allocation, Backend, BackendInfo, Choice, Direction, Lent, Operands, Owner, Plan, Settings, Strategy,
    Visitor,
};
pub use device::{Device, Stream};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use group::{Grid2d, Group, row_block};
pub use kernel::{Batch, Epilogue, Kernel, Matmul, Softmax, Sum};
pub use linear::{Linear, WeightLayout};
pub use link::{Link, name_ranks};
pub use matrix::Matrix;
pub use op::{Op, Reduction};
pub use primitives::{Collective, Lane, Message, Primitives};
pub use problem::{Call, Packed, Place, Problem};
pub use signature::{Signature, Verdict};
pub use stopwatch::{Deadline, Stopwatch};
pub use view::{TensorView, TensorViewMut};
