//! Calls on small integers, whose results every backend must give exactly.

use coc_core::{Call, Problem, RankInfo};
use coc_ops::{
    Activation, Backend, Context, DType, Grid2d, Linear, Op, Reduction, Result, Tensor, TensorView,
    TensorViewMut, bf16, f16,
};

use crate::support::ranks;

/// One of the six fused ops.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub op: Op,
    pub dtype: DType,
    pub m: usize,
    pub k: usize,
    pub n: usize,
    /// Bias and ReLU.
    pub epilogue: bool,
    /// The columns on either side of each operand's own.
    pub margin: usize,
}

pub fn upload(ctx: &Context, values: &[f32], to: TensorViewMut) -> Result<()> {
    let shape = [to.view().rows(), to.view().cols()];
    match to.view().dtype() {
        DType::F16 => {
            ctx.copy(TensorView::new(&Vec::from_iter(values.iter().map(|&v| f16::from_f32(v))), &shape)?, to)
        }
        DType::BF16 => {
            ctx.copy(TensorView::new(&Vec::from_iter(values.iter().map(|&v| bf16::from_f32(v))), &shape)?, to)
        }
        _ => ctx.copy(TensorView::new(values, &shape)?, to),
    }
}

pub fn download(ctx: &Context, tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(match tensor.dtype() {
        DType::F16 => ctx.to_vec::<f16>(tensor)?.into_iter().map(f32::from).collect(),
        DType::BF16 => ctx.to_vec::<bf16>(tensor)?.into_iter().map(f32::from).collect(),
        _ => ctx.to_vec(tensor)?,
    })
}

impl Job {
    pub fn new(op: Op, m: usize) -> Self {
        Self { op, dtype: DType::BF16, m, k: 8, n: 16, epilogue: true, margin: 0 }
    }

    /// The most nearly square grid.
    pub fn grid(&self, size: usize) -> Option<Grid2d> {
        let ag_dim = (1..=size.isqrt()).rfind(|&dim| size.is_multiple_of(dim))?;
        (self.op == Op::AllGatherMatmulReduceScatter).then(|| Grid2d::new(ag_dim, size / ag_dim, true))
    }

    /// This rank's operands, filled for round 0.
    pub fn on(self, ctx: &Context) -> Operands {
        self.at(
            ctx,
            RankInfo { rank: ctx.rank(), size: ctx.size(), device: ctx.device(), reduction: ctx.reduction() },
        )
    }

    /// The same for `place`, whatever domain `ctx` is in.
    pub fn at(self, ctx: &Context, place: RankInfo) -> Operands {
        let zeros = |(rows, cols)| ctx.zeros(self.dtype, &[rows, cols + 2 * self.margin]).unwrap();
        let (weight, grid) = (zeros((self.n, self.k)), self.grid(place.size));
        let linear = Linear::nk(weight.view().slice_cols(0..self.k).unwrap());
        let problem = Problem::of_linear(place, self.op, &linear, self.m, grid).unwrap();
        let [input, bias, output, gathered] =
            [problem.input_shape(), (1, self.n), problem.output_shape(), (self.m, self.k)].map(zeros);
        let mut operands =
            Operands { job: self, rank: place.rank, grid, input, weight, bias, output, gathered };
        operands.fill(ctx, 0);
        operands
    }

    /// What the CPU backend gives each rank in each of `rounds` rounds.
    pub fn expected(self, size: usize, rounds: u64) -> Vec<Vec<Vec<f32>>> {
        ranks(size, Context::builder().backend(Backend::Cpu).threads(1), |ctx| {
            let mut operands = self.on(&ctx);
            let round = |round| {
                operands.fill(&ctx, round);
                operands.run(&ctx).unwrap();
                operands.results(&ctx).unwrap()
            };
            (0..rounds).map(round).collect()
        })
    }
}

pub struct Operands {
    job: Job,
    rank: usize,
    grid: Option<Grid2d>,
    pub input: Tensor,
    pub weight: Tensor,
    pub bias: Tensor,
    pub output: Tensor,
    pub gathered: Tensor,
}

impl Operands {
    /// Gives every operand, outputs and margins too, values of this rank and round.
    pub fn fill(&mut self, ctx: &Context, round: u64) {
        let mut rng = fastrand::Rng::with_seed(round * 100 + self.rank as u64);
        for tensor in
            [&mut self.input, &mut self.weight, &mut self.bias, &mut self.output, &mut self.gathered]
        {
            let values: Vec<_> =
                (0..tensor.shape().iter().product()).map(|_| f32::from(rng.i8(-2..=2))).collect();
            upload(ctx, &values, tensor.view_mut()).unwrap();
        }
    }

    /// The outputs with their margins.
    pub fn results(&self, ctx: &Context) -> Result<Vec<f32>> {
        Ok([download(ctx, &self.output)?, download(ctx, &self.gathered)?].concat())
    }

    pub fn call(&self) -> Call<'_> {
        let Job { op, epilogue, margin, .. } = self.job;
        let [input, weight, bias, output, gathered] =
            [&self.input, &self.weight, &self.bias, &self.output, &self.gathered]
                .map(|tensor| tensor.view().slice_cols(margin..tensor.view().cols() - margin).unwrap());
        let linear = Linear::nk(weight);
        Call {
            input: Some(input),
            linear: Some(if epilogue { linear.bias(bias).activation(Activation::Relu) } else { linear }),
            output: Some(output),
            gathered: (op == Op::AllGatherMatmulV2).then_some(gathered),
            grid: self.grid,
            ..Call::new(op)
        }
    }

    pub fn problem(&self, rank: usize, size: usize, reduction: Reduction) -> Problem {
        Problem::new(RankInfo { rank, size, device: self.input.device(), reduction }, &self.call()).unwrap()
    }

    pub fn reserve(&self, ctx: &Context, most_rows: usize) -> Result<()> {
        let linear = self.call().linear.unwrap();
        match self.grid {
            Some(grid) => ctx.reserve_2d(grid, &linear, most_rows),
            None => ctx.reserve(self.job.op, &linear, most_rows),
        }
    }

    pub fn run(&mut self, ctx: &Context) -> Result<()> {
        let Call {
            op, input: Some(input), linear: Some(linear), output: Some(output), gathered, grid, ..
        } = self.call()
        else {
            unreachable!()
        };
        // SAFETY: `self` is borrowed exclusively, and the outputs are tensors of their own.
        let writable = |view| unsafe {
            TensorViewMut::from_matrix(TensorView::matrix(&view), ctx.device(), view.owner())
        };
        let output = writable(output);
        match op {
            Op::PureMatmul => ctx.pure_matmul(input, &linear, output),
            Op::MatmulAllReduce => ctx.matmul_all_reduce(input, &linear, output),
            Op::MatmulReduceScatter => ctx.matmul_reduce_scatter(input, &linear, output),
            Op::AllGatherMatmul => ctx.all_gather_matmul(input, &linear, output),
            Op::AllGatherMatmulV2 => {
                ctx.all_gather_matmul_v2(input, &linear, output, writable(gathered.unwrap()))
            }
            _ => ctx.all_gather_matmul_reduce_scatter(input, &linear, output, grid.unwrap()),
        }
    }
}
