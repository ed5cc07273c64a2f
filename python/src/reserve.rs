//! Reserving and tuning: calls that are described by a weight or a width, and a number of rows.

use coc_core::{ByRole, Request, Role};
use coc_ops::{DType, Error, ErrorKind, Op};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::argument::{ArgumentView, Usage};
use crate::call::PyCall;
use crate::errors::count;
use crate::member::Member;
use crate::ops::op_named;
use crate::request::{Around, Keywords, Settings, Stated, read_arguments, read_stated};

type Object<'py> = Bound<'py, PyAny>;

/// Reserves or tunes for a weight and a number of rows. Returns the tuned plan in words.
#[pyfunction]
pub fn reserve<'py>(
    member: &Member,
    op: Object<'py>,
    operands: &Bound<'py, PyDict>,
    keywords: (Keywords<'py>, Around<'py>),
    stated: Vec<Stated<'py>>,
    rows: Object<'py>,
    tune: bool,
) -> PyResult<String> {
    let (mut call, op) = begin_named(member, &op)?;
    let read = || {
        let settings = read_arguments(&mut call, op, operands, Some(keywords.0), Some(&keywords.1))?;
        let rows = count(if tune { "rows" } else { "most_rows" }, &rows)?;
        Calls::new(member, op, settings, &stated, rows)
    };
    let calls = read().map_err(|error| call.refuse(error))?;
    if op == Op::PureMatmul {
        member.deferred()?.keep_local_context();
    }
    call.run(|context, views| {
        if !tune {
            return context.reserve_outline(&calls.outline(views)).map(|()| String::new());
        }
        let tuning = context.tune_outline(&calls.outline(views))?;
        tuning.save_error.map_or(Ok(tuning.plan), |reason| Err(Error::new(ErrorKind::Io, reason)))
    })
}

/// Reserves for a plain collective on tensors with the device, dtype and width of `like`.
#[pyfunction]
pub fn reserve_collective<'py>(
    member: &Member,
    op: Object<'py>,
    like: Object<'py>,
    around: Around<'py>,
    stated: Vec<Stated<'py>>,
    most_rows: Object<'py>,
) -> PyResult<()> {
    let (mut call, op) = begin_named(member, &op)?;
    let mut read = || {
        call.add(Usage::new("like", Role::Input), &like)?;
        let settings = read_arguments(&mut call, op, &PyDict::new(like.py()), None, Some(&around))?;
        Calls::new(member, op, settings, &stated, count("most_rows", &most_rows)?)
    };
    let calls = read().map_err(|error| call.refuse(error))?;
    call.run(|context, mut views| {
        let like = views.remove(0);
        let mut outline = calls.outline(views);
        (outline.stated[Role::Input], outline.cols) =
            (Some(like.as_view().dtype()), Some(like.as_view().cols()));
        context.reserve_outline(&outline)
    })
}

/// Begins a call of an op that the program named. A bad name is refused as a barrier, to tell the peers.
fn begin_named<'py>(member: &Member, name: &Object<'py>) -> PyResult<(PyCall<'py>, Op)> {
    match op_named(name) {
        Ok(op) => Ok((PyCall::begin(name.py(), member, op)?, op)),
        Err(error) => Err(PyCall::begin(name.py(), member, Op::Barrier)?.refuse(error)),
    }
}

/// What the calls to come are like, apart from the tensors at hand.
struct Calls {
    op: Op,
    settings: Settings,
    stated: ByRole<Option<DType>>,
    rows: usize,
}

impl Calls {
    fn new(
        member: &Member,
        op: Op,
        mut settings: Settings,
        stated: &[Stated],
        rows: usize,
    ) -> PyResult<Self> {
        // Any counts are covered, so these need only fit. The library refuses the ones that stay.
        let fitting = settings.counts.take_if(|counts| op.takes_counts() && counts.len() == member.size);
        if let Some(counts) = fitting.filter(|_| op != Op::AllGatherColumns)
            && counts.iter().fold(0, |total, &count| count.saturating_add(total)) > rows
        {
            return Err(PyValueError::new_err(format!(
                "the counts {counts:?} add up to more than {rows} rows"
            )));
        }
        Ok(Self { op, settings, stated: read_stated(stated)?, rows })
    }

    fn outline<'a>(&'a self, views: Vec<ArgumentView<'a>>) -> Request<'a> {
        let mut outline = self.settings.request(self.op, views);
        (outline.rows, outline.stated) = (Some(self.rows), self.stated);
        outline
    }
}
