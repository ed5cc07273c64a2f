//! `--quantize`, quantised checkpoints and `--perplexity`. `check.py` has the checkpoints of the real tools.

use std::fs;

use candle_core::{DType, Device, Tensor};
use coc_ops::layers;
use coc_ops::mock::MockDomains;
use coc_ops::{Linear, TensorView, TensorViewMut};
use serde_json::{Value, json};

use crate::checkpoint::{Checkpoint, HIDDEN, VOCAB, weights};
use crate::quantise::Quantise;

/// The report on a text of `tokens`.
fn scored(checkpoint: &Checkpoint, tokens: &[usize], flags: &[&str]) -> Value {
    let path = checkpoint.0.path().join("text");
    fs::write(&path, tokens.iter().map(|token| format!("{token} ")).collect::<String>()).unwrap();
    checkpoint.report(&[&[&*format!("--perplexity={}", path.display())], flags].concat())
}

fn loss(checkpoint: &Checkpoint, flags: &[&str]) -> f64 {
    let tokens = Vec::from_iter((0..60).map(|index| index * index % VOCAB));
    scored(checkpoint, &tokens, flags)["perplexity"].as_f64().unwrap().ln()
}

#[test]
fn a_model_without_a_preference_is_as_perplexed_as_it_has_tokens() {
    let (checkpoint, mut weights) = (Checkpoint::new(json!({})), weights());
    weights.insert(
        "lm_head.weight".to_owned(),
        Tensor::zeros((VOCAB, HIDDEN), DType::F32, &Device::Cpu).unwrap(),
    );
    checkpoint.write_weights(&weights);
    for flags in [&[][..], &["--quantize=int4"]] {
        let report = scored(&checkpoint, &[1, 2, 3, 4], flags);
        assert!((report["perplexity"].as_f64().unwrap() - VOCAB as f64).abs() < 1e-3, "{report}");
        assert_eq!(report["scored_tokens"], 3);
    }
    fs::write(checkpoint.0.path().join("text"), "7").unwrap();
    for (file, cause) in [("text", "has 1 tokens, too few"), ("missing", "cannot read")] {
        let error =
            checkpoint.error(&[&format!("--perplexity={}", checkpoint.0.path().join(file).display())]);
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn each_window_is_read_afresh() {
    let (checkpoint, window) = (Checkpoint::new(json!({"max_position_embeddings": 5})), [3, 14, 15, 9, 26]);
    let once = scored(&checkpoint, &window, &[]);
    let twice = scored(&checkpoint, &[&window[..], &window, &[7]].concat(), &[]);
    let [one, other] = [&once, &twice].map(|report| report["perplexity"].as_f64().unwrap());
    assert!((one / other - 1.0).abs() < 1e-9 && twice["scored_tokens"] == 8, "{once} and {twice}");
}

#[test]
fn quantize_stays_near_the_floats_on_any_ranks() {
    for tied in [false, true] {
        let (checkpoint, mut weights) = (Checkpoint::new(json!({"tie_word_embeddings": tied})), weights());
        weights.retain(|name, _| !tied || name != "lm_head.weight");
        checkpoint.write_weights(&weights);
        let floats = loss(&checkpoint, &[]);
        for (mode, allowed) in [("int8", 0.01), ("fp8", 0.03), ("int4", 0.1)] {
            for flags in [["--world-size=1", "--dtype=f32"], ["--world-size=5", "--dtype=bf16"]] {
                let change =
                    loss(&checkpoint, &[flags[0], flags[1], &format!("--quantize={mode}")]) / floats - 1.0;
                assert!(change != 0.0 && change.abs() < allowed, "{mode} with {flags:?}: {change}");
            }
        }
    }
}

#[test]
fn quantised_weights_are_the_nearest_and_do_not_depend_on_the_cut() {
    let (checkpoint, name) = (Checkpoint::new(json!({})), "model.layers.0.self_attn.o_proj.weight");
    let floats = weights()[name].to_vec2::<f32>().unwrap();
    let stored = layers::Checkpoint::open(checkpoint.0.path()).unwrap();
    let check = |ctx: coc_ops::Context| {
        // Rows of the identity show the weight's columns.
        let columns = |quantise: Quantise, inputs: std::ops::Range<usize>| {
            let (k, weight) =
                (inputs.len(), quantise.prepare(&ctx, &[stored.tensor(name).unwrap()], inputs).unwrap());
            let (picks, mut shown) =
                (Vec::from_iter((0..k * k).map(|at| f32::from(at / k == at % k))), vec![0.0_f32; k * HIDDEN]);
            let output = TensorViewMut::new(&mut shown, &[k, HIDDEN]).unwrap();
            ctx.pure_matmul(TensorView::new(&picks, &[k, k]).unwrap(), &Linear::prepared(&weight), output)
                .unwrap();
            shown
        };
        // Half of the largest step for values within 0.5. In int4 the side without an 8 may lose a whole step.
        for (quantise, most, mean) in
            [(Quantise::Int8, 0.002, 0.001), (Quantise::Fp8, 0.018, 0.006), (Quantise::Int4, 0.0625, 0.017)]
        {
            let whole = columns(quantise, 0..HIDDEN);
            let errors = Vec::from_iter(
                (0..).zip(&whole).map(|(at, value)| (value - floats[at % HIDDEN][at / HIDDEN]).abs()),
            );
            assert!(errors.iter().all(|&error| error <= most), "{quantise:?}");
            assert!(errors.iter().sum::<f32>() < mean * errors.len() as f32, "{quantise:?}");
            for cut in [0..24, 24..48, 32..40, 7..45, 48..48] {
                let (own, part) =
                    (columns(quantise, cut.clone()), &whole[cut.start * HIDDEN..cut.end * HIDDEN]);
                assert!(own.iter().zip(part).all(|(a, b)| (a - b).abs() < 1e-6), "{quantise:?}, {cut:?}");
            }
        }
    };
    MockDomains::new(1).run(check).unwrap();
}

#[test]
fn a_quantised_checkpoint_runs_as_its_dequantised_weights_do_on_any_ranks() {
    // Heads of 8 features cut through these blocks, and six ranks are more than the MLP has.
    let group = json!({"targets": ["Linear"], "weights": {"type": "float", "strategy": "block", "block_structure": [16, 16]}});
    let config = json!({"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"0": group}});
    let [floats, quantised] = [json!({}), json!({"quantization_config": config})].map(Checkpoint::new);
    let (mut values, mut codes) = (weights(), weights());
    for (name, weight) in values.iter_mut().filter(|(name, it)| it.rank() == 2 && !name.contains("embed")) {
        let (n, k) = weight.dims2().unwrap();
        let scale = |row: usize, col: usize| (1 + (row + 2 * col) % 3) as f32 / 64.0;
        let table = |rows: usize, cols: usize, step: usize| {
            let scales = (0..rows * cols).map(|at| scale(at / cols / step, at % cols / step));
            Tensor::from_vec(scales.collect(), (rows, cols), &Device::Cpu).unwrap()
        };
        let rounded = (&*weight / table(n, k, 16)).unwrap().to_dtype(DType::F8E4M3).unwrap();
        *weight = (rounded.to_dtype(DType::F32).unwrap() * table(n, k, 16)).unwrap();
        codes.extend([
            (name.clone(), rounded),
            (format!("{name}_scale"), table(n.div_ceil(16), k.div_ceil(16), 1)),
        ]);
    }
    floats.write_weights(&values);
    quantised.write_weights(&codes);
    let (expected, tokens) = (loss(&floats, &[]), floats.report(&[])["token_ids"].take());
    for size in [1, 2, 3, 6].map(|size| format!("--world-size={size}")) {
        assert!((loss(&quantised, &[&size]) - expected).abs() < 1e-4, "{size}");
        assert_eq!(quantised.report(&[&size])["token_ids"], tokens, "{size}");
    }
    assert!(quantised.error(&["--quantize=int8"]).contains("is quantised already"));
}

#[test]
fn quantize_refuses_a_weight_that_is_not_finite() {
    let (checkpoint, mut weights) = (Checkpoint::new(json!({})), weights());
    let weight = weights.get_mut("model.layers.1.mlp.up_proj.weight").unwrap();
    *weight = (&*weight * f64::NAN).unwrap();
    checkpoint.write_weights(&weights);
    let error = checkpoint.error(&["--quantize=int8"]);
    assert!(error.contains("up_proj") && error.contains("holds a NaN"), "{error}");
}
