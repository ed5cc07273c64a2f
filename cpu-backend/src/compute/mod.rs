//! The local kernels: vectorised for the processor at hand, and threaded within a rank.
//!
//! docs/cpu-kernels.md explains the blocking.

/// Evaluates `$body` with `$element` as the Rust type of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $element:ident => $body:expr) => {
        match $dtype {
            coc_core::DType::F16 => {
                type $element = half::f16;
                $body
            }
            coc_core::DType::BF16 => {
                type $element = half::bf16;
                $body
            }
            _ => {
                type $element = f32;
                $body
            }
        }
    };
}

mod activation;
#[cfg(target_os = "linux")]
pub mod affinity;
mod block;
mod combine;
mod float_mode;
mod isa;
mod matmul;
mod peak;
mod pool;
mod scratch;
mod simd;
mod softmax;
#[cfg(test)]
mod tests;

use std::convert::Infallible;

use coc_core::{Error, Kernel, Matrix, Result, Softmax, Sum};

use self::block::{Block, Cut, Grid, address};
use self::combine::Combine;
pub use self::float_mode::in_default_float_mode;
use self::isa::Isa;
use self::pool::Pool;
use self::softmax::SoftmaxRows;

const MAX_THREADS: usize = 1024;
/// The elements that a thread must get to read before waking it pays.
const ELEMENTS_PER_THREAD: usize = 1 << 16;

/// One rank's threads and scratch. It allocates nothing after `new`.
pub struct Compute {
    isa: Isa,
    pool: Pool,
}

impl Compute {
    /// Computes on the calling thread and `threads - 1` workers.
    pub fn new(threads: usize) -> Result<Self> {
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::invalid(format!(
                "expected 1 to {MAX_THREADS} threads per rank, got {threads}"
            )));
        }
        Ok(Self { isa: Isa::from_env()?, pool: Pool::new(threads)? })
    }

    /// The set that `new` picks: `avx512`, `avx2`, `neon` or `portable`. If `COC_CPU_ISA` is bad,
    /// which `new` refuses, it is the processor's fastest.
    pub fn instruction_set() -> &'static str {
        Isa::from_env().unwrap_or_else(|_| Isa::fastest()).name()
    }

    /// Measures one core's FMA peak with this instruction set, in FLOP/s. Takes about 20 ms.
    #[doc(hidden)]
    pub fn measure_peak_flops(&self) -> f64 {
        peak::measure(self.isa)
    }

    /// Runs `kernel` to its end. Any extent may be 0.
    ///
    /// # Safety
    /// The operands are valid host memory and are related as [`Kernel`] documents. Until this returns,
    /// nothing else writes an input or touches the output.
    pub unsafe fn run(&mut self, kernel: &Kernel) {
        let Ok(()) = kernel.without_empty_extents::<Infallible>(|kernel| {
            // SAFETY: the caller's promise.
            in_default_float_mode(|| unsafe {
                match kernel {
                    Kernel::Gemm(matmul) => matmul::run(self.isa, &mut self.pool, matmul),
                    Kernel::Sum(sum) => self.sum(sum),
                    Kernel::Softmax(softmax) => self.softmax(softmax),
                    Kernel::Copy { from, to } => self.copy(from, to),
                }
            });
            Ok(())
        });
    }

    fn threads_for(&self, out: &Matrix, passes: usize) -> usize {
        self.pool.threads_for((out.rows * out.cols).saturating_mul(passes), ELEMENTS_PER_THREAD)
    }

    unsafe fn sum(&mut self, sum: &Sum) {
        let threads = self.threads_for(&sum.out, sum.count.max(1));
        let (isa, whole, grid) = (self.isa, Combine::new(sum), Grid::of_rows(&sum.out, threads));
        self.pool.for_each(threads, grid.count(), |index, _| {
            // SAFETY: the blocks are disjoint, and lie within the operands.
            unsafe { isa.run(&mut whole.within(grid.block(index))) }
        });
    }

    unsafe fn softmax(&mut self, softmax: &Softmax) {
        let (isa, threads) = (self.isa, self.threads_for(&softmax.out, 3));
        let grid =
            Grid { rows: Cut::new(softmax.out.rows, threads, 1), cols: Cut::new(softmax.out.cols, 1, 1) };
        self.pool.for_each(threads, grid.count(), |index, scratch| {
            let Block { row, rows, .. } = grid.block(index);
            // SAFETY: the rows are disjoint, and lie within the operands.
            unsafe { isa.run(&mut SoftmaxRows { softmax, rows: row..row + rows, kept: scratch.b() }) }
        });
    }

    unsafe fn copy(&mut self, from: &Matrix, to: &Matrix) {
        let threads = self.threads_for(to, 1);
        let grid = Grid::of_rows(to, threads);
        self.pool.for_each(threads, grid.count(), |index, _| {
            let block = grid.block(index);
            // SAFETY: the blocks are disjoint, and lie within the operands.
            unsafe { copy(&block.of(*from), &block.of(*to)) }
        });
    }
}

/// Copies `from` to the top left of `to`, which has its dtype and does not overlap it.
unsafe fn copy(from: &Matrix, to: &Matrix) {
    let at_once = from.pitch == from.cols && to.pitch == from.cols;
    let (runs, bytes) = if at_once { (1, from.bytes()) } else { (from.rows, from.row_bytes()) };
    for row in 0..runs {
        // SAFETY: the caller's promise.
        unsafe { address(from, row, 0).copy_to_nonoverlapping(address(to, row, 0), bytes) }
    }
}
