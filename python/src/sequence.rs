//! The sequence-parallel linears, forward and backward. Their weights are `[K, N]`.

use coc_ops::layers::{Gradients, SequenceParallel};
use coc_ops::{Linear, Op, Result, TensorView, TensorViewMut, WeightLayout};
use pyo3::prelude::*;

use crate::call::{Access, Added, Operands, call};
use crate::ops::Object;
use crate::rank::Rank;

/// One pass of a layer. With no `grad_outputs` it is the forward one, and `results` are the outputs.
/// Otherwise they are the input's gradient and then each weight's, or `None` where nobody asks for one.
#[pyfunction]
pub fn sequence_parallel<'py>(
    rank: &Rank,
    layer: (bool, bool, bool),
    input: Object<'py>,
    weights: Vec<Object<'py>>,
    grad_outputs: Vec<Object<'py>>,
    results: Vec<Option<Object<'py>>>,
) -> PyResult<()> {
    let ((is_leading, fuse, uneven), is_forward) = (layer, grad_outputs.is_empty());
    let op = if is_leading == is_forward { Op::AllGatherMatmul } else { Op::MatmulReduceScatter };
    let translate = |operands: &mut Operands<'py>| {
        operands.add("x", &input, Access::Read)?;
        let weights = weights.iter().map(|weight| operands.add("a weight", weight, Access::Weight));
        let weights = weights.collect::<PyResult<Vec<_>>>()?;
        for gradient in &grad_outputs {
            operands.add("an output's gradient", gradient, Access::Read)?;
        }
        for (index, result) in results.iter().enumerate() {
            let Some(result) = result else { continue };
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
    let wanted: Vec<_> = results.iter().map(Option::is_some).collect();
    call(input.py(), &*rank.deferred()?, op, translate, |context, weights, reads, writes| {
        let unfused = (!fuse).then(|| context.unfused());
        let layer = SequenceParallel::new(unfused.as_ref().unwrap_or(context)).equal_shards(!uneven);
        run(layer, is_leading, &weights, &wanted, reads, writes)
    })
}

fn run(
    layer: SequenceParallel,
    is_leading: bool,
    weights: &[Added],
    wanted: &[bool],
    reads: &[TensorView],
    mut writes: Vec<TensorViewMut>,
) -> Result<()> {
    let linear = |weight: &Added| Linear::new(reads[weight.index], weight.stored(WeightLayout::Kn));
    let linears: Vec<_> = weights.iter().map(linear).collect();
    let (input, grad_outputs) = (reads[0], &reads[1 + weights.len()..]);
    if grad_outputs.is_empty() {
        return match is_leading {
            true => layer.leading(input, &linears, &mut writes),
            false => layer.trailing(input, &linears[0], writes.remove(0)),
        };
    }
    let mut results = wanted.iter().map(|wanted| wanted.then(|| writes.remove(0)));
    let grad_input = results.next().flatten();
    let mut gradients: Vec<_> = results.map(|it| it.map_or_else(Gradients::none, Gradients::new)).collect();
    match is_leading {
        true => layer.leading_gradients(input, &linears, grad_outputs, grad_input, &mut gradients),
        false => {
            layer.trailing_gradients(input, &linears[0], grad_outputs[0], grad_input, gradients.remove(0))
        }
    }
}
