//! The calls that the flags ask for.

use std::fmt;

use anyhow::Result;
use coc_ops::{DType, Grid2d, Op, WeightLayout};

use crate::args::{Shape, Sweep};
use crate::bad_input;
use crate::ranks::Ranks;

/// One decode step and one prefill.
const DEFAULT_SHAPES: [Shape; 2] = [Shape { m: 8, k: 2048, n: 4096 }, Shape { m: 512, k: 1024, n: 2048 }];

/// One call.
pub struct Row {
    pub op: Op,
    pub grid: Option<Grid2d>,
    pub shape: Shape,
    pub dtype: DType,
    pub layout: WeightLayout,
}

pub struct Rows {
    pub(super) rows: Vec<Row>,
    /// Why rows that were not asked for by name cannot run.
    pub(super) left_out: Vec<String>,
}

impl Rows {
    /// Refuses at once any row that cannot run on `ranks`.
    pub fn new(sweep: &Sweep, ranks: &Ranks) -> Result<Self> {
        let (mut rows, mut left_out) = (Vec::new(), Vec::new());
        for &op in if sweep.op.is_empty() { &Op::FUSED[..] } else { &sweep.op } {
            let grid =
                (op == Op::AllGatherMatmulReduceScatter).then(|| grid(sweep, ranks.size)).transpose()?;
            let divides = |m: usize| {
                grid.is_none_or(|grid| m.is_multiple_of(grid.ag_dim()) && m.is_multiple_of(grid.rs_dim()))
            };
            let defaults = DEFAULT_SHAPES
                .map(|shape| Shape { m: (shape.m..).find(|&m| divides(m)).unwrap_or(shape.m), ..shape });
            for &shape in if sweep.shape.is_empty() { &defaults[..] } else { &sweep.shape } {
                if let Some(grid) = grid.filter(|_| !divides(shape.m)) {
                    let reason = format!(
                        "{op} at {shape} needs an M that ag_dim {} and rs_dim {} divide",
                        grid.ag_dim(),
                        grid.rs_dim()
                    );
                    if !sweep.op.is_empty() {
                        return Err(bad_input(reason));
                    }
                    left_out.push(format!("left out: {reason}"));
                    continue;
                }
                rows.extend(sweep.dtype.iter().map(|&dtype| Row {
                    op,
                    grid,
                    shape,
                    dtype,
                    layout: sweep.weight_layout,
                }));
            }
        }
        rows.iter().try_for_each(|row| ranks.check_memory(row, row.bytes_for_a_rank(ranks.size)))?;
        Ok(Self { rows, left_out })
    }
}

/// What the flags give, or else the squarest grid.
fn grid(sweep: &Sweep, size: usize) -> Result<Grid2d> {
    let squarest = (1..=size.isqrt()).rfind(|&dim| size.is_multiple_of(dim)).unwrap_or(1);
    let rs_dim = sweep.rs_dim.or(sweep.ag_dim.map(|ag_dim| size.div_ceil(ag_dim))).unwrap_or(squarest);
    let ag_dim = sweep.ag_dim.unwrap_or(size.div_ceil(rs_dim));
    if ag_dim * rs_dim != size {
        return Err(bad_input(format!(
            "ag_dim x rs_dim must be the world size {size}, but is {ag_dim} x {rs_dim}"
        )));
    }
    Ok(Grid2d::new(ag_dim, rs_dim, sweep.inner_dim_is_ag))
}

impl Row {
    /// The operands, their copies on the host, the reference's few rows and the unfused plan's f32 partials.
    fn bytes_for_a_rank(&self, size: usize) -> u128 {
        let [m, k, n, element] =
            [self.shape.m, self.shape.k, self.shape.n, self.dtype.size()].map(|it| it as u128);
        let partials = if self.op.sums() { 12 } else { 0 };
        m * k * 5 * element
            + k * n * 2 * element
            + m * n * (3 * element + partials)
            + 128 * (k + n * size as u128)
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {} in {}", self.op, self.shape, self.dtype)
    }
}
