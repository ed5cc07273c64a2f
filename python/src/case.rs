//! Saves a call as a case file.

use std::path::PathBuf;

use coc_conformance::case::Case;
use coc_core::Role;
use coc_ops::Op;
use pyo3::prelude::*;

use crate::call::{Access, Operands, about, call};
use crate::linear::{Arguments, text};
use crate::ops::{Object, op_named};
use crate::rank::Rank;

#[pyfunction]
pub fn save_case<'py>(
    rank: &Rank,
    path: Object<'py>,
    op: Object<'py>,
    input: Object<'py>,
    linear: Arguments<'py>,
    expected: Option<Object<'py>>,
) -> PyResult<()> {
    let py = input.py();
    let translate = |operands: &mut Operands<'py>| {
        let path: PathBuf = path.extract().map_err(|error| about(py, "path", error))?;
        let op = op_named(&text("op", &op)?)?;
        let [_, k] = operands.add("input1", &input, Access::Read)?.shape;
        let linear = linear.translate(operands, op, Some(k))?;
        let expected = expected.map(|it| operands.add("expected", &it, Access::Read)).transpose()?;
        Ok((path, op, linear, expected))
    };
    call(py, &*rank.deferred()?, Op::AllGatherBytes, translate, |context, arguments, reads, _| {
        let (path, op, linear, expected) = arguments;
        let expected = expected.map(|expected| reads[expected.index]);
        let mut request = linear.linear(reads).request(op);
        request.options.grid = linear.grid;
        Case::save(context, &path, request.read(Role::Input, reads[0]), expected)
    })
}
