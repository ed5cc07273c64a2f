//! PyTorch's tensors, read through their Python attributes.
//!
//! That is several times faster than `__dlpack__`, which also refuses parameters, and it works on
//! torch_npu. What is rare or slow anyway is in `coc_ops._torch` and `coc_ops._history`.

use coc_ops::{DType, Device, Op, Stream};
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple, PyType};

use crate::dtypes::{self, Element};
use crate::strided::Strided;

pub struct Torch {
    tensor: Py<PyType>,
    parameter: Py<PyType>,
    dtypes: Vec<(Py<PyAny>, DType)>,
    helpers: Py<PyModule>,
    set_eval_frame: Py<PyAny>,
}

/// The state of autograd on this thread.
#[derive(Clone, Copy)]
pub enum Autograd {
    /// It does not see the call, and must be told.
    Unaware { is_recording: bool, has_tangents: bool },
    /// It has dealt with the operator whose kernel makes the call.
    Above,
}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

fn history(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static HISTORY: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    Ok(HISTORY.get_or_try_init(py, || py.import("coc_ops._history").map(Bound::unbind))?.bind(py))
}

/// Reads a tuple, which is quicker than extracting it as any sequence.
fn numbers<'py, T: FromPyObjectOwned<'py>>(tuple: &Bound<'py, PyAny>) -> PyResult<Vec<T>> {
    tuple.cast::<PyTuple>()?.iter().map(|number| number.extract().map_err(Into::into)).collect()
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
        let dtype = |&dtype| Some((torch.getattr(dtypes::foreign_names(dtype).0).ok()?.unbind(), dtype));
        let helpers = py.import("coc_ops._torch")?;
        let found = Self {
            tensor: torch.getattr("Tensor")?.cast_into()?.unbind(),
            parameter: torch.getattr("nn")?.getattr("Parameter")?.cast_into()?.unbind(),
            dtypes: DType::ALL.iter().filter_map(dtype).collect(),
            set_eval_frame: helpers.getattr("set_eval_frame")?.unbind(),
            helpers: helpers.unbind(),
        };
        Ok(Some(TORCH.get_or_init(py, || found)))
    }

    pub fn pause_dynamo<'py>(&'static self, py: Python<'py>) -> PyResult<DynamoPause<'py>> {
        Ok(DynamoPause { torch: self, callback: self.set_eval_frame.bind(py).call1((py.None(),))? })
    }

    pub fn owns(&self, object: &Bound<'_, PyAny>) -> PyResult<bool> {
        let class = object.get_type();
        // `issubclass` is slow here, since it asks PyTorch's metaclass.
        Ok(self.is_plain(&class) || class.is_subclass(self.tensor.bind(object.py()))?)
    }

    fn is_plain(&self, class: &Bound<'_, PyType>) -> bool {
        class.is(&self.tensor) || class.is(&self.parameter)
    }

    /// Fails under a tracer or a transform, which would leave the call out.
    pub fn check_untraced(&self, py: Python<'_>) -> PyResult<Autograd> {
        let state = self.helpers.bind(py).call_method0(intern!(py, "check_untraced"))?;
        let (is_recording, has_tangents) = state.extract()?;
        Ok(Autograd::Unaware { is_recording, has_tangents })
    }

    /// Fails if autograd could not follow what the call does to `given`, or if its values are not in memory.
    pub fn import(
        &'static self,
        given: &Bound<'_, PyAny>,
        is_written: bool,
        autograd: Autograd,
    ) -> PyResult<(TorchTensor, Strided)> {
        let py = given.py();
        let mut requires_grad = false;
        if let Autograd::Unaware { is_recording, has_tangents } = autograd {
            if has_tangents {
                self.helpers.call_method1(py, "check_no_tangent", (given,))?;
            }
            requires_grad =
                (is_recording || is_written) && given.getattr(intern!(py, "requires_grad"))?.is_truthy()?;
            if requires_grad && is_written && is_recording {
                history(py)?.call_method1(intern!(py, "check_output"), (given,))?;
            }
        }
        let plain = match self.is_plain(&given.get_type()) {
            true => given.clone(),
            false => self.helpers.bind(py).call_method1(intern!(py, "plain"), (given,))?,
        };
        let elements = self.describe(&plain)?;
        let (given, plain) = (given.clone().unbind(), plain.unbind());
        Ok((TorchTensor { torch: self, given, plain, packed: None, requires_grad }, elements))
    }

    /// Fails unless the tensor's storage holds all its elements.
    fn describe(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Strided> {
        let py = tensor.py();
        let dtype = tensor.getattr(intern!(py, "dtype"))?;
        let element = match self.dtypes.iter().find(|(known, _)| dtype.is(known)) {
            Some(&(_, dtype)) => Element::native(dtype),
            None => {
                let found = self.helpers.bind(py).call_method1(intern!(py, "element_of"), (tensor,))?;
                let (name, size): (String, _) = found.extract()?;
                Element::foreign(&name, size)
            }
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
                element,
                address: tensor.call_method0(intern!(py, "data_ptr"))?.extract()?,
                shape: numbers(&tensor.getattr(intern!(py, "shape"))?)?,
                strides: numbers(&tensor.call_method0(intern!(py, "stride"))?)?,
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
        let span = elements.span();
        let (start, reach) = (offset as i128 * elements.element.size() as i128, span.end - span.start);
        // PyTorch adds the offset to a null pointer too, so an address that low means no storage.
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

/// Keeps Dynamo off while it lives. Between two compiled graphs, Dynamo would compile our helpers too, and
/// run them on fake tensors.
pub struct DynamoPause<'py> {
    torch: &'static Torch,
    callback: Bound<'py, PyAny>,
}

impl Drop for DynamoPause<'_> {
    fn drop(&mut self) {
        let py = self.callback.py();
        if !self.callback.is_none()
            && let Err(error) = self.torch.set_eval_frame.call1(py, (&self.callback,))
        {
            error.write_unraisable(py, None);
        }
    }
}

/// A tensor of a call. PyTorch's allocator reuses its memory only behind our work on the current stream.
pub struct TorchTensor {
    torch: &'static Torch,
    given: Py<PyAny>,
    /// The tensor whose memory holds the values. It differs from `given` for a subclass.
    plain: Py<PyAny>,
    /// The copy that the library works on instead.
    packed: Option<Py<PyAny>>,
    /// It is false for a tensor that is only read while grad mode is off.
    requires_grad: bool,
}

impl TorchTensor {
    /// Whether its memory holds the negatives of its values, as the imaginary part of a conjugate does.
    pub fn is_negated(&self, py: Python<'_>) -> PyResult<bool> {
        self.plain.bind(py).call_method0(intern!(py, "is_neg"))?.is_truthy()
    }

    /// Whether its memory holds the conjugates of its values.
    pub fn is_conjugated(&self, py: Python<'_>) -> PyResult<bool> {
        self.plain.bind(py).call_method0(intern!(py, "is_conj"))?.is_truthy()
    }

    /// Makes the packed copy, and returns where its elements are.
    pub fn pack(&mut self, py: Python<'_>, with_contents: bool) -> PyResult<Strided> {
        let packed =
            self.torch.helpers.call_method1(py, intern!(py, "packed"), (&self.plain, with_contents))?;
        self.torch.describe(self.packed.insert(packed).bind(py))
    }

    /// Unpacks the result of a call that succeeded, and tells autograd if the tensor has changed.
    pub fn finish_write(&self, py: Python<'_>, succeeded: bool) -> PyResult<()> {
        let helpers = self.torch.helpers.bind(py);
        let note_write = |tensor| helpers.call_method1(intern!(py, "note_write"), (tensor,));
        match &self.packed {
            Some(packed) if succeeded => {
                helpers.call_method1(intern!(py, "unpack"), (&self.plain, packed))?
            }
            Some(_) => return Ok(()),
            None => note_write(&self.plain)?,
        };
        if !self.given.is(&self.plain) {
            note_write(&self.given)?;
        }
        Ok(())
    }

    /// The tensor, if autograd follows what is computed from it.
    pub fn tracked(&self) -> Option<&Py<PyAny>> {
        self.requires_grad.then_some(&self.given)
    }

    /// Replaces the tensor's history with `op` on the tracked `sources`, so that a backward pass through it raises.
    /// If it was computed `in_place`, its old history is a source too.
    pub fn record_history<'a>(
        &self,
        py: Python<'_>,
        op: Op,
        sources: impl Iterator<Item = &'a Py<PyAny>>,
        in_place: bool,
    ) -> PyResult<()> {
        let sources: Vec<_> = sources.filter(|source| !source.is(&self.given)).collect();
        if self.requires_grad || !sources.is_empty() {
            history(py)?.call_method1(intern!(py, "record"), (op.name(), &self.given, sources, in_place))?;
        }
        Ok(())
    }
}

/// What a prepared weight keeps of the history of the tensors that it was made from.
pub struct Origins(Py<PyAny>);

impl Origins {
    /// It is `None` if autograd follows none of `tensors`.
    pub fn of<'a>(py: Python<'_>, tensors: impl Iterator<Item = &'a TorchTensor>) -> PyResult<Option<Self>> {
        let tracked: Vec<_> = tensors.filter_map(TorchTensor::tracked).collect();
        if tracked.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self(history(py)?.call_method1("Origins", (tracked,))?.unbind())))
    }

    /// Those that autograd follows now.
    pub fn tracked(&self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        self.0.bind(py).call_method0(intern!(py, "tracked"))?.extract()
    }
}
