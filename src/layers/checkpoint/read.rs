//! Reading and converting parts of stored tensors.

use std::fmt;
use std::ops::Range;

use coc_core::quant::zeroed_bytes;
use coc_core::{Float, name_all, require};
use half::slice::HalfFloatSliceExt;
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use super::file::{TensorFile, dtype_stored_as, stored_dtype};
use crate::layers::part::Part;
use crate::{
    Context, DType, Element, Error, ErrorKind, Result, Tensor, TensorView, TensorViewMut, bf16, f16,
};

/// The elements that are read and converted at a time.
const CHUNK: usize = 1 << 16;

/// A part of one stored tensor.
#[derive(Clone)]
pub(super) struct Source<'a> {
    pub file: &'a TensorFile,
    pub name: &'a str,
    pub info: &'a TensorInfo,
    pub part: Part,
    /// Whether the checkpoint has scales for it, without which its elements mean nothing.
    pub is_scaled: bool,
}

/// Sources that follow each other along `dim`, and so fill `shape`.
pub(super) struct Reading<'a> {
    pub sources: &'a [Source<'a>],
    pub dim: usize,
    pub shape: &'a [usize],
}

impl Source<'_> {
    pub fn dtype(&self) -> Result<DType> {
        if self.is_scaled {
            return Err(Error::unsupported(
                "it is a quantised weight, which only Checkpoint::linear can load",
            ));
        }
        dtype_stored_as(self.info.dtype).ok_or_else(|| {
            let floats = DType::FLOATS.iter().copied().map(stored_dtype);
            Error::unsupported(format!("only {} can be loaded", name_all(floats, "and")))
        })
    }

    /// Hands `take` its elements in row-major order, some at a time.
    pub fn read(&self, mut take: impl FnMut(&[f32]) -> Result<()>) -> Result<()> {
        let (stored, mut bytes, mut wide) = (self.dtype()?, Vec::new(), Vec::new());
        let chunks_of =
            |run: Range<usize>| run.clone().step_by(CHUNK).map(move |at| at..run.end.min(at + CHUNK));
        self.part.runs().flat_map(chunks_of).try_for_each(|chunk| {
            bytes.resize(chunk.len() * stored.size(), 0);
            self.file.read(self.info.data_offsets.0 + chunk.start * stored.size(), &mut bytes)?;
            widen(stored.float()?, &bytes, &mut wide);
            take(&wide)
        })
    }

    /// Fills `bytes` with its elements as they are stored, which must be in whole bytes.
    pub fn read_bytes(&self, mut bytes: &mut [u8]) -> Result<()> {
        let size = self.info.dtype.bitsize() / 8;
        self.part.runs().try_for_each(|run| {
            let (filled, rest) = std::mem::take(&mut bytes).split_at_mut(run.len() * size);
            bytes = rest;
            self.file.read(self.info.data_offsets.0 + run.start * size, filled)
        })
    }

    /// Its elements, which must be `count` integers. fp8 gives its bits.
    pub fn read_integers(&self, count: usize) -> Result<Vec<i64>> {
        let is_integer = [Dtype::I8, Dtype::I32, Dtype::I64, Dtype::F8_E4M3].contains(&self.info.dtype);
        let fits = self.part.shape == [count] || (count == 1 && self.part.shape.is_empty());
        require!(is_integer && fits, "{self:?} must be a list of {count} integers")?;
        let size = self.info.dtype.bitsize() / 8;
        let mut bytes = zeroed_bytes(count * size)?;
        self.file.read(self.info.data_offsets.0, &mut bytes)?;
        let widen = |bytes: &[u8]| {
            let mut wide = [0; 8];
            wide[8 - size..].copy_from_slice(bytes);
            i64::from_le_bytes(wide) >> (64 - 8 * size)
        };
        Ok(bytes.chunks_exact(size).map(widen).collect())
    }

    /// The rows and columns of what must be a matrix.
    pub fn extents(&self) -> Result<[usize; 2]> {
        self.part.shape[..].try_into().map_err(|_| Error::invalid(format!("{self:?} is not a matrix")))
    }

    fn with_name(&self, error: Error) -> Error {
        error.context(format_args!("loading {self:?}"))
    }
}

