//! What reservations have found out about one kind of call, and the plans that follow from it.

use std::collections::BTreeMap;
use std::fmt;
use std::mem::discriminant;

use coc_core::{PlanConfig, Strategy};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{WORTHWHILE, describe, is_sound};

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Proof {
    /// By rows. Those above `reserved_rows` come from the cache, and their plans are not set up.
    pub verdicts: BTreeMap<usize, Verdict>,
    pub reserved_rows: usize,
    /// Why the last trial could not be made.
    pub obstacle: Option<String>,
}

/// How the candidates did at one size.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Verdict(pub Vec<Finding>);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Finding {
    #[serde(flatten)]
    pub config: PlanConfig,
    pub outcome: Outcome,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Outcome {
    /// It was right, and took this multiple of the unfused plan's time.
    TimeRatio(f64),
    Wrong,
    /// Why it could not be set up. That may pass, so it is never stored.
    #[serde(skip)]
    Failed(String),
}

impl Outcome {
    pub fn or_worse(self, other: Self) -> Self {
        match (self, other) {
            (Self::TimeRatio(own), Self::TimeRatio(other)) => Self::TimeRatio(own.max(other)),
            (Self::TimeRatio(_), worse) | (worse, _) => worse,
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TimeRatio(ratio) => write!(f, "took {ratio:.2} times as long as the unfused plan"),
            Self::Wrong => f.write_str("gave a wrong result"),
            Self::Failed(reason) => f.write_str(reason),
        }
    }
}

impl Finding {
    /// Its share of the unfused plan's time, if it is a winner.
    pub fn ratio(&self) -> Option<f64> {
        match self.outcome {
            Outcome::TimeRatio(ratio) => (ratio < WORTHWHILE).then_some(ratio),
            Outcome::Wrong | Outcome::Failed(_) => None,
        }
    }
}

impl Verdict {
    fn of(&self, config: PlanConfig) -> Option<&Finding> {
        self.0.iter().find(|finding| finding.config == config)
    }

    pub fn covers(&self, config: PlanConfig) -> bool {
        self.of(config).is_some()
    }
}

impl Proof {
    /// The verdicts of a cache entry, or none if it is damaged.
    pub fn parse(entry: &str) -> BTreeMap<usize, Verdict> {
        let are_sound = |verdicts: &BTreeMap<usize, Verdict>| {
            verdicts.values().flat_map(|verdict| &verdict.0).all(|finding| is_sound(&finding.config))
        };
        serde_json::from_str(entry).ok().filter(are_sound).unwrap_or_else(|| {
            tracing::warn!("ignoring the damaged tuning entry {entry}");
            BTreeMap::new()
        })
    }

    pub fn entry(&self) -> Value {
        let lasts = |finding: &&Finding| !matches!(finding.outcome, Outcome::Failed(_));
        let lasting = |(&rows, verdict): (&usize, &'_ Verdict)| {
            (rows, Vec::from_iter(verdict.0.iter().filter(lasts).cloned()))
        };
        json!(BTreeMap::from_iter(self.verdicts.iter().map(lasting)))
    }

    pub fn record(&mut self, rows: usize, finding: Finding) {
        self.verdicts.entry(rows).or_default().0.push(finding);
    }

    /// Drops a winner at all sizes.
    pub fn give_up(&mut self, config: PlanConfig, reason: &str) {
        let findings = self.verdicts.values_mut().flat_map(|verdict| &mut verdict.0);
        for finding in findings.filter(|finding| finding.config == config && finding.ratio().is_some()) {
            finding.outcome = Outcome::Failed(reason.to_owned());
        }
    }

    /// The best plan that won at both sizes, and that was wrong at none.
    pub fn best_between(&self, below: usize, above: usize) -> Option<PlanConfig> {
        let (below, above) = (self.verdicts.get(&below)?, self.verdicts.get(&above)?);
        let is_wrong = |config| {
            self.verdicts
                .values()
                .any(|verdict| verdict.of(config).is_some_and(|it| it.outcome == Outcome::Wrong))
        };
        let worst_ratio = |finding: &Finding| {
            let ratio = finding.ratio()?.max(above.of(finding.config)?.ratio()?);
            (!is_wrong(finding.config)).then_some((finding.config, ratio))
        };
        below.0.iter().filter_map(worst_ratio).min_by(|a, b| a.1.total_cmp(&b.1)).map(|(config, _)| config)
    }

    pub fn best_at(&self, rows: usize) -> Option<PlanConfig> {
        self.best_between(rows, rows)
    }

