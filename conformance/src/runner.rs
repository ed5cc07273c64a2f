//! Running a case on a context.

use coc_ops::{Context, DType, Error, Grid2d, Linear, Op, Result, Tensor, TensorView, TensorViewMut};

use crate::HostTensor;
use crate::case::Case;

/// Fills an output before a call, so that unwritten elements show. No check expects this value, and every
/// dtype holds it.
const POISON: f32 = -12288.0;

/// What one rank got.
pub struct Outputs {
    /// The output.
    pub output: HostTensor,
    /// v2's second output.
    pub gathered: Option<HostTensor>,
    /// What the call added to the FLOP counter.
    pub flops: u64,
}

/// An operand on the device, with `margin` extra columns on either side that a call must not use.
pub struct Staged {
    tensor: Tensor,
    cols: usize,
    margin: usize,
}

impl Staged {
    /// An input between columns of NaN.
    pub fn input(ctx: &Context, host: &HostTensor, margin: usize) -> Result<Self> {
        let (rows, cols) = host.extents();
        if margin == 0 {
            return Ok(Self { tensor: host.upload(ctx)?, cols, margin });
        }
        let mut staged = Self::filled(ctx, host.dtype(), (rows, cols), margin, f32::NAN)?;
        ctx.copy(host.view()?, staged.view_mut()?)?;
        Ok(staged)
    }

    /// A poisoned output.
    pub fn output(ctx: &Context, dtype: DType, extents: (usize, usize), margin: usize) -> Result<Self> {
        Self::filled(ctx, dtype, extents, margin, POISON)
    }

    fn filled(
        ctx: &Context,
        dtype: DType,
        (rows, cols): (usize, usize),
        margin: usize,
        value: f32,
    ) -> Result<Self> {
        let tensor = HostTensor::from_fn(dtype, (rows, cols + 2 * margin), |_, _| value).upload(ctx)?;
        Ok(Self { tensor, cols, margin })
    }

    /// Poisons an output again.
    pub fn poison(&mut self, ctx: &Context) -> Result<()> {
        let view = self.tensor.view();
        let poison = HostTensor::from_fn(view.dtype(), (view.rows(), view.cols()), |_, _| POISON);
        ctx.copy(poison.view()?, &mut self.tensor)
    }

    /// The operand without its margins.
    pub fn view(&self) -> Result<TensorView<'_>> {
        self.tensor.view().slice_cols(self.margin..self.margin + self.cols)
    }

    /// The operand without its margins, for writing.
    pub fn view_mut(&mut self) -> Result<TensorViewMut<'_>> {
        self.tensor.view_mut().slice_cols(self.margin..self.margin + self.cols)
    }

    /// An output's elements. It is an error if its margins were written.
    pub fn result(&self, ctx: &Context) -> Result<HostTensor> {
        for start in [0, self.margin + self.cols] {
            let margin =
                HostTensor::download(ctx, self.tensor.view().slice_cols(start..start + self.margin)?)?;
            if margin.iter().any(|value| value != f64::from(POISON)) {
                return Err(Error::backend("the gaps between the output's rows were written"));
            }
        }
        HostTensor::download(ctx, self.view()?)
    }

    /// Whether an output still holds nothing but poison.
    pub fn is_untouched(&self, ctx: &Context) -> Result<bool> {
        Ok(self.result(ctx)?.iter().all(|value| value == f64::from(POISON)))
    }
}

/// Calls the fused op that `op` names.
pub fn call_op<'a>(
    ctx: &Context,
    (op, grid): (Op, Option<Grid2d>),
    input: TensorView<'a>,
    linear: &Linear<'a>,
    output: TensorViewMut<'a>,
    gathered: Option<TensorViewMut<'a>>,
) -> Result<()> {
    match (op, grid, gathered) {
        (Op::PureMatmul, ..) => ctx.pure_matmul(input, linear, output),
        (Op::MatmulAllReduce, ..) => ctx.matmul_all_reduce(input, linear, output),
        (Op::MatmulReduceScatter, ..) => ctx.matmul_reduce_scatter(input, linear, output),
        (Op::AllGatherMatmul, ..) => ctx.all_gather_matmul(input, linear, output),
        (Op::AllGatherMatmulV2, _, Some(gathered)) => {
            ctx.all_gather_matmul_v2(input, linear, output, gathered)
        }
        (Op::AllGatherMatmulReduceScatter, Some(grid), _) => {
            ctx.all_gather_matmul_reduce_scatter(input, linear, output, grid)
        }
        _ => Err(ctx.refuse(op, Error::invalid("it is no fused op, or lacks its grid or second output"))),
    }
}

/// This rank's part of a case, on the device.
pub(crate) struct StagedCase<'a> {
    case: &'a Case,
    input: Staged,
    weight: Staged,
    bias: Option<Tensor>,
    output: Staged,
    gathered: Option<Staged>,
    flops: u64,
}

impl<'a> StagedCase<'a> {
    /// The input, weight, output and gathered output get `margins` foreign columns on either side.
    pub fn new(ctx: &Context, case: &'a Case, margins: [usize; 4]) -> Result<Self> {
        let (own, (m, k, _)) = (&case.ranks[ctx.rank()], case.extents(ctx.rank()));
        let second = case.op == Op::AllGatherMatmulV2;
        Ok(Self {
            case,
            input: Staged::input(ctx, &own.input, margins[0])?,
            weight: Staged::input(ctx, &own.weight, margins[1])?,
            bias: own.bias.as_ref().map(|bias| bias.upload(ctx)).transpose()?,
            output: Staged::output(ctx, case.dtype(), case.output_extents(ctx.rank()), margins[2])?,
            gathered: second.then(|| Staged::output(ctx, case.dtype(), (m, k), margins[3])).transpose()?,
            flops: 0,
        })
    }

    /// Collective: queues the call.
    pub fn call(&mut self, ctx: &Context) -> Result<()> {
        let case = self.case;
        let linear = Linear::new(self.weight.view()?, case.layout)
            .activation(case.activation)
            .uneven(case.is_uneven());
        let linear = self.bias.as_ref().map_or(linear, |bias| linear.bias(bias));
        let before = ctx.flops().of(case.op);
        let gathered = self.gathered.as_mut().map(Staged::view_mut).transpose()?;
        call_op(ctx, (case.op, case.grid), self.input.view()?, &linear, self.output.view_mut()?, gathered)?;
        self.flops = ctx.flops().of(case.op) - before;
        Ok(())
    }

    /// Waits for the call's results.
    pub fn outputs(&self, ctx: &Context) -> Result<Outputs> {
        ctx.synchronize()?;
        Ok(Outputs {
            output: self.output.result(ctx)?,
            gathered: self.gathered.as_ref().map(|gathered| gathered.result(ctx)).transpose()?,
            flops: self.flops,
        })
    }
}

/// Collective: runs this rank's part of `case`. The input, weight, output and gathered output get
/// `margins` foreign columns on either side.
pub fn run_case(ctx: &Context, case: &Case, margins: [usize; 4]) -> Result<Outputs> {
    let mut staged = StagedCase::new(ctx, case, margins)?;
    staged.call(ctx)?;
    staged.outputs(ctx)
}
