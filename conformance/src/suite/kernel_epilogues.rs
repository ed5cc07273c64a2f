//! The local kernels with a gate, a residual, a norm or f32 operands, each launched by itself.

use coc_core::{ByRole, Epilogue, Gemm, Kernel, Matrix, Norm, Role, Sum};
use coc_ops::{DType, Op, Result, WeightLayout};

use super::check_run::{CheckRun, Listed};
use super::kernels::launch;
use super::sample::{Residual, Sample, pick};
use crate::host::round_to;
use crate::reference::{add_product, rms};
use crate::{Finish, HostTensor, Outputs, Staged};

pub(super) const SUMS: &[Listed] = &[("gated, residual, norm and mixed sum kernel", sums)];
pub(super) const GEMMS: &[Listed] = &[("gated and mixed matmul kernel", gemms)];

/// The output's columns, and every operand's margin. Long rows take a kernel several passes.
const WIDTHS: [(usize, usize); 8] =
    [(64, 0), (64, 8), (64, 1), (13, 2), (1, 0), (1031, 0), (8200, 8), (24, 0)];

/// What follows the sums of one launch.
struct Tail {
    sample: Sample,
    host: ByRole<Option<HostTensor>>,
    staged: ByRole<Option<Staged>>,
    rows: usize,
    /// The sums' columns.
    n: usize,
}

impl Tail {
    fn new(run: &mut CheckRun, sample: Sample, (cols, margin): (usize, usize)) -> Result<Self> {
        let (ctx, rows) = (run.ctx, if cols > 1000 { 2 } else { 5 });
        let (n, mut host, mut staged) =
            (if sample.gated { 2 * cols } else { cols }, ByRole::default(), ByRole::default());
        [host[Role::Residual], host[Role::NormWeight]] = sample.residual_and_gain(&mut run.rng, (rows, cols));
        host[Role::Bias] = sample.bias.then(|| sample.tensor(&mut run.rng, Role::Bias, (1, n), 3));
        for (role, tensor) in host.present() {
            staged[role] = Some(Staged::updated(ctx, tensor, margin)?);
        }
        if sample.residual != Residual::Output {
            staged[Role::Output] =
                Some(Staged::output(ctx, sample.dtype_of(Role::Output), (rows, cols), margin)?);
        }
        Ok(Self { sample, host, staged, rows, n })
    }

    fn matrix(&self, role: Role) -> Result<Option<Matrix>> {
        self.staged[role].as_ref().map(|staged| Ok(staged.view()?.matrix())).transpose()
    }

    /// The step that finishes no parts.
    fn fill(&self) -> Result<Sum> {
        let Sample { activation, gated, norm, .. } = self.sample;
        let (epilogue, residual) =
            (Epilogue { bias: self.matrix(Role::Bias)?, activation, gated }, self.matrix(Role::Residual)?);
        let norm = self.matrix(Role::NormWeight)?.zip(norm);
        let norm = norm.map(|(weight, norm)| Norm { weight, eps: norm.eps(), offset: norm.offset() });
        let out = self.matrix(Role::Output)?.or(residual).expect("the residual is the output");
        Ok(Sum { residual, norm, ..Sum::fill(epilogue, out) })
    }

    /// Launches `kernel`, whose f32 sums must be `sums`, of terms whose squares add up to about `unit` squared.
    fn verify(&self, run: &mut CheckRun, kernel: &Kernel, sums: &[f64], unit: f64) -> Result<()> {
        let (Self { sample, host, .. }, ctx) = (self, run.ctx);
        launch(ctx, kernel)?;
        let (bias, residual) = (host[Role::Bias].as_ref(), host[Role::Residual].as_ref());
        let norm = host[Role::NormWeight].as_ref().zip(sample.norm);
        let finish = Finish { bias, activation: sample.activation, gated: sample.gated, residual, norm };
        let expected = finish.apply(sums, (self.rows, self.n), rms(sums.iter().copied()).max(unit));
        let (got, what) = (Outputs::of(ctx, &self.staged)?, format!("{kernel:?}"));
        run.expect_results(&what, &got, &expected, (!sample.is_whole()).then_some(sample.dtype));
        run.expect_output_of_residual(what, &got, norm);
        Ok(())
    }
}

fn sums(run: &mut CheckRun) -> Result<()> {
    for (index, sample) in Sample::covering(&mut run.rng, Op::PureMatmul, run.dtype).into_iter().enumerate() {
        let width @ (_, margin) = WIDTHS[index % WIDTHS.len()];
        let (count, mut tail) = (pick(&mut run.rng, &[0, 1, 1, 3]), Tail::new(run, sample, width)?);
        let (rows, n) = (tail.rows, tail.n);
        let parts = sample.tensor(&mut run.rng, Role::Input, (count * rows, n), 3);
        let sums = Vec::from_iter(
            (0..rows * n).map(|at| (0..count).map(|part| parts.at(part * rows * n + at)).sum()),
        );
        let staged = Staged::input(run.ctx, &parts, margin)?;
        let may_be_output = count == 1 && !sample.gated && parts.dtype() == sample.dtype_of(Role::Output);
        let first = match &mut tail.staged[Role::Output] {
            Some(output) if may_be_output => {
                run.ctx.copy(parts.view()?, output.view_mut()?)?;
                output.view()?.matrix()
            }
            _ => staged.view()?.slice_rows(0..rows.min(count * rows))?.matrix(),
        };
        let fill = tail.fill()?;
        let sum = if count == 0 { fill } else { Sum { first, count, stride: rows * first.pitch, ..fill } };
        tail.verify(run, &Kernel::Sum(sum), &sums, (count as f64).sqrt() * rms(parts.iter()))?;
    }
    Ok(())
}

/// The fused ops never scale a product, which must precede the bias and the gate.
fn gemms(run: &mut CheckRun) -> Result<()> {
    let (ctx, dtype) = (run.ctx, run.dtype);
    for (index, width @ (_, margin)) in WIDTHS.into_iter().filter(|&(cols, _)| cols < 1000).enumerate() {
        let mut sample =
            Sample { gated: index % 3 != 2, ..Sample::draw(&mut run.rng, Op::AllGatherMatmul, dtype) };
        (sample.wide[Role::Input], sample.integers) = (index % 3 != 0 && dtype != DType::F32, false);
        let (k, tail) = (pick(&mut run.rng, &[19, 64]), Tail::new(run, sample, width)?);
        let is_nk = sample.layout == WeightLayout::Nk;
        let a = sample.tensor(&mut run.rng, Role::Input, (tail.rows, k), 1);
        let b = sample.tensor(&mut run.rng, Role::Weight, if is_nk { (tail.n, k) } else { (k, tail.n) }, 1);
        let (scaled, mut sums) =
            (Vec::from_iter(a.iter().map(|x| -0.5 * round_to(dtype, x))), vec![0.0; tail.rows * tail.n]);
        add_product(&mut sums, &scaled, &b, sample.layout);
        let unit = (k as f64).sqrt() * rms(scaled.into_iter()) * rms(b.iter());

        let (a, b, Sum { epilogue, out, .. }) =
            (Staged::input(ctx, &a, margin)?, Staged::input(ctx, &b, margin)?, tail.fill()?);
        let gemm =
            Gemm { scale: -0.5, epilogue, ..Gemm::new(a.view()?.matrix(), b.view()?.matrix(), is_nk, out) };
        tail.verify(run, &Kernel::Gemm(gemm), &sums, unit)?;
    }
    Ok(())
}
