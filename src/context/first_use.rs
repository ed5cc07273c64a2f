//! Reserving in a call, for front doors that have no set-up call.
//!
//! A reservation is collective, so whether a call makes one rests only on what all ranks share. What only this rank
//! can tell apart, such as two layers with uneven shards, is prepared by this rank alone.

use coc_core::limits::MAX_EXTENT;
use coc_core::quant::{Format, Packing};
use coc_core::{Options, PlanConfig, Problem, Request, Role, Roles};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Context;
use super::shared::Planning;
use crate::{DType, Grid2d, Op, Result, WeightLayout};

/// Decoding needs no second reservation below these rows, unless they are so wide that fewer have those elements.
const FIRST_ROWS: usize = 256;
const FIRST_ELEMENTS: usize = 1 << 22;
/// A larger plain collective is not reserved. It has no faster plan, and would set aside its own size for gaps
/// between rows that it may never have.
const MOST_PLAIN_ELEMENTS: usize = 1 << 24;
/// A program whose widths keep changing stops reserving, at this many kinds of an op and shards of a kind.
const MOST_KINDS: usize = 64;
const MOST_SHARDS: usize = 16;

/// The calls that one reservation covers, as far as all ranks can tell.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Kind {
    op: Op,
    dtype: DType,
    k: Option<usize>,
    n: Option<usize>,
    format: Option<Format>,
    roles: Roles,
    wide: Roles,
    options: Options,
    is_unfused: bool,
}

impl Kind {
    fn of(problem: &Problem, planning: Planning) -> Self {
        let Options { norm, divided_dim, .. } = Options::NONE;
        Self {
            op: problem.op(),
            dtype: problem.dtype(),
            k: problem.shared_k(),
            n: problem.shared_n(),
            format: problem.shared_format(),
            roles: problem.roles(),
            wide: problem.wide(),
            options: Options { norm, divided_dim, ..problem.options().with_storage_of(Options::NONE) },
            is_unfused: planning == Planning::Unfused,
        }
    }

    /// The rows to reserve for a call of `rows`: a power of two, so that growing calls seldom reserve again.
    fn rows_for(&self, rows: usize) -> Option<usize> {
        let width = self.k.max(self.n).unwrap_or(0).max(1);
        let first = FIRST_ROWS.min(1 << (FIRST_ELEMENTS / width).max(1).ilog2());
        let unit = self.options.grid.map_or(1, Grid2d::cells);
        let rows = rows.max(first).next_power_of_two().next_multiple_of(unit);
        let most = if self.op.has_matmul() { MAX_EXTENT } else { MOST_PLAIN_ELEMENTS / width };
        (rows <= most).then_some(rows)
    }
}

/// What a rank's weight adds to that.
#[derive(Clone, Copy, PartialEq)]
struct Shard(usize, usize, WeightLayout, Option<Packing>);

impl Shard {
    fn of(problem: &Problem) -> Self {
        let (_, k, n) = problem.extents();
        Self(k, n, problem.layout(), problem.packing())
    }
}

#[derive(Default)]
struct Reserved {
    /// The same on all ranks.
    rows: usize,
    shards: Vec<(Shard, usize)>,
}

enum Need {
    Nothing,
    /// A reservation for these rows, by all ranks.
    Together(usize),
    /// The ranks have reserved these rows, but for another of this rank's shards.
    Alone(usize),
}

/// What a context that reserves in its calls has reserved, there or when it was asked to.
#[derive(Default)]
pub(super) struct Reservations(Mutex<FxHashMap<Kind, Reserved>>);

impl Reservations {
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn record(&self, problem: &Problem, planning: Planning) {
        let (mut kinds, rows, shard) = (self.0.lock(), problem.extents().0, Shard::of(problem));
        // Every reservation covers the unfused plan.
        let covered = if planning == Planning::Best { planning } else { Planning::Unfused };
        for planning in [covered, Planning::Unfused] {
            let reserved = kinds.entry(Kind::of(problem, planning)).or_default();
            reserved.rows = reserved.rows.max(rows);
            match reserved.shards.iter_mut().find(|(known, _)| *known == shard) {
                Some((_, most)) => *most = rows.max(*most),
                None => reserved.shards.push((shard, rows)),
            }
        }
    }

    /// A reservation that fails and leaves the domain open has failed on all ranks that made it. The call may still
    /// have room, so it goes ahead, and the reservation is not tried again.
    fn record_attempt(&self, problem: &Problem, planning: Planning, outcome: Result<()>) {
        if let Err(error) = outcome {
            tracing::warn!("{}: could not reserve for {} rows: {error}", problem.op(), problem.extents().0);
        }
        self.record(problem, planning);
    }

    fn need(&self, problem: &Problem, planning: Planning) -> Need {
        let (kinds, kind, rows) = (self.0.lock(), Kind::of(problem, planning), problem.extents().0);
        let is_of_op = |other: &&Kind| (other.op, other.is_unfused) == (kind.op, kind.is_unfused);
        match kinds.get(&kind) {
            Some(Reserved { rows: most, shards }) if rows <= *most => {
                let shard = Shard::of(problem);
                match shards.iter().find(|(known, _)| *known == shard) {
                    Some(&(_, own)) if rows <= own => Need::Nothing,
                    None if shards.len() >= MOST_SHARDS => Need::Nothing,
                    Some(_) | None => Need::Alone(*most),
                }
            }
            None if kinds.keys().filter(is_of_op).count() >= MOST_KINDS => Need::Nothing,
            Some(_) | None => kind.rows_for(rows).map_or(Need::Nothing, Need::Together),
        }
    }
}

