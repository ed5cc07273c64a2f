//! Gathers and copies of every dtype, which must keep every bit.

use std::ops::Range;

use coc_core::{Matrix, Role};
use coc_ops::{Context, DType, Op, Queue, Result, Tensor, TensorView, TensorViewMut};

use super::check_run::CheckRun;
use super::plain_sums::queue_copy;
use super::sample::{Counts, pick};
use crate::groups::own_block;

/// Fills outputs and gaps.
const POISON: u8 = 0xa5;

/// A matrix of any bits, NaN's too.
struct Bits {
    dtype: DType,
    extents: (usize, usize),
    bytes: Vec<u8>,
}

/// Such a matrix on the device, with `margin` poisoned columns on either side.
struct StagedBits {
    tensor: Tensor,
    dtype: DType,
    margin: usize,
}

impl Bits {
    fn random(run: &mut CheckRun, extents @ (rows, cols): (usize, usize)) -> Self {
        let bytes = (0..rows * cols * run.dtype.size()).map(|_| run.rng.u8(..)).collect();
        Self { dtype: run.dtype, extents, bytes }
    }

    fn poisoned(&self) -> Self {
        Self { bytes: vec![POISON; self.bytes.len()], ..*self }
    }

    /// Some rows and columns, between margins.
    fn part(&self, rows: Range<usize>, cols: Range<usize>, margin: usize) -> Self {
        let (size, extents) = (self.dtype.size(), (rows.len(), cols.len() + 2 * margin));
        let (gap, start) = (vec![POISON; margin * size], |row, col| (row * self.extents.1 + col) * size);
        let row = |row| [&gap, &self.bytes[start(row, cols.start)..start(row, cols.end)], &gap].concat();
        Self { dtype: self.dtype, extents, bytes: rows.flat_map(row).collect() }
    }

    fn between(&self, margin: usize) -> Self {
        self.part(0..self.extents.0, 0..self.extents.1, margin)
    }

    fn stage(&self, ctx: &Context, margin: usize) -> Result<StagedBits> {
        let Self { dtype, extents: (rows, cols), bytes } = self.between(margin);
        Ok(StagedBits { tensor: ctx.tensor(&bytes, &[rows, cols * dtype.size()])?, dtype, margin })
    }
}

impl StagedBits {
    fn view(&self) -> Result<TensorView<'_>> {
        let bytes = self.tensor.view();
        let cols = bytes.cols() / self.dtype.size();
        let matrix = Matrix::packed(bytes.matrix().ptr, self.dtype, bytes.rows(), cols);
        // SAFETY: these are the tensor's own bytes, and an allocation is aligned for every dtype.
        unsafe { TensorView::from_matrix(matrix, bytes.device(), bytes.owner()) }
            .slice_cols(self.margin..cols - self.margin)
    }

    fn view_mut(&mut self) -> Result<TensorViewMut<'_>> {
        // SAFETY: the tensor is borrowed exclusively.
        self.view().map(|view| unsafe { view.assume_mut() })
    }

    /// Whether it is `expected`, between untouched margins.
    fn holds(&self, ctx: &Context, expected: &Bits) -> Result<bool> {
        ctx.synchronize()?;
        Ok(ctx.to_vec::<u8>(&self.tensor)? == expected.between(self.margin).bytes)
    }
}

/// Odd extents give blocks of an odd number of bytes, at odd addresses.
pub(super) fn gathers(run: &mut CheckRun) -> Result<()> {
    let size = run.ctx.size();
    for op in [Op::AllGather, Op::AllGatherColumns, Op::AllGatherWith] {
        gather(run, op, (size, 3 * size), Counts::None, false)?;
        for counts in Counts::ALL {
            let extents = pick(&mut run.rng, &[(1, 1), (2 * size + 1, 7), (3, 2 * size + 1), (37, 33)]);
            let pitched = run.rng.bool();
            gather(run, op, extents, counts, pitched)?;
        }
    }
    gather(run, Op::AllGather, (2 * size + 1, 3), Counts::NearlyEven, true)?;
    flat_gathers(run)?;
    copies(run)
}

