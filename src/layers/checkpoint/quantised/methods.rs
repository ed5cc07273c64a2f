//! The settings of the methods that have one scheme for the whole model: fp8, GPTQ and AWQ.

use coc_core::quant::Codes;
use serde_json::Value;

use super::scheme::{
    Input, InputScale, Lowered, Rule, Scheme, Storage, Target, block, choice, extent, flag, lacking, names,
    refuse_any,
};
use crate::{Error, InputQuant, Result};

pub(super) fn fp8(json: &Value) -> Result<Vec<Rule>> {
    refuse_any(json, &["kv_cache_scheme"])?;
    choice(json, "fmt", &["e4m3"])?;
    // ue8m0 would round the input's scales up to powers of two.
    choice(json, "scale_fmt", &["float"])?;
    let size = &json["weight_block_size"];
    let block = if size.is_null() { [None, None] } else { block("weight_block_size", size)? };
    let scale = match choice(json, "activation_scheme", &["dynamic", "static"])? {
        Some("static") => InputScale::Static { has_zero_point: false },
        _ => InputScale::Dynamic { group: block[1] },
    };
    let (storage, codes, input) = (Storage::Bytes, Codes::Fp8, Some(Input { codes: InputQuant::Fp8, scale }));
    let scheme = Scheme { storage, codes, block, has_zero_point: false, input, needs_group_index: false };
    let mut rules = skipped(json)?;
    rules.push(Rule { target: Target::All, scheme: Ok(Some(scheme)) });
    Ok(rules)
}

pub(super) fn gptq(json: &Value) -> Result<Vec<Rule>> {
    with_overrides(json, |json| {
        let formats = ["checkpoint_format", "format"].map(|key| choice(json, key, &["gptq", "gptq_v2"]));
        let quantisers = json["meta"]["quantizer"].to_string();
        let lowered = match formats.into_iter().collect::<Result<Vec<_>>>()?[..] {
            [Some(one), Some(other)] if one != other => {
                return Err(Error::invalid(format!("checkpoint_format is {one}, but format is {other}")));
            }
            [Some("gptq_v2"), _] | [_, Some("gptq_v2")] => Lowered::No,
            _ if quantisers.contains("gptqmodel") => Lowered::ByWord,
            _ => Lowered::ByCode,
        };
        let scheme = grouped(json, Storage::Gptq(lowered), !flag(json, "sym", true)?)?;
        let reorders = flag(json, "desc_act", false)? && !flag(json, "static_groups", false)?;
        Ok(Scheme { needs_group_index: reorders && scheme.block[1].is_some(), ..scheme })
    })
}

pub(super) fn awq(json: &Value) -> Result<Vec<Rule>> {
    with_overrides(json, |json| {
        for key in ["version", "format", "checkpoint_format"] {
            choice(json, key, &["gemm"])?;
        }
        if json["backend"] == "llm-awq" {
            return Err(Error::unsupported("the backend llm-awq is not supported"));
        }
        let scheme = grouped(json, Storage::Awq, flag(json, "zero_point", true)?)?;
        if scheme.codes == Codes::Int4 { Ok(scheme) } else { Err(lacking("bits", &8.into(), "4 for AWQ")) }
    })
}

/// What GPTQ and AWQ share. AutoAWQ's own file has other names for the sizes.
fn grouped(json: &Value, storage: Storage, has_zero_point: bool) -> Result<Scheme> {
    refuse_any(json, &["is_marlin_format", "activation", "rotation", "adapter"])?;
    choice(json, "pack_dtype", &["int32"])?;
    let [bits, group] = [("bits", "w_bit"), ("group_size", "q_group_size")]
        .map(|(key, other)| json.get(key).unwrap_or(&json[other]));
    let codes = match bits.as_u64() {
        Some(4) => Codes::Int4,
        Some(8) => Codes::Int8,
        _ => return Err(lacking("bits", bits, "4 or 8")),
    };
    let group = (group != -1).then(|| extent("group_size", group)).transpose()?;
    Ok(Scheme {
        storage,
        codes,
        block: [Some(1), group],
        has_zero_point,
        input: None,
        needs_group_index: false,
    })
}

/// GPTQModel's `dynamic` maps regexes to the settings that differ. One that starts with `-:` leaves floats.
///
/// The order of the others is lost in parsing. If that gives a linear the wrong one, its shapes do not fit.
fn with_overrides(json: &Value, scheme: impl Fn(&Value) -> Result<Scheme>) -> Result<Vec<Rule>> {
    let (mut rules, mut changed) = (skipped(json)?, Vec::new());
    for (pattern, changes) in json["dynamic"].as_object().into_iter().flatten() {
        if let Some(pattern) = pattern.strip_prefix("-:") {
            rules.push(Rule { target: Target::regex(pattern)?, scheme: Ok(None) });
            continue;
        }
        let mut json = json.clone();
        changes.as_object().into_iter().flatten().for_each(|(key, value)| json[key] = value.clone());
        let target = Target::regex(pattern.strip_prefix("+:").unwrap_or(pattern))?;
        changed
            .push(Rule { target, scheme: scheme(&json).map(Some).map_err(|error| error.context(pattern)) });
    }
    rules.extend(changed);
    rules.push(Rule { target: Target::All, scheme: Ok(Some(scheme(json)?)) });
    Ok(rules)
}

fn skipped(json: &Value) -> Result<Vec<Rule>> {
    let names = [names(json, "modules_to_not_convert")?, names(json, "ignored_layers")?].concat();
    let rule = |name: &str| Rule { target: Target::Within(name.to_owned()), scheme: Ok(None) };
    Ok(names.into_iter().map(rule).collect())
}
