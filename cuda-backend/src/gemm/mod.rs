//! Any GEMM, from cuBLASLt's products and our own kernels before and after them.
//!
//! A stream's scratch holds cuBLASLt's workspace, then the rounded rows of an f32 input, and then the results
//! that wait for their epilogue.

mod cache;
mod cublaslt;
mod preload;
mod quantised;
mod staging;

use std::ptr;
use std::sync::Arc;

use coc_core::device::CallScope;
use coc_core::schedule::{Action, Schedule};
use coc_core::{Activation, DType, Epilogue, Gemm, Kernel, Matrix, Result, Strategy, Sum};
use parking_lot::Mutex;

use crate::api::Blas;
use crate::communicators::multiprocessors_for_nccl;
use crate::gpu::{DeviceProps, Gpu};
use crate::kernels::KernelModule;
use crate::kernels::quantised::QuantKernels;
use cache::GemmCache;
pub(crate) use cublaslt::ALGORITHMS;
use cublaslt::{GemmConfig, Scales, is_expressible};
use preload::GemmClass;
use quantised::Support;
use staging::Staging;

/// The epilogue of a bf16 product that may stand for the f32 one of `gemm`. That halves the bytes between cuBLASLt
/// and our activation, and lets cuBLASLt use the kernel of a plain product. It adds any bias before it rounds, since a
/// gate would magnify the error of a sum that cancels. f16 cannot serve: a gate may overflow though the result does not.
fn early_rounding(gemm: &Gemm, may_round_early: bool) -> Option<Epilogue> {
    let Epilogue { bias, activation, gated } = gemm.epilogue;
    let are_bf16 = [gemm.b, gemm.out].iter().chain(&bias).all(|operand| operand.dtype == DType::BF16);
    (may_round_early && are_bf16 && (gated || activation != Activation::None))
        .then_some(Epilogue { bias, ..Epilogue::NONE })
}

pub(crate) struct Gemms {
    cache: Mutex<GemmCache>,
    kernels: Arc<KernelModule>,
    quant_kernels: Arc<QuantKernels>,
    support: Support,
    multiprocessors: u32,
    ranks: usize,
    blas_workspace_bytes: usize,
}

impl Gemms {
    pub(crate) fn new(
        props: &DeviceProps,
        blas: &Arc<Blas>,
        kernels: &Arc<KernelModule>,
        quant_kernels: &Arc<QuantKernels>,
        ranks: usize,
    ) -> Result<Self> {
        Ok(Self {
            cache: Mutex::new(GemmCache::new(blas)?),
            kernels: kernels.clone(),
            quant_kernels: quant_kernels.clone(),
            support: Support::new(props, blas),
            multiprocessors: props.multiprocessors,
            ranks,
            // The size that NVIDIA recommends for each stream.
            blas_workspace_bytes: if props.architecture >= 90 { 32 << 20 } else { 4 << 20 },
        })
    }

    fn config(&self, algorithm: u32, strategy: Strategy) -> GemmConfig {
        let (all, taken) = (self.multiprocessors, multiprocessors_for_nccl(strategy, self.ranks));
        let multiprocessors = if taken > 0 { all - taken.min(all / 2) } else { 0 };
        GemmConfig { algorithm, multiprocessors, workspace_bytes: self.blas_workspace_bytes }
    }

    /// # Safety
    ///
    /// The operands must keep the kernel's rules, and be valid until the work has ended. The same holds for the
    /// three methods below.
    pub(crate) unsafe fn launch(&self, gemm: &Gemm, scope: &mut CallScope<Gpu>) -> Result<()> {
        let (m, taken) = (gemm.out.rows, self.blas_workspace_bytes);
        let Some(staging) = Staging::of_input(gemm, m) else {
            // SAFETY: the operands are the caller's.
            return unsafe { self.multiply(gemm, taken, scope) };
        };
        let memory = scope.scratch(taken + staging.bytes())?.wrapping_add(taken);
        for (rows, a) in staging.pieces(m, memory) {
            let rounding = Sum::convert(gemm.a.slice_rows(rows.clone()), Epilogue::NONE, a);
            let piece = Gemm { a, out: gemm.out.slice_rows(rows), ..*gemm };
            // SAFETY: these are rows of the caller's valid operands. The staging is this stream's own, and the scope
            // keeps it even if the scratch grows.
            unsafe {
                self.kernels.sum(&rounding, scope.stream())?;
                self.multiply(&piece, taken + staging.bytes(), scope)?;
            }
        }
        Ok(())
    }

