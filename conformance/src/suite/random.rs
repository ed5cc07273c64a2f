//! Seeded cases with different data on every rank.

use coc_core::{Role, Roles};
use coc_ops::{Activation, DType, Grid2d, Op, WeightLayout};

use crate::case::{Case, RankTensors};
use crate::{HostTensor, RankGroups};

/// The size of a case.
#[derive(Clone, Copy, Debug)]
pub struct CaseSize {
    /// All rows. For the 2D op they are rounded up to suit the grid.
    pub m: usize,
    /// The largest K.
    pub k: usize,
    /// The largest N.
    pub n: usize,
    /// Whether K and N vary between ranks, where the op allows that.
    pub uneven: bool,
}

/// Any grid of `size` ranks.
pub(super) fn random_grid(rng: &mut fastrand::Rng, size: usize) -> Grid2d {
    let divisors: Vec<_> = (1..=size).filter(|&dim| size.is_multiple_of(dim)).collect();
    let ag_dim = divisors[rng.usize(..divisors.len())];
    Grid2d::new(ag_dim, size / ag_dim, rng.bool())
}

/// A valid case with any layout, grid and bias. With `integers`, every partial sum is a whole number
/// that bf16 holds, so the result must be exact; otherwise the case has any activation.
pub fn random_case(
    rng: &mut fastrand::Rng,
    op: Op,
    dtype: DType,
    size: usize,
    extents: CaseSize,
    integers: bool,
) -> Case {
    let grid = op.has_grid().then(|| random_grid(rng, size));
    let (layout, bias) = (WeightLayout::ALL[rng.usize(..2)], rng.bool());
    let form =
        Form { op, dtype, grid, layout, bias, integers, gated: false, counts: None, wide: Roles::default() };
    let ranks = random_ranks(rng, &form, size, extents, true);
    let activation = Activation::ALL[rng.usize(..if integers { 2 } else { Activation::ALL.len() })];
    Case { activation, grid, exact: integers, ..Case::new(op, layout, ranks) }
}

/// What decides the inputs, weights and biases of a case, beside its size.
#[derive(Clone, Copy)]
pub(super) struct Form<'a> {
    pub op: Op,
    pub dtype: DType,
    pub grid: Option<Grid2d>,
    pub layout: WeightLayout,
    pub bias: bool,
    pub integers: bool,
    /// It doubles N.
    pub gated: bool,
    pub counts: Option<&'a [usize]>,
    /// The operands that are f32.
    pub wide: Roles,
}

/// Without `draws_weights`, the weights are zeros that only give the extents.
pub(super) fn random_ranks(
    rng: &mut fastrand::Rng,
    form: &Form,
    size: usize,
    extents: CaseSize,
    draws_weights: bool,
) -> Vec<RankTensors> {
    let Form { op, dtype, grid, layout, bias, integers, gated, counts, wide } = *form;
    let dtype_of = |role| if wide[role] { DType::F32 } else { dtype };
    // An f32 input is whole only once it has been rounded.
    let excess = if wide[Role::Input] { 1.0 + 1.0 / 8192.0 } else { 1.0 };
    let unit = |grid: Grid2d| {
        (1..=size).find(|rows| rows.is_multiple_of(grid.ag_dim()) && rows.is_multiple_of(grid.rs_dim()))
    };
    let m = extents.m.next_multiple_of(grid.and_then(unit).unwrap_or(1));
    let mut widths = |most: usize| -> Vec<usize> {
        (0..size).map(|_| if extents.uneven { most.saturating_sub(rng.usize(..3)) } else { most }).collect()
    };
    let (ks, ns) = (widths(extents.k), widths(extents.n));
    // Zeros in the input leave at most 200 terms of 1 or -1 in a sum, so that even with the bias no partial
    // sum passes 256, up to which bf16 holds every whole number.
    let spacing = (extents.k * size).div_ceil(200).max(1);
    let rank = |rank: usize| {
        let groups = RankGroups::new(op, grid, size, rank).with_counts(counts);
        let (rows, k, n) = (groups.input_rows(m).len(), ks[groups.gathering[0]], ns[groups.summing[0]]);
        let n = if gated { 2 * n } else { n };
        let mut draw = |is_zero: bool| match (integers, is_zero) {
            (true, true) => 0.0,
            (true, false) => f32::from(rng.i8(-1..=1)),
            (false, _) => 2.0 * rng.f32() - 1.0,
        };
        let input = HostTensor::from_fn(dtype_of(Role::Input), (rows, k), |row, col| {
            excess * draw(!(rank * extents.k + row + col).is_multiple_of(spacing))
        });
        let stored = if layout == WeightLayout::Kn { (k, n) } else { (n, k) };
        let weight = match draws_weights {
            true => HostTensor::from_fn(dtype, stored, |_, _| draw(false)),
            false => HostTensor::zeros(dtype, stored),
        };
        let bias = bias.then(|| HostTensor::from_fn(dtype_of(Role::Bias), (1, n), |_, _| 3.0 * draw(false)));
        RankTensors::new(input, weight).with(Role::Bias, bias)
    };
    (0..size).map(rank).collect()
}
