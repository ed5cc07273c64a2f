//! The values that a trial's operands start with.

use std::hash::BuildHasher;

use coc_core::{Access, Float, Matrix, Problem, Role};

use crate::{Context, Element, Result, TensorView, TensorViewMut, bf16, f16};

/// The host makes this many values, and the device repeats them. It is a prime, so that rows differ.
const PERIOD: usize = 16_381;

/// Poisons an output, so that an element which a plan skips shows, and fills any other operand with noise.
pub(super) fn reset(ctx: &Context, problem: &Problem, role: Role, packed: TensorViewMut) -> Result<()> {
    // Such a weight gives sums of about 1, which no activation flattens.
    let range = if role == Role::Weight { 8.0 / (problem.extents().1.max(64) as f32).sqrt() } else { 1.0 };
    let noise = |index: usize| {
        let hash = rustc_hash::FxBuildHasher.hash_one((index, role as usize, ctx.rank()));
        ((hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as f32 / 255.0 - 0.5) * range
    };
    let value = |index| if role.access() == Access::Write { f32::NAN } else { noise(index) };
    let packed = packed.into_view();
    match packed.dtype().float()? {
        Float::F16 => fill(ctx, packed, |index| f16::from_f32(value(index))),
        Float::BF16 => fill(ctx, packed, |index| bf16::from_f32(value(index))),
        Float::F32 => fill(ctx, packed, value),
    }
}

fn fill<T: Element>(ctx: &Context, packed: TensorView, value: impl Fn(usize) -> T) -> Result<()> {
    let count = packed.rows() * packed.cols();
    let as_row = Matrix::packed(packed.matrix().ptr, T::DTYPE, 1, count);
    // SAFETY: these are the elements of the packed view, which `reset` borrows exclusively.
    let all = unsafe { TensorView::from_matrix(as_row, packed.device(), packed.owner()) };
    // Sixteen periods keep every later copy aligned, and so fast.
    let period = Vec::from_iter((0..count.min(PERIOD)).map(value));
    let first = period.repeat(count.div_ceil(PERIOD).min(16));
    let mut filled = count.min(first.len());
    ctx.copy_views(TensorView::new(&first[..filled], &[1, filled])?, all.slice_cols(0..filled)?)?;
    while filled < count {
        let more = filled.min(count - filled);
        ctx.copy_views(all.slice_cols(0..more)?, all.slice_cols(filled..filled + more)?)?;
        filled += more;
    }
    Ok(())
}
