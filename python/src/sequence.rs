//! The sequence-parallel linears, forward and backward. Their weights are `[K, N]`.

use coc_ops::layers::{Gradients, SequenceParallel};
use coc_ops::{Context, Linear, Op, Result, TensorView, TensorViewMut, WeightLayout};
use pyo3::prelude::*;

use crate::call::{Access, Added, Operands, call};
use crate::ops::Object;
use crate::rank::Rank;

/// One pass of a layer. With no `grad_outputs` it is the forward one, and `results` are the outputs.
/// Otherwise they are the input's gradient and then each weight's.
#[pyfunction]
pub fn sequence_parallel<'py>(
    rank: &Rank,
    is_leading: bool,
    fuse: bool,
    input: Object<'py>,
    weights: Vec<Object<'py>>,
    grad_outputs: Vec<Object<'py>>,
    results: Vec<Object<'py>>,
) -> PyResult<()> {
    let is_forward = grad_outputs.is_empty();
    let op = if is_leading == is_forward { Op::AllGatherMatmul } else { Op::MatmulReduceScatter };
    let translate = |operands: &mut Operands<'py>| {
        operands.add("x", &input, Access::Read)?;
        let weights = weights.iter().map(|weight| operands.add("a weight", weight, Access::Weight));
        let weights = weights.collect::<PyResult<Vec<_>>>()?;
        for gradient in &grad_outputs {
            operands.add("an output's gradient", gradient, Access::Read)?;
        }
        for (index, result) in results.iter().enumerate() {
            // The library writes a weight's gradient as the weight is stored.
            let weight = index.checked_sub(1).filter(|_| !is_forward).and_then(|index| weights.get(index));
            match weight.map(|weight| weight.stored(WeightLayout::Kn)) {
                Some(WeightLayout::Nk) => {
                    operands.add("a result", &result.call_method0("t")?, Access::Write)?
                }
                _ => operands.add("a result", result, Access::Write)?,
            };
        }
        Ok(weights)
    };
    call(input.py(), &*rank.deferred()?, op, translate, |context, weights, reads, writes| match fuse {
        true => run(context, is_leading, &weights, reads, writes),
        false => run(&context.unfused(), is_leading, &weights, reads, writes),
    })
}

fn run(
    context: &Context,
    is_leading: bool,
    weights: &[Added],
    reads: &[TensorView],
    mut writes: Vec<TensorViewMut>,
) -> Result<()> {
    let layer = SequenceParallel::new(context);
    let linear = |weight: &Added| Linear::new(reads[weight.index], weight.stored(WeightLayout::Kn));
    let linears: Vec<_> = weights.iter().map(linear).collect();
    let (input, grad_outputs) = (reads[0], &reads[1 + weights.len()..]);
    if grad_outputs.is_empty() {
        return match is_leading {
            true => layer.leading(input, &linears, &mut writes),
            false => layer.trailing(input, &linears[0], writes.remove(0)),
        };
    }
    let grad_input = writes.remove(0);
    let mut gradients: Vec<_> = writes.into_iter().map(Gradients::new).collect();
    match is_leading {
        true => layer.leading_backward(input, &linears, grad_outputs, grad_input, &mut gradients),
        false => {
            layer.trailing_backward(input, &linears[0], grad_outputs[0], grad_input, gradients.remove(0))
        }
    }
}
