//! Calls on small integers, whose results every backend must give exactly, but for the last bit of a norm.

use coc_core::{NormOptions, Problem, RankInfo, Request, Role};
use coc_ops::{
    Activation, Backend, Context, DType, Grid2d, Linear, Op, Outline, Reduction, Result, RmsNorm, Tensor,
    TensorView, TensorViewMut, bf16, f16,
};

use crate::support::ranks;

const EPS: f32 = 1e-5;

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
    pub gated: bool,
    /// A residual and a norm.
    pub normed: bool,
    /// The operands that are f32.
    pub wide: &'static [Role],
    /// Each rank's rows. They add up to `m`.
    pub counts: Option<&'static [usize]>,
}

/// Compares results that may have passed a norm.
#[track_caller]
pub fn assert_close(got: &[f32], wanted: &[f32], job: Job) {
    let last_place = if job.normed { f32::from(bf16::EPSILON) } else { 0.0 };
    let close = |(got, wanted): (&f32, &f32)| (got - wanted).abs() <= last_place * wanted.abs();
    assert!(
        got.len() == wanted.len() && got.iter().zip(wanted).all(close),
        "{job:?}: {got:?} for {wanted:?}"
    );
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
        Self {
            op,
            dtype: DType::BF16,
            m,
            k: 8,
            n: 16,
            epilogue: true,
            margin: 0,
            gated: false,
            normed: false,
            wide: &[],
            counts: None,
        }
    }

    /// With a gate, a residual and a norm where `op` takes them, and with three choices of f32 operands.
    pub fn with_keywords(op: Op, m: usize) -> [Self; 3] {
        use Role::{Bias, Input, NormWeight, Output, Residual};
        let normed = matches!(op, Op::PureMatmul | Op::MatmulAllReduce | Op::MatmulReduceScatter);
        let job = Self { gated: op.takes_gate(), normed, ..Self::new(op, m) };
        [&[][..], &[Input, Bias, Residual], &[Output, NormWeight]].map(|wide| Self { wide, ..job })
    }

    /// Calls on up to 200 rows of four ranks that the reservation of this job covers.
    pub fn smaller(self) -> Vec<Self> {
        let even = [(2, 0), (200, 1), (62, 8)].map(|(m, margin)| Self { m, margin, ..self });
        let counts: [&[usize]; 4] = [&[0, 200, 0, 0], &[1, 0, 0, 0], &[7, 7, 7, 7], &[90, 3, 0, 41]];
        let counted = counts.map(|counts| Self { m: counts.iter().sum(), counts: Some(counts), ..self });
        even.into_iter().chain(counted.into_iter().filter(|_| self.op.takes_counts())).collect()
    }

    fn dtype_of(&self, role: Role) -> DType {
        if self.wide.contains(&role) { DType::F32 } else { self.dtype }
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
        let zeros =
            |role, (rows, cols)| ctx.zeros(self.dtype_of(role), &[rows, cols + 2 * self.margin]).unwrap();
        let (weight, grid) = (zeros(Role::Weight, (self.n, self.k)), self.grid(place.size));
        let linear = Linear::nk(weight.view().slice_cols(0..self.k).unwrap()).gated(self.gated);
        let problem = Problem::of_outline(place, &linear.outline(self.op, self.m, grid)).unwrap();
        let blocks: &[Role] = if self.op.sums() { &[Role::Output, Role::Residual] } else { &[Role::Input] };
        let operand = |role| {
            let (rows, cols) = problem.spec(role).shape;
            let counts = self.counts.filter(|_| blocks.contains(&role));
            zeros(role, (counts.map_or(rows, |counts| counts[place.rank]), cols))
        };
        let [input, bias, output, gathered] =
            [Role::Input, Role::Bias, Role::Output, Role::Gathered].map(operand);
        let residual_and_gain = self.normed.then(|| [Role::Residual, Role::NormWeight].map(operand));
        let mut operands = Operands {
            job: self,
            rank: place.rank,
            grid,
            input,
            weight,
            bias,
            output,
            gathered,
            residual_and_gain,
        };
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
    residual_and_gain: Option<[Tensor; 2]>,
}

impl Operands {
    /// Gives every operand, outputs and margins too, values of this rank and round.
    pub fn fill(&mut self, ctx: &Context, round: u64) {
        let mut rng = fastrand::Rng::with_seed(round * 100 + self.rank as u64);
        let tensors =
            [&mut self.input, &mut self.weight, &mut self.bias, &mut self.output, &mut self.gathered];
        for tensor in tensors.into_iter().chain(self.residual_and_gain.iter_mut().flatten()) {
            let values: Vec<_> =
                (0..tensor.shape().iter().product()).map(|_| f32::from(rng.i8(-2..=2))).collect();
            upload(ctx, &values, tensor.view_mut()).unwrap();
        }
    }

    /// The outputs with their margins.
    pub fn results(&self, ctx: &Context) -> Result<Vec<f32>> {
        let written =
            [&self.output, &self.gathered].into_iter().chain(self.residual_and_gain.iter().flatten());
        Ok(written.map(|tensor| download(ctx, tensor)).collect::<Result<Vec<_>>>()?.concat())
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
        let linear = Linear::nk(self.inner(&self.weight)).gated(self.job.gated);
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
        if let Some([residual, gain]) = &self.residual_and_gain {
            request.write(Role::Residual, self.written(residual)).read(Role::NormWeight, self.inner(gain));
            request.options.norm = Some(NormOptions::new(EPS, 0.0));
        }
        (request.options.grid, request.counts) = (self.grid, self.job.counts);
        request
    }

    pub fn problem(&self, rank: usize, size: usize, reduction: Reduction) -> Problem {
        Problem::new(RankInfo { rank, size, device: self.input.device(), reduction }, &self.call()).unwrap()
    }

    pub fn reserve(&self, ctx: &Context, most_rows: usize) -> Result<()> {
        let dtype = |role| self.job.dtype_of(role);
        let mut outline = Outline::new(self.job.op, &self.linear(), most_rows)
            .input(dtype(Role::Input))
            .output(dtype(Role::Output));
        if let Some(grid) = self.grid {
            outline = outline.grid(grid);
        }
        if let Some([residual, gain]) = &self.residual_and_gain {
            outline = outline.residual(residual.dtype()).norm(RmsNorm::new(self.inner(gain), EPS));
        }
        ctx.reserve_for(&outline)
    }

    pub fn run(&mut self, ctx: &Context) -> Result<()> {
        ctx.execute(&mut self.call())
    }
}
