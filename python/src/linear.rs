//! The arguments that make a `Linear`.

use coc_ops::{Activation, Grid2d, Linear, Op, TensorView, WeightLayout};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::call::{Access, Added, Operands, about};
use crate::rank::count;
use crate::wait::exception;

/// The layout that `coc_ops.lcal` and `coc_ops.mindspeed` pass, having no argument for one.
const AS_MINDSPEED: &str = "_as_mindspeed";

/// As Python passes them: weight, bias, layout, activation, the mark of uneven shards, and the grid.
#[derive(FromPyObject)]
pub struct Arguments<'py>(
    Bound<'py, PyAny>,
    Option<Bound<'py, PyAny>>,
    Option<Bound<'py, PyAny>>,
    Option<Bound<'py, PyAny>>,
    Bound<'py, PyAny>,
    Option<Bound<'py, PyAny>>,
);

/// A linear whose tensors are among a call's operands.
pub struct Translated {
    weight: Added,
    bias: Option<Added>,
    layout: WeightLayout,
    activation: Activation,
    uneven: bool,
    pub grid: Option<Grid2d>,
}

impl<'py> Arguments<'py> {
    /// `k` is the input's last extent, if there is an input.
    pub fn translate(&self, operands: &mut Operands<'py>, op: Op, k: Option<usize>) -> PyResult<Translated> {
        let Self(weight, bias, layout, activation, uneven, grid) = self;
        let py = weight.py();
        let weight = operands.add(if k.is_some() { "input2" } else { "weight" }, weight, Access::Weight)?;
        let bias = bias.as_ref().map(|bias| operands.add("bias", bias, Access::Read)).transpose()?;
        let layout = match layout.as_ref().map(|layout| text("weight_layout", layout)).transpose()?.as_deref()
        {
            None => infer_layout(weight.shape, k)?.ok_or_else(|| square(weight.shape))?,
            Some(AS_MINDSPEED) => {
                infer_layout(weight.shape, k)?.map_or_else(|| stated_layout(py, weight), Ok)?
            }
            Some(layout) => layout.parse().map_err(exception)?,
        };
        let activation = match activation {
            Some(activation) => text("activation", activation)?.parse().map_err(exception)?,
            None => Activation::None,
        };
        let grid = match (grid, op) {
            (Some(grid), _) => Some(grid_of(grid)?),
            (None, Op::AllGatherMatmulReduceScatter) => Some(grid_of(py.None().bind(py))?),
            (None, _) => None,
        };
        Ok(Translated { weight, bias, layout, activation, uneven: uneven.is_truthy()?, grid })
    }
}

impl Translated {
    pub fn linear<'a>(&self, reads: &[TensorView<'a>]) -> Linear<'a> {
        let linear = Linear::new(reads[self.weight.index], self.weight.stored(self.layout));
        let linear = linear.activation(self.activation).uneven(self.uneven);
        self.bias.map_or(linear, |bias| linear.bias(reads[bias.index]))
    }
}

pub fn text(name: &str, value: &Bound<'_, PyAny>) -> PyResult<String> {
    value.extract().map_err(|error| about(value.py(), name, error))
}

/// The layout that the shapes allow, or `None` if they allow two that differ.
fn infer_layout([rows, cols]: [usize; 2], k: Option<usize>) -> PyResult<Option<WeightLayout>> {
    let Some(k) = k else {
        return Err(PyValueError::new_err(
            "with no input to tell the layout, weight_layout must be kn or nk",
        ));
    };
    match (rows == k, cols == k) {
        (true, true) if k > 1 => Ok(None),
        (true, _) => Ok(Some(WeightLayout::Kn)),
        (false, true) => Ok(Some(WeightLayout::Nk)),
        (false, false) => Err(PyValueError::new_err(format!(
            "input2 is [{rows}, {cols}], but must be [{k}, N] or [N, {k}], since input1 has {k} columns"
        ))),
    }
}

fn square([rows, cols]: [usize; 2]) -> PyErr {
    PyValueError::new_err(format!(
        "input2 is square, [{rows}, {cols}], so its shape cannot tell its layout: pass weight_layout=\"kn\" \
         for input1 @ input2, or \"nk\" for input1 @ input2.T as in torch.nn.Linear"
    ))
}

/// A transposed view states its layout. For any other square weight the environment must.
fn stated_layout(py: Python<'_>, weight: Added) -> PyResult<WeightLayout> {
    static LAYOUT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if weight.is_transposed {
        return Ok(WeightLayout::Kn);
    }
    let layout = LAYOUT.import(py, "coc_ops._square", "layout")?.call1((weight.shape[0],))?;
    layout.extract::<String>()?.parse().map_err(exception)
}

/// Any object with the three attributes will do, MindSpeed's own `TP2DConfig` included.
fn grid_of(config: &Bound<'_, PyAny>) -> PyResult<Grid2d> {
    let py = config.py();
    let field = |name| {
        let missing = || PyTypeError::new_err(format!("tp2d_config must be a TP2DConfig, not {config:?}"));
        config.getattr_opt(name)?.ok_or_else(missing)
    };
    Ok(Grid2d::new(
        count("ag_dim", &field(intern!(py, "ag_dim"))?)?,
        count("rs_dim", &field(intern!(py, "rs_dim"))?)?,
        field(intern!(py, "inner_dim_is_ag"))?.is_truthy()?,
    ))
}
