//! The command line.

use std::env;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use coc_core::limits::{MAX_RANKS, MAX_THREADS, MAX_TIMEOUT};
use coc_core::name_all;
use coc_ops::{Activation, Backend, DType, InputQuant, Op, Reduction, WeightLayout};
use serde::Serialize;
use serde_json::json;

use crate::keywords::{Keywords, float};
use crate::quantize::Quantize;
use crate::report::bad_input;
use crate::shape::Shapes;
use crate::sweep::timed_ops;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// Tensor-parallel linear layers: a matmul fused with its collective.
///
/// Alone, coc starts its ranks as processes; under torchrun, mpirun or srun it is one rank.
/// Exit status: 0 right; 1 wrong result or run-time failure; 2 bad usage or input; 3 unsupported.
#[derive(Parser)]
#[command(name = "coc", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Subcommand)]
pub enum Command {
    /// Check, then time, the fused ops and the plain collectives
    Bench(BenchArgs),
    /// Run a case file, and compare with its expected values
    Run(Box<RunArgs>),
    /// Run the conformance suite on this hardware
    Check(CheckArgs),
    /// Time each call's candidate plans, and save the fastest in the tuning cache
    Tune(SweepArgs),
    /// Show the backends, their devices and libraries, and why any is unavailable
    Info,
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct Common {
    #[arg(long, global = true, default_value_t, help = name_all(Backend::ALL, "or"))]
    pub backend: Backend,
    /// The number of ranks [default: the launcher's, the case file's, else 2]
    #[arg(long, global = true, value_parser = count::<MAX_RANKS>)]
    pub world_size: Option<usize>,
    /// fast or exact [default: fast; check runs both]
    #[arg(long, global = true)]
    pub reduction: Option<Reduction>,
    /// The CPU backend's threads for each rank [default: the cores, shared evenly]
    #[arg(long, global = true, value_parser = count::<MAX_THREADS>)]
    pub threads: Option<usize>,
    /// The seconds that a wait may see no progress [default: COC_TIMEOUT, else 60]
    #[arg(long, global = true, value_parser = seconds, value_name = "SECONDS")]
    timeout: Option<Duration>,
    /// Print one JSON object a line
    #[arg(long, global = true)]
    pub json: bool,
}

/// Which calls to make: one for each op, shape and dtype.
#[derive(Args)]
pub struct SweepArgs {
    /// A fused op or a plain collective; repeatable [default: the six fused ops]
    #[arg(long, value_parser = timed_op, value_delimiter = ',')]
    pub op: Vec<Op>,
    /// A rank's product, with M counting gathered rows, or a plain collective's MxN; an extent such as 1..512 doubles;
    /// repeatable [default: 8x2048x4096, 512x1024x2048]
    #[arg(long, value_name = "MxKxN", value_delimiter = ',')]
    pub shape: Vec<Shapes>,
    #[arg(long, default_value = "bf16", value_parser = float, value_delimiter = ',', help = name_all(DType::FLOATS, "or") + "; repeatable")]
    pub dtype: Vec<DType>,
    #[arg(long, default_value = "nk", help = name_all(WeightLayout::ALL, "or"))]
    pub weight_layout: WeightLayout,
    /// Prepare float weights, as quantised ones always are
    #[arg(long)]
    pub prepare: bool,
    /// The ranks that gather in the 2D op [default: the squarest grid]
    #[arg(long, value_parser = count::<MAX_RANKS>)]
    pub ag_dim: Option<usize>,
    /// The ranks that sum and scatter in the 2D op
    #[arg(long, value_parser = count::<MAX_RANKS>)]
    pub rs_dim: Option<usize>,
    /// Whether adjacent ranks gather in the 2D op
    #[arg(long, default_value = "true", default_missing_value = "true", num_args = 0..=1, action = clap::ArgAction::Set,
        value_parser = clap::builder::BoolishValueParser::new(), value_name = "BOOL", hide_possible_values = true)]
    pub inner_dim_is_ag: bool,
    #[command(flatten)]
    pub keywords: Keywords,
    #[command(flatten)]
    pub quantize: Quantize,
}

#[derive(Args)]
pub struct BenchArgs {
    /// The timed calls of each row [default: about a second's worth]
    #[arg(long)]
    pub iters: Option<NonZero<u64>>,
    /// Each rank's calls take turns with this many MiB of copies of the weight; 0 lets a cache keep it [default: more
    /// than the caches hold]
    #[arg(long, value_name = "MIB")]
    pub rotate: Option<u32>,
    #[command(flatten)]
    pub sweep: SweepArgs,
}

