//! Gathers of elements that move as several integers each, such as complex128.
//!
//! A row holds whole elements. Only a gather that divides a row must be kept from cutting one.

use coc_core::Matrix;
use coc_ops::{Context, Error, ErrorKind, Op, Result, TensorView, row_block};

use crate::argument::ArgumentView;
use crate::request::Settings;
use crate::strided::Strided;

/// Runs `op`, which is one of the plain gathers, into `output`.
pub fn gather(
    context: &Context,
    op: Op,
    output: &Strided,
    mut settings: Settings,
    mut views: Vec<ArgumentView>,
) -> Result<()> {
    let (element, size) = (&output.element, context.size());
    if op == Op::AllGatherColumns {
        let cols = output.shape.last().copied().unwrap_or(1);
        let even = || (0..size).map(|rank| row_block(cols, size, rank).len()).collect();
        let counts = settings.counts.get_or_insert_with(even);
        counts.iter_mut().for_each(|count| *count = count.saturating_mul(element.parts));
    } else if output.shape.len() <= 1 {
        views = views.into_iter().map(|view| one_in_each_row(view, element.parts)).collect();
    }
    context.execute(&mut settings.request(op, views)).map_err(|error| match error.kind() {
        ErrorKind::InvalidArgument => {
            let (name, parts, dtype) = (element.name(), element.parts, element.dtype);
            Error::invalid(format!("{error}. Each {name} counts as {parts} columns of {dtype}"))
        }
        _ => error,
    })
}

/// A tensor with gaps stays as it is, and the library refuses its shape.
fn one_in_each_row<'a>(view: ArgumentView<'a>, parts: usize) -> ArgumentView<'a> {
    let reshaped = |view: TensorView<'a>| {
        let matrix = view.matrix();
        if !matrix.is_packed() {
            return view;
        }
        let matrix = Matrix::packed(matrix.ptr, matrix.dtype, matrix.rows * matrix.cols / parts, parts);
        // SAFETY: it is the same run of bytes, with the same owner and lifetime.
        unsafe { TensorView::from_matrix(matrix, view.device(), view.owner()) }
    };
    match view {
        ArgumentView::Read(role, view) => ArgumentView::Read(role, reshaped(view)),
        ArgumentView::Written(role, view) => {
            // SAFETY: it takes the place of a writable view of the same elements.
            ArgumentView::Written(role, unsafe { reshaped(view.into_view()).assume_mut() })
        }
    }
}
