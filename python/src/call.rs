//! The path of a call: describe the tensors, release the GIL, and run it or take its turn as refused.

use coc_ops::__private::Deferred;
use coc_ops::{
    Context, Device, Error, ErrorKind, Op, Result, Stream, Tensor, TensorView, TensorViewMut, WeightLayout,
};
use pyo3::exceptions::{PyException, PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::dlpack;
use crate::strided::Strided;
use crate::torch::Torch;
use crate::wait::{exception, try_wait};

/// `CU_STREAM_LEGACY`, which is also DLPack's number for CUDA's default stream.
const DEFAULT_CUDA_STREAM: usize = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Read, and as good transposed as not.
    Weight,
    Write,
    Update,
}

impl Access {
    fn writes(self) -> bool {
        matches!(self, Self::Write | Self::Update)
    }
}

/// The tensors of one call. The library gets those that are read, and those that are written, each in
/// the order in which they were added.
pub struct Operands<'py> {
    py: Python<'py>,
    torch: Option<&'static Torch>,
    device: Option<(Device, &'static str)>,
    list: Vec<Operand>,
    /// PyTorch's packed copies. Its allocator reuses their memory only behind our work on its stream.
    copies: Vec<Bound<'py, PyAny>>,
    /// PyTorch's outputs, each with the packed tensor that is written in its place.
    written: Vec<(Bound<'py, PyAny>, Option<Bound<'py, PyAny>>)>,
    capsules: Vec<Bound<'py, PyAny>>,
    /// The outputs as they were given, and whether each is written through a packed tensor.
    spans: Vec<(std::ops::Range<i128>, bool)>,
}

struct Operand {
    elements: Strided,
    access: Access,
    needs_packing: bool,
    packed: Option<Tensor>,
}

/// An operand's place among those that are read, or among those that are written.
#[derive(Clone, Copy)]
pub struct Added {
    pub index: usize,
    /// Its last two extents, as the caller sees them.
    pub shape: [usize; 2],
    is_transposed: bool,
}

impl Added {
    /// How the library finds a weight that the caller sees as `layout`.
    pub fn stored(self, layout: WeightLayout) -> WeightLayout {
        match (self.is_transposed, layout) {
            (false, layout) => layout,
            (true, WeightLayout::Kn) => WeightLayout::Nk,
            (true, _) => WeightLayout::Kn,
        }
    }
}

impl<'py> Operands<'py> {
    pub fn add(&mut self, name: &'static str, object: &Bound<'py, PyAny>, access: Access) -> PyResult<Added> {
        self.try_add(name, object, access).map_err(|error| about(self.py, name, error))
    }

    fn try_add(&mut self, name: &'static str, object: &Bound<'py, PyAny>, access: Access) -> PyResult<Added> {
        let torch = match self.torch {
            Some(torch) if torch.owns(object)? => Some(torch),
            _ => None,
        };
        let mut elements = match torch {
            Some(torch) => torch.describe(object)?,
            None => self.export(object, access)?,
        };
        self.check(name, &elements, access)?;
        let shape = match elements.shape[..] {
            [.., rows, cols] => [rows, cols],
            _ => [1, elements.shape[0]],
        };
        let is_negated = torch.map_or(Ok(false), |torch| torch.is_negated(object))?;
        let mut needs_packing = is_negated || elements.view().is_err();
        let is_transposed = access == Access::Weight
            && needs_packing
            && !is_negated
            && elements.clone().transposed().view().is_ok();
        if is_transposed {
            (elements, needs_packing) = (elements.transposed(), false);
        }
        if access.writes() {
            self.check_output(&elements, needs_packing)?;
        }
        if let Some(torch) = torch {
            let packed = needs_packing.then(|| torch.packed(object, access != Access::Write)).transpose()?;
            if let Some(packed) = &packed {
                (elements, needs_packing) = (torch.describe(packed)?, false);
            }
            match access.writes() {
                true => self.written.push((object.clone(), packed)),
                false => self.copies.extend(packed),
            }
        }
        let index = self.list.iter().filter(|other| other.access.writes() == access.writes()).count();
        self.list.push(Operand { elements, access, needs_packing, packed: None });
        Ok(Added { index, shape, is_transposed })
    }

