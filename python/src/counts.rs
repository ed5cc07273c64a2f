//! The keyword `counts`, in the forms in which engines hold it.

use coc_ops::Device;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt, PyList, PyTuple};

use crate::dlpack;
use crate::errors::about;

/// Reads a list, a tuple, or a host array of integers.
pub fn read(counts: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    let entries = || {
        let list = plain(counts.clone())?;
        if !is_sequence(&list) {
            let fault = format!("expected a list, a tuple or a 1-D array of integers, not {counts:?}");
            return Err(PyTypeError::new_err(fault));
        }
        list.try_iter()?.enumerate().map(|(index, entry)| rows(index, &plain(entry?)?)).collect()
    };
    entries().map_err(|error| about(counts.py(), "counts", error))
}

fn is_sequence(value: &Bound<'_, PyAny>) -> bool {
    value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>()
}

/// An array's values, or its one value, as Python's own objects. Anything else stays as it is.
fn plain(value: Bound<'_, PyAny>) -> PyResult<Bound<'_, PyAny>> {
    let py = value.py();
    if is_sequence(&value) || value.is_instance_of::<PyInt>() {
        return Ok(value);
    }
    let Some(to_list) = value.getattr_opt(intern!(py, "tolist"))? else { return Ok(value) };
    let is_on_host = match value.getattr_opt(intern!(py, "is_cpu"))? {
        Some(is_cpu) => is_cpu.is_truthy()?,
        None => {
            !value.hasattr(intern!(py, "__dlpack_device__"))? || dlpack::device_of(&value)? == Device::Cpu
        }
    };
    if !is_on_host {
        let device = value.getattr_opt("device")?.map_or_else(|| "a device".into(), |it| it.to_string());
        return Err(PyValueError::new_err(format!(
            "it is on {device}, but must be on the CPU, since reading it would wait for the device"
        )));
    }
    to_list.call0()
}

fn rows(index: usize, entry: &Bound<'_, PyAny>) -> PyResult<usize> {
    if !entry.is_instance_of::<PyInt>() || entry.is_instance_of::<PyBool>() {
        return Err(PyTypeError::new_err(format!("entry {index} is {entry:?}, but must be an integer")));
    }
    entry.extract().or_else(|_| {
        let fault = if entry.lt(0)? { "negative" } else { "too large" };
        Err(PyValueError::new_err(format!("entry {index} is {entry}, which is {fault}")))
    })
}
