//! The computations that every device offers, as values.
//!
//! Each is generic over its operands: a schedule holds regions of named buffers, and a device gets
//! [`Matrix`] addresses. Operands may have any row pitch. A device never gets an empty output, nor
//! a product whose inner extent is 0. Outputs overlap no input, except where stated.

use crate::{Activation, Matrix};

/// One local computation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kernel<R = Matrix> {
    /// A matrix product.
    Gemm(Gemm<R>),
    /// A sum of partials, which also converts, fills and applies an epilogue.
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
}

/// `out = epilogue(scale * a b)`, accumulated in f32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gemm<R = Matrix> {
    /// Stored as `[m, k]`, or `[k, m]` if transposed.
    pub a: R,
    /// Whether `a` is stored as `[k, m]`.
    pub a_transposed: bool,
    /// Stored as `[k, n]`, or `[n, k]` if transposed. It has `a`'s dtype.
    pub b: R,
    /// Whether `b` is stored as `[n, k]`.
    pub b_transposed: bool,
    /// `[m, n]`, in `a`'s dtype or f32. Its old contents are read only with `accumulate`.
    pub out: R,
    /// Multiplies the f32 product, before anything is rounded.
    pub scale: f32,
    /// Adds to `out`, which is then f32, with no epilogue.
    pub accumulate: bool,
    /// Bias and activation.
    pub epilogue: Epilogue<R>,
    /// Repeats the product at fixed distances.
    pub batch: Batch,
}

/// The distances, in elements, between the products of a batch. An input's may be 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Batch {
    /// The number of products, at least 1.
    pub count: usize,
    /// From one `a` to the next.
    pub a_stride: usize,
    /// From one `b` to the next.
    pub b_stride: usize,
    /// From one `out` to the next. Outputs may interleave, as heads in a row do, but not overlap.
    pub out_stride: usize,
}

/// `out = epilogue(part 0 + part 1 + ...)`, added in f32 from left to right.
///
/// With no parts the sum is 0. With one, `out` may be that same part.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sum<R = Matrix> {
    /// The first part: `out`'s shape, any dtype.
    pub first: R,
    /// The number of parts.
    pub count: usize,
    /// The elements from one part to the next.
    pub stride: usize,
    /// Bias and activation.
    pub epilogue: Epilogue<R>,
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
    /// A single product.
    pub const ONE: Self = Self { count: 1, a_stride: 0, b_stride: 0, out_stride: 0 };
}

impl<R> Epilogue<R> {
    /// No bias and no activation.
    pub const NONE: Self = Self { bias: None, activation: Activation::None };

    /// Whether it changes nothing.
    pub fn is_none(&self) -> bool {
        self.bias.is_none() && self.activation == Activation::None
    }

    fn map<T>(self, f: impl Fn(R) -> T) -> Epilogue<T> {
        Epilogue { bias: self.bias.map(f), activation: self.activation }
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
            out,
            scale: 1.0,
            accumulate: false,
            epilogue: Epilogue::NONE,
            batch: Batch::ONE,
        }
    }
}

impl Gemm {
    /// The extents `(m, k, n)` of one product.
    pub fn extents(&self) -> (usize, usize, usize) {
        let k = if self.a_transposed { self.a.rows } else { self.a.cols };
        (self.out.rows, k, self.out.cols)
    }

    /// The product at `index` of the batch, on its own.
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
        Self { first: from, count: 1, stride: 0, epilogue, out }
    }

    /// `out = epilogue(0)`.
    pub fn fill(epilogue: Epilogue<R>, out: R) -> Self {
        Self { first: out, count: 0, stride: 0, epilogue, out }
    }
}

impl<R: Copy> Kernel<R> {
    /// The same computation on other operands.
    pub fn map<T>(&self, f: impl Fn(R) -> T) -> Kernel<T> {
        match *self {
            Self::Gemm(m) => Kernel::Gemm(Gemm {
                a: f(m.a),
                a_transposed: m.a_transposed,
                b: f(m.b),
                b_transposed: m.b_transposed,
                out: f(m.out),
                scale: m.scale,
                accumulate: m.accumulate,
                epilogue: m.epilogue.map(f),
                batch: m.batch,
            }),
            Self::Sum(s) => Kernel::Sum(Sum {
                first: f(s.first),
                count: s.count,
                stride: s.stride,
                out: f(s.out),
                epilogue: s.epilogue.map(f),
            }),
            Self::Softmax(s) => Kernel::Softmax(Softmax {
                scores: f(s.scores),
                out: f(s.out),
                causal_queries: s.causal_queries,
            }),
            Self::Copy { from, to } => Kernel::Copy { from: f(from), to: f(to) },
        }
    }

    /// What it writes.
    pub fn output(&self) -> R {
        match self {
            Self::Gemm(Gemm { out, .. })
            | Self::Sum(Sum { out, .. })
            | Self::Softmax(Softmax { out, .. })
            | Self::Copy { to: out, .. } => *out,
        }
    }
}

impl Kernel {
    /// Calls `launch` with this kernel, or with what stands for it if an extent is 0.
    pub fn without_empty_extents<E>(&self, mut launch: impl FnMut(&Self) -> Result<(), E>) -> Result<(), E> {
        match self {
            _ if self.output().is_empty() => Ok(()),
            Self::Gemm(m) if m.batch.count == 0 || (m.extents().1 == 0 && m.accumulate) => Ok(()),
            Self::Gemm(m) if m.extents().1 == 0 => (0..m.batch.count)
                .try_for_each(|index| launch(&Self::Sum(Sum::fill(m.epilogue, m.single(index).out)))),
            _ => launch(self),
        }
    }
}
