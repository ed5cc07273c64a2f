//! Borrowed tensors.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use crate::limits::MAX_EXTENT;
use crate::{DType, Device, Element, Error, Matrix, Owner, Result, require};

/// A borrowed, read-only tensor on any device.
///
/// Its leading dimensions are flattened into rows, and a 0-D tensor is one row of one element. The
/// elements of a row are adjacent, and rows may be any distance apart. Other strides are refused. Ranks divide the first dimension, and a call
/// whose operands show that it would divide another is refused.
///
/// A rank that cannot make a view for a collective call, and goes on, must tell its peers with
/// `Context::refuse`.
#[derive(Clone, Copy)]
pub struct TensorView<'a> {
    matrix: Matrix,
    device: Device,
    owner: Option<&'a Owner>,
    leading: Leading,
}

/// The dimensions that were flattened into rows. They show which one a gather or scatter divides.
#[derive(Clone, Copy, Default)]
struct Leading {
    /// The last also holds any further ones.
    extents: [u32; 4],
    /// It is 0 where only the rows are known.
    count: u8,
    /// Whether the tensor is known to have at most one dimension.
    is_flat: bool,
}

impl Leading {
    #[inline]
    fn of(shape: &[usize]) -> Self {
        let dims = shape.split_last().map_or(&[][..], |(_, dims)| dims);
        let mut extents = [1_u32; 4];
        for (dim, &extent) in dims.iter().enumerate() {
            let kept = &mut extents[dim.min(3)];
            *kept = kept.saturating_mul(extent.try_into().unwrap_or(u32::MAX));
        }
        Self { extents, count: dims.len().try_into().unwrap_or(u8::MAX), is_flat: dims.is_empty() }
    }

    fn extents(&self) -> &[u32] {
        &self.extents[..self.extents.len().min(self.count.into())]
    }
}

/// A borrowed tensor that a call may write, with the layout rules of [`TensorView`].
#[derive(Debug)]
pub struct TensorViewMut<'a> {
    view: TensorView<'a>,
    exclusive: PhantomData<&'a mut ()>,
}

impl<'a> TensorView<'a> {
    /// Host elements in row-major order. `shape` must account for all of them.
    pub fn new<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::of_host(data.as_ptr().cast_mut(), data.len(), shape, None)
    }

    /// Host elements with `strides`, counted in elements, from the start of `data`.
    pub fn strided<T: Element>(data: &'a [T], shape: &[usize], strides: &[usize]) -> Result<Self> {
        Self::of_host(data.as_ptr().cast_mut(), data.len(), shape, Some(strides))
    }

    /// The engine's own memory. Without `strides` (in elements) it is row-major and packed.
    ///
    /// An address does not show a vendor's tiled format, such as Ascend's `FRACTAL_NZ`. Convert such a tensor
    /// to rows (`ND`) first.
    ///
    /// # Safety
    ///
    /// `ptr` must address initialised elements of this layout on `device`. They must stay
    /// allocated and unchanged for `'a`, and until the work that was queued with them has ended.
    pub unsafe fn from_raw_parts(
        device: Device,
        ptr: *const c_void,
        dtype: DType,
        shape: &[usize],
        strides: Option<&[usize]>,
    ) -> Result<Self> {
        let (matrix, _) = flatten(ptr.cast_mut().cast(), dtype, shape, strides)?;
        if !matrix.is_empty() && (ptr.is_null() || !ptr.addr().is_multiple_of(dtype.size())) {
            return Err(Error::invalid(format!("the address {ptr:?} is null or not aligned for {dtype}")));
        }
        Ok(Self { matrix, device, owner: None, leading: Leading::of(shape) })
    }

    fn of_host<T: Element>(
        ptr: *mut T,
        len: usize,
        shape: &[usize],
        strides: Option<&[usize]>,
    ) -> Result<Self> {
        let (matrix, reach) = flatten(ptr.cast(), T::DTYPE, shape, strides)?;
        if reach > len || (strides.is_none() && reach != len) {
            let strides = strides.map_or(String::new(), |strides| format!(" with strides {strides:?}"));
            return Err(Error::invalid(format!(
                "shape {shape:?}{strides} needs {reach} elements, but the slice has {len}"
            )));
        }
        Ok(Self { matrix, device: Device::Cpu, owner: None, leading: Leading::of(shape) })
    }

    /// The elements' type.
    pub fn dtype(&self) -> DType {
        self.matrix.dtype
    }

    /// The product of all dimensions but the last.
    pub fn rows(&self) -> usize {
        self.matrix.rows
    }

    /// The last dimension.
    pub fn cols(&self) -> usize {
        self.matrix.cols
    }

    /// The distance between rows, in elements.
    pub fn pitch(&self) -> usize {
        self.matrix.pitch
    }

    /// Where the elements live.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The first element's address on that device.
    pub fn as_ptr(&self) -> *const c_void {
        self.matrix.ptr.cast_const().cast()
    }

    /// The given rows, without a copy.
    pub fn slice_rows(self, rows: Range<usize>) -> Result<Self> {
        check_range("rows", &rows, self.rows())?;
        let leading = if rows.len() == self.rows() { self.leading } else { Leading::default() };
        Ok(Self { matrix: self.matrix.slice_rows(rows), leading, ..self })
    }

    /// The given columns, without a copy.
    pub fn slice_cols(self, cols: Range<usize>) -> Result<Self> {
        check_range("columns", &cols, self.cols())?;
        Ok(Self { matrix: self.matrix.slice_cols(cols), ..self })
    }

    /// One row of a host tensor, for a kernel of the caller's own.
    pub fn row<T: Element>(&self, row: usize) -> Result<&'a [T]> {
        // SAFETY: `host_row` checked device, type and bounds, and the elements are borrowed for `'a`.
        self.host_row::<T>(row).map(|row| unsafe { &*row })
    }

    fn host_row<T: Element>(&self, row: usize) -> Result<*mut [T]> {
        if self.device != Device::Cpu || self.dtype() != T::DTYPE {
            return Err(Error::invalid(format!("expected {} on cpu, got {self:?}", T::DTYPE)));
        }
        let row = self.slice_rows(row..row.saturating_add(1))?.matrix;
        let start = if row.cols == 0 { std::ptr::dangling_mut() } else { row.ptr.cast() };
        Ok(std::ptr::slice_from_raw_parts_mut(start, row.cols))
    }
}

