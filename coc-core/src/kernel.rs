//! The computations that every device offers, as values.
//!
//! Each is generic over its operands: a schedule holds regions of named buffers, and a device gets
//! [`Matrix`] addresses. Operands may have any row pitch. A device never gets an empty output, nor
//! a GEMM whose inner extent is 0. Outputs overlap no input, except where stated.

use crate::quant::{QuantGemm, Quantise};
use crate::{Access, Activation, Matrix};

/// One local computation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kernel<R = Matrix> {
    /// A matrix product.
    Gemm(Gemm<R>),
    /// A matrix product with a quantised weight.
    QuantGemm(QuantGemm<R>),
    /// The rounding of an input to codes, before a gather.
    Quantise(Quantise<R>),
    /// A sum of partials, which also converts, fills, and applies an epilogue, a residual and a norm.
    Sum(Sum<R>),
    /// A masked softmax of each row.
    Softmax(Softmax<R>),
    /// A bit-exact copy between operands of one shape and dtype.
    Copy {
        /// What is read.
        from: R,
        /// What is written.
        to: R,
    },
}

/// What happens to an f32 result before it is rounded, once, to the output's dtype.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Epilogue<R = Matrix> {
    /// One row of any dtype, added to every row.
    pub bias: Option<R>,
    /// Applied after the bias.
    pub activation: Activation,
    /// Whether the result and the bias have 2I columns for the output's I. Column j of the output is then
    /// `activation(column j) * column (I + j)`.
    pub gated: bool,
}

/// An RMSNorm of each row: `h / sqrt(mean(h^2) + eps) * (offset + weight)`, computed in f32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm<R = Matrix> {
    /// One row of any dtype.
    pub weight: R,
    /// Finite, and not negative.
    pub eps: f32,
    /// Added to the weight in f32.
    pub offset: f32,
}

/// `out = epilogue(scale * a b)`, accumulated in f32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gemm<R = Matrix> {
    /// Stored as `[m, k]`, or `[k, m]` if transposed. It has `b`'s dtype, or it is f32 and is first rounded to
    /// that dtype. Such an `a` is neither transposed nor in a batch.
    pub a: R,
    /// Whether `a` is stored as `[k, m]`.
    pub a_transposed: bool,
    /// Stored as `[k, n]`, or `[n, k]` if transposed.
    pub b: R,
    /// Whether `b` is stored as `[n, k]`.
    pub b_transposed: bool,
    /// Present if `b` is a whole weight in [`Panels`](crate::quant::Panels): its output feature of `out`'s first
    /// column, a multiple of 64. Such a GEMM has no transposed `a`, no scale and no batch, and does not accumulate.
    pub panels_from: Option<usize>,
    /// `[m, n]`, or `[m, n / 2]` with a gate, in `b`'s dtype or f32. Its old contents are read only with `accumulate`.
    pub out: R,
    /// Multiplies the f32 product, before anything is rounded.
    pub scale: f32,
    /// Adds to `out`, which is then f32, with no epilogue.
    pub accumulate: bool,
    /// Bias, and activation or gate. A batch has no gate.
    pub epilogue: Epilogue<R>,
    /// Repeats the GEMM at fixed distances.
    pub batch: Batch,
}

/// The distances, in elements, between the GEMMs of a batch. An input's may be 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Batch {
    /// The number of GEMMs, at least 1.
    pub count: usize,
    /// From one `a` to the next.
    pub a_stride: usize,
    /// From one `b` to the next.
    pub b_stride: usize,
    /// From one `out` to the next. Outputs may interleave, as heads in a row do, but not overlap.
    pub out_stride: usize,
}

/// `out = norm(epilogue(part 0 + part 1 + ...) + residual)`, added in f32 from left to right.
///
/// With no parts the sum is 0. With one and no gate, `out` may be that same part.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sum<R = Matrix> {
    /// The first part: `out`'s shape, or twice as wide with a gate. Any dtype.
    pub first: R,
    /// The number of parts.
    pub count: usize,
    /// The elements from one part to the next.
    pub stride: usize,
    /// Bias, and activation or gate.
    pub epilogue: Epilogue<R>,
    /// `out`'s shape, any dtype. It is added after the epilogue. The total is rounded to its dtype and written
    /// back, and that rounded value goes on. Without a norm, `out` may be this same matrix.
    pub residual: Option<R>,
    /// Applied last.
    pub norm: Option<Norm<R>>,
    /// Any dtype.
    pub out: R,
}

