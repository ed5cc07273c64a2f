//! The parameters from which operations are created.

use std::ptr;

use crate::{DataType, ffi, hccl};

/// What an [`Operation`](crate::Operation) computes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Param {
    /// A product fused with its collective.
    LinearParallel(LinearParallelParam),
    /// A local product.
    Linear(LinearParam),
    /// `ELEWISE_ADD`: the sum of two tensors, broadcast against each other.
    Add,
    /// `ACTIVATION_RELU`, for f32 and bf16. Ascend 950 lacks it.
    Relu,
    /// `ACTIVATION_GELU`, by erf.
    Gelu,
    /// `ACTIVATION_GELU`, by tanh.
    GeluTanh,
    /// The softmax along this axis.
    Softmax(i64),
}

/// `atb::infer::LinearParam`, unquantised. Inputs: x, weight, and the bias or the accumulator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinearParam {
    /// Whether x is `[k, m]`.
    pub transpose_a: bool,
    /// Whether the weight is `[n, k]`.
    pub transpose_b: bool,
    /// Whether a bias row is added.
    pub has_bias: bool,
    /// Whether the product is added to an f32 accumulator, which is also the output.
    pub en_accum: bool,
}

/// `LinearParallelParam::ParallelType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ParallelType(pub i32);

#[allow(missing_docs)]
impl ParallelType {
    pub const LINEAR_ALL_REDUCE: Self = Self(0);
    pub const LINEAR_REDUCE_SCATTER: Self = Self(1);
    pub const ALL_GATHER_LINEAR: Self = Self(2);
    pub const PURE_LINEAR: Self = Self(3);
    pub const ALL_GATHER_LINEAR_REDUCE_SCATTER: Self = Self(4);
    pub const ALLTOALLVC_ALL_GATHER_GMM: Self = Self(5);
    pub const GMM_REDUCE_SCATTER_ALLTOALLVC: Self = Self(6);
}

/// `LinearParallelParam::QuantType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QuantType(pub i32);

#[allow(missing_docs)]
impl QuantType {
    pub const UNQUANT: Self = Self(-1);
    pub const PER_TENSOR: Self = Self(0);
    pub const PER_CHANNEL: Self = Self(1);
    pub const PER_GROUP: Self = Self(2);
    pub const PER_TOKEN: Self = Self(3);
}

/// `atb::infer::CommMode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CommMode(pub i32);

impl CommMode {
    /// Each rank is a process.
    pub const MULTI_PROCESS: Self = Self(0);
    /// Each rank is a thread of one process.
    pub const MULTI_THREAD: Self = Self(1);
}

/// The grid of `ALL_GATHER_LINEAR_REDUCE_SCATTER`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TwoDimTpInfo {
    /// The ranks in a gather group.
    pub ag_dim: u16,
    /// The ranks in a scatter group.
    pub rs_dim: u16,
    /// Whether adjacent ranks gather; otherwise they sum and scatter.
    pub inner_dim_is_ag: bool,
}

/// The layout of a mixture of experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MoeInfo {
    /// The experts on this rank.
    pub local_expert_nums: i16,
    /// The size of the expert-parallel group.
    pub ep_size: i8,
    /// The size of the tensor-parallel group.
    pub tp_size: i8,
}

