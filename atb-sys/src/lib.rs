#![doc = include_str!("../README.md")]

pub mod acl;
pub mod aclnn;
mod atb;
mod error;
#[allow(missing_docs, non_camel_case_types)]
pub mod ffi;
pub mod hccl;
mod library;
mod operation;
mod params;
mod tensor;
mod traps;

pub use atb::{Atb, Context};
pub use error::{Api, Error, Result};
pub use operation::{Operation, Ready};
pub use params::{
    CommMode, LinearParallelParam, LinearParam, MoeInfo, ParallelType, Param, QuantType, TwoDimTpInfo,
};
pub use tensor::{DataType, Format, Tensor};
// Its bounds follow lcoc's tilings, so it serves the Ascend backend and is no part of the stable interface.
#[doc(hidden)]
pub use traps::is_small_all_reduce;
