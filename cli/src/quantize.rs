//! The flags that give every call of `bench` and `tune` a quantised weight.

use std::fmt;

use anyhow::Result;
use clap::Args;
use coc_conformance::quant::QuantOptions;
use coc_core::limits::MAX_EXTENT;
use coc_core::name_all;
use coc_core::quant::Codes;
use coc_ops::InputQuant;
use serde_json::{Value, json};

use crate::report::bad_input;

/// The groups of most int4 checkpoints.
const INT4_BLOCK: (usize, usize) = (1, 128);

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Quantised weights")]
pub struct Quantize {
    /// Use random int8, fp8 or int4 codes; --dtype is then the input's
    #[arg(id = "quantize", long, value_parser = codes, value_name = "CODES")]
    pub codes: Option<Codes>,
    /// The output and input features that share a scale [default: one for each output; 1,128 for int4]
    #[arg(long, requires = "quantize", value_parser = block, value_name = "BN,BK")]
    block: Option<(usize, usize)>,
    /// Give each scale a zero point
    #[arg(long, requires = "quantize")]
    pub zero_point: bool,
    /// Quantise the input too, to int8 or fp8
    #[arg(long, requires = "quantize", value_name = "CODES")]
    input_quant: Option<InputQuant>,
    /// Quantise the whole input with one given scale
    #[arg(long, requires = "input_quant")]
    pub static_input: bool,
}

impl Quantize {
    /// What `prepare` is told.
    pub fn options(&self) -> QuantOptions {
        let is_int4 = self.codes == Some(Codes::Int4);
        let block = self.block.or(is_int4.then_some(INT4_BLOCK));
        QuantOptions { block, bits: is_int4.then_some(4), input_quant: self.input_quant }
    }

    /// The rows and columns of the scales of a weight with `k` input and `n` output features.
    pub fn scale_extents(&self, k: usize, n: usize) -> (usize, usize) {
        self.options().block.map_or((n, 1), |(rows, cols)| (n.div_ceil(rows), k.div_ceil(cols)))
    }

    /// Refuses flags that contradict each other.
    pub fn check(&self) -> Result<()> {
        if self.zero_point && self.codes == Some(Codes::Fp8) {
            return Err(bad_input("--zero-point needs int8 or int4 codes: an fp8 weight has none"));
        }
        Ok(())
    }

    /// Its fields in the JSON of a row.
    pub fn json(&self) -> Value {
        json!({
            "quantize": self.codes.map(|codes| codes.to_string()),
            "block": self.options().block,
            "zero_point": self.zero_point,
            "input_quant": self.input_quant.map(InputQuant::name),
            "static_input": self.static_input,
        })
    }
}

/// The format in words, or nothing for floats.
impl fmt::Display for Quantize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(codes) = self.codes else { return Ok(()) };
        match self.options().block {
            None => write!(f, "{codes} weights per channel"),
            Some((1, group)) => write!(f, "{codes} weights in groups of {group}"),
            Some((rows, cols)) => write!(f, "{codes} weights in blocks of {rows}x{cols}"),
        }?;
        f.write_str(if self.zero_point { " with zero points" } else { "" })?;
        let kind = if self.static_input { "static" } else { "dynamic" };
        self.input_quant.map_or(Ok(()), |codes| write!(f, " and {kind} {codes} inputs"))
    }
}

fn codes(text: &str) -> Result<Codes, String> {
    let all = [Codes::Int8, Codes::Fp8, Codes::Int4];
    let named = all.into_iter().find(|codes| codes.to_string().eq_ignore_ascii_case(text));
    named.ok_or_else(|| format!("expected {}", name_all(all, "or")))
}

fn block(text: &str) -> Result<(usize, usize), String> {
    let extent = |text: &str| text.trim().parse().ok().filter(|extent| (1..=MAX_EXTENT).contains(extent));
    let block = text.split_once([',', 'x']).and_then(|(rows, cols)| extent(rows).zip(extent(cols)));
    block.ok_or(format!("expected two whole numbers from 1 to {MAX_EXTENT}, such as 1,128"))
}
