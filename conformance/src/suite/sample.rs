//! Seeded combinations of a call's keywords, shape and plan.

use std::fmt;

use coc_core::{Need, NormOptions, Role, Roles};
use coc_ops::{Activation, Context, DType, Op, WeightLayout};

use super::pairs::covering_pairs;
use super::random::CaseSize;
use super::scheme::Scheme;
use crate::HostTensor;
use crate::groups::block;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Shape {
    /// What vendors' fused kernels and vectorised kernels take.
    Aligned,
    Ragged,
    /// K or N differs between the ranks.
    Uneven,
    /// One row.
    Decode,
    /// K is 0, so only what follows the product counts.
    NoTerms,
    /// M or N is 0.
    Empty,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Plan {
    Default,
    Unfused,
    Overlapped,
    /// Never drawn, since only one backend has it.
    Peer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Residual {
    None,
    Own,
    /// The residual is the output too.
    Output,
}

/// How counts divide the rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Counts {
    None,
    NearlyEven,
    WithZeros,
    AllOnOneRank,
}

/// One call, without its data. It has only what its op takes.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub op: Op,
    pub dtype: DType,
    pub shape: Shape,
    pub plan: Plan,
    pub pitched: bool,
    /// Whether all sums are small whole numbers.
    pub integers: bool,
    pub layout: WeightLayout,
    pub bias: bool,
    pub activation: Activation,
    pub gated: bool,
    pub residual: Residual,
    pub norm: Option<NormOptions>,
    pub counts: Counts,
    /// Whether the input is the output.
    pub in_place: bool,
    /// The operands that are f32 beside a 16-bit `dtype`. A caller's kernel writes partials of the input's dtype.
    pub wide: Roles,
    /// Whether a float weight goes through `prepare`.
    pub prepared: bool,
    /// Present if the weight is quantised. `dtype` is then the input's.
    pub scheme: Option<Scheme>,
}

pub(super) fn pick<T: Copy>(rng: &mut fastrand::Rng, among: &[T]) -> T {
    among[rng.usize(..among.len())]
}

/// The keywords that `op` takes in `dtype`, for the name of a check.
pub(super) fn keywords_of(op: Op, dtype: DType) -> Vec<&'static str> {
    let adds = Role::Residual.need(op) != Need::Never;
    let is_narrow = dtype != DType::F32;
    let all = [
        ("gated", op.takes_gate()),
        ("residual", adds),
        ("norm", adds),
        ("mixed", is_narrow),
        ("counts", op.takes_counts()),
    ];
    all.into_iter().filter_map(|(name, is_taken)| is_taken.then_some(name)).collect()
}

impl Counts {
    pub const ALL: [Self; 4] = [Self::None, Self::NearlyEven, Self::WithZeros, Self::AllOnOneRank];

    /// Counts of this kind for `size` ranks, which add up to `whole`.
    pub fn draw(self, rng: &mut fastrand::Rng, whole: usize, size: usize) -> Option<Vec<usize>> {
        let mut counts = Vec::from_iter((0..size).map(|rank| block(whole, size, rank).len()));
        let favoured = rng.usize(..size);
        let (giving, most) = match self {
            Self::None => return None,
            // The giver may be the favoured rank, which leaves the even blocks.
            Self::NearlyEven => (vec![rng.usize(..size)], 1),
            Self::WithZeros => ((1..size).step_by(2).map(|step| (favoured + step) % size).collect(), whole),
            Self::AllOnOneRank => ((0..size).collect(), whole),
        };
        for giver in giving {
            let given = counts[giver].min(most);
            counts[giver] -= given;
            counts[favoured] += given;
        }
        Some(counts)
    }
}

