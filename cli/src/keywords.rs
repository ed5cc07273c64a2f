//! The flags that add to every call of `bench` and `tune`: a gate, a residual, a norm, counts and f32 operands.

use std::fmt;

use anyhow::Result;
use clap::Args;
use clap::builder::RangedU64ValueParser;
use coc_core::limits::MAX_EXTENT;
use coc_core::{Need, NormOptions, Role, name_all};
use coc_ops::{Activation, DType, Op};
use serde_json::{Value, json};

use crate::report::bad_input;
use crate::sweep::timed_ops;

#[derive(Args, Clone)]
#[command(next_help_heading = "Keywords of every call; without --op they pick the ops that take them")]
pub struct Keywords {
    /// Compute silu(gate) * up; N counts both halves
    #[arg(long)]
    pub gated: bool,
    /// Add the result to a residual
    #[arg(long)]
    pub residual: bool,
    /// Apply an RMSNorm last
    #[arg(long)]
    norm: bool,
    /// What the norm adds to the mean square
    #[arg(long, requires = "norm", default_value = "1e-6", value_parser = eps, allow_hyphen_values = true)]
    norm_eps: f64,
    /// What the norm adds to its weight; Gemma's is 1
    #[arg(long, requires = "norm", default_value = "0", value_parser = finite, allow_hyphen_values = true)]
    norm_offset: f64,
    /// Each rank's rows of a gather or scatter, with commas; they add up to M
    #[arg(long, value_delimiter = ',', action = clap::ArgAction::Set,
        value_parser = RangedU64ValueParser::<usize>::new().range(..=MAX_EXTENT as u64))]
    pub counts: Option<Vec<usize>>,
    /// f32 beside a 16-bit weight [default: --dtype]
    #[arg(long, conflicts_with = "quantize", value_parser = float, value_name = "DTYPE")]
    input_dtype: Option<DType>,
    /// The same for the output
    #[arg(long, value_parser = float, value_name = "DTYPE")]
    output_dtype: Option<DType>,
    /// The same for the residual
    #[arg(long, requires = "residual", value_parser = float, value_name = "DTYPE")]
    residual_dtype: Option<DType>,
}

impl Keywords {
    pub fn activation(&self) -> Activation {
        if self.gated { Activation::Silu } else { Activation::None }
    }

    pub fn norm(&self) -> Option<NormOptions> {
        self.norm.then(|| NormOptions::new(self.norm_eps as f32, self.norm_offset as f32))
    }

    /// The M that the counts add up to.
    pub fn counted_rows(&self) -> Option<usize> {
        self.counts.as_ref().map(|counts| counts.iter().sum())
    }

    /// The dtype of the operand in `role`, beside a weight of `weight`.
    pub fn dtype_of(&self, role: Role, weight: DType) -> DType {
        let role = if role == Role::Gathered { Role::Input } else { role };
        self.dtypes().find(|&(stated, _)| stated == role).map_or(weight, |(_, dtype)| dtype)
    }

    /// The ops that were `named`, which must take all the keywords; or, if none was, all fused ones that do.
    pub fn ops(&self, named: &[Op]) -> Result<Vec<Op>> {
        let flags = [
            ("--gated", self.gated, Op::takes_gate as fn(Op) -> bool),
            ("--residual", self.residual, |op| Role::Residual.need(op) != Need::Never),
            ("--norm", self.norm, |op| Role::NormWeight.need(op) != Need::Never),
            ("--counts", self.counts.is_some(), |op| op.takes_counts() && op != Op::AllGatherColumns),
            ("--input-dtype", self.input_dtype.is_some(), Op::has_matmul),
            ("--output-dtype", self.output_dtype.is_some(), |op| op.has_matmul() || op.sums()),
        ];
        let given = flags.iter().filter(|(_, is_given, _)| *is_given);
        let mut ops = if named.is_empty() { &Op::FUSED } else { named }.to_vec();
        for (flag, _, takes) in given.clone() {
            if let Some(op) = named.iter().find(|&&op| !takes(op)) {
                let takers = name_all(timed_ops().filter(|&op| takes(op)), "and");
                return Err(bad_input(format!("{op} does not take {flag}: only {takers} do")));
            }
            ops.retain(|&op| takes(op));
        }
        if ops.is_empty() {
            return Err(bad_input(format!(
                "no op takes {} together",
                name_all(given.map(|flag| flag.0), "and")
            )));
        }
        Ok(ops)
    }

    /// Refuses what does not fit a product of `m` rows and `n` columns in `dtype` on `size` ranks.
    pub fn check(&self, (m, n): (usize, usize), dtype: DType, size: usize) -> Result<()> {
        let misfit = self.dtypes().find(|&(_, stated)| stated != dtype && stated != DType::F32);
        let fault = match (misfit, self.counts.as_ref().zip(self.counted_rows())) {
            (Some((role, stated)), _) => {
                format!("--{role}-dtype is {stated}, but must be that of --dtype or f32")
            }
            (_, Some((counts, _))) if counts.len() != size => {
                format!("--counts needs an entry for each of the {size} ranks, but has {}", counts.len())
            }
            (_, Some((_, rows))) if rows != m => format!("--counts adds up to {rows}, but M is {m}"),
            _ if self.gated && !n.is_multiple_of(2) => format!("--gated needs an even N, not {n}"),
            _ => return Ok(()),
        };
        Err(bad_input(fault))
    }

    /// Its fields in the JSON of a row whose weight is of `weight`.
    pub fn json(&self, weight: DType) -> Value {
        let name = |role| self.dtype_of(role, weight).name();
        json!({
            "gated": self.gated,
            "residual": self.residual,
            "norm": self.norm,
            "norm_eps": self.norm.then_some(self.norm_eps),
            "norm_offset": self.norm.then_some(self.norm_offset),
            "counts": self.counts,
            "input_dtype": name(Role::Input),
            "output_dtype": name(Role::Output),
            "residual_dtype": self.residual.then(|| name(Role::Residual)),
        })
    }

    /// The dtypes that were stated.
    fn dtypes(&self) -> impl Iterator<Item = (Role, DType)> {
        let all = [
            (Role::Input, self.input_dtype),
            (Role::Output, self.output_dtype),
            (Role::Residual, self.residual_dtype),
        ];
        all.into_iter().filter_map(|(role, dtype)| Some((role, dtype?)))
    }
}

/// " with" and the keywords, or nothing if there are none.
impl fmt::Display for Keywords {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = [
            self.gated.then(|| "gated".to_owned()),
            self.residual.then(|| "residual".to_owned()),
            self.norm.then(|| format!("norm (eps {:?}, offset {})", self.norm_eps, self.norm_offset)),
            self.counts.as_ref().map(|counts| format!("counts {counts:?}")),
        ];
        let dtypes = self.dtypes().map(|(role, dtype)| format!("{dtype} {role}"));
        let words: Vec<_> = words.into_iter().flatten().chain(dtypes).collect();
        if words.is_empty() { Ok(()) } else { write!(f, " with {}", words.join(", ")) }
    }
}

/// A dtype that the library computes on.
pub fn float(text: &str) -> Result<DType, String> {
    let dtype = text.parse().ok().filter(|dtype| DType::FLOATS.contains(dtype));
    dtype.ok_or_else(|| format!("expected {}", name_all(DType::FLOATS, "or")))
}

fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&value: &f64| (value as f32).is_finite()).ok_or("expected a finite f32")
}

fn eps(text: &str) -> Result<f64, &'static str> {
    finite(text).ok().filter(|&eps| eps >= 0.0).ok_or("expected a finite f32 that is not negative")
}
