//! The sums without a matmul, with residuals, norms, f32 operands and counts, against the reference.

use std::ops::Range;

use coc_core::{ByRole, Kernel, Need, NormOptions, Role};
use coc_ops::{
    Backend, Context, DType, Op, Outline, Output, Queue, Result, RmsNorm, TensorView, TensorViewMut,
};

use super::check_run::{CheckRun, Listed};
use super::sample::{Counts, Plan, Residual, Sample};
use crate::groups::own_block;
use crate::reference::rms;
use crate::{Finish, HostTensor, Margins, Outputs, Staged};

pub(super) const OPS: [Op; 4] = [Op::AllReduce, Op::ReduceScatter, Op::AllReduceWith, Op::ReduceScatterWith];
pub(super) const LARGE: &[Listed] = &[("large plain sums (residual, norm, counts, all_reduce_with)", large)];

/// One rank's call of one of [`OPS`].
pub(super) struct PlainSum {
    pub op: Op,
    /// Every rank's partial.
    pub partials: Vec<HostTensor>,
    /// `None` if the residual is the output too.
    pub output: Option<DType>,
    /// Whether the output holds the partial at first.
    pub in_place: bool,
    pub residual: Option<HostTensor>,
    pub norm: Option<(HostTensor, NormOptions)>,
    pub counts: Option<Vec<usize>>,
}

/// What a caller's kernel does here: it queues a copy. Both tensors must last until the call's work has ended.
pub(super) fn queue_copy(queue: &mut Queue, from: TensorView, to: TensorViewMut) -> Result<()> {
    let to = to.into_view();
    let [given, due] = [from, to].map(|view| (view.dtype(), view.rows(), view.cols()));
    coc_core::require!(given == due, "it was to copy {from:?} to {to:?}")?;
    // SAFETY: the views are on the device and agree in shape and dtype. One is the caller's tensor and the other
    // is the piece that the call lent, so they do not overlap. Their owners keep them.
    unsafe {
        queue.launch(&Kernel::Copy { from: from.matrix(), to: to.matrix() }, &[from.owner(), to.owner()])
    }
}

impl PlainSum {
    /// The rows of the sum that the rank of `ctx` gets.
    fn rows(&self, ctx: &Context) -> Range<usize> {
        let (m, _) = self.partials[0].extents();
        if self.op.scatters_rows() { own_block(ctx, m, self.counts.as_deref()) } else { 0..m }
    }

    pub fn stage(&self, ctx: &Context, margins: Margins) -> Result<ByRole<Option<Staged>>> {
        let (own, margin) = (&self.partials[ctx.rank()], |role: Role| margins[role as usize]);
        let output = |dtype| match self.in_place {
            true => Staged::updated(ctx, own, margin(Role::Output)),
            false => {
                Staged::output(ctx, dtype, (self.rows(ctx).len(), own.extents().1), margin(Role::Output))
            }
        };
        let residual = |residual| Staged::updated(ctx, residual, margin(Role::Residual));
        let mut staged = ByRole::default();
        staged[Role::Input] = Some(Staged::input(ctx, own, margin(Role::Input))?);
        staged[Role::NormWeight] =
            self.norm.as_ref().map(|(gain, _)| Staged::input(ctx, gain, 0)).transpose()?;
        staged[Role::Residual] = self.residual.as_ref().map(residual).transpose()?;
        staged[Role::Output] = self.output.map(output).transpose()?;
        Ok(staged)
    }

    /// Collective: queues the call. It returns whether a caller's kernel was asked for each row once.
    pub fn call(&self, ctx: &Context, staged: &mut ByRole<Option<Staged>>) -> Result<bool> {
        let ByRole([input, _weight, _bias, gain, residual, output, _gathered]) = staged;
        let input = input.as_ref().expect("the partial is always staged").view()?;
        let mut output = match (output, residual) {
            (Some(output), Some(residual)) => Output::new(output.view_mut()?).residual(residual.view_mut()?),
            (Some(output), None) => Output::new(output.view_mut()?),
            (None, residual) => Output::add_to(residual.as_mut().expect("it is the output").view_mut()?),
        };
        if let Some((gain, (_, norm))) = gain.as_ref().zip(self.norm.as_ref()) {
            output = output.norm(RmsNorm::new(gain.view()?, norm.eps()).offset(norm.offset()));
        }
        let (partial, mut visits) = (input.dtype(), vec![0; input.rows()]);
        let kernel = |rows: Range<usize>, piece: TensorViewMut, queue: &mut Queue| {
            visits[rows.clone()].iter_mut().for_each(|count| *count += 1);
            queue_copy(queue, input.slice_rows(rows)?, piece)
        };
        match (self.op, self.counts.as_deref().map(|counts| ctx.with_counts(counts))) {
            (Op::AllReduce, _) if self.in_place => ctx.all_reduce_in_place(output),
            (Op::AllReduce, _) => ctx.all_reduce(input, output),
            (Op::AllReduceWith, _) => ctx.all_reduce_with(partial, output, kernel),
            (Op::ReduceScatter, None) => ctx.reduce_scatter(input, output),
            (Op::ReduceScatter, Some(counted)) => counted.reduce_scatter(input, output),
            (_, None) => ctx.reduce_scatter_with(input.rows(), partial, output, kernel),
            (_, Some(counted)) => counted.reduce_scatter_with(partial, output, kernel),
        }?;
        let has_kernel = [Op::AllReduceWith, Op::ReduceScatterWith].contains(&self.op);
        Ok(!has_kernel || input.cols() == 0 || visits.iter().all(|&count| count == 1))
    }
}

