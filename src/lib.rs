//! Tensor-parallel linear layers as one call: a matmul fused with its collective, with the same
//! meaning on CPUs, NVIDIA GPUs and Ascend NPUs.
//!
//! Each rank joins a [`Domain`] and gets a [`Context`], whose methods are the operations. Tensors
//! are borrowed [`TensorView`]s, and a [`Linear`] names a weight with its bias and activation or gate.
//! An [`Output`] can add the result to a residual and norm it. [`Context::prepare`] takes quantised weights.
//!
//! ```
//! use coc_ops::{Backend, Context, Domain, Linear, TensorView, TensorViewMut};
//!
//! fn rank_main(domain: Domain) -> coc_ops::Result<[f32; 2]> {
//!     let ctx = Context::builder().backend(Backend::Cpu).join(domain)?;
//!     // This rank's half of the hidden features, and the matching columns of the weight.
//!     let hidden = [[1.0_f32, 2.0], [3.0, 4.0]][ctx.rank()];
//!     let weight = [1.0_f32, 1.0, 0.0, 1.0];
//!     let bias = [100.0_f32, 200.0];
//!     let down = Linear::nk(TensorView::new(&weight, &[2, 2])?).bias(TensorView::new(&bias, &[2])?);
//!
//!     let mut output = [0.0_f32; 2];
//!     ctx.matmul_all_reduce(TensorView::new(&hidden, &[1, 2])?, &down, TensorViewMut::new(&mut output, &[1, 2])?)?;
//!     Ok(output)
//! }
//!
//! // Under torchrun, mpirun or srun, each process would call `rank_main(Domain::from_env()?)`.
//! let ranks: Vec<_> = Domain::threads(2)?.into_iter().map(|domain| std::thread::spawn(|| rank_main(domain))).collect();
//! for rank in ranks {
//!     assert_eq!(rank.join().unwrap()?, [110.0, 206.0]);
//! }
//! # Ok::<(), coc_ops::Error>(())
//! ```

mod backends;
mod builder;
mod context;
mod deferred;
mod domain;
mod flops;
pub mod layers;
pub mod mock;
mod outline;
mod output;
mod tensor;
mod tuning;

pub use backends::Backend;
pub use builder::ContextBuilder;
pub use coc_core::quant::{InputQuant, PreparedWeight, Weight};
pub use coc_core::{
    Activation, BackendInfo, DType, Device, DeviceMemory, Element, Error, ErrorKind, F8E4M3, Grid2d, Linear,
    Op, Reduction, Result, Stream, TensorView, TensorViewMut, WeightLayout, row_block,
};
pub use context::{Context, Explanation, Queue, WithCounts};
pub use domain::Domain;
pub use flops::Flops;
pub use half::{bf16, f16};
pub use outline::Outline;
pub use output::{Output, RmsNorm};
pub use tensor::Tensor;
pub use tuning::Tuning;

/// The examples of the manual run as tests.
#[cfg(doctest)]
#[doc = concat!(include_str!("../README.md"), include_str!("../docs/operations.md"), include_str!("../docs/quantisation.md"))]
struct Manual;

/// For the command and the other front doors of this workspace; not part of the stable interface.
#[doc(hidden)]
pub mod __private {
    pub use crate::deferred::Deferred;
    pub use crate::domain::planned_bindings;
    pub use crate::layers::checkpoint::{dtype_stored_as, stored_dtype};
    #[cfg(feature = "ascend")]
    pub use coc_ascend_backend::{EngineStream as AscendStream, Graph as AscendGraph};
    pub use coc_cpu_backend::available_memory;
    #[cfg(feature = "cuda")]
    pub use coc_cuda_backend::{EngineStream, FallbackMatmul, Graph};
    pub use coc_link::random_token;

    /// The target triple of this build.
    pub const TARGET: &str = env!("COC_BUILD_TARGET");
    /// Its features, with commas.
    pub const FEATURES: &str = env!("COC_BUILD_FEATURES");
}
