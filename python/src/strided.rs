//! A tensor with any strides, and the copies that pack one.

use std::ops::Range;

use coc_ops::{Context, Device, Error, Result, Tensor, TensorView};
use smallvec::SmallVec;

use crate::dtypes::Element;

/// Where a producer says that its elements are.
#[derive(Clone, PartialEq, Eq)]
pub struct Strided {
    pub device: Device,
    pub address: usize,
    pub element: Element,
    pub shape: Vec<usize>,
    /// In elements.
    pub strides: Vec<isize>,
}

impl Strided {
    /// Fails if the library would refuse even a packed copy.
    pub fn check_packable(&self) -> Result<()> {
        let (rows, cols) = TensorView::extents_of(&self.stored_shape())?;
        if self.address == 0 && rows * cols != 0 {
            return Err(Error::invalid(
                "it has no memory of its own; pass the plain tensor that it stands for",
            ));
        }
        Ok(())
    }

    pub fn transposed(&self) -> Self {
        let shape = self.shape.iter().rev().copied().collect();
        self.laid_out(shape, self.strides.iter().rev().copied().collect())
    }

    fn laid_out(&self, shape: Vec<usize>, strides: Vec<isize>) -> Self {
        Self { shape, strides, element: self.element.clone(), ..*self }
    }

    /// The same memory, with the parts of each element side by side in the last dimension.
    fn in_parts(&self) -> Self {
        let Element { dtype, parts, .. } = self.element;
        let (mut shape, mut strides) = (self.shape.clone(), self.strides.clone());
        let (cols, step) = shape.pop().zip(strides.pop()).unwrap_or((1, 1));
        strides.iter_mut().for_each(|stride| *stride = stride.saturating_mul(parts.cast_signed()));
        shape.push(cols.saturating_mul(parts));
        // Elements that are not adjacent keep a step that the library refuses.
        strides.push(if cols == 1 { 1 } else { step });
        Self { shape, strides, element: Element::native(dtype), ..*self }
    }

    /// Fails if the library cannot take these strides.
    ///
    /// # Safety
    ///
    /// The producer must keep the elements for `'a`. Work that is queued with them must be waited for, or
    /// be on the stream that orders the producer's own reuse of the memory.
    pub unsafe fn view<'a>(&self) -> Result<TensorView<'a>> {
        if self.element.parts > 1 {
            // SAFETY: it is the same memory, which the producer keeps.
            return unsafe { self.in_parts().view() };
        }
        // The library refuses a stride of 0, where it matters, as it would a negative one.
        let strides: SmallVec<[_; 4]> = self.strides.iter().map(|&it| it.max(0).cast_unsigned()).collect();
        let (pointer, dtype) = (std::ptr::with_exposed_provenance(self.address), self.element.dtype);
        // SAFETY: the producer described this layout, and keeps the memory until the work on it has ended.
        unsafe { TensorView::from_raw_parts(self.device, pointer, dtype, &self.shape, Some(&strides)) }
    }

    /// The shape that the library sees.
    fn stored_shape(&self) -> Vec<usize> {
        if self.element.parts > 1 { self.in_parts().shape } else { self.shape.clone() }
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
        let (start, size) = (self.address as i128, self.element.size() as i128);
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
        let mut packed = context.zeros(self.element.dtype, &self.stored_shape())?;
        if with_contents {
            self.for_each_piece(|piece, rows, cols| {
                // SAFETY: a piece is a part of the elements that the producer keeps.
                context.copy(unsafe { piece.view()? }, packed.view_mut().slice_rows(rows)?.slice_cols(cols)?)
            })?;
        }
        Ok(packed)
    }

    /// A packed copy in `buffer`, which needs no context.
    ///
    /// # Safety
    ///
    /// The elements must be on the host, and the producer must keep them until this returns.
    pub unsafe fn pack_on_host<'a>(&self, buffer: &'a mut Vec<u64>) -> Result<TensorView<'a>> {
        let (shape, dtype) = (self.stored_shape(), self.element.dtype);
        let (all_rows, all_cols) = TensorView::extents_of(&shape)?;
        let bytes = (all_rows * all_cols).saturating_mul(dtype.size());
        let words = bytes.div_ceil(size_of::<u64>());
        buffer.try_reserve_exact(words).map_err(|_| Error::allocation_failed(bytes))?;
        buffer.resize(words, 0);
        let start = buffer.as_mut_ptr().cast::<u8>();
        self.for_each_piece(|piece, rows, cols| {
            let pitch = piece.strides[0] * self.element.size().cast_signed();
            for (row, index) in rows.zip(0..) {
                let from =
                    std::ptr::with_exposed_provenance(piece.address.wrapping_add_signed(index * pitch));
                // SAFETY: this row of the piece is among the producer's elements, and its place is in the buffer.
                unsafe {
                    let to = start.add((row * all_cols + cols.start) * dtype.size());
                    to.copy_from_nonoverlapping(from, cols.len() * dtype.size());
                }
            }
            Ok(())
        })?;
        // SAFETY: the buffer holds the packed elements, and stays borrowed.
        unsafe { TensorView::from_raw_parts(Device::Cpu, start.cast(), dtype, &shape, None) }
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

    /// Cuts it into 2-D pieces that the library can copy: runs along the second-last axis or the last. `copy`
    /// also gets the rows and columns that the piece has in a packed tensor.
    fn for_each_piece(
        &self,
        mut copy: impl FnMut(&Self, Range<usize>, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let (rows, cols) = TensorView::extents_of(&self.shape)?;
        let parts = self.element.parts;
        let Some(last) = self.shape.len().checked_sub(1) else {
            return copy(&self.laid_out(vec![1, 1], vec![1, 1]), 0..1, 0..parts);
        };
        let (step, pitch) = (self.strides[last], last.checked_sub(1).map_or(0, |axis| self.strides[axis]));
        let width = if step == 1 { cols } else { 1 };
        let height = if pitch >= width.cast_signed() { self.shape[last - 1] } else { 1 };
        let mut piece = self.laid_out(vec![height, width], vec![pitch, 1]);
        for row in (0..rows).step_by(height) {
            let leading = self.shape[..last].iter().zip(&self.strides[..last]).rev();
            let (_, row_start) = leading.fold((row, 0), |(rest, offset), (&extent, &stride)| {
                (rest / extent, offset + (rest % extent).cast_signed() * stride)
            });
            for col in (0..cols).step_by(width) {
                let offset = (row_start + col.cast_signed() * step) * self.element.size().cast_signed();
                piece.address = self.address.wrapping_add_signed(offset);
                copy(&piece, row..row + height, col * parts..(col + width) * parts)?;
            }
        }
        Ok(())
    }
}
