//! The library's interface, on mocked domains.

mod arguments;
mod call_op;
mod counts;
mod custom;
mod failures;
#[path = "../support/heap.rs"]
mod heap;
mod hot_path;
mod keywords;
mod many_ranks;
mod numbers;
mod prepare;
mod requests;
mod tuning;

use coc_ops::{Context, DType, Error, ErrorKind, Linear, Result};

/// A small all-reduce, which returns its first element: the number of ranks.
fn all_reduce(ctx: &Context) -> Result<f32> {
    let one = ctx.tensor(&[1.0_f32], &[1, 1])?;
    let mut output = ctx.zeros(DType::F32, &[1, 1])?;
    ctx.matmul_all_reduce(&one, &Linear::nk(&one), &mut output)?;
    Ok(ctx.to_vec(&output)?[0])
}

#[track_caller]
fn expect_error<T: std::fmt::Debug>(result: &Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let error = result.as_ref().unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "no {word:?} in: {error}");
    }
    error.clone()
}

#[test]
fn contexts_and_tensors_cross_threads() {
    fn shareable<T: Send + Sync>() {}
    shareable::<(
        Context,
        coc_ops::Tensor,
        coc_ops::PreparedWeight,
        coc_ops::TensorView,
        coc_ops::TensorViewMut,
        coc_ops::Domain,
        Error,
    )>();
}
