//! Any other producer's tensors, through DLPack.

use std::ffi::c_void;
use std::ptr::null;

use coc_ops::{DType, Device, Stream, TensorView};
use pyo3::exceptions::{PyBufferError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyCapsule, PyDict};

use crate::dtypes::{self, Element};
use crate::numpy;
use crate::strided::Strided;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const EXTENSION: i32 = 12;
const CUDA_MANAGED: i32 = 13;

/// What each `DLDataTypeCode` is called. The first six are followed by their width.
const KINDS: [&str; 18] = [
    "int",
    "uint",
    "float",
    "handle",
    "bfloat",
    "complex",
    "bool",
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
];

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// The unversioned `DLManagedTensor` starts with it.
#[repr(C)]
pub struct DLTensor {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    dtype: DLDataType,
    pub shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

impl DLTensor {
    /// It still needs its `shape`.
    pub fn of_packed_matrix(view: TensorView) -> Self {
        let device = match view.device() {
            Device::Cuda(ordinal) => [CUDA, ordinal as i32],
            // PyTorch gives this type to the device of a plug-in, such as torch_npu.
            Device::Ascend(ordinal) => [EXTENSION, ordinal as i32],
            _ => [CPU, 0],
        };
        let (code, bits) = (dtypes::foreign_names(view.dtype()).1, 8 * view.dtype().size() as u8);
        let (data, dtype) = (view.matrix().ptr.cast(), DLDataType { code, bits, lanes: 1 });
        Self { data, device, ndim: 2, dtype, shape: null(), strides: null(), byte_offset: 0 }
    }
}

#[repr(C)]
struct DLDataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

/// Only its version is the same in every major version.
#[repr(C)]
struct DLManagedTensorVersioned {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: DLTensor,
}

pub fn device_of(object: &Bound<'_, PyAny>) -> PyResult<Device> {
    let Some(ask) = object.getattr_opt(intern!(object.py(), "__dlpack_device__"))? else {
        let kind = object.get_type().name()?;
        return Err(PyTypeError::new_err(format!(
            "expected a PyTorch tensor or a DLPack producer, not {kind}"
        )));
    };
    let (kind, ordinal) = ask.call0()?.extract()?;
    device([kind, ordinal])
}

fn device([kind, ordinal]: [i32; 2]) -> PyResult<Device> {
    match (kind, usize::try_from(ordinal)) {
        (CPU | CUDA_HOST, _) => Ok(Device::Cpu),
        (CUDA | CUDA_MANAGED, Ok(ordinal)) => Ok(Device::Cuda(ordinal)),
        _ => Err(PyValueError::new_err(format!(
            "it is on DLPack device ({kind}, {ordinal}), but must be on the CPU or a CUDA device. DLPack \
             cannot order work on an NPU, so pass torch_npu's tensors there"
        ))),
    }
}

/// Asks the producer for its tensor, ready for work on `stream`. Returns the object that holds it, too.
pub fn import<'py>(
    object: &Bound<'py, PyAny>,
    is_written: bool,
    stream: Option<Stream>,
) -> PyResult<(Py<PyAny>, Strided)> {
    // Making this dict for each tensor would slow a small call noticeably.
    static VERSIONED: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let (py, method) = (object.py(), intern!(object.py(), "__dlpack__"));
    let versioned = || [(intern!(py, "max_version"), (1, 0))].into_py_dict(py).map(Bound::unbind);
    let ask = |options: &Bound<'py, PyDict>| {
        let Some(stream) = stream else { return object.call_method(method, (), Some(options)) };
        let options = options.copy()?;
        options.set_item(intern!(py, "stream"), stream.as_raw().addr())?;
        object.call_method(method, (), Some(&options))
    };
    let capsule = match ask(VERSIONED.get_or_try_init(py, versioned)?.bind(py)) {
        // A producer from before DLPack 1.0 does not know `max_version`.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => ask(&PyDict::new(py)),
        result => result,
    };
    let (holder, elements, is_read_only) = match capsule {
        Ok(capsule) => {
            let (tensor, flags) = open(capsule.cast()?)?;
            let elements = describe(tensor)?;
            (capsule, elements, flags & (READ_ONLY | IS_COPIED) != 0)
        }
        Err(error) if error.is_instance_of::<PyBufferError>(py) => {
            let fault =
                || PyValueError::new_err(format!("its producer cannot export it: {}", error.value(py)));
            let (elements, is_read_only) = numpy::describe(object)?.ok_or_else(fault)?;
            (object.clone(), elements, is_read_only)
        }
        Err(error) => return Err(error),
    };
    if is_written && is_read_only {
        return Err(PyValueError::new_err("it is read-only, or its producer gave a copy"));
    }
    Ok((holder.unbind(), elements))
}