    /// A GEMM whose inputs have one dtype. The first `taken` bytes of the scratch are in use.
    unsafe fn multiply(&self, gemm: &Gemm, taken: usize, scope: &mut CallScope<Gpu>) -> Result<()> {
        // SAFETY: each branch works on the caller's valid operands, or on parts of them.
        unsafe {
            if self.try_blas(gemm, Scales::NONE, scope)? {
                Ok(())
            } else if gemm.batch.count > 1 {
                (0..gemm.batch.count).try_for_each(|index| self.multiply(&gemm.single(index), taken, scope))
            } else if gemm.epilogue.is_none() {
                self.kernels.gemm(gemm, scope.stream())
            } else {
                self.multiply_then_finish(gemm, taken, scope)
            }
        }
    }

    /// Whether cuBLASLt took the GEMM.
    unsafe fn try_blas(&self, gemm: &Gemm, scales: Scales, scope: &mut CallScope<Gpu>) -> Result<bool> {
        let config = self.config(scope.algorithm, scope.strategy);
        let workspace = scope.scratch(config.workspace_bytes)?;
        // SAFETY: the operands are valid, and the scope keeps the scratch.
        unsafe { self.cache.lock().launch(gemm, scales, config, workspace, scope.stream()) }
    }

    unsafe fn multiply_then_finish(
        &self,
        gemm: &Gemm,
        taken: usize,
        scope: &mut CallScope<Gpu>,
    ) -> Result<()> {
        // Where cuBLASLt refuses the bias of a bf16 product, that product comes here itself, and stays in f32.
        let early = early_rounding(gemm, scope.may_round_early);
        let late = Epilogue { bias: gemm.epilogue.bias.filter(|_| early.is_none()), ..gemm.epilogue };
        if let Some(epilogue) = early.filter(|_| !late.gated) {
            // SAFETY: the operands are the caller's, and a sum of one part may work in place.
            return unsafe {
                self.multiply(&Gemm { epilogue, ..*gemm }, taken, scope)?;
                self.kernels.sum(&Sum::convert(gemm.out, late, gemm.out), scope.stream())
            };
        }
        let staging = Staging::new(
            if early.is_some() { DType::BF16 } else { DType::F32 },
            gemm.out.rows,
            gemm.extents().2,
        );
        let (end, slice) = (
            taken + staging.bytes(),
            if gemm.a_transposed { Matrix::slice_cols } else { Matrix::slice_rows },
        );
        for (rows, out) in staging.pieces(gemm.out.rows, scope.scratch(end)?.wrapping_add(taken)) {
            let product = Gemm {
                a: slice(gemm.a, rows.clone()),
                out,
                epilogue: early.unwrap_or(Epilogue::NONE),
                ..*gemm
            };
            let finish = Sum::convert(out, late, gemm.out.slice_rows(rows));
            // SAFETY: these are rows of the caller's valid operands, and the staging is this stream's own.
            unsafe {
                self.multiply(&product, end, scope)?;
                self.kernels.sum(&finish, scope.stream())?;
            }
        }
        Ok(())
    }

    /// The products that the steps of `schedule` ask of cuBLASLt, without addresses, and the staging that they need.
    /// `rows` replaces the rows of those with a quantised weight.
    fn outline(&self, schedule: &Schedule, rows: Option<usize>) -> Result<(Vec<(Gemm, Scales)>, usize)> {
        let (mut products, mut staging) = (Vec::new(), 0);
        for step in schedule.steps() {
            let Action::Kernel(kernel) = step.action else { continue };
            match kernel.map(|region| Matrix::packed(ptr::null_mut(), region.dtype, region.rows, region.cols))
            {
                Kernel::Gemm(gemm) if gemm.a.cols > 0 => products.push((gemm, Scales::NONE)),
                Kernel::QuantGemm(gemm) if gemm.packing.k > 0 && !gemm.out.is_empty() => {
                    let rows = rows.unwrap_or(0).max(gemm.out.rows);
                    staging = self.outline_quantised(&gemm, rows, &mut products)?.max(staging);
                }
                Kernel::Gemm(_) | Kernel::QuantGemm(_) | Kernel::Quantise(_) => {}
                Kernel::Sum(_) | Kernel::Softmax(_) | Kernel::Copy { .. } => {}
            }
        }
        Ok((products, staging))
    }

