//! PyTorch's tensors, read through their Python attributes.
//!
//! That is several times faster than `__dlpack__`, which also refuses parameters, and it works on
//! torch_npu. What is rare or slow anyway is in `coc_ops._torch`.

use coc_ops::{DType, Device, Stream};
use pyo3::exceptions::{PyException, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyType};

use crate::strided::Strided;

pub struct Torch {
    tensor: Py<PyType>,
    dtypes: [(Py<PyAny>, DType); 3],
    helpers: Py<PyModule>,
}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

impl Torch {
    /// PyTorch, if the program has imported it.
    pub fn get(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        if let Some(torch) = TORCH.get(py) {
            return Ok(Some(torch));
        }
        let torch = MODULES.import(py, "sys", "modules")?.get_item(intern!(py, "torch"))?;
        let Some(torch) = torch.filter(|torch| !torch.is_none()) else { return Ok(None) };
        let dtype = |name, dtype| torch.getattr(name).map(|object| (object.unbind(), dtype));
        let found = Self {
            tensor: torch.getattr("Tensor")?.cast_into()?.unbind(),
            dtypes: [
                dtype("bfloat16", DType::BF16)?,
                dtype("float16", DType::F16)?,
                dtype("float32", DType::F32)?,
            ],
            helpers: py.import("coc_ops._torch")?.unbind(),
        };
        Ok(Some(TORCH.get_or_init(py, || found)))
    }

    pub fn owns(&self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        object.get_type().is_subclass(self.tensor.bind(object.py()))
    }

    pub fn describe(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Strided> {
        let py = tensor.py();
        let dtype = tensor.getattr(intern!(py, "dtype"))?;
        let Some(&(_, dtype)) = self.dtypes.iter().find(|(known, _)| dtype.is(known)) else {
            return Err(PyTypeError::new_err(format!(
                "it is {dtype}, but must be float16, bfloat16 or float32"
            )));
        };
        let device = match tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            true => Device::Cpu,
            false => {
                let device = self.helpers.bind(py).call_method1(intern!(py, "device_of"), (tensor,))?;
                let (is_npu, ordinal) = device.extract()?;
                if is_npu { Device::Ascend(ordinal) } else { Device::Cuda(ordinal) }
            }
        };
        let layout = || {
            Ok(Strided {
                device,
                dtype,
                address: tensor.call_method0(intern!(py, "data_ptr"))?.extract()?,
                shape: tensor.getattr(intern!(py, "shape"))?.extract()?,
                strides: tensor.call_method0(intern!(py, "stride"))?.extract()?,
            })
        };
        layout().map_err(|error: PyErr| match error.is_instance_of::<PyException>(py) {
            true => PyValueError::new_err(format!("it is not a plain dense tensor: {}", error.value(py))),
            false => error,
        })
    }

    /// Whether its memory holds the negatives of its values, as the imaginary part of a conjugate does.
    pub fn is_negated(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        tensor.call_method0(intern!(tensor.py(), "is_neg"))?.is_truthy()
    }

    pub fn packed<'py>(
        &self,
        tensor: &Bound<'py, PyAny>,
        with_contents: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = tensor.py();
        self.helpers.bind(py).call_method1(intern!(py, "packed"), (tensor, with_contents))
    }

    pub fn unpack(&self, tensor: &Bound<'_, PyAny>, packed: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = tensor.py();
        self.helpers.bind(py).call_method1(intern!(py, "unpack"), (tensor, packed)).map(drop)
    }

    /// Tells autograd that the tensor has changed.
    pub fn note_write(&self, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = tensor.py();
        self.helpers.bind(py).call_method1(intern!(py, "note_write"), (tensor,)).map(drop)
    }

    /// The current stream, once all that PyTorch was asked to do so far is on it.
    pub fn current_stream(&self, py: Python<'_>, device: Device) -> PyResult<Option<Stream>> {
        let (getter, ordinal) = match device {
            Device::Cuda(ordinal) => (intern!(py, "cuda_stream"), ordinal),
            Device::Ascend(ordinal) => (intern!(py, "npu_stream"), ordinal),
            _ => return Ok(None),
        };
        let handle = self.helpers.bind(py).call_method1(getter, (ordinal,))?.extract()?;
        Ok(Some(Stream::from_raw(std::ptr::with_exposed_provenance_mut(handle))))
    }
}
