//! GPT-2's first attention block against transformers. `COC_TEST_GPT2` names the folder that
//! `scripts/make-layer-fixtures.py gpt2` fills.

#![expect(dead_code, reason = "the helpers serve the other test target too")]

mod array;
mod ranks;

use std::path::PathBuf;

use array::Array;
use coc_ops::DType;
use coc_ops::layers::Placement::{Replicate, Shard};
use coc_ops::layers::{Checkpoint, Heads, Mesh, ShardedLinear};
use ranks::{dtypes, on_every_size, tolerance};

/// The input, the two weights, QKV, the attention weights, the context and the output.
const ROUNDINGS: f64 = 7.0;

#[test]
fn the_first_attention_block_sharded_by_heads_equals_transformers() {
    let folder = PathBuf::from(std::env::var_os("COC_TEST_GPT2").expect("COC_TEST_GPT2 is not set"));
    let [model, seen] = ["model", "attention"]
        .map(|name| Checkpoint::open(folder.join(format!("{name}.safetensors"))).unwrap());
    on_every_size(|ctx| {
        let mesh = Mesh::new(&ctx, &[("tp", ctx.size())]).unwrap();
        let expected = Array::download(&ctx, &seen.tensor("output").unwrap().load(&ctx, DType::F32).unwrap());
        for &dtype in dtypes() {
            let load = |name: &str, shape: &[usize], placement| {
                let stored = model.tensor(&format!("h.0.attn.{name}")).unwrap().reshape(shape).unwrap();
                stored.load_sharded(&mesh, dtype, &[placement]).unwrap()
            };
            let qkv_weight = load("c_attn.weight", &[768, 3, 12, 64], Shard(2));
            let qkv_bias = load("c_attn.bias", &[3, 12, 64], Shard(1));
            let output_weight = load("c_proj.weight", &[12, 64, 768], Shard(0));
            let output_bias = load("c_proj.bias", &[768], Replicate);
            let qkv = ShardedLinear::kn(&qkv_weight).bias(&qkv_bias);
            let output = ShardedLinear::kn(&output_weight).bias(&output_bias);
            let attention = mesh.attention("tp", Heads::new(12, 12, 64).unwrap(), &[qkv], &output).unwrap();

            let input = seen.tensor("input").unwrap().load_sharded(&mesh, dtype, &[Replicate]).unwrap();
            let actual = attention.causal(true).forward_sharded(&input).unwrap();
            let roundings = if dtype == DType::F32 { 1.0 } else { ROUNDINGS };
            expected.assert_within(&ctx, actual.local(), roundings * tolerance(dtype), "the output");
        }
    });
}
