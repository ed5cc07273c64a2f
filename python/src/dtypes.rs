//! What PyTorch and DLPack call each dtype.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

use std::fmt::Display;

use coc_core::Scalar;
use coc_ops::DType;
use pyo3::PyErr;
use pyo3::exceptions::PyTypeError;

/// Its attribute in the module `torch`, and its `DLDataTypeCode`.
pub fn foreign_names(dtype: DType) -> (&'static str, u8) {
    match dtype.exhaustive() {
        Scalar::F16 => ("float16", 2),
        Scalar::BF16 => ("bfloat16", 4),
        Scalar::F32 => ("float32", 2),
        Scalar::F64 => ("float64", 2),
        Scalar::I8 => ("int8", 0),
        Scalar::I16 => ("int16", 0),
        Scalar::I32 => ("int32", 0),
        Scalar::I64 => ("int64", 0),
        Scalar::U8 => ("uint8", 1),
        Scalar::U16 => ("uint16", 1),
        Scalar::U32 => ("uint32", 1),
        Scalar::U64 => ("uint64", 1),
    }
}

/// The error for a tensor whose elements are of any other type.
pub fn unknown(found: impl Display) -> PyErr {
    let mut known: Vec<_> = DType::FLOATS.iter().map(|&dtype| foreign_names(dtype).0).collect();
    let last = known.pop().unwrap_or_default();
    PyTypeError::new_err(format!("it is {found}, but must be {} or {last}", known.join(", ")))
}
