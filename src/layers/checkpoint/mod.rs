//! Safetensors checkpoints, of which a rank reads only its own shards.

mod file;
mod joined;
mod linear;
mod module;
mod quantised;
mod read;
mod stored;

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;
use std::{fmt, fs};

use crate::{Error, Result};
use file::{TensorFile, fault};
pub use file::{dtype_stored_as, stored_dtype};
pub use joined::JoinedTensor;
pub use linear::StoredLinear;
use module::Module;
use quantised::Config;
pub use stored::StoredTensor;

const INDEX_SUFFIX: &str = ".safetensors.index.json";
const FILE_SUFFIX: &str = ".safetensors";
/// What follows a weight's name in that of its scales. The last is bitsandbytes', whose codes may pose as floats.
const SCALE_SUFFIXES: [&str; 3] = ["_scale", "_scale_inv", ".absmax"];

/// A safetensors checkpoint of one or several files. Opening it reads and checks only their headers.
pub struct Checkpoint {
    path: PathBuf,
    files: Vec<TensorFile>,
    /// For each tensor, its file's number in `files`.
    file_of: BTreeMap<String, usize>,
    /// Read for the first linear, so that plain tensors load whatever the config says.
    config: OnceLock<Result<Config>>,
}

impl Checkpoint {
    /// Opens a `.safetensors` file, the `.json` index of several, or a folder. A folder must hold one
    /// `*.safetensors.index.json`, or else `model.safetensors`, or else files that share no tensor name.
    ///
    /// A missing or damaged file is an [`Io`](crate::ErrorKind::Io) error that names it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (files, file_of, config) = Default::default();
        let mut checkpoint = Self { path: path.to_owned(), files, file_of, config };
        for path in if path.is_dir() { files_in(path)? } else { vec![path.to_owned()] } {
            match path.extension().is_some_and(|extension| extension == "json") {
                true => checkpoint.add_index(&path)?,
                false => checkpoint.add_file(&path)?,
            }
        }
        Ok(checkpoint)
    }

    /// The names of its tensors, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.file_of.keys().map(String::as_str)
    }

    /// The tensor called `name`, not yet read.
    pub fn tensor(&self, name: &str) -> Result<StoredTensor<'_>> {
        let Some((name, &file)) = self.file_of.get_key_value(name) else {
            let similar = self.names().find(|other| other.ends_with(name) || name.ends_with(other));
            let packed = || {
                let stem = name.strip_suffix("weight")?;
                let stored = |end| self.file_of.get_key_value(&format!("{stem}{end}"));
                ["weight_packed", "qweight"].into_iter().find_map(stored).map(|(name, _)| name.as_str())
            };
            let similar = packed().or(similar);
            let hint = similar.map_or(String::new(), |other| format!("; it has {other:?}"));
            return Err(Error::invalid(format!("{} has no tensor {name:?}{hint}", self.path.display())));
        };
        let has = |end: &&str| self.file_of.contains_key(&format!("{name}{end}"));
        let is_scaled = name.ends_with("weight") && SCALE_SUFFIXES.iter().any(has);
        StoredTensor::new(&self.files[file], name, is_scaled)
    }

    /// The weight of the linear `name`, such as `model.layers.0.mlp.down_proj`, not yet read. Floats must be `[N, K]`.
    ///
    /// The `config.json` beside the checkpoint says whether and how it is quantised, or else GPTQ's
    /// `quantize_config.json` or AWQ's `quant_config.json`. A scheme that we lack is
    /// [`Unsupported`](crate::ErrorKind::Unsupported), and tensors that contradict it are an
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument).
    pub fn linear(&self, name: &str) -> Result<StoredLinear<'_>> {
        let read = || {
            let folder =
                if self.path.is_dir() { &self.path } else { self.path.parent().unwrap_or(&self.path) };
            Config::read(folder, self.names().any(|name| name.ends_with(".qweight")))
        };
        let config = self.config.get_or_init(read).as_ref().map_err(Error::clone)?;
        let linear = StoredLinear::new(name, Module::new(self, name)?, config);
        linear.map_err(|error| error.context(format_args!("the linear {name:?}")))
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let file = TensorFile::open(path)?;
        for name in file.names() {
            if let Some(other) = self.file_of.insert(name.clone(), self.files.len()) {
                let other = self.files[other].path.display();
                return Err(fault(path, format_args!("the tensor {name:?} is also in {other}")));
            }
        }
        self.files.push(file);
        Ok(())
    }

    fn add_index(&mut self, path: &Path) -> Result<()> {
        let index: serde_json::Value = serde_json::from_slice(&file::read_json(path)?)
            .map_err(|error| fault(path, format_args!("the index is not JSON: {error}")))?;
        let entries = index["weight_map"].as_object();
        let entries = entries.ok_or_else(|| fault(path, "the index has no \"weight_map\" object"))?;
        let stays_inside = |file: &&Path| file.components().all(|part| matches!(part, Component::Normal(_)));
        for (name, entry) in entries {
            let file = entry.as_str().map(Path::new).filter(stays_inside).ok_or_else(|| {
                fault(
                    path,
                    format_args!("{name:?} is mapped to {entry}, which is no file in the index's folder"),
                )
            })?;
            let file = path.parent().unwrap_or(Path::new("")).join(file);
            let number = self.files.iter().position(|open| open.path == file).unwrap_or(self.files.len());
            if number == self.files.len() {
                self.files.push(TensorFile::open(&file)?);
            }
            self.files[number].info(name).map_err(|error| error.context(path.display()))?;
            self.file_of.insert(name.clone(), number);
        }
        Ok(())
    }
}

fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = paths.map_err(|error| fault(folder, error))?;
    paths.sort();
    let ending_in = |suffix| -> Vec<PathBuf> {
        paths.iter().filter(|path| path.to_string_lossy().ends_with(suffix)).cloned().collect()
    };
    let (indexes, files, usual) =
        (ending_in(INDEX_SUFFIX), ending_in(FILE_SUFFIX), folder.join("model.safetensors"));
    match indexes.len() {
        0 if files.is_empty() => Err(fault(folder, "the folder has no .safetensors file")),
        0 if files.contains(&usual) => Ok(vec![usual]),
        0 => Ok(files),
        1 => Ok(indexes),
        _ => Err(fault(folder, format_args!("the folder has several indexes; open one of {indexes:?}"))),
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoint({}, {} tensors)", self.path.display(), self.file_of.len())
    }
}
