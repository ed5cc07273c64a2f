//! The one element-wise loop: it sums partials, finishes a GEMM, gates, adds a residual, and converts.

use coc_core::{ActivationFn, Epilogue, Float, Norm, Result, Sum};

use super::activation::activate;
use super::block::Rect;
use super::float_matrix::FloatMatrix;
use super::simd::{FloatElement, LINE, Routine, Simd, element_size, prefetch, with_element};

/// How far ahead a sum asks for its parts, in bytes of them all. Other cores wrote them, so they are slow to come,
/// and the processor's own prefetching starts anew on each small page.
const FETCH_AHEAD: usize = 8 << 10;

/// `out = activation(scale * (part 0 + part 1 + ...) + addend) * up + residual`. All have `out`'s extents, and
/// `out` may be the first part, the addend or the residual.
#[derive(Clone, Copy)]
pub struct Combine {
    pub first: FloatMatrix,
    pub count: usize,
    pub stride: usize,
    pub scale: f32,
    /// A bias is an addend whose pitch is 0.
    pub addend: Option<FloatMatrix>,
    pub activation: ActivationFn,
    pub up: Option<Up>,
    /// It receives the total, and `out` gets that as it was rounded.
    pub residual: Option<FloatMatrix>,
    pub out: FloatMatrix,
    /// Whether it only copies f32, and does so past the caches. `end_streaming` must then follow.
    pub streams: bool,
}

/// A gate's second factor: the same sum without the activation, of elements that lie this much further on.
#[derive(Clone, Copy)]
pub struct Up {
    pub in_parts: usize,
    pub in_addend: usize,
}

impl Combine {
    /// All of `sum` that is element-wise, and the norm that is left to do. Fails if an operand is no float.
    #[inline]
    pub fn new(sum: &Sum) -> Result<(Self, Option<Norm>)> {
        // Every field is named, so that a new operand does not compile until it is applied.
        let Sum { first, count, stride, epilogue: Epilogue { bias, activation, gated }, residual, norm, out } =
            *sum;
        let combine = Self {
            first: FloatMatrix::new(first)?,
            count,
            stride,
            scale: 1.0,
            addend: bias.map(FloatMatrix::new).transpose()?.map(|bias| FloatMatrix { pitch: 0, ..bias }),
            activation: activation.exhaustive(),
            up: gated.then_some(Up { in_parts: out.cols, in_addend: out.cols }),
            residual: residual.map(FloatMatrix::new).transpose()?,
            out: FloatMatrix::new(out)?,
            streams: false,
        };
        Ok((combine, norm))
    }

    /// `out = from`, rounded.
    #[inline]
    pub fn convert(from: FloatMatrix, out: FloatMatrix) -> Self {
        let (addend, activation, up, residual) = (None, ActivationFn::None, None, None);
        Self {
            first: from,
            count: 1,
            stride: 0,
            scale: 1.0,
            addend,
            activation,
            up,
            residual,
            out,
            streams: false,
        }
    }

    /// The part of the work that writes `block` of the output.
    #[inline]
    pub fn within(&self, block: Rect) -> Self {
        let Self { first, count, stride, scale, addend, activation, up, residual, out, streams } = *self;
        let [first, out] = [first, out].map(|matrix| block.of(matrix));
        let [addend, residual] = [addend, residual].map(|matrix| Some(block.of(matrix?)));
        Self { first, count, stride, scale, addend, activation, up, residual, out, streams }
    }

    /// The same for a GEMM's f32 sums, streamed if that is `wanted` and all there is to do.
    #[inline]
    pub fn streaming_if(self, wanted: bool) -> Self {
        let copies = self.only_adds() && self.count == 1 && self.out.dtype == Float::F32;
        Self { streams: wanted && copies && fills_lines(&self.out), ..self }
    }

    /// Whether it only adds f32 parts, of which there are some, and rounds.
    #[inline(always)]
    fn only_adds(&self) -> bool {
        let Self { first, count, stride: _, scale, addend, activation, up, residual, out: _, streams: _ } =
            *self;
        let has_epilogue =
            addend.is_some() || activation != ActivationFn::None || up.is_some() || residual.is_some();
        first.dtype == Float::F32 && count > 0 && scale == 1.0 && !has_epilogue
    }