    fn export(&mut self, object: &Bound<'py, PyAny>, access: Access) -> PyResult<Strided> {
        let exported = dlpack::export(object, self.stream(dlpack::device_of(object)?)?)?;
        if access.writes() && !exported.is_writable {
            return Err(PyValueError::new_err("it is read-only, or its producer gave a copy"));
        }
        self.capsules.push(exported.capsule);
        Ok(exported.elements)
    }

    fn check(&mut self, name: &'static str, elements: &Strided, access: Access) -> PyResult<()> {
        elements.check().map_err(exception)?;
        let (device, first) = *self.device.get_or_insert((elements.device, name));
        let fault = if elements.device != device {
            format!("it is on {}, but {first} is on {device}", elements.device)
        } else if access == Access::Weight && elements.shape.len() != 2 {
            format!("a weight must have two dimensions, but its shape is {:?}", elements.shape)
        } else {
            return Ok(());
        };
        Err(PyValueError::new_err(fault))
    }

    /// Packing would hide these overlaps from the library.
    fn check_output(&mut self, elements: &Strided, needs_packing: bool) -> PyResult<()> {
        let span = elements.span();
        let clashes = |(other, is_packed): &(std::ops::Range<i128>, bool)| {
            (needs_packing || *is_packed) && span.start < other.end && other.start < span.end
        };
        let fault = if needs_packing && elements.may_overlap_itself() {
            format!("shape {:?} with strides {:?} overlaps itself", elements.shape, elements.strides)
        } else if self.spans.iter().any(clashes) {
            "it overlaps another output".to_owned()
        } else {
            self.spans.push((span, needs_packing));
            return Ok(());
        };
        Err(PyValueError::new_err(fault))
    }

    /// Ranks divide the flattened rows. A batch in front of the divided axis would fit in size, but be
    /// mixed up.
    fn check_divided_axis(&self) -> PyResult<()> {
        let [input, ..] = &self.list[..] else { return Ok(()) };
        let input = &input.elements.shape;
        for output in self.list.iter().filter(|operand| operand.access == Access::Write) {
            let output = &output.elements.shape;
            let leading = || input.iter().zip(output).take(input.len() - 1);
            let batch = leading().take_while(|(a, b)| a == b).map(|(extent, _)| extent).product::<usize>();
            if input.len() == output.len() && batch > 1 && leading().filter(|(a, b)| a != b).count() == 1 {
                return Err(PyValueError::new_err(format!(
                    "the input is {input:?} and an output {output:?}, but ranks divide the first dimension: \
                     the sequence must come before the batch"
                )));
            }
        }
        Ok(())
    }

    fn stream(&self, device: Device) -> PyResult<Option<Stream>> {
        let current = self.torch.map_or(Ok(None), |torch| torch.current_stream(self.py, device))?;
        Ok(match device {
            Device::Cuda(_) if current.is_none_or(|stream| stream.as_raw().is_null()) => {
                Some(Stream::from_raw(std::ptr::without_provenance_mut(DEFAULT_CUDA_STREAM)))
            }
            _ => current,
        })
    }

    fn finish(&self, succeeded: bool) -> PyResult<()> {
        let Some(torch) = self.torch else { return Ok(()) };
        self.written.iter().try_for_each(|(output, packed)| match packed {
            Some(packed) if succeeded => torch.unpack(output, packed),
            Some(_) => Ok(()),
            None => torch.note_write(output),
        })
    }
}

