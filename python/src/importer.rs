//! Asks a tensor's producer, whichever it is, where the elements are and on which stream they are ready.

use coc_ops::{Device, Stream};
use pyo3::prelude::*;

use crate::argument::Source;
use crate::dlpack;
use crate::strided::Strided;
use crate::torch::{Autograd, DynamoPause, Torch};

/// `CU_STREAM_LEGACY`, which is also DLPack's number for CUDA's default stream.
const DEFAULT_CUDA_STREAM: usize = 1;

/// It serves one call, and must live until that has ended.
pub struct Importer<'py> {
    py: Python<'py>,
    torch: Option<&'static Torch>,
    /// It is read at the first of PyTorch's tensors.
    autograd: Option<Autograd>,
    _dynamo: Option<DynamoPause<'py>>,
}

impl<'py> Importer<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        let torch = Torch::get(py)?;
        let _dynamo = torch.map(|torch| torch.pause_dynamo(py)).transpose()?;
        Ok(Self { py, torch, autograd: None, _dynamo })
    }

    /// For the kernel of a PyTorch operator, which tracers and autograd have seen already.
    pub fn in_kernel(py: Python<'py>) -> PyResult<Self> {
        Ok(Self { py, torch: Torch::get(py)?, autograd: Some(Autograd::Above), _dynamo: None })
    }

    pub fn is_in_kernel(&self) -> bool {
        matches!(self.autograd, Some(Autograd::Above))
    }

    #[inline]
    pub fn import(&mut self, object: &Bound<'py, PyAny>, is_written: bool) -> PyResult<(Source, Strided)> {
        match self.torch {
            Some(torch) if torch.owns(object)? => {
                let autograd = self.autograd.map_or_else(|| torch.check_untraced(self.py), Ok)?;
                let (tensor, elements) = torch.import(object, is_written, *self.autograd.insert(autograd))?;
                Ok((Source::Torch(tensor), elements))
            }
            _ => {
                let stream = self.stream(dlpack::device_of(object)?)?;
                let (holder, elements) = dlpack::import(object, is_written, stream)?;
                Ok((Source::DLPack { _holder: holder }, elements))
            }
        }
    }

    /// Whether `object` is any producer's tensor.
    pub fn is_tensor(&self, object: &Bound<'py, PyAny>) -> PyResult<bool> {
        Ok(self.torch.map_or(Ok(false), |torch| torch.owns(object))?
            || object.hasattr("__dlpack_device__")?)
    }

    /// PyTorch's current stream, or else CUDA's default one. Neither is ever destroyed.
    ///
    /// Reading it also puts the copies that packed PyTorch's tensors on it.
    pub fn stream(&self, device: Device) -> PyResult<Option<Stream>> {
        let current = self.torch.map_or(Ok(None), |torch| torch.current_stream(self.py, device))?;
        Ok(match device {
            Device::Cuda(_) if current.is_none_or(|stream| stream.as_raw().is_null()) => {
                Some(Stream::from_raw(std::ptr::without_provenance_mut(DEFAULT_CUDA_STREAM)))
            }
            _ => current,
        })
    }
}
