//! What PyTorch, NumPy and DLPack call each dtype, and how the library moves those that it lacks.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

use std::fmt::Display;
use std::sync::Arc;

use coc_core::{Scalar, name_all};
use coc_ops::DType;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyType;

/// The dtypes of a quantised weight's codes.
pub const CODES: [DType; 2] = [DType::I8, DType::F8E4M3];

/// The type of a tensor's elements. One that the library lacks moves as unsigned integers.
#[derive(Clone, PartialEq, Eq)]
pub struct Element {
    /// What the library takes it for.
    pub dtype: DType,
    /// How many of those make one element.
    pub parts: usize,
    /// Its name, if the library lacks it.
    foreign: Option<Arc<str>>,
}

impl Element {
    pub fn native(dtype: DType) -> Self {
        Self { dtype, parts: 1, foreign: None }
    }

    /// A type of `size` bytes that the library lacks. All producers must give it the same `name`.
    pub fn foreign(name: &str, size: usize) -> Self {
        let widths = [DType::U64, DType::U32, DType::U16];
        let dtype = widths.into_iter().find(|it| size.is_multiple_of(it.size())).unwrap_or(DType::U8);
        Self { dtype, parts: size / dtype.size(), foreign: Some(name.into()) }
    }

    pub fn is_foreign(&self) -> bool {
        self.foreign.is_some()
    }

    pub fn name(&self) -> &str {
        self.foreign.as_deref().unwrap_or(foreign_names(self.dtype).0)
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.dtype.size() * self.parts
    }
}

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
        Scalar::F8E4M3 => ("float8_e4m3fn", 10),
    }
}

/// Whether it is a float of any width, and so no integer.
pub fn is_float(dtype: DType) -> bool {
    foreign_names(dtype).0.contains("float")
}

/// The dtype that PyTorch or NumPy calls `name`, if the library has it.
pub fn named(name: &str) -> Option<DType> {
    let name = name.strip_prefix("torch.").unwrap_or(name);
    DType::ALL.iter().copied().find(|&dtype| foreign_names(dtype).0 == name)
}

/// Reads a dtype that a program states: a producer's own, its name, or a tensor that has it.
pub fn stated(value: &Bound<'_, PyAny>) -> PyResult<DType> {
    let name = match value.cast::<PyType>() {
        // NumPy's scalar types, such as `numpy.float32`, stand for their dtypes.
        Ok(class) => class.name()?,
        Err(_) => value.getattr_opt("dtype")?.as_ref().unwrap_or(value).str()?,
    };
    let name = name.to_cow()?;
    let dtype = named(&name).or_else(|| name.parse().ok());
    dtype.filter(|dtype| DType::FLOATS.contains(dtype)).ok_or_else(|| not_float(name))
}

/// The error for an operand of a product or a sum whose elements are of another type.
pub fn not_float(found: impl Display) -> PyErr {
    let floats = name_all(DType::FLOATS.iter().map(|&dtype| foreign_names(dtype).0), "or");
    PyTypeError::new_err(format!("it is {found}, but products and sums need {floats}"))
}
