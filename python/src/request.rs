//! Python's arguments as a `Request`.

use coc_core::{Access, ByRole, Need, NormOptions, Options, Request, Role};
use coc_ops::{DType, Grid2d, Op, WeightLayout};
use pyo3::exceptions::{PyKeyError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString, PyTuple};

use crate::argument::{Argument, ArgumentView, Usage};
use crate::call::PyCall;
use crate::errors::{about, count, exception, text};
use crate::{counts, dtypes};

/// The layout that `coc_ops.lcal` and `coc_ops.mindspeed` pass, since they have no argument for one.
const AS_MINDSPEED: &str = "_as_mindspeed";

/// As Python passes them: `weight_layout`, `activation`, `uneven` and `tp2d_config`.
#[derive(FromPyObject)]
pub struct Keywords<'py>(
    Option<Bound<'py, PyAny>>,
    Option<Bound<'py, PyAny>>,
    Bound<'py, PyAny>,
    Bound<'py, PyAny>,
);

/// As Python passes them: `gated`, `residual`, `norm_weight`, `norm_eps`, `norm_offset` and `counts`.
pub type Around<'py> = Bound<'py, PyTuple>;

pub type Stated<'py> = (String, String, Bound<'py, PyAny>);

/// A call's arguments that are not tensors.
pub struct Settings {
    pub options: Options,
    pub counts: Option<Vec<usize>>,
}

impl Settings {
    pub fn request<'a>(&'a self, op: Op, views: Vec<ArgumentView<'a>>) -> Request<'a> {
        let mut request = Request::new(op);
        (request.options, request.counts) = (self.options, self.counts.as_deref());
        for view in views {
            match view {
                ArgumentView::Read(role, view) => request.read(role, view),
                ArgumentView::Written(role, view) => request.write(role, view),
            };
        }
        request
    }
}

/// Adds the operands to `call`, and reads the keywords. An operand that `op` can do without may be `None`.
pub fn read_arguments<'py>(
    call: &mut PyCall<'py>,
    op: Op,
    operands: &Bound<'py, PyDict>,
    keywords: Option<Keywords<'py>>,
    around: Option<&Around<'py>>,
) -> PyResult<Settings> {
    for (key, object) in operands {
        let usage = usage_of(&key)?;
        if !object.is_none() || usage.role.need(op) == Need::Always {
            call.add(usage, &object)?;
        }
    }
    let mut settings = Settings { options: Options::NONE, counts: None };
    if let Some(around) = around {
        read_around(call, around, &mut settings)?;
    }
    let Some(Keywords(layout, activation, uneven, grid)) = keywords else { return Ok(settings) };
    let options = &mut settings.options;
    if let Some(weight) = call.added(Role::Weight).next() {
        if let Some(own) = weight.packed_as {
            // It knows its layout, whatever the call says.
            *options = options.with_storage_of(own);
        } else {
            let layout = layout_of(operands.py(), weight, call.added(Role::Input).next(), layout)?;
            options.layout = weight.stored_layout(layout);
        }
    }
    if let Some(activation) = activation {
        options.activation = text("activation", &activation)?.parse().map_err(exception)?;
    }
    if op.has_grid() || !grid.is_none() {
        options.grid = Some(grid_of(&grid)?);
    }
    options.uneven = uneven.is_truthy()?;
    Ok(settings)
}

fn read_around<'py>(call: &mut PyCall<'py>, around: &Around<'py>, settings: &mut Settings) -> PyResult<()> {
    // Most calls give none of these, so the items are only borrowed.
    let given = |index| around.get_borrowed_item(index).map(|item| (!item.is_none()).then_some(item));
    let number = |name, index| {
        let value = given(index)?.map(|value| value.extract::<f32>()).transpose();
        value.map_err(|error| about(around.py(), name, error))
    };
    settings.options.gated = given(0)?.map_or(Ok(false), |gated| gated.is_truthy())?;
    let (eps, offset) = (number("norm_eps", 3)?, number("norm_offset", 4)?.unwrap_or(0.0));
    let without_weight =
        |name, value| PyValueError::new_err(format!("{name} is {value:?}, but there is no norm_weight"));
    match (given(2)?, eps) {
        (Some(weight), Some(eps)) => {
            call.add(Usage::new("norm_weight", Role::NormWeight), &weight)?;
            settings.options.norm = Some(NormOptions::new(eps, offset));
        }
        (Some(_), None) => {
            return Err(PyValueError::new_err("norm_weight needs norm_eps, which has no default"));
        }
        (None, Some(eps)) => return Err(without_weight("norm_eps", eps)),
        (None, None) if offset != 0.0 => return Err(without_weight("norm_offset", offset)),
        (None, None) => {}
    }
    // It comes after the output and the norm weight, which decide whether it may be the output.
    if let Some(residual) = given(1)? {
        call.add(Usage::new("residual", Role::Residual), &residual)?;
    }
    settings.counts = given(5)?.map(|given| counts::read(&given)).transpose()?;
    Ok(())
}