fn gather(run: &mut CheckRun, op: Op, (m, n): (usize, usize), counts: Counts, pitched: bool) -> Result<()> {
    let ctx = &pick(&mut run.rng, &[&run.ctx.clone(), &run.ctx.unfused(), &run.ctx.overlapped(2)]).clone();
    let (whole, margins) = (Bits::random(run, (m, n)), run.margins_if(pitched));
    let divided = if op == Op::AllGatherColumns { n } else { m };
    let counts = counts.draw(&mut run.rng, divided, ctx.size());
    let own = own_block(ctx, divided, counts.as_deref());
    let own = if op == Op::AllGatherColumns { whole.part(0..m, own, 0) } else { whole.part(own, 0..n, 0) };
    let own = own.stage(ctx, margins[Role::Input as usize])?;
    let mut staged = whole.poisoned().stage(ctx, margins[Role::Output as usize])?;

    let (input, mut output) = (own.view()?, staged.view_mut()?);
    let kernel = |rows: Range<usize>, piece: TensorView, queue: &mut Queue| {
        queue_copy(queue, piece, output.reborrow().slice_rows(rows)?)
    };
    match (op, counts.as_deref().map(|counts| ctx.with_counts(counts))) {
        (Op::AllGather, None) => ctx.all_gather(input, output),
        (Op::AllGather, Some(counted)) => counted.all_gather(input, output),
        (Op::AllGatherColumns, None) => ctx.all_gather_columns(input, output),
        (Op::AllGatherColumns, Some(counted)) => counted.all_gather_columns(input, output),
        (_, None) => ctx.all_gather_with(input, m, kernel),
        (_, Some(counted)) => counted.all_gather_with(input, kernel),
    }?;
    let fault = format!("{op} of [{m}, {n}], counts {counts:?}, margins {margins:?}: other bits");
    run.expect(staged.holds(ctx, &whole)?, fault);
    Ok(())
}

/// The first gathers one 0-D tensor from each rank.
fn flat_gathers(run: &mut CheckRun) -> Result<()> {
    let (ctx, size) = (run.ctx, run.ctx.size());
    for (len, counts) in
        [(size, Counts::None), (4 * size + 1, Counts::None), (1, Counts::None), (9, Counts::WithZeros)]
    {
        let (whole, counts) = (Bits::random(run, (1, len)), counts.draw(&mut run.rng, len, size));
        let own = own_block(ctx, len, counts.as_deref());
        let shape = if len == size && counts.is_none() { vec![] } else { vec![own.len()] };
        let (own, staged) = (whole.part(0..1, own, 0).stage(ctx, 0)?, whole.poisoned().stage(ctx, 0)?);
        // SAFETY: no other view of the output exists until the call has ended.
        let (input, output) =
            (own.view()?.with_shape(&shape), unsafe { staged.view()?.with_shape(&[len]).assume_mut() });
        match &counts {
            Some(counts) => ctx.with_counts(counts).all_gather(input, output),
            None => ctx.all_gather(input, output),
        }?;
        run.expect(
            staged.holds(ctx, &whole)?,
            format_args!("{len} flat elements, counts {counts:?}: other bits"),
        );
    }
    Ok(())
}

fn copies(run: &mut CheckRun) -> Result<()> {
    let ctx = run.ctx;
    for (cols, margins) in [(32, [16, 0]), (13, [0, 0]), (13, [1, 2]), (1, [0, 1])] {
        let source = Bits::random(run, (5, cols));
        let (from, mut to) = (source.stage(ctx, margins[0])?, source.poisoned().stage(ctx, margins[1])?);
        ctx.copy(from.view()?, to.view_mut()?)?;
        run.expect(
            to.holds(ctx, &source)?,
            format_args!("a copy of {cols} columns, margins {margins:?}: other bits"),
        );
    }
    Ok(())
}
