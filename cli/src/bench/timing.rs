//! Timing an op beside its unfused form and its matmul alone.

use std::num::NonZero;
use std::time::{Duration, Instant};

use anyhow::Result;
use coc_ops::{Context, Op};

use crate::report;
use crate::sweep::SweepRow;
use crate::workload::Workload;

/// The time that a row's calls get, unless their number is given.
const BUDGET_SECONDS: f64 = 1.0;
const MIN_CALLS: u64 = 3;
/// With more calls than this, each sample times a batch, which also spreads the cost of its barrier.
const MAX_SAMPLES: u64 = 100;
const PROGRESS_EVERY: Duration = Duration::from_secs(2);

/// Seconds for one call: the median, over the samples, of the slowest rank.
#[derive(Clone, Copy)]
pub struct Times {
    pub fused: f64,
    /// `pure_matmul` has nothing to fuse.
    pub unfused: Option<f64>,
    /// A plain collective has none.
    pub matmul: Option<f64>,
    /// The distance between the quartiles of the op's samples, over their median. One sample has none.
    pub spread: Option<f64>,
    /// What one call added to this rank's counter.
    pub flops: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Variant {
    Op,
    Unfused,
    Matmul,
}

/// Collective. The variants take turns, so that a busy machine slows them alike.
pub fn measure(
    ctx: &Context,
    workload: &mut Workload,
    row: &SweepRow,
    calls: Option<NonZero<u64>>,
) -> Result<Times> {
    let unfused = ctx.unfused();
    ctx.reset_flops();
    workload.call(ctx)?;
    let flops = ctx.flops().total();

    let mut variants = vec![Variant::Op];
    variants.extend((row.op != Op::PureMatmul).then_some(Variant::Unfused));
    variants.extend(row.op.has_matmul().then_some(Variant::Matmul));

    let mut last_progress = Instant::now();
    let mut sample = |batch: u64, progress: &dyn Fn(f64) -> f64| -> Result<Vec<f64>> {
        let mut seconds = Vec::new();
        for (index, variant) in variants.iter().enumerate() {
            ctx.barrier()?;
            let started = Instant::now();
            for call in 0..batch {
                match variant {
                    Variant::Op => workload.call(ctx)?,
                    Variant::Unfused => workload.call(&unfused)?,
                    Variant::Matmul => workload.multiply(ctx)?,
                }
                // The clock is read seldom enough to cost the fastest calls nothing.
                if ctx.rank() == 0 && call % 16 == 0 && last_progress.elapsed() > PROGRESS_EVERY {
                    let done = progress((index as f64 + call as f64 / batch as f64) / variants.len() as f64);
                    report::note(format_args!("timing {row}: {:.0}% done", 100.0 * done));
                    last_progress = Instant::now();
                }
            }
            ctx.synchronize()?;
            seconds.push(started.elapsed().as_secs_f64() / batch as f64);
        }
        Ok(seconds)
    };

    sample(1, &|_| 0.0)?;
    let warm: f64 = sample(1, &|_| 0.0)?.iter().sum();
    let slowest = ctx.all_gather_values(&warm)?.into_iter().fold(1e-6, f64::max);
    let calls = calls.map_or(((BUDGET_SECONDS / slowest) as u64).max(MIN_CALLS), NonZero::get);
    let (mut done, mut samples) = (0, Vec::new());
    while done < calls {
        // A batch stays short, so that no rank runs far ahead where nothing is communicated.
        let batch = calls.div_ceil(MAX_SAMPLES).min((0.1 / slowest) as u64).clamp(1, calls - done);
        samples.extend(sample(batch, &|part| (done as f64 + part * batch as f64) / calls as f64)?);
        done += batch;
    }

    let all = ctx.all_gather_values(&samples)?;
    let quartiles = |variant| {
        let first = variants.iter().position(|&timed| timed == variant)?;
        let slowest_rank = |index: usize| all.iter().map(|samples| samples[index]).fold(0.0, f64::max);
        let mut seconds: Vec<_> = (first..samples.len()).step_by(variants.len()).map(slowest_rank).collect();
        seconds.sort_by(f64::total_cmp);
        Some([1, 2, 3].map(|quarters| seconds[seconds.len() * quarters / 4]))
    };
    let [low, fused, high] = quartiles(Variant::Op).expect("the op is always timed");
    let [unfused, matmul] = [Variant::Unfused, Variant::Matmul].map(|variant| Some(quartiles(variant)?[1]));
    let spread = (samples.len() > variants.len()).then_some((high - low) / fused);
    Ok(Times { fused, unfused, matmul, spread, flops })
}