#[derive(Args)]
pub struct RunArgs {
    /// A safetensors file with each rank's tensors
    pub case: PathBuf,
    /// Write each rank's results to this safetensors file
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub metadata: MetadataArgs,
}

/// The case reader parses these, as it does the file's own. A field's name is its key there.
#[derive(Args, Serialize)]
#[command(next_help_heading = "Metadata that the file may lack")]
pub struct MetadataArgs {
    /// One of the six fused ops
    #[arg(long)]
    op: Option<String>,
    #[arg(long, help = name_all(WeightLayout::ALL, "or"))]
    weight_layout: Option<String>,
    #[arg(long, help = name_all(Activation::ALL, "or"))]
    activation: Option<String>,
    /// Whether a weight's outputs are gate features and then as many up features
    #[arg(long, default_missing_value = "true", num_args = 0..=1, require_equals = true, value_name = "BOOL")]
    gated: Option<String>,
    /// What the norm adds to the mean square
    #[arg(long, allow_hyphen_values = true)]
    norm_eps: Option<String>,
    /// What the norm adds to its weight
    #[arg(long, allow_hyphen_values = true)]
    norm_offset: Option<String>,
    /// Each rank's rows of a gather or scatter, with commas
    #[arg(long)]
    counts: Option<String>,
    #[arg(long, help = name_all(DType::FLOATS, "or"))]
    output_dtype: Option<String>,
    /// The output and input features that share a scale
    #[arg(long, value_name = "BN,BK")]
    block: Option<String>,
    /// 4 for int4 codes, which the file holds one to an int8
    #[arg(long)]
    bits: Option<String>,
    #[arg(long, help = name_all(InputQuant::ALL, "or"))]
    input_quant: Option<String>,
    /// Allow no tolerance
    #[arg(long, default_missing_value = "true", num_args = 0..=1, require_equals = true, value_name = "BOOL")]
    exact: Option<String>,
    /// Each rank's FLOPs, with commas
    #[arg(long)]
    expected_flops: Option<String>,
    /// The ranks that gather in the 2D op
    #[arg(long)]
    ag_dim: Option<String>,
    /// The ranks that sum and scatter in the 2D op
    #[arg(long)]
    rs_dim: Option<String>,
    /// Whether adjacent ranks gather in the 2D op
    #[arg(long, default_missing_value = "true", num_args = 0..=1, value_name = "BOOL")]
    inner_dim_is_ag: Option<String>,
}

#[derive(Args)]
pub struct CheckArgs {
    /// Run only the checks whose names contain this
    #[arg(long, value_name = "TEXT")]
    pub filter: Option<String>,
    /// Another seed gives other shapes and data
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

impl Common {
    /// The flag's timeout, else that of `COC_TIMEOUT`, else the default.
    pub fn timeout(&self) -> anyhow::Result<Duration> {
        match (self.timeout, env::var_os("COC_TIMEOUT").filter(|text| !text.is_empty())) {
            (Some(timeout), _) => Ok(timeout),
            (None, Some(text)) => seconds(text.to_string_lossy().trim())
                .map_err(|reason| bad_input(format!("COC_TIMEOUT is {text:?}: {reason}"))),
            (None, None) => Ok(DEFAULT_TIMEOUT),
        }
    }
}

impl MetadataArgs {
    /// The keys and values of the flags that were given.
    pub fn pairs(&self) -> Vec<(String, String)> {
        let flags = json!(self).as_object().cloned().unwrap_or_default();
        flags.into_iter().filter_map(|(key, value)| Some((key, value.as_str()?.to_owned()))).collect()
    }
}

fn count<const MAX: usize>(text: &str) -> Result<usize, String> {
    text.parse()
        .ok()
        .filter(|count| (1..=MAX).contains(count))
        .ok_or(format!("expected a whole number from 1 to {MAX}"))
}

fn seconds(text: &str) -> Result<Duration, String> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = duration.filter(|duration| !duration.is_zero() && *duration <= MAX_TIMEOUT);
    duration.ok_or(format!("expected seconds above 0 and at most {}", MAX_TIMEOUT.as_secs()))
}

fn timed_op(text: &str) -> Result<Op, String> {
    let op = text.replace('-', "_").parse().ok().filter(|op| timed_ops().any(|timed| timed == *op));
    op.ok_or(format!("expected {}", name_all(timed_ops(), "or")))
}