/// Reads the dtypes that a program states, each as (keyword, role, value), for operands that are not at hand.
pub fn read_stated(stated: &[Stated]) -> PyResult<ByRole<Option<DType>>> {
    let mut by_role = ByRole::default();
    for (name, role, value) in stated.iter().filter(|(.., value)| !value.is_none()) {
        let dtype = dtypes::stated(value).map_err(|error| about(value.py(), name, error))?;
        by_role[role.parse().map_err(exception)?] = Some(dtype);
    }
    Ok(by_role)
}

/// An operand's key is the name of its role, one of MindSpeed's names, or an outline's `like`.
fn usage_of(key: &Bound<'_, PyAny>) -> PyResult<Usage> {
    static USAGES: PyOnceLock<Vec<(Py<PyString>, Usage)>> = PyOnceLock::new();
    let usages = USAGES.get_or_init(key.py(), || {
        let mindspeed = [("input1", Role::Input), ("input2", Role::Weight), ("comm_output", Role::Gathered)];
        let names =
            Role::all().map(|role| (role.name(), role)).chain(mindspeed).chain([("like", Role::Input)]);
        let in_place = ("in_place", Usage { name: "input", role: Role::Output, access: Access::Update });
        let usages = names.map(|(name, role)| (name, Usage::new(name, role))).chain([in_place]);
        usages.map(|(name, usage)| (PyString::intern(key.py(), name).unbind(), usage)).collect()
    });
    // CPython interns the package's keys, so the first search, by address, finds them.
    let found = usages.iter().find(|(name, _)| key.is(name));
    let found = found.or_else(|| usages.iter().find(|(name, _)| key.eq(name).unwrap_or(false)));
    found.map(|&(_, usage)| usage).ok_or_else(|| PyKeyError::new_err(key.to_string()))
}

/// The weight's layout as the caller sees it: the `stated` one, or else the one that the shapes allow.
fn layout_of(
    py: Python<'_>,
    weight: &Argument,
    input: Option<&Argument>,
    stated: Option<Bound<'_, PyAny>>,
) -> PyResult<WeightLayout> {
    static SQUARE_LAYOUT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let stated = stated.map(|layout| text("weight_layout", &layout)).transpose()?;
    if let Some(layout) = stated.as_deref().filter(|&layout| layout != AS_MINDSPEED) {
        return layout.parse().map_err(exception);
    }
    let Some(k) = input.map(|input| input.elements.shape.last().copied().unwrap_or(1)) else {
        return Err(PyValueError::new_err(
            "with no input to tell the layout, weight_layout must be kn or nk",
        ));
    };
    let (rows, cols) = (weight.elements.shape[0], weight.elements.shape[1]);
    let is_ambiguous = rows == k && cols == k && k > 1;
    if is_ambiguous && stated.is_none() {
        Err(PyValueError::new_err(format!(
            "input2 is square, [{rows}, {cols}], so its shape cannot tell its layout: pass weight_layout=\"kn\" \
             for input1 @ input2, or \"nk\" for input1 @ input2.T as in torch.nn.Linear"
        )))
    } else if is_ambiguous && !weight.is_transposed {
        // In MindSpeed's interface a transposed view is `[K, N]`, and the environment tells for any other.
        let layout = SQUARE_LAYOUT.import(py, "coc_ops._square", "layout")?.call1((k,))?;
        layout.extract::<String>()?.parse().map_err(exception)
    } else if rows == k {
        Ok(WeightLayout::Kn)
    } else if cols == k {
        Ok(WeightLayout::Nk)
    } else {
        Err(PyValueError::new_err(format!(
            "input2 is [{rows}, {cols}], but must be [{k}, N] or [N, {k}], since input1 has {k} columns"
        )))
    }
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
