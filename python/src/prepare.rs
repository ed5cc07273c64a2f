//! `Context.prepare`: Python's arguments as a `Weight`.

use std::borrow::Cow;

use coc_ops::{Context, Device, Error, InputQuant, Op, Result, TensorView, Weight, WeightLayout};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::argument::Argument;
use crate::call::is_refusal;
use crate::errors::{about, count, exception, text};
use crate::importer::Importer;
use crate::member::Member;
use crate::prepared::PreparedWeight;
use crate::torch::Origins;
use crate::values::{Kind, Values};
use crate::wait::wait;

type Object<'py> = Bound<'py, PyAny>;

/// The arguments of `Context.prepare`, in their order.
#[derive(FromPyObject)]
pub struct Arguments<'py>(
    Object<'py>,
    Object<'py>,
    Option<Object<'py>>,
    Option<Object<'py>>,
    Option<Object<'py>>,
    Option<Object<'py>>,
    Option<Object<'py>>,
    Option<Object<'py>>,
    Option<Object<'py>>,
);

/// It is local, so an error is not counted as a refused call.
#[pyfunction]
pub fn prepare<'py>(py: Python<'py>, member: &Member, arguments: Arguments<'py>) -> PyResult<PreparedWeight> {
    let (deferred, mut importer) = (member.deferred()?, Importer::new(py)?);
    let call = format!("prepare on rank {}", member.rank);
    let mut given = Given::read(&mut importer, arguments).map_err(|error| about(py, &call, error))?;
    let origins = Origins::of(py, given.all().filter_map(|it| it.tensor.as_ref()?.as_torch()))?;

    let off_host = given.all().map(|values| values.device()).find(|&device| device != Device::Cpu);
    let device = deferred.device().or(off_host).unwrap_or(Device::Cpu);
    if let Some(odd) = given.all().find(|values| ![Device::Cpu, device].contains(&values.device())) {
        let (name, found) = (odd.name, odd.device());
        let fault = format!("{call}: {name}: it is on {found}, but the weight is being prepared on {device}");
        return Err(PyValueError::new_err(fault));
    }
    // CUDA's stream shows a capture, whatever the tensors. Without an NPU's tensor, torch_npu may be absent.
    let uses_stream = off_host.is_some() || matches!(device, Device::Cuda(_));
    let stream = if uses_stream { importer.stream(device)? } else { None };

    let is_dlpack = |values: &Values| values.tensor.as_ref().is_some_and(Argument::is_unordered);
    let is_unordered = given.all().any(|values| values.device() != Device::Cpu && is_dlpack(values));
    let mut is_stuck = false;
    let mut run = || {
        let mut context = deferred.context(Op::PureMatmul, device)?;
        if let Some(stream) = stream.filter(|_| context.device() == device) {
            // SAFETY: it is this device's default stream or one of PyTorch's, which are never destroyed.
            context = Cow::Owned(unsafe { context.on_stream(stream) });
        }
        let prepared = given.with_weight(&context, |weight| context.prepare(weight));
        // A call that fails may leave copies from the caller's tensors in the queue.
        if let Err(error) = prepared.as_ref().and_then(Result::as_ref) {
            is_stuck = is_unordered && (!is_refusal(error) || context.synchronize().is_err());
        }
        prepared.map_err(|error| error.context(&call))?
    };
    let (prepared, layout) = (wait(py, &mut run), given.layout);
    if is_stuck {
        given.all().filter_map(|values| values.tensor.take()).for_each(Argument::abandon);
    }
    Ok(PreparedWeight::new(prepared?, layout, origins))
}

/// A weight's description, as far as it can be read without waiting for a device.
struct Given {
    values: Values,
    layout: WeightLayout,
    scale: Option<Values>,
    zero_point: Option<Values>,
    block: Option<(usize, usize)>,
    bits: Option<u32>,
    input_quant: Option<InputQuant>,
    input_scale: Option<Values>,
    input_zero_point: Option<Values>,
}

impl Given {
    fn read<'py>(importer: &mut Importer<'py>, arguments: Arguments<'py>) -> PyResult<Self> {
        let Arguments(w, layout, scale, zero_point, block, bits, input_quant, input_scale, input_zero_point) =
            arguments;
        let values = Values::read(importer, "w", Kind::Weight, &w)?;
        let mut read = |name, kind, object: Option<Object<'py>>| {
            object.map(|object| Values::read(importer, name, kind, &object)).transpose()
        };
        let read_bits =
            |bits: Object| bits.extract().map_err(|error| about(w.py(), &format!("bits = {bits:?}"), error));
        let read_input_quant = |name: Object| text("input_quant", &name)?.parse().map_err(exception);
        Ok(Self {
            values,
            layout: text("weight_layout", &layout)?.parse().map_err(exception)?,
            scale: read("scale", Kind::Scale, scale)?,
            zero_point: read("zero_point", Kind::ZeroPoint, zero_point)?,
            block: block.map(|block| block_of(&block)).transpose()?,
            bits: bits.map(read_bits).transpose()?,
            input_quant: input_quant.map(read_input_quant).transpose()?,
            input_scale: read("input_scale", Kind::Scale, input_scale)?,
            input_zero_point: read("input_zero_point", Kind::ZeroPoint, input_zero_point)?,
        })
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Values> {
        let others =
            [&mut self.scale, &mut self.zero_point, &mut self.input_scale, &mut self.input_zero_point];
        [&mut self.values].into_iter().chain(others.into_iter().flatten())
    }

    fn with_weight<T>(&mut self, context: &Context, body: impl FnOnce(Weight) -> T) -> Result<T> {
        let layout = self.values.tensor.as_ref().map_or(self.layout, |it| it.stored_layout(self.layout));
        let mut weight = Weight::new(self.values.view(context)?, layout);
        if let Some(scale) = &mut self.scale {
            weight = weight.scale(scale.view(context)?);
        }
        let zero_points;
        if let Some(given) = &mut self.zero_point {
            zero_points = given.zero_points(context)?;
            weight = weight.zero_point(TensorView::new(&zero_points, given.shape())?);
        }
        if let Some(given) = &mut self.input_scale {
            weight = weight.input_scale(only(&given.numbers(context)?, given)? as f32);
        }
        if let Some(given) = &mut self.input_zero_point {
            weight = weight.input_zero_point(only(&given.zero_points(context)?, given)?);
        }
        weight = self.block.map_or(weight, |(n, k)| weight.block(n, k));
        weight = self.bits.map_or(weight, |bits| weight.bits(bits));
        Ok(body(self.input_quant.map_or(weight, |input_quant| weight.input_quant(input_quant))))
    }
}

/// The one element of what was `given`.
fn only<T: Copy>(elements: &[T], given: &Values) -> Result<T> {
    let [element] = *elements else {
        let (name, shape) = (given.name, given.shape());
        return Err(Error::invalid(format!(
            "{name}: it is {shape:?}, but must be one value for the whole input"
        )));
    };
    Ok(element)
}

fn block_of(block: &Object<'_>) -> PyResult<(usize, usize)> {
    let fault = |_| {
        PyTypeError::new_err(format!(
            "block must be (output features, input features), such as (1, 128), not {block:?}"
        ))
    };
    let [n, k]: [Object; 2] = block.extract().map_err(fault)?;
    Ok((count("block[0]", &n)?, count("block[1]", &k)?))
}
