//! The rounding of an input to int8 or fp8 codes.

use std::ops::Range;

use coc_core::quant::{InputCodes, Packing, Quantise, RowLayout};
use coc_core::{Error, Matrix, Result};

use crate::compute::block::{Rect, pieces};
use crate::compute::float_matrix::FloatMatrix;
use crate::compute::simd::{FloatElement, MAX_LANES, Routine, Simd, prefetch, with_element};

/// Adding this to a small value rounds it to an integer, which is then in the low bits.
pub const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
/// The bytes ahead at which the input is requested, so that memory is read while the divider works.
const FETCH_DISTANCE: usize = 4096;

/// What turns a group's codes into values.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Scaling {
    pub scale: f32,
    pub zero_point: f32,
}

/// How a weight's input is quantised.
#[derive(Clone, Copy)]
pub struct Quantiser {
    pub codes: InputCodes,
    pub layout: RowLayout,
    given: Option<Scaling>,
}

impl Quantiser {
    /// `None` if it is not. `given` must be valid.
    pub unsafe fn new(packing: &Packing, given: Option<Matrix>) -> Option<Self> {
        // SAFETY: it holds the two f32.
        let given = given.map(|given| unsafe { given.ptr.cast::<Scaling>().read_unaligned() });
        Some(Self { codes: packing.format.input?.codes, layout: packing.row_layout()?, given })
    }

    /// The scaling of the group that has these columns of a row.
    #[inline(always)]
    pub unsafe fn scaling<S: Simd, T: FloatElement>(&self, row: *const T, cols: Range<usize>) -> Scaling {
        // SAFETY: the columns lie in the row.
        let largest = unsafe {
            // Magnitudes have the order of their bits, and there NaN comes last.
            let (mut largest, mut col) = (S::zero(), cols.start);
            while col + S::LANES <= cols.end {
                largest = largest.max_int(S::load_as(T::DTYPE, row.add(col).cast()).and_bits(0x7fff_ffff));
                col += S::LANES;
            }
            if col < cols.end {
                largest = largest.max_int(
                    S::load_first(T::DTYPE, row.add(col).cast(), cols.end - col).and_bits(0x7fff_ffff),
                );
            }
            f32::from_bits(
                largest.to_array()[..S::LANES].iter().fold(0, |most, lane| lane.to_bits().max(most)),
            )
        };
        let scaling =
            self.given.unwrap_or(Scaling { scale: largest / self.codes.largest(), zero_point: 0.0 });
        if largest.is_finite() { scaling } else { Scaling { scale: f32::NAN, ..scaling } }
    }

    /// Writes the codes of `count` elements.
    #[inline(always)]
    pub unsafe fn encode<S: Simd, T: FloatElement>(
        &self,
        from: *const T,
        count: usize,
        scaling: Scaling,
        to: *mut u8,
    ) {
        // SAFETY: both have `count` elements.
        unsafe {
            if scaling.scale == 0.0 || scaling.scale.is_nan() {
                return to.write_bytes(0, count);
            }
            let mut done = 0;
            while done + S::LANES <= count {
                prefetch(from.add(done).wrapping_byte_add(FETCH_DISTANCE));
                self.codes_of(S::load_as(T::DTYPE, from.add(done).cast()), scaling)
                    .store_low_bytes(to.add(done));
                done += S::LANES;
            }
            if done < count {
                let (rest, mut codes) =
                    (S::load_first(T::DTYPE, from.add(done).cast(), count - done), [0; MAX_LANES]);
                self.codes_of(rest, scaling).store_low_bytes(codes.as_mut_ptr());
                to.add(done).copy_from_nonoverlapping(codes.as_ptr(), count - done);
            }
        }
    }

    /// The codes of finite values, in the lanes' low bytes.
    #[inline(always)]
    unsafe fn codes_of<S: Simd>(&self, values: S, Scaling { scale, zero_point }: Scaling) -> S {
        // SAFETY: a routine runs only on a processor that has `S`'s instructions.
        unsafe {
            let steps = values.div(S::splat(scale));
            match self.codes {
                InputCodes::Int8 => {
                    let (least, most) = (S::splat(-128.0 - zero_point), S::splat(127.0 - zero_point));
                    let steps = steps.if_less(most, steps, most);
                    least.if_less(steps, steps, least).add(S::splat(ROUNDER)).add(S::splat(zero_point))
                }
                InputCodes::Fp8 => {
                    let (size, most) = (steps.and_bits(0x7fff_ffff), S::splat(InputCodes::Fp8.largest()));
                    let size = size.if_less(most, size, most);
                    // The last bit of `rounder` is worth one step of fp8 at this size. Subnormals have the steps of 2^-6.
                    let power = size.and_bits(0x7f80_0000).max_int(S::splat(1.0 / 64.0));
                    let rounder = power.mul(S::splat((1 << 20) as f32));
                    let codes_below = power.shift_right(20).add_int(S::splat_int(-((127 - 6) << 3)));
                    size.add(rounder).add_int(codes_below).or_bits(steps.shift_right(24).and_bits(0x80))
                }
            }
        }
    }
}

/// Some rows of a [`Quantise`].
#[derive(Clone, Copy)]
pub struct QuantiseRows {
    from: FloatMatrix,
    quantiser: Quantiser,
    to: Matrix,
}

impl QuantiseRows {
    /// All rows. The operands must be valid.
    pub unsafe fn new(&Quantise { from, given, packing, to }: &Quantise) -> Result<Self> {
        // SAFETY: `given` is valid.
        let quantiser = unsafe { Quantiser::new(&packing, given) };
        let quantiser = quantiser.ok_or_else(|| Error::invalid("this weight's input is not quantised"))?;
        Ok(Self { from: FloatMatrix::new(from)?, quantiser, to })
    }

    pub fn within(&self, Rect { row, rows, .. }: Rect) -> Self {
        let from = Rect { row, rows, col: 0, cols: self.from.cols }.of(self.from);
        Self { from, to: self.to.slice_rows(row..row + rows), ..*self }
    }
}

impl Routine for QuantiseRows {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        let Self { from, quantiser, to } = *self;
        let RowLayout { group, scales_at, zero_point_at, bytes, .. } = quantiser.layout;
        for row in 0..from.rows {
            let (source, target) = (from.address(row, 0), to.offset(row * to.pitch).ptr);
            // SAFETY: each group lies in the source row, and the target is an aligned row of this layout.
            unsafe {
                target.add(from.cols).write_bytes(0, bytes - from.cols);
                with_element!(from.dtype, T => for (index, (col, cols)) in pieces(from.cols, group).enumerate() {
                    let scaling = quantiser.scaling::<S, T>(source.cast(), col..col + cols);
                    quantiser.encode::<S, T>(source.cast::<T>().add(col), cols, scaling, target.add(col));
                    *target.add(scales_at).cast::<f32>().add(index) = scaling.scale;
                    if let Some(at) = zero_point_at {
                        *target.add(at).cast() = scaling.zero_point;
                    }
                });
            }
        }
    }
}
