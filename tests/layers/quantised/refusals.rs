use std::fs;
use std::panic::RefUnwindSafe;

use coc_ops::layers::{Checkpoint, StoredLinear};
use coc_ops::{DType, ErrorKind, PreparedWeight, Result};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::writer::Input::{Dynamic, Floats, Static};
use super::writer::Tool::{Awq, Float, Fp8, Gptq, GptqV2, Int, Packed};
use super::writer::{BLOCK, CHANNEL, Files, Format, GROUP, TENSOR, format};
use crate::ranks::{assert_fails, assert_refused, on_ranks};

const W8A8: Format = format(Int, 8, CHANNEL, false, Dynamic(None));
const STATIC: Format = format(Int, 8, TENSOR, false, Static(None));
const FP8: Format = format(Float, 8, CHANNEL, false, Dynamic(None));
const W4A16: Format = format(Packed, 4, GROUP, false, Floats);
const BLOCKS: Format = format(Fp8, 8, BLOCK, false, Dynamic(Some(16)));
const GPTQ: Format = format(Gptq, 4, GROUP, false, Floats);
const AWQ: Format = format(Awq, 4, GROUP, true, Floats);

/// Loads the linear "w", of `[8, 32]`, once `change` has been at its files.
fn load(format: Format, change: impl FnOnce(&mut Files)) -> Result<PreparedWeight> {
    let mut files = Files::new(format);
    files.add("w", format, [8, 32], 1);
    change(&mut files);
    let (checkpoint, _folder) = files.open();
    let stored = checkpoint.linear("w")?;
    on_ranks(1, |ctx| stored.prepare(&ctx, DType::F16)).remove(0)
}

/// `path` is dotted. One that starts with a dot is within compressed-tensors' group.
fn load_with(format: Format, path: &str, value: Value) -> Result<PreparedWeight> {
    let path = if path.starts_with('.') { format!("config_groups.group_0{path}") } else { path.to_owned() };
    load(format, |files| *path.split('.').fold(&mut files.config, |json, key| &mut json[key]) = value)
}