impl Context {
    /// Reserves for a call that no reservation covers, unless it is being captured.
    pub(super) fn reserve_on_first_use(
        &self,
        reservations: &Reservations,
        problem: &Problem,
        request: &Request,
    ) -> Result<()> {
        match reservations.need(problem, self.planning) {
            Need::Together(rows) if self.can_reserve(problem) => {
                let reserved = self.reserve_outline(&outline_of(problem, request, rows));
                if self.is_closed() {
                    return reserved;
                }
                reservations.record_attempt(&problem.with_rows(rows), self.planning, reserved);
            }
            Need::Alone(rows) if self.can_reserve(problem) => {
                let problem = problem.with_rows(rows);
                reservations.record_attempt(&problem, self.planning, self.reserve_alone(&problem));
            }
            Need::Nothing | Need::Together(_) | Need::Alone(_) => {}
        }
        Ok(())
    }

    /// Ranks capture alike, so all say the same. A call that cannot run is left to report that itself.
    fn can_reserve(&self, problem: &Problem) -> bool {
        !matches!(self.planning, Planning::Trial(_))
            && self.shared.check_open().is_ok()
            && self.shared.backend.check_supported(problem).is_ok()
            && self.is_capturing().is_ok_and(|is_capturing| !is_capturing)
    }

    /// This rank's part of a reservation, for the plans that the ranks have set up.
    fn reserve_alone(&self, problem: &Problem) -> Result<()> {
        let (tuned, link, _guard) = (&self.shared.mode.tuned, &*self.shared.link, self.shared.lock()?);
        let mut plans: Vec<(Problem, Option<PlanConfig>)> = vec![(*problem, self.planning.forced())];
        if self.planning == Planning::Best {
            let proven = tuned.proof(problem, link).unwrap_or_default().plans_in_use();
            plans.extend(proven.into_iter().map(|(config, rows)| (problem.with_rows(rows), Some(config))));
            plans.extend(tuned.tuned_up_to(problem, link).into_iter().map(|(it, config)| (it, Some(config))));
        }
        self.follow_stream()?;
        for (index, &(problem, config)) in plans.iter().enumerate() {
            let covers =
                |(other, done): &(Problem, _)| *done == config && other.extents() >= problem.extents();
            if !plans[..index].iter().any(covers) {
                self.shared.backend.reserve_alone(&problem, config)?;
            }
        }
        self.shared.backend.release_spares();
        Ok(())
    }
}

/// Calls like `request`, which gave `problem`, on `rows` rows.
fn outline_of<'a>(problem: &Problem, request: &'a Request, rows: usize) -> Request<'a> {
    let mut outline = Request::new(request.op);
    (outline.options, outline.rows) = (request.options, Some(rows));
    for role in problem.roles().iter().filter(|&role| role != Role::Weight) {
        outline.stated[role] = Some(problem.spec(role).dtype);
    }
    match request.operand(Role::Weight) {
        Some(weight) => _ = outline.read(Role::Weight, weight),
        None => outline.cols = Some(problem.extents().2),
    }
    outline
}

#[cfg(test)]
mod tests {
    use coc_core::RankInfo;

    use super::*;
    use crate::{Device, Outline, Reduction};

    fn all_reduce(rows: usize, cols: usize) -> Problem {
        let place = RankInfo { rank: 0, size: 2, device: Device::Cuda(0), reduction: Reduction::Fast };
        Problem::of_outline(place, &Outline::collective(Op::AllReduce, DType::BF16, rows, cols).request)
            .unwrap()
    }

    /// The rows that such a call reserves.
    fn call(reservations: &Reservations, rows: usize, cols: usize) -> Option<usize> {
        let Need::Together(rows) = reservations.need(&all_reduce(rows, cols), Planning::Best) else {
            return None;
        };
        reservations.record(&all_reduce(rows, cols), Planning::Best);
        Some(rows)
    }

    #[test]
    fn growing_calls_reserve_a_few_times_and_wide_ones_take_few_rows() {
        let reservations = Reservations::default();
        let reserved = Vec::from_iter((1..=5000).filter_map(|rows| call(&reservations, rows, 8192)));
        assert_eq!(reserved, [256, 512, 1024, 2048]);
        assert_eq!(
            [1_000_000, 10_000_000, 100_000_000].map(|cols| call(&reservations, 1, cols)),
            [Some(4), Some(1), None]
        );
    }

    #[test]
    fn widths_that_keep_changing_stop_reserving_but_known_ones_still_grow() {
        let reservations = Reservations::default();
        assert_eq!((1..1000).filter_map(|cols| call(&reservations, 1, cols)).count(), MOST_KINDS);
        assert_eq!(call(&reservations, 300, 1), Some(512));
    }
}