impl<'a> TensorViewMut<'a> {
    /// Host elements in row-major order. `shape` must account for all of them.
    pub fn new<T: Element>(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        TensorView::of_host(data.as_mut_ptr(), data.len(), shape, None).map(Self::wrap)
    }

    /// Host elements with `strides`, counted in elements, from the start of `data`.
    pub fn strided<T: Element>(data: &'a mut [T], shape: &[usize], strides: &[usize]) -> Result<Self> {
        TensorView::of_host(data.as_mut_ptr(), data.len(), shape, Some(strides)).map(Self::wrap)
    }

    /// The engine's own memory. Without `strides` (in elements) it is row-major and packed.
    ///
    /// # Safety
    ///
    /// `ptr` must address writable elements of this layout on `device`. They must stay allocated,
    /// and be touched by nothing else, for `'a` and until the work that was queued with them has
    /// ended. They must be initialised before anything reads them.
    pub unsafe fn from_raw_parts(
        device: Device,
        ptr: *mut c_void,
        dtype: DType,
        shape: &[usize],
        strides: Option<&[usize]>,
    ) -> Result<Self> {
        // SAFETY: the elements are allocated and left alone for `'a`, and the view reads none until it is written.
        unsafe { TensorView::from_raw_parts(device, ptr, dtype, shape, strides) }.map(Self::wrap)
    }

    fn wrap(view: TensorView<'a>) -> Self {
        Self { view, exclusive: PhantomData }
    }

    /// The same elements, read-only. It also tells their dtype, extents and device.
    pub fn view(&self) -> TensorView<'_> {
        self.view
    }

    #[doc(hidden)]
    pub fn into_view(self) -> TensorView<'a> {
        self.view
    }

    /// The same elements, borrowed for a shorter time.
    pub fn reborrow(&mut self) -> TensorViewMut<'_> {
        TensorViewMut::wrap(self.view)
    }

    /// The first element's address on its device.
    pub fn as_mut_ptr(&mut self) -> *mut c_void {
        self.view.matrix.ptr.cast()
    }

    /// The given rows, without a copy.
    pub fn slice_rows(self, rows: Range<usize>) -> Result<Self> {
        self.view.slice_rows(rows).map(Self::wrap)
    }

    /// The given columns, without a copy.
    pub fn slice_cols(self, cols: Range<usize>) -> Result<Self> {
        self.view.slice_cols(cols).map(Self::wrap)
    }

    /// One row of a host tensor, for a kernel of the caller's own.
    pub fn row_mut<T: Element>(&mut self, row: usize) -> Result<&mut [T]> {
        // SAFETY: `host_row` checked device, type and bounds, and `self` is borrowed exclusively.
        self.view.host_row::<T>(row).map(|row| unsafe { &mut *row })
    }
}

