//! The calls that the flags ask for.

use std::fmt;

use anyhow::{Context as _, Result};
use coc_core::Role;
use coc_ops::{Context, DType, Grid2d, Op, WeightLayout};
use serde_json::{Value, json};

use crate::args::SweepArgs;
use crate::keywords::Keywords;
use crate::quantize::Quantize;
use crate::ranks::Ranks;
use crate::report::{self, Status, bad_input};
use crate::shape::Mkn;

/// One decode step and one prefill.
const DEFAULT_SHAPES: [Mkn; 2] = [Mkn { m: 8, k: 2048, n: 4096 }, Mkn { m: 512, k: 1024, n: 2048 }];

/// The ops that `--op` takes.
pub fn timed_ops() -> impl Iterator<Item = Op> + Clone {
    Op::FUSED.into_iter().chain([Op::AllReduce, Op::ReduceScatter, Op::AllGather, Op::AllGatherColumns])
}

/// One call to time or tune: a row of the printed table.
#[derive(Clone)]
pub struct SweepRow {
    pub op: Op,
    pub grid: Option<Grid2d>,
    pub shape: Mkn,
    pub dtype: DType,
    pub layout: WeightLayout,
    pub prepare: bool,
    pub keywords: Keywords,
    pub quantize: Quantize,
}

pub struct Sweep {
    rows: Vec<SweepRow>,
    /// Why rows that were not asked for by name cannot run.
    left_out: Vec<String>,
}

impl Sweep {
    /// Refuses at once any row that cannot run on `ranks`.
    pub fn new(args: &SweepArgs, ranks: &Ranks) -> Result<Self> {
        let (keywords, mut rows, mut left_out) = (&args.keywords, Vec::new(), Vec::new());
        args.quantize.check()?;
        let shapes = Vec::from_iter(args.shape.iter().flat_map(|shapes| shapes.all.iter().copied()));
        for op in keywords.ops(&args.op)? {
            if op.has_matmul() && args.shape.iter().any(|shapes| !shapes.has_k) {
                return Err(bad_input(format!(
                    "{op} needs a --shape of MxKxN: only plain collectives take MxN"
                )));
            }
            if !op.has_matmul() && (args.prepare || args.quantize.codes.is_some()) {
                return Err(bad_input(format!("{op} has no weight, so it takes no --prepare or --quantize")));
            }
            let grid = op.has_grid().then(|| grid(args, ranks.size)).transpose()?;
            let divides = |m: usize| {
                grid.is_none_or(|grid| m.is_multiple_of(grid.ag_dim()) && m.is_multiple_of(grid.rs_dim()))
            };
            let rows_near =
                |least: usize| keywords.counted_rows().or((least..).find(|&m| divides(m))).unwrap_or(least);
            let defaults = DEFAULT_SHAPES.map(|shape| Mkn { m: rows_near(shape.m), ..shape });
            for &shape in if shapes.is_empty() { &defaults[..] } else { &shapes } {
                let shape = if op.has_matmul() { shape } else { Mkn { k: 0, ..shape } };
                if let Some(grid) = grid.filter(|_| !divides(shape.m)) {
                    let (ag_dim, rs_dim) = (grid.ag_dim(), grid.rs_dim());
                    let reason =
                        format!("{op} at {shape} needs an M that ag_dim {ag_dim} and rs_dim {rs_dim} divide");
                    if !args.op.is_empty() {
                        return Err(bad_input(reason));
                    }
                    left_out.push(format!("left out: {reason}"));
                    continue;
                }
                for &dtype in &args.dtype {
                    let checked = keywords.check((shape.m, shape.n), dtype, ranks.size);
                    checked.with_context(|| format!("at {shape} in {dtype}"))?;
                    rows.push(SweepRow {
                        op,
                        grid,
                        shape,
                        dtype,
                        layout: args.weight_layout,
                        prepare: args.prepare || args.quantize.codes.is_some(),
                        keywords: keywords.clone(),
                        quantize: args.quantize,
                    });
                }
            }
        }
        let sweep = Self { rows, left_out };
        sweep.check_memory(ranks, 0)?;
        Ok(sweep)
    }

    /// Refuses a row that does not fit the host's memory if each rank needs `more_bytes` too.
    pub fn check_memory(&self, ranks: &Ranks, more_bytes: usize) -> Result<()> {
        let bytes = |row: &SweepRow| row.bytes_for_a_rank(ranks.size) + more_bytes as u128;
        self.rows.iter().try_for_each(|row| ranks.check_memory(row, bytes(row)))
    }

