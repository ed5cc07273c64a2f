//! The fused plans of one host: matmuls, and the caller's kernels, work in shared memory directly.

#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use coc_core::{
    Blocks, ByRole, DType, Epilogue, Error, Gather, Kernel, Local, Matrix, Operands, Problem, Result, Role,
    SharedStages, Stage, StageStep, Sum, row_block,
};

use crate::composed::CpuPrimitives;
use crate::compute::Reader;

/// A rank's bytes in a tile, by the tuner's algorithm number. Smaller tiles stay in cache between
/// the matmul and the sum; larger ones read the operands fewer times.
pub(crate) const TILE_BYTES: [usize; 3] = [4 << 20, 1 << 20, 256 << 10];
/// Without a matmul nothing is read twice, so only the cache counts.
const PLAIN_TILE_BYTES: usize = 256 << 10;
/// With this many rows, a tile's matmul has paid for reading the weight.
const ENOUGH_ROWS: usize = 512;
/// A quantised weight is read in place, but each tile of columns quantises the input again.
const ENOUGH_QUANTISED_ROWS: usize = 256;
const COLUMN_GRAIN: usize = 64;
/// A second step takes about as long as reading this many bytes that other cores wrote.
const STEP_BYTES: usize = 8 << 10;
/// A share of a tile starts at a multiple of this many elements, so that no two ranks write one cache line.
const SHARE_GRAIN: usize = 64;
/// The operands that tiles apply. A call with any other takes a schedule.
const TILED_ROLES: [Role; 7] =
    [Role::Input, Role::Weight, Role::Bias, Role::NormWeight, Role::Residual, Role::Output, Role::Gathered];

/// An op as a sequence of tiles, each one round of the link.
pub(crate) struct Tiling {
    problem: Problem,
    stages: Arc<dyn SharedStages>,
    /// What a tile holds: partials, or inputs as they are gathered.
    dtype: DType,
    row_tiles: usize,
    col_tiles: usize,
    tile_cols: usize,
    width: usize,
}

impl Tiling {
    /// `None` if the op has no fused plan, or needs whole rows that its tiles cannot hold.
    pub fn new(problem: &Problem, stages: Arc<dyn SharedStages>, algorithm: u32) -> Option<Self> {
        let (op, (m, _, n), size) = (problem.op(), problem.extents(), problem.place().size);
        let (pattern, slot_bytes) = (op.pattern(), stages.slot_bytes());
        if size == 1 || problem.gathers_twice() || !problem.roles().are_among(&TILED_ROLES) {
            return None;
        }
        // The caller's kernel is taken for a matmul.
        let (multiplies, has_kernel) = (pattern.local != Local::Nothing, pattern.local == Local::UserKernel);
        let wanted = *TILE_BYTES.get(algorithm as usize).unwrap_or(&TILE_BYTES[0]);
        let tile_bytes = slot_bytes.min(if multiplies { wanted } else { PLAIN_TILE_BYTES });
        let dtype = if op.has_matmul() && op.sums() { DType::F32 } else { problem.gathered_rows().0 };
        let dtype = problem.options().partial.unwrap_or(dtype);
        let widest = if op.sums() { problem.totals_dtype() } else { dtype };
        let elements = (tile_bytes / dtype.size()).min(slot_bytes / widest.size());
        let (width, tile_rows, tile_cols) = match (pattern.gather, pattern.reduce) {
            (None, Some(_)) => {
                let enough = if problem.packing().is_some() { ENOUGH_QUANTISED_ROWS } else { ENOUGH_ROWS };
                let min_rows = if multiplies { enough.min(elements / COLUMN_GRAIN) } else { 1 };
                let max_rows = (elements / n.max(1)).max(min_rows);
                let rows = m.div_ceil(m.div_ceil(max_rows).max(1)).max(1);
                let max_cols =
                    if rows * n <= elements { n } else { elements / rows / COLUMN_GRAIN * COLUMN_GRAIN };
                let even_cols = n.div_ceil(n.div_ceil(max_cols.max(1)).max(1)).next_multiple_of(COLUMN_GRAIN);
                (n, rows, even_cols.min(max_cols))
            }
            (Some(Gather::Rows), None) if !has_kernel => {
                let width = problem.gathered_rows().1;
                let fits = width * dtype.size() <= size * slot_bytes;
                (fits.then_some(width)?, (size * elements / width.max(1)).max(1), width)
            }
            _ => return None,
        };
        let col_tiles = width.div_ceil(tile_cols.max(1)).max(1);
        // Without a residual, nothing holds a cut row's unrounded sums until its norm. Tiles of fewer but whole rows
        // would read the weight more often, which costs more than a schedule's copy.
        let needs_whole_rows = has_kernel || (problem.has(Role::NormWeight) && !problem.has(Role::Residual));
        if needs_whole_rows && col_tiles > 1 {
            return None;
        }
        let row_tiles = m.div_ceil(tile_rows);
        Some(Self { problem: *problem, stages, dtype, row_tiles, col_tiles, tile_cols, width })
    }

