//! Scratch memory does not grow with M. With `COC_SCRATCH_TIMINGS` repeats, time is checked too.

use coc_ops::{Context, DType, Grid2d, Linear, Op, Result, Tensor};

use crate::call_op::call_op;
use crate::footprint::{Footprint, heap_needed_by};
use crate::job::{Job, NEVER, join, say, setting};

const SIZE: usize = 2;
/// A longer schedule lists more steps.
const ALLOWANCE_FOR_THE_PLAN: usize = 256 << 10;

/// The smaller M, which is two full chunks and so fills the scratch, and K = N. Timed calls are bound by arithmetic, so
/// that the caches do not decide.
fn extents() -> (usize, usize) {
    if setting("COC_SCRATCH_TIMINGS").is_some() { (2048, 1024) } else { (16_384, 128) }
}

/// This thread's processor time, which other work on the machine does not stretch.
fn clock() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a place for the result.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

/// The operands of a call with `m` rows.
struct Call {
    op: (Op, Option<Grid2d>),
    input: Tensor,
    weight: Tensor,
    output: Tensor,
    gathered: Option<Tensor>,
}

impl Call {
    fn new(ctx: &Context, op: Op, grid: Option<Grid2d>, m: usize) -> Result<Self> {
        let width = extents().1;
        let ranks_if = |splits: bool| if splits { SIZE } else { 1 };
        let gathering = grid.map_or(ranks_if(op.gathers_rows()), Grid2d::ag_dim);
        let scattering = grid.map_or(ranks_if(op.scatters_rows()), Grid2d::rs_dim);
        let ones = |rows| ctx.tensor(&vec![1.0_f32; rows * width], &[rows, width]);
        let zeros = |rows| ctx.zeros(DType::F32, &[rows, width]);
        let gathered = (op == Op::AllGatherMatmulV2).then(|| zeros(m)).transpose()?;
        Ok(Self {
            op: (op, grid),
            input: ones(m / gathering)?,
            weight: ones(width)?,
            output: zeros(m / scattering)?,
            gathered,
        })
    }

    fn seconds(&mut self, ctx: &Context) -> f64 {
        ctx.barrier().unwrap();
        let (started, linear) = (clock(), Linear::nk(&self.weight));
        let gathered = self.gathered.as_mut().map(Tensor::view_mut);
        call_op(ctx, self.op, self.input.view(), &linear, self.output.view_mut(), gathered).unwrap();
        clock() - started
    }
}

#[test]
fn ten_times_the_rows_take_no_more_scratch() {
    let job = Job::new(|| {
        let mut most_growth = 0.0_f64;
        let two_d = Op::AllGatherMatmulReduceScatter;
        let grids =
            [(1, SIZE), (SIZE, 1)].map(|(ag_dim, rs_dim)| (two_d, Some(Grid2d::new(ag_dim, rs_dim, true))));
        for (op, grid) in Op::FUSED.into_iter().filter(|&op| op != two_d).map(|op| (op, None)).chain(grids) {
            let mut runs = Vec::new();
            for m in [extents().0, 10 * extents().0] {
                let ctx = join(NEVER)?;
                let (mut call, mapped) = (Call::new(&ctx, op, grid, m)?, Footprint::now().shared_bytes);
                let scratch = heap_needed_by(|| _ = call.seconds(&ctx));
                assert_eq!(Footprint::now().shared_bytes, mapped);
                runs.push((scratch, call, ctx));
            }
            let (few, many) = (runs[0].0, runs[1].0);
            assert!(many <= few + ALLOWANCE_FOR_THE_PLAN, "{op}: scratch grew from {few} to {many} bytes");
            let Some(repeats) = setting("COC_SCRATCH_TIMINGS") else { continue };
            let mut mean_seconds = |run: usize, calls: u32| {
                let (_, call, ctx) = &mut runs[run];
                (0..calls).map(|_| call.seconds(ctx)).sum::<f64>() / f64::from(calls)
            };
            // Ten small calls last as long as a large one, so a quiet moment favours neither.
            let mut growths = Vec::from_iter((0..repeats).map(|_| mean_seconds(1, 1) / mean_seconds(0, 10)));
            growths.sort_by(f64::total_cmp);
            let growth = growths[growths.len() / 2];
            say(format_args!(
                "{op}: scratch {} and {} KiB, {growth:.1} times the time",
                few >> 10,
                many >> 10
            ));
            most_growth = growth.max(most_growth);
        }
        assert!(most_growth <= 11.0, "{most_growth} times the time");
        Ok(())
    });
    for rank in job.start_all(SIZE) {
        let lines = std::iter::repeat_with(|| rank.hear());
        for line in lines.take_while(|line| line != "ok") {
            assert!(line.contains("times the time"), "{line}");
            println!("{line}");
        }
    }
}

#[test]
fn a_large_output_passes_through_bounded_shared_memory() {
    let job = Job::new(|| {
        let (ctx, (m, n)) = (join(NEVER)?, (4096, 8192));
        let input = ctx.tensor(&Vec::from_iter((0..m).map(|row| (row + ctx.rank()) as f32)), &[m, 1])?;
        let (weight, mut output) = (ctx.tensor(&vec![1.0_f32; n], &[1, n])?, vec![0.0_f32; m * n]);
        let view = coc_ops::TensorViewMut::new(&mut output, &[m, n])?;
        ctx.matmul_all_reduce(&input, &Linear::kn(&weight), view)?;
        for (row, sums) in output.chunks(n).enumerate() {
            assert!(sums.iter().all(|&sum| sum == (4 * row + 6) as f32), "row {row} is wrong");
        }
        // Four stages, each with 4 MiB for each rank and for their totals.
        assert!(Footprint::now().shared_bytes <= 81 << 20);
        // Containers make it small, and it outlives a killed job.
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("/dev/shm"));
        Ok(())
    });
    job.start_all(4).iter().for_each(|rank| rank.expect_ok());
}