    /// All of the work if it `only_adds`, for rows of whole vectors. It has none of the branches of `span`.
    #[inline(always)]
    unsafe fn add_parts<S: Simd, T: FloatElement>(&self) {
        let Self { first, count, out, .. } = *self;
        let (streams, ahead) = (self.streams && fills_lines(&out), FETCH_AHEAD / count);
        let in_pairs = out.cols / (2 * S::LANES) * (2 * S::LANES);
        for row in 0..out.rows {
            let (from, to) = (first.address(row, 0).cast::<f32>(), out.address(row, 0).cast::<T>());
            // SAFETY: the vectors lie in the row of each operand. Only an aligned output streams.
            unsafe {
                for col in (0..in_pairs).step_by(2 * S::LANES) {
                    self.add_vectors::<S, T, 2>(from.add(col), to.add(col), ahead, streams);
                }
                if in_pairs < out.cols {
                    self.add_vectors::<S, T, 1>(from.add(in_pairs), to.add(in_pairs), ahead, streams);
                }
            }
        }
    }

    /// Adds `N` vectors of each part, and asks for those that lie `ahead` bytes further on.
    #[inline(always)]
    unsafe fn add_vectors<S: Simd, T: FloatElement, const N: usize>(
        &self,
        from: *const f32,
        to: *mut T,
        ahead: usize,
        streams: bool,
    ) {
        // SAFETY: the caller names vectors within the operands.
        unsafe {
            let mut totals = [S::zero(); N];
            for (i, total) in totals.iter_mut().enumerate() {
                *total = S::load(from.add(i * S::LANES));
            }
            for part in 1..self.count {
                for (i, total) in totals.iter_mut().enumerate() {
                    *total = total.add(S::load(from.add(part * self.stride + i * S::LANES)));
                }
            }
            // One part is most often a tile that this core has just made.
            for part in 0..if self.count > 1 { self.count } else { 0 } {
                for line in (0..N * size_of::<S>()).step_by(LINE) {
                    prefetch(from.wrapping_add(part * self.stride).wrapping_byte_add(ahead + line));
                }
            }
            for (i, total) in totals.into_iter().enumerate() {
                let to = to.add(i * S::LANES);
                if T::DTYPE == Float::F32 && streams {
                    total.stream(to.cast())
                } else {
                    total.store_as(T::DTYPE, to.cast())
                }
            }
        }
    }

    /// `scale * (part 0 + part 1 + ...) + addend`, from the given columns of the parts and of the addend.
    #[inline(always)]
    unsafe fn total<S: Simd, const N: usize>(
        &self,
        row: usize,
        (col, addend_col): (usize, usize),
        count: usize,
    ) -> [S; N] {
        // SAFETY: `span` asks only for elements within the operands.
        unsafe {
            let mut values = [S::zero(); N];
            if self.count > 0 {
                values = load(&self.first, row, col, count);
            }
            for part in 1..self.count {
                add(&mut values, load(&self.first.offset(part * self.stride), row, col, count));
            }
            for value in &mut values {
                *value = value.mul(S::splat(self.scale));
            }
            if let Some(addend) = &self.addend {
                add(&mut values, load(addend, row, addend_col, count));
            }
            values
        }
    }

    /// Asks for `step` columns of all parts at the row and column `next`, and moves that on.
    #[inline(always)]
    fn fetch(&self, next: &mut (usize, usize), step: usize) {
        let ((row, col), size) = (*next, element_size(self.first.dtype));
        if row < self.out.rows {
            for part in 0..self.count {
                let start = self.first.offset(part * self.stride).address(row, col);
                for line in 0..(step * size).div_ceil(LINE) {
                    prefetch(start.wrapping_add(line * LINE));
                }
            }
            *next = if col + step < self.out.cols { (row, col + step) } else { (row + 1, 0) };
        }
    }