impl Sample {
    /// Any valid call of `op`, which multiplies or adds.
    pub fn draw(rng: &mut fastrand::Rng, op: Op, dtype: DType) -> Self {
        use Shape::{Aligned, Decode, Empty, NoTerms, Ragged, Uneven};
        let (multiplies, adds) = (op.has_matmul(), Role::Residual.need(op) != Need::Never);
        let shapes = [Aligned, Ragged, Decode, Empty, Uneven, NoTerms];
        let residual =
            pick(rng, &[Residual::None, Residual::Own, Residual::Output][..if adds { 3 } else { 1 }]);
        // The large eps shows whether it is applied.
        let norm = NormOptions::new(pick(rng, &[1e-6, 1e-5, 30.0]), pick(rng, &[0.0, 0.0, 1.0, -0.25]));
        let activation = pick(rng, Activation::ALL);
        let mut sample = Self {
            op,
            dtype,
            shape: pick(rng, &shapes[..if multiplies { 6 } else { 4 }]),
            plan: pick(rng, &[Plan::Default, Plan::Unfused, Plan::Overlapped]),
            pitched: rng.bool(),
            integers: rng.bool(),
            layout: pick(rng, &WeightLayout::ALL[..if multiplies { 2 } else { 1 }]),
            bias: multiplies && rng.bool(),
            activation: if multiplies && rng.bool() { activation } else { Activation::None },
            gated: op.takes_gate() && rng.bool(),
            residual,
            norm: (adds && residual != Residual::Output && rng.u8(..3) > 0).then_some(norm),
            counts: if op.takes_counts() { pick(rng, &Counts::ALL) } else { Counts::None },
            in_place: op == Op::AllReduce && rng.bool(),
            wide: Roles::default(),
            prepared: false,
            scheme: None,
        };
        let has_kernel = Role::Input.need(op) == Need::Never;
        // Without a weight, the other operands go by the input's dtype, or else by the output's.
        let may_widen_output = !has_kernel && !sample.in_place;
        for (role, may_be_wide) in [
            (Role::Input, multiplies || has_kernel),
            (Role::Bias, sample.bias),
            (Role::NormWeight, sample.norm.is_some()),
            (Role::Residual, residual == Residual::Own),
            (Role::Output, may_widen_output),
            (Role::Gathered, op.pattern().keeps_gathered),
        ] {
            sample.wide[role] = may_be_wide && dtype != DType::F32 && rng.bool();
        }
        sample.wide[Role::Residual] |= residual == Residual::Output && sample.wide[Role::Output];
        sample
    }

    /// Calls of `op` among which every two features occur together.
    pub fn covering(rng: &mut fastrand::Rng, op: Op, dtype: DType) -> Vec<Self> {
        let pool = (0..1000).map(|_| Self::draw(rng, op, dtype)).collect();
        covering_pairs(pool, Self::features, |sample| sample.shape == Shape::Empty)
    }

    /// A call with every keyword that `op` takes, on fractions.
    pub fn with_everything(rng: &mut fastrand::Rng, op: Op, dtype: DType) -> Self {
        let adds = Role::Residual.need(op) != Need::Never;
        loop {
            let sample = Self::draw(rng, op, dtype);
            if !adds || (sample.residual == Residual::Own && sample.norm.is_some()) {
                let counts = if op.takes_counts() { Counts::WithZeros } else { Counts::None };
                return Self {
                    gated: op.takes_gate(),
                    counts,
                    integers: false,
                    plan: Plan::Default,
                    ..sample
                };
            }
        }
    }

    /// The same call with a quantised weight, or with none.
    pub fn with_scheme(mut self, scheme: impl Into<Option<Scheme>>) -> Self {
        self.scheme = scheme.into();
        self.wide[Role::Input] &= self.scheme.is_none();
        self
    }

    /// A `pure_matmul` of fractions with no keyword.
    pub fn bare(rng: &mut fastrand::Rng, dtype: DType) -> Self {
        let (plan, activation, residual) = (Plan::Default, Activation::None, Residual::None);
        let (pitched, integers, bias, gated, norm, wide) = Default::default();
        let drawn = Self::draw(rng, Op::PureMatmul, dtype);
        Self { plan, pitched, integers, bias, activation, gated, residual, norm, wide, ..drawn }
    }

    fn features(&self) -> [usize; 17] {
        let wide = |role| usize::from(self.wide[role]);
        [
            self.shape as usize,
            self.plan as usize,
            self.pitched.into(),
            self.integers.into(),
            self.layout as usize,
            self.bias.into(),
            (self.activation != Activation::None).into(),
            self.gated.into(),
            self.residual as usize,
            self.norm.map_or(0, |norm| 1 + usize::from(norm.offset() != 0.0)),
            self.counts as usize,
            self.in_place.into(),
            wide(Role::Input),
            wide(Role::Bias),
            wide(Role::NormWeight),
            wide(Role::Residual),
            wide(Role::Output) + 2 * wide(Role::Gathered),
        ]
    }

