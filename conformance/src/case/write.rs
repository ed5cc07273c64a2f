//! Writing case files and results, whole or not at all.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use coc_ops::__private::stored_dtype;
use coc_ops::{DType, Error, ErrorKind, Result};
use safetensors::Dtype;
use safetensors::tensor::TensorView as Stored;
use tempfile::NamedTempFile;

use super::{Case, expected_name};
use crate::Values;
use crate::quant::QuantOptions;

/// A tensor as it is stored.
pub struct NamedTensor {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl NamedTensor {
    /// From little-endian bytes, which must fill `shape`.
    pub fn new(name: String, dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Self {
        Self { name, dtype: stored_dtype(dtype), shape: shape.to_vec(), bytes }
    }
}

/// A safetensors file that is yet to be written.
pub struct OutputFile {
    path: PathBuf,
}

impl OutputFile {
    /// Checks that a file can be put at `path`, and leaves nothing there.
    pub fn new(path: &Path) -> Result<Self> {
        // A link is written through, not replaced.
        let file = Self { path: path.canonicalize().unwrap_or_else(|_| path.to_owned()) };
        let checked = match file.path.metadata() {
            Ok(about) if !about.is_file() => Err(io::Error::other("it is not a regular file")),
            _ if path.to_string_lossy().ends_with(std::path::is_separator) || path.file_name().is_none() => {
                Err(io::Error::other("it names no file"))
            }
            _ => file.draft().map(drop),
        };
        checked.map_err(|error| Error::invalid(file.failure(error).to_string()))?;
        Ok(file)
    }

    /// The path, with links resolved.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes a temporary file in the same folder and renames it, so that no reader sees half a file.
    pub fn write(&self, tensors: &[NamedTensor], metadata: Option<HashMap<String, String>>) -> Result<()> {
        let write = || -> io::Result<()> {
            let stored = tensors
                .iter()
                .map(|it| Stored::new(it.dtype, it.shape.clone(), &it.bytes).map(|view| (&it.name, view)));
            let stored = stored.collect::<Result<Vec<_>, _>>().map_err(io::Error::other)?;
            let bytes = safetensors::serialize(stored, metadata).map_err(io::Error::other)?;
            let mut draft = self.draft()?;
            draft.write_all(&bytes)?;
            draft.as_file().sync_all()?;
            draft.persist(&self.path)?;
            Ok(())
        };
        write().map_err(|error| self.failure(error))
    }

    fn draft(&self) -> io::Result<NamedTempFile> {
        let mut builder = tempfile::Builder::new();
        // A temporary file is private by default. This one gets the mode of any new file, under the umask.
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let folder = self.path.parent().filter(|folder| !folder.as_os_str().is_empty());
        builder.tempfile_in(folder.unwrap_or(Path::new(".")))
    }

    fn failure(&self, error: io::Error) -> Error {
        Error::new(ErrorKind::Io, format!("{} cannot be written: {error}", self.path.display()))
    }
}

fn with_commas(numbers: &[impl ToString]) -> String {
    Vec::from_iter(numbers.iter().map(ToString::to_string)).join(",")
}

impl Case {
    /// Validates it and writes it to `path`, whole or not at all.
    pub fn write(&self, path: &Path) -> Result<()> {
        self.validate()?;
        let mut metadata = vec![
            ("op", self.op.to_string()),
            ("weight_layout", self.layout.to_string()),
            ("activation", self.activation.to_string()),
            ("exact", self.exact.to_string()),
        ];
        metadata.extend(self.gated.then(|| ("gated", true.to_string())));
        metadata.extend(self.counts.as_deref().map(|counts| ("counts", with_commas(counts))));
        metadata.extend(self.output_dtype.map(|dtype| ("output_dtype", dtype.to_string())));
        metadata.extend(self.expected_flops.as_deref().map(|flops| ("expected_flops", with_commas(flops))));
        let QuantOptions { block, bits, input_quant } = self.quant;
        metadata.extend(block.map(|(n, k)| ("block", with_commas(&[n, k]))));
        metadata.extend(bits.map(|bits| ("bits", bits.to_string())));
        metadata.extend(input_quant.map(|codes| ("input_quant", codes.to_string())));
        if let Some(norm) = self.norm {
            metadata.push(("norm_eps", format!("{:?}", norm.eps())));
            metadata.push(("norm_offset", format!("{:?}", norm.offset())));
        }
        if let Some(grid) = self.grid {
            metadata.push(("ag_dim", grid.ag_dim().to_string()));
            metadata.push(("rs_dim", grid.rs_dim().to_string()));
            metadata.push(("inner_dim_is_ag", grid.inner_dim_is_ag().to_string()));
        }
        let mut tensors = Vec::new();
        for (rank, own) in self.ranks.iter().enumerate() {
            let operands = own.operands.present().map(|(role, tensor)| (role.name(), tensor));
            let quant = own.quant.named().into_iter().filter_map(|(name, tensor)| Some((name, tensor?)));
            for (name, tensor) in operands.chain(quant) {
                let name = format!("rank{rank}.{name}");
                tensors.push(NamedTensor::new(name, tensor.dtype(), tensor.shape(), tensor.to_bytes()));
            }
            for (role, Values { shape, values }) in own.expected.present() {
                let name = format!("rank{rank}.{}", expected_name(role));
                let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
                tensors.push(NamedTensor { name, dtype: Dtype::F64, shape: shape.clone(), bytes });
            }
        }
        let metadata = metadata.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        OutputFile::new(path)?.write(&tensors, Some(metadata))
    }
}
