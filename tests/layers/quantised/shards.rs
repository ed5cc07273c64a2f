use std::fs;

use coc_ops::layers::{Checkpoint, StoredLinear};
use coc_ops::{Context, DType, Linear, row_block};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::writer::Input::{Dynamic, Floats, Static};
use super::writer::Tool::{Awq, Float, Fp8, Gptq, GptqV2, Int, Packed};
use super::writer::{BLOCK, CHANNEL, Files, Format, GROUP, TENSOR, format};
use crate::array::Array;
use crate::ranks::{dtypes, on_ranks, tolerance};

const FORMATS: [Format; 26] = [
    format(Int, 8, CHANNEL, false, Dynamic(None)),
    format(Int, 8, CHANNEL, true, Dynamic(Some(8))),
    format(Int, 8, TENSOR, false, Static(None)),
    format(Int, 8, TENSOR, true, Dynamic(Some(16))),
    format(Int, 8, CHANNEL, false, Static(Some(-3))),
    format(Int, 4, GROUP, false, Dynamic(Some(16))),
    format(Float, 8, TENSOR, false, Static(None)),
    format(Float, 8, CHANNEL, false, Dynamic(None)),
    format(Float, 8, CHANNEL, false, Floats),
    format(Float, 8, BLOCK, false, Dynamic(Some(16))),
    format(Packed, 4, GROUP, false, Floats),
    format(Packed, 4, GROUP, true, Floats),
    format(Packed, 4, CHANNEL, true, Dynamic(None)),
    format(Packed, 4, TENSOR, true, Floats),
    format(Packed, 8, GROUP, true, Floats),
    format(Packed, 8, CHANNEL, false, Floats),
    format(Fp8, 8, BLOCK, false, Dynamic(Some(16))),
    format(Fp8, 8, TENSOR, false, Dynamic(None)),
    format(Fp8, 8, TENSOR, false, Static(None)),
    format(Gptq, 4, GROUP, false, Floats),
    format(Gptq, 4, GROUP, true, Floats),
    format(Gptq, 8, CHANNEL, true, Floats),
    format(GptqV2, 4, GROUP, true, Floats),
    format(GptqV2, 8, GROUP, false, Floats),
    format(Awq, 4, GROUP, true, Floats),
    format(Awq, 4, CHANNEL, false, Floats),
];

/// `input` times this rank's `stored` weight, summed over the ranks if `sums`.
fn product(ctx: &Context, stored: &StoredLinear, input: &Array, sums: bool) -> Array {
    let (weight, input) = (stored.prepare(ctx, dtypes()[0]).unwrap(), input.upload(ctx, dtypes()[0]));
    let mut output = Array::from_fn(&[input.shape()[0], stored.n()], |_| 0.0).poison(ctx, DType::F32);
    let linear = Linear::prepared(&weight).uneven(true);
    match sums {
        true => ctx.matmul_all_reduce(&input, &linear, &mut output).unwrap(),
        false => ctx.pure_matmul(&input, &linear, &mut output).unwrap(),
    }
    Array::download(ctx, &output)
}

/// Rows that each pick one column, and so show the weight. Every quantiser keeps such a 2.
fn picks(k: usize) -> Array {
    Array::from_fn(&[k, k], |at| if at / k == at % k { 2.0 } else { 0.0 })
}

#[track_caller]
fn assert_shows(actual: &Array, nk: &Array, what: impl std::fmt::Debug) {
    let expected = nk.transposed().map(|value| 2.0 * value);
    let close = |(a, b): (&f64, &f64)| (a - b).abs() <= tolerance(dtypes()[0]) * b.abs();
    assert!(actual.shape == expected.shape && actual.data.iter().zip(&expected.data).all(close), "{what:?}");
}

#[track_caller]
pub fn assert_loads_as(checkpoint: &Checkpoint, name: &str, nk: &Array) {
    let stored = checkpoint.linear(name).unwrap();
    assert_shows(&on_ranks(1, |ctx| product(&ctx, &stored, &picks(stored.k()), false))[0], nk, name);
}

