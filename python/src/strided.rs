//! A tensor with any strides, and the copies that pack one.

use std::ops::Range;

use coc_ops::{Context, DType, Device, Error, Result, Tensor, TensorView};

/// Where a producer says that its elements are.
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
    pub fn check_packable(&self) -> Result<()> {
        let (rows, cols) = TensorView::extents_of(&self.shape)?;
        if self.address == 0 && rows * cols != 0 {
            return Err(Error::invalid(
                "it has no memory of its own; pass the plain tensor that it stands for",
            ));
        }
        Ok(())
    }

    pub fn transposed(&self) -> Self {
        let shape = self.shape.iter().rev().copied().collect();
        Self { shape, strides: self.strides.iter().rev().copied().collect(), ..*self }
    }

    /// Fails if the library cannot take these strides.
    ///
    /// # Safety
    ///
    /// The producer must keep the elements for `'a`. Work that is queued with them must be waited for, or
    /// be on the stream that orders the producer's own reuse of the memory.
    pub unsafe fn view<'a>(&self) -> Result<TensorView<'a>> {
        // The library refuses a stride of 0, where it matters, as it would a negative one.
        let strides: Vec<_> = self.strides.iter().map(|&stride| stride.max(0).cast_unsigned()).collect();
        let pointer = std::ptr::with_exposed_provenance(self.address);
        // SAFETY: the producer described this layout, and keeps the memory until the work on it has ended.
        unsafe { TensorView::from_raw_parts(self.device, pointer, self.dtype, &self.shape, Some(&strides)) }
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
    ///
    /// # Safety
    ///
    /// The producer must keep the elements until the context's work has ended.
    pub unsafe fn pack(&self, context: &Context, with_contents: bool) -> Result<Tensor> {
        let mut packed = context.zeros(self.dtype, &self.shape)?;
        if with_contents {
            self.for_each_piece(|piece, rows, cols| {
                // SAFETY: a piece is a part of the elements that the producer keeps.
                context.copy(unsafe { piece.view()? }, packed.view_mut().slice_rows(rows)?.slice_cols(cols)?)
            })?;
        }
        Ok(packed)
    }

    /// Writes the elements of `packed` to their places.
    ///
    /// # Safety
    ///
    /// As for `pack`, and the elements must be writable.
    pub unsafe fn unpack(&self, context: &Context, packed: &Tensor) -> Result<()> {
        self.for_each_piece(|piece, rows, cols| {
            // SAFETY: a piece is a part of the writable elements that the producer keeps.
            context.copy(packed.view().slice_rows(rows)?.slice_cols(cols)?, unsafe {
                piece.view()?.assume_mut()
            })
        })
    }

    /// Cuts it into pieces that the library can copy: runs along the second-last axis or the last. `copy`
    /// also gets the rows and columns that the piece has in a packed tensor.
    fn for_each_piece(
        &self,
        mut copy: impl FnMut(&Self, Range<usize>, Range<usize>) -> Result<()>,
    ) -> Result<()> {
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
                copy(&piece, row..row + height, col..col + width)?;
            }
        }
        Ok(())
    }
}