/// For the crates of this workspace; not part of the stable interface.
#[doc(hidden)]
impl<'a> TensorView<'a> {
    /// # Safety
    ///
    /// As for `from_raw_parts`, but `owner`, if given, keeps the memory alive for queued work.
    #[inline]
    pub unsafe fn from_matrix(matrix: Matrix, device: Device, owner: Option<&'a Owner>) -> Self {
        Self { matrix, device, owner, leading: Leading::default() }
    }

    /// The same view, whose rows and columns were flattened from `shape`.
    #[inline]
    pub fn with_shape(self, shape: &[usize]) -> Self {
        Self { leading: Leading::of(shape), ..self }
    }

    pub(crate) fn is_flat(&self) -> bool {
        self.leading.is_flat
    }

    /// The same elements as one column, if they have no gaps and are within the limits. Otherwise it stays as it is.
    pub(crate) fn as_column(self) -> Self {
        let Matrix { ptr, dtype, rows, cols, .. } = self.matrix;
        if !self.matrix.is_packed() || rows * cols > MAX_EXTENT {
            return self;
        }
        Self { matrix: Matrix::packed(ptr, dtype, rows * cols, 1), leading: Leading::default(), ..self }
    }

    /// Fails if this view and `other`, of which one is gathered or scattered into the other, differ in a
    /// dimension that follows a batch. Their sizes would fit, but their rows be mixed up.
    pub fn check_divided_dimension(&self, other: &TensorView) -> Result<()> {
        let (own, others) = (self.leading.extents(), other.leading.extents());
        let pairs = || own.iter().zip(others);
        if self.leading.count == other.leading.count
            && pairs().take_while(|(a, b)| a == b).any(|(&batch, _)| batch > 1)
            && pairs().filter(|(a, b)| a != b).count() == 1
            && self.rows() != other.rows()
        {
            return Err(Error::invalid(format!(
                "the operands' leading dimensions are {own:?} and {others:?}, but ranks divide the first \
                 dimension: the sequence must come before the batch. Pass [sequence, batch, features], or \
                 [rows, features] to divide the rows as they lie"
            )));
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The elements must keep the rules of [`TensorViewMut::from_raw_parts`].
    pub unsafe fn assume_mut(self) -> TensorViewMut<'a> {
        TensorViewMut::wrap(self)
    }

    pub fn matrix(&self) -> Matrix {
        self.matrix
    }

    pub fn owner(&self) -> Option<&'a Owner> {
        self.owner
    }

    /// The rows and columns that `shape` flattens to, if they are within the limits.
    pub fn extents_of(shape: &[usize]) -> Result<(usize, usize)> {
        flatten(std::ptr::null_mut(), DType::F32, shape, None).map(|(matrix, _)| (matrix.rows, matrix.cols))
    }
}

impl<'a> From<&TensorView<'a>> for TensorView<'a> {
    fn from(view: &TensorView<'a>) -> Self {
        *view
    }
}

impl<'a> From<&'a TensorViewMut<'_>> for TensorView<'a> {
    fn from(view: &'a TensorViewMut<'_>) -> Self {
        view.view()
    }
}

impl<'a> From<&'a mut TensorViewMut<'_>> for TensorViewMut<'a> {
    fn from(view: &'a mut TensorViewMut<'_>) -> Self {
        view.reborrow()
    }
}

impl fmt::Debug for TensorView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{}, {}] on {}", self.dtype(), self.rows(), self.cols(), self.device)
    }
}

fn check_range(what: &str, range: &Range<usize>, extent: usize) -> Result<()> {
    require!(
        range.start <= range.end && range.end <= extent,
        "{what} {range:?} do not lie within 0..{extent}"
    )
}