fn row(values: &[f64]) -> Array {
    Array { shape: vec![1, values.len()], data: values.to_vec() }
}

#[test]
fn any_boxes_of_every_format_join_with_their_own_values() {
    for (seed, format) in (0..).zip(FORMATS) {
        // Only these two need whole words. No size is a multiple of the blocks.
        let shape = if matches!(format.tool, Gptq | GptqV2 | Awq) { [40, 56] } else { [37, 53] };
        let mut files = Files::new(format);
        let wholes = [0, 1, 2].map(|index| files.add(&index.to_string(), format, shape, 3 * seed + index));
        let (checkpoint, _folder) = files.open();
        assert_loads_as(&checkpoint, "0", &wholes[0]);
        on_ranks(1, |ctx| {
            let mut rng = fastrand::Rng::with_seed(seed);
            for round in 0..24 {
                let mut range = |extent: usize| {
                    let step = [1, 8, 16][round % 3];
                    let start = rng.usize(..=extent / 2 / step) * step;
                    start..extent.min(start + rng.usize(..=extent.div_ceil(step)) * step)
                };
                let inputs = range(shape[1]);
                let parts = (0..=round / 3 % 3).map(|index| {
                    let (stored, outputs) = (checkpoint.linear(&index.to_string()).unwrap(), range(shape[0]));
                    (
                        stored.narrow_outputs(outputs.clone()).unwrap(),
                        wholes[index].narrow(0, outputs).transposed(),
                    )
                });
                let (parts, arrays): (Vec<_>, Vec<_>) = parts.unzip();
                let (joined, all) = (StoredLinear::join(parts).unwrap(), Array::joined(&arrays).transposed());
                let outputs = if round % 4 == 0 { range(joined.n()) } else { 0..joined.n() };
                let stored =
                    joined.narrow_inputs(inputs.clone()).unwrap().narrow_outputs(outputs.clone()).unwrap();
                let expected = all.narrow(0, outputs).narrow(1, inputs.clone());
                let actual = product(&ctx, &stored, &picks(inputs.len()), false);
                assert_shows(&actual, &expected, (format, &stored, inputs));
            }
        });
    }
}

#[test]
fn every_format_sums_over_any_ranks_with_its_own_cuts_and_with_dictated_ones() {
    let mut files = Files::new(FORMATS[0]);
    files.config = Value::Null;
    let floats = Array::integers(1, &[24, 56], -9..9);
    files.tensors.insert("w.weight".to_owned(), (Dtype::BF16, floats.clone()));
    let quantised = FORMATS.map(|format| {
        let mut files = Files::new(format);
        let whole = files.add("w", format, [24, 56], 1);
        (files, whole)
    });
    let all = Vec::from_iter(
        quantised.iter().chain([&(files, floats)]).map(|(files, whole)| (files.open(), whole.clone())),
    );
    for size in [2, 3, 5] {
        on_ranks(size, |ctx| {
            for (index, ((checkpoint, _), whole)) in all.iter().enumerate() {
                let stored = checkpoint.linear("w").unwrap();
                assert_eq!(stored.is_quantised(), index < FORMATS.len());
                for own in [stored.input_shard(size, ctx.rank()), row_block(56, size, ctx.rank())] {
                    let (shard, input) =
                        (stored.clone().narrow_inputs(own.clone()).unwrap(), picks(56).narrow(1, own));
                    assert_shows(&product(&ctx, &shard, &input, true), whole, (FORMATS.get(index), size));
                }
            }
        });
    }
}