/// Makes one call of `op`. `translate` adds the tensors and reads the other arguments; if it fails, the
/// call still takes its turn. `run` gets its result and the views, without the GIL.
pub fn call<'py, A: Send, T: Send>(
    py: Python<'py>,
    rank: &Deferred,
    op: Op,
    translate: impl FnOnce(&mut Operands<'py>) -> PyResult<A>,
    run: impl FnOnce(&Context, A, &[TensorView], Vec<TensorViewMut>) -> Result<T> + Send,
) -> PyResult<T> {
    let (list, copies, written, capsules, spans) = Default::default();
    let mut operands = Operands { py, torch: None, device: None, list, copies, written, capsules, spans };
    let translated = Torch::get(py).and_then(|torch| {
        operands.torch = torch;
        let arguments = translate(&mut operands)?;
        if op.gathers_rows() || op.scatters_rows() {
            operands.check_divided_axis()?;
        }
        let device = operands.device.map_or(Device::Cpu, |(device, _)| device);
        // Last, so that the copies that packed PyTorch's tensors are on the stream too.
        Ok((arguments, device, operands.stream(device)?))
    });
    let (arguments, device, stream) = translated.map_err(|error| refuse(py, rank, op, error))?;
    // DLPack has no way to tell a producer when its memory is free again, or its output ready.
    let must_end = device != Device::Cpu && !operands.capsules.is_empty();
    let list = &mut operands.list;
    let result = try_wait(py, || {
        let context = rank.context(op, device)?;
        let on_stream = stream.filter(|_| context.device() == device).map(|stream| {
            // SAFETY: it is this device's default stream or one of PyTorch's, which are never destroyed.
            // Capturing is the program's choice, under PyTorch's own rules for a graph's tensors.
            unsafe { context.on_stream(stream) }
        });
        let context = on_stream.as_ref().unwrap_or(context);
        let result = with_views(context, op, list, |reads, writes| run(context, arguments, reads, writes));
        let ended = if must_end { context.synchronize() } else { Ok(()) };
        Ok((result, ended))
    });
    if must_end && !matches!(result, Ok(Err(_) | Ok((_, Ok(()))))) {
        // Stuck work may still touch them.
        std::mem::forget(std::mem::take(&mut operands.capsules));
    }
    let result =
        result.map(|ran| ran.and_then(|(result, ended)| result.and_then(|value| ended.map(|()| value))));
    let was_refused =
        |error: &Error| matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported);
    if !matches!(&result, Ok(Err(error)) if was_refused(error)) {
        operands.finish(matches!(result, Ok(Ok(_))))?;
    }
    result?.map_err(exception)
}

/// Packs what PyTorch has not, runs `body`, and unpacks the outputs.
fn with_views<T>(
    context: &Context,
    op: Op,
    list: &mut [Operand],
    body: impl FnOnce(&[TensorView], Vec<TensorViewMut>) -> Result<T>,
) -> Result<T> {
    let (mut reads, mut writes) = (Vec::with_capacity(list.len()), Vec::new());
    let viewed = list.iter_mut().try_for_each(|Operand { elements, access, needs_packing, packed }| {
        if *needs_packing && elements.device == context.device() {
            *packed = Some(elements.packed(context, *access != Access::Write)?);
        }
        match (packed, access.writes()) {
            (Some(packed), false) => reads.push(Tensor::view(packed)),
            (Some(packed), true) => writes.push(packed.view_mut()),
            (None, false) => reads.push(Strided::view(elements)?),
            (None, true) => writes.push(elements.view_mut()?),
        }
        Ok(())
    });
    viewed.map_err(|error| context.refuse(op, error))?;
    let value = body(&reads, writes)?;
    for Operand { elements, packed, .. } in list.iter_mut().filter(|operand| operand.access.writes()) {
        packed.as_mut().map_or(Ok(()), |packed| elements.unpack(context, packed))?;
    }
    Ok(value)
}

/// Takes this rank's turn in a call that raised `error` before it reached the library.
pub fn refuse(py: Python<'_>, rank: &Deferred, op: Op, error: PyErr) -> PyErr {
    let reason = error.value(py).to_string();
    if !error.is_instance_of::<PyException>(py) {
        // Ctrl-C, or an exit: nothing that should wait for the peers.
        py.detach(|| rank.abort("it was interrupted"));
        return error;
    }
    match try_wait(py, || rank.refuse(op, Error::new(ErrorKind::InvalidArgument, reason))) {
        Ok(refusal) if refusal.kind() == ErrorKind::InvalidArgument => {
            reworded(py, error, refusal.to_string())
        }
        Ok(failure) => {
            let failure = exception(failure);
            failure.set_cause(py, Some(error));
            failure
        }
        Err(interruption) => interruption,
    }
}

/// Names the argument at fault.
pub fn about(py: Python<'_>, name: &str, error: PyErr) -> PyErr {
    let message = format!("{name}: {}", error.value(py));
    reworded(py, error, message)
}

/// An error about an argument with a fuller `message`. Any other error stays as it is.
fn reworded(py: Python<'_>, error: PyErr, message: String) -> PyErr {
    if error.is_instance_of::<PyTypeError>(py) {
        PyTypeError::new_err(message)
    } else if error.is_instance_of::<PyValueError>(py) || error.is_instance_of::<PyOverflowError>(py) {
        PyValueError::new_err(message)
    } else {
        error
    }
}