/// The matrix for a shape and its strides, and the elements from its first to just past its last.
fn flatten(
    ptr: *mut u8,
    dtype: DType,
    shape: &[usize],
    strides: Option<&[usize]>,
) -> Result<(Matrix, usize)> {
    let (&cols, leading) = shape.split_last().unwrap_or((&1, &[]));
    let too_large = || {
        Error::invalid(format!(
            "shape {shape:?} is too large: rows and columns are limited to {MAX_EXTENT} each, \
             and the bytes that they span to {}",
            isize::MAX
        ))
    };
    let rows = leading.iter().try_fold(1_usize, |rows, &extent| rows.checked_mul(extent));
    let rows = rows.filter(|&rows| rows <= MAX_EXTENT && cols <= MAX_EXTENT).ok_or_else(too_large)?;
    let mut matrix = Matrix::packed(ptr, dtype, rows, cols);
    if let Some(strides) = strides {
        require!(strides.len() == shape.len(), "shape {shape:?} and strides {strides:?} differ in length")?;
        if !matrix.is_empty() {
            matrix.pitch = pitch_of(shape, strides).ok_or_else(|| {
                Error::invalid(format!(
                    "shape {shape:?} with strides {strides:?} is not accepted: the elements of a row must be \
                     adjacent, and rows evenly spaced without overlap; pass a contiguous copy"
                ))
            })?;
        }
    }
    if matrix.is_empty() {
        return Ok((matrix, 0));
    }
    let reach = (rows - 1).checked_mul(matrix.pitch).and_then(|start| start.checked_add(cols));
    let reach = reach.filter(|&reach| reach <= isize::MAX as usize / dtype.size()).ok_or_else(too_large)?;
    Ok((matrix, reach))
}

/// The distance between rows, if there is a single one. An extent of 1 may have any stride.
fn pitch_of(shape: &[usize], strides: &[usize]) -> Option<usize> {
    let mut dims = shape.iter().copied().zip(strides.iter().copied()).rev();
    let (cols, step) = dims.next().unwrap_or((1, 1));
    let mut dims = dims.filter(|&(extent, _)| extent != 1).peekable();
    let pitch = dims.peek().map_or(cols, |&(_, stride)| stride);
    let mut expected = Some(pitch);
    let even = dims
        .all(|(extent, stride)| std::mem::replace(&mut expected, stride.checked_mul(extent)) == Some(stride));
    (even && pitch >= cols && (step == 1 || cols == 1)).then_some(pitch)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(shape: &[usize], strides: &[usize]) -> Result<(usize, usize, usize)> {
        TensorView::strided(&[0.0_f32; 64], shape, strides)
            .map(|view| (view.rows(), view.cols(), view.pitch()))
    }

    #[test]
    fn leading_dimensions_flatten_into_rows() {
        assert_eq!(layout(&[2, 3, 4], &[24, 8, 1]).unwrap(), (6, 4, 8));
        assert_eq!(layout(&[1, 3, 1, 4], &[0, 5, 99, 1]).unwrap(), (3, 4, 5));
        assert_eq!(layout(&[4], &[1]).unwrap(), (1, 4, 4));
        assert_eq!(layout(&[], &[]).unwrap(), (1, 1, 1));
        assert_eq!(layout(&[4, 1], &[3, 0]).unwrap(), (4, 1, 3));
        assert_eq!(layout(&[0, 4], &[0, 0]).unwrap(), (0, 4, 4));
    }

    #[test]
    fn other_strides_are_refused() {
        let cases: [(&[usize], &[usize]); 5] = [
            (&[4, 3], &[0, 1]),
            (&[4, 3], &[1, 4]),
            (&[4, 3], &[2, 1]),
            (&[4, 3], &[8, 2]),
            (&[2, 3, 4], &[32, 8, 1]),
        ];
        for (shape, strides) in cases {
            assert!(layout(shape, strides).unwrap_err().to_string().contains("contiguous copy"));
        }
    }

    #[test]
    fn a_view_cannot_reach_past_its_slice() {
        assert!(layout(&[8, 8], &[9, 1]).unwrap_err().to_string().contains("needs 71 elements"));
        assert!(TensorView::new(&[0.0_f32; 7], &[2, 3]).is_err());
        assert!(layout(&[3, 2], &[usize::MAX / 2, 1]).unwrap_err().to_string().contains("too large"));
        let overflowing = TensorView::new(&[0.0_f32; 0], &[1 << 32, 1 << 32, 4]);
        assert!(overflowing.unwrap_err().to_string().contains("too large"));
    }

    #[test]
    fn rows_are_typed_and_bounded() {
        let data = [1.0_f32, 2.0, 3.0, 4.0];
        let view = TensorView::new(&data, &[2, 2]).unwrap().slice_cols(1..2).unwrap();
        assert_eq!(view.row::<f32>(1).unwrap(), [4.0]);
        assert!(view.row::<f32>(2).is_err());
        assert!(view.row::<f32>(usize::MAX).is_err());
        assert!(view.row::<half::f16>(0).is_err());
    }
}
