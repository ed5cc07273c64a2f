//! The settings of compressed-tensors.

use coc_core::quant::Codes;
use serde_json::{Value, json};

use super::scheme::{
    Input, InputScale, Rule, Scheme, Storage, Target, block, choice, extent, flag, lacking, names, refuse_any,
};
use crate::{Error, InputQuant, Result};

const GROUP_KEYS: &[&str] = &["targets", "format", "weights", "input_activations"];
/// Those of `weights` and `input_activations`. The last three do not change what the tensors mean.
const ARGUMENT_KEYS: &[&str] = &[
    "type",
    "num_bits",
    "symmetric",
    "strategy",
    "group_size",
    "block_structure",
    "dynamic",
    "actorder",
    "scale_dtype",
    "zp_dtype",
    "observer",
    "observer_kwargs",
];

/// In the package's order: what is ignored, then names, then regexes alphabetically, then classes.
pub(super) fn rules(json: &Value) -> Result<Vec<Rule>> {
    refuse_any(json, &["kv_cache_scheme", "transform_config"])?;
    // Sparse weights that are stored with their zeros are ordinary weights.
    choice(&json["sparsity_config"], "format", &["dense"])
        .map_err(|error| error.context("sparsity_config"))?;
    let groups = &json["config_groups"];
    let groups = groups.as_object().ok_or_else(|| lacking("config_groups", groups, "an object"))?;

    let mut targets = Vec::new();
    // Of two groups with the same target, the later counts.
    for (name, group) in groups.iter().rev() {
        if !group.is_object() {
            return Err(lacking(name, group, "a scheme in full, not a preset's targets"));
        }
        let in_group = |error: Error| error.context(name);
        let scheme = if group["weights"].is_null() {
            // Such a group is for attention, whose name no linear would match.
            refuse_unknown(group, &["targets", "format"])
                .map_err(|error| in_group(error.context("without weights")))?;
            Ok(None)
        } else {
            scheme(group, json).map(Some).map_err(in_group)
        };
        targets.extend(names(group, "targets")?.into_iter().map(|target| (target, scheme.clone())));
    }
    targets.sort_by_key(|&(target, _)| (class(target).is_some(), target.starts_with("re:"), target));
    let ignored = names(json, "ignore")?.into_iter().map(|target| (target, Ok(None)));
    let rule = |(target, scheme): (&str, _)| {
        let target = match target.strip_prefix("re:") {
            Some(pattern) => Target::regex(pattern)?,
            None => class(target).unwrap_or_else(|| Target::Name(target.to_owned())),
        };
        Ok(Rule { target, scheme })
    };
    ignored.chain(targets).map(rule).collect()
}

fn class(target: &str) -> Option<Target> {
    ["Linear", "Embedding"].contains(&target).then(|| Target::Class { is_embedding: target == "Embedding" })
}

fn scheme(group: &Value, whole: &Value) -> Result<Scheme> {
    const FORMATS: [&str; 4] = ["pack-quantized", "int-quantized", "float-quantized", "naive-quantized"];
    let format = choice(if group["format"].is_null() { whole } else { group }, "format", &FORMATS)?;
    let storage = if format == Some("pack-quantized") { Storage::Packed } else { Storage::Bytes };
    refuse_unknown(group, GROUP_KEYS)?;
    let scheme = weights(&group["weights"], storage).map_err(|error| error.context("weights"))?;
    let inputs = Some(&group["input_activations"]).filter(|inputs| !inputs.is_null());
    let input = inputs.map(input).transpose().map_err(|error| error.context("input_activations"))?;
    // A dynamic scale never spans more than one of a prepared weight's groups.
    if let (Some(Input { scale: InputScale::Dynamic { group }, .. }), Some(size)) = (input, scheme.block[1])
        && !group.is_some_and(|group| size.is_multiple_of(group))
    {
        let span = group.map_or("a token".to_owned(), |group| format!("a group of {group}"));
        return Err(Error::unsupported(format!(
            "input_activations: one scale for {span} is not supported beside weights in groups of {size}"
        )));
    }
    Ok(Scheme { input, ..scheme })
}

