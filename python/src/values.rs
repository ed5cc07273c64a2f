//! The arguments of `prepare` that hold values: tensors on the host or the device, or plain numbers.

use coc_core::{Matrix, Role, Scalar};
use coc_ops::{Context, DType, Device, Element, Error, F8E4M3, Result, TensorView, bf16, f16};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::argument::{Argument, Source, Usage};
use crate::dtypes;
use crate::errors::about;
use crate::importer::Importer;
use crate::strided::Strided;

/// What the values of an argument are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Weight,
    Scale,
    ZeroPoint,
}

pub struct Values {
    /// The Python argument that errors name.
    pub name: &'static str,
    /// It is `None` for a plain number.
    pub tensor: Option<Argument>,
    number: f64,
    /// Holds a host tensor whose strides the library cannot take.
    packed: Vec<u64>,
}

impl Values {
    /// An error names the argument.
    pub fn read<'py>(
        importer: &mut Importer<'py>,
        name: &'static str,
        kind: Kind,
        object: &Bound<'py, PyAny>,
    ) -> PyResult<Self> {
        let mut read = || match kind == Kind::Weight || importer.is_tensor(object)? {
            true => Ok((Some(tensor(importer, name, kind, object)?), 0.0)),
            false => Ok((None, number(kind, object)?)),
        };
        let (tensor, number) = read().map_err(|error| about(object.py(), name, error))?;
        Ok(Self { name, tensor, number, packed: Vec::new() })
    }

    pub fn device(&self) -> Device {
        self.tensor.as_ref().map_or(Device::Cpu, |tensor| tensor.elements.device)
    }

    pub fn shape(&self) -> &[usize] {
        self.tensor.as_ref().map_or(&[], |tensor| &tensor.elements.shape)
    }

    pub fn view(&mut self, context: &Context) -> Result<TensorView<'_>> {
        match &mut self.tensor {
            // SAFETY: the number stays borrowed.
            None => unsafe {
                TensorView::from_raw_parts(
                    Device::Cpu,
                    (&raw const self.number).cast(),
                    DType::F64,
                    &[],
                    None,
                )
            },
            // A context on a device would pack it by uploading a few elements at a time.
            Some(tensor) if tensor.awaits_packing() && tensor.elements.device == Device::Cpu => {
                // SAFETY: the argument holds its elements, which are on the host.
                unsafe { tensor.elements.pack_on_host(&mut self.packed) }
            }
            Some(tensor) => Ok(tensor.view(context)?.into_view()),
        }
    }

    /// All of them, in row-major order.
    #[deny(clippy::wildcard_enum_match_arm)]
    pub fn numbers(&mut self, context: &Context) -> Result<Vec<f64>> {
        let view = self.view(context)?;
        match view.dtype().exhaustive() {
            Scalar::F16 => widened(context, view, f16::to_f64),
            Scalar::BF16 => widened(context, view, bf16::to_f64),
            Scalar::F32 => widened::<f32>(context, view, f64::from),
            Scalar::F64 => {
                let bits = Matrix { dtype: DType::U64, ..view.matrix() };
                // SAFETY: these are the same elements. `f64` is no `Element`, so they are read as their bits.
                let bits = unsafe { TensorView::from_matrix(bits, view.device(), view.owner()) };
                widened(context, bits, f64::from_bits)
            }
            Scalar::F8E4M3 => widened(context, view, |it: F8E4M3| it.to_f32().into()),
            Scalar::I8 => widened::<i8>(context, view, f64::from),
            Scalar::I16 => widened::<i16>(context, view, f64::from),
            Scalar::I32 => widened::<i32>(context, view, f64::from),
            Scalar::I64 => widened(context, view, |it: i64| it as f64),
            Scalar::U8 => widened::<u8>(context, view, f64::from),
            Scalar::U16 => widened::<u16>(context, view, f64::from),
            Scalar::U32 => widened::<u32>(context, view, f64::from),
            Scalar::U64 => widened(context, view, |it: u64| it as f64),
        }
    }

    /// The same, as zero points.
    pub fn zero_points(&mut self, context: &Context) -> Result<Vec<i8>> {
        let name = self.name;
        let narrow = |number: f64| {
            let fault = || Error::invalid(format!("{name}: {number} is outside int8's range, -128 to 127"));
            i8::try_from(number as i64).map_err(|_| fault())
        };
        self.numbers(context)?.into_iter().map(narrow).collect()
    }
}

fn widened<T: Element>(context: &Context, view: TensorView, widen: fn(T) -> f64) -> Result<Vec<f64>> {
    let elements = match view.device() {
        Device::Cpu => (0..view.rows()).map(|row| view.row(row)).collect::<Result<Vec<_>>>()?.concat(),
        _ => context.to_vec(view)?,
    };
    Ok(elements.into_iter().map(widen).collect())
}

/// Reads one of Python's numbers, or one of NumPy's scalars.
fn number(kind: Kind, object: &Bound<'_, PyAny>) -> PyResult<f64> {
    let (noun, method) =
        if kind == Kind::ZeroPoint { ("an integer", "__index__") } else { ("a number", "__float__") };
    // These two convert too, also as NumPy's scalars.
    let found = object.get_type().name()?.to_string();
    if found.starts_with("bool") || found.starts_with("complex") || !object.hasattr(method)? {
        return Err(PyTypeError::new_err(format!("expected {noun} or a tensor, not {found}")));
    }
    object.extract()
}

fn tensor<'py>(
    importer: &mut Importer<'py>,
    name: &'static str,
    kind: Kind,
    object: &Bound<'py, PyAny>,
) -> PyResult<Argument> {
    let (mut source, mut elements) = importer.import(object, false)?;
    if kind == Kind::Scale && elements.element.is_foreign() && elements.element.name().starts_with("float") {
        // Scales come in floats that the library lacks, such as float8_e8m0fnu. Their producer widens them.
        if matches!(source, Source::Torch(_)) {
            (source, elements) = importer.import(&object.call_method0("float")?, false)?;
        } else if let Some(convert) = object.getattr_opt("astype")? {
            (source, elements) = importer.import(&convert.call1(("float32",))?, false)?;
        }
    }
    check(kind, &source, &elements)?;
    let role = if kind == Kind::Weight { Role::Weight } else { Role::Input };
    Argument::new(object.py(), Usage::new(name, role), source, elements)
}

fn check(kind: Kind, source: &Source, elements: &Strided) -> PyResult<()> {
    let Strided { element, shape, .. } = elements;
    let is_float = dtypes::is_float(element.dtype);
    let (fits, due) = match kind {
        Kind::Weight => (
            DType::FLOATS.contains(&element.dtype) || dtypes::CODES.contains(&element.dtype),
            "be float16, bfloat16 or float32, or codes in int8 or float8_e4m3fn",
        ),
        Kind::Scale => (is_float, "hold floats"),
        Kind::ZeroPoint => (!is_float, "hold integers"),
    };
    if !fits || element.is_foreign() {
        let is_integer = element.name().contains("int");
        let remedy = match kind == Kind::Weight && is_integer {
            true => ". Give one signed code in each int8, also with bits=4",
            false => "",
        };
        return Err(PyTypeError::new_err(format!(
            "it is {}, but must {due}{remedy}",
            source.name_of(element)
        )));
    }
    if kind != Kind::Weight && shape.len() > 2 {
        return Err(PyValueError::new_err(format!("it is {shape:?}, but can have at most two dimensions")));
    }
    Ok(())
}
