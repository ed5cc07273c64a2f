//! The functions that the package calls. Each begins a call, reads its arguments, and runs or refuses it.

use std::path::PathBuf;

use coc_conformance::case::Case;
use coc_core::{Access, Role};
use coc_ops::{Backend, Op};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::argument::{ArgumentView, Usage};
use crate::call::PyCall;
use crate::errors::{about, exception, text};
use crate::importer::Importer;
use crate::member::Member;
use crate::parts;
use crate::request::{Around, Keywords, Stated, read_arguments, read_stated};

type Object<'py> = Bound<'py, PyAny>;

/// Any op on tensors. `operands` holds them by their Python names, and a plain collective has no `keywords`.
#[pyfunction]
pub fn execute<'py>(
    member: &Member,
    op: &str,
    operands: &Bound<'py, PyDict>,
    keywords: Option<Keywords<'py>>,
    around: Option<&Around<'py>>,
) -> PyResult<()> {
    let op = op.parse().map_err(exception)?;
    let call = PyCall::begin(operands.py(), member, op)?;
    run(call, op, operands, keywords, around, Planning { fuse: true, compare_shards: false, divided_dim: 0 })
}

/// The same as the kernel of a PyTorch operator. Its outputs must be packed, and a weight may be a pair of
/// bytes and their `Packing`.
#[pyfunction]
pub fn kernel<'py>(
    member: &Member,
    op: &str,
    operands: &Bound<'py, PyDict>,
    keywords: Option<Keywords<'py>>,
    around: Option<&Around<'py>>,
    planning: (bool, bool, u8),
) -> PyResult<()> {
    let (py, op) = (operands.py(), op.parse().map_err(exception)?);
    let call = PyCall::with_importer(py, member, op, Importer::in_kernel(py)?)?;
    let (fuse, compare_shards, divided_dim) = planning;
    run(call, op, operands, keywords, around, Planning { fuse, compare_shards, divided_dim })
}

struct Planning {
    fuse: bool,
    /// Whether the caller does not know if the ranks' weights have one shape.
    compare_shards: bool,
    divided_dim: u8,
}

fn run<'py>(
    mut call: PyCall<'py>,
    op: Op,
    operands: &Bound<'py, PyDict>,
    keywords: Option<Keywords<'py>>,
    around: Option<&Around<'py>>,
    planning: Planning,
) -> PyResult<()> {
    let mut settings =
        read_arguments(&mut call, op, operands, keywords, around).map_err(|error| call.refuse(error))?;
    settings.options.divided_dim = planning.divided_dim;
    let in_parts = call.added(Role::Output).find(|output| output.elements.element.parts > 1);
    if let Some(output) = in_parts.map(|output| output.elements.clone()) {
        return call.run(|context, views| parts::gather(context, op, &output, settings, views));
    }
    call.run(|context, views| {
        let weight = views.iter().find(|view| matches!(view, ArgumentView::Read(Role::Weight, _)));
        let uneven = match weight.filter(|_| planning.compare_shards) {
            // Only Ascend's fused kernel needs equal shards. The answer is never kept, since one rank's shapes
            // do not tell which of its peers' layers this is.
            Some(weight) if planning.fuse && context.backend() == Backend::Ascend => {
                let own = settings.options.k_and_n(&weight.as_view());
                context.all_gather_values(&own)?.iter().any(|&other| other != own)
            }
            Some(_) => true,
            None => settings.options.uneven,
        };
        let mut request = settings.request(op, views);
        request.options.uneven = uneven;
        if planning.fuse { context.execute(&mut request) } else { context.unfused().execute(&mut request) }
    })
}

/// Reads an `op` that the program gave.
pub fn op_named(name: &Object<'_>) -> PyResult<Op> {
    text("op", name)?.parse().map_err(exception)
}

/// Saves a call as a case file. `results` are the residual before the call, and what the output and the
/// residual must be after it. Each may be `None`.
#[pyfunction]
pub fn save_case<'py>(
    member: &Member,
    path: Object<'py>,
    op: Object<'py>,
    operands: &Bound<'py, PyDict>,
    keywords: (Keywords<'py>, Around<'py>),
    stated: Vec<Stated<'py>>,
    results: [Option<Object<'py>>; 3],
) -> PyResult<()> {
    let mut call = PyCall::begin(op.py(), member, Op::AllGatherBytes)?;
    let path: PathBuf = path.extract().map_err(|error| call.refuse(about(op.py(), "path", error)))?;
    let op = op_named(&op).map_err(|error| call.refuse(error))?;
    let read = || {
        let settings = read_arguments(&mut call, op, operands, Some(keywords.0), Some(&keywords.1))?;
        if settings.options.packing.is_some() {
            return Err(PyValueError::new_err(
                "input2: a quantised PreparedWeight does not keep the codes and scales that a case file holds",
            ));
        }
        let roles =
            [("residual", Role::Residual), ("expected", Role::Output), ("expected_residual", Role::Residual)];
        for ((name, role), result) in roles.into_iter().zip(&results) {
            result.iter().try_for_each(|it| call.add(Usage { name, role, access: Access::Read }, it))?;
        }
        Ok((settings, read_stated(&stated)?))
    };
    let (settings, stated) = read().map_err(|error| call.refuse(error))?;
    let has_residual = results[0].is_some();
    call.run(|context, views| {
        let (mut operands, mut expected) = (Vec::new(), Vec::new());
        for view in views {
            match view {
                ArgumentView::Read(role, view) if role.is_written() => expected.push((role, view)),
                view => operands.push(view),
            }
        }
        let mut request = settings.request(op, operands);
        request.stated = stated;
        if has_residual {
            // SAFETY: the request is never run, and saving it only reads its operands.
            request.write(Role::Residual, unsafe { expected.remove(0).1.assume_mut() });
        }
        Case::save(context, &path, &request, &expected)
    })
}

/// Counts a call that raised `error` in Python, and raises it.
#[pyfunction]
pub fn refuse(member: &Member, op: Object<'_>, error: Object<'_>) -> PyResult<()> {
    let (py, op) = (op.py(), op_named(&op).unwrap_or(Op::Barrier));
    Err(crate::call::refuse(py, &*member.deferred()?, op, PyErr::from_value(error)))
}
