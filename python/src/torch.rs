//! PyTorch's tensors, read through their Python attributes.
//!
//! That is several times faster than `__dlpack__`, which also refuses parameters, and it works on
//! torch_npu. What is rare or slow anyway is in `coc_ops._torch` and `coc_ops._history`.

use coc_ops::{DType, Device, Op, Stream};
use pyo3::exceptions::{PyException, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyType};

use crate::strided::Strided;

pub struct Torch {
    tensor: Py<PyType>,
    parameter: Py<PyType>,
    dtypes: [(Py<PyAny>, DType); 3],
    helpers: Py<PyModule>,
    set_eval_frame: Py<PyAny>,
}

/// The state of autograd on this thread.
#[derive(Clone, Copy)]
pub struct Autograd {
    pub is_recording: bool,
    pub has_tangents: bool,
}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

fn history(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static HISTORY: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    Ok(HISTORY.get_or_try_init(py, || py.import("coc_ops._history").map(Bound::unbind))?.bind(py))
}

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
        let helpers = py.import("coc_ops._torch")?;
        let found = Self {
            tensor: torch.getattr("Tensor")?.cast_into()?.unbind(),
            parameter: torch.getattr("nn")?.getattr("Parameter")?.cast_into()?.unbind(),
            dtypes: [
                dtype("bfloat16", DType::BF16)?,
                dtype("float16", DType::F16)?,
                dtype("float32", DType::F32)?,
            ],
            set_eval_frame: helpers.getattr("set_eval_frame")?.unbind(),
            helpers: helpers.unbind(),
        };
        Ok(Some(TORCH.get_or_init(py, || found)))
    }

    /// Runs `body` with Dynamo off. Between two compiled graphs it would compile our helpers too, and run
    /// them on fake tensors.
    pub fn uncompiled<T>(&self, py: Python<'_>, body: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let before = self.set_eval_frame.call1(py, (py.None(),))?;
        let result = body();
        if !before.is_none(py) {
            self.set_eval_frame.call1(py, (before,))?;
        }
        result
    }

    pub fn owns(&self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        object.get_type().is_subclass(self.tensor.bind(object.py()))
    }

    /// Fails under a tracer or a transform, which would leave the call out.
    pub fn check_untraced(&self, py: Python<'_>) -> PyResult<Autograd> {
        let state = self.helpers.bind(py).call_method0(intern!(py, "check_untraced"))?;
        let (is_recording, has_tangents) = state.extract()?;
        Ok(Autograd { is_recording, has_tangents })
    }

    pub fn check_no_tangent(&self, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        self.helpers.bind(tensor.py()).call_method1("check_no_tangent", (tensor,)).map(drop)
    }

    pub fn requires_grad(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        tensor.getattr(intern!(tensor.py(), "requires_grad"))?.is_truthy()
    }

    /// Fails if autograd could not record a write to this tensor, which requires grad.
    pub fn check_output(&self, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = tensor.py();
        history(py)?.call_method1(intern!(py, "check_output"), (tensor,)).map(drop)
    }

    /// Replaces the history of `output`, so that a backward pass through it raises.
    pub fn record(
        &self,
        op: Op,
        output: &Bound<'_, PyAny>,
        sources: Vec<&Bound<'_, PyAny>>,
        in_place: bool,
    ) -> PyResult<()> {
        let (py, arguments) = (output.py(), (op.name(), output, sources, in_place));
        history(py)?.call_method1(intern!(py, "record"), arguments).map(drop)
    }

    /// The tensor whose memory holds the values of `tensor`, which may be a subclass's.
    pub fn plain<'py>(&self, tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, class) = (tensor.py(), tensor.get_type());
        if class.is(&self.tensor) || class.is(&self.parameter) {
            return Ok(tensor.clone());
        }
        self.helpers.bind(py).call_method1(intern!(py, "plain"), (tensor,))
    }

    /// Fails unless the tensor's storage holds all its elements.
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
            let elements = Strided {
                device,
                dtype,
                address: tensor.call_method0(intern!(py, "data_ptr"))?.extract()?,
                shape: tensor.getattr(intern!(py, "shape"))?.extract()?,
                strides: tensor.call_method0(intern!(py, "stride"))?.extract()?,
            };
            let offset: usize = tensor.call_method0(intern!(py, "storage_offset"))?.extract()?;
            let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
            Ok((elements, offset, storage.call_method0(intern!(py, "nbytes"))?.extract::<usize>()?))
        };
        let (elements, offset, stored) =
            layout().map_err(|error: PyErr| match error.is_instance_of::<PyException>(py) {
                true => PyValueError::new_err(format!("it is not a plain dense tensor: {}", error.value(py))),
                false => error,
            })?;
        let (start, reach) = (offset as i128 * dtype.size() as i128, elements.reach());
        // PyTorch adds the offset to a null pointer too.
        let stored = if elements.address as i128 > start { stored } else { 0 };
        if reach > 0 && start + reach > stored as i128 {
            return Err(PyValueError::new_err(format!(
                "it has no memory for its values: it needs {} bytes, but its storage has {stored}. That was \
                 freed or shrunk, or never allocated",
                start + reach
            )));
        }
        Ok(elements)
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