#[test]
fn a_scheme_that_we_lack_is_refused_by_name() {
    for (format, path, value, words) in [
        (W8A8, "quant_method", json!("bitsandbytes"), "quant_method is \"bitsandbytes\""),
        (W8A8, "quant_method", json!("mxfp4"), "mxfp4"),
        (W8A8, "quant_method", Value::Null, "quant_method is missing"),
        (W4A16, "format", json!("nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
        (W4A16, ".format", json!("mxfp4-pack-quantized"), "mxfp4-pack-quantized"),
        (W4A16, "format", json!("marlin-24"), "marlin-24"),
        (W8A8, "format", json!("dense"), "format is \"dense\""),
        (W8A8, "sparsity_config.format", json!("sparse-24-bitmask"), "sparse-24-bitmask"),
        (W8A8, "transform_config.config_groups", json!({"u": {}}), "transform_config"),
        (W8A8, "kv_cache_scheme", json!({"num_bits": 8}), "kv_cache_scheme"),
        (W8A8, "config_groups.attention", json!({"input_activations": {"num_bits": 8}}), "without weights"),
        (W8A8, "config_groups.W8A8", json!(["Linear"]), "preset"),
        (W8A8, "ignore", json!(["re:("]), "the regex \"(\""),
        (W8A8, "ignore", json!("w"), "a list of names"),
        (W8A8, ".output_activations", json!({"num_bits": 8}), "output_activations"),
        (W8A8, ".input_activations.symmetric", json!(false), "dynamic asymmetric inputs"),
        (W8A8, ".input_activations.num_bits", json!(4), "input_activations: num_bits is 4"),
        (W8A8, ".input_activations.dynamic", json!("local"), "dynamic is \"local\""),
        (W8A8, ".input_activations.dynamic", json!(false), "static scale: strategy is \"token\""),
        (STATIC, ".input_activations.dynamic", json!(true), "strategy is \"tensor\""),
        (W4A16, ".input_activations", json!({"dynamic": true, "strategy": "token"}), "one scale for a token"),
        (W4A16, ".input_activations", json!({"dynamic": true, "group_size": 32}), "a group of 32"),
        (FP8, ".input_activations.scale_dtype", json!("torch.uint8"), "scale_dtype"),
        (FP8, ".weights.num_bits", json!(4), "8 for the type float"),
        (FP8, ".weights.symmetric", json!(false), "true for the type float"),
        (W4A16, ".weights.num_bits", json!(3), "num_bits is 3"),
        (W4A16, ".weights.type", json!("codebook"), "codebook"),
        (W4A16, ".weights.strategy", json!("tensor_group"), "tensor_group"),
        (W4A16, ".weights.group_size", json!(0), "group_size is 0"),
        (W4A16, ".weights.actorder", json!("group"), "activation order"),
        (W4A16, ".weights.sub_block_structure", json!([1, 8]), "sub_block_structure"),
        (BLOCKS, "scale_fmt", json!("ue8m0"), "ue8m0"),
        (BLOCKS, "fmt", json!("e5m2"), "e5m2"),
        (BLOCKS, "kv_cache_scheme", json!("static"), "kv_cache_scheme"),
        (BLOCKS, "weight_block_size", json!([128]), "two sizes"),
        (GPTQ, "bits", json!(2), "bits is 2"),
        (GPTQ, "checkpoint_format", json!("marlin"), "marlin"),
        (GPTQ, "is_marlin_format", json!(true), "is_marlin_format"),
        (GPTQ, "pack_dtype", json!("int16"), "int16"),
        (GPTQ, "rotation", json!("hadamard"), "rotation"),
        (GPTQ, "dynamic.w", json!({"bits": 3}), "bits is 3"),
        (AWQ, "version", json!("gemv"), "gemv"),
        (AWQ, "version", json!("marlin"), "marlin"),
        (AWQ, "backend", json!("llm-awq"), "llm-awq"),
        (AWQ, "bits", json!(8), "4 for AWQ"),
    ] {
        assert_fails(load_with(format, path, value), ErrorKind::Unsupported, words);
    }
}

#[test]
fn a_g_idx_that_reorders_the_columns_is_refused_whatever_the_config_says() {
    for (format, name) in [(GPTQ, "w.g_idx"), (W4A16, "w.weight_g_idx")] {
        let reordered = load(format, |files| files.set(name, Dtype::I32, &[32], &[1.0, 0.0, 0.0, 1.0]));
        assert_fails(
            reordered,
            ErrorKind::Unsupported,
            &format!("{name:?} (I32 [32]) puts column 0 in group 1"),
        );
    }
    let lost = load(GPTQ, |files| {
        files.tensors.remove("w.g_idx");
        files.config["desc_act"] = json!(true);
    });
    assert_fails(lost, ErrorKind::Unsupported, "desc_act");
}

#[test]
fn tensors_that_contradict_the_config_are_refused_by_name() {
    let v2 = Format { tool: GptqV2, ..GPTQ };
    for (format, path, value, words) in [
        (W8A8, ".weights.type", json!("float"), "\"w.weight\" (I8 [8, 32]) contradicts"),
        (W8A8, ".weights.strategy", json!("tensor"), "\"w.weight_scale\" (BF16 [8, 1]) contradicts"),
        (W8A8, ".weights.symmetric", json!(false), "\"w.weight_zero_point\", which is missing"),
        (W8A8, ".weights.num_bits", json!(4), "4 bits hold -8 to 7"),
        (W8A8, ".input_activations", json!({}), "\"w.input_scale\", which is missing"),
        (W8A8, "format", json!("pack-quantized"), "\"w.weight_packed\", which is missing"),
        (W8A8, "ignore", json!(["w"]), "accounts for [\"w.weight\" (I8"),
        (
            STATIC,
            ".input_activations",
            json!({"dynamic": true, "strategy": "token"}),
            "accounts for [\"w.input_scale\"",
        ),
        (W4A16, ".weights.num_bits", json!(8), "implies I32 [8, 8]"),
        (W4A16, ".weights.group_size", json!(8), "implies F16, BF16 or F32 [8, 4]"),
        (Format { asymmetric: true, ..W4A16 }, ".weights.symmetric", json!(true), "is symmetric"),
        (Format { input: Static(Some(3)), ..STATIC }, ".input_activations.symmetric", json!(true), "holds 3"),
        (BLOCKS, "weight_block_size", Value::Null, "\"w.weight_scale_inv\" (F32 [1, 2]) contradicts"),
        (BLOCKS, "modules_to_not_convert", json!(["w"]), "accounts for"),
        (GPTQ, "checkpoint_format", json!("gptq_v2"), "is symmetric"),
        (v2, "checkpoint_format", json!("gptq"), "is symmetric"),
        (v2, "format", json!("gptq"), "checkpoint_format is gptq_v2, but format is gptq"),
        (GPTQ, "bits", json!(8), "contradicts"),
    ] {
        assert_refused(load_with(format, path, value), words);
    }
    assert_refused(load(GPTQ, |files| files.config = AWQ.config()), "contradicts");
    assert_refused(load(AWQ, |files| files.config = GPTQ.config()), "contradicts");
    assert_refused(load(AWQ, |files| files.config = Value::Null), "no quantisation config accounts for");

    for (format, name, dtype, shape, value, words) in [
        (FP8, "w.weight", Dtype::F8_E5M2, &[8, 32][..], 0.0, "F8_E5M2"),
        (FP8, "w.weight", Dtype::F8_E4M3, &[8, 32], f64::NAN, "is NaN"),
        (FP8, "w.weight", Dtype::F8_E4M3, &[2, 8, 32], 0.0, "not a matrix"),
        (FP8, "w.weight_scale", Dtype::F32, &[8, 1], f64::INFINITY, "must be finite"),
        (FP8, "w.weight_global_scale", Dtype::F32, &[1], 1.0, "accounts for [\"w.weight_global_scale\""),
        (BLOCKS, "w.weight", Dtype::BF16, &[8, 32], 1.0, "implies F8_E4M3"),
        (BLOCKS, "w.weight_scale_inv", Dtype::F8_E8M0, &[1, 2], 127.0, "F8_E8M0"),
        (BLOCKS, "w.weight_scale_inv", Dtype::F32, &[2, 1], 1.0, "contradicts"),
        (W4A16, "w.weight_shape", Dtype::I64, &[2], -1.0, "holds [-1, -1]"),
        (W4A16, "w.weight_shape", Dtype::I64, &[2], 4e18, "contradicts"),
        (W4A16, "w.weight_shape", Dtype::F32, &[2], 8.0, "a list of 2 integers"),
        (STATIC, "w.input_scale", Dtype::F32, &[1], 0.0, "finite and positive"),
        (
            Format { asymmetric: true, ..GPTQ },
            "w.qzeros",
            Dtype::I32,
            &[2, 1],
            240.0,
            "read it as 0 or as 16",
        ),
    ] {
        assert_refused(load(format, |files| files.set(name, dtype, shape, &[value])), words);
    }
    let left_in_floats = |files: &mut Files| {
        files.tensors.clear();
        files.set("w.weight", Dtype::F32, &[8, 32], &[1.0]);
    };
    assert_refused(load(W8A8, left_in_floats), "implies I8");
    // GPTQ's config does not list what was skipped.
    assert_eq!(load(GPTQ, left_in_floats).unwrap().nbytes(), 2 * 8 * 32);
}

#[test]
fn the_float_readers_refuse_a_quantised_weight_and_need_no_config() {
    let mut files = Files::new(W8A8);
    files.add("bytes", W8A8, [8, 32], 1);
    files.add("packed", W4A16, [8, 32], 1);
    for name in
        ["a.weight", "a.weight_scale", "b.weight", "b.weight_scale_inv", "c.weight", "c.weight.absmax"]
    {
        files.set(name, Dtype::BF16, &[1, 1], &[1.0]);
    }
    let folder = files.write();
    fs::write(folder.path().join("config.json"), "{").unwrap();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let _: &(dyn RefUnwindSafe + Send + Sync) = &checkpoint;
    assert_fails(checkpoint.linear("bytes"), ErrorKind::Io, "config.json: it is not a JSON object");
    assert_refused(checkpoint.tensor("packed.weight"), "it has \"packed.weight_packed\"");
    on_ranks(1, |ctx| {
        let load = |name| checkpoint.tensor(name).unwrap().load(&ctx, DType::F32);
        for name in ["bytes.weight", "a.weight", "b.weight", "c.weight"] {
            assert_fails(load(name), ErrorKind::Unsupported, "only Checkpoint::linear can load");
        }
        assert_eq!(load("bytes.weight_scale").unwrap().shape(), [8, 1]);
    });
}

#[test]
fn bad_ranges_and_joins_name_the_linears() {
    let mut files = Files::new(STATIC);
    files.config["ignore"] = json!(["floats"]);
    files.set("floats.weight", Dtype::F32, &[8, 32], &[1.0]);
    for (name, k) in [("q", 32), ("k", 32), ("short", 16)] {
        files.add(name, STATIC, [8, k], 1);
    }
    files.set("k.input_scale", Dtype::F32, &[1], &[3.0]);
    let (checkpoint, _folder) = files.open();
    let linear = |name: &str| checkpoint.linear(name).unwrap();
    let join = |names: &[&str]| StoredLinear::join(names.iter().map(|name| linear(name)));
    assert_refused(checkpoint.linear("v"), "no tensor \"v.weight\"");
    assert_refused(linear("q").narrow_inputs(30..33), "\"q\" [8, 32] has no input features 30..33");
    assert_refused(linear("q").narrow_outputs(0..9), "no output features 0..9");
    assert_refused(join(&[]), "no parts");
    assert_refused(join(&["q", "short"]), "joining \"q\" [8, 32], \"short\" [8, 16]");
    assert_fails(join(&["floats", "q"]), ErrorKind::Unsupported, "only some are quantised");
    assert_fails(
        join(&["q", "k"]),
        ErrorKind::Unsupported,
        "\"k.weight\" has int8 codes with int8 inputs of scale 3",
    );
}
