//! Shards the MLP of a GPT-2 block over 2, 3 and 4 ranks, and checks it against the unsharded MLP and a
//! float64 computation.
//!
//! Each rank holds some of the tokens and some of the 3072 inner features. The first linear gathers the
//! tokens and applies GELU; the second sums over the features and scatters the tokens again.
//!
//!     cargo run --release --example gpt2_mlp [-- --model FOLDER --block 5]

use std::thread;

use anyhow::{Context as _, Result, anyhow, ensure};
use clap::Parser;
use coc_ops::layers::{Checkpoint, StoredTensor};
use coc_ops::{Activation, Backend, Context, DType, Domain, Linear, row_block};

/// "The quick brown fox jumps over the lazy dog and runs away." No world size divides its 13 tokens.
const TOKENS: [usize; 13] = [464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 290, 4539, 1497, 13];
/// The library's promise for f32, relative to an element's size plus the root mean square of all
/// before their bias.
const TOLERANCE: f64 = 2e-5;

/// Checks a GPT-2 block's MLP, sharded over 2, 3 and 4 ranks, against the unsharded result.
#[derive(Parser)]
struct Args {
    /// A name on the Hugging Face Hub, or a folder
    #[arg(long, default_value = "openai-community/gpt2")]
    model: String,
    /// The block whose MLP is run
    #[arg(long, default_value_t = 0)]
    block: usize,
}

/// The MLP in its checkpoint, not yet read. GPT-2 stores weights as `[K, N]`.
struct Mlp<'a> {
    hidden: usize,
    inner: usize,
    up: StoredTensor<'a>,
    up_bias: StoredTensor<'a>,
    down: StoredTensor<'a>,
    down_bias: StoredTensor<'a>,
}

/// One rank's part: it reads only its shards, and returns the output for its own tokens.
fn sharded(ctx: &Context, mlp: &Mlp, input: &[f32]) -> Result<Vec<f32>> {
    let tokens = row_block(TOKENS.len(), ctx.size(), ctx.rank());
    let features = row_block(mlp.inner, ctx.size(), ctx.rank());
    let up = mlp.up.clone().narrow(1, features.clone())?.load(ctx, DType::F32)?;
    let up_bias = mlp.up_bias.clone().narrow(0, features.clone())?.load(ctx, DType::F32)?;
    let down = mlp.down.clone().narrow(0, features.clone())?.load(ctx, DType::F32)?;
    // Every rank passes the whole bias: it is added once, after the sum.
    let down_bias = mlp.down_bias.load(ctx, DType::F32)?;

    let own_shape = [tokens.len(), mlp.hidden];
    let input = ctx.tensor(&input[tokens.start * mlp.hidden..tokens.end * mlp.hidden], &own_shape)?;
    let mut inner = ctx.zeros(DType::F32, &[TOKENS.len(), features.len()])?;
    let mut output = ctx.zeros(DType::F32, &own_shape)?;

    let up = Linear::kn(&up).bias(&up_bias).activation(Activation::GeluTanh).uneven(true);
    ctx.all_gather_matmul(&input, &up, &mut inner)?;
    ctx.matmul_reduce_scatter(&inner, &Linear::kn(&down).bias(&down_bias).uneven(true), &mut output)?;
    Ok(ctx.to_vec(&output)?)
}

/// Runs `size` ranks on threads, and stacks their outputs.
fn on_ranks(size: usize, mlp: &Mlp, input: &[f32]) -> Result<Vec<f32>> {
    thread::scope(|scope| {
        let start = |domain| {
            scope.spawn(move || {
                let ctx = join(domain)?;
                sharded(&ctx, mlp, input).inspect_err(|error| ctx.abort(&error.to_string()))
            })
        };
        let ranks: Vec<_> = Domain::threads(size)?.into_iter().map(start).collect();
        let outputs = ranks.into_iter().map(|rank| rank.join().map_err(|_| anyhow!("a rank panicked"))?);
        Ok(outputs.collect::<Result<Vec<_>>>()?.concat())
    })
}

fn unsharded(ctx: &Context, mlp: &Mlp, input: &[f32]) -> Result<Vec<f32>> {
    let load = |stored: &StoredTensor| stored.load(ctx, DType::F32);
    let (up, up_bias) = (load(&mlp.up)?, load(&mlp.up_bias)?);
    let (down, down_bias) = (load(&mlp.down)?, load(&mlp.down_bias)?);
    let input = ctx.tensor(input, &[TOKENS.len(), mlp.hidden])?;
    let mut inner = ctx.zeros(DType::F32, &[TOKENS.len(), mlp.inner])?;
    let mut output = ctx.zeros(DType::F32, input.shape())?;
    ctx.pure_matmul(&input, &Linear::kn(&up).bias(&up_bias).activation(Activation::GeluTanh), &mut inner)?;
    ctx.pure_matmul(&inner, &Linear::kn(&down).bias(&down_bias), &mut output)?;
    Ok(ctx.to_vec(&output)?)
}

