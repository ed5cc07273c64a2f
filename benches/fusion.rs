//! What a residual and norm, a gate, and an f32 input cost on the CPU, as lines of JSON.

#[path = "support/turns.rs"]
mod turns;

use coc_ops::{
    Activation, Context, Element, Linear, Output, Result, RmsNorm, Tensor, WeightLayout, bf16, f16,
};
use serde_json::{Value, json};
use turns::{K, N, Turns, WEIGHT_BYTES, random};

/// Each M, with how often each call is timed in a round. A median of a dozen turns is off by some percent.
const ROWS_AND_TURNS: [(usize, usize); 2] = [(1, 400), (512, 32)];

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
    turns::print_cases(cases)
}

fn cases(ctx: &Context, rounds: usize) -> Result<Vec<Value>> {
    let by_dtype = [
        cases_of(ctx, rounds, |value| value)?,
        cases_of(ctx, rounds, bf16::from_f32)?,
        cases_of(ctx, rounds, f16::from_f32)?,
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
            let seconds = |call: Call| turns.seconds(call as usize);
            let ratio = |call: Call, twin: Call| turns.ratio(call as usize, twin as usize);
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

fn time_turns<T: Element>(
    ctx: &Context,
    (weights, layout): (&[Tensor], WeightLayout),
    rows: usize,
    turns: usize,
    round: fn(f32) -> T,
) -> Result<Turns> {
    let tensor = |rows: usize, cols: usize| ctx.tensor(&random(ctx, rows * cols, round), &[rows, cols]);
    let (input, gain) = (tensor(rows, K)?, ctx.tensor(&random(ctx, N, round), &[N])?);
    let f32_input = ctx.tensor(&random(ctx, rows * K, |value| value), &[rows, K])?;
    let (mut output, mut residual, mut hidden) = (tensor(rows, N)?, tensor(rows, N)?, tensor(rows, N / 2)?);
    let mut weights = weights.iter().cycle();
    Turns::time(ctx, CALLS.len(), turns, |call| {
        let linear = Linear::new(weights.next().expect("there are weights"), layout);
        match CALLS[call] {
            Call::AllReduce => ctx.matmul_all_reduce(&input, &linear, &mut output),
            Call::Normed => {
                let output = Output::new(&mut output).residual(&mut residual).norm(RmsNorm::new(&gain, 1e-5));
                ctx.matmul_all_reduce(&input, &linear, output)
            }
            Call::F32Input => ctx.matmul_all_reduce(&f32_input, &linear, &mut output),
            Call::Matmul => ctx.pure_matmul(&input, &linear, &mut output),
            Call::Gated => {
                ctx.pure_matmul(&input, &linear.activation(Activation::Silu).gated(true), &mut hidden)
            }
        }
    })
}
