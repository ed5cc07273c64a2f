//! What the layers need of a context: memory between their steps, parts of the domain, and FLOP counts.

use std::sync::{Arc, Weak};

use coc_core::device::Reported;
use coc_core::schedule::Schedule;
use coc_core::{Matrix, Owner, Problem};

use super::Context;
use super::shared::{Accounts, LayerState};
use crate::{Activation, DType, Device, Error, Linear, Op, Result, TensorView, TensorViewMut};

impl LayerState {
    fn release(&self) {
        let spares = std::mem::take(&mut *self.spares.lock());
        drop(spares);
        let parts = Vec::from_iter(self.parts.lock().iter().filter_map(Weak::upgrade));
        parts.iter().for_each(|part| part.layers.release());
    }
}

/// The dtype, rows and columns of a packed tensor in scratch memory.
pub(crate) type Extents = (DType, usize, usize);

/// Memory that one call has to itself. The context orders its calls, so the next may use it at once.
pub(crate) struct Scratch<'a> {
    ctx: &'a Context,
    block: Option<(Owner, usize)>,
}

/// Hands out a scratch block piece by piece. The pieces hold what was last written there.
pub(crate) struct Pieces<'a> {
    block: Option<&'a (Owner, usize)>,
    device: Device,
    used: usize,
}

fn bytes_of((dtype, rows, cols): Extents) -> Result<usize> {
    TensorView::extents_of(&[rows, cols])?;
    Ok((rows * cols * dtype.size()).next_multiple_of(Schedule::ALIGNMENT))
}

impl Context {
    /// Frees the memory that the [layers](crate::layers) keep between calls, in this context and in the
    /// meshes made from it. The next call that needs any allocates it again. It is not collective.
    ///
    /// What queued work or a captured graph still uses is freed once that has gone.
    pub fn release_scratch(&self) {
        self.shared.layers.release();
    }

    /// Room for `tensors`. It allocates only if no earlier call needed as much.
    pub(crate) fn scratch(&self, tensors: impl IntoIterator<Item = Extents>) -> Result<Scratch<'_>> {
        let add = |sum: usize, extents| bytes_of(extents).map(|bytes| sum.saturating_add(bytes));
        let bytes = tensors.into_iter().try_fold(0, add)?;
        if bytes == 0 {
            return Ok(Scratch { ctx: self, block: None });
        }
        let mut scratch = Scratch { ctx: self, block: self.shared.layers.spares.lock().pop() };
        let present = scratch.block.as_ref().map_or(0, |&(_, present)| present);
        if present < bytes {
            let (_guard, bytes) = (self.shared.lock()?, bytes.max(present + present / 2));
            // SAFETY: the caller of `on_stream` promised that the stream stays valid while this handle is used.
            if self.stream.map_or(Ok(false), |stream| unsafe { self.shared.backend.is_capturing(stream) })? {
                return Err(Error::invalid(
                    "a layer's memory cannot grow during graph capture: run it once at this size first",
                ));
            }
            scratch.block = Some((self.shared.backend.allocate(bytes)?, bytes));
        }
        Ok(scratch)
    }

    /// Fails if the backend cannot multiply in `dtype`. Learning that inside a collective would close
    /// the domain.
    pub(crate) fn check_gemm(&self, dtype: DType, activation: Activation) -> Result<()> {
        if self.shared.layers.supported.lock().contains(&(dtype, activation)) {
            return Ok(());
        }
        let _guard = self.shared.lock()?;
        let empty = Matrix::packed(std::ptr::null_mut(), dtype, 0, 0);
        // SAFETY: an empty matrix has no element to be valid.
        let weight = unsafe { TensorView::from_matrix(empty, self.device(), None) };
        let linear = Linear::nk(weight).activation(activation);
        let problem = Problem::of_outline(self.shared.place, &linear.outline(Op::PureMatmul, 0, None))?;
        self.shared.backend.check_supported(&problem)?;
        self.shared.layers.supported.lock().insert((dtype, activation));
        Ok(())
    }

    /// As `split`, but the part's FLOPs and errors count as this context's.
    pub(crate) fn split_for_layers(&self, color: usize, key: usize) -> Result<Self> {
        let Accounts { flops, reported } = &self.shared.accounts;
        let accounts = Accounts { flops: flops.clone(), reported: Arc::new(Reported::with_parent(reported)) };
        let part = self.split_with(color, key, accounts)?;
        let mut parts = self.shared.layers.parts.lock();
        parts.retain(|part| part.strong_count() > 0);
        parts.push(Arc::downgrade(&part.shared));
        Ok(part)
    }

    /// A handle on this context with the stream and the fusion of `other`, of which it is a part.
    pub(crate) fn with_stream_of(&self, other: &Self) -> Self {
        Self { shared: self.shared.clone(), ..other.clone() }
    }

    /// Whether both are handles on one context.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    /// Whether the domain is known to be closed. It costs a memory read.
    pub(crate) fn is_closed(&self) -> bool {
        self.shared.check_open().is_err()
    }

    /// Counts a product of `[m, k, n]` that a layer made with local kernels.
    pub(crate) fn count_gemm(&self, op: Op, extents: [usize; 3]) {
        let flops = extents.iter().fold(2_u64, |flops, &extent| flops.saturating_mul(extent as u64));
        self.shared.accounts.flops.add(op, flops);
    }
}

impl Scratch<'_> {
    /// Starts at the first byte, so the same requests give the same pieces again.
    pub fn pieces(&mut self) -> Pieces<'_> {
        Pieces { block: self.block.as_ref(), device: self.ctx.device(), used: 0 }
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            self.ctx.shared.layers.spares.lock().push(block);
        }
    }
}

impl<'a> Pieces<'a> {
    pub fn take(&mut self, extents @ (dtype, rows, cols): Extents) -> Result<TensorViewMut<'a>> {
        let (start, size) =
            self.block.map_or((std::ptr::null_mut(), 0), |(owner, size)| (owner.ptr(), *size));
        let bytes = bytes_of(extents)?;
        if bytes > size - self.used {
            return Err(Error::backend("a layer asked for more scratch memory than it reserved"));
        }
        let matrix = Matrix::packed(start.wrapping_add(self.used), dtype, rows, cols);
        self.used += bytes;
        // SAFETY: these bytes lie in the block, which was zeroed when it was made and is borrowed
        // exclusively; no other piece has them.
        Ok(unsafe {
            TensorView::from_matrix(matrix, self.device, self.block.map(|(owner, _)| owner)).assume_mut()
        })
    }
}
