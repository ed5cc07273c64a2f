//! Runs ranks on the backend that `COC_TEST_BACKEND` names: the CPU by default.

use std::fmt::Debug;

use coc_ops::mock::MockDomains;
use coc_ops::{Backend, Context, DType, ErrorKind, Op, Reduction, Result};

pub const SIZES: [usize; 4] = [1, 2, 3, 4];

pub fn backend() -> Backend {
    std::env::var("COC_TEST_BACKEND").map_or(Backend::Cpu, |name| name.parse().unwrap())
}

/// The dtypes in which the backend multiplies, the most precise first.
pub fn dtypes() -> &'static [DType] {
    &[DType::F32, DType::F16, DType::BF16][usize::from(backend() == Backend::Ascend)..]
}

/// Ranks whose sums are rounded once, and whose calls are compared.
pub fn mock(size: usize) -> MockDomains {
    MockDomains::new(size)
        .configure(|builder| builder.backend(backend()).reduction(Reduction::Exact).checked(true))
}

pub fn on_ranks<T: Send>(size: usize, rank_main: impl Fn(Context) -> T + Sync) -> Vec<T> {
    mock(size).run(rank_main).unwrap()
}

pub fn on_every_size(rank_main: impl Fn(Context) + Sync) {
    SIZES.into_iter().for_each(|size| drop(on_ranks(size, &rank_main)));
}

/// The library's tolerance for one rounding to `dtype`.
pub fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 1e-3,
        DType::BF16 => 8e-3,
        _ => 2e-5,
    }
}

/// The ops in a rank's record, without the steps in which ranks compare their calls or split a domain.
pub fn ops_of(mock: &MockDomains, rank: usize) -> Vec<Op> {
    let ops = mock.calls(rank).into_iter().map(|call| call.op);
    ops.filter(|op| !matches!(op, Op::Layer | Op::Split)).collect()
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{}: {error}", error.kind());
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, words: &str) {
    assert_fails(result, ErrorKind::InvalidArgument, words);
}
