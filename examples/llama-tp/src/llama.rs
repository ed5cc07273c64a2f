//! One rank's part of the model. Heads, MLP features and the vocabulary are sharded; norms are whole.
//!
//! A layer is four calls. Each sum adds to the residual and applies the norm that comes next, so the embedding's
//! applies the first layer's norm, and the last layer's the final one.

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use candle_core::Tensor;
use coc_ops::layers::Heads;
use coc_ops::{Context, DType, Op, row_block};

use crate::adapter::{Linear, Norm, Rank};
use crate::attention::{Attention, Positions};
use crate::config::Config;
use crate::quantise::Quantise;
use crate::shards::Shards;

/// A longer prompt takes several passes, which bounds the memory of attention's scores.
const MAX_ROWS: usize = 256;

pub struct Llama<'a> {
    rank: Rank,
    config: &'a Config,
    /// The float weights' type. What only a linear layer reads has it too, since that would round to it anyway.
    dtype: DType,
    /// The type in which candle computes attention.
    attention_dtype: DType,
    /// The tokens whose rows of the embedding and of the head this rank holds.
    tokens: Range<usize>,
    embedding: Tensor,
    first_norm: Norm,
    layers: Vec<Layer>,
    head: Linear,
    /// The residual stream. Only coc-ops touches it, and it never travels, so it is f32 on any device.
    residual: coc_ops::Tensor,
    /// What the residual is when a pass begins.
    zeros: coc_ops::Tensor,
    position: usize,
}

struct Layer {
    qkv: Linear,
    attention: Attention,
    output: Linear,
    mlp_norm: Norm,
    gate_up: Linear,
    down: Linear,
    next_norm: Norm,
}

impl<'a> Llama<'a> {
    /// Collective: reads this rank's shards of `checkpoint`.
    pub fn load(
        ctx: &Context,
        config: &'a Config,
        checkpoint: &Path,
        dtype: DType,
        quantise: Option<Quantise>,
    ) -> Result<Self> {
        let rank = Rank::new(ctx.clone())?;
        let shards = Shards::open(checkpoint, &rank, dtype, quantise)?;
        let &Config { vocab, hidden, intermediate, heads, kv_heads, head_dim, .. } = config;
        let tokens = row_block(vocab, ctx.size(), ctx.rank());
        let all = Heads::new(heads, kv_heads, head_dim)?;
        let own = all.shard(ctx.size(), ctx.rank());
        let (queries, keys) = (all.query_features().len(), all.kv_features().len());

        // As in transformers, a tied pair may be stored under either name, and if both are stored both count.
        let names = ["model.embed_tokens", "lm_head"];
        let [embedding_name, head_name] = match names.map(|name| shards.has(name)) {
            [true, false] if config.tied_head => [names[0]; 2],
            [false, true] if config.tied_head => [names[1]; 2],
            _ => names,
        };
        let by_token = |name: &str| (name.to_owned(), vocab, tokens.clone());
        let embedding = shards.embedding(by_token(embedding_name), hidden)?;
        let head =
            shards.head(by_token(head_name), hidden, (head_name == embedding_name).then_some(&embedding))?;
        // On the CPU candle emulates 16-bit arithmetic one element at a time, and has no bf16 matmul.
        let attention_dtype = if rank.device().is_cpu() { DType::F32 } else { dtype };
        let norm = |name: &str| shards.norm(name, hidden, config.norm_eps);
        let norm_before = |index: usize| match index < config.layers {
            true => norm(&format!("model.layers.{index}.input_layernorm")),
            false => norm("model.norm"),
        };

        let layer = |index: usize| {
            let name = |part: &str| format!("model.layers.{index}.{part}");
            let qkv = [
                (name("self_attn.q_proj"), queries, own.query_features()),
                (name("self_attn.k_proj"), keys, own.kv_features()),
                (name("self_attn.v_proj"), keys, own.kv_features()),
            ];
            let features = shards.input_shard(&name("mlp.down_proj"), [hidden, intermediate])?;
            let gate_up =
                ["mlp.gate_proj", "mlp.up_proj"].map(|part| (name(part), intermediate, features.clone()));
            let narrowing = |part, all, own, bias| shards.by_inputs(&name(part), [hidden, all], own, bias);
            anyhow::Ok(Layer {
                qkv: shards.by_outputs(&qkv, hidden, config.qkv_bias)?,
                attention: Attention::new(own, config.windows[index]),
                output: narrowing("self_attn.o_proj", queries, own.query_features(), config.output_bias)?,
                mlp_norm: norm(&name("post_attention_layernorm"))?,
                gate_up: Linear {
                    activation: config.activation,
                    gated: true,
                    ..shards.by_outputs(&gate_up, hidden, config.mlp_bias)?
                },
                down: narrowing("mlp.down_proj", intermediate, features.clone(), config.mlp_bias)?,
                next_norm: norm_before(index + 1)?,
            })
        };
        let surplus = shards.has(&format!("model.layers.{}.input_layernorm", config.layers));
        ensure!(!surplus, "the checkpoint has more than the {} layers of config.json", config.layers);
        let (first_norm, layers) = (norm_before(0)?, (0..config.layers).map(layer).collect::<Result<_>>()?);
        let (residual, zeros) =
            (ctx.zeros(DType::F32, &[MAX_ROWS, hidden])?, ctx.zeros(DType::F32, &[MAX_ROWS, hidden])?);
        let llama = Self {
            rank,
            config,
            dtype,
            attention_dtype,
            tokens,
            embedding,
            first_norm,
            layers,
            head,
            residual,
            zeros,
            position: 0,
        };
        llama.reserve()?;
        ctx.barrier()?;
        Ok(llama)
    }

