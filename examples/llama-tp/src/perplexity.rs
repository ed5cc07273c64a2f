//! How well the model predicts a text, for `--perplexity`.

use std::fs;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use coc_ops::Context;
use serde::Serialize;

use crate::llama::Llama;
use crate::text::{encode, from_all, print, read_tokenizer};
use crate::{Args, Files, Setup};

/// The text is cut into windows of this many tokens, and each is read from an empty cache.
const WINDOW: usize = 512;

/// What `--json` prints.
#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    setup: Setup<'a>,
    perplexity: f64,
    /// All but the first of each window.
    scored_tokens: usize,
}

pub fn run(ctx: &Context, args: &Args, files: &Files, text: &Path) -> Result<()> {
    let config = &files.config;
    let read = || {
        let text = fs::read_to_string(text).with_context(|| format!("cannot read {}", text.display()))?;
        encode(&read_tokenizer(&files.tokenizer)?, &text, config.vocab)
    };
    let tokens = if ctx.rank() == 0 { read()? } else { Vec::new() };
    let mut llama = Llama::load(ctx, config, &files.weights, args.dtype, args.quantize)?;
    let tokens = from_all(ctx, &tokens)?.swap_remove(0);

    let longest = config.cache_limit.map_or(config.context, |(_, limit)| limit.min(config.context));
    let (mut loss, mut scored_tokens) = (0.0, 0);
    for window in tokens.chunks(WINDOW.min(longest).max(1)) {
        let mut targets = window[1..].iter();
        llama.restart();
        llama.each_logits(&window[..window.len() - 1], |logits| {
            if let Some(&target) = targets.next().filter(|_| ctx.rank() == 0) {
                loss += log_sum_exp(logits) - f64::from(logits[target as usize]);
            }
        })?;
        scored_tokens += window.len() - 1;
    }
    ensure!(scored_tokens > 0, "{} has {} tokens, too few to predict any", text.display(), tokens.len());
    ensure!(loss.is_finite(), "a logit is not finite: the weights are damaged, or overflow in this --dtype");
    let (setup, perplexity) = (Setup::new(ctx, args), (loss / scored_tokens as f64).exp());
    match (ctx.rank(), args.json) {
        (0, true) => print(&(serde_json::to_string(&Report { setup, perplexity, scored_tokens })? + "\n")),
        (0, false) => print(&format!("{setup}: perplexity {perplexity:.3} on {scored_tokens} tokens\n")),
        _ => Ok(()),
    }
}

fn log_sum_exp(logits: &[f32]) -> f64 {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    f64::from(largest) + logits.iter().map(|logit| f64::from((logit - largest).exp())).sum::<f64>().ln()
}
