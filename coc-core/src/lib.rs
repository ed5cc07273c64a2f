//! Types, traits and schedules that all backends share.
//!
//! This crate is an internal of `coc-ops`. Only what `coc-ops` re-exports is stable.
//!
//! ```text
//! Call -> Problem (validated once) -> Backend::plan (cached) -> Plan::enqueue(operands, stream)
//! ```

mod activation;
mod backend;
pub mod device;
mod dtype;
mod error;
mod group;
pub mod interrupt;
mod kernel;
pub mod limits;
mod linear;
mod link;
mod location;
mod matrix;
mod names;
mod op;
mod primitives;
mod problem;
pub mod schedule;
mod signature;
mod tensor_path;
mod view;
pub mod wait;

pub use activation::{Activation, ActivationFn};
pub use backend::{
    Allocation, Backend, BackendInfo, BorrowedWorkspace, Direction, Operands, Owner, Plan, PlanConfig,
    Settings, Strategy, UserKernel,
};
pub use dtype::{DType, Element, Float, Scalar};
pub use error::{Error, ErrorKind, Result};
pub use group::{Grid2d, Group, row_block};
pub use kernel::{Batch, Epilogue, Gemm, Kernel, Softmax, Sum};
pub use linear::{Linear, WeightLayout};
pub use link::{Link, agree, all_gather, decode, encode, name_ranks};
pub use location::{Device, Stream};
pub use matrix::Matrix;
pub use op::{Op, Reduction};
pub use primitives::{Collective, Message, Primitives, StreamRole};
pub use problem::{Call, Packed, Problem, RankInfo};
pub use signature::{Signature, Verdict};
pub use tensor_path::{SharedStages, Stage, StageStep, TensorPath, TransferBuffer};
pub use view::{TensorView, TensorViewMut};
pub use wait::{Deadline, Stopwatch};