    /// Extents of its shape for `size` ranks. N is the output's width.
    pub fn extents(&self, rng: &mut fastrand::Rng, size: usize) -> CaseSize {
        let ragged =
            CaseSize { m: rng.usize(2..=40), k: rng.usize(1..=70), n: rng.usize(1..=70), uneven: false };
        let extents = match self.shape {
            Shape::Aligned => CaseSize { m: 8 * size, k: 64, n: 48, uneven: false },
            Shape::Ragged => ragged,
            Shape::Uneven => CaseSize { uneven: true, ..ragged },
            Shape::Decode => CaseSize { m: 1, n: 4 * ragged.n, ..ragged },
            Shape::NoTerms => CaseSize { k: 0, ..ragged },
            Shape::Empty if rng.bool() => CaseSize { m: 0, ..ragged },
            Shape::Empty => CaseSize { n: 0, ..ragged },
        };
        self.scheme.map_or(extents, |scheme| scheme.grain.widen(extents))
    }

    pub fn dtype_of(&self, role: Role) -> DType {
        if self.wide[role] { DType::F32 } else { self.dtype }
    }

    /// Whether the results are small whole numbers, which must match exactly.
    pub fn is_whole(&self) -> bool {
        let keeps_whole = [Activation::None, Activation::Relu].contains(&self.activation);
        self.integers && keeps_whole && !self.gated && self.norm.is_none()
    }

    /// The handle that takes its plan.
    pub fn context(&self, ctx: &Context) -> Context {
        match self.plan {
            Plan::Default => ctx.clone(),
            Plan::Unfused => ctx.unfused(),
            Plan::Overlapped => {
                if self.pitched {
                    ctx.overlapped(3)
                } else {
                    ctx.windowed(2)
                }
            }
            Plan::Peer => ctx.fused(),
        }
    }

    /// Random values for the operand in `role`, up to `most` in size.
    pub fn tensor(
        &self,
        rng: &mut fastrand::Rng,
        role: Role,
        extents: (usize, usize),
        most: i8,
    ) -> HostTensor {
        HostTensor::from_fn(self.dtype_of(role), extents, |_, col| match self.integers {
            true => f32::from(rng.i8(-most..=most)),
            // They grow along a row, or the mean square of any long part would pass for that of the whole.
            false => {
                f32::from(most)
                    * (2.0 * rng.f32() - 1.0)
                    * (0.25 + 0.75 * (col + 1) as f32 / extents.1 as f32)
            }
        })
    }

    /// The residual and the norm weight of an output of these extents, if it has them.
    pub fn residual_and_gain(
        &self,
        rng: &mut fastrand::Rng,
        (rows, cols): (usize, usize),
    ) -> [Option<HostTensor>; 2] {
        [
            (self.residual != Residual::None).then(|| self.tensor(rng, Role::Residual, (rows, cols), 8)),
            self.norm.map(|_| self.tensor(rng, Role::NormWeight, (1, cols), 2)),
        ]
    }
}

/// What a failure's op, extents and counts leave unsaid.
impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = [
            (self.gated, "gated"),
            (self.residual == Residual::Own, "a residual"),
            (self.residual == Residual::Output, "the residual as the output"),
            (self.in_place, "in place"),
            (self.prepared, "prepared"),
        ];
        write!(f, "{:?} plan", self.plan)?;
        words.iter().filter(|(applies, _)| *applies).try_for_each(|(_, words)| write!(f, ", {words}"))?;
        self.scheme.iter().try_for_each(|scheme| write!(f, ", {scheme}"))?;
        self.norm.iter().try_for_each(|norm| write!(f, ", {norm:?}"))?;
        self.wide.iter().try_for_each(|role| write!(f, ", an f32 {}", role.noun()))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn pairs(samples: &[Sample]) -> HashSet<[usize; 4]> {
        let mut pairs = HashSet::new();
        for sample in samples {
            let values = sample.features();
            for one in 0..if sample.shape == Shape::Empty { 1 } else { values.len() } {
                pairs.extend((one..values.len()).map(|other| [one, values[one], other, values[other]]));
            }
        }
        pairs
    }

    #[test]
    fn a_few_samples_hold_every_pair_that_many_do() {
        let mut rng = fastrand::Rng::with_seed(1);
        for op in Op::FUSED.into_iter().chain([Op::AllReduce, Op::ReduceScatterWith]) {
            let many = Vec::from_iter((0..10_000).map(|_| Sample::draw(&mut rng, op, DType::BF16)));
            let few = Sample::covering(&mut rng, op, DType::BF16);
            assert!(pairs(&few) == pairs(&many) && few.len() < 50, "{op}: {} samples", few.len());
        }
    }
}
