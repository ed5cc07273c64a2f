//! Compares what a rank got with the expected values of a case.

use coc_core::Role;
use coc_ops::{Context, Result};

use super::Case;
use crate::host::round_to;
use crate::{Expected, Outputs, Tolerance};

impl Case {
    /// Collective: this rank's wrong results. Each comes with its number of wrong elements, and a description of
    /// the first.
    pub fn compare(&self, ctx: &Context, got: &Outputs) -> Result<Vec<(Role, usize, String)>> {
        let (rank, own) = (ctx.rank(), &self.ranks[ctx.rank()]);
        let tolerance = if self.exact { Tolerance::NONE } else { self.tolerance(ctx.reduction()) };
        // Without the reference, all elements have one scale and no tie is known.
        let faults = |reference: Option<&Expected>, scale: f64| {
            Vec::from_iter(own.expected.present().filter_map(|(role, expected)| {
                let (actual, values) = (got.results[role].as_ref()?, &expected.values);
                let (wrong, first) = match reference {
                    // Gathered rows are copies, but the expected ones may have been stored before rounding.
                    _ if role == Role::Gathered && !self.exact => {
                        Tolerance::NONE.check(actual, |index| round_to(self.dtype(), values[index]))
                    }
                    Some(reference) => tolerance.check_scaled(
                        actual,
                        |index| reference.nearest_beside(values[index], role, index, actual.at(index)),
                        |index| reference.scale_at(role, index),
                    ),
                    None => tolerance.check_scaled(actual, |index| values[index], |_| scale),
                };
                Some((role, wrong, first?))
            }))
        };
        let may_have_ties = self.quant.input_quant.is_some();
        let expects_nothing = self.ranks.iter().all(|rank| rank.expected.present().next().is_none());
        if expects_nothing || (self.exact && !may_have_ties) {
            return Ok(faults(None, 0.0));
        }
        // The exact scales and the ties take a matmul in float64. Without a gate, a residual or a norm there is one
        // scale, which is computed only if its cheap bounds leave a doubt on some rank. All ranks then compute it, so
        // that none times out while it waits for another.
        if !self.gated && !self.has(Role::Residual) && self.norm.is_none() {
            let (least, most) = self.scale_bounds(rank).into_inner();
            let strictest = faults(None, least);
            let mildest = if may_have_ties { Vec::new() } else { faults(None, most) };
            if !ctx.all_gather_values(&(strictest != mildest))?.contains(&true) {
                return Ok(strictest);
            }
        }
        Ok(faults(Some(&self.reference(rank)), 0.0))
    }
}
