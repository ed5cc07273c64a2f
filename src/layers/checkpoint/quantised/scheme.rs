//! How one linear is quantised and stored, whichever tool wrote it.

use coc_core::limits::MAX_EXTENT;
use coc_core::quant::Codes;
use fancy_regex::Regex;
use serde_json::Value;

use crate::{Error, InputQuant, Result};

#[derive(Clone, Copy)]
pub(in crate::layers::checkpoint) struct Scheme {
    pub(super) storage: Storage,
    pub(super) codes: Codes,
    /// The output and the input features that share a scale, where that is not all.
    pub(super) block: [Option<usize>; 2],
    pub(super) has_zero_point: bool,
    pub(super) input: Option<Input>,
    /// Whether only a `g_idx` can tell which group a column is in.
    pub(super) needs_group_index: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Storage {
    /// A byte for each code, in `weight`.
    Bytes,
    /// compressed-tensors' `weight_packed`.
    Packed,
    Gptq(Lowered),
    Awq,
}

/// How GPTQ's first format took 1 from each zero point.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Lowered {
    No,
    /// From whole words, so that a zero point of 0 borrows from the next. GPTQModel does that.
    ByWord,
    /// From each before packing. A zero point of 0 then overflows, and kernels disagree on what it means.
    ByCode,
}

#[derive(Clone, Copy)]
pub(super) struct Input {
    pub codes: InputQuant,
    pub scale: InputScale,
}

#[derive(Clone, Copy)]
pub(super) enum InputScale {
    Static { has_zero_point: bool },
    Dynamic { group: Option<usize> },
}

/// What the linears of `target` are: quantised, floats, or something that we refuse.
pub(super) struct Rule {
    pub target: Target,
    pub scheme: Result<Option<Scheme>>,
}

pub(super) enum Target {
    All,
    Name(String),
    /// Any name that has these dotted components in a row.
    Within(String),
    Regex(Regex),
    /// compressed-tensors' `Linear` or `Embedding`. Files hold no classes, so the name has to tell.
    Class {
        is_embedding: bool,
    },
}

impl Target {
    /// As Python's `re.match`, which is anchored only at the start.
    pub fn regex(pattern: &str) -> Result<Self> {
        let regex = Regex::new(&format!("^(?:{pattern})"));
        regex.map(Self::Regex).map_err(|error| Error::unsupported(format!("the regex {pattern:?}: {error}")))
    }

    pub fn matches(&self, name: &str) -> Result<bool> {
        Ok(match self {
            Self::All => true,
            Self::Name(own) => own == name,
            Self::Within(part) => format!(".{name}.").contains(&format!(".{part}.")),
            Self::Regex(regex) => regex
                .is_match(name)
                .map_err(|error| Error::unsupported(format!("the regex {:?}: {error}", regex.as_str())))?,
            Self::Class { is_embedding } => {
                let last = name.rsplit('.').next().unwrap_or(name);
                let names = ["embed_tokens", "embed_in", "embeddings", "wte", "wpe"];
                *is_embedding == names.iter().any(|end| last.ends_with(end))
            }
        })
    }
}

/// The error for a setting that we cannot follow.
pub(super) fn lacking(key: &str, value: &Value, supported: &str) -> Error {
    let value = if value.is_null() { "missing".to_owned() } else { value.to_string() };
    Error::unsupported(format!("{key} is {value}, but must be {supported}"))
}

/// Refuses each of `keys` that is set to anything.
pub(super) fn refuse_any(json: &Value, keys: &[&str]) -> Result<()> {
    let is_set = |value: &Value| match value {
        Value::Null | Value::Bool(false) => false,
        Value::Object(entries) => !entries.is_empty(),
        Value::Bool(true) | Value::Number(_) | Value::String(_) | Value::Array(_) => true,
    };
    let set = keys.iter().find(|&&key| is_set(&json[key]));
    set.map_or(Ok(()), |key| Err(Error::unsupported(format!("{key} is not supported"))))
}

/// The setting `key`, which must be one of `choices` in any case, or missing.
pub(super) fn choice<'c>(json: &Value, key: &str, choices: &[&'c str]) -> Result<Option<&'c str>> {
    let Some(value) = json.get(key).filter(|value| !value.is_null()) else { return Ok(None) };
    let is_it = |choice: &&str| value.as_str().is_some_and(|value| value.eq_ignore_ascii_case(choice));
    let found = choices.iter().copied().find(is_it);
    found.map(Some).ok_or_else(|| lacking(key, value, &coc_core::name_all(choices, "or")))
}

pub(super) fn flag(json: &Value, key: &str, default: bool) -> Result<bool> {
    let value = &json[key];
    value.as_bool().or(value.is_null().then_some(default)).ok_or_else(|| lacking(key, value, "true or false"))
}

/// The list of names under `key`, which may be missing.
pub(super) fn names<'j>(json: &'j Value, key: &str) -> Result<Vec<&'j str>> {
    let value = &json[key];
    let names = value.as_array().and_then(|list| list.iter().map(Value::as_str).collect());
    names.or(value.is_null().then(Vec::new)).ok_or_else(|| lacking(key, value, "a list of names"))
}

/// The size of a group or of one side of a block.
pub(super) fn extent(key: &str, value: &Value) -> Result<usize> {
    let extent = value.as_u64().filter(|extent| (1..=MAX_EXTENT as u64).contains(extent));
    extent.map(|extent| extent as usize).ok_or_else(|| lacking(key, value, "a positive size"))
}

pub(super) fn block(key: &str, value: &Value) -> Result<[Option<usize>; 2]> {
    match value.as_array().map(Vec::as_slice) {
        Some([rows, cols]) => Ok([Some(extent(key, rows)?), Some(extent(key, cols)?)]),
        _ => Err(lacking(key, value, "two sizes")),
    }
}
