//! Timing an op beside its unfused form and its matmul alone.

use std::num::NonZero;
use std::time::{Duration, Instant};

use anyhow::Result;
use coc_ops::Context;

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
    pub unfused: f64,
    pub matmul: f64,
    /// What one call added to this rank's counter.
    pub flops: u64,
}

/// Collective. The three variants take turns, so that a busy machine slows them alike.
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

    let mut last_progress = Instant::now();
    let mut sample = |batch: u64, progress: &dyn Fn(f64) -> f64| -> Result<[f64; 3]> {
        let mut seconds = [0.0; 3];
        for (variant, seconds) in seconds.iter_mut().enumerate() {
            ctx.barrier()?;
            let started = Instant::now();
            for call in 0..batch {
                match variant {
                    0 => workload.call(ctx)?,
                    1 => workload.call(&unfused)?,
                    _ => workload.multiply(ctx)?,
                }
                // The clock is read seldom enough to cost the fastest calls nothing.
                if ctx.rank() == 0 && call % 16 == 0 && last_progress.elapsed() > PROGRESS_EVERY {
                    let done = progress((variant as f64 + call as f64 / batch as f64) / 3.0);
                    report::note(format_args!("timing {row}: {:.0}% done", 100.0 * done));
                    last_progress = Instant::now();
                }
            }
            ctx.synchronize()?;
            *seconds = started.elapsed().as_secs_f64() / batch as f64;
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
    let [fused, unfused, matmul] = std::array::from_fn(|variant| {
        let slowest_rank = |index: usize| all.iter().map(|samples| samples[index]).fold(0.0, f64::max);
        let mut seconds: Vec<_> = (variant..samples.len()).step_by(3).map(slowest_rank).collect();
        seconds.sort_by(f64::total_cmp);
        seconds[seconds.len() / 2]
    });
    Ok(Times { fused, unfused, matmul, flops })
}
