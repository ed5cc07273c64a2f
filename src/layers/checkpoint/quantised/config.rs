//! Finds the files that say how a checkpoint is quantised.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::scheme::{Rule, Scheme, choice, lacking};
use super::{compressed_tensors, methods};
use crate::Result;
use crate::layers::checkpoint::file::{fault, read_json};

const METHODS: [&str; 4] = ["compressed-tensors", "fp8", "gptq", "awq"];
/// Where `config.json` may have the settings. The last is that of early compressed-tensors.
const PLACES: [&str; 3] = ["/quantization_config", "/text_config/quantization_config", "/compression_config"];
/// The files that GPTQ's and AWQ's tools write, each with the method that it implies.
const TOOL_FILES: [(&str, &str); 2] = [("quantize_config.json", "gptq"), ("quant_config.json", "awq")];

/// Which linears are quantised, and how.
#[derive(Default)]
pub(in crate::layers::checkpoint) struct Config {
    path: PathBuf,
    /// The first that matches counts.
    rules: Vec<Rule>,
    /// Whether the rules name every linear that was left in floats. Most tools skip an LM head without a word.
    pub is_complete: bool,
}

impl Config {
    /// Other tools use the names of GPTQ's and AWQ's files too, so those count only if a linear `has_qweight`.
    pub fn read(folder: &Path, has_qweight: bool) -> Result<Self> {
        let mut path = folder.join("config.json");
        let model = read_object(&path)?.unwrap_or_default();
        let found = PLACES.iter().filter_map(|place| model.pointer(place)).find(|json| !json.is_null());
        let mut json = found.cloned().unwrap_or_default();
        if !json.is_null() && !json.is_object() {
            return Err(fault(&path, format_args!("quantization_config is {json}, not an object")));
        }
        for (file, method) in TOOL_FILES.into_iter().filter(|_| has_qweight) {
            let Some(Value::Object(settings)) = read_object(&folder.join(file))? else { continue };
            if json.is_null() {
                path = folder.join(file);
            }
            // config.json may have only some of the tool's settings.
            for (key, value) in settings.into_iter().chain([("quant_method".to_owned(), method.into())]) {
                if json[&key].is_null() {
                    json[&key] = value;
                }
            }
        }
        if json.is_null() {
            return Ok(Self::default());
        }
        let rules = match choice(&json, "quant_method", &METHODS) {
            Ok(Some("compressed-tensors")) => compressed_tensors::rules(&json),
            Ok(Some("fp8")) => methods::fp8(&json),
            Ok(Some("gptq")) => methods::gptq(&json),
            Ok(Some(_)) => methods::awq(&json),
            Ok(None) => Err(lacking("quant_method", &Value::Null, &coc_core::name_all(METHODS, "or"))),
            Err(error) => Err(error),
        };
        let rules = rules.map_err(|error| error.context(path.display()))?;
        Ok(Self { path, rules, is_complete: json.get("config_groups").is_some() })
    }

    /// The scheme of the linear `name`, or `None` for floats.
    pub fn scheme_of(&self, name: &str) -> Result<Option<Scheme>> {
        let in_file = |error: crate::Error| error.context(self.path.display());
        for rule in &self.rules {
            if rule.target.matches(name).map_err(in_file)? {
                return rule.scheme.clone().map_err(in_file);
            }
        }
        Ok(None)
    }
}

/// `None` if there is no such file.
fn read_object(path: &Path) -> Result<Option<Value>> {
    if path.symlink_metadata().is_err() {
        return Ok(None);
    }
    match serde_json::from_slice(&read_json(path)?) {
        Ok(object) => Ok(Some(Value::Object(object))),
        Err(error) => Err(fault(path, format_args!("it is not a JSON object: {error}"))),
    }
}
