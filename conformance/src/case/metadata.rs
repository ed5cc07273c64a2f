//! A case file's metadata, spelled as Python prints values.

use std::collections::HashMap;
use std::str::FromStr;

use coc_core::name_all;
use coc_ops::{DType, Error, Result};

/// The file's metadata, and what the caller supplies where it has none.
pub(super) struct Metadata<'a> {
    pub stored: HashMap<String, String>,
    pub supplied: &'a [(String, String)],
}

impl Metadata<'_> {
    pub fn get<T: PartialEq>(&self, key: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
        let stored = self.stored.get(key);
        let supplied = self.supplied.iter().find(|(name, _)| name == key).map(|(_, value)| value);
        let read = |text: Option<&String>| match text.map(|text| (text, parse(text.trim()))) {
            Some((text, Err(_))) if means_absent(text) => Ok(None),
            other => other.map(|(_, value)| value).transpose(),
        };
        let flag = format!("--{}", key.replace('_', "-"));
        let from_file = read(stored).map_err(|error| error.context(format_args!("metadata {key}")))?;
        match (from_file, read(supplied).map_err(|error| error.context(&flag))?, stored.zip(supplied)) {
            (Some(a), Some(b), Some((stored, supplied))) if a != b => {
                Err(Error::invalid(format!("its metadata {key} is {stored:?}, but {flag} says {supplied:?}")))
            }
            (from_file, from_flag, _) => Ok(from_file.or(from_flag)),
        }
    }

    pub fn require<T: PartialEq>(&self, key: &str, parse: impl Fn(&str) -> Result<T>) -> Result<T> {
        let missing = || {
            Error::invalid(format!("its metadata has no {key}; add it, or pass --{}", key.replace('_', "-")))
        };
        self.get(key, parse)?.ok_or_else(missing)
    }
}

pub(super) fn number<T: FromStr>(text: &str) -> Result<T> {
    text.trim().parse().map_err(|_| Error::invalid(format!("{text:?} is not a whole number")))
}

pub(super) fn boolean(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        _ => Err(Error::invalid(format!("{text:?} is neither true nor false"))),
    }
}

/// What Python and JSON print for an argument that was left out.
fn means_absent(text: &str) -> bool {
    ["", "none", "null"].iter().any(|word| word.eq_ignore_ascii_case(text.trim()))
}

/// Whole numbers with commas, or a list, a tuple or an array of them.
pub(super) fn numbers<T: FromStr>(text: &str) -> Result<Vec<T>> {
    let items = text.trim_matches(['[', ']', '(', ')']).trim();
    let parsed = match items.strip_suffix(',').unwrap_or(items) {
        items if items.is_empty() || items.contains(',') => items.split(',').map(number).collect(),
        items => items.split_whitespace().map(number).collect::<Result<_>>(),
    };
    parsed.map_err(|_| Error::invalid(format!("{text:?} is not a list of whole numbers, such as 3,0,2")))
}

/// The output and input features of a block.
pub(super) fn block(text: &str) -> Result<(usize, usize)> {
    match numbers(text.strip_prefix("torch.Size").unwrap_or(text)).as_deref() {
        Ok(&[n, k]) => Ok((n, k)),
        _ => Err(Error::invalid(format!("{text:?} is not two whole numbers, for N and K, such as 1,128"))),
    }
}

pub(super) fn bits(text: &str) -> Result<u32> {
    let bits = number(text).ok().filter(|bits| [4, 8].contains(bits));
    bits.ok_or_else(|| Error::invalid(format!("{text:?} is neither 4 nor 8")))
}

pub(super) fn real(text: &str) -> Result<f32> {
    text.parse().map_err(|_| Error::invalid(format!("{text:?} is not a number, such as 1e-6")))
}

/// A float by our name for it, or by PyTorch's.
pub(super) fn dtype(text: &str) -> Result<DType> {
    match text.to_ascii_lowercase().trim_start_matches("torch.") {
        "f16" | "fp16" | "float16" | "half" => Ok(DType::F16),
        "bf16" | "bfloat16" => Ok(DType::BF16),
        "f32" | "fp32" | "float32" | "float" => Ok(DType::F32),
        _ => Err(Error::invalid(format!("{text:?} is not {}", name_all(DType::FLOATS, "or")))),
    }
}
