//! The path of a call: describe the tensors, release the GIL, and run it or take its turn as refused.

use coc_ops::__private::Deferred;
use coc_ops::{
    Context, Device, Error, ErrorKind, Op, Result, Stream, Tensor, TensorView, TensorViewMut, WeightLayout,
};
use pyo3::exceptions::{PyException, PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::dlpack;
use crate::strided::Strided;
use crate::torch::{Autograd, Torch};
use crate::wait::{exception, try_wait};

/// `CU_STREAM_LEGACY`, which is also DLPack's number for CUDA's default stream.
const DEFAULT_CUDA_STREAM: usize = 1;

/// The attribute that marks the exception of a call that has had its turn.
pub const TOOK_TURN: &str = "_coc_took_turn";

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
    /// PyTorch's tensors that are read, or their packed copies. Its allocator reuses their memory only behind our work on its stream.
    copies: Vec<Bound<'py, PyAny>>,
    /// It is asked for at the first of PyTorch's tensors.
    autograd: Option<Autograd>,
    /// The tensors that are read and that autograd follows, by name.
    sources: Vec<(&'static str, Bound<'py, PyAny>)>,
    written: Vec<Written<'py>>,
    capsules: Vec<Bound<'py, PyAny>>,
    /// The outputs as they were given, and whether each is written through a packed tensor.
    spans: Vec<(std::ops::Range<i128>, bool)>,
}

/// An output that is PyTorch's.
struct Written<'py> {
    name: &'static str,
    given: Bound<'py, PyAny>,
    plain: Bound<'py, PyAny>,
    /// What is written in its place.
    packed: Option<Bound<'py, PyAny>>,
    in_place: bool,
    requires_grad: bool,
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
    pub is_transposed: bool,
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

    fn try_add(&mut self, name: &'static str, given: &Bound<'py, PyAny>, access: Access) -> PyResult<Added> {
        let torch = match self.torch {
            Some(torch) if torch.owns(given)? => Some(torch),
            _ => None,
        };
        let (object, requires_grad) = match torch {
            Some(torch) => {
                let requires_grad = self.follow(torch, name, given, access)?;
                (torch.plain(given)?, requires_grad)
            }
            None => (given.clone(), false),
        };
        let object = &object;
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
                true => {
                    let (given, plain, in_place) = (given.clone(), object.clone(), access == Access::Update);
                    self.written.push(Written { name, given, plain, packed, in_place, requires_grad });
                }
                false => self.copies.push(packed.unwrap_or_else(|| object.clone())),
            }
        }
        let index = self.list.iter().filter(|other| other.access.writes() == access.writes()).count();
        self.list.push(Operand { elements, access, needs_packing, packed: None });
        Ok(Added { index, shape, is_transposed })
    }

    /// Notes what autograd knows of `tensor`, and returns whether it is an output that requires grad.
    fn follow(
        &mut self,
        torch: &Torch,
        name: &'static str,
        tensor: &Bound<'py, PyAny>,
        access: Access,
    ) -> PyResult<bool> {
        let autograd = match self.autograd {
            Some(autograd) => autograd,
            None => *self.autograd.insert(torch.check_untraced(self.py)?),
        };
        if autograd.has_tangents {
            torch.check_no_tangent(tensor)?;
        }
        let requires_grad = (autograd.is_recording || access.writes()) && torch.requires_grad(tensor)?;
        if requires_grad && !access.writes() {
            self.sources.push((name, tensor.clone()));
        } else if requires_grad && autograd.is_recording {
            torch.check_output(tensor)?;
        }
        Ok(requires_grad && access.writes())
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

    fn stream(&self, device: Device) -> PyResult<Option<Stream>> {
        let current = self.torch.map_or(Ok(None), |torch| torch.current_stream(self.py, device))?;
        Ok(match device {
            Device::Cuda(_) if current.is_none_or(|stream| stream.as_raw().is_null()) => {
                Some(Stream::from_raw(std::ptr::without_provenance_mut(DEFAULT_CUDA_STREAM)))
            }
            _ => current,
        })
    }

    fn finish(&self, op: Op, succeeded: bool) -> PyResult<()> {
        let Some(torch) = self.torch else { return Ok(()) };
        for Written { name, given, plain, packed, in_place, requires_grad } in &self.written {
            match packed {
                Some(packed) if succeeded => torch.unpack(plain, packed)?,
                Some(_) => continue,
                None => torch.note_write(plain)?,
            }
            if !given.is(plain) {
                torch.note_write(given)?;
            }
            // The gathered input does not depend on the weight.
            let sources =
                self.sources.iter().filter(|(source, _)| *name != "comm_output" || *source == "input1");
            let sources: Vec<_> = sources.map(|(_, source)| source).collect();
            if succeeded && (*requires_grad || !sources.is_empty()) {
                torch.record(op, given, sources, *in_place)?;
            }
        }
        Ok(())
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
    let torch = Torch::get(py)?;
    let call = || try_call(py, torch, rank, op, translate, run).map_err(|error| took_turn(py, error));
    match torch {
        Some(torch) => torch.uncompiled(py, call),
        None => call(),
    }
}

fn try_call<'py, A: Send, T: Send>(
    py: Python<'py>,
    torch: Option<&'static Torch>,
    rank: &Deferred,
    op: Op,
    translate: impl FnOnce(&mut Operands<'py>) -> PyResult<A>,
    run: impl FnOnce(&Context, A, &[TensorView], Vec<TensorViewMut>) -> Result<T> + Send,
) -> PyResult<T> {
    let (device, list, copies, autograd, sources, written, capsules, spans) = Default::default();
    let mut operands =
        Operands { py, torch, device, list, copies, autograd, sources, written, capsules, spans };
    let translated = translate(&mut operands).and_then(|arguments| {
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
        let context = on_stream.as_ref().unwrap_or(&context);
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
        operands.finish(op, matches!(result, Ok(Ok(_))))?;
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
    took_turn(py, take_refused_turn(py, rank, op, error))
}

/// Marks the exception of a call that the library has seen, so that no wrapper takes a second turn for it.
pub fn took_turn(py: Python<'_>, error: PyErr) -> PyErr {
    // Every exception has a `__dict__`, whereas its class may forbid `setattr`.
    let _ = error.value(py).getattr("__dict__").and_then(|names| names.set_item(TOOK_TURN, true));
    error
}

fn take_refused_turn(py: Python<'_>, rank: &Deferred, op: Op, error: PyErr) -> PyErr {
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
