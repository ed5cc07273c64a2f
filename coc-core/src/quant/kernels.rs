//! The two kernels of a quantised linear.

use std::ops::Range;

use super::Packing;
use crate::{Access, DType, Epilogue, Matrix};

/// `out = epilogue(a w)` for some output features of a quantised weight, accumulated in f32 or in integers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QuantGemm<R = Matrix> {
    /// `[m, K]` in `dtype`, which the kernel first quantises if the format says so. Or u8: rows that a [`Quantise`]
    /// wrote, on this rank or another, aligned to 16 bytes.
    pub a: R,
    /// As in [`Quantise`]. Rows that are quantised already have their own scale and zero point.
    pub given: Option<R>,
    /// One row of u8: what `Backend::pack` gave, aligned to 64 bytes.
    pub weight: R,
    /// What the weight is.
    pub packing: Packing,
    /// The output feature of `out`'s first column: a multiple of 64. With a gate, `out` takes all features.
    pub first_col: usize,
    /// The dtype of the call's input. A weight whose input is not quantised may be rounded to it.
    pub dtype: DType,
    /// In `dtype` or f32.
    pub out: R,
    /// Bias, and activation or gate. The bias starts at `first_col`.
    pub epilogue: Epilogue<R>,
}

/// Rounds each row of an input to codes, and writes it as the weight's [`RowLayout`](super::RowLayout) says.
///
/// A dynamic scale s is the largest magnitude of its group over `InputCodes::largest`, in f32. A code is x / s,
/// rounded to nearest even, plus the zero point, and clamped. Where s is 0 the codes are 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantise<R = Matrix> {
    /// `[m, K]` floats.
    pub from: R,
    /// With a static input: 8 bytes of u8 that hold its scale and zero point as two f32.
    pub given: Option<R>,
    /// The weight that the rows are for. Its input is quantised.
    pub packing: Packing,
    /// u8, with rows that are aligned to 16 bytes. Every byte is written.
    pub to: R,
}

impl<R: Copy> QuantGemm<R> {
    pub(crate) fn map<T>(self, mut f: impl FnMut(R, Access) -> T) -> QuantGemm<T> {
        let Self { a, given, weight, packing, first_col, dtype, out, epilogue } = self;
        QuantGemm {
            a: f(a, Access::Read),
            given: given.map(|given| f(given, Access::Read)),
            weight: f(weight, Access::Read),
            packing,
            first_col,
            dtype,
            out: f(out, Access::Write),
            epilogue: epilogue.map(f),
        }
    }
}

impl QuantGemm {
    /// The extents `(m, k, n)` of this product.
    pub fn extents(&self) -> (usize, usize, usize) {
        (self.out.rows, self.packing.k as usize, self.epilogue.result_cols(self.out.cols))
    }

    /// The output features that it multiplies with.
    pub fn cols(&self) -> Range<usize> {
        self.first_col..self.first_col + self.extents().2
    }

    /// Whether `a` holds rows that are quantised already.
    pub fn has_quantised_rows(&self) -> bool {
        self.a.dtype == DType::U8
    }
}

impl<R: Copy> Quantise<R> {
    pub(crate) fn map<T>(self, mut f: impl FnMut(R, Access) -> T) -> Quantise<T> {
        let Self { from, given, packing, to } = self;
        let given = given.map(|given| f(given, Access::Read));
        Quantise { from: f(from, Access::Read), given, packing, to: f(to, Access::Write) }
    }
}
