//! A prepared weight as a PyTorch tensor and a description, since only those can be arguments of an operator.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use coc_core::Options;
use coc_core::quant::{self, Panels};
use coc_ops::{DType, Device, WeightLayout};
use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::dlpack::DLTensor;
use crate::prepared::{Held, name_of};
use crate::strided::Strided;

/// How a device's backend has packed a weight. Python cannot make one, so the backend knows its layout.
#[pyclass(frozen, module = "coc_ops._native")]
pub struct Packing {
    pub packing: quant::Packing,
    pub device: Device,
}

impl Packing {
    /// Fails unless the kernels can read `bytes`. Other contents give other numbers, and nothing worse.
    pub fn storage(&self, bytes: &Strided) -> PyResult<Options> {
        let alignment = if self.device == Device::Cpu { 64 } else { 256 };
        let is_row = bytes.shape == [1, self.packing.bytes] && (bytes.strides[1] == 1 || bytes.shape[1] < 2);
        if !(is_row && bytes.element.dtype == DType::U8 && bytes.device == self.device) {
            return Err(PyValueError::new_err(format!(
                "it must be the {} bytes that were prepared on {}, but is {:?} of {} on {}",
                self.packing.bytes,
                self.device,
                bytes.shape,
                bytes.element.name(),
                bytes.device
            )));
        }
        match self.packing.bytes == 0 || bytes.address.is_multiple_of(alignment) {
            true => Ok(Options { packing: Some(self.packing), ..Options::NONE }),
            false => Err(PyValueError::new_err(format!("its bytes must be aligned to {alignment}"))),
        }
    }
}

/// As [`Packing::storage`], for an `[N, K]` tensor whose elements lie in panels.
pub fn in_panels(weight: &Strided) -> PyResult<Options> {
    let fills = |k, n| Panels::new(weight.element.dtype, WeightLayout::Nk, (k, n)).is_some();
    match weight.shape[..] {
        [n, k] if fills(k, n) && weight.strides == [k as _, 1] && weight.device == Device::Cpu => {
            Ok(Options { in_panels: true, ..Options::NONE })
        }
        _ => Err(PyValueError::new_err(format!(
            "it must be the weight that was prepared on cpu, but is {:?} of {} on {}",
            weight.shape,
            weight.element.name(),
            weight.device
        ))),
    }
}

#[pymethods]
impl Packing {
    /// (N, K).
    #[getter]
    fn shape(&self) -> (u32, u32) {
        (self.packing.n, self.packing.k)
    }

    /// Where a static input's scale and zero point start in the bytes, as two f32.
    #[getter]
    fn input_scale_at(&self) -> Option<usize> {
        self.packing.given_bytes().map(|bytes| bytes.start)
    }

    /// Packings differ if and only if these words do.
    fn __str__(&self) -> String {
        let quant::Packing { format, k, n, layout, bytes } = self.packing;
        format!("{n}x{k} {format}: {bytes} bytes in layout {layout} on {}", self.device)
    }
}

/// A `DLManagedTensor`, and then what it points to.
#[repr(C)]
struct Exported {
    tensor: DLTensor,
    manager: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Exported),
    shape: [i64; 2],
    weight: Arc<Held>,
}

impl Drop for Exported {
    /// Queued work that got the memory as a tensor does not keep it alive.
    fn drop(&mut self) {
        let device = self.weight.linear().weight().device();
        let wait = |py: Python| {
            py.import("coc_ops._torch")?.call_method1("synchronize", (name_of(device),)).map(drop)
        };
        let may_wait = !self.weight.is_inherited();
        if device != Device::Cpu && !(may_wait && matches!(Python::try_attach(wait), Some(Ok(())))) {
            std::mem::forget(self.weight.clone());
        }
    }
}

/// A DLPack capsule of the weight's memory, which keeps that alive.
pub fn export<'py>(py: Python<'py>, weight: &Arc<Held>) -> PyResult<Bound<'py, PyCapsule>> {
    unsafe extern "C" fn delete(exported: *mut Exported) {
        // SAFETY: it came from `Box::leak`, and DLPack's consumer calls this once.
        drop(unsafe { Box::from_raw(exported) });
    }
    unsafe extern "C" fn delete_unused(capsule: *mut ffi::PyObject) {
        // SAFETY: a consumer renames the capsule, so one that has this name still owns its `Exported`.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, c"dltensor".as_ptr()) != 0 {
                delete(ffi::PyCapsule_GetPointer(capsule, c"dltensor".as_ptr()).cast());
            }
        }
    }
    let view = weight.linear().weight();
    let exported = Box::leak(Box::new(Exported {
        tensor: DLTensor::of_packed_matrix(view),
        manager: std::ptr::null_mut(),
        deleter: delete,
        shape: [view.rows() as i64, view.cols() as i64],
        weight: weight.clone(),
    }));
    exported.tensor.shape = exported.shape.as_ptr();
    let pointer = NonNull::from(exported).cast();
    // SAFETY: the pointer is valid until one of the two functions above frees it.
    unsafe { PyCapsule::new_with_pointer_and_destructor(py, pointer, c"dltensor", Some(delete_unused)) }
}
