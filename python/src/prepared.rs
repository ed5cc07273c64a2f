//! The class `coc_ops.PreparedWeight`.

use coc_ops::{Device, Linear, WeightLayout};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::member::forks;
use crate::torch::Origins;

/// An immutable copy of a weight, from `Context.prepare`. It stands wherever a weight does.
///
/// It serves every context on its device, also after its own has been closed.
#[pyclass(frozen, weakref, module = "coc_ops")]
pub struct PreparedWeight {
    /// It is `None` only during the drop.
    weight: Option<coc_ops::PreparedWeight>,
    /// That of the tensor which it was made from.
    layout: WeightLayout,
    origins: Option<Origins>,
    /// The value of `forks` in the process that made it.
    forks: usize,
}

impl PreparedWeight {
    pub fn new(weight: coc_ops::PreparedWeight, layout: WeightLayout, origins: Option<Origins>) -> Self {
        Self { weight: Some(weight), layout, origins, forks: forks() }
    }

    fn weight(&self) -> &coc_ops::PreparedWeight {
        self.weight.as_ref().expect("only the drop takes it")
    }

    pub fn linear(&self) -> Linear<'_> {
        Linear::prepared(self.weight())
    }

    /// The tensors that would get a gradient through it, if it had one.
    pub fn tracked(&self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        self.origins.as_ref().map_or(Ok(Vec::new()), |origins| origins.tracked(py))
    }
}

#[pymethods]
impl PreparedWeight {
    /// The input features.
    #[getter]
    fn k(&self) -> usize {
        self.weight().k()
    }

    /// The output features. A gate halves them.
    #[getter]
    fn n(&self) -> usize {
        self.weight().n()
    }

    /// That of the tensor which it was made from.
    #[getter]
    fn shape(&self) -> (usize, usize) {
        if self.layout == WeightLayout::Kn { (self.k(), self.n()) } else { (self.n(), self.k()) }
    }

    /// The memory that it takes, scales included.
    #[getter]
    fn nbytes(&self) -> usize {
        self.weight().nbytes()
    }

    /// cpu, cuda:N or npu:N.
    #[getter]
    fn device(&self) -> String {
        match self.weight().device() {
            Device::Ascend(ordinal) => format!("npu:{ordinal}"),
            device => device.to_string(),
        }
    }

    fn __repr__(&self) -> String {
        format!("<coc_ops.PreparedWeight: {:?}, {} bytes>", self.weight(), self.nbytes())
    }

    fn __copy__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (_memo, /))]
    fn __deepcopy__(this: Py<Self>, _memo: &Bound<'_, PyAny>) -> Py<Self> {
        this
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(PyTypeError::new_err(
            "a PreparedWeight cannot be pickled, since its layout suits only this machine: save the tensors \
             that it was made from, and prepare them again",
        ))
    }
}

impl Drop for PreparedWeight {
    fn drop(&mut self) {
        let Some(weight) = self.weight.take().filter(|weight| weight.device() != Device::Cpu) else { return };
        if self.forks != forks() {
            // A vendor's library cannot be called in a forked child.
            return std::mem::forget(weight);
        }
        // Freeing waits for the device, whose work may in turn wait for another thread's call.
        Python::try_attach(|py| py.detach(|| drop(weight)));
    }
}