/// The softmax of each row of `scores`, computed in f32. Masked columns are ignored and give 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Softmax<R = Matrix> {
    /// f32.
    pub scores: R,
    /// `scores`' shape, any dtype.
    pub out: R,
    /// With `Some(q)`, rows come in runs of `q <= cols` queries, and query `i` sees the columns up
    /// to and including `cols - q + i`.
    pub causal_queries: Option<usize>,
}

impl Batch {
    /// A single GEMM.
    pub const ONE: Self = Self { count: 1, a_stride: 0, b_stride: 0, out_stride: 0 };
}

impl<R> Epilogue<R> {
    /// No bias and no activation.
    pub const NONE: Self = Self { bias: None, activation: Activation::None, gated: false };

    /// Whether it changes nothing.
    pub fn is_none(&self) -> bool {
        matches!(self, Self { bias: None, activation: Activation::None, gated: false })
    }

    /// The columns of the result from which it makes `out_cols` columns.
    pub fn result_cols(&self, out_cols: usize) -> usize {
        if self.gated { 2 * out_cols } else { out_cols }
    }

    pub(crate) fn map<T>(self, mut f: impl FnMut(R, Access) -> T) -> Epilogue<T> {
        let Self { bias, activation, gated } = self;
        Epilogue { bias: bias.map(|bias| f(bias, Access::Read)), activation, gated }
    }
}

impl<R> Gemm<R> {
    /// The plain product `out = a b`.
    pub fn new(a: R, b: R, b_transposed: bool, out: R) -> Self {
        Self {
            a,
            a_transposed: false,
            b,
            b_transposed,
            panels_from: None,
            out,
            scale: 1.0,
            accumulate: false,
            epilogue: Epilogue::NONE,
            batch: Batch::ONE,
        }
    }
}

impl Gemm {
    /// The extents `(m, k, n)` of one GEMM.
    pub fn extents(&self) -> (usize, usize, usize) {
        let k = if self.a_transposed { self.a.rows } else { self.a.cols };
        (self.out.rows, k, self.epilogue.result_cols(self.out.cols))
    }

    /// The GEMM at `index` of the batch, on its own.
    pub fn single(&self, index: usize) -> Self {
        Self {
            a: self.a.offset(index * self.batch.a_stride),
            b: self.b.offset(index * self.batch.b_stride),
            out: self.out.offset(index * self.batch.out_stride),
            batch: Batch::ONE,
            ..*self
        }
    }
}

impl<R: Copy> Sum<R> {
    /// `out = epilogue(from)`.
    pub fn convert(from: R, epilogue: Epilogue<R>, out: R) -> Self {
        Self { first: from, count: 1, stride: 0, epilogue, residual: None, norm: None, out }
    }

    /// `out = epilogue(0)`.
    pub fn fill(epilogue: Epilogue<R>, out: R) -> Self {
        Self { count: 0, ..Self::convert(out, epilogue, out) }
    }

    /// Whether it only adds and rounds.
    pub fn is_plain(&self) -> bool {
        self.epilogue.is_none() && self.residual.is_none() && self.norm.is_none()
    }

    pub(crate) fn map_with_access<T>(&self, mut f: impl FnMut(R, Access) -> T) -> Sum<T> {
        use Access::{Read, Update, Write};
        let Self { first, count, stride, epilogue, residual, norm, out } = *self;
        Sum {
            first: f(first, Read),
            count,
            stride,
            out: f(out, Write),
            residual: residual.map(|residual| f(residual, Update)),
            norm: norm.map(|Norm { weight, eps, offset }| Norm { weight: f(weight, Read), eps, offset }),
            epilogue: epilogue.map(f),
        }
    }
}

