//! The name under which a tuned plan is kept.

use std::fmt;

use coc_core::{Activation, Grid2d, Link, Options, Problem, Role};
use parking_lot::Mutex;

/// Up to here each M is tuned on its own: the best plan changes quickly among few rows.
const EXACT_ROWS: usize = 64;

/// The calls that share a tuned plan. It holds only what all ranks share.
pub(super) struct Key<'a> {
    pub problem: &'a Problem,
    pub layout: &'a str,
    pub link: &'a dyn Link,
    /// Whether it leaves out M, as the key of a proof does.
    pub any_rows: bool,
}

/// The largest M that has the same key as `problem`.
pub(crate) fn most_rows_sharing_its_plan(problem: &Problem) -> usize {
    let (m, unit) = (problem.extents().0, problem.grid().map_or(1, Grid2d::cells));
    if m <= EXACT_ROWS { m } else { m.next_power_of_two() / unit * unit }
}

/// For each key that `problem` can have with no more rows, the most such rows. The largest come first.
pub(super) fn sizes_up_to(problem: &Problem) -> impl Iterator<Item = usize> {
    let unit = problem.grid().map_or(1, Grid2d::cells);
    let next = move |&m: &usize| {
        let rows = if m > EXACT_ROWS { m.next_power_of_two() / 2 } else { m.checked_sub(1)? };
        Some(rows / unit * unit)
    };
    std::iter::successors(Some(problem.extents().0), next)
}

/// Room for the longest key.
pub(super) fn key_buffer() -> Mutex<String> {
    Mutex::new(String::with_capacity(512))
}

impl fmt::Display for Key<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { problem, layout, link, any_rows } = *self;
        let (m, place) = (problem.extents().0, problem.place());
        write!(f, "{} {} {layout} ", problem.op(), problem.dtype())?;
        match m {
            _ if any_rows => write!(f, "any m"),
            0..=EXACT_ROWS => write!(f, "m={m}"),
            _ => write!(f, "m<={}", m.next_power_of_two()),
        }?;
        for (name, shared) in [("k", problem.shared_k()), ("n", problem.shared_n())] {
            match shared {
                Some(extent) => write!(f, " {name}={extent}")?,
                None => write!(f, " {name}=uneven")?,
            }
        }
        write!(f, " {} w={}", place.reduction, place.size)?;
        // Every option is named, so that a new one which changes the best plan gets into the key. Keys are
        // stored, so they must stay as they are where it has its default.
        let Options {
            grid,
            gated,
            layout: _,
            packing: _,
            in_panels: _,
            uneven: _,
            activation,
            norm: _,
            partial: _,
            divided_dim: _,
        } = problem.options();
        grid.map_or(Ok(()), |grid| write!(f, " ({grid})"))?;
        problem.shared_format().map_or(Ok(()), |format| write!(f, " ({format})"))?;
        let marks = [
            // A proof checks the code that these calls run.
            (any_rows && problem.has(Role::Bias), " bias"),
            (any_rows && activation != Activation::None, " activation"),
            (gated, " gated"),
            (problem.has(Role::Residual), " residual"),
            (problem.has(Role::NormWeight), " norm"),
            (problem.wide()[Role::Input], " f32 input"),
            (problem.wide()[Role::Output], " f32 output"),
            (!link.on_one_host(), " on several hosts"),
        ];
        marks.into_iter().filter(|&(applies, _)| applies).try_for_each(|(_, mark)| f.write_str(mark))
    }
}
