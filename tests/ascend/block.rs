//! A call with the keywords of a decoder block, on small integers. The CPU backend gives its expected results.

use coc_conformance::HostTensor;
use coc_core::{ByRole, NormOptions, Request, Role};
use coc_ops::{Activation, Context, DType, Linear, Op, Outline, Reduction, RmsNorm, Tensor, bf16, row_block};

const EPS: f32 = 1e-5;

#[derive(Clone, Copy, Debug)]
pub struct Block<'a> {
    pub op: Op,
    pub m: usize,
    pub k: usize,
    pub n: usize,
    /// The bias, residual and norm weight that it has.
    pub extras: &'a [Role],
    /// The operands that are f32. The others are bf16.
    pub wide: &'a [Role],
    pub offset: f32,
    pub gate: Option<Activation>,
    pub counts: Option<&'a [usize]>,
    /// The unused columns after each row.
    pub gap: usize,
}

pub type Operands = ByRole<Option<Tensor>>;

impl<'a> Block<'a> {
    /// A shape that lcoc runs on 2 and 4 ranks.
    pub fn new(op: Op, extras: &'a [Role]) -> Self {
        let k = if op == Op::MatmulAllReduce { 8193 } else { 20 };
        Self { op, m: 8, k, n: 6, extras, wide: &[], offset: 0.0, gate: None, counts: None, gap: 0 }
    }

    pub fn gated(op: Op, activation: Activation) -> Self {
        Self { gate: Some(activation), ..Self::new(op, &[]) }
    }

    fn dtype(&self, role: Role) -> DType {
        if self.wide.contains(&role) { DType::F32 } else { DType::BF16 }
    }

    fn shape(&self, ctx: &Context, role: Role) -> Option<[usize; 2]> {
        let Self { op, m, k, n, .. } = *self;
        let own = self.counts.map_or(row_block(m, ctx.size(), ctx.rank()).len(), |counts| counts[ctx.rank()]);
        let output = [if op.scatters_rows() { own } else { m }, if self.gate.is_some() { n / 2 } else { n }];
        let is_extra = self.extras.contains(&role);
        match role {
            Role::Input => {
                Some([if op.gathers_rows() { own } else { m }, if op.has_matmul() { k } else { n }])
            }
            Role::Weight => op.has_matmul().then_some([n, k]),
            Role::Bias => is_extra.then_some([1, n]),
            Role::NormWeight => is_extra.then_some([1, output[1]]),
            Role::Residual => is_extra.then_some(output),
            Role::Gathered => (op == Op::AllGatherMatmulV2).then_some([m, k]),
            _ => Some(output),
        }
    }

    pub fn operands(&self, ctx: &Context) -> Operands {
        ByRole::from_fn(|role| {
            let [rows, cols] = self.shape(ctx, role)?;
            let pitch = cols + self.gap;
            let value = |index: usize| {
                let (row, col) = (index / pitch, index % pitch);
                let small = ((ctx.rank() + 3 * row + 2 * col + role as usize) % 5) as f32 - 2.0;
                match role {
                    Role::Output | Role::Gathered => f32::NAN,
                    Role::Input if col >= 8 => 0.0,
                    // The product must not see what bf16 cannot hold.
                    Role::Input if self.op.has_matmul() => small * 1.001,
                    _ => small,
                }
            };
            let (values, shape) = (Vec::from_iter((0..rows * pitch).map(value)), [rows, pitch]);
            let tensor = match self.dtype(role) {
                DType::F32 => ctx.tensor(&values, &shape),
                _ => ctx.tensor(&Vec::from_iter(values.into_iter().map(bf16::from_f32)), &shape),
            };
            Some(tensor.unwrap())
        })
    }

    /// Reserves for this call at any M up to its own, and any counts.
    pub fn reserve(&self, ctx: &Context) {
        let operands = Self { gap: 0, ..*self }.operands(ctx);
        let mut outline = match &operands[Role::Weight] {
            Some(weight) => {
                let linear = Linear::nk(weight).gated(self.gate.is_some());
                let linear = linear.activation(self.gate.unwrap_or(Activation::None));
                let linear = operands[Role::Bias].iter().fold(linear, Linear::bias);
                Outline::new(self.op, &linear, self.m).input(self.dtype(Role::Input))
            }
            None => Outline::collective(self.op, DType::BF16, self.m, self.n),
        }
        .output(self.dtype(Role::Output));
        if let Some(gathered) = &operands[Role::Gathered] {
            outline = outline.gathered(gathered.dtype());
        }
        if let Some(residual) = &operands[Role::Residual] {
            outline = outline.residual(residual.dtype());
        }
        if let Some(weight) = &operands[Role::NormWeight] {
            outline = outline.norm(RmsNorm::new(weight, EPS).offset(self.offset));
        }
        ctx.reserve_for(&outline).unwrap();
    }

    pub fn call(&self, ctx: &Context, operands: &mut Operands) {
        let mut request = Request::new(self.op);
        request.counts = self.counts;
        request.options.gated = self.gate.is_some();
        request.options.activation = self.gate.unwrap_or(Activation::None);
        request.options.norm =
            self.extras.contains(&Role::NormWeight).then(|| NormOptions::new(EPS, self.offset));
        for (role, tensor) in operands.present_mut() {
            let cols = 0..tensor.shape()[1] - self.gap;
            if role.is_written() {
                request.write(role, tensor.view_mut().slice_cols(cols).unwrap());
            } else {
                request.read(role, tensor.view().slice_cols(cols).unwrap());
            }
        }
        ctx.execute(&mut request).unwrap();
    }

    /// Collective over `cpu`. All sums are exact in bf16, so nothing may differ before a gate or a norm.
    pub fn check(&self, ctx: &Context, operands: &Operands, cpu: &Context) {
        let mut expected = self.operands(cpu);
        self.call(cpu, &mut expected);
        for (role, expected) in expected.present().filter(|(role, _)| role.is_written()) {
            let is_normed = role == Role::Output && self.extras.contains(&Role::NormWeight);
            let rounds = is_normed || (self.gate.is_some() && role != Role::Gathered);
            let tolerance = match (rounds, self.dtype(role), ctx.reduction()) {
                (false, ..) => 0.0,
                (true, DType::F32, _) => 2e-5,
                (true, _, Reduction::Exact) => 8e-3,
                (true, ..) => 1.6e-2,
            };
            let actual = HostTensor::download(ctx, operands[role].as_ref().unwrap().view()).unwrap();
            let expected = HostTensor::download(cpu, expected.view()).unwrap();
            for (actual, expected) in actual.iter().zip(expected.iter()) {
                let is_close = (actual - expected).abs() <= tolerance * (expected.abs() + 1.0);
                assert!(
                    is_close || (actual.is_nan() && expected.is_nan()),
                    "{role}: {actual} for {expected} in {self:?}"
                );
            }
        }
    }
}
