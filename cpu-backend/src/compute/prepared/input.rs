//! The copy of a pass's input into scratch, in the form that the tiles multiply.

use std::marker::PhantomData;
use std::ops::Range;

use coc_core::quant::{InputCodes, Packing};
use coc_core::{DType, Float, Matrix, Result};

use super::pass::{MAX_SEGMENTS, Segment};
use super::quantise::{Quantiser, ROUNDER, Scaling};
use crate::compute::block::pieces;
use crate::compute::float_matrix::FloatMatrix;
use crate::compute::simd::{
    FP8_FACTOR, FloatElement, LINE, MAX_LANES, Routine, Simd, element_size, with_element,
};

/// The bytes of a row in a pass. So few int8 products cannot overflow an i32.
pub const ROW_BYTES: usize = 4096;
/// Rows fall into different cache sets, and have room for a whole vector at their end.
pub const ROW_PITCH: usize = ROW_BYTES + LINE;

/// What goes with one segment of one row.
#[derive(Clone, Copy)]
pub struct Terms {
    pub scaling: Scaling,
    /// Only for int8 in scratch: minus the sum of the codes less their zero points.
    pub minus_sum: i32,
    pub minus_zero_point: i32,
}

/// The terms of a row's segments, and then those that its last pass ended with.
pub type RowTerms = [Terms; MAX_SEGMENTS + 1];

impl Terms {
    /// Those of an input that is not quantised.
    pub const PLAIN: Self =
        Self { scaling: Scaling { scale: 1.0, zero_point: 0.0 }, minus_sum: 0, minus_zero_point: 0 };
}

/// The rows that a product gets.
#[derive(Clone, Copy)]
pub enum Input {
    Floats(FloatMatrix, Option<Quantiser>),
    /// f32, to be rounded to a float weight's dtype.
    Rounded(FloatMatrix, Float),
    Quantised(Matrix, Quantiser),
}

impl Input {
    /// `given` must be valid.
    pub unsafe fn new(a: Matrix, given: Option<Matrix>, packing: &Packing) -> Result<Self> {
        // SAFETY: `given` is valid.
        match unsafe { Quantiser::new(packing, given) } {
            Some(quantiser) if a.dtype == DType::U8 => Ok(Self::Quantised(a, quantiser)),
            quantiser => Ok(Self::Floats(FloatMatrix::new(a)?, quantiser)),
        }
    }
}

/// What scratch holds for each element of the input: its value, or its code less its zero point.
pub trait Form {
    const SIZE: usize;
    const FLOAT: Option<Float> = None;

    unsafe fn store<S: Simd>(values: S, zero_point: f32, to: *mut u8);
}

impl<T: FloatElement> Form for T {
    const SIZE: usize = size_of::<T>();
    const FLOAT: Option<Float> = Some(T::DTYPE);

    #[inline(always)]
    unsafe fn store<S: Simd>(values: S, _: f32, to: *mut u8) {
        // SAFETY: `to` has room for a vector.
        unsafe { values.store_as(T::DTYPE, to) }
    }
}

/// The int8 code itself, since the difference may not fit.
pub struct Int8Form;

impl Form for Int8Form {
    const SIZE: usize = 1;

    #[inline(always)]
    unsafe fn store<S: Simd>(values: S, zero_point: f32, to: *mut u8) {
        // SAFETY: `to` has room for a vector.
        unsafe { values.add(S::splat(ROUNDER + zero_point)).store_low_bytes(to) }
    }
}

/// Packs `rows` of the input for one pass. A row's passes must come in order.
pub struct PackInput<'a, F> {
    pub input: &'a Input,
    pub rows: Range<usize>,
    pub segments: &'a [Segment],
    pub line_depth: usize,
    pub to: *mut u8,
    pub terms: *mut RowTerms,
    /// A spare row, for the codes of a pass.
    pub codes: *mut u8,
    pub form: PhantomData<F>,
}

