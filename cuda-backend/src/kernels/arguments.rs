//! The kernels' arguments. Each struct here has a twin in `common.cu` or `kernels.cu`.

use coc_core::{ActivationFn, Epilogue, Error, Float, Gemm, Matrix, Norm, Result, Softmax, Sum};

/// The elements that a thread of a wide kernel takes, and the alignment that wide accesses need.
pub(super) const WIDE_ELEMENTS: usize = 8;
pub(crate) const WIDE_BYTES: usize = 16;

#[repr(C)]
#[derive(Default)]
pub(super) struct Operand {
    address: usize,
    dtype: usize,
    pitch: usize,
}

#[repr(C)]
pub(super) struct EpilogueArguments {
    bias: Operand,
    activation: usize,
    up_offset: usize,
}

#[repr(C)]
pub(super) struct SumArguments {
    first: Operand,
    out: Operand,
    residual: Operand,
    epilogue: EpilogueArguments,
    rows: usize,
    cols: usize,
    count: usize,
    stride: usize,
}

#[repr(C)]
pub(super) struct NormArguments {
    sum: SumArguments,
    weight: Operand,
    eps: f32,
    offset: f32,
}

#[repr(C)]
pub(super) struct CopyArguments {
    from: usize,
    from_pitch_bytes: usize,
    to: usize,
    to_pitch_bytes: usize,
    rows: usize,
    row_bytes: usize,
}

#[repr(C)]
pub(super) struct SoftmaxArguments {
    scores: Operand,
    out: Operand,
    rows: usize,
    cols: usize,
    causal_queries: usize,
}

#[repr(C)]
pub(super) struct MatmulArguments {
    a: Operand,
    b: Operand,
    out: Operand,
    epilogue: EpilogueArguments,
    rows: usize,
    cols: usize,
    k: usize,
    a_transposed: usize,
    b_transposed: usize,
    accumulate: usize,
    scale: f32,
}

#[repr(C)]
pub(super) struct SignalArguments {
    pub(super) address: usize,
    pub(super) value: usize,
}

const _: () = assert!(usize::BITS == 64, "CUDA needs a 64-bit target");

/// It is 0 for a single row, which then serves every row of the output.
fn pitch_of(matrix: Matrix) -> usize {
    if matrix.rows == 1 { 0 } else { matrix.pitch }
}

pub(super) fn pitch_bytes(matrix: Matrix) -> usize {
    pitch_of(matrix) * matrix.dtype.size()
}

/// Whether every row starts at a multiple of `bytes`.
pub(crate) fn has_aligned_rows(matrix: Matrix, bytes: usize) -> bool {
    (matrix.ptr.addr() | pitch_bytes(matrix)).is_multiple_of(bytes)
}

impl TryFrom<Matrix> for Operand {
    type Error = Error;

    fn try_from(matrix: Matrix) -> Result<Self> {
        // `load`, `store` and `round_to` in `common.cu` need a branch for each code.
        let dtype = match matrix.dtype.float()? {
            Float::F16 => 0,
            Float::BF16 => 1,
            Float::F32 => 2,
        };
        Ok(Self { address: matrix.ptr.addr(), dtype, pitch: pitch_of(matrix) })
    }
}

impl Operand {
    pub(super) fn optional(matrix: Option<Matrix>) -> Result<Self> {
        matrix.map_or(Ok(Self::default()), Self::try_from)
    }
}

impl EpilogueArguments {
    pub(super) fn new(Epilogue { bias, activation, gated }: Epilogue, out_cols: usize) -> Result<Self> {
        // `activate` in `common.cu` needs a case for each code.
        let activation = match activation.exhaustive() {
            ActivationFn::None => 0,
            ActivationFn::Relu => 1,
            ActivationFn::LeakyRelu => 2,
            ActivationFn::Gelu => 3,
            ActivationFn::GeluTanh => 4,
            ActivationFn::QuickGelu => 5,
            ActivationFn::Sigmoid => 6,
            ActivationFn::Silu => 7,
        };
        Ok(Self { bias: Operand::optional(bias)?, activation, up_offset: if gated { out_cols } else { 0 } })
    }
}

impl SumArguments {
    /// All of `sum` but its norm, which `NormArguments` adds.
    pub(super) fn new(sum: &Sum) -> Result<Self> {
        let Sum { first, count, stride, epilogue, residual, norm: _, out } = *sum;
        Ok(Self {
            first: first.try_into()?,
            out: out.try_into()?,
            residual: Operand::optional(residual)?,
            epilogue: EpilogueArguments::new(epilogue, out.cols)?,
            rows: out.rows,
            cols: out.cols,
            count,
            stride,
        })
    }
}

impl NormArguments {
    pub(super) fn new(sum: SumArguments, Norm { weight, eps, offset }: Norm) -> Result<Self> {
        Ok(Self { sum, weight: weight.try_into()?, eps, offset })
    }
}

impl CopyArguments {
    pub(super) fn new(from: Matrix, to: Matrix) -> Self {
        Self {
            from: from.ptr.addr(),
            from_pitch_bytes: pitch_bytes(from),
            to: to.ptr.addr(),
            to_pitch_bytes: pitch_bytes(to),
            rows: to.rows,
            row_bytes: to.row_bytes(),
        }
    }
}

impl SoftmaxArguments {
    pub(super) fn new(&Softmax { scores, out, causal_queries }: &Softmax) -> Result<Self> {
        let (rows, cols, causal_queries) = (out.rows, out.cols, causal_queries.unwrap_or(0));
        Ok(Self { scores: scores.try_into()?, out: out.try_into()?, rows, cols, causal_queries })
    }
}

impl MatmulArguments {
    /// The first GEMM of the batch.
    pub(super) fn new(gemm: &Gemm) -> Result<Self> {
        let Gemm {
            a,
            a_transposed,
            b,
            b_transposed,
            panels_from: _,
            out,
            scale,
            accumulate,
            epilogue,
            batch: _,
        } = *gemm;
        Ok(Self {
            a: a.try_into()?,
            b: b.try_into()?,
            out: out.try_into()?,
            epilogue: EpilogueArguments::new(epilogue, out.cols)?,
            rows: out.rows,
            cols: out.cols,
            k: gemm.extents().1,
            a_transposed: a_transposed.into(),
            b_transposed: b_transposed.into(),
            accumulate: accumulate.into(),
            scale,
        })
    }
}