    /// Two tilings of one problem are the same if these are.
    pub fn cuts(&self) -> (usize, usize) {
        (self.row_tiles, self.tile_cols)
    }

    /// # Safety
    ///
    /// `operands` must be valid for the problem, and all ranks be running this same tiling.
    pub unsafe fn run(&self, device: &mut CpuPrimitives, operands: &mut Operands) -> Result<()> {
        let blocks = self.problem.blocks(operands.counts);
        let (own, two_steps) = (blocks.of(self.problem.place().rank), self.sums_in_two_steps(blocks));
        let Operands { matrices, user_kernel, .. } = operands;
        self.stages.run_pipelined(self.row_tiles * self.col_tiles, two_steps, &mut |step, tile, stage| {
            let kernels = match step {
                StageStep::Fill if self.problem.op().pattern().local == Local::UserKernel => {
                    let kernel = user_kernel.as_mut().ok_or_else(|| Error::invalid("no kernel was given"))?;
                    let (rows, shared) =
                        (self.extents(tile).0, self.in_slot(tile, &stage, self.problem.place().rank));
                    return if shared.is_empty() { Ok(()) } else { kernel(device, rows, shared) };
                }
                StageStep::Fill => [Some(self.fill(tile, &own, &stage, matrices)), None],
                StageStep::Reduce => [Some(self.sum_share(tile, &stage)), None],
                StageStep::Drain if self.problem.op().sums() => {
                    self.drain_sum(tile, &own, &stage, two_steps, matrices)
                }
                StageStep::Drain => self.drain_gather(tile, &stage, matrices),
            };
            let reader = if step == StageStep::Drain { Reader::ThisRank } else { Reader::Peers };
            kernels.iter().flatten().try_for_each(|kernel| {
                // SAFETY: each kernel keeps to the operands and to a tile of a stage, which the
                // rounds give to this rank alone for writing, and then to all for reading.
                kernel.without_empty_extents(|kernel| unsafe { device.launch_for(reader, kernel) })
            })
        })
    }

    /// Whether each rank adds a share of a tile, and then takes the totals that it needs. Otherwise it adds all ranks'
    /// parts of those itself: the whole tile in an all-reduce, and up to that in a scatter, while its peers wait.
    fn sums_in_two_steps(&self, blocks: Blocks) -> bool {
        let (op, size) = (self.problem.op(), self.problem.place().size);
        if !op.sums() {
            return false;
        }
        let (rows, cols) = (self.extents(0).0.len(), self.tile_cols);
        let needed = if op.scatters_rows() { rows.min(blocks.largest()) } else { rows };
        // What counts is the bytes that a rank reads from its peers: these many from each.
        let (part, total) = (self.dtype.size(), self.problem.totals_dtype().size());
        let (in_one, in_two) = (needed * cols * part, (rows * part + needed * total) * cols / size);
        in_one.saturating_sub(in_two) * (size - 1) > STEP_BYTES
    }

    /// The tile as it lies in shared memory, from the start of `slot`.
    fn in_slot(&self, tile: usize, stage: &Stage, slot: usize) -> Matrix {
        let (rows, cols) = self.extents(tile);
        Matrix::packed(stage.slot(slot), self.dtype, rows.len(), cols.len())
    }

    fn extents(&self, tile: usize) -> (Range<usize>, Range<usize>) {
        let first_col = tile % self.col_tiles * self.tile_cols;
        let rows = row_block(self.problem.extents().0, self.row_tiles, tile / self.col_tiles);
        (rows, first_col..self.width.min(first_col + self.tile_cols))
    }

    /// A sum's tile is a slot for each rank. A gather's spans the slots, and each rank adds its rows.
    fn fill(&self, tile: usize, own: &Range<usize>, stage: &Stage, operands: &ByRole<Matrix>) -> Kernel {
        let (op, (rows, cols)) = (self.problem.op(), self.extents(tile));
        let (input, slot) = (operands[Role::Input], if op.sums() { self.problem.place().rank } else { 0 });
        let shared = self.in_slot(tile, stage, slot);
        if !op.sums() {
            let (in_tile, in_block) = own_rows(own, &rows);
            return self.convert(input.slice_rows(in_block), shared.slice_rows(in_tile), operands);
        }
        let input = input.slice_rows(rows);
        if !op.has_matmul() {
            return Kernel::Copy { from: input.slice_cols(cols), to: shared };
        }
        self.problem.gemm(input, cols, Epilogue::NONE, shared, slice_of(operands))
    }

    fn convert(&self, from: Matrix, to: Matrix, operands: &ByRole<Matrix>) -> Kernel {
        self.problem.convert((from, from.dtype), (to, to.dtype), slice_of(operands))
    }