#[test]
fn the_input_is_quantised_as_the_config_says() {
    let mut input = Array::from_fn(&[1, 32], |_| 0.0);
    (input.data[0], input.data[1], input.data[16]) = (508.0, 1.0625, -1.0625);
    // What those three become. A scale for the whole token, 4, loses the small ones.
    for (format, seen) in [
        (format(Int, 8, CHANNEL, false, Floats), [508.0, 1.0625, -1.0625]),
        (format(Int, 8, CHANNEL, false, Dynamic(None)), [508.0, 0.0, 0.0]),
        (format(Int, 8, CHANNEL, false, Dynamic(Some(16))), [508.0, 0.0, -1.0625]),
        (format(Int, 8, GROUP, false, Dynamic(Some(16))), [508.0, 0.0, -1.0625]),
        (format(Int, 8, TENSOR, false, Static(None)), [254.0, 2.0, -2.0]),
        (format(Int, 8, TENSOR, false, Static(Some(-128))), [508.0, 2.0, 0.0]),
        (format(Fp8, 8, TENSOR, false, Static(None)), [512.0, 1.0, -1.0]),
        (format(Fp8, 8, BLOCK, false, Dynamic(Some(16))), [508.0, 508.0 / 448.0 * 0.9375, -1.0625]),
    ] {
        let mut files = Files::new(format);
        files.add("w", format, [3, 32], 1);
        files
            .tensors
            .iter_mut()
            .filter(|(name, _)| name.contains("weight_scale"))
            .for_each(|(_, it)| it.1.data.fill(1.0));
        let codes = &mut files.tensors.get_mut("w.weight").unwrap().1;
        *codes = Array::from_fn(&[3, 32], |at| f64::from([0, 32 + 1, 64 + 16].contains(&at)));
        let (checkpoint, _folder) = files.open();
        let actual = on_ranks(1, |ctx| product(&ctx, &checkpoint.linear("w").unwrap(), &input, false));
        assert_shows(&actual[0], &row(&seen).transposed().map(|value| value / 2.0), (format, &actual));
    }
}

#[test]
fn cuts_fall_on_blocks_and_keep_them() {
    let blocks = format(Fp8, 8, [Some(128); 2], false, Dynamic(Some(128)));
    let mut files = Files::new(blocks);
    files.add("w", blocks, [320, 576], 1);
    let (checkpoint, _folder) = files.open();
    let stored = checkpoint.linear("w").unwrap();
    assert_eq!([0, 1, 2].map(|rank| stored.input_shard(3, rank)), [0..256, 256..512, 512..576]);
    assert_eq!([0, 1, 2, 3].map(|rank| stored.output_shard(4, rank)), [0..128, 128..256, 256..320, 320..320]);
    let rows = |range| stored.clone().narrow_outputs(range).unwrap();
    on_ranks(1, |ctx| {
        for (shard, words) in [
            (stored.clone().narrow_inputs(256..576), "blocks of 128x128"),
            (StoredLinear::join([rows(128..256), rows(256..320)]), "blocks of 128x128"),
            (stored.clone().narrow_inputs(320..576), "blocks of 128x64"),
            (StoredLinear::join([rows(256..320), rows(0..128)]), "groups of 128"),
            (Ok(rows(64..192)), "groups of 128"),
        ] {
            let prepared = format!("{:?}", shard.unwrap().prepare(&ctx, DType::F16).unwrap());
            assert!(prepared.contains(words), "{prepared}");
        }
    });
}

#[test]
fn the_parts_of_a_fused_weight_keep_a_scale_each() {
    let per_tensor = format(Float, 8, TENSOR, false, Floats);
    for (parts, expected) in [
        (&[(2.0, 1.0), (2.0, 0.5), (2.0, 4.0)][..], &[2.0, 1.0, 8.0][..]),
        (&[(448.0, 1.0), (1.0, 1.0 / 4096.0)], &[448.0, 1.0 / 4096.0]),
    ] {
        let mut files = Files::new(per_tensor);
        for (index, &(code, scale)) in parts.iter().enumerate() {
            files.set(&format!("{index}.weight"), Dtype::F8_E4M3, &[1, 1], &[code]);
            files.set(&format!("{index}.weight_scale"), Dtype::F32, &[], &[scale]);
        }
        let (checkpoint, _folder) = files.open();
        let joined =
            StoredLinear::join((0..parts.len()).map(|index| checkpoint.linear(&index.to_string()).unwrap()));
        let joined = joined.unwrap();
        assert_eq!(on_ranks(1, |ctx| product(&ctx, &joined, &row(&[1.0]), false)), [row(expected)]);
    }
}

