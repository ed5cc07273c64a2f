//! One rank's part of the model. Heads, MLP features and the vocabulary are sharded; norms are whole.

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use candle_core::{DType, Tensor};
use candle_nn::ops::rms_norm;
use coc_ops::layers::Heads;
use coc_ops::{Context, Op, row_block};

use crate::adapter::{Linear, Rank};
use crate::attention::{Attention, Positions};
use crate::config::Config;
use crate::shards::Shards;

/// A longer prompt takes several passes, which bounds the memory of attention's scores.
const MAX_ROWS: usize = 256;

pub struct Llama<'a> {
    rank: Rank,
    config: &'a Config,
    /// The type of everything between the linear layers.
    working_dtype: DType,
    /// The tokens whose rows of the embedding and of the head this rank holds.
    tokens: Range<usize>,
    embedding: Tensor,
    layers: Vec<Layer>,
    norm: Tensor,
    head: Linear,
    position: usize,
}

struct Layer {
    attention_norm: Tensor,
    qkv: [Linear; 3],
    attention: Attention,
    output: Linear,
    mlp_norm: Tensor,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl<'a> Llama<'a> {
    /// Collective: reads this rank's shards of `checkpoint`.
    pub fn load(ctx: &Context, config: &'a Config, checkpoint: &Path, dtype: coc_ops::DType) -> Result<Self> {
        let rank = Rank::new(ctx.clone())?;
        let shards = Shards::open(checkpoint, &rank, dtype)?;
        let &Config { vocab, hidden, intermediate, heads, kv_heads, head_dim, .. } = config;
        let tokens = row_block(vocab, ctx.size(), ctx.rank());
        let features = row_block(intermediate, ctx.size(), ctx.rank());
        let all = Heads::new(heads, kv_heads, head_dim)?;
        let own = all.shard(ctx.size(), ctx.rank());
        let (queries, keys) = (all.query_features().len(), all.kv_features().len());

        let by_token = |name| shards.by_outputs(name, [vocab, hidden], tokens.clone(), false);
        // As in transformers, a tied pair may be stored under either name, and if both are stored both count.
        let (embedding, head) =
            match ["model.embed_tokens.weight", "lm_head.weight"].map(|name| shards.has(name)) {
                [has_embedding, has_head] if config.tied_head && has_embedding != has_head => {
                    let head = by_token(if has_head { "lm_head" } else { "model.embed_tokens" })?;
                    (head.weight.clone(), head)
                }
                _ => (by_token("model.embed_tokens")?.weight, by_token("lm_head")?),
            };
        // On the CPU candle emulates 16-bit arithmetic one element at a time, and has no bf16 matmul.
        let working_dtype = if rank.device().is_cpu() { DType::F32 } else { embedding.dtype() };
        let norm = |name: &str| anyhow::Ok(shards.whole(name, hidden)?.to_dtype(working_dtype)?);

        let layer = |index: usize| {
            let name = |part: &str| format!("model.layers.{index}.{part}");
            let projection =
                |part, all, own| shards.by_outputs(&name(part), [all, hidden], own, config.qkv_bias);
            let widening = |part| {
                shards.by_outputs(&name(part), [intermediate, hidden], features.clone(), config.mlp_bias)
            };
            let narrowing = |part, all, own, bias| shards.by_inputs(&name(part), [hidden, all], own, bias);
            anyhow::Ok(Layer {
                attention_norm: norm(&name("input_layernorm.weight"))?,
                qkv: [
                    projection("self_attn.q_proj", queries, own.query_features())?,
                    projection("self_attn.k_proj", keys, own.kv_features())?,
                    projection("self_attn.v_proj", keys, own.kv_features())?,
                ],
                attention: Attention::new(own, config.windows[index]),
                output: narrowing("self_attn.o_proj", queries, own.query_features(), config.output_bias)?,
                mlp_norm: norm(&name("post_attention_layernorm.weight"))?,
                gate: Linear { activation: config.activation, ..widening("mlp.gate_proj")? },
                up: widening("mlp.up_proj")?,
                down: narrowing("mlp.down_proj", intermediate, features.clone(), config.mlp_bias)?,
            })
        };
        let surplus = shards.has(&format!("model.layers.{}.input_layernorm.weight", config.layers));
        ensure!(!surplus, "the checkpoint has more than the {} layers of config.json", config.layers);
        let layers = (0..config.layers).map(layer).collect::<Result<Vec<_>>>()?;
        let norm = norm("model.norm.weight")?;

        // All layers have the first one's shapes.
        let Layer { qkv, output, gate, up, down, .. } = &layers[0];
        for linear in qkv.iter().chain([gate, up]) {
            rank.reserve(Op::PureMatmul, linear, MAX_ROWS)?;
        }
        for linear in [output, down] {
            rank.reserve(Op::MatmulAllReduce, linear, MAX_ROWS)?;
        }
        rank.reserve(Op::PureMatmul, &head, 1)?;
        ctx.reserve_collective(Op::AllReduce, dtype, MAX_ROWS, hidden)?;
        ctx.reserve_collective(Op::AllGatherColumns, dtype, 1, vocab)?;
        ctx.barrier()?;
        Ok(Self { rank, config, working_dtype, tokens, embedding, layers, norm, head, position: 0 })
    }

    /// Collective: appends `tokens` to the sequence, and returns the logits of the token after them.
    pub fn next_logits(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let (earlier, last) = tokens.split_at(tokens.len().saturating_sub(1) / MAX_ROWS * MAX_ROWS);
        for chunk in earlier.chunks(MAX_ROWS) {
            self.pass(chunk)?;
        }
        let x = self.pass(last)?.narrow(0, last.len() - 1, 1)?;
        let x = rms_norm(&x, &self.norm, self.config.norm_eps)?.to_dtype(self.embedding.dtype())?;
        let logits = self.rank.all_gather_columns(&self.rank.matmul(&x, &self.head)?, self.config.vocab)?;
        let logits = logits.to_dtype(DType::F32)?.squeeze(0)?.to_vec1()?;
        // A device that was freed from a failed collective leaves meaningless numbers.
        self.rank.context().status()?;
        Ok(logits)
    }

    /// The last layer's output for `tokens`.
    fn pass(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let (rank, eps) = (&self.rank, self.config.norm_eps);
        let (working, stored) = (self.working_dtype, self.embedding.dtype());
        let positions = self.position..self.position + tokens.len();
        let at = Positions::new(self.config, positions, working, rank.device())?;

        let mut x = self.embed(tokens)?.to_dtype(working)?;
        for layer in &mut self.layers {
            let normed = rms_norm(&x, &layer.attention_norm, eps)?.to_dtype(stored)?;
            let [q, k, v] =
                layer.qkv.each_ref().map(|linear| rank.matmul(&normed, linear)?.to_dtype(working));
            let attended = layer.attention.forward([q?, k?, v?], &at)?.to_dtype(stored)?;
            x = (x + rank.matmul_all_reduce(&attended, &layer.output)?.to_dtype(working)?)?;

            let normed = rms_norm(&x, &layer.mlp_norm, eps)?.to_dtype(stored)?;
            let gated = (rank.matmul(&normed, &layer.gate)? * rank.matmul(&normed, &layer.up)?)?;
            x = (x + rank.matmul_all_reduce(&gated, &layer.down)?.to_dtype(working)?)?;
        }
        self.position += tokens.len();
        Ok(x)
    }

    /// Each rank gives the rows of its own tokens and zeros for the others, so the sum is exact.
    fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        let zeros = Tensor::zeros((1, self.config.hidden), self.embedding.dtype(), self.rank.device())?;
        let row = |&token: &u32| match self.tokens.contains(&(token as usize)) {
            true => self.embedding.narrow(0, token as usize - self.tokens.start, 1),
            false => Ok(zeros.clone()),
        };
        let rows = tokens.iter().map(row).collect::<Result<Vec<_>, _>>()?;
        Ok(self.rank.all_reduce(&Tensor::cat(&rows, 0)?)?)
    }
}