impl Sum {
    /// The same sum with its rows joined, if nothing tells them apart. A flat tensor is a column, and kernels
    /// vectorise along rows.
    pub fn as_one_row(&self) -> Option<Self> {
        let Self { first, epilogue, residual, norm, out, .. } = *self;
        let is_elementwise = epilogue.bias.is_none() && !epilogue.gated && norm.is_none();
        let are_packed = [first, out].iter().chain(&residual).all(Matrix::is_packed);
        let joined = |matrix: Matrix| Matrix::packed(matrix.ptr, matrix.dtype, 1, matrix.rows * matrix.cols);
        (is_elementwise && are_packed).then(|| Self {
            first: joined(first),
            residual: residual.map(joined),
            out: joined(out),
            ..*self
        })
    }
}

impl<R: Copy> Kernel<R> {
    /// The same computation on other operands.
    pub fn map<T>(&self, mut f: impl FnMut(R) -> T) -> Kernel<T> {
        self.map_with_access(|operand, _| f(operand))
    }

    /// The one list of a kernel's operands. Schedules derive their event edges from it, so an operand that
    /// has an address also has its edges.
    pub(crate) fn map_with_access<T>(&self, mut f: impl FnMut(R, Access) -> T) -> Kernel<T> {
        use Access::{Read, Update, Write};
        match *self {
            Self::Gemm(gemm) => Kernel::Gemm(Gemm {
                a: f(gemm.a, Read),
                a_transposed: gemm.a_transposed,
                b: f(gemm.b, Read),
                b_transposed: gemm.b_transposed,
                panels_from: gemm.panels_from,
                out: f(gemm.out, if gemm.accumulate { Update } else { Write }),
                scale: gemm.scale,
                accumulate: gemm.accumulate,
                epilogue: gemm.epilogue.map(f),
                batch: gemm.batch,
            }),
            Self::QuantGemm(gemm) => Kernel::QuantGemm(gemm.map(f)),
            Self::Quantise(quantise) => Kernel::Quantise(quantise.map(f)),
            Self::Sum(sum) => Kernel::Sum(sum.map_with_access(f)),
            Self::Softmax(Softmax { scores, out, causal_queries }) => {
                Kernel::Softmax(Softmax { scores: f(scores, Read), out: f(out, Write), causal_queries })
            }
            Self::Copy { from, to } => Kernel::Copy { from: f(from, Read), to: f(to, Write) },
        }
    }

    /// Where its result goes.
    pub fn output(&self) -> R {
        match self {
            Self::Gemm(Gemm { out, .. })
            | Self::QuantGemm(QuantGemm { out, .. })
            | Self::Quantise(Quantise { to: out, .. })
            | Self::Sum(Sum { out, .. })
            | Self::Softmax(Softmax { out, .. })
            | Self::Copy { to: out, .. } => *out,
        }
    }
}

impl Kernel {
    /// Calls `launch` with this kernel, or with what stands for it if an extent is 0 or it sums a column.
    pub fn without_empty_extents<E>(&self, mut launch: impl FnMut(&Self) -> Result<(), E>) -> Result<(), E> {
        match self {
            _ if self.output().is_empty() => Ok(()),
            Self::Gemm(m) if m.batch.count == 0 || (m.extents().1 == 0 && m.accumulate) => Ok(()),
            Self::Gemm(m) if m.extents().1 == 0 => (0..m.batch.count)
                .try_for_each(|index| launch(&Self::Sum(Sum::fill(m.epilogue, m.single(index).out)))),
            Self::QuantGemm(m) if m.packing.k == 0 => launch(&Self::Sum(Sum::fill(m.epilogue, m.out))),
            Self::Sum(sum) if sum.out.cols == 1 => launch(&Self::Sum(sum.as_one_row().unwrap_or(*sum))),
            Self::Gemm(_)
            | Self::QuantGemm(_)
            | Self::Quantise(_)
            | Self::Sum(_)
            | Self::Softmax(_)
            | Self::Copy { .. } => launch(self),
        }
    }
}
