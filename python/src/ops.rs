//! The functions that the package calls. Each begins a call, reads its arguments, and runs or refuses it.

use std::path::PathBuf;

use coc_conformance::case::Case;
use coc_core::{Access, Role};
use coc_ops::{Error, ErrorKind, Op};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::argument::{ArgumentView, Usage};
use crate::call::PyCall;
use crate::errors::{about, count, exception, text};
use crate::member::Member;
use crate::request::{Keywords, read_arguments, request};

type Object<'py> = Bound<'py, PyAny>;

/// Any op on tensors. `operands` holds them by their Python names, and a plain collective has no `keywords`.
#[pyfunction]
pub fn execute<'py>(
    member: &Member,
    op: &str,
    operands: &Bound<'py, PyDict>,
    keywords: Option<Keywords<'py>>,
) -> PyResult<()> {
    let op = op.parse().map_err(exception)?;
    let mut call = PyCall::begin(operands.py(), member, op)?;
    let options = read_arguments(&mut call, op, operands, keywords).map_err(|error| call.refuse(error))?;
    call.run(|context, views| context.execute(&mut request(op, options, views)))
}

/// Reads an `op` that the program gave.
fn op_named(name: &Object<'_>) -> PyResult<Op> {
    text("op", name)?.parse().map_err(exception)
}

/// Begins a call of an op that the program named. A bad name is refused as a barrier, to tell the peers.
fn begin_named<'py>(member: &Member, name: &Object<'py>) -> PyResult<(PyCall<'py>, Op)> {
    match op_named(name) {
        Ok(op) => Ok((PyCall::begin(name.py(), member, op)?, op)),
        Err(error) => Err(PyCall::begin(name.py(), member, Op::Barrier)?.refuse(error)),
    }
}

/// Reserves or tunes for a weight and a number of rows. Returns the tuned plan in words.
#[pyfunction]
pub fn prepare<'py>(
    member: &Member,
    op: Object<'py>,
    operands: &Bound<'py, PyDict>,
    keywords: Option<Keywords<'py>>,
    rows: Object<'py>,
    tune: bool,
) -> PyResult<String> {
    let (mut call, op) = begin_named(member, &op)?;
    let options = read_arguments(&mut call, op, operands, keywords).map_err(|error| call.refuse(error))?;
    let rows = count(if tune { "rows" } else { "most_rows" }, &rows).map_err(|error| call.refuse(error))?;
    if op == Op::PureMatmul {
        member.deferred()?.keep_local_context();
    }
    call.run(|context, views| {
        let mut outline = request(op, options, views);
        outline.rows = Some(rows);
        if !tune {
            return context.reserve_outline(&outline).map(|()| String::new());
        }
        let tuning = context.tune_outline(&outline)?;
        tuning.save_error.map_or(Ok(tuning.plan), |reason| Err(Error::new(ErrorKind::Io, reason)))
    })
}

#[pyfunction]
pub fn reserve_collective<'py>(
    member: &Member,
    op: Object<'py>,
    like: Object<'py>,
    most_rows: Object<'py>,
) -> PyResult<()> {
    let (mut call, op) = begin_named(member, &op)?;
    call.add(Usage::new("like", Role::Input), &like).map_err(|error| call.refuse(error))?;
    let rows = count("most_rows", &most_rows).map_err(|error| call.refuse(error))?;
    call.run(|context, views| {
        let like = views[0].as_view();
        context.reserve_collective(op, like.dtype(), rows, like.cols())
    })
}

/// Saves a call as a case file.
#[pyfunction]
pub fn save_case<'py>(
    member: &Member,
    path: Object<'py>,
    op: Object<'py>,
    operands: &Bound<'py, PyDict>,
    keywords: Option<Keywords<'py>>,
    expected: Option<Object<'py>>,
) -> PyResult<()> {
    let mut call = PyCall::begin(op.py(), member, Op::AllGatherBytes)?;
    let path: PathBuf = path.extract().map_err(|error| call.refuse(about(op.py(), "path", error)))?;
    let op = op_named(&op).map_err(|error| call.refuse(error))?;
    let options = read_arguments(&mut call, op, operands, keywords).map_err(|error| call.refuse(error))?;
    if let Some(expected) = expected {
        let usage = Usage { name: "expected", role: Role::Output, access: Access::Read };
        call.add(usage, &expected).map_err(|error| call.refuse(error))?;
    }
    call.run(|context, mut views| {
        let expected = views.pop_if(|view| matches!(view, ArgumentView::Read(Role::Output, _)));
        let expected = expected.as_ref().map(|view| (Role::Output, view.as_view()));
        Case::save(context, &path, &request(op, options, views), expected.as_slice())
    })
}

/// Counts a call that raised `error` in Python, and raises it.
#[pyfunction]
pub fn refuse(member: &Member, op: Object<'_>, error: Object<'_>) -> PyResult<()> {
    let (py, op) = (op.py(), op_named(&op).unwrap_or(Op::Barrier));
    Err(crate::call::refuse(py, &*member.deferred()?, op, PyErr::from_value(error)))
}
