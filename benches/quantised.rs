//! How much faster an all-reduce is with a quantised weight than with bf16, on the CPU, as lines of JSON.

#[path = "support/turns.rs"]
mod turns;

use coc_ops::{Context, F8E4M3, InputQuant, Linear, PreparedWeight, Result, TensorView, Weight, bf16};
use serde_json::{Value, json};
use turns::{K, N, Turns, WEIGHT_BYTES, random};

/// Each M, with how often each call is timed in a round.
const ROWS_AND_TURNS: [(usize, usize); 4] = [(1, 200), (8, 50), (64, 16), (512, 8)];

/// The codes, the output and input features that share a scale, and whether there are zero points.
type Format = (&'static str, (usize, usize), bool);

const FORMATS: [(Format, Option<InputQuant>); 9] = [
    (("int8", (1, K), false), None),
    (("int8", (1, K), false), Some(InputQuant::Int8)),
    (("int4", (1, 128), false), None),
    (("int4", (1, 128), true), None),
    (("int4", (1, 128), false), Some(InputQuant::Int8)),
    (("int4", (1, 32), false), None),
    (("int4", (1, 32), false), Some(InputQuant::Int8)),
    (("fp8", (1, K), false), None),
    (("fp8", (128, 128), false), Some(InputQuant::Fp8)),
];

fn main() -> Result<()> {
    turns::print_cases(cases)
}

fn cases(ctx: &Context, rounds: usize) -> Result<Vec<Value>> {
    let floats = random(ctx, K * N, bf16::from_f32);
    let plain = copies(ctx, Weight::nk(TensorView::new(&floats, &[N, K])?))?;
    let mut cases = Vec::new();
    for (format @ (codes, block, has_zero_point), input_quant) in FORMATS {
        let quantised = copies_of_format(ctx, format, input_quant)?;
        let mut weights = [&plain, &quantised].map(|weights| weights.iter().cycle());
        let mut by_rows = Vec::new();
        for (rows, turns) in ROWS_AND_TURNS {
            let tensor = |cols: usize| ctx.tensor(&random(ctx, rows * cols, bf16::from_f32), &[rows, cols]);
            let (input, mut output) = (tensor(K)?, tensor(N)?);
            let turns = Turns::time(ctx, weights.len(), rounds * turns, |call| {
                let weight = weights[call].next().expect("there are weights");
                ctx.matmul_all_reduce(&input, &Linear::prepared(weight), &mut output)
            })?;
            by_rows.push(json!({ "rows": rows, "bf16_seconds": turns.seconds(0), "seconds": turns.seconds(1), "speed": turns.ratio(0, 1) }));
        }
        cases.push(json!({
            "codes": codes,
            "block_rows": block.0,
            "group": (block.1 < K).then_some(block.1),
            "has_zero_point": has_zero_point,
            "input": input_quant.map(|codes| codes.to_string()),
            "size": quantised[0].nbytes() as f64 / plain[0].nbytes() as f64,
            "by_rows": by_rows,
        }));
    }
    Ok(cases)
}

/// The scales are bf16, as a bf16 model's are.
fn copies_of_format(
    ctx: &Context,
    (codes, block, has_zero_point): Format,
    input_quant: Option<InputQuant>,
) -> Result<Vec<PreparedWeight>> {
    let shape = [N / block.0, K / block.1];
    let scales = random(ctx, shape[0] * shape[1], |value| bf16::from_f32((0.25 + value) / 256.0));
    let int4 = |len| random(ctx, len, |value| (value * 64.0).floor() as i8);
    let (integers, zero_points) = (
        if codes == "int4" { int4(K * N) } else { random(ctx, K * N, |value| (value * 1024.0) as i8) },
        int4(scales.len()),
    );
    let fp8 = random(ctx, K * N, |value| F8E4M3::from_f32(value * 3584.0));
    let values =
        if codes == "fp8" { TensorView::new(&fp8, &[N, K]) } else { TensorView::new(&integers, &[N, K]) }?;
    let mut weight = Weight::nk(values)
        .scale(TensorView::new(&scales, &shape)?)
        .block(block.0, block.1)
        .bits(if codes == "int4" { 4 } else { 8 });
    if has_zero_point {
        weight = weight.zero_point(TensorView::new(&zero_points, &shape)?);
    }
    copies(ctx, input_quant.into_iter().fold(weight, Weight::input_quant))
}

fn copies(ctx: &Context, weight: Weight) -> Result<Vec<PreparedWeight>> {
    let count = WEIGHT_BYTES.div_ceil(ctx.prepare(weight)?.nbytes());
    (0..count).map(|_| ctx.prepare(weight)).collect()
}