#[test]
fn a_shard_whose_edge_is_inside_a_block_has_that_blocks_scale() {
    let mut files = Files::new(format(Float, 8, [Some(2); 2], false, Floats));
    files.set("w.weight", Dtype::F8_E4M3, &[6, 1], &[1.0]);
    files.set("w.weight_scale", Dtype::F32, &[3, 1], &[1.0, 10.0, 100.0]);
    let (checkpoint, _folder) = files.open();
    let outputs = on_ranks(2, |ctx| {
        let own = checkpoint.linear("w").unwrap().narrow_outputs(row_block(6, 2, ctx.rank())).unwrap();
        product(&ctx, &own, &row(&[1.0]), false)
    });
    assert_eq!(outputs, [row(&[1.0, 1.0, 10.0]), row(&[10.0, 100.0, 100.0])]);
}

#[test]
fn group_scales_are_sharded_along_k() {
    let mut files = Files::new(format(Packed, 4, [Some(1), Some(2)], false, Floats));
    files.set("w.weight_packed", Dtype::I32, &[1, 1], &[0x9999.into()]);
    files.set("w.weight_shape", Dtype::I64, &[2], &[1.0, 4.0]);
    files.set("w.weight_scale", Dtype::F32, &[1, 2], &[1.0, 10.0]);
    let (checkpoint, _folder) = files.open();
    let outputs = on_ranks(2, |ctx| {
        let stored = checkpoint.linear("w").unwrap();
        let own = stored.input_shard(2, ctx.rank());
        product(&ctx, &stored.narrow_inputs(own).unwrap(), &row(&[1.0, 1.0]), true)
    });
    assert_eq!(outputs, [row(&[22.0]), row(&[22.0])]);
}

#[test]
fn a_rank_reads_only_its_shard() {
    let plain = format(Int, 8, GROUP, false, Floats);
    let mut files = Files::new(plain);
    let whole = files.add("w", plain, [4, 32], 1);
    let (checkpoint, folder) = files.open();
    let stored = checkpoint.linear("w").unwrap();
    // The codes come last in the file, which now ends after the first 16 of the third row.
    let file = fs::File::options().write(true).open(folder.path().join("model.safetensors")).unwrap();
    file.set_len(file.metadata().unwrap().len() - 48).unwrap();
    on_ranks(1, |ctx| {
        let shard = stored.clone().narrow_outputs(0..3).unwrap().narrow_inputs(0..16).unwrap();
        assert_shows(
            &product(&ctx, &shard, &picks(16), false),
            &whole.narrow(0, 0..3).narrow(1, 0..16),
            "the shard",
        );
        assert!(stored.prepare(&ctx, DType::F16).is_err());
    });
}

#[test]
fn targets_choose_each_linears_scheme_as_compressed_tensors_does() {
    let formats = [FORMATS[0], FORMATS[7], FORMATS[11]];
    let mut files = Files::new(formats[0]);
    let targets = [json!(["Linear"]), json!(["re:.*mlp\\.(?!up)", "re:mlp"]), json!(["a.mlp.down"])];
    for (index, (format, targets)) in formats.iter().zip(targets).enumerate() {
        let config = format.config();
        let mut group = config["config_groups"]["group_0"].clone();
        (group["targets"], group["format"]) = (targets, config["format"].clone());
        files.config["config_groups"][format!("group_{index}")] = group;
    }
    files.config["config_groups"]["lacking"] = json!({"targets": ["re:experts"], "weights": {"num_bits": 2}});
    (files.config["format"], files.config["ignore"]) =
        (json!("mixed-precision"), json!(["lm_head", "re:.*gate$"]));
    let linears = [("a.q", 0), ("a.mlp.up", 0), ("a.mlp.gate_proj", 1), ("a.mlp.down", 2)];
    let mut wholes =
        Vec::from_iter(linears.map(|(name, index)| (name, files.add(name, formats[index], [8, 32], 1))));
    for name in ["lm_head", "a.mlp.gate", "model.embed_tokens"] {
        files.set(&format!("{name}.weight"), Dtype::BF16, &[1, 2], &[3.0, 4.0]);
        wholes.push((name, row(&[3.0, 4.0])));
    }
    let (checkpoint, _folder) = files.open();
    wholes.iter().for_each(|(name, whole)| assert_loads_as(&checkpoint, name, whole));
}