/// The same in plain loops, with none of the library's arithmetic.
fn in_float64(ctx: &Context, mlp: &Mlp, input: &[f32]) -> Result<Vec<f64>> {
    let linear = |input: &[f64], weight, bias| {
        let (weight, bias) = (read(ctx, weight)?, read(ctx, bias)?);
        let row = |input: &[f64]| {
            let mut sums = bias.clone();
            for (x, weights) in input.iter().zip(weight.chunks(bias.len())) {
                sums.iter_mut().zip(weights).for_each(|(sum, w)| *sum += x * w);
            }
            sums
        };
        anyhow::Ok(input.chunks(weight.len() / bias.len()).flat_map(row).collect::<Vec<_>>())
    };
    let gelu =
        |x: f64| 0.5 * x * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh());
    let inner: Vec<_> = linear(&widen(input), &mlp.up, &mlp.up_bias)?.into_iter().map(gelu).collect();
    linear(&inner, &mlp.down, &mlp.down_bias)
}

/// The tokens' embeddings after the layer norm that feeds the MLP.
fn embed(ctx: &Context, [words, places, gain, shift]: [StoredTensor; 4]) -> Result<Vec<f32>> {
    let (gain, shift, mut input) = (read(ctx, &gain)?, read(ctx, &shift)?, Vec::new());
    let row = |table: &StoredTensor, row| read(ctx, &table.clone().narrow(0, row..row + 1)?);
    for (place, token) in TOKENS.into_iter().enumerate() {
        let x: Vec<_> = row(&words, token)?.iter().zip(row(&places, place)?).map(|(a, b)| a + b).collect();
        let mean = x.iter().sum::<f64>() / x.len() as f64;
        let deviation = (x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / x.len() as f64 + 1e-5).sqrt();
        let normed = x.iter().zip(&gain).zip(&shift).map(|((x, g), s)| (x - mean) / deviation * g + s);
        input.extend(normed.map(|x| x as f32));
    }
    Ok(input)
}

/// The largest error as a share of the tolerance. A NaN makes it NaN.
fn worst_error(actual: &[f32], expected: &[f64], bias: &[f64]) -> Result<f64> {
    ensure!(actual.len() == expected.len(), "got {} elements, not {}", actual.len(), expected.len());
    let squares = expected.iter().zip(bias.iter().cycle()).map(|(x, bias)| (x - bias).powi(2));
    let rms = (squares.sum::<f64>() / expected.len() as f64).sqrt();
    let error = |(&a, e): (&f32, &f64)| ((f64::from(a) - e) / (TOLERANCE * (e.abs() + rms))).abs();
    actual.iter().zip(expected).map(error).max_by(f64::total_cmp).context("the output is empty")
}

fn join(domain: Domain) -> Result<Context> {
    Ok(Context::builder().backend(Backend::Cpu).join(domain)?)
}

fn read(ctx: &Context, stored: &StoredTensor) -> Result<Vec<f64>> {
    Ok(widen(&ctx.to_vec(&stored.load(ctx, DType::F32)?)?))
}

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

fn main() -> Result<()> {
    let Args { model, block } = Args::parse();
    let checkpoint = Checkpoint::open(model_hub::Model::find(&model)?.weights()?)?;
    // transformers adds this prefix when it saves the model with its head.
    let prefix = if checkpoint.tensor("transformer.wte.weight").is_ok() { "transformer." } else { "" };
    let tensor = |name: &str| checkpoint.tensor(&format!("{prefix}{name}"));
    let of_block = |name: &str| tensor(&format!("h.{block}.{name}"));

    let up = of_block("mlp.c_fc.weight")?;
    let &[hidden @ (1..), inner @ (1..)] = up.shape() else { return Err(anyhow!("{up:?} is not a matrix")) };
    let (up_bias, down_bias) = (of_block("mlp.c_fc.bias")?, of_block("mlp.c_proj.bias")?);
    let mlp = Mlp { hidden, inner, up, up_bias, down: of_block("mlp.c_proj.weight")?, down_bias };

    let alone = join(Domain::threads(1)?.remove(0))?;
    let front =
        [tensor("wte.weight")?, tensor("wpe.weight")?, of_block("ln_2.weight")?, of_block("ln_2.bias")?];
    let input = embed(&alone, front)?;
    let unsharded = widen(&unsharded(&alone, &mlp, &input)?);
    let float64 = in_float64(&alone, &mlp, &input)?;
    let bias = read(&alone, &mlp.down_bias)?;

    println!("block {block} of {model}: {} tokens, {hidden} -> {inner} -> {hidden} features", TOKENS.len());
    println!("the largest error, as a share of the tolerance:\nranks  from unsharded  from float64");
    for size in 2..=4 {
        let output = on_ranks(size, &mlp, &input)?;
        let errors = [worst_error(&output, &unsharded, &bias)?, worst_error(&output, &float64, &bias)?];
        println!("{size:5} {:15.3} {:13.3}", errors[0], errors[1]);
        ensure!(errors.iter().all(|&error| error <= 1.0), "the result on {size} ranks is wrong");
    }
    println!("all match");
    Ok(())
}