/// `atb::infer::LinearParallelParam`.
///
/// Inputs: x, weight, then offset and scale if quantised, then the bias, then the per-token scale.
/// With groups, the offset and the scale are `[n, groups]` if the weight is transposed, and else `[groups, n]`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LinearParallelParam {
    /// Whether the weight is `[n, k]` rather than `[k, n]`.
    pub trans_weight: bool,
    /// This rank.
    pub rank: i32,
    /// The number of ranks.
    pub rank_size: i32,
    /// The root rank.
    pub rank_root: i32,
    /// Whether a bias row is added, once, after the sum.
    pub has_residual: bool,
    /// `lcoc`, `hccl`, `lccl` or `mc2`.
    pub backend: String,
    /// A communicator for backend `hccl`, or null. It must outlive the operation.
    pub hccl_comm: hccl::Comm,
    /// Whether ranks are processes or threads.
    pub comm_mode: CommMode,
    /// A rank table for backend `hccl`, or empty.
    pub rank_table_file: String,
    /// The header's `type`.
    pub parallel_type: ParallelType,
    /// Whether `ALL_GATHER_LINEAR` gives the gathered x as a second output.
    pub keep_intermediate: bool,
    /// The quantisation.
    pub quant_type: QuantType,
    /// The rows of k in a quantisation group.
    pub quant_group_size: i32,
    /// The output's dtype for int8 input; otherwise undefined.
    pub out_data_type: DataType,
    /// The group's name. A process must use one name with one `rank_size` for good.
    pub comm_domain: String,
    /// The 2D grid. It needs headers of 8.1.RC1 or later.
    pub two_dim_tp_info: Option<TwoDimTpInfo>,
    /// The experts. It needs headers of 8.2.RC1 or later.
    pub moe_info: Option<MoeInfo>,
}

// SAFETY: `hccl_comm` is only carried here; `Operation::setup`, which uses it, is unsafe.
unsafe impl Send for LinearParallelParam {}
// SAFETY: a shared parameter only lets other threads copy `hccl_comm`.
unsafe impl Sync for LinearParallelParam {}

impl LinearParallelParam {
    /// An unquantised operation of backend `lcoc` between processes, with ATB's other defaults.
    pub fn lcoc(parallel_type: ParallelType, rank: i32, rank_size: i32, comm_domain: &str) -> Self {
        Self {
            trans_weight: true,
            rank,
            rank_size,
            rank_root: 0,
            has_residual: false,
            backend: "lcoc".into(),
            hccl_comm: ptr::null_mut(),
            comm_mode: CommMode::MULTI_PROCESS,
            rank_table_file: String::new(),
            parallel_type,
            keep_intermediate: false,
            quant_type: QuantType::UNQUANT,
            quant_group_size: 0,
            out_data_type: DataType::UNDEFINED,
            comm_domain: comm_domain.into(),
            two_dim_tp_info: None,
            moe_info: None,
        }
    }

    /// The shim's form, which borrows the strings.
    pub(crate) fn raw(&self) -> ffi::coc_atb_linear_parallel {
        let text = |text: &str| ffi::coc_atb_text { bytes: text.as_ptr().cast(), length: text.len() };
        let (grid, moe) = (self.two_dim_tp_info, self.moe_info);
        ffi::coc_atb_linear_parallel {
            trans_weight: self.trans_weight,
            rank: self.rank,
            rank_size: self.rank_size,
            rank_root: self.rank_root,
            has_residual: self.has_residual,
            backend: text(&self.backend),
            hccl_comm: self.hccl_comm,
            comm_mode: self.comm_mode.0,
            rank_table_file: text(&self.rank_table_file),
            parallel_type: self.parallel_type.0,
            keep_intermediate: self.keep_intermediate,
            quant_type: self.quant_type.0,
            quant_group_size: self.quant_group_size,
            out_data_type: self.out_data_type.0,
            comm_domain: text(&self.comm_domain),
            has_two_dim: grid.is_some(),
            ag_dim: grid.map_or(0, |grid| grid.ag_dim),
            rs_dim: grid.map_or(0, |grid| grid.rs_dim),
            inner_dim_is_ag: grid.is_some_and(|grid| grid.inner_dim_is_ag),
            has_moe: moe.is_some(),
            local_expert_nums: moe.map_or(0, |moe| moe.local_expert_nums),
            ep_size: moe.map_or(0, |moe| moe.ep_size),
            tp_size: moe.map_or(0, |moe| moe.tp_size),
        }
    }
}
