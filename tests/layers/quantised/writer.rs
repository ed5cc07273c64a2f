//! Writes tiny quantised checkpoints.

use std::collections::BTreeMap;
use std::fs;

use coc_ops::layers::Checkpoint;
use coc_ops::{F8E4M3, bf16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::array::Array;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tool {
    /// compressed-tensors, with a byte for each code.
    Int,
    Float,
    Packed,
    Fp8,
    Gptq,
    GptqV2,
    Awq,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Input {
    Floats,
    /// With a scale for each token, or for each group of it.
    Dynamic(Option<usize>),
    /// With a scale of 2, and perhaps a zero point.
    Static(Option<i8>),
}

#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub tool: Tool,
    pub bits: usize,
    pub block: [Option<usize>; 2],
    pub asymmetric: bool,
    pub input: Input,
}

pub const TENSOR: [Option<usize>; 2] = [None, None];
pub const CHANNEL: [Option<usize>; 2] = [Some(1), None];
pub const GROUP: [Option<usize>; 2] = [Some(1), Some(16)];
pub const BLOCK: [Option<usize>; 2] = [Some(16), Some(16)];

pub const fn format(
    tool: Tool,
    bits: usize,
    block: [Option<usize>; 2],
    asymmetric: bool,
    input: Input,
) -> Format {
    Format { tool, bits, block, asymmetric, input }
}

#[derive(Clone)]
pub struct Files {
    pub config: Value,
    pub tensors: BTreeMap<String, (Dtype, Array)>,
}

impl Format {
    pub fn is_fp8(self) -> bool {
        matches!(self.tool, Tool::Float | Tool::Fp8)
    }

    pub fn config(self) -> Value {
        let Self { tool, bits, block, asymmetric, input } = self;
        let group = block[1].map_or(-1, |group| group as i64);
        let (kind, is_static) =
            (if self.is_fp8() { "float" } else { "int" }, matches!(input, Input::Static(_)));
        let format = match tool {
            Tool::Int => "int-quantized",
            Tool::Float => "float-quantized",
            Tool::Packed => "pack-quantized",
            Tool::Fp8 => {
                let scheme = if is_static { "static" } else { "dynamic" };
                return json!({"quant_method": "fp8", "activation_scheme": scheme, "weight_block_size": block[1].map(|_| block)});
            }
            Tool::Gptq | Tool::GptqV2 => {
                let format = if tool == Tool::Gptq { "gptq" } else { "gptq_v2" };
                return json!({"quant_method": "gptq", "bits": bits, "group_size": group, "sym": !asymmetric, "checkpoint_format": format});
            }
            Tool::Awq => {
                return json!({"quant_method": "awq", "bits": bits, "group_size": group, "zero_point": asymmetric, "version": "GEMM"});
            }
        };
        let mut weights = match block {
            [None, _] => json!({"strategy": "tensor"}),
            [_, None] => json!({"strategy": "channel"}),
            [Some(1), _] => json!({"strategy": "group", "group_size": group}),
            _ => json!({"strategy": "block", "block_structure": block}),
        };
        (weights["type"], weights["num_bits"], weights["symmetric"]) =
            (json!(kind), json!(bits), json!(!asymmetric));
        let inputs = match input {
            Input::Floats => Value::Null,
            Input::Dynamic(None) => json!({"type": kind, "dynamic": true, "strategy": "token"}),
            Input::Dynamic(group) => {
                json!({"type": kind, "dynamic": true, "strategy": "group", "group_size": group})
            }
            Input::Static(zero) => json!({"type": kind, "strategy": "tensor", "symmetric": zero.is_none()}),
        };
        let group = json!({"targets": ["Linear"], "weights": weights, "input_activations": inputs, "output_activations": null});
        json!({"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}, "sparsity_config": {}})
    }
}

impl Files {
    pub fn new(format: Format) -> Self {
        Self { config: format.config(), tensors: BTreeMap::new() }
    }

    pub fn set(&mut self, name: &str, dtype: Dtype, shape: &[usize], values: &[f64]) {
        self.tensors.insert(name.to_owned(), (dtype, Array::from_fn(shape, |at| values[at % values.len()])));
    }

    /// Adds a random linear of `[n, k]`, and returns the values of its weight. Those of any few rows add up exactly.
    pub fn add(&mut self, name: &str, format: Format, [n, k]: [usize; 2], seed: u64) -> Array {
        let Format { tool, bits, block, asymmetric, input } = format;
        let (half, sizes) = (1 << (bits - 1), [block[0].unwrap_or(n), block[1].unwrap_or(k)]);
        let blocks = [n.div_ceil(sizes[0]), k.div_ceil(sizes[1])];
        let codes = Array::integers(seed, &[n, k], if format.is_fp8() { -16..17 } else { -half..half });
        let scales = Array::integers(seed + 100, &blocks, -3..1).map(f64::exp2);
        let lowest = i32::from(tool == Tool::Gptq) - half;
        let zeros = Array::integers(seed + 200, &blocks, if asymmetric { lowest..half } else { 0..1 });
        let values = Array::from_fn(&[n, k], |at| {
            let block = at / k / sizes[0] * blocks[1] + at % k / sizes[1];
            (codes.data[at] - zeros.data[block]) * scales.data[block]
        });

        let mut put =
            |part: &str, dtype, array| self.tensors.insert(format!("{name}.{part}"), (dtype, array));
        let scalar = |value: f64| Array::from_fn(&[1], |_| value);
        let in_order = &[0, 1, 2, 3, 4, 5, 6, 7][..32 / bits];
        match tool {
            Tool::Int | Tool::Float | Tool::Packed => {
                put("weight_scale", Dtype::BF16, if block == TENSOR { scales.reshape(&[1]) } else { scales });
                if tool == Tool::Packed {
                    put("weight_packed", Dtype::I32, packed(&codes, in_order));
                    put("weight_shape", Dtype::I64, Array::from_fn(&[2], |at| [n, k][at] as f64));
                } else {
                    put("weight", if tool == Tool::Int { Dtype::I8 } else { Dtype::F8_E4M3 }, codes);
                }
                if asymmetric && tool == Tool::Packed && block != TENSOR {
                    put("weight_zero_point", Dtype::I32, packed(&zeros.transposed(), in_order).transposed());
                } else if asymmetric {
                    put("weight_zero_point", Dtype::I8, zeros);
                }
            }
            Tool::Fp8 => {
                put("weight", Dtype::F8_E4M3, codes);
                match block {
                    TENSOR => put("weight_scale", Dtype::F32, scales.reshape(&[])),
                    _ => put("weight_scale_inv", Dtype::F32, scales),
                };
            }
            Tool::Gptq | Tool::GptqV2 => {
                let zeros = zeros.map(|zero| zero - f64::from(tool == Tool::Gptq));
                put("qweight", Dtype::I32, packed(&codes, in_order).transposed());
                put("qzeros", Dtype::I32, packed(&zeros.transposed(), in_order));
                put("scales", Dtype::F32, scales.transposed());
                put("g_idx", Dtype::I32, Array::from_fn(&[k], |at| (at / sizes[1]) as f64));
            }
            Tool::Awq => {
                let order = [0, 2, 4, 6, 1, 3, 5, 7];
                put("qweight", Dtype::I32, packed(&codes.transposed(), &order));
                put("qzeros", Dtype::I32, packed(&zeros.transposed(), &order));
                put("scales", Dtype::BF16, scales.transposed());
            }
        }
        if let Input::Static(zero) = input {
            put("input_scale", Dtype::F32, scalar(2.0));
            zero.and_then(|zero| put("input_zero_point", Dtype::I8, scalar(zero.into())));
        }
        values
    }

    pub fn write(&self) -> TempDir {
        let encode = |dtype, value: f64| match dtype {
            Dtype::BF16 => bf16::from_f64(value).to_le_bytes().to_vec(),
            Dtype::F32 => (value as f32).to_le_bytes().to_vec(),
            Dtype::F8_E4M3 => vec![F8E4M3::from_f32(value as f32).to_bits()],
            _ => (value as i64).to_le_bytes()[..dtype.bitsize() / 8].to_vec(),
        };
        let bytes =
            self.tensors.values().map(|(dtype, array)| array.data.iter().flat_map(|&it| encode(*dtype, it)));
        let bytes: Vec<Vec<u8>> = bytes.map(Iterator::collect).collect();
        let views = self.tensors.iter().zip(&bytes).map(|((name, (dtype, array)), bytes)| {
            (name, TensorView::new(*dtype, array.shape.clone(), bytes).unwrap())
        });
        let folder = tempdir().unwrap();
        safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
        fs::write(folder.path().join("config.json"), json!({"quantization_config": self.config}).to_string())
            .unwrap();
        folder
    }

    /// The folder must outlive the checkpoint.
    pub fn open(&self) -> (Checkpoint, TempDir) {
        let folder = self.write();
        (Checkpoint::open(folder.path()).unwrap(), folder)
    }
}

/// Each row in words that hold the columns `order`, from the lowest bits up, each plus half of its range.
fn packed(array: &Array, order: &[usize]) -> Array {
    let ([rows, cols], bits) = (array.extents(), 32 / order.len());
    let words = cols.div_ceil(order.len());
    Array::from_fn(&[rows, words], |at| {
        let (row, first) = (at / words, at % words * order.len());
        let columns = order.iter().enumerate().filter(|(_, col)| first + **col < cols);
        let stored = |col: usize| (array.data[row * cols + first + col] as i64 + (1 << (bits - 1))) as u32;
        columns.map(|(place, &col)| stored(col) << (place * bits)).sum::<u32>().into()
    })
}
