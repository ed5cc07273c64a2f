//! One rank's greedy decoding. Rank 0 also reads the prompt and prints the results.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Error, Result, ensure};
use coc_ops::Context;
use serde::Serialize;
use tokenizers::Tokenizer;

use crate::config::Config;
use crate::llama::Llama;
use crate::text::{encode, from_all, print, read_tokenizer};
use crate::{Args, Files, Setup};

/// What `--json` prints.
#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    setup: Setup<'a>,
    prompt_tokens: usize,
    token_ids: &'a [u32],
    text: &'a str,
    stop: &'a str,
    prefill_seconds: f64,
    /// Of the tokens after the first, which comes from the prompt's pass.
    tokens_per_second: Option<f64>,
    flops: u64,
}

pub fn run(ctx: &Context, args: &Args, files: &Files) -> Result<()> {
    let config = &files.config;
    let tokenizer = (ctx.rank() == 0).then(|| read_tokenizer(&files.tokenizer)).transpose()?;
    let prompt =
        tokenizer.as_ref().map(|tokenizer| encode_prompt(tokenizer, &args.prompt, config)).transpose()?;
    let mut llama = Llama::load(ctx, config, &files.weights, args.dtype, args.quantize)?;
    let prompt: Vec<u32> = from_all(ctx, &prompt.unwrap_or_default())?.swap_remove(0);

    // Decoding from the prompt on keeps the space that some tokenizers drop at the start of a text.
    let mut pieces = tokenizer.as_ref().map(|tokenizer| Pieces::after(tokenizer, &prompt)).transpose()?;
    let streams = ctx.rank() == 0 && !args.json;
    let stream = |piece: &str| if streams { print(piece) } else { Ok(()) };
    let most = args.max_tokens.min(config.context - prompt.len());
    if let Some((name, limit)) = config.cache_limit {
        ensure!(
            prompt.len() + most <= limit,
            "{name} is not supported in this model past its {limit} positions"
        );
    }
    stream(&args.prompt)?;

    let mut seen = BTreeSet::new();
    let mut stop = if most < args.max_tokens { "context_full" } else { "max_tokens" };
    let (mut tokens, mut text) = (Vec::new(), String::new());
    let (started, mut first_token) = (Instant::now(), None);
    while tokens.len() < most {
        let input = tokens.last().map_or(&prompt[..], std::slice::from_ref);
        seen.extend(input);
        // All ranks hold the same logits, so they choose the same token without a word.
        let token = config.decoding.choose(llama.next_logits(input)?, &seen)?;
        first_token.get_or_insert_with(Instant::now);
        tokens.push(token);
        if let Some(piece) = pieces.as_mut().map(|pieces| pieces.push(token)).transpose()? {
            stream(&piece)?;
            text += &piece;
        }
        if config.decoding.end_tokens.contains(&token) {
            stop = "end_token";
            break;
        }
    }
    let first_token = first_token.unwrap_or(started);
    let tokens_per_second =
        (tokens.len() > 1).then(|| (tokens.len() - 1) as f64 / first_token.elapsed().as_secs_f64());
    let flops = from_all(ctx, &ctx.flops().total())?.into_iter().sum();

    let Some(pieces) = pieces else { return Ok(()) };
    let rest = pieces.rest()?;
    stream(&format!("{rest}\n"))?;
    let report = Report {
        setup: Setup::new(ctx, args),
        prompt_tokens: prompt.len(),
        token_ids: &tokens,
        text: &(text + &rest),
        stop,
        prefill_seconds: (first_token - started).as_secs_f64(),
        tokens_per_second,
        flops,
    };
    if args.json {
        return print(&(serde_json::to_string(&report)? + "\n"));
    }
    report.summarise();
    Ok(())
}

impl Report<'_> {
    fn summarise(&self) {
        let Self { setup, prompt_tokens, prefill_seconds, stop, .. } = self;
        let rate = self.tokens_per_second.map_or(String::new(), |rate| format!(" at {rate:.1} tokens/s"));
        // The text is out, so a stderr that cannot be written is no failure.
        let _ = writeln!(
            io::stderr(),
            "{setup}: {prompt_tokens} prompt tokens in {prefill_seconds:.3} s, \
             {} new tokens{rate}, {:.2} GFLOP in linear layers; stopped by {stop}",
            self.token_ids.len(),
            self.flops as f64 / 1e9
        );
    }
}

/// Turns tokens into text as soon as they make whole characters.
struct Pieces<'a> {
    tokenizer: &'a Tokenizer,
    /// The tokens of the last piece, which the next one may depend on, and then those still pending.
    tokens: Vec<u32>,
    pending: usize,
    /// The text of the tokens before the pending ones.
    known: String,
}

impl<'a> Pieces<'a> {
    fn after(tokenizer: &'a Tokenizer, prompt: &[u32]) -> Result<Self> {
        Ok(Self { tokenizer, tokens: prompt.to_vec(), pending: 0, known: decode(tokenizer, prompt)? })
    }

    fn push(&mut self, token: u32) -> Result<String> {
        self.tokens.push(token);
        self.pending += 1;
        let piece = self.rest()?;
        if piece.is_empty() || piece.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        *self = Self::after(self.tokenizer, &self.tokens[self.tokens.len() - self.pending..])?;
        Ok(piece)
    }

    /// The text of the pending tokens, whole or not.
    fn rest(&self) -> Result<String> {
        match decode(self.tokenizer, &self.tokens)?.strip_prefix(&self.known) {
            Some(rest) => Ok(rest.to_owned()),
            // A broken byte sequence can spoil the text of the bytes before it.
            None => decode(self.tokenizer, &self.tokens[self.tokens.len() - self.pending..]),
        }
    }
}

fn decode(tokenizer: &Tokenizer, tokens: &[u32]) -> Result<String> {
    tokenizer.decode(tokens, true).map_err(Error::from_boxed)
}

fn encode_prompt(tokenizer: &Tokenizer, prompt: &str, config: &Config) -> Result<Vec<u32>> {
    let tokens = encode(tokenizer, prompt, config.vocab)?;
    let (count, context) = (tokens.len(), config.context);
    ensure!(count > 0, "the prompt has no tokens");
    ensure!(count < context, "the prompt's {count} tokens leave no room in the model's {context} positions");
    Ok(tokens)
}
