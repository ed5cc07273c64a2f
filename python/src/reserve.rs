//! Reserving, tuning and explaining: calls that are described by a weight or a width, and a number of rows.

use coc_core::{ByRole, Request, Role};
use coc_ops::{DType, Error, ErrorKind, Op, Tuning};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::argument::ArgumentView;
use crate::call::PyCall;
use crate::errors::count;
use crate::member::Member;
use crate::ops::op_named;
use crate::request::{Around, Keywords, Settings, Stated, read_arguments, read_stated};

type Object<'py> = Bound<'py, PyAny>;

/// What is done for the calls that an outline describes.
#[derive(Clone, Copy, PartialEq)]
enum Action {
    Reserve,
    Tune,
    /// It alone is not collective.
    Explain,
}

/// A plan in words, and the reason for it, as far as the action tells them.
type Answer = (String, String);

/// Reserves, tunes or explains, as `action` says. `operands` has a weight and a bias. Without `keywords` the op is
/// a plain collective, and `like` gives the device, dtype and width.
#[pyfunction]
pub fn outline<'py>(
    member: &Member,
    action: &str,
    op: Object<'py>,
    operands: &Bound<'py, PyDict>,
    keywords: (Option<Keywords<'py>>, Around<'py>),
    stated: Vec<Stated<'py>>,
    rows: Object<'py>,
) -> PyResult<Answer> {
    let action = match action {
        "reserve" => Action::Reserve,
        "tune" => Action::Tune,
        _ => Action::Explain,
    };
    let (py, named, is_plain) = (op.py(), op_named(&op), keywords.0.is_none());
    // A bad name is refused as a barrier, to tell the peers.
    let op = *named.as_ref().unwrap_or(&Op::Barrier);
    let mut call = PyCall::begin(py, member, op)?;
    let read = named.and_then(|_| {
        let settings = read_arguments(&mut call, op, operands, keywords.0, Some(&keywords.1))?;
        let rows = count(if action == Action::Reserve { "most_rows" } else { "rows" }, &rows)?;
        Calls::new(member, action, op, settings, &stated, rows)
    });
    let deferred = member.deferred()?;
    if action == Action::Explain {
        call.make_local();
    } else if op == Op::PureMatmul && read.is_ok() {
        deferred.keep_local_context();
    }
    let calls = read.map_err(|error| call.refuse(error))?;
    call.run(|context, mut views| {
        let like = is_plain.then(|| views.remove(0));
        let mut outline = calls.outline(views);
        if let Some(like) = like.as_ref().map(ArgumentView::as_view) {
            (outline.stated[Role::Input], outline.cols) = (Some(like.dtype()), Some(like.cols()));
        }
        match action {
            Action::Reserve => context.reserve_outline(&outline).map(|()| Answer::default()),
            Action::Tune => {
                let Tuning { plan, save_error, .. } = context.tune_outline(&outline)?;
                save_error.map_or(Ok((plan, String::new())), |reason| Err(Error::new(ErrorKind::Io, reason)))
            }
            Action::Explain => {
                let explanation =
                    deferred.context_at_hand(op, context.device())?.explain_outline(&outline)?;
                Ok((explanation.plan, explanation.reason))
            }
        }
    })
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
        action: Action,
        op: Op,
        mut settings: Settings,
        stated: &[Stated],
        rows: usize,
    ) -> PyResult<Self> {
        // Any counts are covered, so these need only fit. The library refuses the ones that stay.
        let are_covered = action != Action::Explain && op.takes_counts();
        let fitting = settings.counts.take_if(|counts| are_covered && counts.len() == member.size);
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
