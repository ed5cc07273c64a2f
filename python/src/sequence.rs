//! The sequence-parallel linears, forward and backward. Their weights are `[K, N]`, or prepared.

use coc_core::Role;
use coc_ops::layers::{Gradients, SequenceParallel};
use coc_ops::{Linear, Op, WeightLayout};
use pyo3::prelude::*;

use crate::argument::{ArgumentView, Usage};
use crate::call::PyCall;
use crate::member::Member;

/// One pass of a layer. With no `grad_outputs` it is the forward one, and `results` are the outputs.
/// Otherwise they are the input's gradient and then each weight's, or `None` where nobody asks for one.
#[pyfunction]
pub fn sequence_parallel<'py>(
    member: &Member,
    layer: (bool, bool, bool),
    input: Bound<'py, PyAny>,
    weights: Vec<Bound<'py, PyAny>>,
    grad_outputs: Vec<Bound<'py, PyAny>>,
    results: Vec<Option<Bound<'py, PyAny>>>,
) -> PyResult<()> {
    let ((is_leading, fuse, uneven), is_forward) = (layer, grad_outputs.is_empty());
    let op = if is_leading == is_forward { Op::AllGatherMatmul } else { Op::MatmulReduceScatter };
    let mut call = PyCall::begin(input.py(), member, op)?;

    let mut add_tensors = || {
        call.add(Usage::new("x", Role::Input), &input)?;
        weights.iter().try_for_each(|weight| call.add(Usage::new("a weight", Role::Weight), weight))?;
        grad_outputs
            .iter()
            .try_for_each(|it| call.add(Usage::new("an output's gradient", Role::Input), it))?;
        let layouts: Vec<_> = call.added(Role::Weight).map(|it| it.stored_layout(WeightLayout::Kn)).collect();
        for (index, result) in results.iter().enumerate() {
            let Some(result) = result else { continue };
            // The library writes a weight's gradient as the weight is stored.
            let is_transposed = !is_forward && index > 0 && layouts.get(index - 1) == Some(&WeightLayout::Nk);
            let result = if is_transposed { &result.call_method0("t")? } else { result };
            call.add(Usage::new("a result", Role::Output), result)?;
        }
        Ok(layouts)
    };
    let layouts = add_tensors().map_err(|error| call.refuse(error))?;
    let py = input.py();
    let prepared: Vec<_> = call.added(Role::Weight).map(|it| Some(it.as_prepared()?.clone_ref(py))).collect();
    let wanted: Vec<_> = results.iter().map(Option::is_some).collect();

    call.run(|context, views| {
        let (mut inputs, mut linears, mut results) = (Vec::new(), Vec::new(), Vec::new());
        for view in views {
            match view {
                ArgumentView::Read(Role::Weight, view) => linears.push(match &prepared[linears.len()] {
                    Some(weight) => weight.get().linear(),
                    None => Linear::new(view, layouts[linears.len()]),
                }),
                ArgumentView::Read(_, view) => inputs.push(view),
                ArgumentView::Written(_, view) => results.push(view),
            }
        }
        let (x, grad_outputs) = (inputs[0], &inputs[1..]);
        let unfused = (!fuse).then(|| context.unfused());
        let layer = SequenceParallel::new(unfused.as_ref().unwrap_or(context)).equal_shards(!uneven);
        if is_forward {
            return match is_leading {
                true => layer.leading(x, &linears, &mut results),
                false => layer.trailing(x, &linears[0], results.remove(0)),
            };
        }
        let mut results = wanted.iter().map(|wanted| wanted.then(|| results.remove(0)));
        let grad_x = results.next().flatten();
        let mut gradients: Vec<_> =
            results.map(|it| it.map_or_else(Gradients::none, Gradients::new)).collect();
        match is_leading {
            true => layer.leading_gradients(x, &linears, grad_outputs, grad_x, &mut gradients),
            false => layer.trailing_gradients(x, &linears[0], grad_outputs[0], grad_x, gradients.remove(0)),
        }
    })
}
