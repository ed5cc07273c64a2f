//! Compares what a rank got with the expected values of a case.

use coc_core::Role;
use coc_ops::{Context, Result};

use super::Case;
use crate::host::round_to;
use crate::{Outputs, Tolerance};

impl Case {
    /// Collective: this rank's wrong results. Each comes with its number of wrong elements, and a description of
    /// the first.
    pub fn compare(&self, ctx: &Context, got: &Outputs) -> Result<Vec<(Role, usize, String)>> {
        let (rank, own) = (ctx.rank(), &self.ranks[ctx.rank()]);
        let promised = Tolerance::promised(self.narrowest(), ctx.reduction(), 0.0);
        let faults = |scale: &dyn Fn(Role, usize) -> f64| {
            Vec::from_iter(own.expected.present().filter_map(|(role, expected)| {
                let (actual, values) = (got.results[role].as_ref()?, &expected.values);
                let (wrong, first) = if self.exact {
                    Tolerance::NONE.check(actual, |index| values[index])
                } else if role == Role::Gathered {
                    // Gathered rows are copies, but the expected ones may have been stored before rounding.
                    Tolerance::NONE.check(actual, |index| round_to(self.dtype(), values[index]))
                } else {
                    promised.check_scaled(actual, |index| values[index], |index| scale(role, index))
                };
                Some((role, wrong, first?))
            }))
        };
        if self.exact || self.ranks.iter().all(|rank| rank.expected.present().next().is_none()) {
            return Ok(faults(&|_, _| 0.0));
        }
        // The exact scales take a matmul in float64. Without a gate, a residual or a norm there is one scale, which
        // is computed only if its cheap bounds disagree on some rank. All ranks then compute it, so that none
        // times out while it waits for another.
        if !self.gated && !self.has(Role::Residual) && self.norm.is_none() {
            let (least, most) = self.scale_bounds(rank).into_inner();
            let strictest = faults(&|_, _| least);
            if !ctx.all_gather_values(&(strictest != faults(&|_, _| most)))?.contains(&true) {
                return Ok(strictest);
            }
        }
        let reference = self.reference(rank);
        Ok(faults(&|role, index| reference.scale_at(role, index)))
    }
}
