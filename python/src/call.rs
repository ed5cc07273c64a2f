//! The steps of a call: `begin`, `add` each tensor, and then `run`, or `refuse` if an argument was bad.

use std::borrow::Cow;
use std::sync::Arc;

use coc_core::{Access, Role};
use coc_ops::__private::Deferred;
use coc_ops::{Context, DType, Device, Error, ErrorKind, Op, Result};
use pyo3::exceptions::{PyException, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::argument::{Argument, ArgumentView, Source, Usage};
use crate::dtypes::{self, Element};
use crate::errors::{about, exception, mark_counted, reworded};
use crate::importer::Importer;
use crate::member::Member;
use crate::packed::{self, Packing};
use crate::prepared::PreparedWeight;
use crate::wait::wait;

pub struct PyCall<'py> {
    py: Python<'py>,
    deferred: Arc<Deferred>,
    op: Op,
    arguments: Vec<Argument>,
    importer: Importer<'py>,
}

impl<'py> PyCall<'py> {
    /// Starts a call that the peers count as one of `op`.
    pub fn begin(py: Python<'py>, member: &Member, op: Op) -> PyResult<Self> {
        Self::with_importer(py, member, op, Importer::new(py)?)
    }

    pub fn with_importer(
        py: Python<'py>,
        member: &Member,
        op: Op,
        importer: Importer<'py>,
    ) -> PyResult<Self> {
        Ok(Self { py, deferred: member.deferred()?, op, arguments: Vec::with_capacity(4), importer })
    }

    /// Adds a tensor. An error names the argument.
    pub fn add(&mut self, usage: Usage, object: &Bound<'py, PyAny>) -> PyResult<()> {
        let argument = self.import(usage, object).map_err(|error| about(self.py, usage.name, error))?;
        self.arguments.push(argument);
        Ok(())
    }

    fn import(&mut self, usage: Usage, object: &Bound<'py, PyAny>) -> PyResult<Argument> {
        if usage.role == Role::Weight
            && let Ok(weight) = object.cast_exact::<PreparedWeight>()
        {
            let argument = Argument::prepared(usage, weight)?;
            return self.check_device("it was prepared", argument.elements.device).map(|()| argument);
        }
        if self.importer.is_in_kernel()
            && let Ok(pair) = object.cast_exact::<PyTuple>()
        {
            let (bytes, packing): (Bound<PyAny>, Option<Bound<Packing>>) = pair.extract()?;
            let (source, elements) = self.importer.import(&bytes, false)?;
            let storage =
                packing.map_or_else(|| packed::in_panels(&elements), |it| it.get().storage(&elements))?;
            self.check_device("it was prepared", elements.device)?;
            let mut argument = Argument::new(self.py, usage, source, elements)?;
            argument.packed_as = Some(storage);
            return Ok(argument);
        }
        let (source, elements) = self.importer.import(object, usage.access != Access::Read)?;
        if !DType::FLOATS.contains(&elements.element.dtype) || self.only_moves() {
            self.check_element(usage, &source, &elements.element)?;
        }
        self.check_device("it is", elements.device)?;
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

    /// The device chooses the context, so the library could not tell which tensor is the odd one.
    fn check_device(&self, subject: &str, device: Device) -> PyResult<()> {
        match self.arguments.first().map(|first| (first.usage.name, first.elements.device)) {
            Some((first, other)) if other != device => {
                Err(PyValueError::new_err(format!("{subject} on {device}, but {first} is on {other}")))
            }
            _ => Ok(()),
        }
    }

    fn only_moves(&self) -> bool {
        matches!(self.op, Op::AllGather | Op::AllGatherColumns)
    }

    /// Only a plain gather takes any dtype. The library cannot tell apart those that it lacks.
    fn check_element(&self, usage: Usage, source: &Source, element: &Element) -> PyResult<()> {
        if usage.role == Role::Weight && dtypes::CODES.contains(&element.dtype) {
            return Err(PyTypeError::new_err(format!(
                "it is {}: give codes to Context.prepare, with their scale, and pass the weight that it returns",
                source.name_of(element)
            )));
        }
        if !self.only_moves() {
            return Err(dtypes::not_float(source.name_of(element)));
        }
        let name = element.name();
        match self.arguments.first().map(|first| (first.usage.name, &first.elements.element)) {
            Some((first, other)) if other != element => Err(PyValueError::new_err(format!(
                "it is {name}, but {first} is {}: a gather does not convert",
                other.name()
            ))),
            _ => Ok(()),
        }
    }

    /// Makes it a call that the peers do not count, even if it is refused.
    pub fn make_local(&mut self) {
        self.op = Op::PureMatmul;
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
        let stream = self.importer.stream(device).map_err(|error| self.refuse(error))?;
        let must_end = device != Device::Cpu && self.arguments.iter().any(Argument::is_unordered);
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

        // A kernel runs below autograd, and its outputs are packed already, so there is nothing to finish.
        let noted = if was_refused || self.importer.is_in_kernel() {
            Ok(())
        } else {
            self.note_writes(result.is_ok())
        };
        if is_stuck {
            self.arguments.drain(..).for_each(Argument::abandon);
        }
        noted.and(result).map_err(|error| mark_counted(self.py, error))
    }

    /// As the function [`refuse`].
    pub fn refuse(&self, error: PyErr) -> PyErr {
        refuse(self.py, &self.deferred, self.op, error)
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
            tensor.record_history(self.py, self.op, sources().flat_map(Argument::tracked), in_place)?;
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
    let mut views = Vec::with_capacity(arguments.len());
    for argument in &mut *arguments {
        views.push(argument.view(context).map_err(|error| context.refuse(op, error))?);
    }
    let value = body(context, views)?;
    arguments.iter().try_for_each(|argument| argument.unpack(context))?;
    Ok(value)
}

/// Whether the call has written nothing.
pub fn is_refusal(error: &Error) -> bool {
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