impl CheckRun<'_> {
    /// A call of `sample` on `[m, n]`, with different data on every rank.
    pub fn sum_for(&mut self, sample: &Sample, (m, n): (usize, usize)) -> PlainSum {
        let (ctx, rng) = (self.ctx, &mut self.rng);
        let mut sum = PlainSum {
            op: sample.op,
            // Sums over 64 ranks stay whole in bf16, with the residual too.
            partials: (0..ctx.size()).map(|_| sample.tensor(rng, Role::Input, (m, n), 3)).collect(),
            output: (sample.residual != Residual::Output).then(|| sample.dtype_of(Role::Output)),
            in_place: sample.in_place,
            residual: None,
            norm: None,
            counts: sample.counts.draw(rng, m, ctx.size()),
        };
        let mut own = fastrand::Rng::with_seed(rng.u64(..) ^ ctx.rank() as u64);
        let [residual, gain] = sample.residual_and_gain(&mut own, (sum.rows(ctx).len(), n));
        let is_one_tensor = sample.in_place && sum.output.is_none();
        sum.residual = if is_one_tensor { Some(sum.partials[ctx.rank()].clone()) } else { residual };
        sum.norm = gain.zip(sample.norm);
        sum
    }

    /// Compares what `sum`, a call of `sample`, gave with the reference.
    pub fn expect_sum(&mut self, sample: &Sample, sum: &PlainSum, how: &str, got: &Outputs) {
        let ((m, n), rows) = (sum.partials[0].extents(), sum.rows(self.ctx));
        let sums = Vec::from_iter(
            (0..m * n).map(|at| sum.partials.iter().map(|partial| partial.at(at)).sum::<f64>()),
        );
        let unit = rms(sum.partials.iter().flat_map(HostTensor::iter));
        let scale = rms(sums.iter().copied()).max((sum.partials.len() as f64).sqrt() * unit);
        let norm = sum.norm.as_ref().map(|(gain, options)| (gain, *options));
        let finish = Finish { residual: sum.residual.as_ref(), norm, ..Finish::default() };
        let expected = finish.apply(&sums[rows.start * n..rows.end * n], (rows.len(), n), scale);
        let keeps_f32 = got.results.present().all(|(_, result)| result.dtype() == DType::F32);
        let narrowest = if keeps_f32 { DType::F32 } else { sample.dtype };
        let what = format!("[{m}, {n}], {sample}, counts {:?}, {how}", sum.counts);
        self.expect_results(&what, got, &expected, (!sample.is_whole()).then_some(narrowest));
        self.expect_output_of_residual(what, got, norm);
    }

    pub fn verify_sum(&mut self, sample: &Sample, extents: (usize, usize)) -> Result<()> {
        let (sum, margins) = (self.sum_for(sample, extents), self.margins_if(sample.pitched));
        let ctx = &sample.context(self.ctx);
        if sample.plan == Plan::Peer {
            self.expect_peer_plan(ctx.explain(&Outline::collective(
                sample.op,
                sample.dtype,
                extents.0,
                extents.1,
            ))?);
        }
        let mut staged = sum.stage(ctx, margins)?;
        let asked_once = sum.call(ctx, &mut staged)?;
        self.expect(
            asked_once,
            format_args!("{extents:?}, {sample}: the kernel was not asked for each row once"),
        );
        self.expect_sum(sample, &sum, &format!("margins {margins:?}"), &Outputs::of(ctx, &staged)?);
        Ok(())
    }
}

pub(super) fn combinations(run: &mut CheckRun, op: Op) -> Result<()> {
    for sample in Sample::covering(&mut run.rng, op, run.dtype) {
        let extents = sample.extents(&mut run.rng, run.ctx.size());
        run.verify_sum(&sample, (extents.m, extents.n))?;
    }
    Ok(())
}

/// Past 256 KiB of 16-bit partials in an all-reduce, and past 1 MiB of f32 on one rank of a scatter.
fn large(run: &mut CheckRun) -> Result<()> {
    for op in OPS {
        let (counts, m) = if op.takes_counts() { (Counts::AllOnOneRank, 270) } else { (Counts::None, 130) };
        let sample = Sample { counts, ..Sample::with_everything(&mut run.rng, op, run.dtype) };
        run.verify_sum(&sample, (m, 1030))?;
        // One such row passes a tile of the CPU's, but its norm needs all of it.
        if run.ctx.backend() == Backend::Cpu && Role::Input.need(op) == Need::Always {
            run.verify_sum(&sample, (2, 131_100))?;
            run.verify_sum(&Sample { residual: Residual::None, ..sample }, (1, 131_100))?;
        }
    }
    Ok(())
}
