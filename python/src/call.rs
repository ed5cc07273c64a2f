//! The steps of a call: `begin`, `add` each tensor, and then `run`, or `refuse` if an argument was bad.

use std::borrow::Cow;
use std::sync::Arc;

use coc_core::{Access, Role};
use coc_ops::__private::Deferred;
use coc_ops::{Context, DType, Device, Error, ErrorKind, Op, Result, Stream};
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;

use crate::argument::{Argument, ArgumentView, Source, Usage};
use crate::dtypes::Element;
use crate::errors::{about, exception, mark_counted, reworded};
use crate::member::Member;
use crate::torch::{Autograd, DynamoPause, Torch};
use crate::wait::wait;
use crate::{dlpack, dtypes};

/// `CU_STREAM_LEGACY`, which is also DLPack's number for CUDA's default stream.
const DEFAULT_CUDA_STREAM: usize = 1;

pub struct PyCall<'py> {
    py: Python<'py>,
    deferred: Arc<Deferred>,
    op: Op,
    arguments: Vec<Argument>,
    torch: Option<&'static Torch>,
    /// It is read at the first of PyTorch's tensors.
    autograd: Option<Autograd>,
    _dynamo: Option<DynamoPause<'py>>,
}

impl<'py> PyCall<'py> {
    /// Starts a call that the peers count as one of `op`.
    pub fn begin(py: Python<'py>, member: &Member, op: Op) -> PyResult<Self> {
        let (deferred, torch) = (member.deferred()?, Torch::get(py)?);
        let _dynamo = torch.map(|torch| torch.pause_dynamo(py)).transpose()?;
        Ok(Self { py, deferred, op, arguments: Vec::with_capacity(4), torch, autograd: None, _dynamo })
    }

    /// Adds a tensor. An error names the argument.
    pub fn add(&mut self, usage: Usage, object: &Bound<'py, PyAny>) -> PyResult<()> {
        let argument = self.import(usage, object).map_err(|error| about(self.py, usage.name, error))?;
        self.arguments.push(argument);
        Ok(())
    }

    fn import(&mut self, usage: Usage, object: &Bound<'py, PyAny>) -> PyResult<Argument> {
        let is_written = usage.access != Access::Read;
        let (source, elements) = match self.torch {
            Some(torch) if torch.owns(object)? => {
                let autograd = self.autograd.map_or_else(|| torch.check_untraced(self.py), Ok)?;
                let (tensor, elements) = torch.import(object, is_written, *self.autograd.insert(autograd))?;
                (Source::Torch(tensor), elements)
            }
            _ => {
                let stream = self.stream(dlpack::device_of(object)?)?;
                let (holder, elements) = dlpack::import(object, is_written, stream)?;
                (Source::DLPack { _holder: holder }, elements)
            }
        };
        if !DType::FLOATS.contains(&elements.element.dtype) || self.only_moves() {
            self.check_element(&source, &elements.element)?;
        }
        // The device chooses the context, so the library could not tell which tensor is the odd one.
        if let Some(first) = self.arguments.first().filter(|first| first.elements.device != elements.device) {
            let (name, device) = (first.usage.name, first.elements.device);
            let fault = format!("it is on {}, but {name} is on {device}", elements.device);
            return Err(PyValueError::new_err(fault));
        }
        let argument = Argument::new(self.py, usage, source, elements)?;
        if let Some(other) = self.arguments.iter().find(|other| argument.hides_overlap_with(other)) {
            if usage.role != Role::Residual || !argument.is_same(other) {
                return Err(PyValueError::new_err("it overlaps another output"));
            }
            // Without a norm, the packed copies of the output and the residual get the same values.
            if self.added(Role::NormWeight).next().is_some() {
                return Err(PyValueError::new_err("with a norm, the output cannot be the residual"));
            }
        }
        Ok(argument)
    }

    fn only_moves(&self) -> bool {
        matches!(self.op, Op::AllGather | Op::AllGatherColumns)
    }

    /// Only a plain gather takes any dtype. The library cannot tell apart those that it lacks.
    fn check_element(&self, source: &Source, element: &Element) -> PyResult<()> {
        let name = element.name();
        if !self.only_moves() {
            let module = if matches!(source, Source::Torch(_)) { "torch." } else { "" };
            return Err(dtypes::not_float(format_args!("{module}{name}")));
        }
        match self.arguments.first().map(|first| (first.usage.name, &first.elements.element)) {
            Some((first, other)) if other != element => Err(PyValueError::new_err(format!(
                "it is {name}, but {first} is {}: a gather does not convert",
                other.name()
            ))),
            _ => Ok(()),
        }
    }

    /// The tensors that were added in `role`.
    pub fn added(&self, role: Role) -> impl Iterator<Item = &Argument> {
        self.arguments.iter().filter(move |argument| argument.usage.role == role)
    }

