//! Calls on small integers, whose results every backend must give exactly.

use coc_core::{Problem, RankInfo, Request, Role};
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
        let problem = Problem::of_outline(place, &linear.outline(self.op, self.m, grid)).unwrap();
        let [input, bias, output, gathered] = [Role::Input, Role::Bias, Role::Output, Role::Gathered]
            .map(|role| zeros(problem.spec(role).shape));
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

    fn inner<'a>(&self, tensor: &'a Tensor) -> TensorView<'a> {
        tensor.view().slice_cols(self.job.margin..tensor.view().cols() - self.job.margin).unwrap()
    }

    fn written<'a>(&self, tensor: &'a Tensor) -> TensorViewMut<'a> {
        let view = self.inner(tensor);
        // SAFETY: each output is a tensor of its own, which no test reads while a call is being made.
        unsafe { view.assume_mut() }
    }

    fn linear(&self) -> Linear<'_> {
        let linear = Linear::nk(self.inner(&self.weight));
        if self.job.epilogue {
            linear.bias(self.inner(&self.bias)).activation(Activation::Relu)
        } else {
            linear
        }
    }

    pub fn call(&self) -> Request<'_> {
        let mut request = self.linear().request(self.job.op);
        request.read(Role::Input, self.inner(&self.input)).write(Role::Output, self.written(&self.output));
        if self.job.op == Op::AllGatherMatmulV2 {
            request.write(Role::Gathered, self.written(&self.gathered));
        }
        request.options.grid = self.grid;
        request
    }

    pub fn problem(&self, rank: usize, size: usize, reduction: Reduction) -> Problem {
        Problem::new(RankInfo { rank, size, device: self.input.device(), reduction }, &self.call()).unwrap()
    }

    pub fn reserve(&self, ctx: &Context, most_rows: usize) -> Result<()> {
        let linear = self.linear();
        match self.grid {
            Some(grid) => ctx.reserve_2d(grid, &linear, most_rows),
            None => ctx.reserve(self.job.op, &linear, most_rows),
        }
    }

    pub fn run(&mut self, ctx: &Context) -> Result<()> {
        ctx.execute(&mut self.call())
    }
}
