//! A tensor in a checkpoint, and the reading of a part of it.

use std::fmt;
use std::ops::Range;

use coc_core::{Float, name_all, require};
use half::slice::HalfFloatSliceExt;
use safetensors::tensor::TensorInfo;

use super::file::{TensorFile, dtype_stored_as, stored_dtype};
use crate::layers::part::Part;
use crate::layers::{Mesh, Placement, ShardedTensor};
use crate::{
    Context, DType, Element, Error, ErrorKind, Result, Tensor, TensorView, TensorViewMut, bf16, f16,
};

/// The elements that are read and converted at a time.
const CHUNK: usize = 1 << 16;

/// A tensor of a [`Checkpoint`](super::Checkpoint), or a part of one. Only that part is ever read.
#[derive(Clone)]
pub struct StoredTensor<'a> {
    file: &'a TensorFile,
    name: &'a str,
    info: &'a TensorInfo,
    part: Part,
}

impl<'a> StoredTensor<'a> {
    pub(super) fn new(file: &'a TensorFile, name: &'a str) -> Result<Self> {
        let info = file.info(name)?;
        Ok(Self { file, name, info, part: Part::whole(&info.shape) })
    }

    /// The extent of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.part.shape
    }

    /// The dtype in which it is stored, if that is one of ours. Others cannot be loaded.
    pub fn dtype(&self) -> Option<DType> {
        dtype_stored_as(self.info.dtype)
    }

    /// The same elements in another shape, such as one with a dimension for the heads. It must come
    /// before [`narrow`](Self::narrow).
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        let count =
            |shape: &[usize]| shape.iter().try_fold(1_usize, |count, &extent| count.checked_mul(extent));
        if !self.part.is_whole() || count(shape) != count(self.shape()) {
            return Err(Error::invalid(format!(
                "{self:?} cannot take the shape {shape:?}: that must hold all of the stored tensor's elements"
            )));
        }
        Ok(Self { part: Part::whole(shape), ..self })
    }

    /// Only `range` of dimension `dim`: of a matrix, 0 selects rows and 1 columns.
    pub fn narrow(mut self, dim: usize, range: Range<usize>) -> Result<Self> {
        if self.part.shape.get(dim).is_none_or(|&extent| range.start > range.end || range.end > extent) {
            return Err(Error::invalid(format!("{self:?} has no range {range:?} in dimension {dim}")));
        }
        self.part.narrow(dim, range);
        Ok(self)
    }

    /// Reads it into a new tensor of `dtype` on the context's device.
    ///
    /// Conversion rounds to nearest. A finite value too large for `dtype` is an error.
    pub fn load(&self, ctx: &Context, dtype: DType) -> Result<Tensor> {
        let mut tensor = ctx.zeros(dtype, self.tensor_shape()).map_err(|error| self.with_name(error))?;
        self.load_into(ctx, &mut tensor)?;
        Ok(tensor)
    }

    /// The same into `target`, in its dtype: some rows of a fused QKV weight, say. `target` is written
    /// only once all has been read.
    pub fn load_into<'t>(&self, ctx: &Context, target: impl Into<TensorViewMut<'t>>) -> Result<()> {
        let target = target.into();
        let loaded = match target.view().dtype().float().map_err(|error| self.with_name(error))? {
            Float::F16 => self.upload(ctx, target, <[f16]>::convert_from_f32_slice, f16::is_infinite),
            Float::BF16 => self.upload(ctx, target, <[bf16]>::convert_from_f32_slice, bf16::is_infinite),
            Float::F32 => self.upload(ctx, target, <[f32]>::copy_from_slice, f32::is_infinite),
        };
        loaded.map_err(|error| self.with_name(error))
    }

    /// Reads just this rank's shard of it under `placements`, one for each axis of `mesh`.
    pub fn load_sharded(&self, mesh: &Mesh, dtype: DType, placements: &[Placement]) -> Result<ShardedTensor> {
        let mut tensor =
            mesh.zeros(dtype, self.shape(), placements).map_err(|error| self.with_name(error))?;
        if let Some(part) = tensor.own_part_of(self.part.clone()) {
            Self { part, ..*self }.load_into(mesh.context(), tensor.local_mut())?;
        }
        Ok(tensor)
    }

    fn with_name(&self, error: Error) -> Error {
        error.context(format_args!("loading {self:?}"))
    }

    /// A scalar loads as one element.
    fn tensor_shape(&self) -> &[usize] {
        if self.part.shape.is_empty() { &[1] } else { &self.part.shape }
    }

    fn upload<T: Element>(
        &self,
        ctx: &Context,
        target: TensorViewMut,
        round: impl Fn(&mut [T], &[f32]),
        is_infinite: impl Fn(T) -> bool,
    ) -> Result<()> {
        let Some(stored) = self.dtype() else {
            let floats = DType::FLOATS.iter().copied().map(stored_dtype);
            return Err(Error::unsupported(format!("only {} can be loaded", name_all(floats, "and"))));
        };
        let (rows, cols) = TensorView::extents_of(self.tensor_shape())?;
        require!(
            (rows, cols) == (target.view().rows(), target.view().cols()),
            "the target is {:?}, not [{rows}, {cols}]",
            target.view()
        )?;
        let mut values: Vec<T> = Vec::new();
        let reserved = values.try_reserve_exact(rows * cols);
        reserved.map_err(|error| Error::new(ErrorKind::OutOfMemory, error.to_string()))?;
        let (mut bytes, mut wide) = (Vec::new(), Vec::new());
        let chunks_of =
            |run: Range<usize>| run.clone().step_by(CHUNK).map(move |at| at..run.end.min(at + CHUNK));
        let narrows = T::DTYPE != stored && T::DTYPE != DType::F32;
        for chunk in self.part.runs().flat_map(chunks_of) {
            bytes.resize(chunk.len() * stored.size(), 0);
            self.file.read(self.info.data_offsets.0 + chunk.start * stored.size(), &mut bytes)?;
            widen(stored.float()?, &bytes, &mut wide);
            let done = values.len();
            values.resize(done + chunk.len(), T::default());
            round(&mut values[done..], &wide);
            let overflowed = |&(wide, &narrow): &(&f32, &T)| is_infinite(narrow) && wide.is_finite();
            if narrows && let Some((value, _)) = wide.iter().zip(&values[done..]).find(overflowed) {
                return Err(Error::invalid(format!("the value {value} is too large for {}", T::DTYPE)));
            }
        }
        ctx.copy(TensorView::new(&values, &[rows, cols])?, target)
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

impl fmt::Debug for StoredTensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} ({} {:?})", self.name, self.info.dtype, self.part.shape)
    }
}
