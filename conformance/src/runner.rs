//! Running a case on a context.

use coc_core::{ByRole, Op, Options, Request, Role};
use coc_ops::{Context, Result};

use crate::case::Case;
use crate::{HostTensor, Staged};

/// The extra columns on either side of each operand, which give it a row pitch.
pub type Margins = [usize; Role::COUNT];

/// Margins that leave every operand packed.
pub const PACKED: Margins = [0; Role::COUNT];

/// What one rank got.
pub struct Outputs {
    /// Every operand that the call wrote.
    pub results: ByRole<Option<HostTensor>>,
    /// What the call added to the FLOP counter.
    pub flops: u64,
}

impl Outputs {
    /// The output, which every fused op has.
    pub fn output(&self) -> &HostTensor {
        self.results[Role::Output].as_ref().expect("every fused op has an output")
    }
}

/// This rank's part of a case, on the device.
pub(crate) struct StagedCase {
    op: Op,
    options: Options,
    counts: Option<Vec<usize>>,
    pub operands: ByRole<Option<Staged>>,
    flops: u64,
}

impl StagedCase {
    pub fn new(ctx: &Context, case: &Case, margins: Margins) -> Result<Self> {
        let (own, mut operands) = (&case.ranks[ctx.rank()], ByRole::default());
        for role in Role::all().filter(|&role| case.has(role)) {
            // A bias or a norm weight is one row, so it has no pitch.
            let margin =
                if matches!(role, Role::Bias | Role::NormWeight) { 0 } else { margins[role as usize] };
            operands[role] = Some(if role.is_written() {
                let spec = case.spec(ctx.rank(), role);
                let mut staged = Staged::output(ctx, spec.dtype, spec.shape, margin)?;
                if let Some(before) = &own.operands[role] {
                    ctx.copy(before.view()?, staged.view_mut()?)?;
                }
                staged
            } else {
                Staged::input(ctx, own.operand(role), margin)?
            });
        }
        Ok(Self { op: case.op, options: case.options(), counts: case.counts.clone(), operands, flops: 0 })
    }

    /// The call, on the staged operands.
    pub fn request(&mut self) -> Result<Request<'_>> {
        let mut request = Request::new(self.op);
        (request.options, request.counts) = (self.options, self.counts.as_deref());
        for (role, staged) in self.operands.present_mut() {
            match role.is_written() {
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
        ctx.synchronize()?;
        let mut results = ByRole::default();
        for (role, staged) in self.operands.present().filter(|(role, _)| role.is_written()) {
            results[role] = Some(staged.result(ctx)?);
        }
        Ok(Outputs { results, flops: self.flops })
    }
}

/// Collective: runs this rank's part of `case`.
pub fn run_case(ctx: &Context, case: &Case, margins: Margins) -> Result<Outputs> {
    let mut staged = StagedCase::new(ctx, case, margins)?;
    staged.call(ctx)?;
    staged.outputs(ctx)
}
