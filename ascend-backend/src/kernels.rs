//! The local kernels, from operators that take dense tensors and round after each step.
//!
//! Whatever must be rounded only once is therefore carried through dense f32 temporaries.

use atb_sys::Param;
use coc_core::{DType, Epilogue, Kernel, Reduction, Result, Softmax};

use crate::f32_value::F32Value;
use crate::launcher::Launcher;
use crate::view::View;
use crate::{gemm, quant, sum};

pub fn launch(launcher: &mut Launcher, kernel: &Kernel, reduction: Reduction) -> Result<()> {
    match kernel {
        Kernel::Gemm(product) => gemm::run(launcher, product, reduction),
        Kernel::QuantGemm(product) => quant::multiply(launcher, product, reduction),
        Kernel::Quantise(quantise) => quant::quantise(launcher, quantise),
        Kernel::Sum(sum) => sum::run(launcher, sum, reduction),
        Kernel::Softmax(softmax) => run_softmax(launcher, softmax),
        Kernel::Copy { from, to } => launcher.copy((*from).into(), (*to).into()),
    }
}

fn run_softmax(launcher: &mut Launcher, softmax: &Softmax) -> Result<()> {
    let Softmax { scores, out, causal_queries } = *softmax;
    let (scores, cols) = (View::from(scores), scores.cols);
    let Some(queries) = causal_queries.filter(|&queries| queries > 1) else {
        let mut result = F32Value::of(launcher, scores)?;
        result.apply(&Param::Softmax(-1))?;
        return result.finish(Epilogue::NONE, out.into());
    };
    let runs = |view: View| View::dense(view.ptr, view.dtype, [scores.dims[1] / queries, queries, cols]);
    let seen_by_first = cols - queries;
    // Masked scores are zeroed before the mask is added, since they may be NaN.
    let visible = launcher.temporary(DType::F32, scores.dims)?;
    launcher.copy(scores, visible)?;
    launcher.keep_lower(runs(visible), seen_by_first)?;
    let mask = launcher.temporary(DType::F32, [1, queries, cols])?;
    launcher.fill(mask, f32::NEG_INFINITY)?;
    launcher.keep_upper(mask, seen_by_first + 1)?;
    let mut result = F32Value::of(launcher, visible)?;
    result.add_to_each(mask)?;
    result.apply(&Param::Softmax(-1))?;
    // A NaN among a row's visible scores has spread to its masked columns.
    result.launcher.keep_lower(runs(result.value), seen_by_first)?;
    result.finish(Epilogue::NONE, out.into())
}
