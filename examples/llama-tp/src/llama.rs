//! One rank's part of the model. Heads, MLP features and the vocabulary are sharded; norms are whole.
//!
//! A layer is four calls. Each sum adds to the residual and applies the norm that comes next, so the embedding's
//! applies the first layer's norm, and the last layer's the final one.

use std::path::Path;

use anyhow::{Result, ensure};
use candle_core::Tensor;
use coc_ops::layers::Heads;
use coc_ops::{Context, DType, Op, row_block};
use fearless_simd::Level;

use crate::adapter::{Linear, Norm, Rank};
use crate::attention::{Attention, CpuAttention, DeviceAttention};
use crate::config::Config;
use crate::embedding::Embedding;
use crate::quantise::Quantise;
use crate::shards::Shards;

/// A longer prompt takes several passes, which bounds the memory of their intermediate results.
const MAX_ROWS: usize = 256;

pub struct Llama<'a> {
    rank: Rank,
    config: &'a Config,
    /// The float weights' type. What only a linear layer reads has it too, since that would round to it anyway.
    dtype: DType,
    /// The type in which attention takes its input.
    attention_dtype: DType,
    attention: Box<dyn Attention + 'a>,
    embedding: Embedding,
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
        let head =
            shards.head((head_name.to_owned(), vocab, row_block(vocab, ctx.size(), ctx.rank())), hidden)?;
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
        let embedding = shards.into_embedding(embedding_name, [vocab, hidden])?;
        let (attention, attention_dtype): (Box<dyn Attention>, _) = match rank.device().is_cpu() {
            true => {
                (Box::new(CpuAttention::new(config, own, Level::new(), dtype != DType::F32)?), DType::F32)
            }
            false => (
                Box::new(DeviceAttention::new(config, own, dtype.name().parse()?, rank.device().clone())),
                dtype,
            ),
        };
        let (residual, zeros) =
            (ctx.zeros(DType::F32, &[MAX_ROWS, hidden])?, ctx.zeros(DType::F32, &[MAX_ROWS, hidden])?);
        let mut llama = Self {
            rank,
            config,
            dtype,
            attention_dtype,
            attention,
            embedding,
            first_norm,
            layers,
            head,
            residual,
            zeros,
            position: 0,
        };
        llama.reserve()?;
        llama.warm_up()?;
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

    /// Collective: a full pass through the first layer alone, so that the first prompt takes few page faults.
    fn warm_up(&mut self) -> Result<()> {
        let later = self.layers.split_off(1);
        let normed = self.pass(&[0; MAX_ROWS], MAX_ROWS)?;
        self.logits(&normed.narrow(0, 0, 1)?)?;
        self.layers.extend(later);
        self.restart();
        self.rank.context().reset_flops();
        Ok(())
    }

    /// Collective: appends `tokens` to the sequence, and returns the logits of the token after them.
    pub fn next_logits(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let (earlier, last) = tokens.split_at(tokens.len().saturating_sub(1) / MAX_ROWS * MAX_ROWS);
        for chunk in earlier.chunks(MAX_ROWS) {
            self.pass(chunk, 1)?;
        }
        let normed = self.pass(last, 1)?;
        self.logits(&normed)
    }

    /// Collective: appends `tokens` to the sequence, and hands `take` the logits of the token after each.
    pub fn each_logits(&mut self, tokens: &[u32], mut take: impl FnMut(&[f32])) -> Result<()> {
        for chunk in tokens.chunks(MAX_ROWS) {
            let normed = self.pass(chunk, chunk.len())?;
            self.logits(&normed)?.chunks(self.config.vocab).for_each(&mut take);
        }
        Ok(())
    }

    /// Forgets the sequence.
    pub fn restart(&mut self) {
        self.position = 0;
    }

    /// Those of each row of `normed`, one after the other.
    fn logits(&self, normed: &Tensor) -> Result<Vec<f32>> {
        let own = self.rank.matmul(normed, &self.head, DType::F32)?;
        let logits = self.rank.all_gather_columns(&own, self.config.vocab)?.flatten_all()?.to_vec1()?;
        // A device that was freed from a failed collective leaves meaningless numbers.
        self.rank.context().status()?;
        Ok(logits)
    }

    /// The final norm's output for the last `outputs` of `tokens`.
    fn pass(&mut self, tokens: &[u32], outputs: usize) -> Result<Tensor> {
        let (rank, rows) = (&self.rank, tokens.len());
        let embedded = self.embedding.rows(rank, tokens)?;
        self.attention.begin(self.position..self.position + rows)?;
        let mut residual = self.residual.view_mut().slice_rows(0..rows)?;
        rank.context().copy(self.zeros.view().slice_rows(0..rows)?, residual.reborrow())?;

        let mut normed = rank.all_reduce(&embedded, residual.reborrow(), &self.first_norm)?;
        for (index, layer) in self.layers.iter().enumerate() {
            // Of the last layer, later tokens need only the keys and values.
            let kept = if index + 1 == self.layers.len() { outputs } else { rows };
            let mut residual = residual.reborrow().slice_rows(rows - kept..rows)?;
            let qkv = rank.matmul(&normed, &layer.qkv, self.attention_dtype)?;
            // With a quantised weight the input sets the dtype of the call, and so of its output.
            let attended = self.attention.forward(index, &qkv, kept)?.to_dtype(normed.dtype())?;
            normed =
                rank.matmul_all_reduce(&attended, &layer.output, residual.reborrow(), &layer.mlp_norm)?;
            let gated = rank.matmul(&normed, &layer.gate_up, self.dtype)?;
            normed = rank.matmul_all_reduce(&gated, &layer.down, residual, &layer.next_norm)?;
        }
        self.position += rows;
        Ok(normed)
    }
}