impl<F: Form> Routine for PackInput<'_, F> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        let k = self.segments[0].k;
        let depth: usize = self.segments.iter().map(|segment| segment.depth).sum();
        let is_unpadded =
            self.segments.iter().all(|segment| segment.depth == segment.lines * self.line_depth);
        for (index, row) in self.rows.clone().enumerate() {
            // SAFETY: the row and the segments lie in the input, and scratch has a row and terms for each. A quantised
            // row's scales leave room for a vector after its last code, and so does the padding of the spare row.
            unsafe {
                let (to, terms) = (self.to.add(index * ROW_PITCH), &mut *self.terms.add(index));
                let (from, codes) = match self.input {
                    Input::Floats(floats, None) => {
                        terms[..self.segments.len()].fill(Terms::PLAIN);
                        if is_unpadded && F::FLOAT == Some(floats.dtype) {
                            to.copy_from_nonoverlapping(floats.address(row, k), depth * F::SIZE);
                        } else {
                            with_element!(floats.dtype, T => self.convert_row::<S>(Source::Floats(T::DTYPE), floats.address(row, k), terms, to));
                        }
                        continue;
                    }
                    Input::Rounded(floats, dtype) => {
                        terms[0] = Terms::PLAIN;
                        with_element!(*dtype, T => self.convert_row::<S>(Source::Rounded(T::DTYPE), floats.address(row, k), terms, to));
                        continue;
                    }
                    Input::Floats(floats, Some(quantiser)) => {
                        with_element!(floats.dtype, T => self.quantise_row::<S, T>(quantiser, floats.address(row, 0).cast(), floats.cols, terms));
                        (self.codes, quantiser.codes)
                    }
                    Input::Quantised(rows, quantiser) => {
                        let (from, layout) = (rows.offset(row * rows.pitch).ptr, &quantiser.layout);
                        let zero_point = layout.zero_point_at.map_or(0.0, |at| *from.add(at).cast());
                        for (segment, terms) in self.segments.iter().zip(&mut *terms) {
                            let scale = *from
                                .add(layout.scales_at)
                                .cast::<f32>()
                                .add(input_group(quantiser, segment));
                            terms.scaling = Scaling { scale, zero_point };
                        }
                        (from.add(k), quantiser.codes)
                    }
                };
                match codes {
                    InputCodes::Int8 => self.convert_row::<S>(Source::Int8, from, terms, to),
                    InputCodes::Fp8 => self.convert_row::<S>(Source::Fp8, from, terms, to),
                }
            }
        }
    }
}

