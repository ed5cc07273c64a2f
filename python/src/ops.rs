//! The operations. Each only names its arguments; `call` does the rest.

use coc_ops::{Context, Grid2d, Linear, Op, Result, TensorView, TensorViewMut};
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;

use crate::call::{Access, Operands, call, took_turn};
use crate::linear::{Arguments, Translated, text};
use crate::rank::{Rank, count};
use crate::wait::exception;

pub type Object<'py> = Bound<'py, PyAny>;

pub fn op_named(name: &str) -> PyResult<Op> {
    name.parse().map_err(exception)
}

/// One of the six fused ops.
#[pyfunction]
pub fn matmul<'py>(
    rank: &Rank,
    op: &str,
    input: Object<'py>,
    linear: Arguments<'py>,
    output: Object<'py>,
    gathered: Object<'py>,
) -> PyResult<()> {
    let op = op_named(op)?;
    let translate = |operands: &mut Operands<'py>| {
        let [_, k] = operands.add("input1", &input, Access::Read)?.shape;
        let linear = linear.translate(operands, op, Some(k))?;
        operands.add("output", &output, Access::Write)?;
        if op == Op::AllGatherMatmulV2 {
            operands.add("comm_output", &gathered, Access::Write)?;
        }
        Ok(linear)
    };
    call(input.py(), &*rank.deferred()?, op, translate, |context, linear, reads, writes| {
        run_matmul(context, op, &linear, reads, writes)
    })
}

fn run_matmul(
    context: &Context,
    op: Op,
    translated: &Translated,
    reads: &[TensorView],
    mut writes: Vec<TensorViewMut>,
) -> Result<()> {
    let (input, linear, output) = (reads[0], &translated.linear(reads), writes.remove(0));
    match (op, translated.grid) {
        (_, Some(grid)) => context.all_gather_matmul_reduce_scatter(input, linear, output, grid),
        (Op::MatmulAllReduce, _) => context.matmul_all_reduce(input, linear, output),
        (Op::MatmulReduceScatter, _) => context.matmul_reduce_scatter(input, linear, output),
        (Op::AllGatherMatmul, _) => context.all_gather_matmul(input, linear, output),
        (Op::AllGatherMatmulV2, _) => context.all_gather_matmul_v2(input, linear, output, writes.remove(0)),
        _ => context.pure_matmul(input, linear, output),
    }
}

/// A collective without a matmul.
#[pyfunction]
pub fn collective<'py>(rank: &Rank, op: &str, input: Object<'py>, output: Object<'py>) -> PyResult<()> {
    let op = op_named(op)?;
    let translate = |operands: &mut Operands<'py>| {
        if op == Op::AllReduce && input.is(&output) {
            return operands.add("input", &input, Access::Update);
        }
        operands.add("input", &input, Access::Read)?;
        operands.add("output", &output, Access::Write)
    };
    call(input.py(), &*rank.deferred()?, op, translate, |context, _, reads, mut writes| {
        match (op, reads.first(), writes.remove(0)) {
            (_, None, tensor) => context.all_reduce_in_place(tensor),
            (Op::AllGather, Some(input), output) => context.all_gather(input, output),
            (Op::AllGatherColumns, Some(input), output) => context.all_gather_columns(input, output),
            (Op::ReduceScatter, Some(input), output) => context.reduce_scatter(input, output),
            (_, Some(input), output) => context.all_reduce(input, output),
        }
    })
}

/// The op of this name, and the op whose turn the call takes. An unknown name takes a barrier's.
fn reserved(name: &Object<'_>) -> (PyResult<Op>, Op) {
    let op = text("op", name).and_then(|name| op_named(&name));
    let turn = *op.as_ref().unwrap_or(&Op::Barrier);
    (op, turn)
}

/// A call that prepares `op` for a linear and a number of rows.
fn prepare<'py, T: Send>(
    rank: &Rank,
    op: &Object<'py>,
    linear: &Arguments<'py>,
    (name, rows): (&str, &Object<'py>),
    run: impl FnOnce(&Context, Op, Option<Grid2d>, &Linear, usize) -> Result<T> + Send,
) -> PyResult<T> {
    let (named, op) = reserved(op);
    if op == Op::PureMatmul {
        rank.deferred()?.keep_local_context();
    }
    let translate = |operands: &mut Operands<'py>| {
        let linear = linear.translate(operands, named?, None)?;
        if linear.grid.is_some() && op != Op::AllGatherMatmulReduceScatter {
            return Err(PyValueError::new_err("only all_gather_matmul_reduce_scatter takes a tp2d_config"));
        }
        Ok((linear, count(name, rows)?))
    };
    call(rows.py(), &*rank.deferred()?, op, translate, |context, (linear, rows), reads, _| {
        run(context, op, linear.grid, &linear.linear(reads), rows)
    })
}

#[pyfunction]
pub fn reserve<'py>(rank: &Rank, op: Object<'py>, linear: Arguments<'py>, rows: Object<'py>) -> PyResult<()> {
    prepare(rank, &op, &linear, ("most_rows", &rows), |context, op, grid, linear, rows| match grid {
        Some(grid) => context.reserve_2d(grid, linear, rows),
        None => context.reserve(op, linear, rows),
    })
}

/// Returns the plan that won, in words.
#[pyfunction]
pub fn tune<'py>(
    rank: &Rank,
    op: Object<'py>,
    linear: Arguments<'py>,
    rows: Object<'py>,
) -> PyResult<String> {
    let tuning =
        prepare(rank, &op, &linear, ("rows", &rows), |context, op, grid, linear, rows| match grid {
            Some(grid) => context.tune_2d(grid, linear, rows),
            None => context.tune(op, linear, rows),
        })?;
    match tuning.save_error {
        Some(reason) => Err(took_turn(rows.py(), PyOSError::new_err(reason))),
        None => Ok(tuning.plan),
    }
}

#[pyfunction]
pub fn reserve_collective<'py>(
    rank: &Rank,
    op: Object<'py>,
    like: Object<'py>,
    most_rows: Object<'py>,
) -> PyResult<()> {
    let (named, op) = reserved(&op);
    let translate = |operands: &mut Operands<'py>| {
        named?;
        operands.add("like", &like, Access::Read)?;
        count("most_rows", &most_rows)
    };
    call(like.py(), &*rank.deferred()?, op, translate, |context, rows, reads, _| {
        context.reserve_collective(op, reads[0].dtype(), rows, reads[0].cols())
    })
}

/// Takes this rank's turn in a call that raised `error` in Python, and raises it.
#[pyfunction]
pub fn refuse(rank: &Rank, op: Object<'_>, error: Object<'_>) -> PyResult<()> {
    Err(crate::call::refuse(error.py(), &*rank.deferred()?, reserved(&op).1, PyErr::from_value(error)))
}