    /// Gives the stream the scratch and the staging that the GEMMs of `schedules` need, at up to `rows` rows.
    pub(crate) fn reserve(
        &self,
        rows: usize,
        schedules: &[Schedule],
        scope: &mut CallScope<Gpu>,
    ) -> Result<()> {
        let may_round_early = scope.may_round_early;
        let staged_bytes = |(gemm, _): (Gemm, Scales)| {
            let input = Staging::of_input(&gemm, rows);
            let (rows, early) =
                (input.map_or(rows, |input| input.rows), early_rounding(&gemm, may_round_early));
            let rounded = early
                .filter(|_| gemm.epilogue.gated)
                .map(|_| Staging::new(DType::BF16, rows, gemm.extents().2));
            // cuBLASLt may refuse even a bias that it can express.
            let result = (!early.unwrap_or(gemm.epilogue).is_none() && gemm.b.dtype.float().is_ok())
                .then(|| Staging::of_result(&gemm, rounded.map_or(rows, |rounded| rounded.rows)));
            [input, rounded, result].into_iter().flatten().map(Staging::bytes).sum()
        };
        let (mut scratch, mut staging) = (0, 0);
        for schedule in schedules {
            let (products, bytes) = self.outline(schedule, Some(rows))?;
            (scratch, staging) =
                (products.into_iter().map(staged_bytes).fold(scratch, usize::max), staging.max(bytes));
        }
        scope.scratch(self.blas_workspace_bytes + scratch).and(scope.staging(staging)).map(drop)
    }

    /// Loads the kernels of cuBLASLt's that the GEMMs of `schedules` will use, at any rows up to theirs.
    pub(crate) fn preload_kernels(&self, schedules: &[Schedule], scope: &mut CallScope<Gpu>) -> Result<()> {
        for schedule in schedules {
            // Without a window, the plan leaves as much to NCCL as any other overlapped one.
            let fallback = (schedule.window_bytes() > 0).then_some(Strategy::overlapped(2));
            for (gemm, scales) in self.outline(schedule, None)?.0 {
                for strategy in fallback.into_iter().chain([schedule.strategy()]) {
                    self.preload(gemm, scales, self.config(0, strategy), scope)?;
                }
            }
        }
        Ok(())
    }

    fn preload(
        &self,
        mut gemm: Gemm,
        scales: Scales,
        config: GemmConfig,
        scope: &mut CallScope<Gpu>,
    ) -> Result<()> {
        let (dtype, n) = (gemm.b.dtype, gemm.extents().2);
        let mut m = Staging::of_input(&gemm, gemm.out.rows).map_or(gemm.out.rows, |input| input.rows);
        if let Some(epilogue) = early_rounding(&gemm, scope.may_round_early) {
            if gemm.epilogue.gated {
                (m, gemm.out) = (Staging::new(dtype, m, n).rows, Matrix { cols: n, pitch: n, ..gemm.out });
            }
            gemm.epilogue = epilogue;
        }
        let (mut cache, class) = (self.cache.lock(), GemmClass::of(&gemm, scales.scaling, config));
        let may_fuse = is_expressible(&Gemm { a: Matrix { dtype, ..gemm.a }, ..gemm });
        let unfused_rows = if may_fuse { cache.preload(class, m, scope)? } else { m };
        if !gemm.epilogue.is_none() && dtype.float().is_ok() {
            cache.preload(class.staged(), Staging::of_result(&gemm, unfused_rows).rows, scope)?;
        }
        Ok(())
    }
}