    /// Collective: runs `is_right` for each row, and carries on past those that are unsupported.
    pub fn for_each(
        &self,
        ctx: &Context,
        mut is_right: impl FnMut(&SweepRow) -> Result<bool>,
    ) -> Result<Status> {
        if ctx.rank() == 0 {
            self.left_out.iter().for_each(report::note);
        }
        let (mut any_wrong, mut any_unsupported) = (false, false);
        for row in &self.rows {
            match is_right(row) {
                Ok(right) => any_wrong |= !right,
                Err(error) if Status::of_error(&error) == Status::Unsupported => {
                    any_unsupported = true;
                    if ctx.rank() == 0 {
                        report::note(format_args!("{row} is unsupported: {error}"));
                    }
                }
                Err(error) => return Err(error),
            }
        }
        // A launcher ends all ranks when the first fails, so none may end before rank 0 has reported.
        ctx.barrier()?;
        Ok(match (any_wrong, any_unsupported) {
            (true, _) => Status::Failed,
            (_, true) => Status::Unsupported,
            _ => Status::Success,
        })
    }
}

/// What the flags give, or else the squarest grid.
fn grid(args: &SweepArgs, size: usize) -> Result<Grid2d> {
    let squarest = (1..=size.isqrt()).rfind(|&dim| size.is_multiple_of(dim)).unwrap_or(1);
    let rs_dim = args.rs_dim.or(args.ag_dim.map(|ag_dim| size.div_ceil(ag_dim))).unwrap_or(squarest);
    let ag_dim = args.ag_dim.unwrap_or(size.div_ceil(rs_dim));
    if ag_dim * rs_dim != size {
        return Err(bad_input(format!(
            "ag_dim x rs_dim must be the world size {size}, but is {ag_dim} x {rs_dim}"
        )));
    }
    Ok(Grid2d::new(ag_dim, rs_dim, args.inner_dim_is_ag))
}

impl SweepRow {
    /// The dtype of the operand in `role`.
    pub fn dtype_of(&self, role: Role) -> DType {
        self.keywords.dtype_of(role, self.dtype)
    }

    /// The columns of the whole input.
    pub fn input_cols(&self) -> usize {
        if self.op.has_matmul() { self.shape.k } else { self.shape.n }
    }

    /// The output's columns.
    pub fn output_cols(&self) -> usize {
        if self.keywords.gated { self.shape.n / 2 } else { self.shape.n }
    }

    /// Prints the row as a JSON object, with the fields of the object `results` before its keywords.
    pub fn print_json(&self, ctx: &Context, results: Value) -> Result<()> {
        let row = json!({
            "op": self.op.name(),
            "backend": ctx.backend().name(),
            "world_size": ctx.size(),
            "dtype": self.dtype.name(),
            "m": self.shape.m,
            "k": self.shape.k,
            "n": self.shape.n,
            "prepared": self.prepare,
        });
        let fields = [row, results, self.keywords.json(self.dtype), self.quantize.json()]
            .into_iter()
            .flat_map(|it| it.as_object().cloned())
            .flatten();
        report::print(Value::from_iter(fields))
    }

    /// An estimate that counts the operands, their copies on the host, the reference's few rows and
    /// the unfused plan's f32 partials.
    fn bytes_for_a_rank(&self, size: usize) -> u128 {
        let [m, k, n, element] =
            [self.shape.m, self.shape.k, self.shape.n, self.dtype.size()].map(|it| it as u128);
        let partials = if self.op.sums() { 12 } else { 0 };
        let [input, output, residual] =
            [Role::Input, Role::Output, Role::Residual].map(|role| self.dtype_of(role).size() as u128);
        let residual = if self.keywords.residual { 3 * residual } else { 0 };
        // The matmul alone has an output of its own where the op's does not serve.
        let bare = if self.keywords.gated || output != element { element } else { 0 };
        // Codes and scales are drawn, stored, transposed, packed and uploaded. The reference multiplies more rows,
        // and each sum has two ends too.
        let (rows, cols) = self.quantize.scale_extents(self.shape.k, self.shape.n);
        let quantised = 5 * (k * n + 5 * rows as u128 * cols as u128) + 1536 * n * (4 + size as u128);
        let floats = k * n * element * if self.prepare { 3 } else { 2 };
        m * self.input_cols() as u128 * 5 * input
            + if self.quantize.codes.is_some() { quantised } else { floats }
            + m * n * (3 * output + residual + bare + partials)
            + 128 * (4 * k + n * (12 + size as u128))
    }
}

impl fmt::Display for SweepRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Mkn { m, n, .. } = self.shape;
        let shape = if self.op.has_matmul() { self.shape.to_string() } else { format!("{m}x{n}") };
        write!(f, "{} at {shape} in {}{}", self.op, self.dtype, self.keywords)?;
        self.quantize.codes.map_or(Ok(()), |_| write!(f, ", on {}", self.quantize))
    }
}