fn open<'a>(capsule: &'a Bound<'_, PyCapsule>) -> PyResult<(&'a DLTensor, u64)> {
    if capsule.is_valid_checked(Some(c"dltensor")) {
        // SAFETY: a capsule of this name holds a `DLManagedTensor` for as long as it lives.
        return Ok((unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast().as_ref() }, 0));
    }
    let pointer = capsule.pointer_checked(Some(c"dltensor_versioned"))?;
    // SAFETY: a capsule of this name holds a struct that starts with its version.
    let [major, minor] = unsafe { pointer.cast::<[u32; 2]>().read() };
    if major != 1 {
        return Err(PyValueError::new_err(format!(
            "it comes as DLPack {major}.{minor}, but only 1.x is known"
        )));
    }
    // SAFETY: a capsule of major version 1 holds this struct for as long as it lives.
    let versioned: &DLManagedTensorVersioned = unsafe { pointer.cast().as_ref() };
    Ok((&versioned.tensor, versioned.flags))
}

fn element_of(&DLDataType { code, bits, lanes }: &DLDataType) -> PyResult<Element> {
    let fits = |&&dtype: &&DType| {
        (dtypes::foreign_names(dtype).1, 8 * dtype.size(), 1) == (code, bits.into(), lanes)
    };
    if let Some(&dtype) = DType::ALL.iter().find(fits) {
        return Ok(Element::native(dtype));
    }
    let kind = match KINDS.get(usize::from(code)) {
        Some(kind) if code < 6 => format!("{kind}{bits}"),
        Some(kind) => (*kind).to_owned(),
        None => format!("DLPack's type {code} of {bits} bits"),
    };
    let name = if lanes == 1 { kind } else { format!("{kind}_x{lanes}") };
    let bits = usize::from(bits) * usize::from(lanes);
    if bits == 0 || !bits.is_multiple_of(8) {
        return Err(PyTypeError::new_err(format!("it is {name}, whose elements are not whole bytes")));
    }
    Ok(Element::foreign(&name, bits / 8))
}

fn describe(tensor: &DLTensor) -> PyResult<Strided> {
    let element = element_of(&tensor.dtype)?;
    let numbers = |list: *const i64| match usize::try_from(tensor.ndim) {
        // SAFETY: the producer gives `ndim` numbers at each of its two lists that is not null.
        Ok(len) if !list.is_null() => unsafe { std::slice::from_raw_parts(list, len) },
        _ => &[],
    };
    let shape = numbers(tensor.shape).iter().map(|&extent| usize::try_from(extent));
    let shape: Vec<_> =
        shape.collect::<Result<_, _>>().map_err(|_| PyValueError::new_err("it has a negative extent"))?;
    let mut strides: Vec<_> = numbers(tensor.strides).iter().map(|&stride| stride as isize).collect();
    if strides.is_empty() {
        let packed =
            |axis| shape[axis + 1..].iter().fold(1, |all: isize, &it| all.saturating_mul(it as isize));
        strides = (0..shape.len()).map(|axis: usize| packed(axis)).collect();
    }
    let address = tensor.data.expose_provenance().wrapping_add(tensor.byte_offset as usize);
    Ok(Strided { device: device(tensor.device)?, address, element, shape, strides })
}