    /// The tile's totals, where the ranks' shares of them meet.
    fn totals(&self, tile: usize, stage: &Stage) -> Matrix {
        Matrix { ptr: stage.totals, dtype: self.problem.totals_dtype(), ..self.in_slot(tile, stage, 0) }
    }

    /// `sum`, which names rank 0's part, of all ranks' parts.
    fn of_all_ranks(&self, sum: Sum, stage: &Stage) -> Sum {
        Sum { count: self.problem.place().size, stride: stage.slot_bytes / self.dtype.size(), ..sum }
    }

    /// A share is a run of the tile's elements, whatever its rows, so that one row is shared out too.
    fn sum_share(&self, tile: usize, stage: &Stage) -> Kernel {
        let (first, place) = (self.in_slot(tile, stage, 0), self.problem.place());
        let elements = first.rows * first.cols;
        let grains = row_block(elements.div_ceil(SHARE_GRAIN), place.size, place.rank);
        let [start, end] = [grains.start, grains.end].map(|grain| elements.min(grain * SHARE_GRAIN));
        let share = |whole: Matrix| Matrix::packed(whole.offset(start).ptr, whole.dtype, 1, end - start);
        let epilogue = self.problem.shared_epilogue().unwrap_or(Epilogue::NONE);
        let sum = Sum::convert(share(first), epilogue, share(self.totals(tile, stage)));
        Kernel::Sum(self.of_all_ranks(sum, stage))
    }

    fn drain_sum(
        &self,
        tile: usize,
        own: &Range<usize>,
        stage: &Stage,
        two_steps: bool,
        operands: &ByRole<Matrix>,
    ) -> [Option<Kernel>; 2] {
        let (rows, cols) = self.extents(tile);
        let (in_tile, in_output) =
            if self.problem.op().scatters_rows() { own_rows(own, &rows) } else { (0..rows.len(), rows) };
        let first = if two_steps { self.totals(tile, stage) } else { self.in_slot(tile, stage, 0) };
        let first = first.slice_rows(in_tile);
        let finish = |cols| self.problem.finish(first, in_output.clone(), cols, slice_of(operands));
        let sum = finish(cols.clone());
        if two_steps && self.problem.shared_epilogue::<Matrix>().is_some() {
            return [Some(Kernel::Copy { from: first, to: sum.out }), None];
        }
        let sum = if two_steps { sum } else { self.of_all_ranks(sum, stage) };
        let Some(residual) = sum.residual.filter(|_| sum.norm.is_some() && self.col_tiles > 1) else {
            return [Some(Kernel::Sum(sum)), None];
        };
        // The residual collects the pieces of cut rows, and is normed after the last.
        let Sum { residual: whole_rows, norm, out, .. } = finish(0..self.width);
        let whole_rows = whole_rows.filter(|_| cols.end == self.width);
        let normed = whole_rows.map(|rows| Sum { norm, ..Sum::convert(rows, Epilogue::NONE, out) });
        [Some(Kernel::Sum(Sum { norm: None, out: residual, ..sum })), normed.map(Kernel::Sum)]
    }

    fn drain_gather(&self, tile: usize, stage: &Stage, operands: &ByRole<Matrix>) -> [Option<Kernel>; 2] {
        let (op, rows, shared) = (self.problem.op(), self.extents(tile).0, self.in_slot(tile, stage, 0));
        let copy_to = |target: Matrix| self.convert(shared, target.slice_rows(rows.clone()), operands);
        if !op.has_matmul() {
            return [Some(copy_to(operands[Role::Output])), None];
        }
        let (out, cols) = (operands[Role::Output].slice_rows(rows.clone()), 0..self.problem.extents().2);
        let epilogue = self.problem.epilogue(cols.clone(), slice_of(operands));
        let kept = self.problem.has(Role::Gathered).then(|| copy_to(operands[Role::Gathered]));
        [kept, Some(self.problem.gemm(shared, cols, epilogue, out, slice_of(operands)))]
    }
}

/// The rows of this rank's block `own` among `rows`: where they lie in the tile, and where in the block.
fn own_rows(own: &Range<usize>, rows: &Range<usize>) -> (Range<usize>, Range<usize>) {
    let (start, end) = (rows.start.max(own.start), rows.end.min(own.end));
    if start >= end {
        return (0..0, 0..0);
    }
    (start - rows.start..end - rows.start, start - own.start..end - own.start)
}

fn slice_of(operands: &ByRole<Matrix>) -> impl Fn(Role, Range<usize>, Range<usize>) -> Matrix {
    |role, rows, cols| operands[role].slice_rows(rows).slice_cols(cols)
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { row_tiles, col_tiles, dtype, .. } = self;
        let two_steps = self.sums_in_two_steps(self.problem.groups().1.even_blocks(self.problem.extents().0));
        let steps = if two_steps { ", summed in two steps" } else { "" };
        writeln!(f, "Fused, {row_tiles} x {col_tiles} tiles of {dtype} through shared memory{steps}")
    }
}
