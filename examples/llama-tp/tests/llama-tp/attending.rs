//! The CPU's attention against the one that a GPU runs, which is candle's and here runs on the CPU in f32.

use std::ops::Range;

use candle_core::{DType, Device, Tensor};
use coc_ops::layers::Heads;
use fearless_simd::{Level, Simd};
use serde_json::{Value, json};

use crate::attention::{Attention, CpuAttention, DeviceAttention};
use crate::checkpoint::Checkpoint;
use crate::config::Config;

fn config(changes: Value) -> Config {
    Config::read(&Checkpoint::new(changes).0.path().join("config.json"), None).unwrap()
}

/// The instruction sets that this processor has, one for each way of widening and of tiling.
fn levels() -> Vec<Level> {
    let mut levels = vec![Level::new(), Level::baseline()];
    #[cfg(target_arch = "x86_64")]
    levels.extend(Level::new().as_avx2().map(Simd::level));
    levels
}

/// The results of `passes`, each of which is its positions and the number of its outputs.
fn results(mut attention: impl Attention, heads: Heads, passes: &[(Range<usize>, usize)]) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(1);
    let pass = |(positions, outputs): &(Range<usize>, usize)| {
        let shape = (positions.len(), heads.packed_features());
        // Scores are then several units apart, so that no position can be left out or added unseen.
        let qkv = (0..shape.0 * shape.1).map(|_| 4.0 * random.f32() - 2.0).collect();
        attention.begin(positions.clone()).unwrap();
        let result =
            attention.forward(1, &Tensor::from_vec(qkv, shape, &Device::Cpu).unwrap(), *outputs).unwrap();
        assert_eq!(result.dims(), [*outputs, heads.query_features().len()]);
        result.flatten_all().unwrap().to_vec1::<f32>().unwrap()
    };
    passes.iter().flat_map(pass).collect()
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], allowed: f32, case: &str) {
    let wrong = found.iter().zip(expected).find(|&(a, b)| (a - b).abs() > allowed || a.is_nan());
    assert_eq!(wrong, None, "{case}");
}

#[test]
fn it_agrees_with_candle_for_any_heads_window_and_instruction_set() {
    // Passes end inside and at the edge of a panel, and a second sequence finds the first one's keys in the cache.
    let passes = [(0..5, 5), (5..64, 2), (64..65, 1), (65..127, 1), (127..131, 4), (0..1, 1), (1..4, 3)];
    for (dim, window, [query, kv], [ranks, rank]) in [
        (64, None, [9, 3], [2, 0]),
        (2, Some(1), [2, 2], [1, 0]),
        (80, Some(66), [7, 1], [1, 0]),
        (130, Some(3), [8, 2], [3, 1]),
    ] {
        let config = config(json!({"model_type": "mistral", "head_dim": dim, "sliding_window": window}));
        let heads = Heads::new(query, kv, dim).unwrap().shard(ranks, rank);
        let expected = results(DeviceAttention::new(&config, heads, DType::F32, Device::Cpu), heads, &passes);
        for level in levels() {
            let case = format!("{heads:?}, window {window:?}, {level:?}");
            let wide = results(CpuAttention::new(&config, heads, level, false).unwrap(), heads, &passes);
            assert_close(&wide, &expected, 1e-5, &case);
            let narrow = results(CpuAttention::new(&config, heads, level, true).unwrap(), heads, &passes);
            assert_close(&narrow, &expected, 3e-3, &case);
        }
    }
}

#[test]
fn threads_and_a_growing_cache_change_nothing() {
    let (config, heads) = (config(json!({"head_dim": 256})), Heads::new(6, 2, 256).unwrap());
    // The last pass has enough work for two threads.
    let passes = [(0..500, 1), (500..1030, 2)];
    let on_threads = |threads| {
        let run = || results(CpuAttention::new(&config, heads, Level::new(), false).unwrap(), heads, &passes);
        rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(run)
    };
    let alone = on_threads(1);
    assert_eq!(on_threads(3), alone);
    let pieces = [(0..500, 1), (500..1028, 1), (1028..1030, 2)];
    let grown_later =
        results(CpuAttention::new(&config, heads, Level::new(), false).unwrap(), heads, &pieces);
    assert_eq!(grown_later[2 * 6 * 256..], alone[6 * 256..]);
}

/// The first position fits f16, so the cache must carry it over when the second does not.
#[test]
fn values_that_f16_cannot_hold_widen_the_cache() {
    let (config, heads) = (config(json!({"head_dim": 2})), Heads::new(1, 1, 2).unwrap());
    let tiny = 2_f32.powi(-30);
    for (first, second) in [(4.0, 1e6), (0.0, tiny)] {
        let mut attention = CpuAttention::new(&config, heads, Level::new(), true).unwrap();
        // A query of zeros weighs both positions alike.
        let qkv = vec![0.0, 0.0, 1.0, 1.0, first, 0.0, 0.0, 0.0, 1.0, 1.0, second, 0.0];
        attention.begin(0..2).unwrap();
        let result = attention.forward(1, &Tensor::from_vec(qkv, (2, 6), &Device::Cpu).unwrap(), 1).unwrap();
        let mean: f32 = (first + second) / 2.0;
        assert_close(&result.to_vec2().unwrap()[0], &[mean, 0.0], 5e-7 * mean, "the mean of the values");
    }
}
