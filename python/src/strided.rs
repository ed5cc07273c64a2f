//! A tensor with any strides, and the copies that pack one.

use std::ffi::c_void;
use std::ops::Range;

use coc_ops::{Context, DType, Device, Error, Result, Tensor, TensorView, TensorViewMut};

/// Where a producer says that its elements are. Whoever holds one also holds the producer's object.
#[derive(Clone)]
pub struct Strided {
    pub device: Device,
    pub address: usize,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// In elements.
    pub strides: Vec<isize>,
}

impl Strided {
    /// Fails if the library would refuse even a packed copy.
    pub fn check(&self) -> Result<()> {
        let (rows, cols) = TensorView::extents_of(&self.shape)?;
        if self.address == 0 && rows * cols != 0 {
            return Err(Error::invalid(
                "it has no memory of its own; pass the plain tensor that it stands for",
            ));
        }
        Ok(())
    }

    /// How many bytes from the first element to the end of the last, if no stride is negative.
    pub fn reach(&self) -> i128 {
        let span = self.span();
        span.end - span.start
    }

    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    fn forward_strides(&self) -> Vec<usize> {
        // The library refuses a stride of 0, where it matters, as it would a negative one.
        self.strides.iter().map(|&stride| stride.max(0).cast_unsigned()).collect()
    }

    fn pointer(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// Fails if the library cannot take these strides.
    pub fn view(&self) -> Result<TensorView<'_>> {
        let strides = self.forward_strides();
        // SAFETY: the producer vouches for the layout, and its object outlives `self`. Queued work is
        // either waited for, or on the stream that orders the producer's own reuse of the memory.
        unsafe {
            TensorView::from_raw_parts(self.device, self.pointer(), self.dtype, &self.shape, Some(&strides))
        }
    }

    /// As `view`.
    pub fn view_mut(&mut self) -> Result<TensorViewMut<'_>> {
        let strides = self.forward_strides();
        // SAFETY: as in `view`; the library refuses an output that overlaps another operand.
        unsafe {
            TensorViewMut::from_raw_parts(
                self.device,
                self.pointer(),
                self.dtype,
                &self.shape,
                Some(&strides),
            )
        }
    }

    fn long_axes(&self) -> impl Iterator<Item = (usize, isize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied()).filter(|&(extent, _)| extent > 1)
    }

    /// Whether two elements may share an address, as those of an expanded tensor do.
    pub fn may_overlap_itself(&self) -> bool {
        let mut axes: Vec<_> =
            self.long_axes().map(|(extent, stride)| (stride.unsigned_abs(), extent)).collect();
        axes.sort_unstable();
        let reach = |reach: usize, &(stride, extent): &(usize, usize)| {
            (stride >= reach).then(|| reach.saturating_add(stride.saturating_mul(extent - 1)))
        };
        axes.iter().try_fold(1, reach).is_none()
    }

    /// The addresses from the lowest byte to just past the highest.
    pub fn span(&self) -> Range<i128> {
        let (start, size) = (self.address as i128, self.dtype.size() as i128);
        let first = start..start + if self.shape.contains(&0) { 0 } else { size };
        self.long_axes().fold(first, |span, (extent, stride)| {
            let reach = (extent as i128 - 1) * stride as i128 * size;
            if span.is_empty() { span } else { span.start + reach.min(0)..span.end + reach.max(0) }
        })
    }

    /// A packed tensor of the same shape, which queued work keeps alive.
    pub fn packed(&self, context: &Context, with_contents: bool) -> Result<Tensor> {
        let mut packed = context.zeros(self.dtype, &self.shape)?;
        if with_contents {
            self.for_each_piece(|own, place| context.copy(own.view()?, place.of(packed.view_mut())?))?;
        }
        Ok(packed)
    }

    /// Writes the elements of `packed` to their places.
    pub fn unpack(&self, context: &Context, packed: &mut Tensor) -> Result<()> {
        self.for_each_piece(|own, place| context.copy(place.of(packed.view_mut())?.view(), own.view_mut()?))
    }

    /// Cuts it into pieces that the library can copy: runs along the second-last axis or the last.
    fn for_each_piece(&self, mut copy: impl FnMut(&mut Self, Place) -> Result<()>) -> Result<()> {
        let (rows, cols) = TensorView::extents_of(&self.shape)?;
        let last = self.shape.len() - 1;
        let (step, pitch) = (self.strides[last], last.checked_sub(1).map_or(0, |axis| self.strides[axis]));
        let width = if step == 1 { cols } else { 1 };
        let height = if pitch >= width.cast_signed() { self.shape[last - 1] } else { 1 };
        let mut piece = Self { shape: vec![height, width], strides: vec![pitch, 1], ..*self };
        for row in (0..rows).step_by(height) {
            let leading = self.shape[..last].iter().zip(&self.strides[..last]).rev();
            let (_, row_start) = leading.fold((row, 0), |(rest, offset), (&extent, &stride)| {
                (rest / extent, offset + (rest % extent).cast_signed() * stride)
            });
            for col in (0..cols).step_by(width) {
                let offset = (row_start + col.cast_signed() * step) * self.dtype.size().cast_signed();
                piece.address = self.address.wrapping_add_signed(offset);
                copy(&mut piece, Place { rows: row..row + height, cols: col..col + width })?;
            }
        }
        Ok(())
    }
}

/// Where a piece lies in the packed tensor.
struct Place {
    rows: Range<usize>,
    cols: Range<usize>,
}

impl Place {
    fn of(self, packed: TensorViewMut<'_>) -> Result<TensorViewMut<'_>> {
        packed.slice_rows(self.rows)?.slice_cols(self.cols)
    }
}
