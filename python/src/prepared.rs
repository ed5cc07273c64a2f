//! The class `coc_ops.PreparedWeight`.

use std::sync::Arc;

use coc_ops::{Device, Linear, WeightLayout};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::importer::Importer;
use crate::member::forks;
use crate::packed::{self, Packing};
use crate::torch::Origins;

/// An immutable copy of a weight, from `Context.prepare`. It stands wherever a weight does.
///
/// It serves every context on its device, also after its own has been closed.
#[pyclass(frozen, weakref, module = "coc_ops")]
pub struct PreparedWeight {
    held: Arc<Held>,
    /// That of the tensor which it was made from.
    layout: WeightLayout,
    origins: Option<Origins>,
    operands: PyOnceLock<Py<PyAny>>,
}

/// The weight's memory, which a PyTorch tensor may share.
pub struct Held {
    /// It is `None` only during the drop.
    weight: Option<coc_ops::PreparedWeight>,
    /// The value of `forks` in the process that made it.
    forks: usize,
}

/// As PyTorch writes it.
pub fn name_of(device: Device) -> String {
    match device {
        Device::Ascend(ordinal) => format!("npu:{ordinal}"),
        device => device.to_string(),
    }
}

impl Held {
    pub fn is_inherited(&self) -> bool {
        self.forks != forks()
    }

    fn weight(&self) -> &coc_ops::PreparedWeight {
        self.weight.as_ref().expect("only the drop takes it")
    }

    pub fn linear(&self) -> Linear<'_> {
        Linear::prepared(self.weight())
    }
}

impl PreparedWeight {
    pub fn new(weight: coc_ops::PreparedWeight, layout: WeightLayout, origins: Option<Origins>) -> Self {
        let held = Arc::new(Held { weight: Some(weight), forks: forks() });
        Self { held, layout, origins, operands: PyOnceLock::new() }
    }

    fn weight(&self) -> &coc_ops::PreparedWeight {
        self.held.weight()
    }

    pub fn linear(&self) -> Linear<'_> {
        self.held.linear()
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
        name_of(self.weight().device())
    }

    /// Its `weight` and `packing` for `torch.ops.coc`. Dynamo reads an attribute, but cannot call a method.
    #[getter(_operands)]
    fn operands<'a>(&'a self, py: Python<'_>) -> PyResult<&'a Py<PyAny>> {
        self.operands.get_or_try_init(py, || {
            let _without_dynamo = Importer::new(py)?;
            let (options, device) = (self.linear().options(), self.weight().device());
            let packing = options.packing.map(|packing| Packing { packing, device });
            let is_kn = options.layout == WeightLayout::Kn;
            let arguments = (packed::export(py, &self.held)?, is_kn, options.in_panels, packing);
            py.import("coc_ops.torch._packed")?.call_method1("operands", arguments).map(Bound::unbind)
        })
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

impl Drop for Held {
    fn drop(&mut self) {
        let Some(weight) = self.weight.take().filter(|weight| weight.device() != Device::Cpu) else { return };
        if self.is_inherited() {
            // A vendor's library cannot be called in a forked child.
            return std::mem::forget(weight);
        }
        // Freeing waits for the device, whose work may in turn wait for another thread's call.
        Python::try_attach(|py| py.detach(|| drop(weight)));
    }
}
