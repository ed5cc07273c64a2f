//! What PyTorch computed: see scripts/make-layer-fixtures.py.

use std::sync::LazyLock;

use safetensors::{Dtype, SafeTensors};

use crate::array::Array;

static FIXTURES: LazyLock<SafeTensors> =
    LazyLock::new(|| SafeTensors::deserialize(include_bytes!("fixtures.safetensors")).unwrap());

pub fn fixture(group: &str, name: &str) -> Array {
    let tensor = FIXTURES.tensor(&format!("{group}.{name}")).unwrap();
    let bytes = tensor.data();
    Array::from_fn(tensor.shape(), |at| match tensor.dtype() {
        Dtype::I64 => i64::from_le_bytes(bytes.as_chunks().0[at]) as f64,
        _ => f32::from_le_bytes(bytes.as_chunks().0[at]).into(),
    })
}