#[test]
fn the_settings_of_gptq_and_awq_may_be_in_their_own_files() {
    let (v2, awq) = (format(GptqV2, 4, GROUP, true, Floats), format(Awq, 4, GROUP, true, Floats));
    let in_part = json!({"quant_method": "gptq", "bits": 4, "group_size": 16});
    for (format, config, file, settings) in [
        (
            FORMATS[19],
            Value::Null,
            "quantize_config.json",
            json!({"bits": 4, "group_size": 16, "desc_act": false}),
        ),
        (v2, in_part, "quantize_config.json", json!({"checkpoint_format": "gptq_v2", "sym": false})),
        (awq, Value::Null, "quant_config.json", json!({"w_bit": 4, "q_group_size": 16, "version": "GEMM"})),
    ] {
        let mut files = Files { config, ..Files::new(format) };
        let whole = files.add("w", format, [8, 32], 1);
        let folder = files.write();
        fs::write(folder.path().join(file), settings.to_string()).unwrap();
        assert_loads_as(&Checkpoint::open(folder.path().join("model.safetensors")).unwrap(), "w", &whole);
    }
}

#[test]
fn another_tools_file_of_the_same_name_does_not_stop_floats() {
    let mut files = Files { config: Value::Null, ..Files::new(FORMATS[0]) };
    files.set("w.weight", Dtype::F32, &[1, 2], &[3.0, 4.0]);
    let (checkpoint, folder) = files.open();
    fs::write(folder.path().join("quant_config.json"), r#"{"per_channel": true}"#).unwrap();
    assert_loads_as(&checkpoint, "w", &row(&[3.0, 4.0]));
}

#[test]
fn gptqmodel_has_overrides_and_zero_points_that_borrow() {
    let (usual, wide) = (format(Gptq, 4, GROUP, true, Floats), format(Gptq, 8, CHANNEL, true, Floats));
    let mut files = Files::new(usual);
    files.config["meta"] = json!({"quantizer": ["gptqmodel:2.2.0"]});
    files.config["dynamic"] = json!({"+:.*down": {"bits": 8, "group_size": -1}, "-:.*skipped": {}});
    // Static groups keep the columns in order.
    (files.config["desc_act"], files.config["static_groups"]) = (json!(true), json!(true));
    let down = files.add("a.down", wide, [8, 32], 1);
    files.set("skipped.down.weight", Dtype::F32, &[1, 2], &[3.0, 4.0]);
    // The zero points are 0, 1 and six times 8, and all codes are 8.
    files.set("w.qzeros", Dtype::I32, &[1, 1], &[(0x8888_8810_u32 - 0x1111_1111).into()]);
    files.set("w.qweight", Dtype::I32, &[1, 8], &[0x8888_8888_u32.into()]);
    files.set("w.scales", Dtype::F32, &[1, 8], &[1.0]);
    let (checkpoint, _folder) = files.open();
    assert_loads_as(&checkpoint, "a.down", &down);
    assert_loads_as(&checkpoint, "skipped.down", &row(&[3.0, 4.0]));
    assert_loads_as(&checkpoint, "w", &Array::from_fn(&[8, 8], |at| *[8.0, 7.0].get(at / 8).unwrap_or(&0.0)));
}