fn weights(json: &Value, storage: Storage) -> Result<Scheme> {
    let (codes, has_zero_point) = codes(json)?;
    refuse_any(json, &["dynamic"])?;
    if storage == Storage::Packed && codes == Codes::Fp8 {
        return Err(lacking("type", &json["type"], "int in the format pack-quantized"));
    }
    let block = match strategy(json, &["tensor", "channel", "group", "block"])? {
        "tensor" => [None, None],
        "channel" => [Some(1), None],
        "group" => [Some(1), Some(extent("group_size", &json["group_size"])?)],
        _ => block("block_structure", &json["block_structure"])?,
    };
    let needs_group_index = [json!(true), json!("group"), json!("dynamic")].contains(&json["actorder"]);
    Ok(Scheme { storage, codes, block, has_zero_point, input: None, needs_group_index })
}

fn input(json: &Value) -> Result<Input> {
    let (codes, has_zero_point) = match codes(json)? {
        (Codes::Int8, has_zero_point) => (InputQuant::Int8, has_zero_point),
        (Codes::Fp8, has_zero_point) => (InputQuant::Fp8, has_zero_point),
        (Codes::Int4, _) => return Err(lacking("num_bits", &json["num_bits"], "8")),
    };
    if !flag(json, "dynamic", false)? {
        strategy(json, &["tensor"]).map_err(|error| error.context("with a static scale"))?;
        return Ok(Input { codes, scale: InputScale::Static { has_zero_point } });
    }
    if has_zero_point {
        return Err(Error::unsupported("dynamic asymmetric inputs are not supported"));
    }
    let is_grouped = strategy(json, &["token", "group"])? == "group";
    let group = is_grouped.then(|| extent("group_size", &json["group_size"])).transpose()?;
    Ok(Input { codes, scale: InputScale::Dynamic { group } })
}

/// The codes, and whether they have zero points.
fn codes(json: &Value) -> Result<(Codes, bool)> {
    let is_float = choice(json, "type", &["int", "float"])? == Some("float");
    let bits = json.get("num_bits").unwrap_or(&json!(8)).clone();
    let codes = match (is_float, bits.as_u64()) {
        (true, Some(8)) => Codes::Fp8,
        (false, Some(8)) => Codes::Int8,
        (false, Some(4)) => Codes::Int4,
        (true, _) => return Err(lacking("num_bits", &bits, "8 for the type float")),
        (false, _) => return Err(lacking("num_bits", &bits, "4 or 8")),
    };
    refuse_unknown(json, ARGUMENT_KEYS)?;
    choice(json, "scale_dtype", &["torch.float32", "torch.bfloat16", "torch.float16"])?;
    let has_zero_point = !flag(json, "symmetric", true)?;
    if is_float && has_zero_point {
        return Err(lacking("symmetric", &json["symmetric"], "true for the type float"));
    }
    Ok((codes, has_zero_point))
}

/// Where there is none, `group_size` implies it.
fn strategy<'c>(json: &Value, choices: &[&'c str]) -> Result<&'c str> {
    let implied = match json["group_size"].as_i64() {
        None => "tensor",
        Some(-1) => "channel",
        Some(_) => "group",
    };
    let stated = json.get("strategy").filter(|stated| !stated.is_null());
    let strategy = json!({"strategy": stated.unwrap_or(&implied.into())});
    choice(&strategy, "strategy", choices).map(Option::unwrap_or_default)
}

/// A setting from a later version may change what the tensors mean.
fn refuse_unknown(json: &Value, known: &[&str]) -> Result<()> {
    let entries = json.as_object().ok_or_else(|| lacking("it", json, "an object"))?;
    refuse_any(json, &Vec::from_iter(entries.keys().map(String::as_str).filter(|key| !known.contains(key))))
}
