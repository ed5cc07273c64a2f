//! Finds a model's files in a folder, or by name on the Hugging Face Hub.
//!
//! Downloads go to the cache that Python's `huggingface_hub` uses, and follow the same variables:
//! `HF_HUB_CACHE`, `HF_HOME`, `HF_ENDPOINT`, `HF_TOKEN` and `HF_HUB_OFFLINE`. What is cached is used as it
//! is, with no look for a newer revision.

mod hub;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use hub::Hub;

/// A model's files.
pub struct Model {
    name: String,
    /// `None` for a folder.
    hub: Option<Hub>,
}

impl Model {
    /// The folder `name` if there is one, and otherwise the hub's model of that name.
    pub fn find(name: &str) -> Result<Self> {
        let hub = if Path::new(name).is_dir() {
            None
        } else if name.split('/').count() <= 2 && is_plain_path(name) && !Path::new(name).exists() {
            Some(Hub::from_env()?)
        } else {
            bail!("{name:?} is neither a folder nor a hub name such as openai-community/gpt2");
        };
        Ok(Self { name: name.to_owned(), hub })
    }

    /// The path of `file`, downloaded if need be.
    pub fn file(&self, file: &str) -> Result<PathBuf> {
        self.optional_file(file)?.with_context(|| self.lacks(file))
    }

    /// As [`file`](Self::file), but `None` if the model has no such file.
    pub fn optional_file(&self, file: &str) -> Result<Option<PathBuf>> {
        match &self.hub {
            None => Ok(Some(Path::new(&self.name).join(file)).filter(|path| path.is_file())),
            Some(hub) => {
                hub.fetch(&self.name, file).with_context(|| format!("cannot get {file} of {}", self.name))
            }
        }
    }

    /// The path of `model.safetensors`, or else of `model.safetensors.index.json` with the files that it
    /// names beside it.
    pub fn weights(&self) -> Result<PathBuf> {
        if let Some(single) = self.optional_file("model.safetensors")? {
            return Ok(single);
        }
        let index = self.optional_file("model.safetensors.index.json")?;
        let index = index.with_context(|| self.lacks("model.safetensors or model.safetensors.index.json"))?;
        for file in files_of(&index).with_context(|| format!("cannot read {}", index.display()))? {
            self.file(&file)?;
        }
        Ok(index)
    }

    fn lacks(&self, file: &str) -> String {
        let name = &self.name;
        match &self.hub {
            None => format!("the folder {name} has no {file}"),
            Some(hub) if hub.offline => {
                format!("HF_HUB_OFFLINE is set, and the cache has no {file} of {name}")
            }
            Some(_) => format!("{name} is not a folder, and the hub has no {file} under that name"),
        }
    }
}

fn files_of(index: &Path) -> Result<BTreeSet<String>> {
    let index: serde_json::Value = serde_json::from_slice(&fs::read(index)?)?;
    let files = index["weight_map"].as_object().context("it has no weight_map")?.values();
    files.map(|file| Ok(file.as_str().context("its weight_map must hold file names")?.to_owned())).collect()
}

/// Whether `path` stays below the folder that it is joined to, and needs no escaping in a URL.
fn is_plain_path(path: &str) -> bool {
    path.split('/').all(|part| {
        !part.is_empty()
            && !part.starts_with('.')
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    })
}
