//! Tensor-parallel text generation for Llama-family checkpoints: coc-ops computes every linear layer, gate,
//! residual add and norm on candle's tensors, and the engine only rotary embedding and attention.

mod adapter;
mod attention;
mod config;
mod decoding;
mod embedding;
mod generate;
mod launch;
mod llama;
mod perplexity;
mod quantise;
mod rope;
mod shards;
mod text;
mod windows;

use std::fmt;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};
use coc_ops::layers::Checkpoint;
use coc_ops::{Backend, Context, DType, Domain};
use model_hub::Model;
use serde::Serialize;

use config::Config;
use quantise::Quantise;

/// It puts weights on huge pages, which stream faster, and makes candle's many small allocations cheaper.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Long, because ranks may read their shards at very different speeds. A dead rank shows at once anyway.
const TIMEOUT: Duration = Duration::from_secs(600);

/// Generates text greedily from a Llama-family checkpoint that is sharded over several ranks.
///
/// Alone, it starts its ranks as processes. Under torchrun, mpirun or srun it is one rank.
#[derive(Parser)]
struct Args {
    /// A name on the Hugging Face Hub, or a folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The number of ranks [default: the launcher's, else 2]
    #[arg(long, value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    world_size: Option<usize>,
    /// auto, cpu or cuda
    #[arg(long, default_value_t = Backend::Auto)]
    backend: Backend,
    /// The type of float weights, to which the linear layers' inputs are rounded: f16, bf16 or f32
    #[arg(long, default_value_t = DType::BF16)]
    dtype: DType,
    /// Quantise a float checkpoint's linear layers as they are loaded
    #[arg(long)]
    quantize: Option<Quantise>,
    /// Print the model's perplexity on this text instead of generating
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "max_tokens"])]
    perplexity: Option<PathBuf>,
    /// The text to continue, used as given: no chat template is applied
    #[arg(long, default_value = "The three laws of motion are", allow_hyphen_values = true)]
    prompt: String,
    /// The most new tokens; an end token stops sooner
    #[arg(long, default_value_t = 64)]
    max_tokens: usize,
    /// Print one line of JSON instead of streaming the text
    #[arg(long)]
    json: bool,
}

/// What ran, with which each report starts.
#[derive(Serialize)]
struct Setup<'a> {
    model: &'a str,
    backend: String,
    world_size: usize,
    dtype: String,
    quantize: Option<Quantise>,
}

impl<'a> Setup<'a> {
    fn new(ctx: &Context, args: &'a Args) -> Self {
        let (backend, dtype) = (ctx.backend().to_string(), args.dtype.to_string());
        Self { model: &args.model, backend, world_size: ctx.size(), dtype, quantize: args.quantize }
    }
}

impl fmt::Display for Setup<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {}, {}", self.world_size, self.backend, self.dtype)?;
        let weights = self.quantize.and_then(|quantise| quantise.to_possible_value());
        weights.map_or(Ok(()), |weights| write!(f, " with {} weights", weights.get_name()))
    }
}

/// A model's files, all on this host.
struct Files {
    config: Config,
    tokenizer: PathBuf,
    weights: PathBuf,
}

impl Files {
    /// Refuses what cannot run on `size` ranks before it downloads any weights.
    fn fetch(args: &Args, size: usize) -> Result<Self> {
        let name = &args.model;
        let model = Model::find(name)?;
        let (config, generation) =
            (model.file("config.json")?, model.optional_file("generation_config.json")?);
        let config = Config::read(&config, generation.as_deref())?;
        let heads = config.heads;
        ensure!(size <= heads, "{name} has {heads} attention heads, too few for {size} ranks");
        let is_twice = config.is_quantised && args.quantize.is_some();
        ensure!(!is_twice, "--quantize needs float weights, but {name} is quantised already");
        let (tokenizer, weights) = (model.file("tokenizer.json")?, model.weights()?);
        // The tools of GPTQ and AWQ may keep their settings in a file of their own, which `Checkpoint` looks for.
        if Checkpoint::open(&weights)?.names().any(|name| name.ends_with(".qweight")) {
            model.optional_file("quantize_config.json")?;
            model.optional_file("quant_config.json")?;
        }
        Ok(Self { config, tokenizer, weights })
    }
}

fn main() -> ExitCode {
    // The cores belong to coc-ops and to attention: candle's work is too small to share out.
    for name in ["RAYON_NUM_THREADS", "CANDLE_NUM_THREADS"] {
        // SAFETY: no other thread exists yet.
        unsafe { std::env::set_var(name, "1") };
    }
    // With SIGCHLD left ignored by a parent, the ranks' exit statuses would be lost. With SIGXFSZ ignored, a
    // write past `ulimit -f` is an error that we can name.
    // SAFETY: neither call installs a handler.
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
    let Err(error) = run(&Args::parse()) else { return ExitCode::SUCCESS };
    // One write, so that the ranks' lines do not mix.
    let _ = io::stderr().write_all(format!("llama-tp: {error:#}\n").as_bytes());
    ExitCode::FAILURE
}

fn run(args: &Args) -> Result<()> {
    let backend = match args.backend {
        Backend::Cpu => Backend::Cpu,
        Backend::Auto if !cfg!(feature = "cuda") => Backend::Cpu,
        asked @ (Backend::Auto | Backend::Cuda) if cfg!(feature = "cuda") => asked,
        Backend::Cuda => bail!("the cuda backend needs a build with --features cuda"),
        other => bail!("candle has no tensors for the {other} backend"),
    };
    let Some(domain) = Domain::from_launcher()? else {
        let size = args.world_size.unwrap_or(2);
        Files::fetch(args, size)?;
        return launch::run_ranks(size);
    };
    let (rank, size) = (domain.rank(), domain.size());
    let asked = args.world_size.unwrap_or(size);
    ensure!(asked == size, "--world-size is {asked}, but the launcher started {size} ranks");

    // A rank that lacks the files still joins, to tell the others.
    let files = Files::fetch(args, size);
    let ctx = Context::builder().backend(backend).timeout(TIMEOUT).bind_to_numa(true).join(domain)?;
    if let Some(binding) = ctx.numa_binding() {
        let _ = io::stderr().write_all(format!("llama-tp: rank {rank}: {binding}\n").as_bytes());
    }
    // Attention takes turns with coc-ops on the rank's cores. On a pool's own thread, a small loop wakes no other.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(ctx.threads()).use_current_thread().build()?;
    let result = pool.install(|| match &args.perplexity {
        Some(text) => perplexity::run(&ctx, args, &files?, text),
        None => generate::run(&ctx, args, &files?),
    });
    result.inspect_err(|error| ctx.abort(&format!("{error:#}"))).with_context(|| format!("rank {rank}"))
}