    /// Collective: prepares each call of a pass. Layers may be quantised differently.
    fn reserve(&self) -> Result<()> {
        let (rank, residual) = (&self.rank, self.residual.view());
        rank.reserve_sum(self.dtype, None, residual, &self.first_norm)?;
        for layer in &self.layers {
            rank.reserve_matmul(self.dtype, &layer.qkv, self.attention_dtype, MAX_ROWS)?;
            rank.reserve_sum(self.dtype, Some(&layer.output), residual, &layer.mlp_norm)?;
            rank.reserve_matmul(self.dtype, &layer.gate_up, self.dtype, MAX_ROWS)?;
            rank.reserve_sum(self.dtype, Some(&layer.down), residual, &layer.next_norm)?;
        }
        rank.reserve_matmul(self.dtype, &self.head, DType::F32, 1)?;
        Ok(rank.context().reserve_collective(Op::AllGatherColumns, DType::F32, 1, self.config.vocab)?)
    }

    /// Collective: appends `tokens` to the sequence, and returns the logits of the token after them.
    pub fn next_logits(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let (earlier, last) = tokens.split_at(tokens.len().saturating_sub(1) / MAX_ROWS * MAX_ROWS);
        for chunk in earlier.chunks(MAX_ROWS) {
            self.pass(chunk)?;
        }
        let normed = self.pass(last)?.narrow(0, last.len() - 1, 1)?;
        self.logits(&normed)
    }

    /// Collective: appends `tokens` to the sequence, and hands `take` the logits of the token after each.
    pub fn each_logits(&mut self, tokens: &[u32], mut take: impl FnMut(&[f32])) -> Result<()> {
        for chunk in tokens.chunks(MAX_ROWS) {
            let normed = self.pass(chunk)?;
            self.logits(&normed)?.chunks(self.config.vocab).for_each(&mut take);
        }
        Ok(())
    }

    /// Forgets the sequence.
    pub fn restart(&mut self) {
        self.position = 0;
        self.layers.iter_mut().for_each(|layer| layer.attention.restart());
    }

    /// Those of each row of `normed`, one after the other.
    fn logits(&self, normed: &Tensor) -> Result<Vec<f32>> {
        let own = self.rank.matmul(normed, &self.head, DType::F32)?;
        let logits = self.rank.all_gather_columns(&own, self.config.vocab)?.flatten_all()?.to_vec1()?;
        // A device that was freed from a failed collective leaves meaningless numbers.
        self.rank.context().status()?;
        Ok(logits)
    }

    /// The final norm's output for `tokens`.
    fn pass(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let (rank, embedded) = (&self.rank, self.embed(tokens)?);
        let positions = self.position..self.position + tokens.len();
        let at = Positions::new(self.config, positions, self.attention_dtype.name().parse()?, rank.device())?;
        let mut residual = self.residual.view_mut().slice_rows(0..tokens.len())?;
        rank.context().copy(self.zeros.view().slice_rows(0..tokens.len())?, residual.reborrow())?;

        let mut normed = rank.all_reduce(&embedded, residual.reborrow(), &self.first_norm)?;
        for layer in &mut self.layers {
            let qkv = rank.matmul(&normed, &layer.qkv, self.attention_dtype)?;
            // With a quantised weight the input sets the dtype of the call, and so of its output.
            let attended = layer.attention.forward(&qkv, &at)?.to_dtype(normed.dtype())?;
            normed =
                rank.matmul_all_reduce(&attended, &layer.output, residual.reborrow(), &layer.mlp_norm)?;
            let gated = rank.matmul(&normed, &layer.gate_up, self.dtype)?;
            normed = rank.matmul_all_reduce(&gated, &layer.down, residual.reborrow(), &layer.next_norm)?;
        }
        self.position += tokens.len();
        Ok(normed)
    }

    /// The rows of this rank's own tokens, and zeros for the others, so that the ranks' sum is exact.
    fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        let zeros = Tensor::zeros((1, self.config.hidden), self.embedding.dtype(), self.rank.device())?;
        let row = |&token: &u32| match self.tokens.contains(&(token as usize)) {
            true => self.embedding.narrow(0, token as usize - self.tokens.start, 1),
            false => Ok(zeros.clone()),
        };
        let rows = tokens.iter().map(row).collect::<Result<Vec<_>, _>>()?;
        Ok(Tensor::cat(&rows, 0)?)
    }
}
