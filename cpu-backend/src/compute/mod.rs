//! The local kernels: vectorised for the processor at hand, and threaded within a rank.
//!
//! docs/cpu-kernels.md explains the blocking.

#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod activation;
#[cfg(target_os = "linux")]
pub mod affinity;
mod block;
mod combine;
mod float_matrix;
mod float_mode;
mod gemm;
mod isa;
mod norm;
mod pool;
mod prepared;
mod scratch;
mod simd;
mod softmax;
#[cfg(test)]
mod tests;

use coc_core::limits::MAX_THREADS;
use coc_core::quant::Quantise;
use coc_core::{Kernel, Matrix, Result, Softmax, Sum, require};

use self::block::{Grid, Rect};
use self::combine::Combine;
use self::float_matrix::FloatMatrix;
pub use self::float_mode::in_default_float_mode;
use self::isa::Isa;
use self::norm::NormedSum;
use self::pool::ThreadPool;
pub use self::prepared::pack;
use self::prepared::{IntDot, QuantiseRows};
use self::softmax::SoftmaxRows;

/// The elements that a thread must get to read before waking it pays.
const ELEMENTS_PER_THREAD: usize = 1 << 16;

/// From this size on, a product for peers is written past the caches.
const STREAMED_FROM_BYTES: usize = 64 << 10;

/// Who reads a kernel's output next.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reader {
    ThisRank,
    /// Their caches still hold the stage's last contents, and each ordinary store would wait for those to be dropped.
    Peers,
}

/// One rank's threads and scratch. It allocates nothing after `new`.
pub struct Compute {
    isa: Isa,
    int_dot: IntDot,
    pool: ThreadPool,
}

impl Compute {
    /// Computes on the calling thread and `threads - 1` workers.
    pub fn new(threads: usize) -> Result<Self> {
        require!(
            (1..=MAX_THREADS).contains(&threads),
            "expected 1 to {MAX_THREADS} threads per rank, got {threads}"
        )?;
        let isa = Isa::from_env()?;
        Ok(Self { isa, int_dot: IntDot::fastest(isa), pool: ThreadPool::new(threads)? })
    }

    /// The set that `new` picks: `avx512`, `avx2`, `neon` or `portable`. If `COC_CPU_ISA` is bad,
    /// which `new` refuses, it is the processor's fastest.
    pub fn instruction_set() -> &'static str {
        Isa::from_env().unwrap_or_else(|_| Isa::fastest()).name()
    }

    /// Runs `kernel` to its end. Arithmetic on a dtype that is no float is an error, and writes nothing.
    ///
    /// # Safety
    /// The operands are valid host memory and are related as [`Kernel`] documents, which rules out empty
    /// extents. Until this returns, nothing else writes an input or touches the output.
    pub unsafe fn run(&mut self, kernel: &Kernel) -> Result<()> {
        // SAFETY: the caller's conditions are those of `run_for`.
        unsafe { self.run_for(Reader::ThisRank, kernel) }
    }

    /// As `run`, with the same conditions, for an output that this `reader` takes next.
    pub(crate) unsafe fn run_for(&mut self, reader: Reader, kernel: &Kernel) -> Result<()> {
        let streams = reader == Reader::Peers && kernel.output().bytes() >= STREAMED_FROM_BYTES;
        // SAFETY: the operands are valid and unshared, and each kernel keeps within them.
        in_default_float_mode(|| unsafe {
            match kernel {
                Kernel::Gemm(gemm) => match gemm.panels_from {
                    Some(first_col) => self.multiply_panels(gemm, first_col, streams)?,
                    None => gemm::run(self.isa, &mut self.pool, gemm, streams)?,
                },
                Kernel::QuantGemm(gemm) => self.multiply_codes(gemm, streams)?,
                Kernel::Quantise(quantise) => self.quantise(quantise)?,
                Kernel::Sum(sum) => self.sum(sum)?,
                Kernel::Softmax(softmax) => self.softmax(softmax)?,
                Kernel::Copy { from, to } => self.copy(from, to),
            }
            Ok(())
        })
    }

    fn threads_for(&self, out: &Matrix, passes: usize) -> usize {
        self.pool.threads_for((out.rows * out.cols).saturating_mul(passes), ELEMENTS_PER_THREAD)
    }

    unsafe fn sum(&mut self, sum: &Sum) -> Result<()> {
        let threads = self.threads_for(&sum.out, sum.epilogue.result_cols(sum.count.max(1)));
        let (isa, (whole, norm)) = (self.isa, Combine::new(sum)?);
        if let Some(norm) = norm {
            let (normed, grid) = (NormedSum::new(whole, norm)?, Grid::of_whole_rows(&sum.out, threads));
            self.pool.for_each(threads, grid.count(), |index, scratch| {
                let Rect { row, rows, .. } = grid.block(index);
                // SAFETY: the rows are disjoint, and lie within the operands.
                (row..row + rows).for_each(|row| unsafe { normed.write_row(isa, row, scratch) });
            });
            return Ok(());
        }
        let grid = Grid::of_rows(&sum.out, threads);
        self.pool.for_each(threads, grid.count(), |index, _| {
            // SAFETY: the blocks are disjoint, and lie within the operands.
            unsafe { isa.run(&mut whole.within(grid.block(index))) }
        });
        Ok(())
    }

    unsafe fn softmax(&mut self, &Softmax { scores, out, causal_queries }: &Softmax) -> Result<()> {
        let (isa, threads) = (self.isa, self.threads_for(&out, 3));
        let softmax =
            &Softmax { scores: FloatMatrix::new(scores)?, out: FloatMatrix::new(out)?, causal_queries };
        let grid = Grid::of_whole_rows(&out, threads);
        self.pool.for_each(threads, grid.count(), |index, scratch| {
            let Rect { row, rows, .. } = grid.block(index);
            // SAFETY: the rows are disjoint, and lie within the operands.
            unsafe { isa.run(&mut SoftmaxRows { softmax, rows: row..row + rows, kept: scratch.b() }) }
        });
        Ok(())
    }

    unsafe fn quantise(&mut self, quantise: &Quantise) -> Result<()> {
        let (isa, threads) = (self.isa, self.threads_for(&quantise.from, 3));
        // SAFETY: the operands are valid.
        let (whole, grid) =
            (unsafe { QuantiseRows::new(quantise) }?, Grid::of_whole_rows(&quantise.to, threads));
        self.pool.for_each(threads, grid.count(), |index, _| {
            // SAFETY: the rows are disjoint, and lie within the operands.
            unsafe { isa.run(&mut whole.within(grid.block(index))) }
        });
        Ok(())
    }

    unsafe fn copy(&mut self, from: &Matrix, to: &Matrix) {
        let threads = self.threads_for(to, 1);
        let grid = Grid::of_rows(to, threads);
        self.pool.for_each(threads, grid.count(), |index, _| {
            let Rect { row, rows, col, cols } = grid.block(index);
            let at_once = from.pitch == cols && to.pitch == cols;
            let (runs, elements) = if at_once { (1, rows * cols) } else { (rows, cols) };
            for row in row..row + runs {
                let [source, target] = [from, to].map(|matrix| matrix.offset(row * matrix.pitch + col).ptr);
                // SAFETY: the blocks are disjoint, and lie within operands of one dtype that do not overlap.
                unsafe { source.copy_to_nonoverlapping(target, elements * to.dtype.size()) }
            }
        });
    }
}