    /// Runs `body` without the GIL, on PyTorch's current stream, with the views in the order of adding.
    pub fn run<T: Send>(
        mut self,
        body: impl FnOnce(&Context, Vec<ArgumentView>) -> Result<T> + Send,
    ) -> PyResult<T> {
        let device = self.arguments.first().map_or(Device::Cpu, |first| first.elements.device);
        // Reading the stream also puts the copies that packed PyTorch's tensors on it.
        let stream = self.stream(device).map_err(|error| self.refuse(error))?;
        // DLPack has no way to tell a producer when its memory is free again, or its output ready.
        let must_end = device != Device::Cpu && self.arguments.iter().any(|it| it.as_torch().is_none());
        let (mut is_stuck, mut was_refused) = (false, false);

        let (deferred, op, arguments) = (&self.deferred, self.op, &mut self.arguments);
        let launch = || {
            let mut context = deferred.context(op, device)?;
            if let Some(stream) = stream.filter(|_| context.device() == device) {
                // SAFETY: it is this device's default stream or one of PyTorch's, which are never destroyed.
                // Capturing is the program's choice, under PyTorch's own rules for a graph's tensors.
                context = Cow::Owned(unsafe { context.on_stream(stream) });
            }
            let result = with_views(&context, op, arguments, body);
            let ended = if must_end { context.synchronize() } else { Ok(()) };
            is_stuck = ended.is_err();
            result.and_then(|value| ended.map(|()| value))
        };
        let result = wait(self.py, || launch().inspect_err(|error| was_refused = is_refusal(error)));

        let noted = if was_refused { Ok(()) } else { self.note_writes(result.is_ok()) };
        if is_stuck {
            // The device may still touch these tensors, so their producers must never get them back.
            self.arguments.drain(..).filter(|it| it.as_torch().is_none()).for_each(std::mem::forget);
        }
        noted.and(result).map_err(|error| mark_counted(self.py, error))
    }

    /// As the function [`refuse`].
    pub fn refuse(&self, error: PyErr) -> PyErr {
        refuse(self.py, &self.deferred, self.op, error)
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

    /// Tells PyTorch which of its tensors were written, and from which others if the call succeeded.
    fn note_writes(&self, succeeded: bool) -> PyResult<()> {
        for written in self.arguments.iter().filter(|it| it.usage.access != Access::Read) {
            let Some(tensor) = written.as_torch() else { continue };
            tensor.finish_write(self.py, succeeded)?;
            if !succeeded {
                continue;
            }
            let sources = || self.arguments.iter().filter(|read| depends_on(written.usage, read.usage));
            // An output that is the residual, in whatever shape, was computed from its own old values.
            let address = written.elements.address;
            let in_place = written.usage.access == Access::Update
                || (address != 0 && sources().any(|read| read.elements.address == address));
            tensor.record_history(self.py, self.op, sources().filter_map(Argument::as_torch), in_place)?;
        }
        Ok(())
    }
}

/// Whether the values that a call writes are computed from another of its operands.
fn depends_on(written: Usage, read: Usage) -> bool {
    match (written.role, read.role) {
        (Role::Gathered, role) => role == Role::Input,
        (Role::Residual, Role::NormWeight) => false,
        (own, role) => role != own && read.access != Access::Write,
    }
}

/// Packs what PyTorch has not, runs `body`, and unpacks the outputs.
fn with_views<T>(
    context: &Context,
    op: Op,
    arguments: &mut [Argument],
    body: impl FnOnce(&Context, Vec<ArgumentView>) -> Result<T>,
) -> Result<T> {
    let views: Result<_> = arguments.iter_mut().map(|argument| argument.view(context)).collect();
    let value = body(context, views.map_err(|error| context.refuse(op, error))?)?;
    arguments.iter().try_for_each(|argument| argument.unpack(context))?;
    Ok(value)
}

/// Whether the call has written nothing.
fn is_refusal(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported)
}

/// Counts a call that raised `error` before it reached the library, so that the peers get an error too.
/// Returns the exception to raise.
pub fn refuse(py: Python<'_>, deferred: &Deferred, op: Op, error: PyErr) -> PyErr {
    if !error.is_instance_of::<PyException>(py) {
        // Ctrl-C and an exit must not wait for the peers.
        py.detach(|| deferred.abort("it was interrupted"));
        return mark_counted(py, error);
    }
    let reason = Error::invalid(error.value(py).to_string());
    let raised = match wait(py, || Ok(deferred.refuse(op, reason))) {
        Ok(refusal) if refusal.kind() == ErrorKind::InvalidArgument => {
            reworded(py, error, refusal.to_string())
        }
        Ok(failure) => {
            let failure = exception(failure);
            failure.set_cause(py, Some(error));
            failure
        }
        Err(interruption) => interruption,
    };
    mark_counted(py, raised)
}
