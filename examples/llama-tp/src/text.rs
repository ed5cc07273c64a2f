//! Text on its way in and out, which only rank 0 handles.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context as _, Error, Result, bail};
use coc_ops::Context;
use serde::Serialize;
use tokenizers::Tokenizer;

pub fn read_tokenizer(path: &Path) -> Result<Tokenizer> {
    let tokenizer = Tokenizer::from_file(path).map_err(Error::from_boxed);
    let mut tokenizer = tokenizer.with_context(|| format!("cannot read {}", path.display()))?;
    // Some files keep these from training, and they would change the prompt.
    tokenizer.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
    Ok(tokenizer)
}

pub fn encode(tokenizer: &Tokenizer, text: &str, vocab: usize) -> Result<Vec<u32>> {
    let tokens = tokenizer.encode(text, true).map_err(Error::from_boxed)?.get_ids().to_vec();
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocab) {
        bail!("the tokenizer gives token {token}, but the model has only {vocab}");
    }
    Ok(tokens)
}

/// Every rank's `value`, in rank order.
pub fn from_all<T: Serialize + serde::de::DeserializeOwned>(ctx: &Context, value: &T) -> Result<Vec<T>> {
    let all = ctx.all_gather_bytes(&serde_json::to_vec(value)?)?;
    all.iter().map(|bytes| Ok(serde_json::from_slice(bytes)?)).collect()
}

pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).context("cannot write to stdout")
}
