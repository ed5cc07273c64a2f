//! NumPy's arrays of the dtypes that DLPack lacks: dates, strings, records, long doubles and extensions.

use coc_ops::Device;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::dtypes::{self, Element};
use crate::strided::Strided;

/// Where the elements of such an array are while it lives, and whether they are read-only. It is `None` if
/// `object` is not one, or if its strides are not whole elements.
pub fn describe(object: &Bound<'_, PyAny>) -> PyResult<Option<(Strided, bool)>> {
    let numpy = object.py().import("sys")?.getattr("modules")?.call_method1("get", ("numpy",))?;
    if numpy.is_none() || !object.is_instance(&numpy.getattr("ndarray")?)? {
        return Ok(None);
    }
    // A subclass may redefine its attributes, so they are read from a plain view.
    let array = numpy.call_method1("asarray", (object,))?;
    let dtype = array.getattr("dtype")?;
    let name = dtype.to_string();
    if dtype.getattr("hasobject")?.is_truthy()? {
        let fault = format!("it is {name}, whose elements are pointers into this process");
        return Err(PyTypeError::new_err(fault));
    }
    let size: isize = dtype.getattr("itemsize")?.extract()?;
    let strides: Vec<isize> = array.getattr("strides")?.extract()?;
    if size <= 0 || strides.iter().any(|stride| stride % size != 0) {
        return Ok(None);
    }
    let (address, is_read_only) = array.getattr("__array_interface__")?.get_item("data")?.extract()?;
    let foreign = || Element::foreign(&name, size.cast_unsigned());
    let elements = Strided {
        device: Device::Cpu,
        address,
        element: dtypes::named(&name).map_or_else(foreign, Element::native),
        shape: array.getattr("shape")?.extract()?,
        strides: strides.iter().map(|stride| stride / size).collect(),
    };
    Ok(Some((elements, is_read_only)))
}