    /// The plans that reserved calls take, each with rows that it must be ready for. The most rows come first.
    pub fn plans_in_use(&self) -> Vec<(PlanConfig, usize)> {
        let tried = self.verdicts.range(..=self.reserved_rows).rev().map(|(&rows, _)| rows);
        let near = tried.flat_map(|rows| [rows, rows.saturating_sub(1)]);
        let plans = near.filter_map(|rows| Some((self.plan(rows)?, rows)));
        plans.filter(|(config, _)| config.strategy != Strategy::Unfused).collect()
    }

    /// The nearest sizes that were tried, up to `rows` and from there.
    fn around(&self, rows: usize) -> [Option<(&usize, &Verdict)>; 2] {
        let above = self.verdicts.range(rows..).next().filter(|&(&above, _)| above <= self.reserved_rows);
        [self.verdicts.range(..=rows).next_back(), above]
    }

    /// Whether a plan of this kind was wrong, with whatever chunks.
    pub fn found_wrong(&self, strategy: Strategy) -> bool {
        let mut findings = self.verdicts.values().flat_map(|verdict| &verdict.0);
        findings.any(|it| {
            it.outcome == Outcome::Wrong && discriminant(&it.config.strategy) == discriminant(&strategy)
        })
    }

    /// The first size at which a plan was wrong.
    fn first_wrong(&self) -> Option<(&usize, &Verdict)> {
        self.verdicts.iter().find(|(_, verdict)| verdict.0.iter().any(|it| it.outcome == Outcome::Wrong))
    }

    /// The plan for `rows` rows. More than were reserved take the default, unless that may be what was wrong.
    pub fn plan(&self, rows: usize) -> Option<PlanConfig> {
        (rows <= self.reserved_rows || self.first_wrong().is_some()).then(|| {
            let [below, above] = self.around(rows);
            below
                .zip(above)
                .and_then(|(below, above)| self.best_between(*below.0, *above.0))
                .unwrap_or(Strategy::Unfused.into())
        })
    }

    /// Why `rows` rows have that plan.
    pub fn reason(&self, rows: usize) -> String {
        let mut sizes = Vec::from_iter(self.around(rows).into_iter().flatten());
        let is_between = sizes.len() == 2;
        sizes.extend(self.first_wrong());
        sizes.sort_by_key(|&(rows, _)| rows);
        sizes.dedup_by_key(|&mut (rows, _)| rows);
        let findings = sizes.into_iter().flat_map(|(rows, verdict)| {
            let line =
                move |it: &Finding| format!("on {rows} rows, {:?} {}", describe(Some(it.config)), it.outcome);
            verdict.0.iter().map(line)
        });
        let untried = match &self.obstacle {
            _ if is_between => None,
            Some(obstacle) => Some(format!("no other plan could be tried: {obstacle}")),
            None => Some("no other plan is a candidate on both sides of this size".to_owned()),
        };
        format!("reserved: {}", Vec::from_iter(untried.into_iter().chain(findings)).join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proof(sizes: &[(usize, Outcome)]) -> Proof {
        let verdict = |(rows, outcome): &(usize, Outcome)| {
            (*rows, Verdict(vec![Finding { config: Strategy::Fused.into(), outcome: outcome.clone() }]))
        };
        Proof { verdicts: sizes.iter().map(verdict).collect(), reserved_rows: 256, obstacle: None }
    }

    fn fused_rows(proof: &Proof) -> Vec<usize> {
        (0..2000).filter(|&rows| proof.plan(rows) == Some(Strategy::Fused.into())).collect()
    }

    #[test]
    fn a_plan_serves_only_between_reserved_sizes_at_which_it_won() {
        let [fast, level] = [0.5, 0.98].map(Outcome::TimeRatio);
        let sizes = [(2, fast.clone()), (4, fast.clone()), (16, level), (64, fast.clone()), (1024, fast)];
        assert_eq!(fused_rows(&proof(&sizes)), [2, 3, 4, 64]);
        assert_eq!([256, 257].map(|rows| proof(&sizes).plan(rows)), [Some(Strategy::Unfused.into()), None]);
    }

    #[test]
    fn a_plan_that_was_wrong_at_one_size_serves_at_none() {
        let fast = Outcome::TimeRatio(0.5);
        let proof = proof(&[(1, fast.clone()), (4, fast), (64, Outcome::Wrong)]);
        assert!(
            fused_rows(&proof).is_empty() && proof.reason(2).contains("on 64 rows"),
            "{}",
            proof.reason(2)
        );
    }

    #[test]
    fn an_entry_keeps_all_but_failures_to_set_up() {
        let sizes = [(1, Outcome::TimeRatio(0.5)), (4, Outcome::Wrong), (16, Outcome::Failed("full".into()))];
        let read = Proof::parse(&proof(&sizes).entry().to_string());
        assert!(read.range(..16).eq(&proof(&sizes[..2]).verdicts) && read[&16].0.is_empty());
    }
}