impl Reading<'_> {
    pub fn load(&self, ctx: &Context, dtype: DType) -> Result<Tensor> {
        let mut tensor = ctx.zeros(dtype, self.shape).map_err(|error| self.with_name(error))?;
        self.load_into(ctx, tensor.view_mut())?;
        Ok(tensor)
    }

    pub fn load_into(&self, ctx: &Context, target: TensorViewMut) -> Result<()> {
        for source in self.sources {
            source.dtype().map_err(|error| source.with_name(error))?;
        }
        match self.dtype_of(target.view()).map_err(|error| self.with_name(error))? {
            Float::F16 => self.upload(ctx, target, <[f16]>::convert_from_f32_slice, f16::is_infinite),
            Float::BF16 => self.upload(ctx, target, <[bf16]>::convert_from_f32_slice, bf16::is_infinite),
            Float::F32 => self.upload(ctx, target, <[f32]>::copy_from_slice, f32::is_infinite),
        }
    }

    pub fn with_name(&self, error: Error) -> Error {
        error.context(format_args!("loading {self:?}"))
    }

    /// The dtype of a `target` that can take it.
    fn dtype_of(&self, target: TensorView) -> Result<Float> {
        let (rows, cols) = TensorView::extents_of(self.shape)?;
        require!(
            (rows, cols) == (target.rows(), target.cols()),
            "the target is {target:?}, not [{rows}, {cols}]"
        )?;
        target.dtype().float()
    }

    fn upload<T: Element>(
        &self,
        ctx: &Context,
        target: TensorViewMut,
        round: impl Fn(&mut [T], &[f32]),
        is_infinite: impl Fn(T) -> bool,
    ) -> Result<()> {
        let (rows, cols) = (target.view().rows(), target.view().cols());
        let mut values: Vec<T> = Vec::new();
        let reserved = values.try_reserve_exact(rows * cols);
        reserved.map_err(|error| self.with_name(Error::new(ErrorKind::OutOfMemory, error.to_string())))?;
        values.resize(rows * cols, T::default());

        // For each index of the dimensions before `dim`, every source adds one stretch of elements.
        let stretch_of = |shape: &[usize]| shape[self.dim..].iter().copied().fold(1, usize::saturating_mul);
        let (pitch, mut start) = (stretch_of(self.shape), 0);
        for source in self.sources.iter().filter(|source| !source.part.shape.contains(&0)) {
            let (stretch, mut done) = (stretch_of(&source.part.shape), 0);
            let narrows = T::DTYPE != source.dtype()? && T::DTYPE != DType::F32;
            let read = source.read(|mut wide| {
                while !wide.is_empty() {
                    let (piece, rest) = wide.split_at(wide.len().min(stretch - done % stretch));
                    let rounded =
                        &mut values[done / stretch * pitch + start + done % stretch..][..piece.len()];
                    round(rounded, piece);
                    let overflowed = |&(wide, &narrow): &(&f32, &T)| is_infinite(narrow) && wide.is_finite();
                    if narrows && let Some((value, _)) = piece.iter().zip(&*rounded).find(overflowed) {
                        return Err(Error::invalid(format!(
                            "the value {value} is too large for {}",
                            T::DTYPE
                        )));
                    }
                    (wide, done) = (rest, done + piece.len());
                }
                Ok(())
            });
            read.map_err(|error| source.with_name(error))?;
            start += stretch;
        }
        ctx.copy(TensorView::new(&values, &[rows, cols])?, target).map_err(|error| self.with_name(error))
    }
}

fn widen(dtype: Float, bytes: &[u8], wide: &mut Vec<f32>) {
    wide.clear();
    let halves = bytes.as_chunks().0.iter().copied();
    match dtype {
        Float::F16 => wide.extend(halves.map(|bytes| f16::from_le_bytes(bytes).to_f32())),
        Float::BF16 => wide.extend(halves.map(|bytes| bf16::from_le_bytes(bytes).to_f32())),
        Float::F32 => wide.extend(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes)),
    }
}

impl fmt::Debug for Source<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} ({} {:?})", self.name, self.info.dtype, self.part.shape)
    }
}

impl fmt::Debug for Reading<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.sources {
            [only] => only.fmt(f),
            all => write!(f, "{all:?} joined in dimension {}", self.dim),
        }
    }
}
