//! Parts of stored tensors that load as one.

use std::fmt;

use coc_core::require;

use super::read::{Reading, Source};
use super::stored::StoredTensor;
use crate::{Context, DType, Error, Result, Tensor, TensorViewMut};

/// Stored tensors, or parts of them, that load as one: a rank's Q, K and V rows, or its gate rows and then its up
/// rows. They may be stored in different dtypes and files. Only those parts are ever read.
///
/// Narrow each part to this rank's share first. A slice of a whole fused weight would part gates from their ups.
///
/// ```
/// # use coc_ops::layers::{Checkpoint, JoinedTensor};
/// # use coc_ops::{DType, mock::MockDomains, row_block};
/// # let folder = tempfile::tempdir()?;
/// # let bytes = [1.0_f32, 2.0, 3.0, 10.0, 20.0, 30.0].map(f32::to_le_bytes).concat();
/// # let weight = safetensors::tensor::TensorView::new(safetensors::Dtype::F32, vec![6, 1], &bytes)?;
/// # safetensors::serialize_to_file([("gate_up_proj.weight", weight)], None, &folder.path().join("model.safetensors"))?;
/// # let checkpoint = Checkpoint::open(folder.path())?;
/// // Three gate rows, 1, 2 and 3, and then three up rows, 10, 20 and 30.
/// let fused = checkpoint.tensor("gate_up_proj.weight")?;
/// let ranks = MockDomains::new(2).run(|ctx| {
///     let own = row_block(3, ctx.size(), ctx.rank());
///     let gate = fused.clone().narrow(0, 0..3)?.narrow(0, own.clone())?;
///     let up = fused.clone().narrow(0, 3..6)?.narrow(0, own)?;
///     ctx.to_vec::<f32>(&JoinedTensor::new(0, [gate, up])?.load(&ctx, DType::F32)?)
/// })?;
/// assert_eq!(ranks[0].clone()?, [1.0, 2.0, 10.0, 20.0]);
/// assert_eq!(ranks[1].clone()?, [3.0, 30.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct JoinedTensor<'a> {
    sources: Vec<Source<'a>>,
    dim: usize,
    shape: Vec<usize>,
}

impl<'a> JoinedTensor<'a> {
    /// `parts` in order along dimension `dim`: 0 for `nk` weights and for biases, and 1 for `kn` weights. They must
    /// agree in every other dimension.
    pub fn new(dim: usize, parts: impl IntoIterator<Item = StoredTensor<'a>>) -> Result<Self> {
        let sources: Vec<_> = parts.into_iter().map(|part| part.source).collect();
        let (first, others) =
            sources.split_first().ok_or_else(|| Error::invalid("there are no parts to join"))?;
        let mut shape = first.part.shape.clone();
        require!(dim < shape.len(), "{first:?} has no dimension {dim} to be joined in")?;
        for other in others {
            let theirs = &other.part.shape;
            require!(
                theirs.len() == shape.len()
                    && (0..shape.len()).all(|at| at == dim || theirs[at] == shape[at]),
                "{first:?} and {other:?} cannot be joined in dimension {dim}: they must agree in all others"
            )?;
            // Only empty tensors can be that long, and loading refuses the extent.
            shape[dim] = shape[dim].saturating_add(theirs[dim]);
        }
        Ok(Self { sources, dim, shape })
    }

    /// The extent of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// As [`StoredTensor::load`].
    pub fn load(&self, ctx: &Context, dtype: DType) -> Result<Tensor> {
        self.reading().load(ctx, dtype)
    }

    /// As [`StoredTensor::load_into`]. `target` is written only once all parts have been read.
    pub fn load_into<'t>(&self, ctx: &Context, target: impl Into<TensorViewMut<'t>>) -> Result<()> {
        self.reading().load_into(ctx, target.into())
    }

    fn reading(&self) -> Reading<'_> {
        Reading { sources: &self.sources, dim: self.dim, shape: &self.shape }
    }
}

impl fmt::Debug for JoinedTensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.reading().fmt(f)
    }
}
