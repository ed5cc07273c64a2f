//! What a residual and norm, a gate, and an f32 input cost on the CPU, as a line of JSON.
//!
//! A call and its plain twin take turns, so that both meet the same noise. Each call takes the next of many weights,
//! as a model's layers do, so that no cache holds it.

use std::time::Instant;

use clap::Parser;
use coc_ops::{
    Activation, Backend, Context, Domain, Element, Linear, Output, Result, RmsNorm, Tensor, WeightLayout,
    bf16, f16,
};
use serde_json::{Value, json};

const K: usize = 2048;
const N: usize = 4096;
/// Each rank's weights. Far more than any cache holds.
const WEIGHT_BYTES: usize = 384 << 20;
/// Each M, with how often each call is timed in a round. A median of a dozen turns is off by some percent.
const ROWS_AND_TURNS: [(usize, usize); 2] = [(1, 400), (512, 32)];

#[derive(Clone, Copy, Parser)]
struct Args {
    #[arg(long, default_value_t = 2)]
    world_size: usize,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// `cargo bench` passes it.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy)]
enum Call {
    AllReduce,
    Normed,
    F32Input,
    Matmul,
    Gated,
}

const CALLS: [Call; 5] = [Call::AllReduce, Call::Normed, Call::F32Input, Call::Matmul, Call::Gated];

fn main() -> Result<()> {
    let args = Args::parse();
    let cases = std::thread::scope(|scope| {
        let domains = Domain::threads(args.world_size)?.into_iter();
        let ranks = Vec::from_iter(domains.map(|domain| scope.spawn(move || run_rank(domain, args))));
        ranks.into_iter().map(|rank| rank.join().expect("a rank panicked")).collect::<Result<Vec<_>>>()
    })?;
    println!("{}", json!({ "machine": Backend::Cpu.info()?.devices[0], "cases": cases[0] }));
    Ok(())
}

fn run_rank(domain: Domain, args: Args) -> Result<Vec<Value>> {
    let (ctx, rounds) =
        (Context::builder().backend(Backend::Cpu).threads(1).join(domain)?, args.rounds.into());
    let by_dtype = [
        cases_of(&ctx, rounds, |value| value)?,
        cases_of(&ctx, rounds, bf16::from_f32)?,
        cases_of(&ctx, rounds, f16::from_f32)?,
    ];
    Ok(by_dtype.concat())
}

fn cases_of<T: Element>(ctx: &Context, rounds: usize, round: fn(f32) -> T) -> Result<Vec<Value>> {
    let values = random(ctx, K * N, round);
    let mut cases = Vec::new();
    for (layout, shape) in [(WeightLayout::Nk, [N, K]), (WeightLayout::Kn, [K, N])] {
        let copies = 0..WEIGHT_BYTES / size_of_val(&values[..]);
        let weights: Vec<_> = copies.map(|_| ctx.tensor(&values, &shape)).collect::<Result<_>>()?;
        for (rows, turns) in ROWS_AND_TURNS {
            let turns = time_turns(ctx, (&weights, layout), rows, rounds * turns, round)?;
            let seconds = |call: Call| median(turns.iter().map(|turn| turn[call as usize]));
            let ratio = |call: Call, twin: Call| {
                median(turns.iter().map(|turn| turn[call as usize] / turn[twin as usize]))
            };
            cases.push(json!({
                "rows": rows,
                "dtype": T::DTYPE.to_string(),
                "layout": layout.to_string(),
                "all_reduce_seconds": seconds(Call::AllReduce),
                "normed": ratio(Call::Normed, Call::AllReduce),
                "f32_input": ratio(Call::F32Input, Call::AllReduce),
                "matmul_seconds": seconds(Call::Matmul),
                "gated": ratio(Call::Gated, Call::Matmul),
            }));
        }
    }
    Ok(cases)
}

/// For each turn, the slowest rank's seconds for each of `CALLS`.
fn time_turns<T: Element>(
    ctx: &Context,
    (weights, layout): (&[Tensor], WeightLayout),
    rows: usize,
    turns: usize,
    round: fn(f32) -> T,
) -> Result<Vec<[f64; CALLS.len()]>> {
    let tensor = |rows: usize, cols: usize| ctx.tensor(&random(ctx, rows * cols, round), &[rows, cols]);
    let (input, gain) = (tensor(rows, K)?, ctx.tensor(&random(ctx, N, round), &[N])?);
    let f32_input = ctx.tensor(&random(ctx, rows * K, |value| value), &[rows, K])?;
    let (mut output, mut residual, mut hidden) = (tensor(rows, N)?, tensor(rows, N)?, tensor(rows, N / 2)?);
    let (mut weights, mut order, mut rng) = (weights.iter().cycle(), CALLS, fastrand::Rng::with_seed(0));
    let mut all = vec![[0.0; CALLS.len()]; 1 + turns];
    for turn in &mut all {
        // No call always follows the same other one. All ranks draw the same order.
        rng.shuffle(&mut order);
        for (call, weight) in order.into_iter().zip(&mut weights) {
            let linear = Linear::new(weight, layout);
            ctx.barrier()?;
            let started = Instant::now();
            match call {
                Call::AllReduce => ctx.matmul_all_reduce(&input, &linear, &mut output),
                Call::Normed => {
                    let output =
                        Output::new(&mut output).residual(&mut residual).norm(RmsNorm::new(&gain, 1e-5));
                    ctx.matmul_all_reduce(&input, &linear, output)
                }
                Call::F32Input => ctx.matmul_all_reduce(&f32_input, &linear, &mut output),
                Call::Matmul => ctx.pure_matmul(&input, &linear, &mut output),
                Call::Gated => {
                    ctx.pure_matmul(&input, &linear.activation(Activation::Silu).gated(true), &mut hidden)
                }
            }?;
            let seconds = ctx.all_gather_values(&started.elapsed().as_secs_f64())?;
            turn[call as usize] = seconds.into_iter().fold(0.0, f64::max);
        }
    }
    // The first turn made the plans.
    Ok(all.split_off(1))
}

fn random<T>(ctx: &Context, len: usize, round: fn(f32) -> T) -> Vec<T> {
    let mut rng = fastrand::Rng::with_seed(ctx.rank() as u64 + len as u64);
    (0..len).map(|_| round(0.25 * (rng.f32() - 0.5))).collect()
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
