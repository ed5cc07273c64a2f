//! One safetensors file. It is read, not mapped: a mapped file that shrinks kills the process.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use coc_core::Scalar;
use parking_lot::Mutex;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::{DType, Error, ErrorKind, Result};

/// The format's own limit on a header. It serves for JSON files too.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(super) struct TensorFile {
    pub path: PathBuf,
    file: Mutex<File>,
    header: Metadata,
    data_start: u64,
}

// The lock does not poison, but every read seeks first, so a panic leaves nothing stale behind it.
impl std::panic::RefUnwindSafe for TensorFile {}

/// What safetensors calls `dtype`.
pub fn stored_dtype(dtype: DType) -> Dtype {
    match dtype.exhaustive() {
        Scalar::F16 => Dtype::F16,
        Scalar::BF16 => Dtype::BF16,
        Scalar::F32 => Dtype::F32,
        Scalar::F64 => Dtype::F64,
        Scalar::I8 => Dtype::I8,
        Scalar::I16 => Dtype::I16,
        Scalar::I32 => Dtype::I32,
        Scalar::I64 => Dtype::I64,
        Scalar::U8 => Dtype::U8,
        Scalar::U16 => Dtype::U16,
        Scalar::U32 => Dtype::U32,
        Scalar::U64 => Dtype::U64,
        Scalar::F8E4M3 => Dtype::F8_E4M3,
    }
}

/// The dtype that safetensors calls `stored`, if it is a float that the library computes on.
pub fn dtype_stored_as(stored: Dtype) -> Option<DType> {
    DType::FLOATS.iter().copied().find(|&dtype| stored_dtype(dtype) == stored)
}

pub(super) fn fault(path: &Path, what: impl Display) -> Error {
    Error::new(ErrorKind::Io, format!("{}: {what}", path.display()))
}

/// Opening anything but a plain file, such as a pipe, could wait for ever.
fn size_of_plain_file(path: &Path) -> Result<u64> {
    let metadata = fs::metadata(path).map_err(|error| fault(path, error))?;
    if metadata.is_file() { Ok(metadata.len()) } else { Err(fault(path, "it is not a plain file")) }
}

pub(super) fn read_json(path: &Path) -> Result<Vec<u8>> {
    match size_of_plain_file(path)? {
        ..=MAX_HEADER_BYTES => fs::read(path).map_err(|error| fault(path, error)),
        size => Err(fault(path, format_args!("a JSON file may have {MAX_HEADER_BYTES} bytes, not {size}"))),
    }
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        let size = size_of_plain_file(path)?;
        let mut file = File::open(path).map_err(|error| fault(path, error))?;
        let mut length = [0; 8];
        file.read_exact(&mut length).map_err(|error| {
            fault(path, format_args!("its {size} bytes hold no safetensors header: {error}"))
        })?;
        if &length == b"version " {
            return Err(fault(path, "it is a Git LFS pointer, not the checkpoint: run `git lfs pull`"));
        }
        let length = u64::from_le_bytes(length);
        if length > MAX_HEADER_BYTES.min(size.saturating_sub(8)) {
            return Err(fault(
                path,
                format_args!(
                    "it is truncated or not safetensors: it has {size} bytes, and claims a header of {length} \
                     (the limit is {MAX_HEADER_BYTES})"
                ),
            ));
        }
        let mut header = vec![0; length as usize];
        file.read_exact(&mut header).map_err(|error| fault(path, error))?;
        // This also checks that the tensors fit their shapes and tile the data without gaps.
        let header: Metadata = serde_json::from_slice(&header)
            .map_err(|error| fault(path, format_args!("the header is damaged: {error}")))?;
        let data_start = 8 + length;
        let expected = data_start.saturating_add(header.data_len() as u64);
        if size != expected {
            let state = if size < expected { "truncated" } else { "too long" };
            let what = format!("it is {state}: it has {size} bytes, and should have {expected}");
            return Err(fault(path, what));
        }
        Ok(Self { path: path.to_owned(), file: Mutex::new(file), header, data_start })
    }

    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    pub fn info(&self, name: &str) -> Result<&TensorInfo> {
        self.header.info(name).ok_or_else(|| fault(&self.path, format_args!("it lacks the tensor {name:?}")))
    }

    /// Fills `bytes` from `offset` in the data.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let mut file = self.file.lock();
        let read =
            file.seek(SeekFrom::Start(self.data_start + offset as u64)).and_then(|_| file.read_exact(bytes));
        read.map_err(|error| fault(&self.path, error))
    }
}
