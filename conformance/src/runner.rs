//! Running a case on a context.

use coc_core::{Access, ByRole, Op, Options, Request, Role, Spec};
use coc_ops::{Context, Linear, PreparedWeight, Result, Weight};

use crate::case::Case;
use crate::{HostTensor, Staged};

/// The extra columns on either side of each operand, which give it a row pitch.
pub type Margins = [usize; Role::COUNT];

/// Margins that leave every operand packed.
pub const PACKED: Margins = [0; Role::COUNT];

/// What one rank got.
#[derive(PartialEq)]
pub struct Outputs {
    /// Every operand that the call wrote.
    pub results: ByRole<Option<HostTensor>>,
    /// What the call added to the FLOP counter.
    pub flops: u64,
}

impl Outputs {
    /// Waits for a call, and downloads those of its `operands` that it wrote.
    pub(crate) fn of(ctx: &Context, operands: &ByRole<Option<Staged>>) -> Result<Self> {
        ctx.synchronize()?;
        let mut results = ByRole::default();
        for (role, staged) in operands.present().filter(|(role, _)| role.is_written()) {
            results[role] = Some(staged.result(ctx)?);
        }
        Ok(Self { results, flops: 0 })
    }

    /// The output, which may be the residual.
    pub fn output(&self) -> &HostTensor {
        let output = self.results[Role::Output].as_ref();
        output.or(self.results[Role::Residual].as_ref()).expect("every call has an output")
    }
}

/// This rank's part of a case, on the device.
pub(crate) struct StagedCase {
    op: Op,
    pub options: Options,
    pub counts: Option<Vec<usize>>,
    /// Without an output, the residual is the output too.
    pub operands: ByRole<Option<Staged>>,
    /// It stands for the weight, which is then not among the operands.
    prepared: Option<PreparedWeight>,
    flops: u64,
}

impl StagedCase {
    pub fn new(ctx: &Context, case: &Case, margins: Margins) -> Result<Self> {
        let (own, mut operands) = (&case.ranks[ctx.rank()], ByRole::default());
        let prepared = case.quant_weight(ctx.rank()).map(|weight| match margins[Role::Weight as usize] {
            0 => weight.prepare(ctx),
            margin => ctx.prepare(weight.describe(Staged::input(ctx, weight.codes, margin)?.view()?)?),
        });
        let prepared = prepared.transpose()?;
        for role in Role::all().filter(|&role| case.has(role) && (role != Role::Weight || prepared.is_none()))
        {
            // A bias or a norm weight is one row, so it has no pitch.
            let margin =
                if matches!(role, Role::Bias | Role::NormWeight) { 0 } else { margins[role as usize] };
            let Spec { dtype, shape } = case.spec(ctx.rank(), role);
            operands[role] = Some(match role.access() {
                Access::Read => Staged::input(ctx, own.operand(role), margin)?,
                Access::Update => Staged::updated(ctx, own.operand(role), margin)?,
                Access::Write => Staged::output(ctx, dtype, shape, margin)?,
            });
        }
        let (options, counts) = (case.options(), case.counts.clone());
        Ok(Self { op: case.op, options, counts, operands, prepared, flops: 0 })
    }

    /// Replaces a float weight by its prepared copy, and spoils the original.
    pub fn prepare(&mut self, ctx: &Context) -> Result<()> {
        let Some(mut weight) = self.operands[Role::Weight].take() else { return Ok(()) };
        self.prepared = Some(ctx.prepare(Weight::new(weight.view()?, self.options.layout))?);
        weight.poison(ctx)
    }

    /// The weight alone.
    pub fn linear(&self) -> Result<Linear<'_>> {
        let given = self.operands[Role::Weight].as_ref().map(Staged::view).transpose()?;
        let given = given.map(|weight| Linear::new(weight, self.options.layout));
        Ok(given.or(self.prepared.as_ref().map(Linear::prepared)).expect("a fused op has a weight"))
    }

    /// The call, on the staged operands.
    pub fn request(&mut self) -> Result<Request<'_>> {
        let mut request = Request::new(self.op);
        (request.options, request.counts) = (self.options, self.counts.as_deref());
        if let Some(linear) = self.prepared.as_ref().map(Linear::prepared) {
            request.read(Role::Weight, linear.weight()).options =
                self.options.with_storage_of(linear.options());
        }
        let has_output = self.operands[Role::Output].is_some();
        for (role, staged) in self.operands.present_mut() {
            match role.is_written() {
                true if !has_output => {
                    let view = staged.view_mut()?.into_view();
                    // SAFETY: the residual is borrowed exclusively, and one request may have it in both roles.
                    unsafe { request.write(role, view.assume_mut()).write(Role::Output, view.assume_mut()) }
                }
                true => request.write(role, staged.view_mut()?),
                false => request.read(role, staged.view()?),
            };
        }
        Ok(request)
    }

    /// Collective: queues the call.
    pub fn call(&mut self, ctx: &Context) -> Result<()> {
        let before = ctx.flops().of(self.op);
        ctx.execute(&mut self.request()?)?;
        self.flops = ctx.flops().of(self.op) - before;
        Ok(())
    }

    /// Waits for the call's results.
    pub fn outputs(&self, ctx: &Context) -> Result<Outputs> {
        Ok(Outputs { flops: self.flops, ..Outputs::of(ctx, &self.operands)? })
    }
}

/// Collective: runs this rank's part of `case`.
pub fn run_case(ctx: &Context, case: &Case, margins: Margins) -> Result<Outputs> {
    let mut staged = StagedCase::new(ctx, case, margins)?;
    staged.call(ctx)?;
    staged.outputs(ctx)
}