    /// Writes `N` whole vectors, or `count` elements if `N` is 1.
    #[inline(always)]
    unsafe fn span<S: Simd, const N: usize>(&self, row: usize, col: usize, count: usize) {
        // SAFETY: the span lies within `out`'s extents, which all operands have, also from where `up` points.
        unsafe {
            let mut values = self.total::<S, N>(row, (col, col), count);
            if !matches!(self.activation, ActivationFn::None) {
                // A copy, so that `values` stays in registers even if this long loop is not unrolled.
                let mut activated = values;
                for value in &mut activated {
                    *value = activate(self.activation, *value);
                }
                values = activated;
            }
            if let Some(Up { in_parts, in_addend }) = self.up {
                let up = self.total::<S, N>(row, (col + in_parts, col + in_addend), count);
                for i in 0..N {
                    values[i] = values[i].mul(up[i]);
                }
            }
            if let Some(residual) = &self.residual {
                add(&mut values, load(residual, row, col, count));
                store(values, residual, row, col, count);
                values = load(residual, row, col, count);
            }
            store(values, &self.out, row, col, count);
        }
    }
}

impl Routine for Combine {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        // As wide as a GEMM's register tile.
        const VECTORS: usize = 3;
        let this = *self;
        let (cols, step) = (this.out.cols, VECTORS * S::LANES);
        // Parts are fetched ahead as one run, so their rows must adjoin.
        let is_one_run = this.count == 1 || this.out.rows == 1 || this.first.pitch == cols;
        if this.only_adds() && cols.is_multiple_of(S::LANES) && is_one_run {
            // SAFETY: the operands are valid.
            return with_element!(this.out.dtype, T => unsafe { this.add_parts::<S, T>() });
        }
        let mut next = (if this.count > 1 { 0 } else { this.out.rows }, 0);
        let mut asked = 0;
        while asked < FETCH_AHEAD && next.0 < this.out.rows {
            this.fetch(&mut next, step);
            asked += this.count * step * element_size(this.first.dtype);
        }
        for row in 0..this.out.rows {
            let mut col = 0;
            while col + step <= cols {
                this.fetch(&mut next, step);
                // SAFETY: the span ends within the row.
                unsafe { this.span::<S, VECTORS>(row, col, S::LANES) };
                col += step;
            }
            if col < cols {
                this.fetch(&mut next, step);
            }
            while col < cols {
                // SAFETY: the span ends within the row.
                unsafe { this.span::<S, 1>(row, col, S::LANES.min(cols - col)) };
                col += S::LANES;
            }
        }
    }
}

/// Whether all rows of this f32 matrix are whole cache lines. Streaming a part of one is slow.
#[inline(always)]
fn fills_lines(matrix: &FloatMatrix) -> bool {
    (matrix.ptr.addr() | ((matrix.cols | matrix.pitch) * size_of::<f32>())).is_multiple_of(LINE)
}

#[inline(always)]
unsafe fn add<S: Simd, const N: usize>(values: &mut [S; N], others: [S; N]) {
    for i in 0..N {
        // SAFETY: a routine runs only on a processor that has `S`'s instructions.
        values[i] = unsafe { values[i].add(others[i]) };
    }
}

/// Reads `N` whole vectors, or `count` elements if `N` is 1.
#[inline(always)]
pub unsafe fn load<S: Simd, const N: usize>(
    from: &FloatMatrix,
    row: usize,
    col: usize,
    count: usize,
) -> [S; N] {
    let start = from.address(row, col);
    // SAFETY: the caller asks only for elements within `from`.
    unsafe {
        if N == 1 {
            return [S::load_first(from.dtype, start, count); N];
        }
        let mut values = [S::zero(); N];
        with_element!(from.dtype, T => for (i, value) in values.iter_mut().enumerate() {
            *value = S::load_as(T::DTYPE, start.wrapping_add(i * S::LANES * size_of::<T>()));
        });
        values
    }
}

/// Writes `N` whole vectors, or `count` elements if `N` is 1.
#[inline(always)]
pub unsafe fn store<S: Simd, const N: usize>(
    values: [S; N],
    to: &FloatMatrix,
    row: usize,
    col: usize,
    count: usize,
) {
    let start = to.address(row, col);
    // SAFETY: the caller asks only for elements within `to`.
    unsafe {
        if N == 1 {
            return values[0].store_first(to.dtype, start, count);
        }
        with_element!(to.dtype, T => for (i, value) in values.iter().enumerate() {
            value.store_as(T::DTYPE, start.wrapping_add(i * S::LANES * size_of::<T>()));
        });
    }
}