/// Each step is its own short loop over the segments, so that the processor works on several of them at once.
impl<F: Form> PackInput<'_, F> {
    /// Finds the scalings of a `row` of `cols`, and writes the pass's codes to the spare row.
    #[inline(always)]
    unsafe fn quantise_row<S: Simd, T: FloatElement>(
        &self,
        quantiser: &Quantiser,
        row: *const T,
        cols: usize,
        terms: &mut RowTerms,
    ) {
        let (mut scaling, group, first) =
            (terms[MAX_SEGMENTS].scaling, quantiser.layout.group, self.segments[0].k);
        // SAFETY: the segments lie in the row, and the spare row holds a pass.
        unsafe {
            for (segment, terms) in self.segments.iter().zip(&mut *terms) {
                if segment.k == input_group(quantiser, segment) * group {
                    scaling = quantiser.scaling::<S, T>(row, segment.k..cols.min(segment.k + group));
                }
                terms.scaling = scaling;
            }
            terms[MAX_SEGMENTS].scaling = scaling;
            for (&Segment { k, depth, .. }, terms) in self.segments.iter().zip(&*terms) {
                quantiser.encode::<S, T>(row.add(k), depth, terms.scaling, self.codes.add(k - first));
            }
        }
    }

    /// Writes a row's pass, which starts at `from`.
    #[inline(always)]
    unsafe fn convert_row<S: Simd>(
        &self,
        source: Source,
        mut from: *const u8,
        terms: &mut RowTerms,
        mut to: *mut u8,
    ) {
        for (segment, terms) in self.segments.iter().zip(terms) {
            // SAFETY: the segments follow each other in both rows.
            unsafe {
                let sums = self.convert::<S>(segment, source, from, terms.scaling.zero_point, to);
                if F::SIZE == 1 {
                    terms.minus_sum = -S::sum_each([sums; 4])[0] as i32;
                    terms.minus_zero_point = -terms.scaling.zero_point as i32;
                }
                (from, to) = (
                    from.add(segment.depth * source.size()),
                    to.add(segment.lines * self.line_depth * F::SIZE),
                );
            }
        }
    }

    /// Writes a segment's elements, with zeros around them to fill its lines, and returns their sums.
    #[inline(always)]
    unsafe fn convert<S: Simd>(
        &self,
        segment: &Segment,
        source: Source,
        from: *const u8,
        zero_point: f32,
        to: *mut u8,
    ) -> S {
        let (before, padded) =
            (segment.k - segment.first_line * self.line_depth, segment.lines * self.line_depth);
        // SAFETY: `from` has the segment's elements. A vector that is written past its end is overwritten by the next
        // segment, or falls in the row's padding.
        unsafe {
            for (at, _) in pieces(before, S::LANES) {
                F::store(S::zero(), zero_point, to.add(at * F::SIZE));
            }
            let (mut sums, mut done, to) = (S::zero(), 0, to.add(before * F::SIZE));
            while done + S::LANES <= segment.depth {
                let values = source.load::<S>(from, done, S::LANES, zero_point);
                F::store(values, zero_point, to.add(done * F::SIZE));
                (sums, done) = (sums.add(values), done + S::LANES);
            }
            while before + done < padded {
                let count = segment.depth.saturating_sub(done);
                let values =
                    if count > 0 { source.load::<S>(from, done, count, zero_point) } else { S::zero() };
                F::store(values, zero_point, to.add(done * F::SIZE));
                (sums, done) = (sums.add(values), done + S::LANES);
            }
            sums
        }
    }
}

/// The input's groups are the weight's, unless one scale serves the whole row.
#[inline(always)]
fn input_group(quantiser: &Quantiser, segment: &Segment) -> usize {
    segment.group.min(quantiser.layout.scales - 1)
}

#[derive(Clone, Copy)]
enum Source {
    Floats(Float),
    Rounded(Float),
    Int8,
    Fp8,
}

impl Source {
    #[inline(always)]
    fn size(self) -> usize {
        match self {
            Self::Floats(dtype) => element_size(dtype),
            Self::Rounded(_) => size_of::<f32>(),
            Self::Int8 | Self::Fp8 => 1,
        }
    }

    /// Reads `count` elements from `index` on. The other lanes are 0. Codes are read as a whole vector.
    #[inline(always)]
    unsafe fn load<S: Simd>(self, from: *const u8, index: usize, count: usize, zero_point: f32) -> S {
        const LANE_NUMBERS: [f32; MAX_LANES] =
            [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        // SAFETY: the caller asks only for what it may read.
        unsafe {
            let codes = match self {
                Self::Floats(dtype) => {
                    return S::load_first(dtype, from.add(index * self.size()), count);
                }
                Self::Rounded(dtype) => {
                    return S::load_first(Float::F32, from.add(index * self.size()), count).rounded_to(dtype);
                }
                Self::Int8 => S::load_i8(from.add(index)).int_to_float().sub(S::splat(zero_point)),
                Self::Fp8 => S::load_fp8(from.add(index)).mul(S::splat(FP8_FACTOR)),
            };
            if count == S::LANES {
                codes
            } else {
                S::load(LANE_NUMBERS.as_ptr()).if_less(S::splat(count as f32), codes, S::zero())
            }
        }
    }
}
