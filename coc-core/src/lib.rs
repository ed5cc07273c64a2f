//! Types, traits and schedules that all backends share.
//!
//! This crate is an internal of `coc-ops`. Only what `coc-ops` re-exports is stable.
//!
//! ```text
//! Request -> Problem (validated once) -> Backend::plan (cached) -> Plan::enqueue(operands, stream)
//! ```

#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod activation;
mod backend;
pub mod device;
mod dtype;
mod error;
mod fp8;
mod group;
pub mod interrupt;
mod kernel;
pub mod limits;
mod linear;
mod link;
mod location;
mod matrix;
mod memory;
mod names;
mod op;
mod primitives;
mod problem;
pub mod quant;
mod request;
mod role;
pub mod schedule;
mod signature;
mod timeline;
mod transport;
mod validate;
mod view;
pub mod wait;

pub use activation::{Activation, ActivationFn};
pub use backend::{Backend, BackendInfo, Plan, PlanConfig, Settings, Strategy};
pub use dtype::{DType, Element, Float, Scalar};
pub use error::{Error, ErrorKind, Result};
pub use fp8::F8E4M3;
pub use group::{Blocks, Grid2d, Group, row_block};
pub use kernel::{Batch, Epilogue, Gemm, Kernel, Norm, Softmax, Sum};
pub use linear::Linear;
pub use link::{Link, agree, all_gather, decode, encode, name_ranks};
pub use location::{Device, Stream};
pub use matrix::Matrix;
pub use memory::{Allocation, BorrowedWorkspace, DeviceMemory, Direction, Owner, vendor_memory};
pub use names::name_all;
pub use op::{Gather, Local, Op, Pattern, Reduce, Reduction};
pub use primitives::{Collective, CollectiveKind, Message, NativeCollective, Primitives, StreamRole};
pub use problem::{Problem, RankInfo, Spec};
pub use request::{NormOptions, Operands, Options, Request, UserKernel, WeightLayout};
pub use role::{Access, ByRole, Need, Role, Roles};
pub use signature::{CallFlag, Description, Signature, Verdict};
pub use timeline::Timeline;
pub use transport::{SharedStages, Stage, StageStep, Transport};
pub use view::{TensorView, TensorViewMut};
pub use wait::{Deadline, Stopwatch};
